"""Texts as a dataset."""

import dataclasses

import pyarrow as pa

from adacal_jax.data.dataset import Dataset, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import carved, finished
from adacal_jax.data.text.encoder import Text
from adacal_jax.errors import UserError


def text_splits(dataset: Dataset, cells: dict[str, pa.Array], options: DataOptions, text: Text) -> Splits:
    """Tokenises and splits a dataset. `cells` has the texts of its splits, in place of their inputs."""
    tokens = {name: text.tokens(column) for name, column in cells.items()}
    summary = text.describe(list(tokens.values()), sum(map(len, cells.values())))
    if 2 * tokens["train"].unknown > len(cells["train"]):
        raise UserError(f"The encoder cannot read most of the texts. {summary}")
    pairs: dict = {name: (x.ids, getattr(dataset, name)[1]) for name, x in tokens.items()}
    parts, classes = carved(dataclasses.replace(dataset, **pairs), options, is_text=True)
    return dataclasses.replace(finished(parts, classes, text, standardize=False), summary=(summary,))
