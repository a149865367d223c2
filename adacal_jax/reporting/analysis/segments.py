"""Per-segment calibration, which reveals errors that cancel out over the whole data set."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import Diagram, Outcomes
from adacal_jax.posthoc.segments import Cut
from adacal_jax.reporting.analysis.classes import LEVEL

_BINS = 5  # For a segment's ECE and reliability diagram.


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """One segment's metrics.

    For a binary task, `predicted` and `observed` are the mean P(positive) and the rate of positives.
    Otherwise they are the mean confidence and the accuracy. The `calibrated_` fields are None without a
    calibrator, and `diagram` is after calibration if there is one. With a rule, `decisions` has the shares of
    the cases that it "referred", got "wrong" and, of two classes, called "positive".
    """

    count: int
    share: float
    predicted: float
    observed: float
    predicted_over_observed: float | None
    calibrated_over_observed: float | None
    equal_mass_ece: float
    p_value: float
    flagged: bool
    calibrated_predicted: float | None
    calibrated_observed: float | None
    calibrated_p_value: float | None
    calibrated_flagged: bool | None
    decisions: dict[str, float]
    diagram: Diagram | None = dataclasses.field(default=None, metadata={"saved": False})

    @property
    def is_miscalibrated(self) -> bool:
        """Whether it is flagged after calibration or, without a calibrator, as predicted."""
        return self.flagged if self.calibrated_flagged is None else self.calibrated_flagged


SegmentTable = dict[str, dict[str, Segment]]


def kuiper_p_value(outcomes: Outcomes) -> float:
    """Returns the p-value of Kuiper's calibration test.

    The statistic is the range of the cumulative sum of residuals, in order of score.
    """
    # Sum the residuals (probability minus outcome) at each distinct score, so that ties make one step.
    _, ranks = np.unique(outcomes.probs, return_inverse=True)
    cumulative = np.append(np.bincount(ranks, outcomes.weighted_residuals).cumsum(), 0)  # It starts at 0.
    statistic = outcomes.standard_score(np.ptp(cumulative))  # Its maximum minus its minimum, as a z-score.
    if statistic < 0.3:  # The p-value rounds to 1 here, and the series converges slowly.
        return 1.0
    # The chance that the range of a Brownian motion on [0, 1] exceeds x: 8 sum_k (-1)^(k - 1) k Phi(-k x).
    k = np.arange(1, 60)
    return float(min(1, 8 * ((-1.0) ** (k - 1) * k * special.ndtr(-k * statistic)).sum()))


def _rows_by_segment(name: str, column: np.ndarray) -> dict[str, np.ndarray]:
    """Divides a column into categories or quintiles, and returns the row indices of each non-empty one."""
    cut = Cut.of(name, column)
    segment_ids = np.asarray(cut.segment_indices(column))  # Each row's index into `cut.names`.
    # Sort the row indices by segment, and split them where each segment ends.
    rows_by_id = np.split(np.argsort(segment_ids, kind="stable"), np.bincount(segment_ids).cumsum()[:-1])
    return {value: rows for value, rows in zip(cut.names, rows_by_id, strict=False) if len(rows)}


def segment_table(
    columns: Mapping[str, np.ndarray],
    outcomes: Outcomes,
    calibrated: Outcomes | None,
    decisions: Mapping[str, np.ndarray] | None = None,
) -> SegmentTable:
    """Computes the metrics of every segment, and flags the miscalibrated ones.

    The test is at the 5% level, with a Bonferroni correction over all the segments of all the columns.

    Args:
      columns: the `[N]` columns that define the segments, by name.
      outcomes: the predicted probabilities and observed outcomes to test.
      calibrated: the same after calibration, if there is a calibrator.
      decisions: `[N]` masks of the cases that a decision rule called "positive", "referred" or got "wrong".

    Returns:
      The segments, by column name and then by value.
    """
    members = {name: _rows_by_segment(name, column) for name, column in columns.items()}
    num_tests = sum(map(len, members.values()))

    def segment(rows: np.ndarray) -> Segment:
        """Measures and tests the segment that has these row indices, before and after calibration."""
        before = dataclasses.replace(outcomes.take(rows), num_bins=_BINS)
        predicted, observed = before.mean(before.probs), before.mean(before.hits)
        p_value = kuiper_p_value(before)
        after = predicted_after = observed_after = p_after = None
        if calibrated is not None:
            after = dataclasses.replace(calibrated.take(rows), num_bins=_BINS)
            predicted_after, observed_after = after.mean(after.probs), after.mean(after.hits)
            p_after = kuiper_p_value(after)
        shown = before if after is None else after
        return Segment(
            count=len(rows),
            share=before.total_weight / outcomes.total_weight,
            predicted=predicted,
            observed=observed,
            predicted_over_observed=predicted / observed if observed else None,
            calibrated_over_observed=predicted_after / observed_after
            if predicted_after is not None and observed_after
            else None,
            equal_mass_ece=float(before.bin_sums(before.equal_mass_bins).ece()),
            p_value=p_value,
            flagged=p_value * num_tests <= LEVEL,
            calibrated_predicted=predicted_after,
            calibrated_observed=observed_after,
            calibrated_p_value=p_after,
            calibrated_flagged=None if p_after is None else p_after * num_tests <= LEVEL,
            decisions={name: before.mean(mask[rows]) for name, mask in (decisions or {}).items()},
            diagram=shown.diagram(shown.equal_mass_bins),
        )

    return {
        name: {value: segment(rows) for value, rows in by_value.items()} for name, by_value in members.items()
    }


class FlaggedSegment(NamedTuple):
    p_value: float
    name: str
    predicted: float
    observed: float


def flagged(segments: SegmentTable, calibrated: bool = False) -> list[FlaggedSegment]:
    """Returns the segments flagged after calibration if `calibrated`, else before, by rising p-value."""
    entries = []
    for column, by_value in segments.items():
        for value, segment in by_value.items():
            name = f"{column} {value}"
            if calibrated and segment.calibrated_flagged:  # Then the three fields below are set.
                entries.append(
                    FlaggedSegment(
                        p_value=cast(float, segment.calibrated_p_value),
                        name=name,
                        predicted=cast(float, segment.calibrated_predicted),
                        observed=cast(float, segment.calibrated_observed),
                    )
                )
            elif not calibrated and segment.flagged:
                entries.append(FlaggedSegment(segment.p_value, name, segment.predicted, segment.observed))
    return sorted(entries)
