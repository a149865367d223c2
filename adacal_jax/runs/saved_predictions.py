"""`predictions.npz`: a run's logits on its validation and test splits."""

from pathlib import Path

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.arrays import select_by_prefix, stored_arrays
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import task_with_positive
from adacal_jax.runs import metadata
from adacal_jax.runs.migrations import stored_method
from adacal_jax.runs.records import Description

_SEGMENT_KEY_PREFIX = "segment:"


def run_predictions(
    description: Description, test: Rows, val: Rows, positive_label: str | None = None
) -> Predictions:
    """Wraps a run's logits as `Predictions`. `positive_label` overrides the config's positive class."""
    config, class_names = description["config"], description["data"]["class_names"]
    title = f"{stored_method(description)} on {Path(config['dataset']).name}"
    task = task_with_positive(title, class_names, positive_label or config.get("positive_label"))
    return Predictions(title, task, test, from_logits=True, val=val, label_column=config.get("label_column"))


def _arrays(rows: Rows, prefix: str) -> dict[str, np.ndarray]:
    """Returns the arrays that one split has, by their key in the file, which starts with `prefix`."""
    arrays = {
        "logits": rows.values,
        "labels": rows.labels,
        "weights": rows.weights,
        "groups": rows.groups,
        "ids": rows.ids,
        "unfamiliar": rows.unfamiliar,
    }
    arrays |= {_SEGMENT_KEY_PREFIX + name: column for name, column in rows.segments.items()}
    return {prefix + name: array for name, array in arrays.items() if array is not None}


def prediction_arrays(predictions: Predictions) -> dict[str, np.ndarray]:
    """Returns the file's arrays, of the test and validation rows. Validation keys start with `val_`."""
    assert predictions.val is not None
    return _arrays(predictions.test, prefix="") | _arrays(predictions.val, prefix="val_")


def read_run_predictions(folder: Path, positive_label: str | None = None) -> Predictions:
    """Reads a finished run's test and validation logits. `positive_label` names the positive class."""
    description = metadata.read_description(folder)
    path = metadata.finished_file(folder, file_names.PREDICTIONS)
    arrays = {name: stored.read() for name, stored in stored_arrays(path).items()}

    def split_rows(prefix: str) -> Rows:
        # The test split has no prefix. It gets the `val_` arrays too, but nothing below looks them up.
        split = select_by_prefix(arrays, prefix)
        if missing := {"logits", "labels"} - split.keys():
            raise UserError(f"{path} is damaged: it lacks {prefix}{min(missing)}.")
        return Rows(
            values=split["logits"],
            labels=split["labels"],
            weights=split.get("weights"),
            groups=split.get("groups"),
            segments=select_by_prefix(split, _SEGMENT_KEY_PREFIX),
            ids=split.get("ids"),
            unfamiliar=split.get("unfamiliar"),
        )

    if positive_label is None and (folder / file_names.RESULTS).exists():
        # A decision rule fitted after training may have chosen another positive class than the config's.
        results = metadata.read_results(folder)
        rule = results.get("decision") or {}
        if rule.get("kind") not in (None, "max_error"):  # `max_error` has no positive class.
            positive_label = results.get("positive_label")
    return run_predictions(
        description, test=split_rows(""), val=split_rows("val_"), positive_label=positive_label
    )
