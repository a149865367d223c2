"""Every figure that a set of rows allows, with its noise floor and its interval."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax import metrics
from adacal_jax.files import plain
from adacal_jax.metrics import uncertainty
from adacal_jax.metrics.inputs import Inputs, TopLabel, measure, prepare
from adacal_jax.metrics.scores import NEED_ALL_CLASSES, SCORES
from adacal_jax.metrics.smoothing import smooth_error
from adacal_jax.metrics.top_label import BINNED, binned_error
from adacal_jax.reporting.predictions import Rows

_FEWEST_DRAWS = 200
_MOST_DRAWS = 1000
_DRAWN_ROWS = 20_000_000


class Figures(NamedTuple):
    """Values, `[low, high]` intervals and noise floors, each by the metric's name."""

    values: dict[str, Any]
    intervals: dict[str, list[float]]
    floors: dict[str, dict[str, float]]

    def entries(self, suffix: str = "") -> dict[str, Any]:
        """As they stand in `results.json`."""
        return {
            f"test{suffix}": self.values,
            f"intervals{suffix}": self.intervals,
            f"floors{suffix}": self.floors,
        }


def draws_for(count: int) -> int:
    return int(np.clip(_DRAWN_ROWS // count, _FEWEST_DRAWS, _MOST_DRAWS))


def _all_at_once(
    inputs: Inputs, top: TopLabel, key: jax.Array, *, num_bins: int, draws: int
) -> tuple[dict, dict, dict]:
    def allowed(names: Any) -> tuple[str, ...]:
        return tuple(name for name in names if inputs.form != "top_label" or name not in NEED_ALL_CLASSES)

    floor_key, interval_key = jax.random.split(key)
    values = {name: top.mean(SCORES[name](inputs, top)) for name in allowed(SCORES)}
    values |= {name: binned_error(inputs, top, name=name, num_bins=num_bins) for name in BINNED}
    values["smooth_ece"] = smooth_error(top)
    binned = tuple(name for name in uncertainty.HAVE_FLOORS if name in BINNED)
    floors = uncertainty.floors(inputs, top, floor_key, names=binned, num_bins=num_bins, num_draws=draws)
    floors |= uncertainty.floors(
        inputs, top, floor_key, names=("smooth_ece",), num_bins=num_bins, num_draws=_FEWEST_DRAWS
    )
    names = allowed(uncertainty.HAVE_INTERVALS)
    return (
        values,
        uncertainty.intervals(inputs, top, interval_key, names=names, num_bins=num_bins, num_draws=draws),
        floors,
    )


def compute_figures(rows: Rows, from_logits: bool, num_bins: int) -> Figures:
    """The draws are seeded, so the same rows give the same report."""
    top_label, key, count = rows.values.ndim == 1, jax.random.key(0), len(rows.labels)
    values, labels = jnp.asarray(rows.values), jnp.asarray(rows.labels)
    inputs = prepare(values, labels, None, from_logits, top_label)
    found, intervals, floors = measure(_all_at_once, inputs, key, num_bins=num_bins, draws=draws_for(count))
    if not top_label:
        found["classwise_ece"] = metrics.classwise_ece(values, labels, from_logits=from_logits)
        floors["classwise_ece"] = metrics.noise_floor(
            key, values, labels, metric="classwise_ece", num_draws=_FEWEST_DRAWS, from_logits=from_logits
        )
    found = {"count": count, **found, "noise_floor": floors["ece"].mean}
    return Figures(
        plain(found), plain({name: [x.low, x.high] for name, x in intervals.items()}), plain(floors)
    )
