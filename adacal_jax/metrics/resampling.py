"""Argument handling that `noise_floor` and `bootstrap_interval` share."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax.errors import unknown
from adacal_jax.metrics.arguments import Array, detach_tensor, per_example_array, positive_int
from adacal_jax.metrics.inputs import Inputs


def encode_groups(groups: ArrayLike | None, inputs: Inputs) -> Array | None:
    """Encodes group ids or names as integers in [0, N) with the labels' shape. None stays None."""
    if groups is None:
        return None
    if isinstance(groups, jax.Array):  # It may be a tracer, for which `unique` needs a static `size`.
        _, flat_codes = jnp.unique(groups, return_inverse=True, size=groups.size)
        codes = flat_codes.reshape(groups.shape)
    else:
        names = np.asarray(detach_tensor(groups))
        # Objects are compared as text, since those of mixed types cannot be sorted.
        _, codes = np.unique(names.astype(str) if names.dtype == object else names, return_inverse=True)
    return per_example_array(codes, "groups", inputs.labels)


def resampling_options(
    metric: str, valid_metrics: Iterable[str], num_bins: int | None, num_draws: int
) -> dict:
    """Validates the arguments, fills in the default bins, and returns keywords for `run_metric`."""
    if metric not in valid_metrics:
        raise unknown("metric", metric, valid_metrics)
    if num_bins is None:
        num_bins = 100 if metric == "classwise_ece" else 15
    return {
        "name": metric,
        "num_bins": positive_int(num_bins, "num_bins"),
        "num_draws": positive_int(num_draws, "num_draws"),
    }
