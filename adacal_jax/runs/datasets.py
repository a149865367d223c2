"""Loading and splitting the dataset that a config names, or that a caller passes."""

import dataclasses
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.compat.runs import upgrade_data
from adacal_jax.data import Dataset, sources
from adacal_jax.data.dataset import Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import split_dataset
from adacal_jax.data.tabular import table_splits
from adacal_jax.models.pretrained import read_card
from adacal_jax.runs import metadata
from adacal_jax.runs.config import Config


def stored_read_options(folder: Path) -> Json:
    """Returns the `DataOptions` overrides that the run in `folder` was read with.

    Empty if there is no run.
    """
    if not file_names.is_run_folder(folder):
        return {}
    return upgrade_data(metadata.read_description(folder)).get("read_options", {})


def _options(config: Config, overrides: Json, is_resized: bool) -> DataOptions:
    shared = {name: getattr(config, name) for name in DataOptions._fields if hasattr(config, name)}
    options = DataOptions(**shared, **overrides)
    if config.pretrained is None:
        return options
    # Arrays keep their size in memory, and the network resizes each batch.
    size = (config.image_size or read_card(config.pretrained).image_size) if is_resized else None
    return options._replace(image_size=size, bicubic=True)


def load_splits(config: Config, dataset: object = None, read_options: Json | None = None) -> Splits:
    """Loads the config's dataset and splits it into training, validation and test data.

    Args:
      config: the run's settings.
      dataset: a `Dataset` or a DataFrame to use instead of `config.dataset`.
      read_options: overrides of `DataOptions`, from `stored_read_options`.
    """
    read_options = read_options or {}
    options = _options(config, read_options, dataset is None and sources.is_image_files(config.dataset))
    if is_frame(dataset) or (dataset is None and sources.is_table(config.dataset)):
        dialect = Dialect(config.encoding, config.delimiter, config.quoted, config.sheet)
        path = Path(config.dataset).expanduser()
        table = open_table(path, dialect) if dataset is None else open_frame(dataset, "The DataFrame")
        return dataclasses.replace(table_splits(table, options), read_options=read_options)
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
    return dataclasses.replace(split_dataset(dataset, options), read_options=read_options)
