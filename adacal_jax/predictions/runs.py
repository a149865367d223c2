"""A run's own predictions."""

from pathlib import Path

import numpy as np

from adacal_jax._io.arrays import stored_arrays
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import atomic
from adacal_jax.predictions.labels import positive_class
from adacal_jax.predictions.predictions import Predictions, Rows
from adacal_jax.run_format import files
from adacal_jax.run_format.records import Description

_SEGMENT = "segment:"


def run_predictions(
    description: Description, test: Rows, val: Rows, positive_label: str | None = None
) -> Predictions:
    config, names = description["config"], description["data"]["class_names"]
    title = f"{config['method']} on {Path(config['dataset']).name}"
    return Predictions(
        title, test, True, tuple(names), val, positive=positive_class(title, names, positive_label)
    )


def _arrays(rows: Rows) -> dict[str, np.ndarray]:
    found = {
        "logits": rows.values,
        "labels": rows.labels,
        "weights": rows.weights,
        "groups": rows.groups,
        "ids": rows.ids,
    }
    found |= {_SEGMENT + name: column for name, column in rows.segments.items()}
    return {name: array for name, array in found.items() if array is not None}


def save_run_predictions(path: Path, predictions: Predictions) -> None:
    assert predictions.val is not None
    arrays = _arrays(predictions.test) | {f"val_{name}": x for name, x in _arrays(predictions.val).items()}
    with atomic(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def read_run_predictions(folder: Path, positive_label: str | None = None) -> Predictions:
    description = files.read_description(folder)
    if not (folder / files.PREDICTIONS).is_file():
        raise files.unfinished(folder)
    arrays = {name: stored.read() for name, stored in stored_arrays(folder / files.PREDICTIONS).items()}

    def rows(prefix: str) -> Rows:
        own = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
        if missing := {"logits", "labels"} - own.keys():
            raise UserError(f"{folder / files.PREDICTIONS} is damaged: it lacks {prefix}{min(missing)}.")
        segments = {name.removeprefix(_SEGMENT): x for name, x in own.items() if name.startswith(_SEGMENT)}
        return Rows(
            own["logits"], own["labels"], own.get("weights"), own.get("groups"), segments, own.get("ids")
        )

    return run_predictions(description, rows(""), rows("val_"), positive_label)
