"""Reading logits that are too large for memory, such as a language model's, from an .npy file in blocks."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adacal_jax._io.arrays import is_array_file, mapped_array, stored_array
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.posthoc.multiclass import TEMPERATURE_BOUNDS, best_temperature, temperature_derivatives
from adacal_jax.posthoc.sample import FOLDS, MASKED_LOGIT, Sample, fold_numbers, is_masked
from adacal_jax.predictions.assembly import ignored_note
from adacal_jax.predictions.label_flags import ignored_rows
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.predictions import Predictions, Scaled
from adacal_jax.predictions.reading import MAX_ROWS, MAX_VALUES, ReadOptions
from adacal_jax.predictions.tasks import Tokens
from adacal_jax.predictions.values import checked_values

_BLOCK_VALUES, _MAPPED_VALUES, _SAMPLE_VALUES = 1 << 18, 1 << 24, 10_000_000
_LAST_STEP = 0.05  # After a relative Newton step this small, the temperature is right to about 0.1%.
_MIN_SEQUENCES = 30


def is_too_large(path: Path, val: Path | None = None) -> bool:
    """Returns whether `path`, or its validation file, is an .npy file that must be read in blocks."""
    if path.suffix.lower() != ".npy" or not path.is_file():
        return False
    if val is not None and is_too_large(val):
        return True
    shape = stored_array(path).shape
    return (
        len(shape) > 1
        and shape[-1] > 2
        and math.prod(shape) > MAX_VALUES
        and math.prod(shape[:-1]) <= MAX_ROWS
    )


class _Logits:
    """A file of `[..., K]` logits with its labels.

    Attributes:
      kept: the indices of the rows that `--ignore_label` leaves.
      groups: for `[sequences, tokens, K]`, each kept row's sequence.
    """

    def __init__(self, path: Path, labels_path: Path | None, reading: ReadOptions):
        if labels_path is None or not labels_path.is_file() or not is_array_file(labels_path):
            raise UserError(f"{path} needs its labels in an .npy file: --labels, or --val_labels.")
        values, labels = mapped_array(path), stored_array(labels_path).read()
        if values.shape[:-1] != labels.shape or labels.dtype.kind not in "iu" or values.dtype.kind != "f":
            raise UserError(
                f"{path} holds {values.dtype} of shape {values.shape}, and its labels are {labels.dtype} of "
                f"shape {labels.shape}. They must be floats [..., K] and integers [...]."
            )
        if values.ndim > 2 and not values.flags.c_contiguous:
            raise UserError(f"{path} is in Fortran order. Save it with np.ascontiguousarray.")
        self.path, self.classes, self.total = path, values.shape[-1], labels.size
        self.kept = np.flatnonzero(
            ~ignored_rows(Labels.of_array(labels.ravel(), lambda _: str(labels_path)), reading)
        )
        self.labels = labels.ravel()[self.kept].astype(np.int64) - (reading.first_label or 0)
        if (wrong := (self.labels < 0) | (self.labels >= self.classes)).any():
            row = self.kept[wrong.argmax()]
            raise UserError(
                f"{labels_path}, row {row} (from 0): {labels.ravel()[row]} is not one of the "
                f"{self.classes:,} classes. For padding, pass --ignore_label."
            )
        has_sequences = labels.ndim == 2 and len(labels) >= _MIN_SEQUENCES
        self.groups = self.kept // labels.shape[-1] if has_sequences else None

    def _shifted(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns float32 logits with a maximum of 0, and raises for a row that has no finite maximum."""
        logits = values.astype(np.float32)
        largest = logits.max(1, keepdims=True)
        if not np.isfinite(largest).all() or not rows[0]:
            checked_values(logits, True, lambda row, _: f"{self.path}, row {self.kept[rows[row]]} (from 0)")
        logits -= largest
        return np.maximum(logits, MASKED_LOGIT, out=logits)

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields positions in `kept`, and those rows' logits."""
        rows = np.arange(len(self.kept)) if rows is None else rows
        size = max(1, _BLOCK_VALUES // self.classes)
        for number, start in enumerate(range(0, len(rows), size)):
            if number % (_MAPPED_VALUES // _BLOCK_VALUES) == 0:  # Frees the pages read so far.
                values = mapped_array(self.path).reshape(-1, self.classes)
            block = rows[start : start + size]
            yield block, self._shifted(np.asarray(values[self.kept[block]]), block)

    def first_guess(self) -> float:
        """Returns 1 / T, fitted on a sample of the rows."""
        rows = np.sort(
            np.random.RandomState(0).permutation(len(self.kept))[: max(1, _SAMPLE_VALUES // self.classes)]
        )
        logits, labels = np.concatenate([x for _, x in self.blocks(rows)]), self.labels[rows]
        usable = ~is_masked(logits[np.arange(len(rows)), labels])
        return 1 / best_temperature(Sample(logits, labels, 1.0 * usable))[0]

    def derivatives(self, inverse: float) -> np.ndarray:
        """Returns `[2, N]`: each row's first and second derivative of the NLL with respect to 1 / T."""
        parts = []
        for rows, logits in self.blocks():
            target = logits[np.arange(len(rows)), self.labels[rows]]
            parts.append(np.array(temperature_derivatives(logits, target, inverse)) * ~is_masked(target))
        return np.concatenate(parts, 1).astype(np.float64)

    def scored(self, inverses: np.ndarray) -> tuple[Rows, Rows]:
        """Returns the rows of `Tokens` as predicted, and with each row's logits multiplied by its 1 / T."""
        values, predicted = np.empty((2, len(self.kept), 2)), np.empty(len(self.kept), np.int64)
        for rows, logits in self.blocks():
            predicted[rows] = logits.argmax(1)
            for variant, scaled in enumerate((logits, logits * inverses[rows, None].astype(np.float32))):
                target = scaled[np.arange(len(rows)), self.labels[rows]]
                total = np.exp(scaled).sum(1).astype(np.float64)
                nll = np.where(
                    is_masked(logits[np.arange(len(rows)), self.labels[rows]]), np.inf, np.log(total) - target
                )
                values[variant, rows] = np.column_stack([1 / total, nll])
        is_correct = predicted == self.labels
        if np.mean(predicted[:-1] == self.labels[1:]) > max(0.05, 2 * is_correct.mean()):
            raise UserError(
                f"Each row of {self.path} predicts the next row's label better than its own. A language "
                "model's logits at position t are for token t + 1: save logits[:, :-1] and labels[:, 1:]."
            )
        raw, scaled_rows = (Rows(x, 1 * is_correct, groups=self.groups) for x in values)
        return raw, scaled_rows


def _fitted_inverses(logits: _Logits, subsets: np.ndarray) -> tuple[np.ndarray, bool]:
    """Fits 1 / T on each of the `[S, N]` subsets of rows by Newton's method, with one pass a step.

    The subsets overlap, so their optima are close, and they share the point at which a step starts.
    """
    inverse, (low, high) = logits.first_guess(), TEMPERATURE_BOUNDS
    for _ in range(10):
        slopes, curvatures = logits.derivatives(inverse) @ subsets.T
        inverses = np.clip(inverse - slopes / np.maximum(curvatures, 1e-300), inverse / 2, 2 * inverse)
        if abs(inverses.mean() / inverse - 1) < _LAST_STEP or not low < inverses.mean() < high:
            break
        inverse = float(inverses.mean())
    return inverses, bool(abs(inverses.mean() / inverse - 1) < _LAST_STEP and low < inverses.mean() < high)


def read_tokens(
    path: Path, labels: Path | None, val: Path | None, val_labels: Path | None, reading: ReadOptions
) -> Predictions:
    """Reads the top-label outcomes and NLL of every row, before and after temperature scaling.

    The temperature is fitted on `val` if it is given, and otherwise by five-fold cross-fitting.
    """
    if not reading.from_logits or reading.multilabel or reading.beside:
        raise UserError(
            f"{path} is too large for memory: it has over {MAX_VALUES:,} values. It can be read in blocks "
            "if it holds logits (pass --from_logits), without weights, groups, segments or --multilabel."
        )
    test = _Logits(path, labels, reading)
    if val is None:
        folds = fold_numbers(len(test.kept), test.groups)
        inverses, converged = _fitted_inverses(test, folds != np.arange(FOLDS)[:, None])
    elif val.suffix.lower() != ".npy" or not val.is_file() or val.samefile(path):
        raise UserError(f"The validation data must be another .npy file like {path}, and {val} is not.")
    elif (fitting := _Logits(val, val_labels, reading)).classes != test.classes:
        raise UserError(f"{val} has {fitting.classes:,} classes, and {path} has {test.classes:,}.")
    else:
        folds = np.zeros(len(test.kept), int)
        inverses, converged = _fitted_inverses(fitting, np.ones((1, len(fitting.kept))))
    raw, scaled = test.scored(inverses[folds])
    groups = "" if test.groups is None else "; groups: the sequences"
    return Predictions(
        path.name,
        Tokens(()),
        raw,
        notes=ignored_note(test.total - len(test.kept), reading),
        reading=f"logits of {test.classes:,} classes, in blocks; {len(raw):,} rows{groups}",
        scaled=Scaled(
            scaled, float(np.median(1 / inverses)), converged, "validation" if val else "cross-fitted"
        ),
    )
