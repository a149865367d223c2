"""The `averaged_mix` recipe in an ordinary Linen loop. The lines marked `# +` are all that it adds."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from blobs import test, train, val

from adacal_jax import averaging, controller, losses, metrics, mixing  # +

EPOCHS, BATCH, RATE = 30, 50, 3e-3

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(5)])
params = model.init(jax.random.key(0), train[0][:1])
optimizer = optax.adam(RATE)
opt_state = optimizer.init(params)


@jax.jit
def step(params, average, opt_state, count, x, y, strength):
    x, partners, own = mixing.mix(jax.random.key(count), x, strength)  # +

    def loss(params):
        logits = model.apply(params, x)
        of_own, of_partner = (losses.cross_entropy(logits, labels) for labels in (y, y[partners]))
        return (own * of_own + (1 - own) * of_partner).mean()  # +

    updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
    params = optax.apply_updates(params, updates)
    return params, averaging.update(average, params, count), opt_state  # +


steps = len(train[1]) // BATCH
average, strength = params, jnp.float32(0.12)  # +
ctl = controller.forecast([RATE] * EPOCHS, steps, bounds=(0.0, 0.4), scale=controller.linear_scale(0.7))  # +
ctl_state = ctl.init(strength)  # +
for epoch in range(EPOCHS):
    for i in range(steps):
        x, y = (part[i * BATCH : (i + 1) * BATCH] for part in train)
        params, average, opt_state = step(params, average, opt_state, epoch * steps + i, x, y, strength)
    gap = controller.confidence_gap(model.apply(average, val[0]), val[1], from_logits=True)  # +
    strength, ctl_state = ctl.update(gap, ctl_state, strength)  # +

logits = model.apply(average, test[0])
ece = metrics.ece(logits, test[1], from_logits=True)
floor = metrics.noise_floor(jax.random.key(0), logits, test[1], from_logits=True)
print(f"strength {strength:.3f}, test ECE {ece:.2%} (floor {floor.mean:.2%})")
