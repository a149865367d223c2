"""The linear probe: L2-regularised logistic regression on frozen features, fitted to convergence.

The penalty is chosen by cross-validation. All the folds and several penalties are fitted together under
`vmap`, so that an iteration is two large matrix products. Each such fit has its own row weights, which sum
to 1, and are 0 on its held-out rows. L-BFGS works on `params = kernel / scale`, where `scale` is a diagonal
preconditioner.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adacal_jax.metrics.inputs import weights_as_counts
from adacal_jax.metrics.log_space import losses, to_log_space
from adacal_jax.posthoc.multiclass import fit_temperature
from adacal_jax.posthoc.sample import FOLDS, Sample

# A penalty is on half the squared weights, beside the summed NLL, for features of mean squared length 1.
_PENALTIES = 0.064 * 4.0 ** np.arange(-6, 12)
_FIRST, _AT_ONCE = 6, 3  # The index of the first penalty to try, and how many are fitted together.
_BIAS_PENALTY = 0.01  # Keeps the bias of a class that a fold lacks finite.
_TOLERANCE, _MAX_ITERATIONS = 5e-5, 1000


class Probe(NamedTuple):
    """A head for unstandardised features, and `[N, K]` out-of-fold logits. Both include a temperature."""

    head: dict[str, np.ndarray]
    held_out_logits: np.ndarray
    held_out_nll: float
    penalty: float
    train_loss: float


class _Problem(NamedTuple):
    """One fit: one penalty, on one fold's training rows or on all the rows."""

    row_weights: jax.Array  # `[N]` row weights that sum to 1. Held-out rows have 0.
    penalties: jax.Array  # `[D]` the L2 penalty on each row of the kernel.
    scale: jax.Array  # `[D]` a preconditioner. The kernel is `params * scale`, for a curvature of about 1.


class _LbfgsState(NamedTuple):
    """The state of L-BFGS. A trial step that does not lower the loss is tried again, shorter."""

    params: jax.Array
    loss: jax.Array
    expected_decrease: jax.Array  # In the loss, for a full step, to first order.
    direction: jax.Array
    step_size: jax.Array
    memory: optax.OptState


def _step(x: jax.Array, targets: jax.Array, problem: _Problem, state: _LbfgsState) -> _LbfgsState:
    """Tries one L-BFGS step, on features `x` `[N, D]` and one-hot `targets` `[N, K]`.

    This is a backtracking line search. If the step lowers the loss, it returns the state at the new point.
    If not, it returns the old state with a quarter of the step size, to try again.
    """
    params = state.params - state.step_size * state.direction
    kernel = params * problem.scale[:, None]  # `params` are preconditioned, so undo that.
    log_probs = jax.nn.log_softmax(jnp.matmul(x, kernel, precision="highest"))
    # The loss is the L2 penalty plus the weighted NLL. Its gradient is written out: x.T @ (p - y) + penalty.
    penalty_gradient = problem.penalties[:, None] * kernel
    loss = (penalty_gradient * kernel).sum() / 2 - (problem.row_weights * (targets * log_probs).sum(1)).sum()
    residuals = (jnp.exp(log_probs) - targets) * problem.row_weights[:, None]
    gradient = (jnp.matmul(x.T, residuals, precision="highest") + penalty_gradient) * problem.scale[:, None]
    direction, memory = optax.scale_by_lbfgs().update(gradient, state.memory, params)
    accepted = _LbfgsState(
        params=params,
        loss=loss,
        expected_decrease=(gradient * direction).sum(),  # In the loss, for a full step, to first order.
        direction=direction,
        step_size=jnp.ones_like(loss),
        memory=memory,
    )
    rejected = state._replace(step_size=state.step_size / 4)
    return jax.tree.map(lambda new, old: jnp.where(loss < state.loss, new, old), accepted, rejected)


_step_all_fits = jax.jit(jax.vmap(_step, in_axes=(None, None, 0, 0)), donate_argnums=3)


@jax.jit
@jax.vmap
def _initial_state(params: jax.Array) -> _LbfgsState:
    # With no direction and an infinite loss, the first step only evaluates `params`, and is accepted.
    infinity = jnp.array(jnp.inf, jnp.float32)
    return _LbfgsState(
        params=params,
        loss=infinity,
        expected_decrease=infinity,
        direction=0 * params,
        step_size=jnp.ones((), jnp.float32),
        memory=optax.scale_by_lbfgs().init(params),
    )


