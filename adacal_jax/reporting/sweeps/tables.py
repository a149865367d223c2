"""The thesis's tables from our runs, as Markdown, CSV and LaTeX."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adacal_jax.reporting.escaping import latex_text, markdown_text
from adacal_jax.reporting.sweeps.layout import Column, arrange, finished, grid, row_order
from adacal_jax.reporting.sweeps.records import Record, to_csv
from adacal_jax.reporting.sweeps.thesis import thesis_figure

_FLOORS = {
    "ece": "noise_floor",
    "scaled_ece": "scaled_noise_floor",
    "classwise_ece": "classwise_floor",
    "val_ece": "val_floor",
}
_NOT_PERCENT = ("nll", "scaled_nll", "brier", "temperature", "first_strength", "final_strength")
_CLASS_ROWS = ("standard", "ls", "adaptive_ls", "class_adaptive_ls", "auto_ls", "class_auto_ls")


class Cell(NamedTuple):
    """A figure over seeds. `deviation` is the sample's, and None for one seed."""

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


def cell(records: Sequence[Record], metric: str) -> Cell:
    done, unit = [r for r in records if metric in r.figures], 1 if metric in _NOT_PERCENT else 100
    values, statuses = [unit * r.figures[metric] for r in done], [r.status for r in records]
    return Cell(
        statistics.fmean(values) if values else None,
        statistics.stdev(values) if len(values) > 1 else None,
        len(values),
        statistics.fmean(unit * r.figures[_FLOORS[metric]] for r in done)
        if done and metric in _FLOORS
        else None,
        thesis_figure(metric, done[0].row, done[0].setup) if done else None,
        statuses.count("failed"),
        statuses.count("unfinished"),
        3 if unit == 1 else 2,
    )


class Table(NamedTuple):
    name: str
    title: str
    headings: list[str]
    rows: dict[str, list[Cell]]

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
        """A line a cell, with each number in a column of its own."""
        lines = [
            [row, h, *c[:-1]]
            for row, cells in self.rows.items()
            for h, c in zip(self.headings, cells, strict=True)
            if str(c)
        ]
        return to_csv([["method", "column", *Cell._fields[:-1]], *lines])


def table(
    name: str, title: str, columns: dict[str, Column], metrics: dict[str, str], rows: Sequence[str]
) -> Table:
    """`metrics` maps each figure to the words that it adds to a heading."""
    headings = [": ".join(filter(None, (column, words))) for column in columns for words in metrics.values()]
    cells = {
        row: [cell(column.get(row, []), metric) for column in columns.values() for metric in metrics]
        for row in rows
    }
    return Table(name, title, headings, {row: found for row, found in cells.items() if any(map(str, found))})


def grid_table(columns: dict[str, Column]) -> Table:
    """Each grid's best strength by mean validation ECE, and the steered runs to compare it with."""
    metrics = {
        "final_strength": "Strength",
        "val_ece": "Validation ECE",
        "ece": "Test ECE",
        "accuracy": "Accuracy",
    }
    rows: dict[str, list[Cell]] = {}
    for title, column in columns.items():
        prefix = f"{title}: " * (len(columns) > 1)
        for method in dict.fromkeys(records[0].method for records in column.values()):
            if points := grid(column, method):
                best = min(
                    points.values(), key=lambda runs: statistics.fmean(r.figures["val_ece"] for r in runs)
                )
                rivals = (f"adaptive_{method}", f"auto_{method}")
                found = {f"best of {len(points)} for {method}: {best[0].row}": best}
                found |= {row: column[row] for row in rivals if finished(column.get(row, []))}
                rows |= {
                    prefix + row: [cell(runs, metric) for metric in metrics] for row, runs in found.items()
                }
    return Table(
        "grid",
        "Fixed strengths: the winner on validation, beside the adaptive runs (%)",
        list(metrics.values()),
        rows,
    )


def all_tables(records: Sequence[Record]) -> Iterator[Table]:
    columns = arrange(records)
    rows = row_order(columns)
    steered = [
        row for row in rows if any(column[row][0].steered for column in columns.values() if row in column)
    ]
    by_class = [row for row in rows if row in _CLASS_ROWS or row.startswith("class_")]
    for name, title, metrics, shown in (
        ("table_5_1", "Table 5.1: Accuracy (%)", {"accuracy": ""}, rows),
        ("table_5_2", "Table 5.2: ECE (%)", {"ece": ""}, rows),
        ("table_5_3", "Table 5.3: Confidence balance (%)", {"confidence_balance": ""}, rows),
        ("table_5_4", "Table 5.4: Classwise ECE (%)", {"classwise_ece": ""}, rows),
        ("table_5_5", "Table 5.5: NLL", {"nll": ""}, rows),
        (
            "table_5_6",
            "Table 5.6: Brier scores",
            {"top_label_brier": "top-label (%)", "brier": "class-summed"},
            rows,
        ),
        (
            "table_5_7",
            "Table 5.7: Strength, or its mean over classes or bins",
            {"first_strength": "first", "final_strength": "final"},
            steered,
        ),
        (
            "table_5_8",
            "Table 5.8: A strength a class (%)",
            {"accuracy": "accuracy", "ece": "ECE", "confidence_balance": "balance"},
            by_class,
        ),
        ("table_5_9", "Table 5.9: A strength a class, classwise ECE (%)", {"classwise_ece": ""}, by_class),
        (
            "scaling",
            "ECE before and after temperature scaling (%)",
            {"ece": "before", "scaled_ece": "after"},
            [r for r in rows if r != "temperature_scaling"],
        ),
    ):
        yield table(name, title, columns, metrics, shown)
    yield grid_table(columns)
