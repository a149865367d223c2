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
from adacal_jax.runs.sweeps.table import SweepTable, cell, markdown_table
from adacal_jax.runs.sweeps.tables import SHIFT_METRICS

HERE = Path(__file__).parent
PAGES = (HERE / "results.md", HERE.parent / "README.md")
HEADINGS = {
    "accuracy": "Accuracy (%)",
    "nll": "NLL",
    "ece": "ECE (%)",
    "scaled_ece": "ECE after TS (%)",
    "scaled_nll": "NLL after TS",
} | {name: f"{words[0].upper()}{words[1:]} (%)" for name, words in SHIFT_METRICS.items()}
RECIPE = ("accuracy", "scaled_nll", "scaled_ece")

FULL_SIZE = {"dataset": "cifar100", "width": 64}
CIFAR = {"dataset": "cifar100", "width": 16, "train_size": 15_000}
FEW_IMAGES = CIFAR | {"train_size": 3072}
EMBEDDED = {
    "dataset": "fashion_mnist_mini",
    "epochs": 30,
    "augment": "none",
    "optimizer": None,
    "schedule": None,
}
STEERING = {
    "Embedded": EMBEDDED,
    "Fashion-MNIST, 500 images, 100 epochs": {"dataset": "fashion_mnist", "train_size": 500},
    "CIFAR-100, 3,072 images, 100 epochs": FEW_IMAGES | {"epochs": 100},
    "CIFAR": CIFAR,
    "Full size, 10 epochs": FULL_SIZE | {"epochs": 10},
}
STRENGTHS = {
    "Steered": "adacal",
    "Strength 0": "adacal_fixed",
    "0.5": "adacal_fixed (strength 0.5)",
    "1.5": "adacal_fixed (strength 1.5)",
}
PARTS = {
    "SGD, at strength 0": "adacal_fixed (flip_tta False, optimizer sgd)",
    "With Muon": "adacal_fixed (flip_tta False)",
    "And the mirror image: the fair baseline": "adacal_fixed",
    "And steering: adacal": "adacal",
    "And three members": "adacal (members 3)",
}


def column(records: Sequence[Record], setup: dict) -> Column:
    """The runs of the one setup that has these settings."""
    own = [r for r in records if all(r.setup.get(name) == value for name, value in setup.items())]
    (found,) = arrange(own).values()
    return {row: found[row] for row in row_order({"": found})}


def table(rows: Column, metrics: Sequence[str]) -> SweepTable:
    cells = {row: [cell(runs, metric) for metric in metrics] for row, runs in rows.items()}
    return SweepTable("", "", [HEADINGS[metric] for metric in metrics], cells)


def recipe_tables(records: Sequence[Record]) -> dict[str, SweepTable]:
    cifar, long = column(records, CIFAR), column(records, FULL_SIZE | {"epochs": 30})
    full_size = {f"{row}, 30 epochs": long[row] for row in ("standard", "adaptive_ls", "adacal")}
    full_size |= {
        f"{row}, 10 epochs": runs for row, runs in column(records, FULL_SIZE | {"epochs": 10}).items()
    }

    def with_baselines(found: Column) -> Column:
        rows = ("standard", "adacal", "adacal_fixed", "averaged_mix")
        return {row: runs for row, runs in found.items() if row in rows}

    shifted = {row: runs for row, runs in cifar.items() if any("shift_ece" in r.metrics for r in runs)}
    del shifted["temperature_scaling"]
    parts = column(records, FEW_IMAGES | {"epochs": 30})
    return {
        "headline": table(full_size, ("accuracy", "scaled_nll", "ece", "scaled_ece")),
        "adacal cifar": table(with_baselines(cifar), RECIPE),
        "adacal embedded": table(with_baselines(column(records, EMBEDDED)), RECIPE),
        "parts": table({title: parts[row] for title, row in PARTS.items()}, RECIPE),
        "fine-tuning": table(column(records, {"model": "resnet18.a1_in1k", "train_size": 1500}), RECIPE),
        "shift": table(shifted, list(SHIFT_METRICS)),
    }


def accuracy_and_nll(runs: Sequence[Record], seeds: set[int]) -> str:
    chosen = [run for run in runs if run.seed in seeds]
    cells = (cell(chosen, metric)._replace(deviation=None) for metric in ("accuracy", "nll"))
    return ", ".join(x.text(usual_seeds=len(seeds)) for x in cells)


def steering_table(records: Sequence[Record]) -> str:
    """Each cell is the mean accuracy and NLL over the seeds that its whole row has, or empty if not run."""
    lines = [["Setting", *STRENGTHS]]
    for title, setup in STEERING.items():
        rows = column(records, setup)
        seeds = set.intersection(
            *({run.seed for run in rows[row]} for row in STRENGTHS.values() if row in rows)
        )
        cells = [accuracy_and_nll(rows[row], seeds) if row in rows else "" for row in STRENGTHS.values()]
        lines.append([title, *cells])
    return markdown_table(lines)


def with_tables(page: str, csv_text: str) -> str:
    records = records_from_csv(csv_text)
    texts = {name: found.markdown() for name, found in recipe_tables(records).items()}
    texts["steering"] = steering_table(records)
    block = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}\n{texts[found[2]]}\n{found[3]}", page)


if __name__ == "__main__":
    if folders := sys.argv[1:]:
        files = [*HERE.glob("results.csv"), *(Path(folder, "runs.csv") for folder in folders)]
        found = [run for file in files for run in records_from_csv(file.read_text())]
        runs = {run.folder: run for run in found if run.status == "done"}
        (HERE / "results.csv").write_text(records_to_csv([runs[name] for name in sorted(runs)]))
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), (HERE / "results.csv").read_text()))
