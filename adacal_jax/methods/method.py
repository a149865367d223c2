"""A method is data: a regulariser, and a way to steer it or none."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax

from adacal_jax import losses
from adacal_jax._io.errors import UserError
from adacal_jax.controller import Controller
from adacal_jax.methods.regularizers import Batch, Regularizer
from adacal_jax.methods.steering import Plan, Signal, Steering


@dataclasses.dataclass(frozen=True)
class Method:
    """A row of the table of methods. Pass your own as `Config(method=...)`.

    Attributes:
      name: its name in run folders and tables. Rename it when you change what it does.
      regularizer: how the strength acts.
      steering: how validation moves the strength; None keeps it fixed.
      scaled: report and predict at the fitted temperature.
      averaged: by default, train at a constant rate after a warm-up, and average the weights.
    """

    name: str
    regularizer: Regularizer
    steering: Steering | None = None
    scaled: bool = False
    averaged: bool = False

    @property
    def has_strength(self) -> bool:
        return self.regularizer.default is not None or self.regularizer.expand is not None

    @property
    def settings(self) -> tuple[str, ...]:
        """The optional settings of a run that make a difference to this method."""
        own = ("strength",) if self.regularizer.default is not None else ()
        if self.steering is None:
            return own
        return own + self.steering.settings + (("class_signal",) if self.regularizer.per_class else ())

    def check_strength(self, strength: float) -> None:
        low, high = self.regularizer.bounds
        if not (low <= strength <= high and math.isfinite(strength)):
            raise UserError(f"strength {strength:g} is out of bounds: {self.name} takes {low:g} to {high:g}.")

    def control(self, plan: Plan) -> tuple[Signal, Controller]:
        """The signal and the controller for one run."""
        if self.steering is None:
            return lambda *_: None, Controller(lambda _: (), lambda _, state, strength: (strength, state))
        return self.steering.build(self.regularizer, plan)


@dataclasses.dataclass(frozen=True)
class _Several(Regularizer):
    parts: tuple[Method, ...] = ()

    def for_examples(self, strength: dict, labels: jax.Array) -> dict:
        return {p.name: p.regularizer.for_examples(strength.get(p.name), labels) for p in self.parts}


def combine(parts: Sequence[Method], name: str | None = None) -> Method:
    """Several methods at once, each with its own strength, kept in a dict under its name.

    Their hooks run in turn, and each loss adds what it has beyond cross-entropy.
    """
    kinds = [part.regularizer.name for part in parts]
    if len(set(kinds)) < len(kinds):
        raise UserError(f"Combine different regularisers, not {' and '.join(kinds)}.")
    steered = [part for part in parts if part.steering is not None]

    def in_turn(hook: str) -> Callable:
        def apply(key: jax.Array, value: Batch | jax.Array, strength: dict) -> Batch | jax.Array:
            for part, part_key in zip(parts, jax.random.split(key, len(parts)), strict=True):
                value = getattr(part.regularizer, hook)(part_key, value, strength[part.name])
            return value

        return apply

    def loss(logits: jax.Array, labels: jax.Array, strength: dict) -> jax.Array:
        base = losses.cross_entropy(logits, labels)
        return base + sum(part.regularizer.loss(logits, labels, strength[part.name]) - base for part in parts)

    def expand(_: float, num_classes: int) -> dict:
        return {part.name: part.regularizer.init(None, num_classes) for part in parts if part.has_strength}

    def build(_: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
        sharing = [part.name for part in steered if part.steering and part.steering.closes_gap]
        loops = {
            part.name: part.control(plan._replace(share=1 / len(sharing)) if part.name in sharing else plan)
            for part in steered
        }

        def update(signal: dict, state: dict, strength: dict) -> tuple[dict, dict]:
            moved = {n: rule.update(signal[n], state[n], strength[n]) for n, (_, rule) in loops.items()}
            return strength | {n: pair[0] for n, pair in moved.items()}, {
                n: pair[1] for n, pair in moved.items()
            }

        return (
            lambda logits, labels: {n: signal(logits, labels) for n, (signal, _) in loops.items()},
            Controller(
                lambda strength: {n: rule.init(strength[n]) for n, (_, rule) in loops.items()}, update
            ),
        )

    settings = tuple(sorted({setting for part in steered for setting in part.settings} - {"strength"}))
    regularizer = _Several(
        "+".join(kinds),
        on_batch=in_turn("on_batch"),
        on_features=in_turn("on_features"),
        on_hidden=in_turn("on_hidden"),
        needs_images=any(part.regularizer.needs_images for part in parts),
        loss=loss,
        expand=expand,
        parts=tuple(parts),
    )
    name = name or "+".join(part.name for part in parts)
    return Method(
        name,
        regularizer,
        Steering(build, settings) if steered else None,
        any(p.scaled for p in parts),
        any(p.averaged for p in parts),
    )
