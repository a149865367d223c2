"""Arranging runs into columns (setups) and rows (methods). The runs in a cell differ only by seed.

A setup is a dict of the dataset, the model and the other settings that are not the method's. A fingerprint
identifies the content of the data and the model. A `Column` maps each row's label to its runs.
"""

import collections
import dataclasses
import json
from collections.abc import Sequence

from adacal_jax._io.files import Json
from adacal_jax.methods import METHODS
from adacal_jax.runs.sweeps.records import Record

Column = dict[str, list[Record]]  # Maps a row's label to its runs.

_ORDER = {name: place for place, name in enumerate(METHODS)}
_ZERO_IS_STANDARD = ("ls", "mixup", "dropout")


def _as_temperature_scaling(record: Record) -> Record:
    """Returns a `standard` run as a `temperature_scaling` run: its scaled metrics replace the plain ones."""
    scaled = {
        name.removeprefix("scaled_"): value
        for name, value in record.metrics.items()
        if name.startswith("scaled_")
    }
    return dataclasses.replace(record, method="temperature_scaling", metrics=record.metrics | scaled)


def _sort_key(record: Record) -> tuple:
    """Returns the key that orders rows: built-in methods in their listed order, and ensembles last."""
    return (
        record.ensemble_size > 0,
        _ORDER.get(record.method, len(_ORDER)),
        record.method,
        bool(record.non_default_settings),
        record.metrics.get("first_strength", 0),
        record.row_label,
        record.seed,
    )


def _group(records: Sequence[Record]) -> dict[tuple[str, str], list[Record]]:
    """Groups runs into table columns, keyed by (shared settings as JSON, hash of the data and model).

    Of duplicate runs, with the same row and seed, one is kept. A run that failed too early to have a hash
    (`fingerprint`) joins the first column with its settings.
    """
    groups: dict[tuple[str, str], dict[tuple[str, int], Record]] = collections.defaultdict(dict)
    # Runs with a fingerprint go first, to create the columns. Then finished ones, to win over duplicates.
    for record in sorted(records, key=lambda run: (not run.fingerprint, run.status != "done")):
        setup_json = json.dumps(record.setup, sort_keys=True)
        known_fingerprints = (fingerprint for setup, fingerprint in groups if setup == setup_json)
        fingerprint = record.fingerprint or next(known_fingerprints, "")
        groups[setup_json, fingerprint].setdefault((record.row_label, record.seed), record)
    return {key: list(runs.values()) for key, runs in groups.items()}


def _title(setup: Json, fingerprint: str, all_setups: list[Json]) -> str:
    """Returns a column's title, such as "cifar10 vgg11 (epochs 30)". `all_setups` includes its own."""
    dataset, model = setup["dataset"], setup["model"]
    similar = [other for other in all_setups if (other["dataset"], other["model"]) == (dataset, model)]
    details = [
        f"{name} {value}"
        for name, value in setup.items()
        if any(other.get(name) != value for other in similar)
    ]
    if similar.count(setup) > 1:  # Another column differs only in its fingerprint.
        details.append(f"fingerprint {fingerprint}")
    return f"{dataset} {model} ({', '.join(details)})" if details else f"{dataset} {model}"


def arrange(records: Sequence[Record]) -> dict[str, Column]:
    """Groups runs into table columns, and returns the columns by title.

    A title names the dataset and model, plus any settings that distinguish it from other columns with that
    dataset and model. Each `standard` run also supplies a `temperature_scaling` row.
    """
    scaled = [_as_temperature_scaling(record) for record in records if record.method == "standard"]
    groups = _group([*records, *scaled])
    setups = {(setup_json, fingerprint): json.loads(setup_json) for setup_json, fingerprint in groups}
    columns = {}
    # By dataset, and then with vgg11 first, as in the thesis.
    for key in sorted(groups, key=lambda key: (setups[key]["dataset"], setups[key]["model"] != "vgg11", key)):
        _, fingerprint = key
        column: Column = {}
        for record in sorted(groups[key], key=_sort_key):
            column.setdefault(record.row_label, []).append(record)
        columns[_title(setups[key], fingerprint, list(setups.values()))] = column
    return columns


def row_order(columns: dict[str, Column]) -> list[str]:
    """Returns the row labels of all columns, in display order."""
    first_runs = [records[0] for column in columns.values() for records in column.values()]
    return list(dict.fromkeys(record.row_label for record in sorted(first_runs, key=_sort_key)))


def finished(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status == "done"]


def strength_grid(column: Column, method: str) -> dict[float, list[Record]]:
    """Returns a method's grid search over a fixed strength, such as `{0.05: runs, 0.1: runs}` for `ls`.

    Only finished runs count, and fewer than two strengths give `{}`. If the method's other settings vary too,
    the combination with the most strengths is used. For plain `ls`, `mixup` and `dropout`, the `standard`
    runs serve as strength 0.
    """
    # One grid for each combination of the method's other settings.
    grids: dict[frozenset, dict[float, list[Record]]] = collections.defaultdict(dict)
    finished_rows = [runs for records in column.values() if (runs := finished(records))]
    for runs in finished_rows:
        run = runs[0]  # A row's runs differ only by seed.
        has_fixed_strength = "first_strength" in run.metrics and not run.steered
        if run.method == method and has_fixed_strength and not run.ensemble_size:
            other_settings = frozenset(
                (name, value) for name, value in run.non_default_settings.items() if name != "strength"
            )
            grids[other_settings][run.metrics["first_strength"]] = runs
    chosen_settings = max(grids, key=lambda settings: len(grids[settings]), default=frozenset())
    runs_by_strength = grids[chosen_settings]
    if len(runs_by_strength) < 2:
        return {}
    standard = finished(column.get("standard", []))
    if method in _ZERO_IS_STANDARD and standard and not chosen_settings:  # All others are at their defaults.
        runs_by_strength.setdefault(0.0, standard)
    return dict(sorted(runs_by_strength.items()))
