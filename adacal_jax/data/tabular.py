"""A table as a dataset."""

import re

import numpy as np

from adacal_jax._io.cells import is_number, key, number
from adacal_jax._io.errors import UserError
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.data.annotations import annotations, class_labels
from adacal_jax.data.dataset import Annotated, Split, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import carved, finished
from adacal_jax.inputs.table import Table


def _named(table: TableReader, pattern: str) -> list[int]:
    return [column for column, name in enumerate(table.header) if re.fullmatch(pattern, key(name))]


def label_column(header: list[str], given: str | None, source: object) -> int:
    found = [column for column, name in enumerate(header) if name == given]
    found = found or [
        i
        for i, name in enumerate(header)
        if re.fullmatch(re.escape(key(given)) if given else names.TRUTH, key(name))
    ]
    if len(found) != 1:
        lacking = f", and {given!r} is there {len(found)} times" if given else ""
        raise UserError(
            f"{source} has the columns {listed(header)}{lacking}. "
            "Name the one to predict with --label_column."
        )
    return found[0]


def table_splits(table: TableReader, options: DataOptions) -> Splits:
    """The rows are split first, so that the encoding knows the training rows alone."""
    label = label_column(table.header, options.label_column, table.name)
    contents = Contents.read(table, [], range(len(table.header)))
    labels = class_labels(contents, label)
    notes = annotations(contents, options)
    left_out = [options.group_column, options.weight_column, *options.listed("ignore_columns")]
    no_features = {label, *(table.column(name, "ignore_columns") for name in left_out if name)}
    unique = (contents.categories(column) for column in _named(table, names.IDENTIFIER))
    ids = next((cells for cells in unique if len(set(cells)) == len(cells)), contents.lines).astype(str)
    classes = sorted(
        set(labels.tolist()), key=lambda name: (number(name) if is_number(name) else np.inf, name)
    )
    rows = Annotated(
        (np.arange(len(labels))[:, None], labels),
        class_names=classes,
        annotations={"train": notes._replace(ids=ids)},
    )
    parts, class_names = carved(rows, options)

    def own(split: Split) -> Contents:
        return contents.take(np.asarray(split.x)[:, 0])

    columns = [column for column in range(len(table.header)) if column not in no_features]
    input_type = Table.fit(own(parts["train"]), columns)
    size = 4 * input_type.shape[0] * len(labels)
    check_fits(size, f"The features of {table.name}", "Use fewer rows, or --ignore_columns.")
    parts = {name: split._replace(x=input_type.transform(own(split))) for name, split in parts.items()}
    return finished(parts, class_names, input_type, standardize=False)
