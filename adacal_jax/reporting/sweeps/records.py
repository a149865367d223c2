"""One flat record a run: all that the tables need, and what `runs.csv` holds."""

import csv
import dataclasses
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adacal_jax.reporting import run_files
from adacal_jax.reporting.escaping import csv_text

_METRICS = (
    "accuracy",
    "ece",
    "noise_floor",
    "overconfidence_error",
    "underconfidence_error",
    "confidence_balance",
    "classwise_ece",
    "classwise_floor",
    "nll",
    "brier",
    "top_label_brier",
)
FIGURES = (
    *_METRICS,
    *(f"scaled_{name}" for name in _METRICS),
    "temperature",
    "val_ece",
    "val_floor",
    "first_strength",
    "final_strength",
)
_NOT_SETUP = (
    "method",
    "seed",
    "learned_epochs",
    "data_dir",
    "mirror",
    "workdir",
    "tensorboard",
    "progress",
    "steps_per_dispatch",
    "compile_cache",
    *run_files.METHOD_SETTINGS,
)


@dataclasses.dataclass(frozen=True)
class Record:
    """A run. Runs share a cell only if they agree in `setup`, `fingerprint`, `method` and `variant`."""

    folder: str
    setup: dict[str, Any]  # Every setting that decides the result, but for the method's and the seed.
    fingerprint: str  # Of the data and the model; empty if the run failed before it had them.
    method: str
    variant: dict[str, Any]  # The method's settings that are not its defaults.
    steered: bool
    seed: int
    status: str
    figures: dict[str, float]

    @property
    def row(self) -> str:
        details = ", ".join(f"{name} {value}" for name, value in self.variant.items())
        return f"{self.method} ({details})" if details else self.method


def _figures(folder: Path, first_strength: float | None) -> dict[str, float]:
    results, val = run_files.read_results(folder), run_files.read_history(folder)[-1]["val"]
    figures = {"temperature": results["temperature"], "val_ece": val["ece"], "val_floor": val["noise_floor"]}
    for prefix, suffix in (("", ""), ("scaled_", "_scaled")):
        test = results[f"test{suffix}"] | {
            "classwise_floor": results[f"floors{suffix}"]["classwise_ece"]["mean"]
        }
        figures |= {prefix + name: test[name] for name in _METRICS}
    final = results["strength"]
    final = final.get("gamma") if isinstance(final, dict) else final  # Several strengths have no one figure.
    figures |= {
        "first_strength": first_strength,
        "final_strength": None if final is None else float(np.mean(final)),
    }
    return {name: value for name, value in figures.items() if value is not None}


def read_record(folder: Path) -> Record:
    status, fingerprint = run_files.status(folder), ""
    if (folder / run_files.CONFIG).exists():
        description = run_files.read_config(folder)
        fingerprint = f"{description['data']['fingerprint'][:8]}-{description['model']['fingerprint'][:8]}"
    else:
        description = json.loads((folder / run_files.FAILURE).read_bytes())
    config, method = description["config"], description["method"]
    setup = {name: value for name, value in config.items() if name not in _NOT_SETUP and value is not None}
    setup |= {"dataset": Path(config["dataset"]).name, "model": config["model"] or "custom"}
    figures = _figures(folder, config["strength"]) if status == "done" else {}
    return Record(
        folder.name,
        setup,
        fingerprint,
        config["method"],
        method["variant"],
        method["steered"],
        config["seed"],
        status,
        figures,
    )


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        return (
            csv_text(value)
            if isinstance(value, str)
            else f"{value:.6g}"
            if isinstance(value, float)
            else value
        )

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def records_to_csv(records: Sequence[Record]) -> str:
    header = ["method", "variant", "seed", "status", *FIGURES, "steered", "fingerprint", "setup", "folder"]
    rows = [
        [
            r.method,
            json.dumps(r.variant),
            r.seed,
            r.status,
            *map(r.figures.get, FIGURES),
            int(r.steered),
            r.fingerprint,
            json.dumps(r.setup),
            r.folder,
        ]
        for r in records
    ]
    return to_csv([header, *rows])


def records_from_csv(text: str) -> list[Record]:
    return [
        Record(
            row["folder"],
            json.loads(row["setup"]),
            row["fingerprint"],
            row["method"],
            json.loads(row["variant"]),
            row["steered"] == "1",
            int(row["seed"]),
            row["status"],
            {name: float(row[name]) for name in FIGURES if row[name]},
        )
        for row in csv.DictReader(io.StringIO(text))
    ]
