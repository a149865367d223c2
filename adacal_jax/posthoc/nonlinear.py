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
from adacal_jax.metrics.temperature import is_masked
from adacal_jax.posthoc.sample import Sample

KNOTS = (0.0, 1.0, 2.0, 4.0, 6.0, 9.0, 14.0)
_KNOT_SPACINGS = (*np.diff(KNOTS).tolist(), math.inf)
_PENALTIES = np.array([0.01, 5, 5, 5, 5, 5, 5, 2, 2])  # Of each weight's square, beside the summed NLL.
# With many classes, the fit merges the classes whose gaps share a bin. The first bin is the top class's.
_BIN_EDGES = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 9, 10, 12, 14, 18])
_BIN_OF_HALF_UNIT = np.searchsorted(_BIN_EDGES, np.arange(38) / 2)  # For the gaps 0, 0.5, ..., 18.5.
_NUM_BINS = len(_BIN_EDGES) + 1
_MAX_FITTED_VALUES = 250_000
_MIN_ERRORS = 5


def _gaps_and_entropy(logits: EitherArray) -> tuple[EitherArray, EitherArray]:
    """Returns the two inputs of the nonlinear stage.

    Returns:
      The gaps, `[N, K]`: how far each class's logit is below the top logit of its row.
      The entropy features, `[N, 2]`: log(h + 0.001) and h, for the row's entropy h, normalised to [0, 1].
    """
    xp = logits.__array_namespace__()
    logs = xp.maximum(log_softmax(logits), -1e9)  # Finite, so that p log(p) is 0 where p is 0.
    entropy = xp.maximum(-(xp.exp(logs) * logs).sum(-1), 0) / math.log(logs.shape[-1])
    return logs.max(-1, keepdims=True) - logs, xp.stack([xp.log(entropy + 0.001), entropy], axis=-1)


def bend(weights: EitherArray, logits: EitherArray) -> EitherArray:
    """Applies the nonlinear stage to `[N, K]` logits, in NumPy or JAX: the new logits are `-g(gap) * scale`.

    A gap is a logit's distance below the top logit of its row. g is increasing and piecewise linear, with
    slopes set by `weights[:7]`. `scale` is a per-row inverse temperature, which `weights[7:]` compute from
    the row's normalised entropy h. Weights of zero change no probability.
    """
    xp = logits.__array_namespace__()
    weights = xp.asarray(weights, dtype=logits.dtype)
    gaps, entropy_features = _gaps_and_entropy(logits)  # The features are log(h + 0.001) and h.
    slopes = xp.exp(xp.cumsum(weights[:7]))
    # g sums each slope times the part of the gap in its interval. With knots at 0, 1, 2, 4, ..., a gap of 2.5
    # gives `slopes[0] * 1 + slopes[1] * 1 + slopes[2] * 0.5`.
    bent_gaps = sum(slopes[k] * xp.clip(gaps - KNOTS[k], 0, _KNOT_SPACINGS[k]) for k in range(len(KNOTS)))
    scale = xp.exp((entropy_features * weights[None, 7:]).sum(-1, keepdims=True))  # `[N, 1]`
    return xp.where(is_masked(logits), logits, -bent_gaps * scale)


