"""Reading logits that are too large for memory, such as a language model's, from an .npy file in blocks."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adacal_jax._io.arrays import is_array_file, mapped_array, stored_array
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.temperature import (
    MASKED_LOGIT,
    TEMPERATURE_BOUNDS,
    is_masked,
    temperature_derivatives,
)
from adacal_jax.posthoc.multiclass import best_temperature
from adacal_jax.posthoc.sample import FOLDS, Sample, fold_numbers
from adacal_jax.predictions.assembly import ignored_note
from adacal_jax.predictions.label_flags import ignored_rows
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.predictions import Predictions, Scaled
from adacal_jax.predictions.reading import MAX_ROWS, MAX_VALUES, ReadOptions
from adacal_jax.predictions.tasks import Tokens
from adacal_jax.predictions.values import checked_values

_BLOCK_VALUES = 1 << 18  # The number of logits that are processed at once.
_BLOCKS_PER_MAPPING = 8  # Mapping the file again after this many blocks frees the pages read so far.
_SAMPLE_VALUES = 10_000_000  # The number of logits for the first guess at the temperature.
_LAST_STEP = 0.05  # After a relative Newton step this small, the temperature is right to about 0.1%.
_MIN_SEQUENCES = 30  # With fewer sequences than this, they are not used as groups.


def is_too_large(path: Path, val: Path | None = None) -> bool:
    """Returns whether `path`, or its validation file, is an .npy file that must be read in blocks."""
    if path.suffix.lower() != ".npy" or not path.is_file():
        return False
    if val is not None and is_too_large(val):
        return True
    shape = stored_array(path).shape
    return (
        # Only multi-class logits qualify, and the limit on rows still applies.
        len(shape) > 1
        and shape[-1] > 2
        and math.prod(shape) > MAX_VALUES
        and math.prod(shape[:-1]) <= MAX_ROWS
    )


def _confidence_and_nll(logits: np.ndarray, labels: np.ndarray, is_label_masked: np.ndarray) -> np.ndarray:
    """Returns `[B, 2]`: the top-1 confidence and the NLL of `[B, K]` logits whose row maxima are 0."""
    denominator = np.exp(logits).sum(1).astype(np.float64)  # Of the softmax, whose top numerator is exp(0).
    nll = np.log(denominator) - logits[np.arange(len(labels)), labels]
    return np.column_stack([1 / denominator, np.where(is_label_masked, np.inf, nll)])


class _Logits:
    """A file of `[..., K]` logits with its labels.

    Attributes:
      num_rows: the number of rows in the file, with the ignored ones.
      kept_rows: the indices of the rows that `--ignore_label` leaves.
      labels: the class index of each kept row.
      groups: for `[sequences, tokens, K]`, each kept row's sequence.
    """

    def __init__(self, path: Path, labels_path: Path | None, options: ReadOptions):
        if labels_path is None or not labels_path.is_file() or not is_array_file(labels_path):
            raise UserError(f"{path} needs its labels in an .npy file: --labels, or --val_labels.")
        values, labels = mapped_array(path), stored_array(labels_path).read()  # Only the labels are loaded.
        if values.shape[:-1] != labels.shape or labels.dtype.kind not in "iu" or values.dtype.kind != "f":
            raise UserError(
                f"{path} holds {values.dtype} of shape {values.shape}, and its labels are {labels.dtype} of "
                f"shape {labels.shape}. They must be floats [..., K] and integers [...]."
            )
        if values.ndim > 2 and not values.flags.c_contiguous:
            raise UserError(f"{path} is in Fortran order. Save it with np.ascontiguousarray.")
        self.path = path
        self.num_classes, self.num_rows = values.shape[-1], labels.size
        # Drop the rows that `--ignore_label` names. `place` is the location that error messages give.
        is_ignored = ignored_rows(Labels.of_array(labels.ravel(), place=lambda _: str(labels_path)), options)
        self.kept_rows = np.flatnonzero(~is_ignored)
        self.labels = labels.ravel()[self.kept_rows].astype(np.int64) - (options.first_label or 0)
        is_invalid = (self.labels < 0) | (self.labels >= self.num_classes)
        if is_invalid.any():
            row = self.kept_rows[is_invalid.argmax()]
            raise UserError(
                f"{labels_path}, row {row} (from 0): {labels.ravel()[row]} is not one of the "
                f"{self.num_classes:,} classes. For padding, pass --ignore_label."
            )
        has_sequences = labels.ndim == 2 and len(labels) >= _MIN_SEQUENCES
        # A flat row index, divided by the length of a sequence, is the index of its sequence.
        self.groups = self.kept_rows // labels.shape[-1] if has_sequences else None

    def _minus_row_max(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns a block's logits in float32, each row shifted to a maximum of 0.

        `rows` numbers the block's rows among those that are not ignored. Raises if a maximum is not finite.
        """
        logits = values.astype(np.float32)
        largest = logits.max(1, keepdims=True)
        # The first block always gets the full check, which also catches probabilities given as logits.
        if not np.isfinite(largest).all() or rows[0] == 0:
            file_rows = self.kept_rows[rows]
            checked_values(  # Raises for an invalid row, and names it with `place`.
                logits, logits=True, place=lambda row, _: f"{self.path}, row {file_rows[row]} (from 0)"
            )
        logits -= largest
        return logits.clip(MASKED_LOGIT, 0, out=logits)  # The -inf of a masked class becomes finite.

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Reads `rows`, which are positions in `kept_rows` (by default all), a block at a time.

        Yields:
          The block's `[B]` positions, and its `[B, K]` float32 logits, minus each row's maximum.
        """
        rows = np.arange(len(self.kept_rows)) if rows is None else rows
        rows_per_block = max(1, _BLOCK_VALUES // self.num_classes)
        for block_number, start in enumerate(range(0, len(rows), rows_per_block)):
            # A memory map holds on to the pages that were read. Replacing it now and then frees them.
            if block_number % _BLOCKS_PER_MAPPING == 0:
                values = mapped_array(self.path).reshape(-1, self.num_classes)
            block = rows[start : start + rows_per_block]
            yield block, self._minus_row_max(np.asarray(values[self.kept_rows[block]]), block)

    def first_guess(self) -> float:
        """Returns 1 / T, fitted on a random sample of the rows."""
        sample_size = max(1, _SAMPLE_VALUES // self.num_classes)
        rows = np.sort(np.random.RandomState(0).permutation(len(self.kept_rows))[:sample_size])
        logits = np.concatenate([block_logits for _rows, block_logits in self.blocks(rows)])
        labels = self.labels[rows]
        # If the true class is masked (its logit was -inf), NLL is infinite at any temperature: give weight 0.
        usable = ~is_masked(logits[np.arange(len(rows)), labels])
        temperature, _ = best_temperature(Sample(logits, labels, weights=usable.astype(float)))
        return 1 / temperature

    def derivatives(self, inverse: float) -> np.ndarray:
        """Returns `[2, N]`: each row's first and second derivative of NLL by 1 / T, at 1 / T = `inverse`."""
        by_block = []
        for rows, logits in self.blocks():
            true_logit = logits[np.arange(len(rows)), self.labels[rows]]
            # Both are set to 0 for a row whose true class is masked, that is, had a logit of -inf.
            by_block.append(
                np.array(temperature_derivatives(logits, true_logit, inverse)) * ~is_masked(true_logit)
            )
        return np.concatenate(by_block, axis=1).astype(np.float64)

    def scored(self, inverses: np.ndarray) -> tuple[Rows, Rows]:
        """Scores every row before and after temperature scaling. `inverses` holds each row's 1 / T, `[N]`.

        Returns:
          The raw rows and the scaled rows. Each has `[N, 2]` values, the top-1 confidence and the NLL, and
          labels that are 1 for a correct prediction.

        Raises:
          UserError: if the labels seem to be shifted by one position.
        """
        raw, scaled = np.empty((2, len(self.kept_rows), 2))  # Two arrays of `[N, 2]`.
        predicted = np.empty(len(self.kept_rows), np.int64)
        for rows, logits in self.blocks():
            predicted[rows] = logits.argmax(1)
            is_label_masked = is_masked(logits[np.arange(len(rows)), self.labels[rows]])  # It had logit -inf.
            raw[rows] = _confidence_and_nll(logits, self.labels[rows], is_label_masked)
            scaled[rows] = _confidence_and_nll(
                logits * inverses[rows, None].astype(np.float32), self.labels[rows], is_label_masked
            )
        is_correct = predicted == self.labels
        # Suspect an off-by-one if the next rows' labels give an accuracy over 5%, and over twice as high.
        if np.mean(predicted[:-1] == self.labels[1:]) > max(0.05, 2 * is_correct.mean()):
            raise UserError(
                f"Each row of {self.path} predicts the next row's label better than its own. A language "
                "model's logits at position t are for token t + 1: save logits[:, :-1] and labels[:, 1:]."
            )
        return (
            Rows(raw, labels=is_correct.astype(int), groups=self.groups),
            Rows(scaled, labels=is_correct.astype(int), groups=self.groups),
        )


