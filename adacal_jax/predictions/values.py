"""Validating probabilities and logits."""

from collections.abc import Callable

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import MIN_ROWS_TO_GUESS, looks_like_probabilities
from adacal_jax.metrics.inputs import NEGATIVE_SLACK, EitherArray, row_tolerance

Place = Callable[[int, int | None], str]  # Maps a row and a column of the values to their place in a file.

_MAX_ROUNDING = 0.1


def in_unit_range(values: EitherArray, num_columns: int = 1) -> EitherArray:
    """Returns which values are in [0, 1], up to the rounding that a row of `num_columns` may have."""
    slack = NEGATIVE_SLACK if num_columns == 1 else row_tolerance(num_columns)
    return (values >= -NEGATIVE_SLACK) & (values <= 1 + slack)


def _sums_to_one(values: EitherArray) -> EitherArray:
    """Returns which rows sum to 1, up to float error, or up to their rounding to two or three decimals."""
    xp, columns, error = values.__array_namespace__(), values.shape[-1], abs(values.sum(-1) - 1)
    is_close = error <= row_tolerance(columns)
    for scale in () if isinstance(is_close, np.ndarray) and is_close.all() else (100, 1000):
        is_rounded = abs(values * scale - xp.floor(values * scale + 0.5)).max(-1) < 1e-3
        is_close = is_close | (is_rounded & (error < min(columns / 2 / scale, _MAX_ROUNDING) + 1e-6))
    return is_close


def valid_rows(values: EitherArray, from_logits: bool) -> EitherArray:
    """Returns which rows of `[N, K]` values or `[N, 1]` scores are valid. It works under `jit`."""
    if from_logits:
        return values.__array_namespace__().isfinite(values.max(-1))
    columns = values.shape[-1]
    in_range = in_unit_range(values.min(-1), columns) & in_unit_range(values.max(-1), columns)
    return in_range if columns == 1 else in_range & _sums_to_one(values)


def refuse_invalid(values: np.ndarray, from_logits: bool, multilabel: bool = False) -> None:
    """Raises for the first row of a Python caller's array that `valid_rows` rejects."""
    valid = (
        valid_rows(values[..., None], from_logits).all(-1) if multilabel else valid_rows(values, from_logits)
    )
    if not valid.all():
        wanted = "finite logits" if from_logits else "probabilities; for logits pass from_logits=True"
        raise UserError(f"Row {valid.argmin()} is {values[valid.argmin()][:5]}, which is not {wanted}.")


def _refuse(wrong: np.ndarray, values: np.ndarray, place: Place, why: str) -> None:
    if wrong.any():
        row, column = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
        raise UserError(f"{place(row, column)}: {values[row, column]:g} {why}")


def checked_values(values: np.ndarray, logits: bool, place: Place) -> tuple[np.ndarray, list[str]]:
    """Validates a file's `[N, K]` or `[N, 1]` values, and rescales rounded rows. Returns them with notes."""
    _refuse(np.isnan(values), values, place, "is not a number. Fill it in, or delete the row.")
    is_per_class = values.shape[1] > 1
    if logits:
        too_large = (values if is_per_class else np.abs(values)) > np.finfo(np.float32).max
        _refuse(too_large, values, place, "is not a usable logit. Replace it with a finite one.")
        _refuse(
            values.max(1, keepdims=True) == -np.inf,
            values,
            place,
            "is this row's largest logit: one must be finite.",
        )
        if looks_like_probabilities(values):
            raise UserError(
                f"{place(0, None)}: this row and all others are probabilities, but were given as logits. "
                "Drop --from_logits, and do not name the columns `logit`. In an .npz file, use `probs`."
            )
        if not is_per_class and len(values) >= MIN_ROWS_TO_GUESS and values.min() >= 0 and values.max() <= 1:
            return values, [
                "Warning: the scores are read as log-odds, but all lie between 0 and 1, "
                "as probabilities do. If they are probabilities, every metric here is wrong: "
                "drop --from_logits."
            ]
        return values, []

    advice = "If the values are percentages, write them with a % sign; if logits, pass --from_logits."
    _refuse(~in_unit_range(values, values.shape[1]), values, place, f"is not a probability. {advice}")
    sums = values.sum(1, dtype=np.float64)
    tolerance = row_tolerance(values.shape[1]) - 1e-5  # The margin covers a later sum in float32.
    if not is_per_class or np.abs(sums - 1).max() < tolerance:
        return values.clip(0, 1), []
    if (wrong := ~_sums_to_one(values)).any():
        raise UserError(
            f"{place(int(wrong.argmax()), None)}: the probabilities sum to {sums[wrong][0]:.4g}, not 1. If "
            "they are logits, pass --from_logits; else check that there is one column for each class "
            "(--class_columns). If a row can have several labels, pass --multilabel."
        )
    note = f"Rounding left rows up to {np.abs(sums - 1).max():.2g} from summing to 1, so they were rescaled."
    return values.clip(0, 1) / sums[:, None], [note]


def checked_cells(values: np.ndarray, logits: bool, place: Place) -> tuple[np.ndarray, list[str]]:
    """Like `checked_values`, for `[N, L]` multi-label scores."""
    cells, notes = checked_values(
        values.reshape(-1, 1), logits, lambda cell, _: place(*divmod(cell, values.shape[1]))
    )
    return cells.reshape(values.shape), notes


def two_columns(scores: np.ndarray, logits: bool) -> np.ndarray:
    """Expands `[N, 1]` binary scores to `[N, 2]`, with the positive class second."""
    scores = scores.astype(np.float64)
    return np.hstack([np.zeros_like(scores) if logits else 1 - scores, scores])
