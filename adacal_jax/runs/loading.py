"""From a config, or from what a caller has brought, to splits."""

import dataclasses
from pathlib import Path

from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.data import Dataset, sources
from adacal_jax.data.dataset import Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import split_dataset
from adacal_jax.data.tabular import table_splits
from adacal_jax.models.pretrained import read_card
from adacal_jax.run_format import files
from adacal_jax.runs.config import Config


def reads_as_first_release(folder: Path) -> bool:
    """Whether the run in `folder`, if there is one, has its data as format 1 read and split it."""
    if not files.is_run_folder(folder):
        return False
    description = files.read_description(folder)
    return description["format_version"] == 1 or description["data"].get("first_release", False)


def _options(config: Config, first_release: bool, is_resized: bool) -> DataOptions:
    shared = {name: getattr(config, name) for name in DataOptions._fields if hasattr(config, name)}
    options = DataOptions(**shared, for_pretrained=config.pretrained is not None, first_release=first_release)
    if config.pretrained is None:
        return options
    # Arrays keep their size in memory, and the network resizes each batch.
    return options._replace(
        image_size=(config.image_size or read_card(config.pretrained).image_size) if is_resized else None
    )


def load_splits(config: Config, dataset: object = None, first_release: bool = False) -> Splits:
    """`dataset` is a `Dataset` or a DataFrame, in place of the one that the config names."""
    options = _options(config, first_release, dataset is None and sources.is_image_files(config.dataset))
    if is_frame(dataset):
        return table_splits(open_frame(dataset, "The DataFrame"), options)
    if dataset is None and sources.is_table(config.dataset):
        return table_splits(
            open_table(
                Path(config.dataset).expanduser(),
                Dialect(config.encoding, config.delimiter, config.quoted, config.sheet),
            ),
            options,
        )
    if options.names_columns and not (dataset is None and Path(config.dataset).expanduser().is_dir()):
        raise UserError(
            "Columns can be named only for a table, or for an image folder that has a metadata.csv."
        )
    if dataset is None:
        dataset = sources.load_dataset(config.dataset, options)
    elif not isinstance(dataset, Dataset):
        raise UserError(
            "dataset must be an adacal_jax.Dataset(train=(x, y), ...) or a DataFrame. "
            "Put a name in Config(dataset=...)."
        )
    return dataclasses.replace(split_dataset(dataset, options), first_release=first_release)