def _fitted_inverses(logits: _Logits, subsets: np.ndarray) -> tuple[np.ndarray, bool]:
    """Fits 1 / T by Newton's method on each subset of rows, given as `[S, N]` masks.

    Each step reads the whole file. The subsets overlap, so their optima are close, and one pass serves them
    all: each takes its step from the same point, the mean of their last values.

    Returns:
      The `[S]` values of 1 / T, and whether the fit converged within the bounds.
    """
    low, high = TEMPERATURE_BOUNDS  # They are reciprocals, so they bound 1 / T too.
    inverse = logits.first_guess()
    for _ in range(10):
        # Sum the rows' `[2, N]` first and second derivatives of the NLL over each subset, to `[2, S]`.
        slopes, curvatures = logits.derivatives(inverse) @ subsets.T
        # A Newton step, which may at most halve or double 1 / T.
        inverses = np.clip(inverse - slopes / np.maximum(curvatures, 1e-300), inverse / 2, 2 * inverse)
        if not low < inverses.mean() < high:
            break
        if abs(inverses.mean() / inverse - 1) < _LAST_STEP:
            return inverses, True
        inverse = float(inverses.mean())
    return inverses, False


def read_tokens(
    path: Path, labels: Path | None, val: Path | None, val_labels: Path | None, options: ReadOptions
) -> Predictions:
    """Reads the top-label outcomes and NLL of every row, before and after temperature scaling.

    The temperature is fitted on `val` if it is given, and otherwise by five-fold cross-fitting.
    """
    if not options.from_logits or options.multilabel or options.metadata_columns:
        raise UserError(
            f"{path} is too large for memory: it has over {MAX_VALUES:,} values. It can be read in blocks "
            "if it holds logits (pass --from_logits), without weights, groups, segments or --multilabel."
        )
    test = _Logits(path, labels, options)
    if val is None:
        folds = fold_numbers(len(test.kept_rows), test.groups)
        # Row f of the `[FOLDS, N]` masks selects the rows outside fold f.
        inverses, converged = _fitted_inverses(test, subsets=folds != np.arange(FOLDS)[:, None])
    else:
        if val.suffix.lower() != ".npy" or not val.is_file() or val.samefile(path):
            raise UserError(f"The validation data must be another .npy file like {path}, and {val} is not.")
        fitting = _Logits(val, val_labels, options)
        if fitting.num_classes != test.num_classes:
            raise UserError(
                f"{val} has {fitting.num_classes:,} classes, and {path} has {test.num_classes:,}."
            )
        folds = np.zeros(len(test.kept_rows), int)  # One fit on the validation rows serves every test row.
        inverses, converged = _fitted_inverses(fitting, subsets=np.ones((1, len(fitting.kept_rows))))
    raw, scaled = test.scored(inverses[folds])  # Each row gets the 1 / T that was fitted for its fold.
    groups_text = "" if test.groups is None else "; groups: the sequences"
    return Predictions(
        name=path.name,
        task=Tokens(class_names=()),
        test=raw,
        notes=ignored_note(test.num_rows - len(test.kept_rows), options),
        read_summary=f"logits of {test.num_classes:,} classes, in blocks; {len(raw):,} rows{groups_text}",
        scaled=Scaled(
            rows=scaled,
            temperature=float(np.median(1 / inverses)),
            converged=converged,
            fitted_on="validation" if val else "cross-fitted",
        ),
    )
