"""Texts as a dataset."""

import dataclasses

import pyarrow as pa

from adacal_jax.data.dataset import Dataset, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import build_splits, train_val_test
from adacal_jax.data.text.encoder import Text
from adacal_jax.errors import UserError


def text_splits(dataset: Dataset, cells: dict[str, pa.Array], options: DataOptions, text: Text) -> Splits:
    """Tokenises a dataset with the tokeniser `text`, and splits it.

    `cells` has each split's texts, under "train", "val" or "test". The labels come from `dataset`.
    """
    tokens = {name: text.tokens(column) for name, column in cells.items()}
    summary = text.describe(list(tokens.values()), num_texts=sum(map(len, cells.values())))
    # `unknown` counts the texts that are mostly tokens outside the vocabulary.
    if tokens["train"].unknown > len(cells["train"]) / 2:
        raise UserError(f"The encoder cannot read most of the texts. {summary}")
    tokenised_pairs: dict = {}  # New values for the dataset's fields `train`, `val` and `test`.
    for name, split_tokens in tokens.items():
        _, labels = getattr(dataset, name)
        tokenised_pairs[name] = (split_tokens.ids, labels)
    parts, classes = train_val_test(dataclasses.replace(dataset, **tokenised_pairs), options, is_text=True)
    return dataclasses.replace(build_splits(parts, classes, text, standardize=False), summary=(summary,))
