"""A nonlinear stage that follows temperature, vector or matrix scaling, which are linear in the logits.

Take a row's log-probabilities x, each class's gap `d = max(x) - x`, and the entropy h divided by log K. The
new logits are `-g(d) * exp(w7 log(h + 0.001) + w8 h)`. Here g is continuous, increasing and piecewise linear,
with `g(0) = 0` and the slopes `exp(w0)`, `exp(w0 + w1)`, ... between `KNOTS`. A row keeps its order of
classes.
"""

import math

import numpy as np

from adacal_jax.metrics.inputs import EitherArray
from adacal_jax.metrics.log_space import log_softmax
from adacal_jax.posthoc.sample import Sample, is_masked

KNOTS = (0.0, 1.0, 2.0, 4.0, 6.0, 9.0, 14.0)
_WIDTHS = (*np.diff(KNOTS).tolist(), math.inf)
_PENALTIES = np.array([0.01, 5, 5, 5, 5, 5, 5, 2, 2])  # Of each weight's square, beside the summed NLL.
# With many classes, the fit merges the classes whose gaps share a cell. The first cell is the top class's.
_CELL_EDGES = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 9, 10, 12, 14, 18])
_CELL_OF_HALF_UNIT = np.searchsorted(_CELL_EDGES, np.arange(38) / 2)  # For the gaps 0, 0.5, ..., 18.5.
_NUM_CELLS = len(_CELL_EDGES) + 1
_MAX_FITTED_VALUES = 250_000
_MIN_ERRORS = 5  # With fewer wrong rows, the fit would only drive the probabilities towards 0 and 1.


def _gaps_and_entropy(logits: EitherArray) -> tuple[EitherArray, EitherArray]:
    """Returns the `[N, K]` gaps below the top class, and `[N, 2]` log(h + 0.001) and normalised entropy h."""
    xp = logits.__array_namespace__()
    logs = xp.maximum(log_softmax(logits), -1e9)  # Finite, so that p log(p) is 0 where p is 0.
    entropy = xp.maximum(-(xp.exp(logs) * logs).sum(-1), 0) / math.log(logs.shape[-1])
    return logs.max(-1, keepdims=True) - logs, xp.stack([xp.log(entropy + 0.001), entropy], axis=-1)


def bend(weights: EitherArray, logits: EitherArray) -> EitherArray:
    """Applies the stage (see the module's docstring) to `[N, K]` logits, in NumPy or JAX.

    Of the `[9]` weights, the first 7 give the slopes between the knots, and the last 2 the entropy's scale.
    """
    xp = logits.__array_namespace__()
    weights = xp.asarray(weights, dtype=logits.dtype)
    gaps, entropy = _gaps_and_entropy(logits)
    slopes = xp.exp(xp.cumsum(weights[:7]))
    bent_gaps = sum(slopes[k] * xp.clip(gaps - KNOTS[k], 0, _WIDTHS[k]) for k in range(len(KNOTS)))
    scale = xp.exp((entropy * weights[None, 7:]).sum(-1, keepdims=True))
    return xp.where(is_masked(logits), logits, -bent_gaps * scale)


