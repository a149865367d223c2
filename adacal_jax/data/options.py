"""The settings that decide how a dataset is read and split."""

from typing import NamedTuple


class DataOptions(NamedTuple):
    """The data settings of `Config`, then those that only an older run or a pretrained model changes."""

    data_dir: str | None = None
    mirror: str | None = None
    image_size: int | None = None
    train_size: int | None = None
    eval_size: int | None = None
    val_size: float | None = None
    label_column: str | None = None
    group_column: str | None = None
    weight_column: str | None = None
    segment_columns: str | None = None
    ignore_columns: str | None = None
    stream: bool | None = None
    categorical_columns: str | None = None
    test_data: str | None = None
    largest_val_share: float = 0.25  # The cap on the validation fraction if `val_size` is not set.
    follow_links: bool = True  # Read images in symlinked folders.
    infer_types: bool = True  # See `tables.column_types.fit_features`.
    group_copies: bool = True  # Off for the named datasets, whose splits are the published ones.
    # The rest say how to decode images. `ImageFormat` explains those without a comment.
    bicubic: bool = False
    draft: bool = True
    high_byte: bool = False
    shrink_large: bool = True  # Without `image_size`, resize images of over 512×512 pixels to 224 a side.
    upright_size: bool = True  # Measure an image after its EXIF rotation.
    stretch: bool = False
    short_side: int | None = None

    def column_names(self, name: str) -> list[str]:
        """Splits the comma-separated option `name` into column names."""
        return [column.strip() for column in (getattr(self, name) or "").split(",") if column.strip()]

    @property
    def names_columns(self) -> bool:
        """Whether any option refers to a table column."""
        return any(
            (
                self.label_column,
                self.group_column,
                self.weight_column,
                self.segment_columns,
                self.ignore_columns,
                self.categorical_columns,
            )
        )
