"""Calibration within each segment, where errors that cancel overall still show."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import Diagram, Outcomes
from adacal_jax.posthoc.segments import Cut

LEVEL = 0.05
_BINS = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """For two classes the figures are of the positive one; for more, of confidence and accuracy."""

    count: int
    share: float
    predicted: float
    observed: float
    predicted_over_observed: float | None
    calibrated_over_observed: float | None
    equal_mass_ece: float
    p_value: float
    flagged: bool
    diagram: Diagram | None = dataclasses.field(default=None, metadata={"saved": False})


SegmentTable = dict[str, dict[str, Segment]]


def kuiper_p_value(outcomes: Outcomes) -> float:
    """How often a calibrated model's running sum of residuals, in order of score, would range so far."""
    places = np.unique(outcomes.probs, return_inverse=True)[1]
    path = np.append(np.bincount(places, outcomes.residuals).cumsum(), 0)
    reach = outcomes.standard_score(np.ptp(path))
    terms = np.arange(1, 60)
    if reach < 0.3:
        return 1.0
    return float(min(1, 8 * ((-1.0) ** (terms - 1) * terms * special.ndtr(-terms * reach)).sum()))


def segment_table(
    columns: Mapping[str, np.ndarray], outcomes: Outcomes, calibrated: Outcomes | None
) -> SegmentTable:
    """A segment is flagged at the 5% level over all the segments of all the columns."""
    members = {}
    for name, column in columns.items():
        cut = Cut.of(name, column)
        numbers = np.asarray(cut.numbers(column))
        parts = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
        members[name] = {value: rows for value, rows in zip(cut.names, parts, strict=False) if len(rows)}
    tried = sum(map(len, members.values()))

    def segment(rows: np.ndarray) -> Segment:
        own = dataclasses.replace(outcomes.take(rows), num_bins=_BINS)
        predicted = own.mean(own.probs)
        observed = own.mean(own.hits)
        p_value = kuiper_p_value(own)
        return Segment(
            count=len(rows),
            share=own.total / outcomes.total,
            predicted=predicted,
            observed=observed,
            predicted_over_observed=predicted / observed if observed else None,
            calibrated_over_observed=_ratio(calibrated, rows),
            equal_mass_ece=float(own.sums(own.equal_mass).ece()),
            p_value=p_value,
            flagged=p_value * tried <= LEVEL,
            diagram=own.diagram(own.equal_mass),
        )

    return {name: {value: segment(rows) for value, rows in parts.items()} for name, parts in members.items()}


def _ratio(outcomes: Outcomes | None, rows: np.ndarray) -> float | None:
    if outcomes is None or not outcomes.hits[rows].any():
        return None
    own = outcomes.take(rows)
    return own.mean(own.probs) / own.mean(own.hits)


def flagged(segments: SegmentTable) -> list[tuple[str, str, Segment]]:
    """Each flagged segment with its column and value, the surest first."""
    found = [
        (name, value, row) for name, rows in segments.items() for value, row in rows.items() if row.flagged
    ]
    return sorted(found, key=lambda item: item[2].p_value)