def _merged_gaps(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bins each row's K classes by their gap below the top logit, to speed up a fit with many classes.

    Returns each bin's mean gap and the log of its number of classes, both `[N, _NUM_BINS]`.
    """
    # A faster `searchsorted(_BIN_EDGES, gaps)`: every edge is a multiple of 0.5, so round each gap up to such
    # a multiple, and look its bin up in a table. The table's last entry serves all larger gaps.
    bins = _BIN_OF_HALF_UNIT[np.minimum(np.ceil(2 * gaps), len(_BIN_OF_HALF_UNIT) - 1).astype(np.intp)]
    # Each gap's position in the flattened result, so that one `bincount` serves all the rows.
    positions = (bins + _NUM_BINS * np.arange(len(gaps))[:, None]).ravel()
    counts = np.bincount(positions, minlength=len(gaps) * _NUM_BINS).reshape(-1, _NUM_BINS)
    sums = np.bincount(positions, gaps.ravel(), minlength=counts.size).reshape(counts.shape)
    return sums / np.maximum(counts, 1), np.log(np.maximum(counts, 1e-300))  # Empty bins avoid log(0).


class _Likelihood:
    """The penalised NLL of the stage on some rows, as a function of its `[9]` weights w0 to w8.

    A row has C columns: one for each class or, with many classes, one for each bin of similar gaps.

    Attributes:
      pieces: `[N, C, 7]`, how much of each gap lies between each pair of knots. So `pieces @ slopes` is g(d).
        A gap of 3 gives [1, 1, 1, 0, 0, 0, 0].
      log_class_counts: the log of how many classes each column stands for: `[N, C]`, or just 0 without bins.
      true_class_pieces: `[N, 7]`, the pieces of the true class.
      entropy_features: `[N, 2]`, log(h + 0.001) and h.
    """

    def __init__(self, logits: np.ndarray, sample: Sample):
        # Precompute all that does not depend on the weights, so that g(gap) is just `pieces @ slopes`.
        # A gap is a logit's distance below the top one.
        gaps, entropy_features = _gaps_and_entropy(logits)
        gaps = np.minimum(gaps, 1e4)  # A logit of -inf has a gap of about 1e9. exp(-1e4) is still 0.
        true_class_gaps = gaps[np.arange(len(gaps)), sample.labels]
        self.log_class_counts: np.ndarray | float = 0.0  # log(1): each column is one class.
        if gaps.shape[1] > _NUM_BINS:  # With many classes, those with similar gaps share a column.
            gaps, self.log_class_counts = _merged_gaps(gaps)
        # Split each gap at the knots 0, 1, 2, 4, ... into 7 pieces: 2.5 gives [1, 1, 0.5, 0, 0, 0, 0].
        self.pieces = np.clip(gaps[..., None].astype(np.float64) - KNOTS, 0, _KNOT_SPACINGS)
        self.true_class_pieces = np.clip(
            true_class_gaps[:, None].astype(np.float64) - KNOTS, 0, _KNOT_SPACINGS
        )
        self.entropy_features = entropy_features.astype(np.float64)
        self.row_weights = sample.weights

    def loss_and_probabilities(self, w: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the summed NLL plus an L2 penalty at the `[9]` weights `w`, and the `[N, C]` probabilities.

        A class's new logit is `-scale * g(gap)`, where the gap is its distance below the top logit. g is
        piecewise linear: `pieces @ slopes`, with the gap split into 7 pieces at the knots. `w[:7]` set the
        slopes, and `w[7:]` the scale. Each of the C columns is a class, or a bin of similar classes.
        """
        slopes = np.exp(w[:7].cumsum())  # `[7]`: exp(w0), exp(w0 + w1), ...
        scale = np.exp(self.entropy_features @ w[7:])  # `[N]`, an inverse temperature for each row.
        # Adding `log_class_counts` counts a column once for each of its classes.
        exp_logits = np.exp(self.log_class_counts - scale[:, None] * (self.pieces @ slopes))
        total = exp_logits.sum(1)  # At least 1, from the top class.
        nll = np.log(total) + scale * (self.true_class_pieces @ slopes)  # log(total) minus the true logit.
        return float(self.row_weights @ nll + _PENALTIES @ w**2), exp_logits / total[:, None]

    def _jacobian(self, w: np.ndarray) -> np.ndarray:
        """Returns the `[N, 7, 9]` Jacobian of each row's 7 scaled slopes with respect to the 9 weights `w`.

        A row's logits are piecewise linear in its gaps, with the slope `scale * slopes[j]` on piece j. That
        is `exp(w0 + ... + wj + entropy_features @ [w7, w8])`, so its gradient is itself times the exponent's.
        """
        slopes, scale = np.exp(w[:7].cumsum()), np.exp(self.entropy_features @ w[7:])  # `[7]` and `[N]`.
        # The exponent's gradient is 1 for w0 to wj (a lower triangle), and the features for w7 and w8.
        wrt_slopes = np.broadcast_to(np.tril(np.ones((7, 7))), (len(scale), 7, 7))
        wrt_entropy = np.broadcast_to(self.entropy_features[:, None], (len(scale), 7, 2))
        return np.concatenate([wrt_slopes, wrt_entropy], 2) * (scale[:, None] * slopes)[..., None]

    def fisher_newton_step(self, w: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the `[9]` Newton step to subtract from `w`, and twice the drop in loss that it predicts.

        The Fisher information stands in for the Hessian. A row's logits are `-pieces @ scaled_slopes`, where
        `pieces`, `[C, 7]`, are its fixed gaps below the top logit, split at the knots. J is the Jacobian of
        `scaled_slopes` in `w`, and `probs` are the `[N, C]` probabilities at `w`. Summing over weighted rows:

            gradient = sum(J.T @ (true_class_pieces - mean)) + 2 * _PENALTIES * w
            fisher = sum(J.T @ covariance @ J) + diag(2 * _PENALTIES)
        """
        jacobian = self._jacobian(w)  # `[N, 7, 9]`
        # The mean and covariance of each row's pieces over its C columns, under its probabilities.
        pieces_times_probs = (self.pieces * probs[..., None]).transpose(0, 2, 1)  # `[N, 7, C]`
        mean = pieces_times_probs.sum(2)  # `[N, 7]`
        covariance = pieces_times_probs @ self.pieces - mean[:, :, None] * mean[:, None]  # `[N, 7, 7]`
        # Stacking all the rows turns each `sum(J.T @ x)` into a single matrix product.
        stacked_jacobians = (jacobian * self.row_weights[:, None, None]).reshape(-1, 9)  # `[N * 7, 9]`
        gradient = stacked_jacobians.T @ (self.true_class_pieces - mean).ravel() + 2 * _PENALTIES * w
        fisher = stacked_jacobians.T @ (covariance @ jacobian).reshape(-1, 9) + np.diag(2 * _PENALTIES)
        step = np.linalg.solve(fisher, gradient)
        return step, float(step @ gradient)


def subsample_for_speed(sample: Sample) -> Sample:
    """Caps the rows at 25,000, or as few as 12,000 with many classes. That suffices to fit 9 weights."""
    classes = sample.log_scores.shape[1]
    # A row's cost grows with its classes, up to `_NUM_BINS`: beyond that, the fit merges similar classes.
    max_rows = _MAX_FITTED_VALUES // min(max(classes, 10), _NUM_BINS)
    return sample.subsampled(most_values=max_rows * classes)  # Its cap is on rows times columns.


def fit_bend(logits: np.ndarray, sample: Sample) -> np.ndarray:
    """Fits the `[9]` weights w by penalised maximum likelihood, given the linear stage's `[N, K]` logits.

    With few misclassified rows a fit would only drive the probabilities to 0 and 1. It then returns zeros,
    which change no probability.
    """
    # Count the misclassified rows that have any weight.
    if np.count_nonzero(sample.weights[logits.argmax(1) != sample.labels]) < _MIN_ERRORS:
        return np.zeros(9)
    likelihood, w = _Likelihood(logits, sample), np.zeros(9)
    loss, probs = likelihood.loss_and_probabilities(w)
    for _ in range(30):  # Fisher scoring: Newton's method, with the Fisher information as the Hessian.
        step, twice_predicted_fall = likelihood.fisher_newton_step(w, probs)
        if twice_predicted_fall < 0.02:  # Converged: the summed loss would fall by under 0.01 nats.
            break
        step /= max(1, np.abs(step).max())  # No weight moves by more than 1.
        for _ in range(20):  # Backtracking line search.
            new_loss, probs = likelihood.loss_and_probabilities(w - step)
            if new_loss < loss:
                break
            step /= 2
        else:  # No fraction of the step lowers the loss.
            break
        w, loss = w - step, new_loss
    return w
