"""Deciding whether the rows are enough to change a model's probabilities."""

import math
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.tables.table import listed
from adacal_jax.metrics.log_space import blocks, probabilities
from adacal_jax.metrics.noise import effective_size
from adacal_jax.posthoc.multiclass import best_temperature
from adacal_jax.posthoc.sample import Sample

MIN_ROWS, MIN_GROUPS, MIN_EVENTS, MIN_ERRORS = 40, 8, 10, 5


def absent_classes(sample: Sample) -> np.ndarray:
    """Returns the indices of the classes that no row of positive weight belongs to."""
    return np.flatnonzero(np.bincount(sample.labels, sample.weights, max(sample.logs.shape[1], 2)) == 0)


def _filtered_classes(sample: Sample) -> np.ndarray:
    """Returns the absent classes that the temperature-scaled model expects too often for that to be
    chance.
    """
    if not len(absent := absent_classes(sample)):
        return absent
    temperature, _ = best_temperature(sample)
    shares = sum(
        sample.weights[rows] @ probabilities(sample.logs[rows] / temperature) for rows in blocks(sample.logs)
    )
    expected = np.asarray(shares)[absent] / sample.total * effective_size(sample.weights)
    return absent[expected > math.log(100 * sample.logs.shape[1])]  # Poisson, at 1% over all classes.


def lack_of_evidence(sample: Sample, class_names: Sequence[str]) -> str | None:
    """Explains why a calibrator fitted on these rows could not be trusted, or returns None if it could."""
    weights = sample.weights
    if (rows := effective_size(weights)) < MIN_ROWS:
        what = f"there are only {len(sample)} rows"
        if len(sample) >= MIN_ROWS:
            what = f"with their weights, the {len(sample):,} rows count as only {rows:.0f}"
        return f"{what}, and a fit needs {MIN_ROWS}"
    if (
        sample.groups is not None
        and (groups := effective_size(np.bincount(sample.groups, weights))) < MIN_GROUPS
    ):
        return (
            f"allowing for their sizes, the groups count as only {groups:.0f}, and a fit needs {MIN_GROUPS}"
        )
    if sample.is_multilabel:
        events = min(sample.labels[weights > 0].sum(), (1 - sample.labels[weights > 0]).sum())
        return (
            f"the rarer outcome occurs only {events} times, and a fit needs {MIN_EVENTS}"
            if events < MIN_EVENTS
            else None
        )
    if sample.is_binary:
        for label, name in enumerate(class_names):
            if (count := effective_size(weights[sample.labels == label])) < MIN_EVENTS:
                return f"class {name!r} has only {count:.0f} effective rows, and a fit needs {MIN_EVENTS}"
        return None
    if len(filtered := _filtered_classes(sample)):
        return (
            f"no row is of class {listed([class_names[k] for k in filtered], 5)}, although the model often "
            "predicts it, so those rows were probably filtered out"
        )
    if (errors := effective_size(weights[sample.logs.argmax(1) != sample.labels])) < MIN_ERRORS:
        return f"the model makes only {errors:.0f} errors on these rows, and a fit needs {MIN_ERRORS}"
    return None
