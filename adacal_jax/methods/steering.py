"""Pairs a validation signal with a controller, for a given regulariser and run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from chex import ArrayTree

from adacal_jax import controller, metrics
from adacal_jax.controller import Controller
from adacal_jax.methods.regularizers import ADAFOCAL_BINS, Regularizer

Signal = Callable[[jax.Array, jax.Array], ArrayTree]


class Plan(NamedTuple):
    """The facts about a run that a controller is built from. A setting is None if the method does not use it.

    Attributes:
      learning_rates: the learning rate of each epoch.
      steps_per_epoch: the number of optimiser steps in an epoch.
      adapt_rate: the step size of equation 4.4. None means the regulariser's own `adapt_rate`.
      adapt_start: the first epoch, counted from 1, after which equation 4.4 updates the strength.
      class_signal: the signal that updates per-class strengths, the `signal` of `controller.class_gaps`.
      top_r: the `top_r` of `controller.class_gaps`.
      threshold: the `threshold` of `controller.class_gaps`.
      averaged: whether validation uses the EMA of the weights.
      weights: the weights of the validation examples, `[N]`, or None for equal weights.
      share: the fraction of the confidence gap that this controller should correct. It is below 1 when
        several controllers of a combined method correct the same gap.
    """

    learning_rates: tuple[float, ...]
    steps_per_epoch: int
    adapt_rate: float | None = None
    adapt_start: int | None = None
    class_signal: str | None = None
    top_r: int | None = None
    threshold: float | None = None
    averaged: bool = False
    weights: np.ndarray | None = None
    share: float = 1.0


@dataclasses.dataclass(frozen=True)
class Steering:
    """A recipe for updating a strength from the validation set: which signal, and which controller.

    Attributes:
      build: `(regularizer, plan) -> (signal, controller)`, where `signal(val_logits, val_labels)` computes
        the first argument of `controller.update`.
      settings: the names of the optional `Plan` settings that `build` reads.
      closes_gap: whether the controller tries to correct the whole confidence gap by itself. `combine`
        divides the gap between such controllers, through `Plan.share`.
      min_rows: with fewer validation rows than this, the strength follows noise.
    """

    build: Callable[[Regularizer, Plan], tuple[Signal, Controller]]
    settings: tuple[str, ...] = ()
    closes_gap: bool = False
    min_rows: int = 500


def _class_gaps_signal(plan: Plan) -> Signal:
    """Returns a function from validation `(logits, labels)` to each class's confidence minus accuracy.

    The gaps are multiplied by `plan.share`, which is 1 / n if n controllers correct the same gap.
    """
    # These select the examples that count towards each class. None leaves the default of `class_gaps`.
    settings = {"signal": plan.class_signal, "top_r": plan.top_r, "threshold": plan.threshold}
    options: dict = {name: value for name, value in settings.items() if value is not None}

    def scaled_gaps(logits: jax.Array, labels: jax.Array) -> controller.ClassGaps:
        gaps = controller.class_gaps(logits, labels, from_logits=True, weights=plan.weights, **options)
        return gaps._replace(gap=plan.share * gaps.gap)

    return scaled_gaps


def _overall_gap_signal(plan: Plan) -> Signal:
    """Returns a function from validation `(logits, labels)` to mean confidence minus accuracy.

    The gap is multiplied by `plan.share`, which is 1 / n if n controllers correct the same gap.
    """
    return lambda logits, labels: (
        plan.share * controller.confidence_gap(logits, labels, from_logits=True, weights=plan.weights)
    )


def _fixed_rate(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    """Steers by `strength += rate * (confidence - accuracy)`, overall or per class (thesis equation 4.4)."""
    rate = regularizer.adapt_rate if plan.adapt_rate is None else plan.adapt_rate
    # Epochs count from 1, so with no `adapt_start` the updates begin after the first epoch.
    rule = controller.adaptive(rate, start=plan.adapt_start or 1, bounds=regularizer.bounds)
    if regularizer.per_class:  # This controller takes only the `[K]` gaps of the per-class signal.
        return (lambda logits, labels: _class_gaps_signal(plan)(logits, labels).gap), rule
    return _overall_gap_signal(plan), rule


def _forecast(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    """Steers the strength so that confidence minus accuracy is forecast to be 0 in the last epoch."""
    return _overall_gap_signal(plan), controller.forecast(
        plan.learning_rates,
        plan.steps_per_epoch,
        regularizer.bounds,
        regularizer.scale,  # Converts between a strength and its effect on confidence.
        averaged=plan.averaged,  # Whether validation uses an EMA of the weights.
    )


def _auto(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    """Steers confidence minus accuracy to 0, overall or per class, with no step size to tune.

    `regularizer.scale` tells the controller how much strength removes a given gap.
    """
    # An EMA of the weights lags behind training. The `_forecast` controller allows for that lag, but steers
    # only a single strength. So per-class strengths use `controller.auto` even then, and it ignores that lag.
    if plan.averaged and not regularizer.per_class:  # `averaged`: validation uses the EMA.
        return _forecast(regularizer, plan)
    rule = controller.auto(plan.learning_rates, plan.steps_per_epoch, regularizer.bounds, regularizer.scale)
    return (_class_gaps_signal(plan) if regularizer.per_class else _overall_gap_signal(plan)), rule


def _adafocal(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    """AdaFocal: updates each confidence bin's focal-loss gamma by the bin's confidence minus accuracy."""
    signal = functools.partial(
        metrics.reliability, num_bins=ADAFOCAL_BINS, from_logits=True, equal_mass=True, weights=plan.weights
    )
    return signal, controller.adafocal(regularizer.bounds)


def _temperature(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    signal = functools.partial(controller.log_temperature, weights=plan.weights)
    return signal, controller.track_temperature(len(plan.learning_rates), regularizer.bounds)


THESIS = Steering(_fixed_rate, ("adapt_rate", "adapt_start"))
AUTO = Steering(_auto, closes_gap=True)
FORECAST = Steering(_forecast, closes_gap=True)
PER_BIN = Steering(_adafocal)
TEMPERATURE = Steering(_temperature, min_rows=100)
