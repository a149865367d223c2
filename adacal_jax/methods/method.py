"""A training method: a regulariser, and optionally a controller that adapts its strength."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax

from adacal_jax import losses
from adacal_jax.controller import Controller
from adacal_jax.errors import UserError
from adacal_jax.methods.regularizers import Batch, Regularizer
from adacal_jax.methods.steering import Plan, Signal, Steering


@dataclasses.dataclass(frozen=True)
class Method:
    """A training method, such as an entry of `METHODS`. Pass your own as `Config(method=...)`.

    Attributes:
      name: the name used in run folders and result tables. Rename the method when you change what it does.
      regularizer: the regulariser applied during training.
      steering: how the strength is updated from the validation set after each epoch. None keeps it fixed.
      scaled: whether to apply the fitted temperature to reported metrics and to predictions.
      averaged: whether, by default, to use an EMA of the weights. If `optimizer` is sgd, the learning rate
        then stays constant after a warm-up.
      probe: whether to fit only the head, to convergence, on frozen features, instead of training by epochs.
      optimizer: the default optimiser for images from scratch. Its schedule is the default on any data.
      flip_tta: whether, by default, to predict each image together with its mirror image, if training flips.
    """

    name: str
    regularizer: Regularizer
    steering: Steering | None = None
    scaled: bool = False
    averaged: bool = False
    probe: bool = False
    optimizer: str = "sgd"
    flip_tta: bool = False

    @property
    def has_strength(self) -> bool:
        """Whether the regulariser has a strength, either a default value or a pytree built by `expand`."""
        return self.regularizer.default is not None or self.regularizer.expand is not None

    @property
    def settings(self) -> tuple[str, ...]:
        """The names of the optional `Config` settings that affect this method, such as `"strength"`."""
        # "strength" overrides the regulariser's default strength, so it applies only if there is one.
        names = ["strength"] if self.regularizer.default is not None else []
        if self.steering is not None:  # A controller adapts the strength during training.
            names += self.steering.settings
            if self.regularizer.per_class:
                names.append("class_signal")  # How the controller measures each class's overconfidence.
        return tuple(names)

    def check_strength(self, strength: float) -> None:
        """Raises `UserError` unless `strength` is finite and within the regulariser's bounds.

        Args:
          strength: the value to check.
        """
        low, high = self.regularizer.bounds
        if not (low <= strength <= high and math.isfinite(strength)):
            raise UserError(f"strength {strength:g} is out of bounds: {self.name} takes {low:g} to {high:g}.")

    def control(self, plan: Plan) -> tuple[Signal, Controller]:
        """Builds the validation signal and the controller for one run.

        Args:
          plan: the run's learning rates and controller settings.

        Returns:
          `(signal, controller)`, where `signal(val_logits, val_labels)` computes the first argument of
          `controller.update`. Without `steering`, the controller leaves the strength unchanged.
        """
        if self.steering is None:
            keep_strength = Controller(
                init=lambda strength: (),  # It has no state.
                update=lambda signal, state, strength: (strength, state),
            )
            return (lambda *_: None), keep_strength  # The signal is always None.
        return self.steering.build(self.regularizer, plan)


@dataclasses.dataclass(frozen=True)
class _CombinedRegularizer(Regularizer):
    """The regulariser of a combined method. Its strength is a dict, keyed by the names of its parts."""

    parts: tuple[Method, ...] = ()

    def for_examples(self, strength: dict, labels: jax.Array) -> dict:
        return {p.name: p.regularizer.for_examples(strength.get(p.name), labels) for p in self.parts}


def _combined_regularizer(parts: Sequence[Method]) -> Regularizer:
    """Returns one regulariser that does the work of several methods, such as "ls+mixup".

    Each hook passes the batch or the activations through every part's hook in turn. The loss is cross-entropy
    plus what each part adds to it.

    The strength is a dict by part name. Parts without a strength are left out of it, but `for_examples` fills
    them in as None before the hooks and the loss are called.
    """

    def chain_hooks(hook: str) -> Callable:
        """Returns a hook that applies each part's hook of that name in turn."""

        def apply(key: jax.Array, value: Batch | jax.Array, strength: dict) -> Batch | jax.Array:
            for part, part_key in zip(parts, jax.random.split(key, len(parts)), strict=True):
                value = getattr(part.regularizer, hook)(part_key, value, strength[part.name])
            return value

        return apply

    def loss(logits: jax.Array, labels: jax.Array, strength: dict) -> jax.Array:
        cross_entropy = losses.cross_entropy(logits, labels)
        return cross_entropy + sum(
            part.regularizer.loss(logits, labels, strength[part.name]) - cross_entropy for part in parts
        )

    def initial_strengths(_initial_value: float, num_classes: int) -> dict:
        """Starts each part at its own default strength, because no single initial value suits them all."""
        return {
            part.name: part.regularizer.init(value=None, num_classes=num_classes)
            for part in parts
            if part.has_strength
        }

    return _CombinedRegularizer(
        "+".join(part.regularizer.name for part in parts),
        on_batch=chain_hooks("on_batch"),
        on_features=chain_hooks("on_features"),
        on_hidden=chain_hooks("on_hidden"),
        needs_images=any(part.regularizer.needs_images for part in parts),
        shifts_images=any(part.regularizer.shifts_images for part in parts),
        loss=loss,
        expand=initial_strengths,  # `Regularizer.init` calls this to build the starting strength.
        parts=tuple(parts),
    )


