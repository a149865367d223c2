"""Loading and splitting the dataset that a config names, or that a caller passes."""

import dataclasses
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.files import Json
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect, to_column
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.data import Dataset, sources
from adacal_jax.data.dataset import Annotated, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import split_dataset
from adacal_jax.data.tables.loader import table_splits
from adacal_jax.data.text.encoder import Text, is_text
from adacal_jax.data.text.loader import text_splits
from adacal_jax.errors import UserError
from adacal_jax.models.pretrained import read_card, read_tokenizer
from adacal_jax.runs import metadata
from adacal_jax.runs.config import Config
from adacal_jax.runs.migrations import upgrade_data


def stored_read_options(folder: Path) -> Json:
    """Returns the `DataOptions` overrides that the run in `folder` was read with.

    Empty if there is no run.
    """
    if not file_names.is_run_folder(folder):
        return {}
    return upgrade_data(metadata.read_description(folder)).get("read_options", {})


def _data_options(config: Config, overrides: Json, is_image_files: bool) -> DataOptions:
    """Returns the config's data settings, plus `overrides` and a pretrained model's image preprocessing."""
    from_config = {name: getattr(config, name) for name in DataOptions._fields if hasattr(config, name)}
    options = DataOptions(**from_config, **overrides)
    if config.pretrained is None:
        return options
    card = read_card(config.pretrained)  # The pretrained model's metadata and preprocessing.
    image_options = {"bicubic": True} | card.options.get("images", {})  # Fields of `DataOptions`.
    options = options._replace(**image_options)
    if not is_image_files or card.reads_text:  # Arrays keep their size, and the network resizes each batch.
        return options._replace(image_size=None)
    size = config.image_size or card.image_size
    # With `short_side`, images are resized to it and then centre-cropped. That is kept only at the model's
    # own image size: at another, the crop would discard pixels that small images cannot spare.
    short_side = card.options.get("short_side") if size == card.image_size else None
    return options._replace(image_size=size, short_side=short_side)


def _text_type(config: Config) -> Text:
    """Returns the input type for texts, with the pretrained model's tokenizer and its limit on tokens."""
    source = str(config.pretrained or Text.default_pretrained)
    if not (card := read_card(source)).reads_text:
        raise UserError(f"The inputs are texts, but {source} is a model of images.")
    return Text(
        shape=(card.options["max_tokens"],),
        dtype="int32",
        tokenizer=read_tokenizer(source),
        column=config.text_column or "text",
    )


def _table_splits(config: Config, frame: object, options: DataOptions) -> Splits:
    """Splits the DataFrame `frame` or, if that is None, the table file that the config names."""
    dialect = Dialect(config.encoding, config.delimiter, config.quoted, config.sheet)
    path = Path(config.dataset).expanduser()
    table = open_table(path, dialect) if frame is None else open_frame(frame, "The DataFrame")
    test_table = None
    if config.test_data:
        if not sources.is_table(config.test_data):
            raise UserError(
                f"The dataset is a table, so test_data must be one too, unlike {config.test_data}."
            )
        test_table = open_table(Path(config.test_data).expanduser(), dialect._replace(sheet=None))
    return table_splits(table, options, test_table, _text_type(config) if config.text_column else None)


def _dataset_splits(config: Config, dataset: Dataset, options: DataOptions) -> Splits:
    """Splits a `Dataset`, and tokenises it if its inputs are texts."""
    is_pair = isinstance(dataset.train, tuple | list) and len(dataset.train) == 2
    if not (is_pair and is_text(dataset.train[0])):
        return split_dataset(dataset, options)
    pairs = {name: pair for name in ("train", "val", "test") if (pair := getattr(dataset, name)) is not None}
    text_columns = {name: to_column(list(texts)) for name, (texts, _) in pairs.items()}
    return text_splits(dataset, text_columns, options, _text_type(config))


def load_splits(config: Config, dataset: object = None, read_options: Json | None = None) -> Splits:
    """Loads the config's dataset and splits it into training, validation and test data.

    Args:
      config: the run's settings.
      dataset: a `Dataset` or a DataFrame to use instead of `config.dataset`.
      read_options: overrides of `DataOptions`, from `stored_read_options`.
    """
    read_options = read_options or {}
    is_from_config = dataset is None  # Then `config.dataset` is the name or path to load.
    data_options = _data_options(
        config, read_options, is_image_files=is_from_config and sources.is_image_files(config.dataset)
    )
    if config.test_data is not None:
        if not (test_path := Path(config.test_data).expanduser()).exists():
            raise UserError(f"test_data names {test_path}, which does not exist.")
        if is_from_config and test_path.resolve() == Path(config.dataset).expanduser().resolve():
            raise UserError("test_data must not be the training data.")
    if is_frame(dataset) or (is_from_config and sources.is_table(config.dataset)):
        return dataclasses.replace(_table_splits(config, dataset, data_options), read_options=read_options)
    if config.text_column:
        raise UserError(f"text_column is for a table, and {config.dataset} is not one.")
    is_folder = is_from_config and Path(config.dataset).expanduser().is_dir()
    if data_options.names_columns and not is_folder:  # An option such as `label_column` is set.
        raise UserError(
            "Columns can be named only for a table, or for an image folder that has a metadata.csv."
        )
    if is_from_config:
        dataset = sources.load_dataset(config.dataset, data_options)
        if not sources.is_path(config.dataset):
            # A named dataset keeps its published splits, even if duplicate rows end up in different ones.
            data_options = data_options._replace(group_copies=False)
    elif not isinstance(dataset, Dataset):
        raise UserError(
            "dataset must be an adacal_jax.Dataset(train=(x, y), ...) or a DataFrame. "
            "Put a name in Config(dataset=...)."
        )
    if config.test_data is not None:
        # For an image folder, `load_dataset` has read `test_data` already.
        if not isinstance(dataset, Annotated):  # Plain arrays, rather than an image folder or a tfds: set.
            dataset = sources.with_test_arrays(dataset, test_path)
        elif config.dataset.startswith("tfds:"):
            raise UserError("test_data cannot replace the test split of a tfds: set. Use test_sets.")
    return dataclasses.replace(_dataset_splits(config, dataset, data_options), read_options=read_options)
