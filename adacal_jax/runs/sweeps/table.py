"""A table of metrics aggregated over seeds, formatted as Markdown, CSV or LaTeX."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.escaping import markdown_text
from adacal_jax.runs.sweeps.across_seeds import SeedDifference
from adacal_jax.runs.sweeps.latex import Text, latex_tables
from adacal_jax.runs.sweeps.records import Record, to_csv
from adacal_jax.runs.sweeps.thesis import thesis_figure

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

    def text(self, usual_seeds: int) -> str:
        """Formats the cell. It gives its number of seeds only if that differs from the caption's."""
        counts = ((self.failed, "failed"), (self.unfinished, "unfinished"))
        details = [f"{count} {word}" for count, word in counts if count]
        if self.mean is None:
            return ", ".join(details)
        details += [] if self.seeds == usual_seeds else [f"n={self.seeds}"]
        details += [] if self.thesis is None else [f"thesis {self.thesis:g}"]
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return f"{self.mean:.{self.digits}f}{spread}" + (f" ({', '.join(details)})" if details else "")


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
    real: bool  # Whether it is significant at 5%.
    digits: int
    p_value: float | None = None

    @classmethod
    def of(cls, difference: SeedDifference, metric: str) -> "Change":
        """Converts a difference in `metric` to the table's unit, which is percent for most metrics."""
        unit, digits = (1, 3) if metric in _NOT_PERCENT else (100, 2)
        return cls(
            unit * difference.mean,
            difference.margin and unit * difference.margin,
            difference.seeds,
            difference.is_significant,
            digits,
            difference.p_value,
        )

    def text(self, usual_seeds: int) -> str:
        value = f"{self.difference:+.{self.digits}f}"
        if self.margin is None or self.p_value is None:
            return f"{value} (one seed, no test)"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        seeds = "" if self.seeds == usual_seeds else f", n={self.seeds}"
        return f"{value} ± {self.margin:.{self.digits}f} ({p_value}{seeds})"


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    """Lays out cells that are escaped already. The first line holds the headings."""
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body, ""])


class SweepTable(NamedTuple):
    """A table with a row for each method.

    Attributes:
      name: the stem of its file names.
      note: sentences for the caption, after those on the seeds and the noise floor.
      best: by column, `min` or `max` if the best cell is to be bold.
    """

    name: str
    title: str
    headings: list[str]
    rows: Mapping[str, Sequence[SweepCell | Change]]
    note: str = ""
    best: Sequence[Callable] = ()

    @property
    def _cells(self) -> list[SweepCell | Change]:
        return [cell for cells in self.rows.values() for cell in cells if cell.seeds]

    @property
    def _usual_seeds(self) -> int:
        return statistics.mode([cell.seeds for cell in self._cells] or [0])

    def _is_bold(self, cell: SweepCell | Change, column: int) -> bool:
        if isinstance(cell, Change):
            return cell.real
        means = [x[column][0] for x in self.rows.values() if x[column][0] is not None]
        return bool(self.best) and len(means) > 1 and cell.mean == self.best[column](means)

    def texts(self) -> dict[str, list[Text]]:
        """Returns each row's formatted cells."""
        seeds = self._usual_seeds
        return {
            row: [Text(cell.text(seeds), self._is_bold(cell, k)) for k, cell in enumerate(cells)]
            for row, cells in self.rows.items()
        }

    @property
    def details(self) -> str:
        """The part of the caption that gives the seeds and the noise floor."""
        cells, seeds = self._cells, self._usual_seeds
        spread = (
            "95% confidence interval" if any(isinstance(x, Change) for x in cells) else "standard deviation"
        )
        text = f"Mean ± {spread} over {seeds} seeds" if seeds > 1 else "One seed"
        text += (
            "." if all(cell.seeds == seeds for cell in cells) else ", unless a cell gives its own number n."
        )
        if floors := [x.floor for x in cells if isinstance(x, SweepCell) and x.floor is not None]:
            span = " to ".join(dict.fromkeys(f"{floor:.2f}" for floor in (min(floors), max(floors))))
            text += f" The noise floor of ECE is {span}."
        return f"{text} {self.note}".strip() if cells else self.note

    def markdown(self) -> str:
        def formatted(cell: Text) -> str:
            return f"**{markdown_text(cell.text)}**" if cell.is_bold else markdown_text(cell.text)

        lines = [["Method", *map(markdown_text, self.headings)]]
        lines += [[markdown_text(row), *map(formatted, cells)] for row, cells in self.texts().items()]
        return f"{markdown_table(lines)}\n{markdown_text(self.details)}\n"

    def latex(self) -> str:
        return latex_tables(self.name, f"{self.title}. {self.details}", self.headings, self.texts())

    def csv(self) -> str:
        """Returns CSV with one line per table cell, and one column for each of the cell's numbers."""
        fields = [name for name in next(iter(self.rows.values()))[0]._fields if name != "digits"]
        lines = [
            [row, h, *(getattr(c, name) for name in fields)]
            for row, cells in self.rows.items()
            for h, c in zip(self.headings, cells, strict=True)
            if c.text(0)
        ]
        return to_csv([["method", "column", *fields], *lines])
