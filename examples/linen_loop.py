"""An ordinary Linen loop. The lines marked `# +` are all that adaptive label smoothing adds to it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from blobs import test, train, val

from adacal_jax import controller, losses, metrics  # +

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(5)])
params = model.init(jax.random.key(0), train[0][:1])
optimizer = optax.adam(3e-3)
opt_state = optimizer.init(params)


@jax.jit
def step(params, opt_state, x, y, strength):  # + The strength is an argument, so nothing is recompiled.
    def loss(params):
        return losses.label_smoothing(model.apply(params, x), y, strength).mean()  # +

    updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state


strength = jnp.float32(0.05)  # +
ctl = controller.adaptive(rate=0.5, start=6)  # +
ctl_state = ctl.init(strength)  # +
for _ in range(30):
    for i in range(0, len(train[1]), 50):
        params, opt_state = step(params, opt_state, train[0][i : i + 50], train[1][i : i + 50], strength)
    gap = controller.confidence_gap(model.apply(params, val[0]), val[1], from_logits=True)  # +
    strength, ctl_state = ctl.update(gap, ctl_state, strength)  # +

logits = model.apply(params, test[0])
ece = metrics.ece(logits, test[1], from_logits=True)
floor = metrics.noise_floor(jax.random.key(0), logits, test[1], from_logits=True)
print(f"strength {strength:.3f}, test ECE {ece:.2%} (floor {floor.mean:.2%})")