def _solve(x: jax.Array, targets: jax.Array, problems: _Problem) -> np.ndarray:
    """Fits a batch of logistic regressions by L-BFGS, and returns their `[fits, features, classes]` kernels.

    They share `x` and the one-hot `targets`. Each field of `problems` has one row for each fit. L-BFGS starts
    from zero, and works on `params = kernel / scale`, where `problems.scale` is a diagonal preconditioner.
    """
    num_fits, num_features = problems.scale.shape
    state = _initial_state(np.zeros((num_fits, num_features, targets.shape[1]), np.float32))
    for _ in range(_MAX_ITERATIONS):
        state = _step_all_fits(x, targets, problems, state)
        # `expected_decrease` is the fall in the loss for a step of size 1.
        next_step_decrease = np.asarray(state.expected_decrease) * np.asarray(state.step_size)
        if (next_step_decrease < _TOLERANCE * np.asarray(state.loss)).all():
            break
    return np.asarray(state.params) * np.asarray(problems.scale)[..., None]


def stratified_folds(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns each row's fold, with classes spread evenly. A group stays whole, as its first row's class."""
    groups = np.arange(len(labels)) if groups is None else groups
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    class_of_group = labels[first_rows]
    # Sort the groups by class, at random within a class, and deal them out to the folds in turn.
    shuffled_groups = np.random.RandomState(0).permutation(len(first_rows))
    sorted_groups = shuffled_groups[np.argsort(class_of_group[shuffled_groups], kind="stable")]
    fold_of_group = np.empty_like(shuffled_groups)
    fold_of_group[sorted_groups] = np.arange(len(sorted_groups)) % FOLDS
    return fold_of_group[group_of_row]


class _CrossValidation:
    """Fits a penalty without each fold, and on all the rows. It takes the arguments of `fit_probe`."""

    def __init__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        num_classes: int,
        weights: np.ndarray | None,
        groups: np.ndarray | None,
    ):
        """Prepares what all the fits share: their inputs, their preconditioner and their folds."""
        # 1. The inputs of the regression, `[N, D + 1]`.
        self._labels, self._feature_means = labels, features.mean(0)
        centred = features - self._feature_means
        # Rotate to the principal components, as uncorrelated features are easy to precondition, and scale
        # them to a mean squared length of 1. A last column of ones carries the bias.
        variances, rotation = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(features))
        total_variance = max(variances.sum(), 1e-30)
        self._rotation = (rotation / np.sqrt(total_variance)).astype(np.float32)
        self._x_with_bias = np.column_stack([centred @ self._rotation, np.ones(len(features), np.float32)])

        # 2. The Hessian's diagonal, for the preconditioner: a column's mean square times p (1 - p), guessed
        # as 0.25 / K. A component's mean square is its share of the variance, and the bias's is 1.
        self._nll_hessian_diagonal = np.append(variances.clip(0) / total_variance, 1) * 0.25 / num_classes

        # 3. Each fit's row weights, `[FOLDS + 1, N]`. Fit k gives fold k no weight. The last uses every row.
        self._sample_weights = (
            np.ones(len(labels)) if weights is None else weights_as_counts(weights.astype(np.float64))
        )
        self._folds = stratified_folds(labels, groups)
        is_training_row = self._folds != np.arange(FOLDS + 1)[:, None]
        self._weights_by_fit = self._sample_weights * is_training_row
        self._weights_by_fit /= np.maximum(self._weights_by_fit.sum(1, keepdims=True), 1e-30)
        self._device_x = jnp.asarray(self._x_with_bias)
        self._device_one_hot = jnp.asarray(np.eye(num_classes, dtype=np.float32)[labels])

    def probes(self, candidates: np.ndarray) -> list[Probe]:
        """Cross-validates each of the `[P]` L2 penalties `candidates`, and returns a `Probe` for each.

        A penalty needs `FOLDS + 1` fits: one without each fold, and one on all the rows. They are all solved
        as one batch, in the order (penalty 0, fold 0), (penalty 0, fold 1), ..., (penalty 1, fold 0), ...
        """
        # `[P, features + 1]`: the candidate on every feature, and then a fixed penalty on the bias.
        by_candidate = np.full((len(candidates), self._x_with_bias.shape[1]), _BIAS_PENALTY)
        by_candidate[:, :-1] = candidates[:, None]
        # A fit's NLL is a mean, not a sum, so divide its penalty by the number of examples.
        penalties_by_fit = by_candidate.repeat(FOLDS + 1, axis=0) / self._sample_weights.sum()
        # Rescaling each coefficient by this brings the diagonal of the loss's Hessian to about 1.
        preconditioner = (self._nll_hessian_diagonal + penalties_by_fit) ** -0.5
        problems = _Problem(
            row_weights=jnp.asarray(np.tile(self._weights_by_fit, (len(candidates), 1)), jnp.float32),
            penalties=jnp.asarray(penalties_by_fit, jnp.float32),
            scale=jnp.asarray(preconditioner, jnp.float32),
        )
        kernels_by_penalty = np.split(_solve(self._device_x, self._device_one_hot, problems), len(candidates))
        return list(map(self._scored, candidates, kernels_by_penalty))

    def _scored(self, penalty: float, fits: np.ndarray) -> Probe:
        """Returns a penalty's head for the original features, with its out-of-fold logits and NLL.

        `fits` is `[FOLDS + 1, D + 1, K]`: the coefficients fitted without each fold, then those fitted on all
        the rows. Their last row is the intercept, which multiplies the column of ones in `_x_with_bias`.
        """
        labels, full_fit = self._labels, fits[FOLDS]
        logits = np.empty((len(labels), fits.shape[-1]), np.float32)
        for fold in range(FOLDS):
            logits[self._folds == fold] = self._x_with_bias[self._folds == fold] @ fits[fold]
        # The penalty also changes the confidence, so judge it after temperature scaling.
        log_probs = np.asarray(to_log_space(logits.astype(np.float64), from_logits=True))
        temperature = float(
            fit_temperature(Sample(log_probs, labels, weights=self._sample_weights))["temperature"]
        )
        slopes, intercept = full_fit[:-1], full_fit[-1]
        # Rewrite `((features - means) @ rotation @ slopes + intercept) / temperature`
        # as `features @ head_kernel + bias`.
        head_kernel = self._rotation @ slopes / temperature
        # `_weights_by_fit[FOLDS]` covers every row and sums to 1, so the products are weighted means.
        return Probe(
            head={"kernel": head_kernel, "bias": intercept / temperature - self._feature_means @ head_kernel},
            held_out_logits=logits / temperature,
            held_out_nll=float(self._weights_by_fit[FOLDS] @ losses(log_probs / temperature, labels)),
            penalty=penalty,
            train_loss=float(self._weights_by_fit[FOLDS] @ losses(self._x_with_bias @ full_fit, labels)),
        )


def fit_probe(
    features: np.ndarray,
    labels: np.ndarray,
    num_classes: int,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Probe:
    """Fits logistic regression on all the rows, choosing the L2 penalty by cross-validation.

    The best penalty has the lowest out-of-fold NLL after temperature scaling. The search fits `_AT_ONCE`
    neighbouring values of the grid `_PENALTIES` at a time, and moves on while the best may lie further out.

    Args:
      features: `[N, D]`.
      labels: `[N]` class indices.
      num_classes: K.
      weights: `[N]` sample weights.
      groups: `[N]` group IDs. A group stays in one fold.
      progress: called with a line on each penalty.
    """
    cross_validation = _CrossValidation(features, labels, num_classes, weights, groups)
    probes: dict[int, Probe] = {}  # By their index into `_PENALTIES`.
    start = _FIRST
    while 0 <= start < len(_PENALTIES):
        for index, probe in enumerate(cross_validation.probes(_PENALTIES[start : start + _AT_ONCE]), start):
            probes[index] = probe
            progress(f"Penalty {probe.penalty:.3g}: cross-validated NLL {probe.held_out_nll:.4f}")
        # `side` is -1 to try smaller penalties next, 1 to try larger ones, and 0 to stop.
        if not (side := _side_to_extend([probes[index].held_out_nll for index in sorted(probes)])):
            break
        start = max(probes) + 1 if side > 0 else min(probes) - _AT_ONCE
    return min(probes.values(), key=lambda probe: probe.held_out_nll)


def _side_to_extend(nlls: list[float]) -> int:
    """Returns -1 or 1 if a penalty below or above those tried may well be better, and otherwise 0.

    That is so if the best NLL is at that end, and the next is predicted to be over 0.1% lower.
    `nlls` are in order of penalty.
    """
    # At each end, take the three last NLLs from the outside in.
    for side, (outer, middle, inner) in ((-1, nlls[:3]), (1, nlls[::-1][:3])):
        predicted = 3 * outer - 3 * middle + inner  # The parabola through the three, one step further out.
        if outer == min(nlls) and predicted < outer - 1e-3 * outer:
            return side
    return 0
