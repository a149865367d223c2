"""The step between two epochs: score the validation split, then update the strength."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from adacal_jax import metrics
from adacal_jax.controller import Controller
from adacal_jax.data.dataset import Split
from adacal_jax.errors import UserError
from adacal_jax.methods.steering import Signal
from adacal_jax.metrics.arguments import checked_inputs
from adacal_jax.metrics.bins import BINNED, BinSums, equal_width_edges
from adacal_jax.metrics.scores import SCORES
from adacal_jax.training.state import TrainState

_NOISE_FLOOR_SAMPLES = 500_000  # About how many rows are simulated, over all draws.


def epoch_metrics(logits: jax.Array, split: Split, num_bins: int) -> dict[str, jax.Array]:
    """Computes the metrics that a run logs, from the split's `[N, K]` logits. They are NaN if a logit is."""
    labels, weights = split.y, split.annotations.weights
    inputs = checked_inputs(logits, labels, from_logits=True, weights=weights)
    # Each row's top-1 confidence and whether it was right, with the weights rescaled to count examples.
    top = inputs.top().with_counts()
    bin_sums = BinSums.of(top, equal_width_edges(num_bins))
    # The noise floor is the ECE that a perfectly calibrated model would show on this many rows. Each draw
    # simulates every row once, so a larger split gets fewer draws.
    draws = min(max(_NOISE_FLOOR_SAMPLES // len(labels), 10), 200)
    floor = metrics.noise_floor(
        jax.random.key(0), logits, labels, num_bins=num_bins, num_draws=draws, from_logits=True,
        weights=weights, groups=split.annotations.groups,
    )  # fmt: skip
    # Means of per-row scores (accuracy, NLL, ...), then the metrics of equal-width bins (ECE, MCE, ...).
    values = {name: top.mean(score(inputs, top)) for name, score in SCORES.items()}
    values |= {name: metric.read(bin_sums) for name, metric in BINNED.items() if not metric.equal_mass}
    # `guard` makes the values NaN if any input is invalid.
    return top.guard({"count": top.num_unmasked, **values, "noise_floor": floor.mean})


def make_end_epoch(signal: Signal, controller: Controller, val: Split, num_bins: int) -> Callable:
    """Returns `end_epoch(state, val_logits) -> (state, validation metrics)`, a pure function to jit.

    `signal` measures the logits of `val`, and from that `controller` updates the regulariser's strength.
    """

    def end_epoch(state: TrainState, val_logits: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
        # `before` and `after` are both (strength, the controller's state).
        before = (state.strength, state.controller)
        measured = signal(val_logits, jnp.asarray(val.y))
        after = tuple(controller.update(measured, state.controller, state.strength))
        if jax.tree.map(jnp.shape, after) != jax.tree.map(jnp.shape, before):
            raise UserError("The method's controller changed the shape of its strength or state.")
        # Keep the dtypes too, so that the train step is not compiled again.
        strength, controller_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
        new_state = dataclasses.replace(state, strength=strength, controller=controller_state)
        return new_state, epoch_metrics(val_logits, val, num_bins)

    return end_epoch
