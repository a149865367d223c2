"""`predictions.npz`: a run's logits on its validation and test splits."""

from pathlib import Path

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.arrays import stored_arrays
from adacal_jax._io.files import Json, atomic
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import task_with_positive
from adacal_jax.runs import metadata
from adacal_jax.runs.migrations import stored_method
from adacal_jax.runs.records import Description

_SEGMENT = "segment:"


def run_predictions(
    description: Description, test: Rows, val: Rows, positive_label: str | None = None
) -> Predictions:
    """Wraps a run's logits as `Predictions`."""
    config, names = description["config"], description["data"]["class_names"]
    title = f"{stored_method(description)} on {Path(config['dataset']).name}"
    task = task_with_positive(title, names, positive_label or config.get("positive_label"))
    return Predictions(title, task, test, True, val, label_column=config.get("label_column"))


def _arrays(rows: Rows) -> dict[str, np.ndarray]:
    arrays = {
        "logits": rows.values,
        "labels": rows.labels,
        "weights": rows.weights,
        "groups": rows.groups,
        "ids": rows.ids,
        "unfamiliar": rows.unfamiliar,
    }
    arrays |= {_SEGMENT + name: column for name, column in rows.segments.items()}
    return {name: array for name, array in arrays.items() if array is not None}


def save_run_predictions(path: Path, predictions: Predictions) -> None:
    """Writes the test and validation rows to an `.npz` file. Validation keys start with `val_`."""
    assert predictions.val is not None
    arrays = _arrays(predictions.test) | {f"val_{name}": x for name, x in _arrays(predictions.val).items()}
    with atomic(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _was_asked(results: Json) -> bool:
    """Whether the run's rule depends on which class is positive."""
    return (results.get("decision") or {}).get("kind") not in (None, "max_error")


def read_run_predictions(folder: Path, positive_label: str | None = None) -> Predictions:
    """Reads a finished run's test and validation logits. `positive_label` names the positive class."""
    description = metadata.read_description(folder)
    if not (folder / file_names.PREDICTIONS).is_file():
        raise metadata.unfinished(folder)
    arrays = {name: stored.read() for name, stored in stored_arrays(folder / file_names.PREDICTIONS).items()}

    def rows(prefix: str) -> Rows:
        split = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
        if missing := {"logits", "labels"} - split.keys():
            raise UserError(f"{folder / file_names.PREDICTIONS} is damaged: it lacks {prefix}{min(missing)}.")
        segments = {name.removeprefix(_SEGMENT): x for name, x in split.items() if name.startswith(_SEGMENT)}
        return Rows(
            split["logits"],
            split["labels"],
            split.get("weights"),
            split.get("groups"),
            segments,
            split.get("ids"),
            unfamiliar=split.get("unfamiliar"),
        )

    if positive_label is None and (folder / file_names.RESULTS).exists():
        results = metadata.read_results(folder)  # A later rule may have been for the other class.
        positive_label = results.get("positive_label") if _was_asked(results) else None
    return run_predictions(description, rows(""), rows("val_"), positive_label)
