"""Post-hoc scaling for a report. No row is scored by a fit that has seen it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adacal_jax.reporting.predictions import Rows

FOLDS = 5
FEWEST_ROWS = 50


class Scaled(NamedTuple):
    """The test rows' logits after scaling, the fits that gave them, and "validation" or "cross-fitted"."""

    logits: np.ndarray
    fits: list[Any]
    fitted_on: str

    @property
    def converged(self) -> bool:
        return all(bool(fit.converged) for fit in self.fits)

    def parameter(self, name: str) -> float:
        """The fit's parameter; of several fits, the median."""
        return float(np.median([getattr(fit, name) for fit in self.fits]))


def rescale(fit: Callable[..., Any], test: Rows, val: Rows | None, from_logits: bool) -> Scaled | None:
    """Fits on `val`, or else on the other folds of `test`. None where there are too few rows for that."""
    if val is not None:
        fitted = fit(*val, from_logits=from_logits)
        return Scaled(np.asarray(fitted.apply(test.values)), [fitted], "validation")
    if len(test.labels) < FEWEST_ROWS:
        return None
    folds = np.random.RandomState(0).permutation(len(test.labels)) % FOLDS
    fits = [fit(*test, mask=folds != fold, from_logits=from_logits) for fold in range(FOLDS)]
    logits = np.empty(test.values.shape, np.float32)
    for fold, fitted in enumerate(fits):
        logits[folds == fold] = fitted.apply(test.values[folds == fold])
    return Scaled(logits, fits, "cross-fitted")
