"""Validating probabilities and logits."""

from collections.abc import Callable

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import MIN_ROWS_TO_GUESS, looks_like_probabilities
from adacal_jax.metrics.inputs import NEGATIVE_SLACK, EitherArray, row_tolerance

Place = Callable[[int, int | None], str]  # Maps a row and a column of the values to their place in a file.

_MAX_ROUNDING = 0.1
_UNUSABLE_LOGIT = "is not a usable logit. Replace it with a finite one."
SEEM_PROBABILITIES = (
    "Warning: the scores are read as log-odds, but all lie between 0 and 1, as probabilities do. "
    "If they are probabilities, every metric here is wrong: drop --from_logits."
)
_PASS_FROM_LOGITS = "pass --from_logits (from_logits=True)"


def in_unit_range(values: EitherArray, num_columns: int = 1) -> EitherArray:
    """Returns which values are in [0, 1], up to the rounding that a row of `num_columns` may have."""
    slack = NEGATIVE_SLACK if num_columns == 1 else row_tolerance(num_columns)
    return (values >= -NEGATIVE_SLACK) & (values <= 1 + slack)


def _sums_to_one(values: EitherArray) -> EitherArray:
    """Returns which rows sum to 1, up to float error, or up to their rounding to two or three decimals."""
    xp, columns = values.__array_namespace__(), values.shape[-1]
    error = abs(values.sum(-1) - 1)
    is_close = error <= row_tolerance(columns)
    if isinstance(is_close, np.ndarray) and is_close.all():  # A shortcut, which traced values cannot take.
        return is_close
    for scale in (100, 1000):  # Two decimals, and three.
        # A row was rounded to that many decimals if all of its values become whole numbers when scaled.
        is_rounded = abs(values * scale - xp.floor(values * scale + 0.5)).max(-1) < 1e-3
        largest_error = min(columns / 2 / scale, _MAX_ROUNDING)  # Half a last digit in each column.
        is_close = is_close | (is_rounded & (error < largest_error + 1e-6))
    return is_close


def valid_rows(values: EitherArray, from_logits: bool) -> EitherArray:
    """Returns which rows of `[N, K]` values or `[N, 1]` scores are valid. It works under `jit`."""
    if from_logits:  # A finite maximum rules out NaN and +inf, but allows -inf for a masked class.
        return values.__array_namespace__().isfinite(values.max(-1))
    columns = values.shape[-1]
    in_range = in_unit_range(values.min(-1), columns) & in_unit_range(values.max(-1), columns)
    return in_range if columns == 1 else in_range & _sums_to_one(values)


def _refuse(is_wrong: np.ndarray, values: np.ndarray, place: Place, why: str) -> None:
    """Raises for the first of the `[N, K]` values that the mask `is_wrong` marks."""
    if is_wrong.any():
        row, column = map(int, np.unravel_index(is_wrong.argmax(), is_wrong.shape))
        raise UserError(f"{place(row, column)}: {values[row, column]:g} {why}")


def _place_in_array(row: int, column: int | None) -> str:
    return f"Row {row}" if column is None else f"Row {row}, column {column}"


def refuse_invalid(
    values: np.ndarray, from_logits: bool, multilabel: bool = False, place: Place = _place_in_array
) -> None:
    """Raises unless `valid_rows` accepts all `[N, K]` values, and says what is wrong and where."""
    rows = values.reshape(-1, 1) if multilabel else values  # A multi-label score is a row of its own.
    is_valid = valid_rows(rows, from_logits)
    if is_valid.all():
        return
    # Find the cause. `_refuse` raises for the first value that its mask marks, if there is one.
    _refuse(np.isnan(values), values, place, "is not a number. Fill it in, or delete the row.")
    if from_logits:
        _refuse(np.isposinf(values), values, place, _UNUSABLE_LOGIT)
        # The only cause left is a row whose logits are all -inf, so its first is also its largest.
        _refuse(
            ~is_valid.reshape(len(values), -1),  # `[N, 1]`, or for multi-label scores `[N, K]`.
            values,
            place,
            "is this row's largest logit: one must be finite.",
        )
    advice = f"If the values are percentages, write them with a % sign; if logits, {_PASS_FROM_LOGITS}."
    # The tolerance for rounding above 1 depends on the number of columns in a row.
    _refuse(
        ~in_unit_range(values, num_columns=rows.shape[1]), values, place, f"is not a probability. {advice}"
    )
    row = int(is_valid.argmin())  # The first invalid row. Its values are in range, so its sum is wrong.
    raise UserError(
        f"{place(row, None)}: the probabilities sum to {values[row].sum():.4g}, not 1. If they are logits, "
        f"{_PASS_FROM_LOGITS}; else check that there is one column for each class (--class_columns). "
        "If a row can have several labels, pass --multilabel."
    )


def checked_values(
    values: np.ndarray, logits: bool, place: Place, multilabel: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Validates a report's `[N, K]` probabilities or logits, or `[N, 1]` binary scores.

    Returns:
      The values, rescaled if rounding kept their rows from summing to 1, and notes for the user.
    """
    refuse_invalid(values, logits, multilabel, place)
    is_per_class = values.shape[1] > 1 and not multilabel
    if logits:
        return values, _logit_notes(values, is_per_class, place)
    if is_per_class:
        sums = values.sum(1, dtype=np.float64)
        worst_error = np.abs(sums - 1).max()
        if worst_error >= row_tolerance(values.shape[1]) - 1e-5:  # The margin covers a later sum in float32.
            note = f"Rounding left rows up to {worst_error:.2g} from summing to 1, so they were rescaled."
            return values.clip(0, 1) / sums[:, None], [note]
    return values.clip(0, 1), []


def _logit_notes(values: np.ndarray, is_per_class: bool, place: Place) -> list[str]:
    """Validates logits, and returns a warning if binary log-odds all lie in [0, 1], like probabilities.

    It raises for a logit that overflows float32, and for per-class logits that are clearly probabilities.
    """
    # Logits must fit in float32, except that a very negative per-class logit only masks its class.
    sizes = values if is_per_class else np.abs(values)
    _refuse(sizes > np.finfo(np.float32).max, values, place, _UNUSABLE_LOGIT)
    if is_per_class and looks_like_probabilities(values):
        raise UserError(
            f"{place(0, None)}: this row and all others are probabilities, but were given as logits. "
            "Drop --from_logits, and do not name the columns `logit`. In an .npz file, use `probs`."
        )
    if not is_per_class and values.size >= MIN_ROWS_TO_GUESS and values.min() >= 0 and values.max() <= 1:
        return [SEEM_PROBABILITIES]
    return []


def expand_binary(values: EitherArray, logits: bool = False) -> EitherArray:
    """Expands `[N, 1]` binary scores to `[N, 2]`, with the positive class second. `[N, K]` values stay."""
    if values.shape[1] > 1:
        return values
    xp = values.__array_namespace__()
    return xp.concat([xp.zeros_like(values) if logits else 1 - values, values], axis=1)
