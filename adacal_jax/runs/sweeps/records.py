"""One flat record per run, with everything that the tables need. `runs.csv` stores these records."""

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
from adacal_jax.metrics.offline.summary import MetricSet
from adacal_jax.reporting.results import Results
from adacal_jax.runs import metadata
from adacal_jax.runs.identity import shared_settings
from adacal_jax.runs.migrations import stored_method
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
METRICS = (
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
    """One run's summary. Runs share a table cell only if `setup`, `fingerprint` and `row_label` match."""

    folder: str
    setup: Json  # Every setting that decides the result, except the method's settings and the seed.
    fingerprint: str  # Identifies the data and the model. Empty if the run failed before they were loaded.
    method: str
    non_default_settings: Json  # Of the method, such as `{"strength": 0.2}`.
    steered: bool  # Whether the regularisation strength adapts during training.
    seed: int
    status: str
    metrics: dict[str, float]
    ensemble_size: int = 0  # The number of seeds that were ensembled, or 0 for a single run.

    @property
    def row_label(self) -> str:
        """The label of the run's table row: the method, with its non-default settings and ensemble size."""
        details = [f"{name} {value}" for name, value in self.non_default_settings.items()]
        if self.ensemble_size:
            details.append(f"ensemble of {self.ensemble_size}")
        return f"{self.method} ({', '.join(details)})" if details else self.method

    @property
    def is_scaled(self) -> bool:
        """Whether a finished run's plain metrics are the temperature-scaled ones."""
        return self.metrics["nll"] == self.metrics["scaled_nll"]


def table_metrics(metrics: MetricSet, prefix: str) -> dict[str, float]:
    """Returns the metrics that the tables show, with `prefix` before their names. They are all finite."""
    floor = metrics.floors.get("classwise_ece")  # What sampling noise alone would score.
    values = metrics.values | {"classwise_floor": floor.mean if floor else math.nan}
    return {prefix + name: values[name] for name in _METRICS if math.isfinite(values[name])}


def _read_metrics(folder: Path, description: Description) -> dict[str, float]:
    """Reads a finished run's metrics, named as in `METRICS`. Unavailable ones are omitted."""
    results_json = metadata.read_results(folder)
    results = Results.from_json(results_json)
    val = stored_history(folder, description)[-1]["val"]  # The last epoch's validation metrics.
    metrics = {
        "temperature": results_json["temperature"],
        "val_ece": val["ece"],
        "val_floor": val["noise_floor"],  # The ECE that sampling noise alone would give.
        "first_strength": description["config"]["strength"],
        "final_strength": mean_strength(results.strength),
    }
    # `variants` has the test metrics of the "raw" and the "temperature"-scaled logits. `tested` is the one
    # that the method itself reports.
    metrics |= table_metrics(results.variants[results.tested].top_label, prefix="")
    metrics |= table_metrics(results.variants["temperature"].top_label, prefix="scaled_")
    if by_severity := (results.shift or {}).get("by_severity"):
        metrics |= {
            f"shift_{name}": statistics.fmean(severity[name] for severity in by_severity)
            for name in _SHIFT_METRICS
        }
    return {name: value for name, value in metrics.items() if value is not None}


def _fingerprint(description: Description) -> str:
    """Returns a short string that identifies a run's data, model, initial weights and custom optimiser."""
    model = description["model"]
    # An optax optimiser passed by the user is recorded as the mean sizes of its updates on dummy gradients.
    # The first three follow its learning-rate schedule. The rest, which probe momentum and such, are unused.
    update_sizes = description.get("optimizer", [])[:3]
    parts = (
        description["data"]["fingerprint"][:8],
        model["fingerprint"][:8],
        model.get("init"),  # The name of a non-default random initialisation, if any.
        model.get("weights", "")[:8],  # A hash of pretrained or user-supplied weights, if any.
        "_".join(f"{size:.2g}" for size in update_sizes),
    )
    return "-".join(part for part in parts if part)


def read_record(folder: Path) -> Record:
    """Summarises the run in `folder`. Only a finished run has metrics."""
    status, failure = metadata.status(folder), metadata.read_failure(folder)
    stored: Description | Failure
    if failure is None or (folder / file_names.CONFIG).exists():
        stored = metadata.read_description(folder)
        fingerprint = _fingerprint(stored)
        metrics = _read_metrics(folder, stored) if status == "done" else {}
    else:  # The run failed before it wrote config.json, so its settings are only in failure.json.
        stored, fingerprint, metrics = failure, "", {}
    config, method_details = stored["config"], stored["method"]
    # Optimiser settings that belong to the method's recipe are ignored in deciding which runs are comparable.
    recipe_setting_names = method_details.get("own", ())
    return Record(
        folder=folder.name,
        setup=shared_settings(config, ignored=recipe_setting_names),
        fingerprint=fingerprint,
        method=stored_method(stored),  # Its name.
        non_default_settings=method_details["variant"],  # Such as `{"strength": 0.2}`.
        steered=method_details["steered"],  # Whether the regularisation strength adapts during training.
        seed=config["seed"],
        status=status,
        metrics=metrics,
    )


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return csv_text(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """Formats rows as CSV, with text escaped for spreadsheets and floats to six significant digits."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def records_to_csv(records: Sequence[Record]) -> str:
    """Returns the content of `runs.csv`, one line per run."""
    header = ["method", "variant", "seed", "status", *METRICS, "steered", "fingerprint", "setup", "folder"]
    rows = [
        [
            record.method,
            json.dumps(record.non_default_settings),
            record.seed,
            record.status,
            *map(record.metrics.get, METRICS),
            int(record.steered),
            record.fingerprint,
            json.dumps(record.setup),
            record.folder,
        ]
        for record in records
    ]
    return to_csv([header, *rows])


def records_from_csv(text: str) -> list[Record]:
    """Parses the output of `records_to_csv`."""
    return [
        Record(
            folder=row["folder"],
            setup=json.loads(row["setup"]),
            fingerprint=row["fingerprint"],
            method=row["method"],
            non_default_settings=json.loads(row["variant"]),
            steered=row["steered"] == "1",
            seed=int(row["seed"]),
            status=row["status"],
            metrics={name: float(row[name]) for name in METRICS if row.get(name)},
        )
        for row in csv.DictReader(io.StringIO(text))
    ]