def _combined_steering(steered: Sequence[Method]) -> Steering:
    """Returns a `Steering` that runs the controller of each of these methods on its own strength.

    Every part in `steered` has a `steering`. The `if part.steering` checks are only for the type checker.
    """

    def build(_: Regularizer, plan: Plan) -> tuple[Signal, Controller]:
        """Builds a signal function and a controller that work on dicts, keyed by the parts' names."""
        # These parts each try to remove the whole gap between confidence and accuracy. Together they
        # would overcorrect, so each is given an equal share of it.
        gap_closers = [part.name for part in steered if part.steering and part.steering.closes_gap]
        signal_fns, controllers = {}, {}
        for part in steered:
            part_plan = plan._replace(share=1 / len(gap_closers)) if part.name in gap_closers else plan
            signal_fns[part.name], controllers[part.name] = part.control(part_plan)

        def compute_signals(logits: jax.Array, labels: jax.Array) -> dict:
            return {name: signal_fn(logits, labels) for name, signal_fn in signal_fns.items()}

        def init(strength: dict) -> dict:
            return {name: controller.init(strength[name]) for name, controller in controllers.items()}

        def update(signal: dict, state: dict, strength: dict) -> tuple[dict, dict]:
            new_strength, new_state = dict(strength), {}  # A part without a controller keeps its strength.
            for name, controller in controllers.items():
                new_strength[name], new_state[name] = controller.update(
                    signal[name], state[name], strength[name]
                )
            return new_strength, new_state

        return compute_signals, Controller(init, update)

    # The parts' settings all apply, except "strength": a combination has no single strength to set.
    settings = tuple(sorted({setting for part in steered for setting in part.settings} - {"strength"}))
    return Steering(
        build, settings, min_rows=max(part.steering.min_rows for part in steered if part.steering)
    )


def combine(parts: Sequence[Method], name: str | None = None) -> Method:
    """Combines several training methods into one, such as label smoothing with mixup.

    The parts change the batch and the activations in the order given. The loss is cross-entropy, plus what
    each part adds to it. Each part keeps its own regularisation strength, in a dict keyed by its name.

    A part that adapts its strength during training (it has `steering`) still does so. If several would each
    remove all of the model's overconfidence, each removes an equal share instead.

    Args:
      parts: the methods to combine. Their regularisers must have different names.
      name: the combined method's name. By default, the parts' names joined by `+`.

    Returns:
      A `Method` that uses temperature scaling, an EMA of the weights or mirrored test images if any part
      does. Its optimiser is sgd, unless a part asks for another. The first such part then decides.
    """
    kinds = [part.regularizer.name for part in parts]
    if len(set(kinds)) < len(kinds):
        raise UserError(f"Combine different regularisers, not {' and '.join(kinds)}.")
    if any(part.probe for part in parts):  # A linear probe does not train by epochs.
        raise UserError("linear_probe cannot be combined with another method.")
    steered = [part for part in parts if part.steering is not None]
    return Method(
        name=name or "+".join(part.name for part in parts),
        regularizer=_combined_regularizer(parts),
        steering=_combined_steering(steered) if steered else None,
        scaled=any(part.scaled for part in parts),
        averaged=any(part.averaged for part in parts),
        optimizer=next((part.optimizer for part in parts if part.optimizer != "sgd"), "sgd"),
        flip_tta=any(part.flip_tta for part in parts),
    )
