"""The linear probe: L2-regularised logistic regression on frozen features, fitted to convergence.

The penalty is chosen by cross-validation. All the folds and several penalties are fitted together under
`vmap`, so that an iteration is two large matrix products.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adacal_jax.metrics.log_space import losses, to_logs
from adacal_jax.posthoc.multiclass import fit_temperature
from adacal_jax.posthoc.sample import FOLDS, Sample, row_weights

# A penalty is on half the squared weights, beside the summed NLL, for features of mean squared length 1.
_PENALTIES = 0.064 * 4.0 ** np.arange(-6, 12)
_FIRST, _AT_ONCE = 6, 3
_BIAS_PENALTY = 0.01  # Keeps the bias of a class that a fold lacks finite.
_TOLERANCE, _MAX_ITERATIONS = 5e-5, 1000


class Probe(NamedTuple):
    """A head for unstandardised features, and `[N, K]` out-of-fold logits. Both include a temperature."""

    head: dict[str, np.ndarray]
    held_out_logits: np.ndarray
    penalty: float
    train_loss: float


class _Problem(NamedTuple):
    """One fit. `shares` are the rows' weights, and `unit` scales each parameter to a curvature of about 1."""

    shares: jax.Array
    penalties: jax.Array
    unit: jax.Array


class _Search(NamedTuple):
    """The state of L-BFGS. A trial step that does not lower the loss is tried again, shorter."""

    params: jax.Array
    loss: jax.Array
    decrement: jax.Array  # The fall in the loss that a full step promises, to first order.
    direction: jax.Array
    step: jax.Array
    memory: optax.OptState


def _step(x: jax.Array, targets: jax.Array, problem: _Problem, search: _Search) -> _Search:
    params = search.params - search.step * search.direction
    kernel = params * problem.unit[:, None]
    log_probs = jax.nn.log_softmax(jnp.matmul(x, kernel, precision="highest"))
    penalised = problem.penalties[:, None] * kernel
    loss = (penalised * kernel).sum() / 2 - (problem.shares * (targets * log_probs).sum(1)).sum()
    residuals = (jnp.exp(log_probs) - targets) * problem.shares[:, None]
    gradient = (jnp.matmul(x.T, residuals, precision="highest") + penalised) * problem.unit[:, None]
    direction, memory = optax.scale_by_lbfgs().update(gradient, search.memory, params)
    moved = _Search(params, loss, (gradient * direction).sum(), direction, jnp.ones_like(loss), memory)
    stayed = search._replace(step=search.step / 4)
    return jax.tree.map(lambda new, old: jnp.where(loss < search.loss, new, old), moved, stayed)


_steps = jax.jit(jax.vmap(_step, in_axes=(None, None, 0, 0)), donate_argnums=3)


@jax.jit
@jax.vmap
def _start(params: jax.Array) -> _Search:
    infinity = jnp.array(jnp.inf, jnp.float32)
    return _Search(
        params, infinity, infinity, 0 * params, jnp.ones((), jnp.float32), optax.scale_by_lbfgs().init(params)
    )


def _solve(x: jax.Array, targets: jax.Array, problems: _Problem) -> np.ndarray:
    """Returns the `[fits, D, K]` kernels that minimise the stacked problems."""
    search = _start(np.zeros((*problems.unit.shape, targets.shape[1]), np.float32))
    for _ in range(_MAX_ITERATIONS):
        search = _steps(x, targets, problems, search)
        if (
            np.asarray(search.decrement) * np.asarray(search.step) < _TOLERANCE * np.asarray(search.loss)
        ).all():
            break
    return np.asarray(search.params) * np.asarray(problems.unit)[..., None]


