"""An ordinary NNX loop. The lines marked `# +` are all that adaptive label smoothing adds to it."""

import jax
import jax.numpy as jnp
import optax
from blobs import test, train, val
from flax import nnx

from adacal_jax import controller, losses, metrics  # +

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(20, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 5, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x, y, strength):  # + The strength is an argument, so nothing is recompiled.
    grads = nnx.grad(lambda model: losses.label_smoothing(model(x), y, strength).mean())(model)  # +
    optimizer.update(model, grads)


strength = jnp.float32(0.05)  # +
ctl = controller.adaptive(rate=0.5, start=6)  # +
ctl_state = ctl.init(strength)  # +
for _ in range(30):
    for i in range(0, len(train[1]), 50):
        step(model, optimizer, train[0][i : i + 50], train[1][i : i + 50], strength)
    gap = controller.confidence_gap(model(val[0]), val[1], from_logits=True)  # +
    strength, ctl_state = ctl.update(gap, ctl_state, strength)  # +

logits = model(test[0])
ece = metrics.ece(logits, test[1], from_logits=True)
floor = metrics.noise_floor(jax.random.key(0), logits, test[1], from_logits=True)
print(f"strength {strength:.3f}, test ECE {ece:.2%} (floor {floor.mean:.2%})")
