"""Metrics under distribution shift. The temperature is the one fitted on clean validation data."""

import numpy as np

from adacal_jax._io.files import Json
from adacal_jax.metrics.log_space import expand_log_odds, log_softmax
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.row_scores import score_rows
from adacal_jax.metrics.offline.rows import Rows

SEVERITIES = range(1, 6)


def shifted_metrics(rows: Rows, temperature: float, num_bins: int) -> Json:
    """Returns the metrics of `rows`, which hold logits, before and after (`scaled_*`) temperature scaling."""
    rows = rows.with_clean_weights()
    metrics: Json = {"count": len(rows)}
    for prefix, divisor in (("", 1), ("scaled_", temperature)):
        scored = score_rows(
            rows.with_values(rows.values / np.float32(divisor)), from_logits=True, num_bins=num_bins
        )
        top = scored.top_label  # Each row's top-1 confidence, and in `hits` whether that class is correct.
        metrics |= {
            "accuracy": top.mean(top.hits),  # It has no prefix, as a temperature does not change it.
            f"{prefix}ece": float(top.bin_sums(top.equal_width_bins).ece()),
            f"{prefix}nll": top.mean(scored.losses["nll"]),
            # The mean ECE that a perfectly calibrated model would score by chance.
            f"{prefix}noise_floor": NullDraws(top, Resampler(len(rows), rows.groups)).noise_floor("ece").mean,
        }
    return metrics


def by_severity(corruptions: dict[str, list[Json]]) -> list[Json]:
    """Returns, for each severity, the mean of each metric over the corruptions.

    `corruptions` maps each corruption's name to a list of its metrics, one entry for each severity.
    """
    return [
        {name: float(np.mean([metrics[name] for metrics in at_severity])) for name in at_severity[0]}
        for at_severity in zip(*corruptions.values(), strict=True)
    ]


def _uncertainty(logits: np.ndarray) -> np.ndarray:
    """Returns `1 - confidence` as the sum of the other classes' probabilities, so it does not round to 0."""
    other_log_probs = np.sort(log_softmax(expand_log_odds(logits.astype(np.float64))), axis=1)[:, :-1]
    return np.exp(other_log_probs).sum(1)


def detection_auroc(usual: np.ndarray, unusual: np.ndarray) -> float:
    """Returns the chance that an unusual input scores higher than a usual one, given the scores of each."""
    scores = np.concatenate([usual, unusual])
    is_unusual = np.arange(len(scores)) >= len(usual)
    counts, _ = Outcomes(scores, hits=is_unusual, num_bins=1).counts_by_threshold(scores)  # No bins are used.
    return float(counts.auroc())


def ood_metrics(test_logits: np.ndarray, ood_logits: np.ndarray, temperature: float) -> Json:
    """Measures how well low confidence detects out-of-distribution (OOD) inputs.

    Args:
      test_logits: the logits of the test split, `[N, K]`.
      ood_logits: the logits of the OOD inputs, `[M, K]`.
      temperature: the temperature for the `scaled_*` entries.

    Returns:
      The number of OOD inputs, the detection AUROC and their mean confidence, unscaled and scaled.
    """
    metrics: Json = {"count": len(ood_logits)}
    for prefix, divisor in (("", 1), ("scaled_", temperature)):
        # Each input's `1 - confidence`.
        usual, unusual = _uncertainty(test_logits / divisor), _uncertainty(ood_logits / divisor)
        metrics |= {
            f"{prefix}auroc": detection_auroc(usual, unusual),
            f"{prefix}confidence": float(1 - unusual.mean()),
        }
    return metrics