def stratified_folds(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Deals each class's rows out to the folds in turn. A group is dealt whole, by its first row's class."""
    units = np.arange(len(labels)) if groups is None else groups
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    shuffled = np.random.RandomState(0).permutation(len(first_rows))
    order = shuffled[np.argsort(labels[first_rows][shuffled], kind="stable")]
    return (np.argsort(order) % FOLDS)[unit_of_row]


def fit_probe(
    features: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Probe:
    """Fits the head on all the rows, with the penalty whose out-of-fold NLL after a temperature is lowest.

    Args:
      features: `[N, D]`.
      labels: `[N]` class indices.
      num_classes: K.
      weights: `[N]` sample weights.
      groups: `[N]` group IDs. A group stays in one fold.
      progress: called with a line on each penalty.
    """
    mean = features.mean(0)
    centred = features - mean
    variances, rotation = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(features))
    total = max(variances.sum(), 1e-30)
    # Uncorrelated features are easy to precondition.
    rotation = (rotation / np.sqrt(total)).astype(np.float32)
    design = np.column_stack([centred @ rotation, np.ones(len(features), np.float32)])
    curvatures = np.append(variances.clip(0) / total, 1) * 0.25 / num_classes
    counts, folds = row_weights(np.zeros((len(labels), 1)), labels, weights), stratified_folds(labels, groups)
    shares = counts * (folds != np.arange(FOLDS + 1)[:, None])  # The last fit has every row.
    shares /= np.maximum(shares.sum(1, keepdims=True), 1e-30)
    on_device = jnp.asarray(design), jnp.asarray(np.eye(num_classes, dtype=np.float32)[labels])

    def scored(penalty: float, kernels: np.ndarray) -> tuple[float, Probe]:
        """Returns the out-of-fold NLL after a temperature, and the head. `kernels` has each fit's weights."""
        logits = np.empty((len(labels), num_classes), np.float32)
        for fold in range(FOLDS):
            logits[folds == fold] = design[folds == fold] @ kernels[fold]
        logs = np.asarray(to_logs(logits.astype(np.float64), from_logits=True))
        temperature = float(fit_temperature(Sample(logs, labels, counts))["temperature"])
        nll = float(shares[FOLDS] @ losses(logs / temperature, labels))
        progress(f"Penalty {penalty:.3g}: cross-validated NLL {nll:.4f}")
        on_all_rows = kernels[FOLDS]
        slopes, intercept = on_all_rows[:-1], on_all_rows[-1]
        kernel = rotation @ slopes / temperature  # Undoes the rotation, as the bias undoes the centring.
        head = {"kernel": kernel, "bias": intercept / temperature - mean @ kernel}
        train_loss = float(shares[FOLDS] @ losses(design @ on_all_rows, labels))
        return nll, Probe(head, logits / temperature, penalty, train_loss)

    def fitted(start: int) -> dict[int, tuple[float, Probe]]:
        tried = _PENALTIES[start : start + _AT_ONCE]
        penalties = np.column_stack([np.outer(tried, np.ones(len(mean))), np.full(_AT_ONCE, _BIAS_PENALTY)])
        penalties = penalties.repeat(FOLDS + 1, 0) / counts.sum()
        arrays = np.tile(shares, (_AT_ONCE, 1)), penalties, (curvatures + penalties) ** -0.5
        kernels = _solve(*on_device, _Problem(*(jnp.asarray(x, jnp.float32) for x in arrays)))
        return {start + k: scored(tried[k], x) for k, x in enumerate(np.split(kernels, _AT_ONCE))}

    results = fitted(_FIRST)
    while (side := _open_side([results[k][0] for k in sorted(results)])) != 0:
        start = max(results) + 1 if side > 0 else min(results) - _AT_ONCE
        if not 0 <= start < len(_PENALTIES):
            break
        results |= fitted(start)
    return min(results.values(), key=lambda result: result[0])[1]


def _open_side(scores: list[float]) -> int:
    """Returns -1 or 1 if a penalty below or above those tried may well be better, and otherwise 0.

    That is so if the best is at that end, and a parabola through the last three scores keeps falling.
    """
    for side, (last, middle, first) in ((-1, scores[:3]), (1, scores[::-1][:3])):
        if last == min(scores) and 3 * last - 3 * middle + first < last - 1e-3 * last:
            return side
    return 0
