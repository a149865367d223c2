"""Rewrites the tables of results.md from results.csv.

    python docs/make_results.py [SWEEP_FOLDER ...]

With sweep folders, their finished runs first join results.csv, and replace those of the same config.
"""

import re
import sys
from pathlib import Path

from adacal_jax.sweeps.layout import arrange, row_order
from adacal_jax.sweeps.records import records_from_csv, records_to_csv
from adacal_jax.sweeps.tables import grid_table, table

HERE = Path(__file__).parent
FIGURES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "confidence_balance": "Balance",
    "scaled_ece": "ECE after T",
    "scaled_nll": "NLL after T",
    "final_strength": "Final strength",
}
SETUPS = {
    "embedded": ("fashion_mnist_mini", 30),
    "short": ("fashion_mnist_mini", 15),
    "cifar": ("cifar100", 30),
}


def with_tables(page: str, csv_text: str) -> str:
    records, tables = records_from_csv(csv_text), {}
    for name, setup in SETUPS.items():
        (column,) = arrange([r for r in records if (r.setup["dataset"], r.setup["epochs"]) == setup]).values()
        columns = {"": column}
        tables[name] = table(
            name, "", columns, FIGURES, [r for r in row_order(columns) if r != "temperature_scaling"]
        )
        tables[f"{name} grid"] = grid_table(columns)
    block = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}\n{tables[found[2]].markdown()}\n{found[3]}", page)


if __name__ == "__main__":
    if folders := sys.argv[1:]:
        files = [*HERE.glob("results.csv"), *(Path(folder, "runs.csv") for folder in folders)]
        found = [run for file in files for run in records_from_csv(file.read_text())]
        runs = {run.folder: run for run in found if run.status == "done"}
        (HERE / "results.csv").write_text(records_to_csv([runs[name] for name in sorted(runs)]))
    page = HERE / "results.md"
    page.write_text(with_tables(page.read_text(), (HERE / "results.csv").read_text()))
