"""Texts as a dataset."""

import dataclasses
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.tables.table import texts, to_column
from adacal_jax.data.dataset import Dataset, Split, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import carved, finished
from adacal_jax.data.text.encoder import Text

_MAX_COPIES = 0.05  # A warning is given if a larger share of the test texts are training texts too.


def text_splits(
    parts: dict[str, Split], cells: dict[str, pa.Array], classes: tuple[str, ...], text: Text
) -> Splits:
    """Replaces each split's inputs by the tokens of its `cells`."""
    tokens = {name: text.tokens(column) for name, column in cells.items()}
    parts = {name: split._replace(x=tokens[name].ids) for name, split in parts.items()}
    copies = pc.mean(pc.is_in(texts(cells["test"]), texts(cells["train"]))).as_py()
    if copies > _MAX_COPIES:
        warnings.warn(
            f"{copies:.0%} of the test texts are also training texts. Unless new texts will repeat as often, "
            "the test metrics are too good.",
            stacklevel=2,
        )
    summary = text.describe(list(tokens.values()), sum(map(len, cells.values())))
    return dataclasses.replace(finished(parts, classes, text, standardize=False), summary=(summary,))


def split_strings(dataset: Dataset, options: DataOptions, text: Text) -> Splits:
    """Splits a `Dataset` whose inputs are strings."""
    given = {name: pair for name in ("train", "val", "test") if (pair := getattr(dataset, name)) is not None}
    numbered: dict = {name: (np.arange(len(x))[:, None], y) for name, (x, y) in given.items()}
    parts, classes = carved(dataclasses.replace(dataset, **numbered), options)
    columns = {name: to_column(list(x)) for name, (x, _) in given.items()}
    cells = {
        name: columns.get(name, columns["train"]).take(np.asarray(x.x)[:, 0]) for name, x in parts.items()
    }
    return text_splits(parts, cells, classes, text)
