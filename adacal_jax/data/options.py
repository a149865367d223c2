"""The settings that decide how a dataset is read and split."""

from typing import NamedTuple


class DataOptions(NamedTuple):
    """Those of `Config`, and two that follow from the run."""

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
    for_pretrained: bool = False  # Images are resized bicubically, as timm's were.
    first_release: bool = False  # Read and split as format 1 did, so that its runs find their data unchanged.

    def listed(self, name: str) -> list[str]:
        return [column.strip() for column in (getattr(self, name) or "").split(",") if column.strip()]

    @property
    def names_columns(self) -> bool:
        return any(
            (
                self.label_column,
                self.group_column,
                self.weight_column,
                self.segment_columns,
                self.ignore_columns,
            )
        )
