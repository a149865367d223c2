"""Pairs a signal with a controller, for one regulariser in one run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from adacal_jax import controller, metrics
from adacal_jax.controller import Controller
from adacal_jax.methods.regularizers import ADAFOCAL_BINS, Regularizer

Signal = Callable[[jax.Array, jax.Array], Any]


class Plan(NamedTuple):
    """What a controller may know of a run. A setting is None where the method does not use it."""

    learning_rates: tuple[float, ...]  # One an epoch.
    steps_per_epoch: int
    adapt_rate: float | None = None
    adapt_start: int | None = None
    class_signal: str | None = None
    top_r: int | None = None
    threshold: float | None = None


@dataclasses.dataclass(frozen=True)
class Steering:
    """How validation moves a strength.

    Attributes:
      build: `(regularizer, plan) -> (signal, controller)`, with `signal(val_logits, val_labels)`.
      settings: which of `Plan`'s optional settings it reads.
    """

    build: Callable[[Regularizer, Plan], tuple[Signal, Controller]]
    settings: tuple[str, ...] = ()


def _class_signal(plan: Plan) -> Signal:
    given = {"signal": plan.class_signal, "top_r": plan.top_r, "threshold": plan.threshold}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return functools.partial(controller.class_gaps, from_logits=True, **options)


_mean_signal = functools.partial(controller.confidence_gap, from_logits=True)


def _thesis(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    rate = regularizer.adapt_rate if plan.adapt_rate is None else plan.adapt_rate
    rule = controller.adaptive(rate, plan.adapt_start or 1, regularizer.bounds)
    if regularizer.per_class:
        return lambda logits, labels: _class_signal(plan)(logits, labels).gap, rule
    return _mean_signal, rule


def _auto(regularizer: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
    rule = controller.auto(plan.learning_rates, plan.steps_per_epoch, regularizer.bounds, regularizer.scale)
    return _class_signal(plan) if regularizer.per_class else _mean_signal, rule


def _adafocal(regularizer: Regularizer, _: Plan) -> tuple[Signal, Controller]:
    signal = functools.partial(metrics.reliability, num_bins=ADAFOCAL_BINS, from_logits=True, equal_mass=True)
    return signal, controller.adafocal(regularizer.bounds)


THESIS = Steering(_thesis, ("adapt_rate", "adapt_start"))
AUTO = Steering(_auto)
PER_BIN = Steering(_adafocal)
