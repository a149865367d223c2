"""Rewrites the tables of results.md and of the README from results.csv.

    python docs/make_results.py [SWEEP_FOLDER ...]

With sweep folders, their finished runs first join results.csv, and replace those of the same config.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from adacal_jax.runs.sweeps.layout import Column, arrange, row_order
from adacal_jax.runs.sweeps.records import Record, records_from_csv, records_to_csv
from adacal_jax.runs.sweeps.table import SweepTable, cell
from adacal_jax.runs.sweeps.tables import SHIFT_METRICS, grid_table

HERE = Path(__file__).parent
PAGES = (HERE / "results.md", HERE.parent / "README.md")
HEADINGS = {
    "accuracy": "Accuracy (%)",
    "nll": "NLL",
    "ece": "ECE (%)",
    "confidence_balance": "Balance (%)",
    "scaled_ece": "ECE after TS (%)",
    "scaled_nll": "NLL after TS",
    "final_strength": "Final strength",
} | {name: f"{words[0].upper()}{words[1:]} (%)" for name, words in SHIFT_METRICS.items()}
RECIPE = ("accuracy", "scaled_nll", "scaled_ece", "final_strength")

FULL_SIZE = {"dataset": "cifar100", "width": 64}
CIFAR = {"dataset": "cifar100", "width": 16}
EMBEDDED = {
    "dataset": "fashion_mnist_mini",
    "epochs": 30,
    "augment": "none",
    "optimizer": None,
    "schedule": None,
}


def column(records: Sequence[Record], setup: dict) -> Column:
    """The runs of the one setup that has these settings."""
    own = [r for r in records if all(r.setup.get(name) == value for name, value in setup.items())]
    (found,) = arrange(own).values()
    return {row: found[row] for row in row_order({"": found})}


def table(rows: Column, metrics: Sequence[str]) -> SweepTable:
    cells = {row: [cell(runs, metric) for metric in metrics] for row, runs in rows.items()}
    return SweepTable("", "", [HEADINGS[metric] for metric in metrics], cells)


def is_recipe(row: str) -> bool:
    return row == "mix" or row.startswith(("adacal", "averaged"))


def recipe_tables(records: Sequence[Record]) -> dict[str, SweepTable]:
    cifar, long = column(records, CIFAR), column(records, FULL_SIZE | {"epochs": 30})
    full_size = {f"{row}, 30 epochs": long[row] for row in ("standard", "adaptive_ls")}
    full_size |= {
        f"{row}, 10 epochs": runs for row, runs in column(records, FULL_SIZE | {"epochs": 10}).items()
    }

    def with_parts(found: Column) -> Column:
        rows = ("standard", "averaged_mix")
        return {row: runs for row, runs in found.items() if row in rows or row.startswith("adacal")}

    shifted = {row: runs for row, runs in cifar.items() if any("shift_ece" in r.figures for r in runs)}
    del shifted["temperature_scaling"]
    return {
        "headline": table(full_size, ("accuracy", "scaled_nll", "ece", "scaled_ece")),
        "adacal cifar": table(with_parts(cifar), RECIPE),
        "adacal embedded": table(with_parts(column(records, EMBEDDED)), RECIPE),
        "adacal table": table(with_parts(column(records, {"dataset": "diamonds.csv"})), RECIPE),
        "shift": table(shifted, list(SHIFT_METRICS)),
    }


def grid_tables(records: Sequence[Record]) -> dict[str, SweepTable]:
    rows = {row: runs for row, runs in column(records, EMBEDDED).items() if not is_recipe(row)}
    return {"embedded grid": grid_table({"": rows})}


def with_tables(page: str, csv_text: str) -> str:
    records = records_from_csv(csv_text)
    tables = recipe_tables(records) | grid_tables(records)
    block = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}\n{tables[found[2]].markdown()}\n{found[3]}", page)


if __name__ == "__main__":
    if folders := sys.argv[1:]:
        files = [*HERE.glob("results.csv"), *(Path(folder, "runs.csv") for folder in folders)]
        found = [run for file in files for run in records_from_csv(file.read_text())]
        runs = {run.folder: run for run in found if run.status == "done"}
        (HERE / "results.csv").write_text(records_to_csv([runs[name] for name in sorted(runs)]))
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), (HERE / "results.csv").read_text()))
