"""A sweep's tables. Files are numbered as in the thesis, and so are captions if runs follow its protocol.

A `Column` holds the runs that share a dataset, a model and other settings (a setup). It maps the label of
each row, a method, to a `Record` for each of its seeds.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from adacal_jax.runs.sweeps import across_seeds
from adacal_jax.runs.sweeps.layout import Column, finished, row_order, strength_grid
from adacal_jax.runs.sweeps.records import Record
from adacal_jax.runs.sweeps.table import SweepCell, SweepTable, cell, is_empty
from adacal_jax.runs.sweeps.thesis import follows_thesis

# The rows that the per-class tables always include: the baselines, and label smoothing's variants.
_PER_CLASS_TABLE_ROWS = ("standard", "ls", "adaptive_ls", "class_adaptive_ls", "auto_ls", "class_auto_ls")
_MAIN_METRICS = {
    "accuracy": "Accuracy (%)",
    "nll": "NLL",
    "scaled_nll": "NLL after TS",
    "ece": "ECE (%)",
    "scaled_ece": "ECE after TS (%)",
}
_RECIPES = {
    "adacal": ("its own optimiser and prediction", "adacal_fixed"),
    "averaged_mix": ("a constant learning rate and averaged weights", "averaged"),
}
SHIFT_METRICS = {"shift_accuracy": "accuracy", "shift_ece": "ECE", "shift_scaled_ece": "ECE after scaling"}


def table(
    name: str, title: str, columns: dict[str, Column], metrics: dict[str, str], rows: Sequence[str]
) -> SweepTable:
    """Builds a table of metrics by method and setup, dropping empty rows.

    Args:
      name: the stem of the table's file names.
      title: the caption.
      columns: the runs, from `layout.arrange`.
      metrics: maps each metric to the text that it adds to a column's heading.
      rows: the row labels, in order.
    """
    headings = [f"{setup}: {words}" if words else setup for setup in columns for words in metrics.values()]
    filled_rows = {}
    for row in rows:
        cells = [cell(column.get(row, []), metric) for column in columns.values() for metric in metrics]
        if not all(is_empty(entry) for entry in cells):
            filled_rows[row] = cells
    return SweepTable(name, title, headings, filled_rows)


def _best_fixed_and_adaptive(column: Column) -> Iterator[tuple[str, list[Record]]]:
    """Yields (label, runs) for each method's best fixed strength, and then for its adaptive versions."""
    for method in dict.fromkeys(records[0].method for records in column.values()):  # Each once, in order.
        if runs_by_strength := strength_grid(column, method):  # Empty unless it was run at several strengths.
            best_runs = min(
                runs_by_strength.values(),
                key=lambda runs: statistics.fmean(run.metrics["val_ece"] for run in runs),
            )
            yield f"best of {len(runs_by_strength)} for {method}: {best_runs[0].row_label}", best_runs
            yield from (
                (label, column[label])
                for label in (f"adaptive_{method}", f"auto_{method}")
                if finished(column.get(label, []))
            )


def grid_table(columns: dict[str, Column]) -> SweepTable:
    """Compares the fixed strength of lowest validation ECE with the same method's adaptive versions.

    For example, "ls (strength 0.2)" is shown beside "adaptive_ls". `columns` holds the runs of each setup.
    """
    metrics = {
        "final_strength": "Strength",
        "val_ece": "Validation ECE",
        "ece": "Test ECE",
        "accuracy": "Accuracy",
    }
    rows: dict[str, list[SweepCell]] = {}
    for setup_title, column in columns.items():
        prefix = f"{setup_title}: " if len(columns) > 1 else ""
        for label, runs in _best_fixed_and_adaptive(column):
            rows[prefix + label] = [cell(runs, metric) for metric in metrics]
    return SweepTable(
        name="grid",
        title="Fixed strengths: the winner on validation, beside the adaptive runs (%)",
        headings=list(metrics.values()),
        rows=rows,
    )


def difference_table(
    columns: dict[str, Column], workdir: Path, chosen_baseline: str | None = None
) -> SweepTable:
    """Tabulates each method's difference from the baselines or `chosen_baseline`, with 95% intervals."""
    rows = {}
    for title, column in columns.items():
        prefix = f"{title}: " if len(columns) > 1 else ""
        for (row, baseline), changes in across_seeds.differences(workdir, column, chosen_baseline).items():
            rows[f"{prefix}{row} \N{MINUS SIGN} {baseline}"] = changes
    return SweepTable(
        name="differences",
        title="Differences from the baselines",
        headings=list(across_seeds.METRICS.values()),
        rows=rows,
        note="Differences are paired by seed and by test row. "
        "Bold is significant at 5%, with no correction for the number of comparisons.",
    )


