"""Ranking metrics. They complement calibration, since a calibrated model may still discriminate poorly."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, as_array, checked_inputs
from adacal_jax.metrics.inputs import EitherArray, Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.scores import is_correct


def _share_above(counts: EitherArray) -> EitherArray:
    """Given `counts` by score from high to low, returns the share above each score. A tie counts as half."""
    shares = counts / counts.sum(-1, keepdims=True)
    return shares.cumsum(-1) - shares / 2


class ThresholdCounts(NamedTuple):
    """Weighted counts at each score threshold, from the highest score to the lowest.

    The thresholds are on the last axis, and some may have no examples. The arrays may be JAX or NumPy arrays.

    Attributes:
      hits: the weight of the positive examples (or correct predictions) that each threshold adds.
      misses: the weight of the negative examples (or wrong predictions) that each threshold adds.
    """

    hits: EitherArray
    misses: EitherArray

    def _cumulative_rate(self, counts: jax.Array) -> jax.Array:
        """Returns the share of `counts` (hits or misses) among the examples at or above each threshold."""
        total_above = (self.hits + self.misses).cumsum(-1)
        return counts.cumsum(-1) / (total_above + (total_above == 0))  # With no examples yet, divide by 1.

    def auroc(self) -> jax.Array:
        """Returns the area under the ROC curve: P(a random positive outscores a random negative)."""
        return (self.misses / self.misses.sum(-1, keepdims=True) * _share_above(self.hits)).sum(-1)

    def auroc_influences(self) -> tuple[EitherArray, EitherArray]:
        """Returns, at each score, how much one more positive would change AUROC, and one more negative.

        These are the terms of DeLong's variance. AUROC is the mean of `negatives_below` over the positives,
        and also the mean of `positives_above` over the negatives.
        """
        negatives_below, positives_above = 1 - _share_above(self.misses), _share_above(self.hits)
        area = self.misses @ positives_above / self.misses.sum()
        # One more value x changes a mean of n values by about (x - mean) / n.
        return (negatives_below - area) / self.hits.sum(), (positives_above - area) / self.misses.sum()

    def average_precision(self) -> jax.Array:
        """Returns the mean over the hits of the precision at their threshold."""
        return (self.hits * self._cumulative_rate(self.hits)).sum(-1) / self.hits.sum(-1)

    def aurc(self) -> jax.Array:
        """Returns the area under the risk-coverage curve."""
        size = self.hits + self.misses
        return (size * self._cumulative_rate(self.misses)).sum(-1) / size.sum(-1)


def _curve(scores: jax.Array, hits: jax.Array, top: TopPredictions) -> ThresholdCounts:
    """Sums the weights of the hits and of the misses at each distinct score, highest first.

    Shapes are static, so both results are `[N]`, and end in zeros if some scores tie.
    """
    # Each row's rank among the distinct scores: tied rows share one.
    _, ranks = jnp.unique(-scores, return_inverse=True, size=scores.size)
    return ThresholdCounts(
        hits=jnp.bincount(ranks, top.row_weights * hits, length=scores.size),
        misses=jnp.bincount(ranks, top.row_weights * ~hits, length=scores.size),
    )


def _read_score_curve(
    inputs: Inputs, top: TopPredictions, *, read: Callable[[ThresholdCounts], jax.Array]
) -> jax.Array:
    """Counts the positives and negatives at each binary score, and returns the metric `read` of the counts.

    `top` supplies each row's label, mask and weight. Its `confidence` is not used: that is the sigmoid of the
    score, which would round large scores into ties.
    """
    scores = jnp.where(top.mask, jnp.ravel(inputs.values).astype(jnp.float32), 0)
    # For a binary score, `top.correct` is whether the label is positive.
    return read(_curve(scores, hits=top.correct, top=top))


def confidence_curve(inputs: Inputs, top: TopPredictions) -> ThresholdCounts:
    """Counts correct and wrong predictions at each confidence, from the highest down."""
    confidence = jnp.maximum(top.confidence, 1 - top.confidence) if inputs.is_binary else top.confidence
    return _curve(confidence, is_correct(inputs, top), top)


def _aurc(inputs: Inputs, top: TopPredictions) -> jax.Array:
    return confidence_curve(inputs, top).aurc()


def _measure_ranking(
    read: Callable[[ThresholdCounts], jax.Array],
    scores: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_label: int | None,
    multilabel: bool,
) -> jax.Array:
    """Runs a metric of binary scores. They are read as log-odds, so that any real number is valid."""
    scores = as_array(scores, "scores")
    if isinstance(scores, np.ndarray) and scores.dtype == np.float64:
        # Float32 would round scores near 1 into ties, so use ranks. Invalid values stay, to be caught.
        _, ranks = np.unique(scores, return_inverse=True)
        scores = np.where(np.isfinite(scores), ranks.reshape(scores.shape), scores)
    inputs = checked_inputs(
        scores,
        labels,
        mask,
        from_logits=True,
        binary=True,
        weights=weights,
        ignore_label=ignore_label,
        multilabel=multilabel,
    )
    return run_metric(_read_score_curve, inputs, read=read)


def auroc(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_label: int | None = None,
    multilabel: bool = False,
) -> jax.Array:
    """Area under the ROC curve of a binary classifier.

    This is the probability that a random positive example scores higher than a random negative one, with a
    tie counting as one half.

    Args:
      scores: `[...]` any real numbers that increase with P(positive), such as probabilities or log-odds.
      labels: `[...]` 1 for a positive example and 0 for a negative one.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      weights: `[...]` non-negative sample weights.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1], or NaN if only one class is present. Higher is better.

    >>> print(auroc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]))
    0.75
    """
    return _measure_ranking(ThresholdCounts.auroc, scores, labels, mask, weights, ignore_label, multilabel)


def average_precision(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_label: int | None = None,
    multilabel: bool = False,
) -> jax.Array:
    """Average precision of a binary classifier, which summarises its precision-recall curve.

    This is the mean, over the positive examples, of the precision when that example's score is the threshold.

    Args:
      scores: `[...]` any real numbers that increase with P(positive), such as probabilities or log-odds.
      labels: `[...]` 1 for a positive example and 0 for a negative one.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      weights: `[...]` non-negative sample weights.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1], or NaN if there are no positive examples. Higher is better.
    """
    return _measure_ranking(
        ThresholdCounts.average_precision, scores, labels, mask, weights, ignore_label, multilabel
    )


def aurc(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """Area under the risk-coverage curve, which measures how well confidence supports abstention.

    This is the mean, over the examples, of the error rate among all predictions that are at least as
    confident. With `binary`, the confidence is `max(p, 1 - p)`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return run_metric(_aurc, checked_inputs(probs, labels, **options))
