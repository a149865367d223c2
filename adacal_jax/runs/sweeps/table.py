"""A table of metrics aggregated over seeds, formatted as Markdown, CSV or LaTeX."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.escaping import markdown_text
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


def unit_and_digits(metric: str) -> tuple[int, int]:
    """Returns the factor that converts a metric to a table's unit, mostly percent, and its decimal places."""
    return (1, 3) if metric in _NOT_PERCENT else (100, 2)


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
        """Formats the cell, as in "1.25 ± 0.10 (1 failed, n=2)". n is left out if it is `usual_seeds`."""
        counts = ((self.failed, "failed"), (self.unfinished, "unfinished"))
        details = [f"{count} {word}" for count, word in counts if count]
        if self.mean is None:
            return ", ".join(details)
        if self.seeds != usual_seeds:
            details.append(f"n={self.seeds}")
        if self.thesis is not None:
            details.append(f"thesis {self.thesis:g}")
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return f"{self.mean:.{self.digits}f}{spread}" + (f" ({', '.join(details)})" if details else "")


def cell(records: Sequence[Record], metric: str) -> SweepCell:
    """Aggregates `metric` over one method's seeds, in the table's unit, which is mostly percent."""
    scored = [run for run in records if metric in run.metrics]
    unit, digits = unit_and_digits(metric)
    values = [unit * run.metrics[metric] for run in scored]
    floors = [  # Only an ECE has a noise floor: what sampling noise alone would score.
        unit * run.metrics[_FLOORS[metric]]
        for run in scored
        if metric in _FLOORS and _FLOORS[metric] in run.metrics
    ]
    return SweepCell(
        mean=statistics.fmean(values) if values else None,
        deviation=statistics.stdev(values) if len(values) > 1 else None,
        seeds=len(values),
        floor=statistics.fmean(floors) if floors else None,
        # The value published in Pearce's thesis for this method and setup, if there is one.
        thesis=thesis_figure(metric, method=scored[0].row_label, run_setup=scored[0].setup)
        if scored
        else None,
        failed=sum(run.status == "failed" for run in records),
        unfinished=sum(run.status == "unfinished" for run in records),
        digits=digits,
    )


class Change(NamedTuple):
    """A method's metric minus the baseline's, in the unit of its table.

    Attributes:
      difference: the difference, averaged over seeds.
      margin: the half-width of its 95% confidence interval, or None with one seed.
      seeds: the number of seeds that both methods were run with.
      p_value: two-sided, or None with one seed.
    """

    difference: float
    margin: float | None
    seeds: int
    real: bool  # Whether it is significant at 5%.
    digits: int
    p_value: float | None = None

    def text(self, usual_seeds: int) -> str:
        """Formats the cell, as in "+0.25 ± 0.10 (p = 0.012, n=2)". n is left out if it is `usual_seeds`."""
        value = f"{self.difference:+.{self.digits}f}"
        if self.margin is None or self.p_value is None:
            return f"{value} (one seed, no test)"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        seeds = "" if self.seeds == usual_seeds else f", n={self.seeds}"
        return f"{value} ± {self.margin:.{self.digits}f} ({p_value}{seeds})"


def is_empty(cell: SweepCell | Change) -> bool:
    return not cell.text(usual_seeds=cell.seeds)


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
    def _filled_cells(self) -> list[SweepCell | Change]:
        return [cell for cells in self.rows.values() for cell in cells if cell.seeds]

    @property
    def _usual_seeds(self) -> int:
        """The most common number of seeds in a cell, which the caption states."""
        return statistics.mode([cell.seeds for cell in self._filled_cells] or [0])

    def _is_bold(self, cell: SweepCell | Change, column: int) -> bool:
        """Whether the cell is a significant difference, or the best of several means in its column."""
        if isinstance(cell, Change):
            return cell.real  # Its 95% confidence interval excludes zero.
        in_column = [cells[column] for cells in self.rows.values()]
        means = [other.mean for other in in_column if isinstance(other, SweepCell) and other.mean is not None]
        # `self.best` holds `min` or `max` for each column, or is empty if no mean is to be bold.
        return bool(self.best) and len(means) > 1 and cell.mean == self.best[column](means)

    def texts(self) -> dict[str, list[Text]]:
        seeds = self._usual_seeds
        return {
            row: [Text(cell.text(seeds), self._is_bold(cell, column)) for column, cell in enumerate(cells)]
            for row, cells in self.rows.items()
        }

    @property
    def details(self) -> str:
        """The part of the caption that gives the seeds and the noise floor."""
        cells, seeds = self._filled_cells, self._usual_seeds
        if not cells:
            return self.note
        has_changes = any(isinstance(cell, Change) for cell in cells)
        spread = "95% confidence interval" if has_changes else "standard deviation"
        text = f"Mean ± {spread} over {seeds} seeds" if seeds > 1 else "One seed"
        text += (
            "." if all(cell.seeds == seeds for cell in cells) else ", unless a cell gives its own number n."
        )
        if floors := [cell.floor for cell in cells if isinstance(cell, SweepCell) and cell.floor is not None]:
            lowest, highest = f"{min(floors):.2f}", f"{max(floors):.2f}"
            span = lowest if lowest == highest else f"{lowest} to {highest}"
            text += f" The noise floor of ECE is {span}."
        return f"{text} {self.note}".strip()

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
        first_cell = next(iter(self.rows.values()))[0]  # A table's cells are all of one type.
        fields = [name for name in first_cell._fields if name != "digits"]
        lines = [
            [row, heading, *(getattr(cell, name) for name in fields)]
            for row, cells in self.rows.items()
            for heading, cell in zip(self.headings, cells, strict=True)
            if not is_empty(cell)
        ]
        return to_csv([["method", "column", *fields], *lines])
