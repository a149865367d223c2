"""A nonlinear stage that follows temperature, vector or matrix scaling, which are linear in the logits.

Take a row's log-probabilities x, each class's gap `d = max(x) - x`, and the entropy h divided by log K. The
new logits are `-g(d) * exp(w7 log(h + 0.001) + w8 h)`. Here g is continuous, increasing and piecewise linear,
with `g(0) = 0` and the slopes `exp(w0)`, `exp(w0 + w1)`, ... between `KNOTS`. A row keeps its order of
classes.
"""

import math
from typing import NamedTuple

import numpy as np

from adacal_jax.metrics.inputs import EitherArray
from adacal_jax.metrics.log_space import log_softmax
from adacal_jax.posthoc.sample import Sample, is_masked

KNOTS = (0.0, 1.0, 2.0, 4.0, 6.0, 9.0, 14.0)
_WIDTHS = (*np.diff(KNOTS).tolist(), math.inf)
_PENALTIES = np.array([0.01, 5, 5, 5, 5, 5, 5, 2, 2])  # Of each weight's square, beside the summed NLL.
# With many classes, the fit merges the classes whose gaps share a cell. The first cell is the top class's.
_CELL_EDGES = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 9, 10, 12, 14, 18])
_CELL_OF_HALF_UNIT = np.searchsorted(_CELL_EDGES, np.arange(38) / 2)
_MAX_FITTED_VALUES = 250_000
_MIN_ERRORS = 5  # With fewer wrong rows, the fit would only drive the probabilities towards 0 and 1.


def _gaps_and_entropy(logits: EitherArray) -> tuple[EitherArray, EitherArray]:
    """Returns the `[N, K]` gaps below the top class, and the `[N, 2]` entropy terms."""
    xp, logs = logits.__array_namespace__(), log_softmax(logits)
    logs = xp.maximum(logs, -1e9)
    entropy = xp.maximum(-(xp.exp(logs) * logs).sum(-1), 0) / math.log(logs.shape[-1])
    return logs.max(-1, keepdims=True) - logs, xp.stack([xp.log(entropy + 0.001), entropy], axis=-1)


def bend(weights: EitherArray, logits: EitherArray) -> EitherArray:
    """Applies the stage with `[9]` weights to `[N, K]` logits, in NumPy or JAX."""
    xp = logits.__array_namespace__()
    weights = xp.asarray(weights, dtype=logits.dtype)
    gaps, entropy = _gaps_and_entropy(logits)
    slopes = xp.exp(xp.cumsum(weights[:7]))
    bent = sum(slopes[k] * xp.clip(gaps - KNOTS[k], 0, _WIDTHS[k]) for k in range(len(KNOTS)))
    return xp.where(
        is_masked(logits), logits, -bent * xp.exp((entropy * weights[None, 7:]).sum(-1, keepdims=True))
    )


class _Design(NamedTuple):
    """The rows of a fit. `pieces` is `[N, C, 7]`: how much of each gap lies between each pair of knots."""

    pieces: np.ndarray
    log_counts: np.ndarray | float  # `[N, C]`: the log of how many classes each column stands for.
    label_pieces: np.ndarray  # `[N, 7]`, for the true class.
    entropy: np.ndarray
    weights: np.ndarray


def _design(logits: np.ndarray, sample: Sample) -> _Design:
    gaps, entropy = _gaps_and_entropy(logits)
    gaps = np.minimum(gaps, 1e4)
    label_gaps = gaps[np.arange(len(gaps)), sample.labels]
    log_counts: np.ndarray | float = 0.0
    if gaps.shape[1] > (width := len(_CELL_EDGES) + 1):
        cells = _CELL_OF_HALF_UNIT[np.minimum(np.ceil(2 * gaps), len(_CELL_OF_HALF_UNIT) - 1).astype(np.intp)]
        cells = (cells + width * np.arange(len(gaps))[:, None]).ravel()
        counts, sums = (
            np.bincount(cells, x, len(gaps) * width).reshape(-1, width) for x in (None, gaps.ravel())
        )
        gaps, log_counts = sums / np.maximum(counts, 1), np.log(np.maximum(counts, 1e-300))

    def pieces(values: np.ndarray) -> np.ndarray:
        return np.clip(values[..., None].astype(np.float64) - KNOTS, 0, _WIDTHS)

    return _Design(pieces(gaps), log_counts, pieces(label_gaps), entropy.astype(np.float64), sample.weights)


def _loss_and_probabilities(weights: np.ndarray, design: _Design) -> tuple[float, np.ndarray]:
    slopes, scale = np.exp(weights[:7].cumsum()), np.exp(design.entropy @ weights[7:])
    terms = np.exp(design.log_counts - scale[:, None] * (design.pieces @ slopes))
    total = terms.sum(1)  # At least 1, from the top class.
    nll = np.log(total) + scale * (design.label_pieces @ slopes)
    return float(design.weights @ nll + _PENALTIES @ weights**2), terms / total[:, None]


def _scoring_step(weights: np.ndarray, probs: np.ndarray, design: _Design) -> tuple[np.ndarray, float]:
    """Returns the Fisher scoring step, and twice the fall in the loss that it promises."""
    slopes, scale = np.exp(weights[:7].cumsum()), np.exp(design.entropy @ weights[7:])
    # A negated logit is `scale * pieces @ slopes`. This `[N, 7, 9]` maps its pieces to its gradient.
    by_slope = np.broadcast_to(np.tril(np.ones((7, 7))), (len(scale), 7, 7))
    by_entropy = np.broadcast_to(design.entropy[:, None], (len(scale), 7, 2))
    jacobian = np.concatenate([by_slope, by_entropy], 2) * (scale[:, None] * slopes)[..., None]
    weighted = (design.pieces * probs[..., None]).transpose(0, 2, 1)
    mean = weighted.sum(2)
    covariance = weighted @ design.pieces - mean[:, :, None] * mean[:, None]
    rows = (jacobian * design.weights[:, None, None]).reshape(-1, 9).T
    gradient = rows @ (design.label_pieces - mean).ravel() + 2 * _PENALTIES * weights
    step = np.linalg.solve(rows @ (covariance @ jacobian).reshape(-1, 9) + np.diag(2 * _PENALTIES), gradient)
    return step, float(step @ gradient)


def stage_sample(sample: Sample) -> Sample:
    """Returns the rows to fit the stage on. Its nine weights need no more than some thousands."""
    classes = sample.logs.shape[1]
    return sample.thinned(_MAX_FITTED_VALUES * classes // min(max(classes, 10), len(_CELL_EDGES) + 1))


def fit_bend(logits: np.ndarray, sample: Sample) -> np.ndarray:
    """Fits the `[9]` weights by penalised maximum likelihood, given the linear stage's `[N, K]` logits."""
    if np.count_nonzero(sample.weights * (logits.argmax(1) != sample.labels)) < _MIN_ERRORS:
        return np.zeros(9)
    design, weights = _design(logits, sample), np.zeros(9)
    loss, probs = _loss_and_probabilities(weights, design)
    for _ in range(30):
        step, promised = _scoring_step(weights, probs, design)
        if promised < 0.02:
            break
        step /= max(1, np.abs(step).max())
        for _ in range(20):
            lower, probs = _loss_and_probabilities(weights - step, design)
            if lower < loss:
                break
            step /= 2
        else:
            break
        weights, loss = weights - step, lower
    return weights