def _merged_gaps(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bins each row of `[N, K]` gaps. Returns each cell's mean gap and log count, `[N, C]`."""
    # Every cell edge is a multiple of 0.5, so a gap's cell can be looked up by its number of half units.
    cells = _CELL_OF_HALF_UNIT[np.minimum(np.ceil(2 * gaps), len(_CELL_OF_HALF_UNIT) - 1).astype(np.intp)]
    # Give each row its own range of cell numbers, so that one `bincount` serves all the rows.
    cells = (cells + _NUM_CELLS * np.arange(len(gaps))[:, None]).ravel()
    counts = np.bincount(cells, minlength=len(gaps) * _NUM_CELLS).reshape(-1, _NUM_CELLS)
    sums = np.bincount(cells, gaps.ravel(), minlength=counts.size).reshape(counts.shape)
    return sums / np.maximum(counts, 1), np.log(np.maximum(counts, 1e-300))


class _Likelihood:
    """The penalised NLL of the stage on some rows, as a function of its `[9]` weights.

    Attributes:
      pieces: `[N, C, 7]`, how much of each gap lies between each pair of knots. So `pieces @ slopes` is g(d).
        A gap of 3 gives [1, 1, 1, 0, 0, 0, 0].
      log_counts: `[N, C]`, the log of how many classes each of those C columns stands for.
      label_pieces: `[N, 7]`, the pieces of the true class.
      entropy: `[N, 2]`, from `_gaps_and_entropy`.
    """

    def __init__(self, logits: np.ndarray, sample: Sample):
        gaps, entropy = _gaps_and_entropy(logits)
        gaps = np.minimum(gaps, 1e4)
        label_gaps = gaps[np.arange(len(gaps)), sample.labels]
        self.log_counts: np.ndarray | float = 0.0
        if gaps.shape[1] > _NUM_CELLS:  # With many classes, those with similar gaps share a column.
            gaps, self.log_counts = _merged_gaps(gaps)
        self.pieces = np.clip(gaps[..., None].astype(np.float64) - KNOTS, 0, _WIDTHS)
        self.label_pieces = np.clip(label_gaps[:, None].astype(np.float64) - KNOTS, 0, _WIDTHS)
        self.entropy = entropy.astype(np.float64)
        self.row_weights = sample.weights

    def loss_and_probabilities(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the penalised summed NLL at the stage's `[9]` weights, and the `[N, C]` probabilities.

        `pieces` holds the gaps split at the knots, so `pieces @ slopes` is g(d). Each of its C columns
        stands for `exp(log_counts)` classes. `label_pieces` is the same for the true class.
        """
        slopes, scale = np.exp(weights[:7].cumsum()), np.exp(self.entropy @ weights[7:])
        exp_logits = np.exp(self.log_counts - scale[:, None] * (self.pieces @ slopes))
        total = exp_logits.sum(1)  # At least 1, from the top class.
        nll = np.log(total) + scale * (self.label_pieces @ slopes)
        return float(self.row_weights @ nll + _PENALTIES @ weights**2), exp_logits / total[:, None]

    def scoring_step(self, weights: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the `[9]` Fisher scoring step to subtract, and twice the fall in the loss that it promises.

        This is Newton's method with the Fisher information as the Hessian. `probs` are those at `weights`.
        `pieces` is `[N, C, 7]`: each class's gap, split at the knots. `label_pieces` is the true class's.
        """
        slopes, scale = np.exp(weights[:7].cumsum()), np.exp(self.entropy @ weights[7:])
        # A negated logit is `scale * pieces @ slopes`. The `[N, 7, 9]` Jacobian maps its pieces to its
        # gradient. The block for the 7 slope weights is triangular, as a log-slope is their cumulative sum.
        by_slope = np.broadcast_to(np.tril(np.ones((7, 7))), (len(scale), 7, 7))
        by_entropy = np.broadcast_to(self.entropy[:, None], (len(scale), 7, 2))
        jacobian = np.concatenate([by_slope, by_entropy], 2) * (scale[:, None] * slopes)[..., None]
        # The `[N, 7]` mean and `[N, 7, 7]` covariance of each row's pieces, under its probabilities.
        weighted_pieces = (self.pieces * probs[..., None]).transpose(0, 2, 1)
        mean = weighted_pieces.sum(2)
        covariance = weighted_pieces @ self.pieces - mean[:, :, None] * mean[:, None]
        # As `[9, N * 7]`, so that one product sums over the rows and the pieces.
        weighted_jacobian = (jacobian * self.row_weights[:, None, None]).reshape(-1, 9).T
        gradient = weighted_jacobian @ (self.label_pieces - mean).ravel() + 2 * _PENALTIES * weights
        fisher = weighted_jacobian @ (covariance @ jacobian).reshape(-1, 9) + np.diag(2 * _PENALTIES)
        step = np.linalg.solve(fisher, gradient)
        return step, float(step @ gradient)


def stage_sample(sample: Sample) -> Sample:
    """Returns the rows to fit the stage on. Its nine weights need no more than some thousands."""
    classes = sample.logs.shape[1]
    # The fit merges a row's classes into at most `_NUM_CELLS` values. Counting at least 10 caps the rows when
    # there are few classes.
    values_per_row = min(max(classes, 10), _NUM_CELLS)
    # This keeps `_MAX_FITTED_VALUES / values_per_row` rows, as `thinned` counts `classes` values a row.
    return sample.thinned(_MAX_FITTED_VALUES * classes // values_per_row)


def fit_bend(logits: np.ndarray, sample: Sample) -> np.ndarray:
    """Fits the `[9]` weights by penalised maximum likelihood, given the linear stage's `[N, K]` logits."""
    if np.count_nonzero(sample.weights * (logits.argmax(1) != sample.labels)) < _MIN_ERRORS:
        return np.zeros(9)
    likelihood, weights = _Likelihood(logits, sample), np.zeros(9)
    loss, probs = likelihood.loss_and_probabilities(weights)
    for _ in range(30):
        step, promised_fall = likelihood.scoring_step(weights, probs)
        if promised_fall < 0.02:
            break
        step /= max(1, np.abs(step).max())  # No weight moves by more than 1.
        for _ in range(20):  # Backtracking line search.
            new_loss, probs = likelihood.loss_and_probabilities(weights - step)
            if new_loss < loss:
                break
            step /= 2
        else:  # No fraction of the step lowers the loss.
            break
        weights, loss = weights - step, new_loss
    return weights
