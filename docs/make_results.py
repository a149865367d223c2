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
BRIEF = ("accuracy", "nll", "ece")
MAIN = ("accuracy", "nll", "scaled_nll", "ece", "scaled_ece")
RECIPE = (*MAIN, "final_strength")
THESIS = ("accuracy", "ece", "confidence_balance", "scaled_ece", "scaled_nll", "final_strength")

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
    cifar, embedded = column(records, CIFAR), column(records, EMBEDDED)
    others = {
        "15 epochs": EMBEDDED | {"epochs": 15},
        "crop_flip": EMBEDDED | {"augment": "crop_flip"},
        "Diamonds": {"dataset": "diamonds.csv"},
    }

    def against_scaling(setups: dict[str, dict]) -> Column:
        rows = ("temperature_scaling", "adacal")
        return {f"{name}: {row}": column(records, own)[row] for name, own in setups.items() for row in rows}

    def with_parts(found: Column) -> Column:
        return {row: runs for row, runs in found.items() if row == "standard" or is_recipe(row)}

    shifted = {row: runs for row, runs in cifar.items() if any("shift_ece" in r.figures for r in runs)}
    del shifted["temperature_scaling"]
    full_size = {
        row: runs for row, runs in column(records, FULL_SIZE).items() if row != "temperature_scaling"
    }
    return {
        "headline": table({row: cifar[row] for row in ("standard", "averaged", "adacal")}, MAIN),
        "full size": table(full_size, (*MAIN, "confidence_balance", "final_strength")),
        "adacal cifar": table(with_parts(cifar), RECIPE),
        "adacal embedded": table(with_parts(embedded), RECIPE),
        "adacal elsewhere": table(against_scaling(others), BRIEF),
        "shift": table(shifted, list(SHIFT_METRICS)),
    }


def thesis_tables(records: Sequence[Record]) -> dict[str, SweepTable]:
    tables = {"embedded grid": grid_table({"": column(records, EMBEDDED)})}
    for name, setup in {"cifar": CIFAR, "embedded": EMBEDDED, "short": EMBEDDED | {"epochs": 15}}.items():
        found = column(records, setup)
        rows = {row: found[row] for row in found if row != "temperature_scaling" and not is_recipe(row)}
        tables[name] = table(rows, THESIS)
    return tables


def own_data_tables(records: Sequence[Record]) -> dict[str, SweepTable]:
    by_optimizer = {}
    for optimizer, usual in (("sgd", "step"), ("adamw", "cosine")):
        for schedule in ("step", "cosine", "constant"):
            setup = {
                "optimizer": None if optimizer == "sgd" else optimizer,
                "schedule": None if schedule == usual else schedule,
            }
            found = column(records, EMBEDDED | setup)
            by_optimizer |= {f"{optimizer}, {schedule}: {row}": found[row] for row in ("standard", "auto")}
    files = {
        title: column(records, {"dataset": "cifar100_files", "model": model})["auto"]
        for title, model in (("Pretrained", "resnet18.a1_in1k"), ("From scratch", "small_cnn"))
    }
    return {
        "optimizers": table(by_optimizer, ("accuracy", "ece", "final_strength")),
        "files": table(files, BRIEF),
    }


def with_tables(page: str, csv_text: str) -> str:
    records = records_from_csv(csv_text)
    tables = recipe_tables(records) | thesis_tables(records) | own_data_tables(records)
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
