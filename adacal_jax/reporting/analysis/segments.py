"""Per-segment calibration, which reveals errors that cancel out over the whole data set."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import Diagram, Outcomes
from adacal_jax.posthoc.segments import Cut

LEVEL = 0.05
_BINS = 5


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
    def is_still_flagged(self) -> bool:
        """Whether it is flagged after calibration or, without a calibrator, as predicted."""
        return self.flagged if self.calibrated_flagged is None else self.calibrated_flagged


SegmentTable = dict[str, dict[str, Segment]]


def kuiper_p_value(outcomes: Outcomes) -> float:
    """Returns the p-value of Kuiper's calibration test.

    The statistic is the range of the cumulative sum of residuals, in order of score.
    """
    ranks = np.unique(outcomes.probs, return_inverse=True)[1]
    path = np.append(np.bincount(ranks, outcomes.residuals).cumsum(), 0)
    statistic = outcomes.standard_score(np.ptp(path))
    terms = np.arange(1, 60)
    if statistic < 0.3:
        return 1.0
    return float(min(1, 8 * ((-1.0) ** (terms - 1) * terms * special.ndtr(-terms * statistic)).sum()))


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
      decisions: `[N]` masks of what a rule did, by the keys of `Segment.decisions`.

    Returns:
      The segments, by column name and then by value.
    """
    members = {}
    for name, column in columns.items():
        cut = Cut.of(name, column)
        segment_ids = np.asarray(cut.numbers(column))
        parts = np.split(np.argsort(segment_ids, kind="stable"), np.bincount(segment_ids).cumsum()[:-1])
        members[name] = {value: rows for value, rows in zip(cut.names, parts, strict=False) if len(rows)}
    num_tests = sum(map(len, members.values()))

    def segment(rows: np.ndarray) -> Segment:
        subset = dataclasses.replace(outcomes.take(rows), num_bins=_BINS)
        predicted = subset.mean(subset.probs)
        observed = subset.mean(subset.hits)
        p_value = kuiper_p_value(subset)
        after = None if calibrated is None else dataclasses.replace(calibrated.take(rows), num_bins=_BINS)
        p_after = None if after is None else kuiper_p_value(after)
        shown = subset if after is None else after
        predicted_after, observed_after = shown.mean(shown.probs), shown.mean(shown.hits)
        return Segment(
            count=len(rows),
            share=subset.total / outcomes.total,
            predicted=predicted,
            observed=observed,
            predicted_over_observed=predicted / observed if observed else None,
            calibrated_over_observed=predicted_after / observed_after if after and observed_after else None,
            equal_mass_ece=float(subset.sums(subset.equal_mass).ece()),
            p_value=p_value,
            flagged=p_value * num_tests <= LEVEL,
            calibrated_predicted=None if after is None else predicted_after,
            calibrated_observed=None if after is None else observed_after,
            calibrated_p_value=p_after,
            calibrated_flagged=None if p_after is None else p_after * num_tests <= LEVEL,
            decisions={name: subset.mean(mask[rows]) for name, mask in (decisions or {}).items()},
            diagram=shown.diagram(shown.equal_mass),
        )

    return {name: {value: segment(rows) for value, rows in parts.items()} for name, parts in members.items()}


class FlaggedSegment(NamedTuple):
    p_value: float
    name: str
    predicted: float
    observed: float


def flagged(segments: SegmentTable, calibrated: bool = False) -> list[FlaggedSegment]:
    """Returns the segments that are flagged before or after calibration, smallest p-value first."""
    entries = []
    for column, rows in segments.items():
        for value, x in rows.items():
            before = (x.p_value, f"{column} {value}", x.predicted, x.observed)
            after = (x.calibrated_p_value, f"{column} {value}", x.calibrated_predicted, x.calibrated_observed)
            if x.calibrated_flagged if calibrated else x.flagged:
                entries.append(FlaggedSegment._make(after if calibrated else before))
    return sorted(entries)
