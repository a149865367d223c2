"""Streaming metrics in fixed memory."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.errors import UserError
from adacal_jax.metrics import fixed_point
from adacal_jax.metrics.arguments import checked_inputs, positive_int
from adacal_jax.metrics.bins import BINNED, BinSums, equal_width_edges
from adacal_jax.metrics.classwise import class_excess, classwise_error
from adacal_jax.metrics.inputs import Inputs, is_true
from adacal_jax.metrics.measure import auto_sharded, explain
from adacal_jax.metrics.scores import SCORES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CalibrationState:
    """Running totals for computing metrics over a stream of batches in constant memory.

    Create a state with `empty`, add batches with `update`, and get the metrics from `compute`. The state is
    an immutable pytree, so it works inside `jit`, `scan` and `shard_map`.

    Attributes:
      totals: the running sums by name, as 128-bit fixed-point numbers.
      num_classes: the number of classes, or None if only top-1 predictions are known.

    >>> state = CalibrationState.empty(num_classes=2)
    >>> state = state.update([[0.75, 0.25]] * 3, [0, 0, 0]).update([[0.75, 0.25]], [1])
    >>> state.compute()["count"], float(state.compute()["ece"])
    (4, 0.0)
    """

    totals: dict[str, jax.Array]
    num_classes: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls, num_classes: int | None, num_bins: int = 15, classwise: bool = False, classwise_bins: int = 100
    ) -> "CalibrationState":
        """Creates a state with no examples.

        Args:
          num_classes: the number of classes, K. Pass None if only top-1 predictions are known; `update` then
            takes `(confidence, correct)`.
          num_bins: the number of equal-width bins for ECE, its over- and underconfidence parts, and MCE.
          classwise: whether to track classwise ECE too. It takes 32 bytes per class and bin.
          classwise_bins: the number of bins per class for classwise ECE.

        Returns:
          A state whose totals are all zero.
        """
        # Per-bin sums (size, hits and excess confidence), and then scalar sums over all the rows.
        totals = {name: fixed_point.zeros(positive_int(num_bins, "num_bins")) for name in BinSums._fields}
        totals |= {name: fixed_point.zeros() for name in ("rows", "invalid", "accuracy", "top_label_brier")}
        if num_classes is not None:
            num_classes = positive_int(num_classes, "num_classes")
            # "infinite_nll" counts the batches whose NLL is too large for fixed point.
            totals |= {name: fixed_point.zeros() for name in ("nll", "infinite_nll", "brier")}
        if classwise:
            if num_classes is None:
                raise UserError("Classwise ECE needs every class's probability: pass num_classes.")
            totals["classwise"] = fixed_point.zeros(
                num_classes, positive_int(classwise_bins, "classwise_bins")
            )
        return cls(totals, num_classes)

    def update(
        self,
        probs: ArrayLike,
        labels: ArrayLike,
        mask: ArrayLike | None = None,
        from_logits: bool = False,
        *,
        weights: ArrayLike | None = None,
        binary: bool = False,
        ignore_label: int | None = None,
        axis: int = -1,
    ) -> "CalibrationState":
        """Adds a batch of examples.

        An invalid row raises `ValueError`. Under `jit` it is recorded instead, and `compute` later raises the
        error, or returns NaN metrics if it is also under `jit`.

        Args:
          probs: `[..., K]` class probabilities. With `binary`, `[...]` P(positive). Otherwise, if
            `num_classes` is None, `[...]` top-1 confidences.
          labels: `[...]` integer class labels. With top-1 confidences, 1 where the prediction is correct and
            0 elsewhere.
          mask: `[...]` 1 for the examples to include and 0 for those to ignore.
          from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
          weights: `[...]` non-negative sample weights.
          binary: whether `probs` holds P(positive) of a binary classifier. Use a state with two classes.
          ignore_label: a label whose examples are ignored, such as -100 for padding.
          axis: the class axis of `probs`.

        Returns:
          A new state that includes the batch.
        """
        top_label = self.num_classes is None and not binary
        inputs = checked_inputs(
            probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis
        )
        if self.num_classes is not None:
            batch_classes = 2 if binary else inputs.values.shape[-1]
            if batch_classes != self.num_classes:
                raise UserError(
                    f"This state expects {self.num_classes} classes; the batch has {batch_classes}."
                )
        if inputs.labels.size == 0:
            return self
        totals, invalid = _update(self.totals, inputs)
        if is_true(invalid):  # Always False under a JAX transformation.
            raise UserError(explain(inputs))
        return CalibrationState(totals, self.num_classes)

    def merge(self, other: "CalibrationState") -> "CalibrationState":
        """Combines two states.

        Args:
          other: a state that was created with the same arguments to `empty`.

        Returns:
          A new state that includes the examples of both.
        """
        if jax.tree.map(jnp.shape, self) != jax.tree.map(jnp.shape, other):
            raise UserError("Only states with the same num_classes, num_bins and classwise can be merged.")
        return _merge(self, other)

    def psum(self, axis_name: Hashable) -> "CalibrationState":
        """Merges the states along a mapped axis of `shard_map`, `pmap` or `vmap`.

        Args:
          axis_name: the name of the mapped axis.

        Returns:
          The merged state, which is the same at every position along the axis.
        """
        return jax.tree.map(fixed_point.carry, lax.psum(self, axis_name))

    def compute(self) -> dict[str, Any]:
        """Computes the metrics of all the examples added so far.

        If the state is empty or has recorded an invalid row, this raises `ValueError`. Under a JAX
        transformation the metrics are NaN instead.

        Returns:
          A dict of scalars. It always has `accuracy`, `top_label_brier`, `ece`, `overconfidence_error`,
          `underconfidence_error`, `confidence_balance`, `mce` and `count`. It has `nll` and `brier` unless
          `num_classes` is None, and `classwise_ece` if that is tracked. `count` is the number of included
          examples: an exact int, or a float32 under a JAX transformation.
        """
        results, invalid = _compute(self.totals)
        if is_true(invalid):  # Always False under a JAX transformation.
            raise UserError(
                f"{fixed_point.to_int(self.totals['invalid'])} invalid rows were added under jit: NaN, "
                "a label out of range, or logits passed as probabilities. Run update outside jit to debug."
            )
        if not isinstance(invalid, jax.core.Tracer):
            results["count"] = fixed_point.to_int(self.totals["rows"])
            if not results["count"]:
                raise UserError("There are no examples to measure: no unmasked row was added to this state.")
        return results


@jax.jit
def _merge(first: CalibrationState, second: CalibrationState) -> CalibrationState:
    return jax.tree.map(lambda a, b: fixed_point.carry(a + b), first, second)


@jax.jit
def _update(totals: dict[str, jax.Array], inputs: Inputs) -> tuple[dict[str, jax.Array], jax.Array]:
    return auto_sharded(_add_batch, totals, inputs)


def _add_batch(totals: dict[str, jax.Array], inputs: Inputs) -> tuple[dict[str, jax.Array], jax.Array]:
    """Adds a batch to the running `totals`. Returns the new totals, and whether any row was invalid.

    `totals` has a key for each sum that is tracked, so `batch_sums` is built with the same keys. The totals
    are fixed-point numbers, which unlike float32 lose no precision as they grow.
    """
    top = inputs.top()  # Each row's top-1 confidence, correctness, mask and weight.
    by_confidence_bin = BinSums.of(top, equal_width_edges(num_bins=totals["size"].shape[-1]))
    batch_sums = {
        "size": by_confidence_bin.size,  # The number of rows.
        "hits": by_confidence_bin.hits,  # The number of correct predictions.
        "excess": by_confidence_bin.excess,  # The sum of `confidence - correct`.
        "rows": top.num_unmasked,
        "invalid": top.invalid.sum(),
    }
    for name in sorted(SCORES.keys() & totals.keys()):  # Those of accuracy, NLL and Brier that are tracked.
        row_scores = jnp.where(top.mask & ~top.invalid, SCORES[name](inputs, top), 0)
        batch_sums[name] = top.weighted(row_scores).sum()
    if "nll" in totals:  # Fixed point cannot hold infinity, so such batches are counted separately.
        infinite = batch_sums["nll"] >= fixed_point.LARGEST
        batch_sums |= {
            "infinite_nll": infinite.astype(jnp.int32),
            "nll": jnp.where(infinite, 0, batch_sums["nll"]),
        }
    if "classwise" in totals:  # Like "excess", but for every class's probability, `[K, bins]`.
        batch_sums["classwise"] = class_excess(inputs, top, num_bins=totals["classwise"].shape[-1])
    return jax.tree.map(fixed_point.add, totals, batch_sums), top.invalid.any()


@jax.jit
def _compute(exact_totals: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns the metrics by name, and whether an invalid row was added. If so, or if empty, they are NaN."""
    totals = jax.tree.map(fixed_point.to_float, exact_totals)
    sums = BinSums(size=totals["size"], hits=totals["hits"], excess=totals["excess"])
    total_weight = sums.size.sum()
    # Equal-mass bins depend on all the rows at once, so a stream has only the equal-width metrics.
    results = {name: metric.read(sums) for name, metric in BINNED.items() if not metric.equal_mass}
    results |= {name: totals[name] / total_weight for name in SCORES if name in totals}
    if "nll" in totals:  # Fixed point cannot hold infinity, so batches of infinite NLL were only counted.
        results["nll"] = jnp.where(totals["infinite_nll"] > 0, jnp.inf, results["nll"])
    if "classwise" in totals:
        results["classwise_ece"] = classwise_error(totals["classwise"], total_weight)
    invalid = totals["invalid"] > 0
    results = jax.tree.map(lambda value: jnp.where(invalid | (total_weight == 0), jnp.nan, value), results)
    return {"count": totals["rows"], **results}, invalid
