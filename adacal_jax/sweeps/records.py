"""One flat record a run: all that the tables need, and what `runs.csv` holds."""

import csv
import dataclasses
import io
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.escaping import csv_text
from adacal_jax._io.files import Json
from adacal_jax.methods.strength import mean_strength
from adacal_jax.report.results import Results
from adacal_jax.runs import metadata
from adacal_jax.runs.identity import setup
from adacal_jax.runs.records import Description, Failure
from adacal_jax.runs.stored import stored_history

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
_SHIFT_METRICS = ("accuracy", "ece", "noise_floor", "scaled_ece", "scaled_noise_floor")
FIGURES = (
    *_METRICS,
    *(f"scaled_{name}" for name in _METRICS),
    "temperature",
    "val_ece",
    "val_floor",
    "first_strength",
    "final_strength",
    *(f"shift_{name}" for name in _SHIFT_METRICS),
)


@dataclasses.dataclass(frozen=True)
class Record:
    """A run. Runs share a cell only if they agree in `setup`, `fingerprint`, `method` and `variant`."""

    folder: str
    setup: Json  # Every setting that decides the result, but for the method's and the seed.
    fingerprint: str  # Of the data and the model; empty if the run failed before it had them.
    method: str
    variant: Json  # The method's settings that are not its defaults.
    steered: bool
    seed: int
    status: str
    figures: dict[str, float]
    members: int = 0  # Of an ensemble, which is no run of its own.

    @property
    def row(self) -> str:
        parts = [f"{name} {value}" for name, value in self.variant.items()]
        details = ", ".join([*parts, f"ensemble of {self.members}"] if self.members else parts)
        return f"{self.method} ({details})" if details else self.method


def _figures(folder: Path, description: Description) -> dict[str, float]:
    saved = metadata.read_results(folder)
    results = Results.from_json(saved)
    val = stored_history(folder, description)[-1]["val"]
    figures = {"temperature": saved["temperature"], "val_ece": val["ece"], "val_floor": val["noise_floor"]}
    for prefix, variant in (("", results.tested), ("scaled_", "temperature")):
        metrics = results.variants[variant].top_label
        assert metrics is not None
        floor = metrics.floors.get("classwise_ece")
        values = metrics.values | {"classwise_floor": floor.mean if floor else math.nan}
        figures |= {prefix + name: values[name] for name in _METRICS if math.isfinite(values[name])}
    figures |= {
        "first_strength": description["config"]["strength"],
        "final_strength": mean_strength(results.strength),
    }
    if by_severity := (results.shift or {}).get("by_severity"):
        figures |= {
            f"shift_{name}": statistics.fmean(at[name] for at in by_severity) for name in _SHIFT_METRICS
        }
    return {name: value for name, value in figures.items() if value is not None}


def _signature(description: Description) -> str:
    """What tells a user's own optimiser from another."""
    return "_".join(f"{size:.2g}" for size in description.get("optimizer", [])[:3])


def read_record(folder: Path) -> Record:
    status, fingerprint, figures = metadata.status(folder), "", {}
    described: Description | Failure | None = metadata.read_failure(folder)
    if described is None or (folder / file_names.CONFIG).exists():
        described = description = metadata.read_description(folder)
        model = description["model"]
        fingerprint = "-".join(
            filter(
                None,
                (
                    description["data"]["fingerprint"][:8],
                    model["fingerprint"][:8],
                    model.get("init"),
                    model.get("weights", "")[:8],
                    _signature(description),
                ),
            )
        )
        figures = _figures(folder, description) if status == "done" else {}
    config, method = described["config"], described["method"]
    return Record(
        folder.name,
        setup(config),
        fingerprint,
        config["method"],
        method["variant"],
        method["steered"],
        config["seed"],
        status,
        figures,
    )


def _cell(value: object) -> object:
    if isinstance(value, str):
        return csv_text(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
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
            {name: float(row[name]) for name in FIGURES if row.get(name)},
        )
        for row in csv.DictReader(io.StringIO(text))
    ]
