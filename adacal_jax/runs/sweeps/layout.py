"""Arranging runs into columns (setups) and rows (methods). The runs in a cell differ only by seed."""

import collections
import dataclasses
import json
from collections.abc import Sequence

from adacal_jax.methods import METHODS
from adacal_jax.runs.sweeps.records import Record

Column = dict[str, list[Record]]  # Maps a row's label to its runs.

_ORDER = {name: place for place, name in enumerate(METHODS)}
_ZERO_IS_STANDARD = ("ls", "mixup", "dropout")


def _as_temperature_scaling(record: Record) -> Record:
    scaled = {
        name.removeprefix("scaled_"): x for name, x in record.figures.items() if name.startswith("scaled_")
    }
    return dataclasses.replace(record, method="temperature_scaling", figures=record.figures | scaled)


def _sort_key(record: Record) -> tuple:
    """Returns the key that orders rows: built-in methods in their listed order, and ensembles last."""
    strength = record.figures.get("first_strength", 0)
    return (
        record.members > 0,
        _ORDER.get(record.method, len(_ORDER)),
        record.method,
        bool(record.variant),
        strength,
        record.row,
        record.seed,
    )


def arrange(records: Sequence[Record]) -> dict[str, Column]:
    """Groups runs into table columns, and returns the columns by title.

    A title names the dataset and model, plus any settings that distinguish it from other columns with that
    dataset and model. Each `standard` run also supplies a `temperature_scaling` row.
    """
    records = [*records, *(_as_temperature_scaling(r) for r in records if r.method == "standard")]
    groups: dict[tuple[str, str], dict[tuple[str, int], Record]] = collections.defaultdict(dict)
    for record in sorted(records, key=lambda r: (not r.fingerprint, r.status != "done")):
        setup = json.dumps(record.setup, sort_keys=True)
        known = (fingerprint for other, fingerprint in groups if other == setup)
        fingerprint = record.fingerprint or next(known, "")
        groups[setup, fingerprint].setdefault((record.row, record.seed), record)  # A copied run counts once.

    setups = {key: json.loads(key[0]) for key in groups}
    columns = {}
    for key, setup in sorted(
        setups.items(), key=lambda item: (item[1]["dataset"], item[1]["model"] != "vgg11", item[0])
    ):
        similar = [
            s for s in setups.values() if (s["dataset"], s["model"]) == (setup["dataset"], setup["model"])
        ]
        details = [
            f"{name} {value}" for name, value in setup.items() if any(s.get(name) != value for s in similar)
        ]
        if similar.count(setup) > 1:
            details.append(f"fingerprint {key[1]}")
        column: Column = {}
        for record in sorted(groups[key].values(), key=_sort_key):
            column.setdefault(record.row, []).append(record)
        title = f"{setup['dataset']} {setup['model']}"
        columns[f"{title} ({', '.join(details)})" if details else title] = column
    return columns


def row_order(columns: dict[str, Column]) -> list[str]:
    """Returns the row labels of all columns, in display order."""
    firsts = [records[0] for column in columns.values() for records in column.values()]
    return list(dict.fromkeys(record.row for record in sorted(firsts, key=_sort_key)))


def finished(records: Sequence[Record]) -> list[Record]:
    """Returns the records whose status is "done"."""
    return [record for record in records if record.status == "done"]


def grid(column: Column, method: str) -> dict[float, list[Record]]:
    """Returns a fixed-strength method's finished runs by strength, or `{}` with under two strengths.

    For `ls`, `mixup` and `dropout`, the `standard` runs serve as strength 0.
    """
    rows = [done for records in column.values() if (done := finished(records)) and done[0].method == method]
    points = {
        r[0].figures["first_strength"]: r
        for r in rows
        if not r[0].steered and not r[0].members and "first_strength" in r[0].figures
    }
    if len(points) < 2:
        return {}
    if method in _ZERO_IS_STANDARD and (standard := finished(column.get("standard", []))):
        points.setdefault(0.0, standard)
    return dict(sorted(points.items()))
