"""A table of metrics aggregated over seeds, formatted as Markdown, CSV or LaTeX."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.escaping import latex_text, markdown_text
from adacal_jax.sweeps.across_seeds import SeedDifference
from adacal_jax.sweeps.records import Record, to_csv
from adacal_jax.sweeps.thesis import thesis_figure

_FLOORS = {
    "ece": "noise_floor",
    "scaled_ece": "scaled_noise_floor",
    "classwise_ece": "classwise_floor",
    "val_ece": "val_floor",
    "shift_ece": "shift_noise_floor",
    "shift_scaled_ece": "shift_scaled_noise_floor",
}
_NOT_PERCENT = ("nll", "scaled_nll", "brier", "temperature", "first_strength", "final_strength")


class SweepCell(NamedTuple):
    """A metric aggregated over seeds. `deviation` is the sample standard deviation, or None for one seed."""

    mean: float | None
    deviation: float | None
    seeds: int
    floor: float | None
    thesis: float | None
    failed: int
    unfinished: int
    digits: int

    def __str__(self) -> str:
        details = [
            f"{count} {word}"
            for count, word in ((self.failed, "failed"), (self.unfinished, "unfinished"))
            if count
        ]
        if self.mean is None:
            return ", ".join(details)
        details = [f"n={self.seeds}", *details]
        details += [] if self.floor is None else [f"floor {self.floor:.2f}"]
        details += [] if self.thesis is None else [f"thesis {self.thesis:g}"]
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return f"{self.mean:.{self.digits}f}{spread} ({', '.join(details)})"


def cell(records: Sequence[Record], metric: str) -> SweepCell:
    """Aggregates `metric` over runs, in the table's unit, with its noise floor and the thesis's value."""
    done = [r for r in records if metric in r.figures]
    unit = 1 if metric.removeprefix("shift_") in _NOT_PERCENT else 100
    values, statuses = [unit * r.figures[metric] for r in done], [r.status for r in records]
    floors = [unit * r.figures[_FLOORS[metric]] for r in done if _FLOORS.get(metric) in r.figures]
    return SweepCell(
        statistics.fmean(values) if values else None,
        statistics.stdev(values) if len(values) > 1 else None,
        len(values),
        statistics.fmean(floors) if floors else None,
        thesis_figure(metric, done[0].row, done[0].setup) if done else None,
        statuses.count("failed"),
        statuses.count("unfinished"),
        3 if unit == 1 else 2,
    )


class Change(NamedTuple):
    """A `SeedDifference`, in the unit of its table."""

    difference: float
    margin: float | None
    seeds: int
    real: bool
    digits: int

    @classmethod
    def of(cls, difference: SeedDifference, metric: str) -> "Change":
        """Converts a difference in `metric` to the table's unit, which is percent for most metrics."""
        unit, digits = (1, 3) if metric in _NOT_PERCENT else (100, 2)
        return cls(
            unit * difference.mean,
            difference.margin and unit * difference.margin,
            difference.seeds,
            difference.is_real,
            digits,
        )

    def __str__(self) -> str:
        if self.margin is None:
            return f"{self.difference:+.{self.digits}f} (one seed cannot tell)"
        verdict = "real" if self.real else "within noise"
        return (
            f"{self.difference:+.{self.digits}f} ± {self.margin:.{self.digits}f} (n={self.seeds}, {verdict})"
        )


class SweepTable(NamedTuple):
    name: str
    title: str
    headings: list[str]
    rows: Mapping[str, Sequence[SweepCell | Change]]

    def _texts(self) -> list[list[str]]:
        return [["Method", *self.headings], *([row, *map(str, cells)] for row, cells in self.rows.items())]

    def markdown(self) -> str:
        head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in self._texts())
        return "\n".join([head, "|---" * (len(self.headings) + 1) + "|", *body]) + "\n"

    def latex(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in self._texts())
        start = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(self.title)}}}"]
        tabular = [
            rf"\begin{{tabular}}{{l{'r' * len(self.headings)}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
        ]
        return "\n".join([*start, *tabular, r"\end{tabular}", r"\end{table}"]) + "\n"

    def csv(self) -> str:
        """Returns CSV with one line per table cell, and one column for each of the cell's numbers."""
        lines = [
            [row, h, *c[:-1]]
            for row, cells in self.rows.items()
            for h, c in zip(self.headings, cells, strict=True)
            if str(c)
        ]
        return to_csv([["method", "column", *next(iter(self.rows.values()))[0]._fields[:-1]], *lines])
