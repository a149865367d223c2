"""Pairs a signal with a controller, for one regulariser in one run."""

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
    """What a controller may know of a run. A setting is None where the method does not use it."""

    learning_rates: tuple[float, ...]  # One an epoch.
    steps_per_epoch: int
    adapt_rate: float | None = None
    adapt_start: int | None = None
    class_signal: str | None = None
    top_r: int | None = None
    threshold: float | None = None
    averaged: bool = False  # Validation sees averaged weights.
    weights: np.ndarray | None = None  # Of the validation rows.
    share: float = 1.0  # The part of the gap that is this strength's to close, where several are steered.


@dataclasses.dataclass(frozen=True)
class Steering:
    """How validation moves a strength.

    Attributes:
      build: `(regularizer, plan) -> (signal, controller)`, with `signal(val_logits, val_labels)`.
      settings: which of `Plan`'s optional settings it reads.
      closes_gap: it asks for all the strength that the gap calls for, so several such must share it.
    """

    build: Callable[[Regularizer, Plan], tuple[Signal, Controller]]
    settings: tuple[str, ...] = ()
    closes_gap: bool = False


def _class_signal(plan: Plan) -> Signal:
    given = {"signal": plan.class_signal, "top_r": plan.top_r, "threshold": plan.threshold}
    options: dict = {name: value for name, value in given.items() if value is not None}

    def signal(logits: jax.Array, labels: jax.Array) -> controller.ClassGaps:
        found = controller.class_gaps(logits, labels, from_logits=True, weights=plan.weights, **options)
        return found._replace(gap=plan.share * found.gap)

    return signal


def _mean_signal(plan: Plan) -> Signal:
    return lambda logits, labels: (
        plan.share * controller.confidence_gap(logits, labels, from_logits=True, weights=plan.weights)
    )


def _thesis(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    rate = regularizer.adapt_rate if plan.adapt_rate is None else plan.adapt_rate
    rule = controller.adaptive(rate, plan.adapt_start or 1, regularizer.bounds)
    if regularizer.per_class:
        return lambda logits, labels: _class_signal(plan)(logits, labels).gap, rule
    return _mean_signal(plan), rule


def _forecast(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    rule = controller.forecast(
        plan.learning_rates,
        plan.steps_per_epoch,
        regularizer.bounds,
        regularizer.scale,
        averaged=plan.averaged,
    )
    return _mean_signal(plan), rule


def _auto(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    if plan.averaged and not regularizer.per_class:  # `auto` knows nothing of the average's lag.
        return _forecast(regularizer, plan)
    rule = controller.auto(plan.learning_rates, plan.steps_per_epoch, regularizer.bounds, regularizer.scale)
    return _class_signal(plan) if regularizer.per_class else _mean_signal(plan), rule


def _adafocal(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    signal = functools.partial(
        metrics.reliability, num_bins=ADAFOCAL_BINS, from_logits=True, equal_mass=True, weights=plan.weights
    )
    return signal, controller.adafocal(regularizer.bounds)


THESIS = Steering(_thesis, ("adapt_rate", "adapt_start"))
AUTO = Steering(_auto, closes_gap=True)
FORECAST = Steering(_forecast, closes_gap=True)
PER_BIN = Steering(_adafocal)