def fairness_note(column: Column) -> str:
    """Returns a caption note that names the like-for-like baseline of methods that change the recipe.

    For example, `adacal` adapts its regularisation strength ("steering"), but also has its own optimiser. So
    it should be compared with `adacal_fixed`, which has that optimiser too.
    """
    methods_run = {records[0].method for records in column.values()}
    notes = []
    for method, (extras, baseline) in _RECIPES.items():
        if method in methods_run and len(methods_run) > 1:
            ending = "." if baseline in methods_run else ", which this sweep has not run."
            notes.append(
                f"Besides its steering, {method} brings {extras}. Its fair baseline is {baseline}{ending}"
            )
    return " ".join(notes)


def main_tables(columns: dict[str, Column]) -> Iterator[SweepTable]:
    """Yields, for each setup, the table of accuracy, NLL and ECE before and after temperature scaling."""
    for number, (title, column) in enumerate(columns.items(), 1):
        # Standard's columns "after TS" already show temperature_scaling, which then needs no row.
        has_standard = "standard" in column
        rows = {  # These tables do not quote the thesis's values.
            row: [cell(records, metric)._replace(thesis=None) for metric in _MAIN_METRICS]
            for row, records in column.items()
            if not (has_standard and records[0].method == "temperature_scaling")
        }
        yield SweepTable(
            name="main" if number == 1 else f"main_{number}",
            title=f"Test results for {title}",
            headings=list(_MAIN_METRICS.values()),
            rows=rows,
            note="TS is temperature scaling, fitted on validation. "
            f"The best mean is bold. {fairness_note(column)}".strip(),
            best=[max if metric == "accuracy" else min for metric in _MAIN_METRICS],
        )


def is_thesis(column: Column) -> bool:
    """Returns whether the column's runs follow the thesis's protocol."""
    # Any run will do, since they share the setup.
    return follows_thesis(next(iter(column.values()))[0].setup)


def all_tables(columns: dict[str, Column]) -> Iterator[SweepTable]:
    """Yields the tables that need only the records, and not the saved predictions. Some may have no rows."""
    yield from main_tables(columns)
    rows = row_order(columns)
    runs = [run for column in columns.values() for records in column.values() for run in records]

    def rows_with(condition: Callable[[Record], bool]) -> list[str]:
        return [row for row in rows if any(run.row_label == row and condition(run) for run in runs)]

    # The subsets of the rows that some tables show.
    steered = rows_with(lambda run: run.steered)  # The methods that adapt their strength.
    # Ensembles and temperature_scaling are computed from other runs, not trained.
    trained = rows_with(lambda run: not run.ensemble_size and run.row_label != "temperature_scaling")
    shifted = rows_with(lambda run: run.row_label in trained and "shift_ece" in run.metrics)
    # The per-class methods, named "class_...", beside their baselines. Empty if no such method was run.
    per_class = (
        [row for row in trained if row.startswith("class_") or row in _PER_CLASS_TABLE_ROWS]
        if any(row.startswith("class_") for row in trained)
        else []
    )
    # `metrics` maps each metric to the words that it adds to a heading. A table's only metric needs none.
    for name, title, metrics, shown_rows in (
        ("table_5_1", "Accuracy (%)", {"accuracy": ""}, rows),
        ("table_5_2", "ECE (%)", {"ece": ""}, rows),
        ("table_5_3", "Confidence balance (%)", {"confidence_balance": ""}, rows),
        ("table_5_4", "Classwise ECE (%)", {"classwise_ece": ""}, rows),
        ("table_5_5", "NLL", {"nll": ""}, rows),
        ("table_5_6", "Brier scores", {"top_label_brier": "top-label (%)", "brier": "class-summed"}, rows),
        (
            "table_5_7",
            "Strength, or its mean over classes or bins",
            {"first_strength": "first", "final_strength": "final"},
            steered,
        ),
        (
            "table_5_8",
            "Methods with a strength per class (%)",
            {"accuracy": "accuracy", "ece": "ECE", "confidence_balance": "balance"},
            per_class,
        ),
        ("table_5_9", "Classwise ECE with a strength per class (%)", {"classwise_ece": ""}, per_class),
        (
            "scaling",
            "ECE before and after temperature scaling (%)",
            {"ece": "before", "scaled_ece": "after"},
            trained,
        ),
        ("shift", "Under corruptions: means over all of them at all severities (%)", SHIFT_METRICS, shifted),
    ):
        if name.startswith("table_") and all(map(is_thesis, columns.values())):
            # The runs reproduce the thesis, so give the caption the number of the thesis's table.
            title = f"Table 5.{name.removeprefix('table_5_')}: {title}"
        yield table(name, title, columns, metrics, shown_rows)
    yield grid_table(columns)
