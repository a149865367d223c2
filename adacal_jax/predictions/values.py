"""Checking probabilities and logits, with the place of the first fault."""

from collections.abc import Callable

import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.metrics.arguments import looks_like_probabilities
from adacal_jax.metrics.inputs import NEGATIVE_SLACK, row_tolerance

Place = Callable[[int, int | None], str]  # From a row and a column of the values to their place in the file.

_MOST_ROUNDING = 0.1
_TELLING_ROWS = 20


def _refuse(wrong: np.ndarray, values: np.ndarray, place: Place, why: str) -> None:
    if wrong.any():
        row, column = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
        raise UserError(f"{place(row, column)}: {values[row, column]:g} {why}")


def _rounding_slack(values: np.ndarray) -> float:
    """The most that a row can miss 1 by, if the values were rounded to two or three decimals."""
    for scale in (100, 1000):
        if np.allclose(values * scale, np.round(values * scale), rtol=0, atol=1e-3):
            return min(values.shape[1] / 2 / scale + 1e-6, _MOST_ROUNDING)
    return 0.0


def checked_values(values: np.ndarray, logits: bool, place: Place) -> tuple[np.ndarray, list[str]]:
    """`[N, K]` or `[N, 1]` values that the metrics take, and notes on them."""
    _refuse(np.isnan(values), values, place, "is not a number. Fill it in, or delete the row.")
    several = values.shape[1] > 1
    if logits:
        too_large = (values if several else np.abs(values)) > np.finfo(np.float32).max
        _refuse(too_large, values, place, "is not a usable logit. Replace it with a finite one.")
        _refuse(
            values.max(1, keepdims=True) == -np.inf, values, place, "fills this row: a logit must be finite."
        )
        if looks_like_probabilities(values):
            raise UserError(
                f"{place(0, None)}: this row and all others are probabilities, but were given as logits. "
                "Drop --from_logits, and name no column or array `logit`: an .npz keeps them in `probs`."
            )
        if not several and len(values) >= _TELLING_ROWS and values.min() >= 0 and values.max() <= 1:
            return values, [
                "Warning: the scores are read as log-odds, but all lie between 0 and 1, "
                "as probabilities do. If they "
                "are those, every figure here is wrong: drop --from_logits."
            ]
        return values, []

    tolerance = row_tolerance(values.shape[1]) if several else NEGATIVE_SLACK
    cure = "If the values are percentages, write them with a % sign; if logits, pass --from_logits."
    _refuse(
        (values < -NEGATIVE_SLACK) | (values > 1 + tolerance), values, place, f"is not a probability. {cure}"
    )
    sums = values.sum(1, dtype=np.float64)
    if not several or np.abs(sums - 1).max() < tolerance - 1e-5:
        return values.clip(0, 1), []
    wrong = np.abs(sums - 1) >= max(_rounding_slack(values), tolerance - 1e-5)
    if wrong.any():
        raise UserError(
            f"{place(int(wrong.argmax()), None)}: the probabilities sum to {sums[wrong][0]:.4g}, not 1. If "
            "they are logits, pass --from_logits; else see that there is one column for each class "
            "(--class_columns)."
        )
    note = f"Rounding left rows up to {np.abs(sums - 1).max():.2g} from summing to 1, so they were rescaled."
    return values.clip(0, 1) / sums[:, None], [note]


def two_columns(scores: np.ndarray, logits: bool) -> np.ndarray:
    """Binary scores `[N, 1]` as two classes, the positive one second."""
    scores = scores.astype(np.float64)
    return np.hstack([np.zeros_like(scores) if logits else 1 - scores, scores])
