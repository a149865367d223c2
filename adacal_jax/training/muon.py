"""Muon (Jordan et al., 2024) with a relative step on the hidden kernels, and Adam on all other weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from optax import contrib

_MOMENTUM = 0.9
_ADAM_RATE = 0.004
_IMAGE_CHANNELS = 4
_NEWTON_SCHULZ_STEPS = 5


def _is_hidden_kernel(path: tuple, weights: jax.Array) -> bool:
    """Whether these are a backbone's dense or convolution kernel, other than one that reads the image."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    is_kernel = name.startswith("backbone/") and name.endswith("kernel") and weights.ndim >= 2
    return is_kernel and weights.shape[-2] > _IMAGE_CHANNELS  # Axis -2 is the input channels.


def _as_matrix(kernel: jax.Array) -> contrib.MuonDimensionNumbers:
    """Takes a `[k, k, C, D]` kernel as a `[k * k * C, D]` matrix."""
    return contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1)


def _orthogonalize(direction: jax.Array, coefficients: jax.Array) -> jax.Array:
    """Pushes the singular values of a unit-norm kernel update towards 1, by Newton-Schulz iteration.

    With the update as a tall matrix X, a step is X ← X F, where F = aI + bG + cG² and G = XᵀX is the small
    Gram matrix. The next G is F G F, so the loop needs only G and the product of the F's. That multiplies X
    twice instead of ten times, which saves a fifth of a full VGG11's train step on a CPU.
    """
    a, b, c = coefficients.astype(jnp.float32)
    matrix = direction.reshape(-1, direction.shape[-1]).astype(jnp.float32)
    is_wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if is_wide else matrix
    identity = jnp.eye(tall.shape[1], dtype=tall.dtype)

    def step(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        gram, product = carry
        factor = a * identity + b * gram + c * gram @ gram
        return factor @ gram @ factor, product @ factor

    # With less than float32, rounding gives G negative eigenvalues that are large enough to diverge.
    with jax.default_matmul_precision("highest"):
        _, product = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, step, (tall.T @ tall, identity))
        result = tall @ product
    return (result.T if is_wide else result).reshape(direction.shape).astype(direction.dtype)


def scale_by_muon() -> optax.GradientTransformation:
    """Computes `optax.contrib.scale_by_muon`, with its momentum and state, and a cheaper iteration."""
    # With no Newton-Schulz steps, optax returns the momentum scaled to unit norm.
    normalized_momentum = contrib.scale_by_muon(
        beta=_MOMENTUM, ns_steps=0, weight_dimension_numbers=lambda kernels: jax.tree.map(_as_matrix, kernels)
    )

    def update(
        grads: ArrayTree, state: contrib.MuonState, params: ArrayTree | None = None
    ) -> tuple[ArrayTree, contrib.MuonState]:
        directions, state = normalized_momentum.update(grads, state, params)
        return jax.tree.map(lambda direction: _orthogonalize(direction, state.ns_coeffs), directions), state

    return optax.GradientTransformation(normalized_momentum.init, update)


class SphereState(NamedTuple):
    step: jax.Array
    norms: ArrayTree  # Each kernel's initial Frobenius norm.


def _on_sphere(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns an optax transformation that updates each kernel while keeping its norm at the initial one.

        kernel ← rescale(kernel - learning_rate * initial_norm * direction / |direction|, to initial_norm)

    So the learning rate means the same at any width, and no weight decay is needed. A kernel that starts at
    zero may instead grow, up to the norm of LeCun's initialisation.
    """

    def init(params: ArrayTree) -> SphereState:
        return SphereState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.linalg.norm, params))

    def update(directions: ArrayTree, state: SphereState, params: ArrayTree) -> tuple[ArrayTree, SphereState]:
        def change(direction: jax.Array, kernel: jax.Array, initial_norm: jax.Array) -> jax.Array:
            # The norm to keep. If the kernel started at zero, it is LeCun's: sqrt(output channels).
            radius = jnp.where(initial_norm > 0, initial_norm, kernel.shape[-1] ** 0.5)
            moved = kernel - schedule(state.step) * radius * direction / (jnp.linalg.norm(direction) + 1e-12)
            factor = radius / (jnp.linalg.norm(moved) + 1e-12)
            # A kernel that started at zero is only ever scaled down. optax wants the new value minus the old.
            return moved * jnp.where(initial_norm > 0, factor, jnp.minimum(factor, 1)) - kernel

        return jax.tree.map(change, directions, params, state.norms), state._replace(step=state.step + 1)

    return optax.GradientTransformation(init, update)


def muon(schedule: optax.Schedule, peak: float, weight_decay: float) -> optax.GradientTransformation:
    """Builds the optimiser.

    Args:
      schedule: the relative step of the hidden kernels. Adam's rate follows its shape.
      peak: the schedule's peak. Adam's peak is 0.004, or this if it is lower.
      weight_decay: decoupled, on the matrices that Adam trains.
    """
    adam = optax.adamw(
        lambda step: schedule(step) * min(_ADAM_RATE / peak, 1),
        b2=0.99,
        weight_decay=weight_decay,
        mask=lambda params: jax.tree.map(lambda weights: weights.ndim > 1, params),
    )
    return optax.partition(
        {"muon": optax.chain(scale_by_muon(), _on_sphere(schedule)), "adam": adam},
        lambda params: jax.tree.map_with_path(
            lambda path, weights: "muon" if _is_hidden_kernel(path, weights) else "adam", params
        ),
    )
