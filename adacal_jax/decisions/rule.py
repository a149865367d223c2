"""The `Rule` that turns probabilities into decisions."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import Array, as_array
from adacal_jax.predictions.values import refuse_invalid

REFER = -1
_TIE = 1e-12  # Costs within this fraction are equal, so that rounding does not decide, here or in SQL.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A decision rule, as returned by `from_costs` and `fit`. It is a pytree.

    Attributes:
      kind: "costs", "max_error", "min_precision", "min_recall" or "f1".
      num_classes: the number of classes. A multi-label rule has two: a label is absent or present.
      costs: `[K, K]`, the cost of each decision (column) for each true class (row).
      referral: the cost of referring a case to a person, or None if that is not an option.
      threshold: with "max_error", the least confidence at which a case is decided. Otherwise, the least
        probability at which it is called positive. A multi-label rule has one per label. It is infinite if
        the target cannot be guaranteed.
      target: the error rate, precision or recall that was asked for.
      certainty: the confidence level of the guarantee.
      warnings: for each threshold that could not be guaranteed, why, and how much data it would take.
        Or that held-out rows refute the guarantee.
      positive: the class that a binary score, a precision and a recall refer to.
      multilabel: whether each label of a row is decided separately.
    """

    kind: str = dataclasses.field(metadata=_STATIC)
    num_classes: int = dataclasses.field(metadata=_STATIC)
    costs: np.ndarray | None = None
    referral: float | None = dataclasses.field(default=None, metadata=_STATIC)
    threshold: np.ndarray | None = None
    target: float | None = dataclasses.field(default=None, metadata=_STATIC)
    certainty: float | None = dataclasses.field(default=None, metadata=_STATIC)
    warnings: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    positive: int = dataclasses.field(default=1, metadata=_STATIC)
    multilabel: bool = dataclasses.field(default=False, metadata=_STATIC)

    def decide(self, probs: ArrayLike) -> Array:
        """Decides each case. Works under `jit`, where a row with a NaN is referred.

        Args:
          probs: calibrated probabilities: `[..., K]`, `[N]` for the positive class, or `[N, L]` multi-label.

        Returns:
          A class index for each row, or -1 for "refer to a person". A multi-label rule returns `[N, L]`:
          1 for present, 0 for absent and -1 for "refer".
        """
        classes, refer = self.choose(probs)
        return classes.__array_namespace__().where(refer, REFER, classes)

    def choose(self, probs: ArrayLike, unfamiliar: np.ndarray | None = None) -> tuple[Array, Array]:
        """Like `decide`, but also gives the rule's best guess for the cases that it refers.

        Args:
          probs: as for `decide`.
          unfamiliar: `[N]` which cases to refer whatever their probabilities, as from `Run.unfamiliar`.

        Returns:
          The class indices, and a bool array of the same shape that is true for "refer to a person".
        """
        classes, refer = self.applied(self._class_probabilities(probs))  # Applies the costs or the threshold.
        if unfamiliar is None:
            return classes, refer
        return classes, refer | (unfamiliar[:, None] if self.multilabel else unfamiliar)

    def applied(self, values: Array) -> tuple[Array, Array]:
        """Returns `(class index, whether to refer to a person)` for `[..., K]` probabilities, unvalidated.

        A multi-label rule takes `[N, L, 2]`: for each label, the probabilities of absent and present.
        A row with a NaN is referred. `values` may be NumPy, JAX, or traced for SQL or ONNX.
        """
        xp = values.__array_namespace__()
        is_missing = xp.isnan(values).any(-1)
        if self.kind == "costs":
            classes, cost = self._cheapest(values)
            if self.referral is None:
                return classes, is_missing
            # `_TIE` is a relative tolerance: a case that costs the same as a referral is decided.
            return classes, is_missing | (cost > self.referral + abs(self.referral) * _TIE)
        assert self.threshold is not None
        threshold = xp.broadcast_to(self.threshold, is_missing.shape)
        if self.kind == "max_error":
            return values.argmax(-1), is_missing | (values.max(-1) < threshold)
        # The other kinds, "min_precision", "min_recall" and "f1", threshold the positive class's probability.
        classes = xp.where(values[..., self.positive] >= threshold, self.positive, 1 - self.positive)
        # A threshold is infinite if its target could not be guaranteed. A multi-label rule then just never
        # assigns that label. A binary rule refers every case, with the top class as its best guess.
        if self.multilabel:
            return classes, is_missing
        is_unguaranteed = xp.isinf(threshold)
        return xp.where(is_unguaranteed, values.argmax(-1), classes), is_missing | is_unguaranteed

    def _cheapest(self, probs: Array) -> tuple[Array, Array]:
        """Returns the class of least expected cost for `[..., K]` probabilities, and that cost.

        A tie goes to the lowest class index or, with two classes, to the one that is not `positive`.
        `probs` may be NumPy, JAX, or traced for SQL or ONNX. `__array_namespace__` gives the matching module.
        """
        assert self.costs is not None
        with jax.default_matmul_precision("highest"):
            expected_costs = probs @ self.costs
        least = expected_costs.min(-1, keepdims=True)
        # 1 for each class within the relative tolerance `_TIE` of the least. `argmax` finds the first 1.
        is_cheapest = probs.__array_namespace__().where(expected_costs <= least + abs(least) * _TIE, 1, 0)
        if self.positive == 0:  # Only with two classes. Swap them so that class 1 wins a tie, then swap back.
            return 1 - is_cheapest[..., ::-1].argmax(-1), least[..., 0]
        return is_cheapest.argmax(-1), least[..., 0]

    def _class_probabilities(self, probs: ArrayLike) -> Array:
        """Validates `probs`, and returns them with one probability per class on the last axis.

        A score is the probability of the positive class alone. The shapes are:

            class probabilities   [..., K]       ->  [..., K]
            binary scores         [N] or [N, 1]  ->  [N, 2]
            multi-label scores    [N, L]         ->  [N, L, 2]
        """
        values = as_array(probs, "probs")
        # Use JAX and float32 if the input or the rule holds a JAX array, and otherwise NumPy and float64.
        in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((values, self)))
        values = jnp.asarray(values, jnp.float32) if in_jax else values.astype(np.float64, copy=False)
        is_single_column = values.ndim < 2 or values.shape[-1] == 1
        is_score = self.multilabel or (self.num_classes == 2 and is_single_column)
        if not is_score and values.shape[-1:] != (self.num_classes,):
            raise UserError(
                f"This rule is for {self.num_classes} classes, but probs has shape {values.shape}."
            )
        if self.multilabel and self.threshold is not None and values.shape[-1:] != self.threshold.shape:
            raise UserError(
                f"This rule is for {len(self.threshold)} labels, but probs has shape {values.shape}."
            )
        if not isinstance(values, jax.core.Tracer):  # Under `jit` there are no values to check.
            refuse_invalid(
                np.asarray(values).reshape(-1, 1 if is_score else self.num_classes), from_logits=False
            )
        if not is_score:
            return values
        if values.ndim > 1 and not self.multilabel:
            values = values[..., 0]  # [N, 1] -> [N]
        return self.both_classes(values)

    def both_classes(self, scores: Array) -> Array:
        """Expands probabilities of the positive class to `[..., 2]`."""
        pair = [1 - scores, scores] if self.positive else [scores, 1 - scores]
        return scores.__array_namespace__().stack(pair, axis=-1)


def joined_warnings(warnings: Sequence[str]) -> str:
    """Returns one message for a rule's `warnings`, each of which says that its target is not guaranteed.

    A multi-label rule can warn about many labels, each as "<label name>: <reason>". The message is then the
    first warning in full, and a list of all those labels.
    """
    labels = list(dict.fromkeys(text.partition(": ")[0] for text in warnings))  # Distinct, and in order.
    others = f" In all, {len(labels)} labels have no guarantee: {listed(labels)}." if len(labels) > 1 else ""
    return warnings[0] + others
