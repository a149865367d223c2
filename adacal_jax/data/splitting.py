"""Deterministic train, validation and test splits, which are the same for every method and seed."""

import hashlib
import itertools
import warnings

import numpy as np

from adacal_jax.data.array_encoder import chunks
from adacal_jax.data.copies import with_copies_together
from adacal_jax.data.dataset import Annotated, Dataset, Split, Splits, checked_splits
from adacal_jax.data.images.streamed import Streamed
from adacal_jax.data.input_type import InputType
from adacal_jax.data.options import DataOptions
from adacal_jax.data.registry import type_of_arrays
from adacal_jax.errors import UserError

_MIN_VAL_SHARE = 0.1
_WANTED_VAL_ROWS = 500  # With fewer validation rows, an adaptive strength follows noise.
TEST_SHARE = 0.2
_SPLIT_SEED = 0


def stratified(labels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws a deterministic stratified sample of `size` rows.

    Returns:
      The sorted indices of the sampled rows, and those of the remaining rows.
    """
    shuffled = np.random.RandomState(_SPLIT_SEED).permutation(len(labels))  # Stable across NumPy versions.
    rows = shuffled[np.argsort(labels[shuffled], kind="stable")]  # By class, and random within each.
    _, class_starts, counts = np.unique(labels[rows], return_index=True, return_counts=True)
    # Classes of 3 and 2 rows give the ranks 0, 1, 2, 0, 1, and the quantiles 1/6, 3/6, 5/6, 1/4, 3/4.
    rank_in_class = np.arange(len(rows)) - np.repeat(class_starts, counts)
    quantile_in_class = (rank_in_class + 0.5) / np.repeat(counts, counts)
    # Sorting by quantile interleaves the classes, so that any prefix has them in proportion.
    rows = rows[np.argsort(quantile_in_class, kind="stable")]
    return np.sort(rows[:size]), np.sort(rows[size:])


def _stratified_by_group(labels: np.ndarray, groups: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws a deterministic stratified sample of about `size` rows, and keeps each group whole.

    A group can hold several classes, so it is stratified by the rarest class in it, called its stratum. The
    same fraction of each stratum's rows is drawn, but at least one of its groups is left for training.

    Returns:
      The sorted indices of the sampled rows, and those of the remaining rows.
    """
    _, group_ids = np.unique(groups, return_inverse=True)
    group_sizes = np.bincount(group_ids)
    # A double argsort ranks the classes, rarest first: class sizes [50, 5, 20] give the ranks [2, 0, 1].
    class_rank = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
    # A group-by minimum: stratum_of_group[g] = min(class_rank[labels[group_ids == g]]).
    stratum_of_group = np.full(len(group_sizes), len(class_rank))
    np.minimum.at(stratum_of_group, group_ids, class_rank[labels])
    shuffled_groups = np.random.RandomState(_SPLIT_SEED).permutation(len(group_sizes))
    is_drawn = np.zeros(len(group_sizes), bool)
    for stratum in np.unique(stratum_of_group):
        # The stratum's groups, in random order.
        members = shuffled_groups[stratum_of_group[shuffled_groups] == stratum]
        # Draw as many of them as bring the total size closest to the stratum's share of the sample.
        target_rows = group_sizes[members].sum() * size / len(labels)
        num_drawn = np.abs(group_sizes[members].cumsum() - target_rows).argmin() + 1
        is_drawn[members[: min(num_drawn, len(members) - 1)]] = True  # Always leave one group for training.
    if not is_drawn.any():
        raise UserError(
            f"There are too few groups ({len(group_sizes)}) to set some aside for validation and test. "
            "For a column with few values, such as site or channel, use --segment_columns instead."
        )
    return np.flatnonzero(is_drawn[group_ids]), np.flatnonzero(~is_drawn[group_ids])


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Holds out the fraction `share` of a split. Returns the held-out part and the rest."""
    size = max(1, round(share * len(split.y)))
    groups = split.annotations.groups
    held_out_rows, other_rows = (
        stratified(split.y, size) if groups is None else _stratified_by_group(split.y, groups, size)
    )
    if not len(other_rows):
        raise UserError("There are too few examples to set validation and test data aside.")
    return split.take(held_out_rows), split.take(other_rows)


def capped(split: Split, size: int | None) -> Split:
    """Returns a stratified subset of at most `size` examples."""
    if size is None or size >= len(split.y):
        return split
    sampled_rows, _ = stratified(split.y, size)
    return split.take(sampled_rows)


def _val_share(num_rows: int, options: DataOptions) -> float:
    """Returns the fraction of `num_rows` to validate on: `val_size`, if it is set.

    The default is 10%. A small dataset gets more, up to `largest_val_share`, to reach 500 validation rows.
    """
    if options.val_size is not None:
        return options.val_size
    return float(np.clip(_WANTED_VAL_ROWS / num_rows, _MIN_VAL_SHARE, options.largest_val_share))


def _refuse_straddling_groups(parts: dict[str, Split]) -> None:
    """Raises if any group appears in more than one split."""
    groups = {
        name: split.annotations.groups
        for name, split in parts.items()
        if split.annotations.groups is not None
    }
    for first, second in itertools.combinations(groups, 2):
        if shared := np.intersect1d(groups[first], groups[second]).tolist():
            raise UserError(
                f"The group {shared[0]!r} is in both {first} and {second}. Move it into one, "
                "or let the run split the data."
            )


def train_val_test(
    dataset: Dataset,
    options: DataOptions,
    features: dict[str, np.ndarray] | None = None,
    is_text: bool = False,
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """Validates a dataset, holds out the splits that it lacks, and applies `train_size` and `eval_size`.

    Args:
      dataset: the data.
      options: how to split it.
      features: each split's `[N, D]` features, in which to look for duplicate rows. They are needed for a
        table, whose inputs in `dataset` are only row numbers.
      is_text: whether its inputs are token IDs.

    Returns:
      The "train", "val" and "test" splits by name, and the class names.
    """
    parts, classes = checked_splits(dataset)
    _refuse_straddling_groups(parts)
    if options.group_copies:
        # Keep duplicate inputs in one split, so that none is scored on its own copy.
        encoded = {name: features[name] if features else split.x for name, split in parts.items()}
        parts = with_copies_together(
            parts, encoded, is_table=len(encoded["train"].shape) == 2 and not is_text
        )
    if "test" not in parts:
        parts["test"], parts["train"] = _hold_out(parts["train"], TEST_SHARE)
    if "val" not in parts:
        parts["val"], parts["train"] = _hold_out(parts["train"], _val_share(len(parts["train"].y), options))
    elif options.val_size is not None:
        warnings.warn("val_size is ignored, since the data has a validation split of its own.", stacklevel=2)
    if options.train_size is not None and options.train_size > len(parts["train"].y):
        raise UserError(
            f"train_size is {options.train_size}, but the training split has "
            f"{len(parts['train'].y)} examples."
        )
    sizes = {"train": options.train_size, "val": options.eval_size, "test": options.eval_size}
    return {name: capped(parts[name], size) for name, size in sizes.items()}, classes


def _moments(x: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """Returns the count, means and variances of each channel or feature. `[N, H, W]` has one channel."""
    columns = np.ascontiguousarray(x.reshape(-1, 1 if x.ndim == 3 else x.shape[-1]).T, np.float64)
    return columns.shape[1], columns.mean(1), columns.var(1)


def _pooled_statistics(moments: list[tuple[int, np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    """Pools each chunk's (count, means, variances) into the `mean` and `std` of each channel or feature."""
    counts, means, variances = map(np.array, zip(*moments, strict=True))  # One row for each chunk.
    mean = np.average(means, axis=0, weights=counts)
    # The law of total variance: within the chunks, plus between them.
    std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
    return {
        "mean": np.asarray(mean, np.float32),
        # A column that is constant, up to rounding, is left unscaled.
        "std": np.where(std > 1e-12 * np.abs(mean), std, 1).astype(np.float32),
    }


def build_splits(
    parts: dict[str, Split], classes: tuple[str, ...], input_type: InputType, standardize: bool
) -> Splits:
    """Bundles the "train", "val" and "test" `parts` with a hash of the data and the training statistics.

    The statistics are the training inputs' mean and std, if `standardize`. One pass computes them and the
    hash. It decodes every image, so an unreadable one is reported before training starts.
    """
    digest = hashlib.sha256(repr((len(classes), standardize)).encode())
    moments = []  # The (count, means, variances) of each chunk of the training inputs.
    for name, split in parts.items():
        digest.update(f"{split.x.dtype}{split.x.shape}".encode())
        input_chunks = split.x.batches() if isinstance(split.x, Streamed) else chunks(split.x)
        for chunk in input_chunks:
            digest.update(np.ascontiguousarray(chunk).data)
            if standardize and name == "train":
                moments.append(_moments(chunk))
        for array in (split.y, split.annotations.weights):
            if array is not None:
                digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return Splits(
        train=parts["train"],
        val=parts["val"],
        test=parts["test"],
        class_names=classes,
        statistics=_pooled_statistics(moments) if standardize else {},
        fingerprint=digest.hexdigest()[:16],
        input_type=input_type,
    )


def split_dataset(dataset: Dataset, options: DataOptions = DataOptions()) -> Splits:
    """Checks a dataset and splits it."""
    parts, classes = train_val_test(dataset, options)
    input_type = dataset.input_type if isinstance(dataset, Annotated) else None
    if input_type is None:
        x = parts["train"].x
        input_class = type_of_arrays(x.shape[1:])
        input_type = input_class(shape=x.shape[1:], dtype=str(x.dtype))
    return build_splits(parts, classes, input_type, standardize=bool(dataset.standardize))
