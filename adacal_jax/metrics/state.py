"""Streaming metrics in fixed memory."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.errors import UserError
from adacal_jax.metrics import wide
from adacal_jax.metrics.bins import BinSums, equal_width_edges
from adacal_jax.metrics.classwise import class_excess, classwise_error
from adacal_jax.metrics.inputs import Inputs, auto_sharded, explain, is_true, positive_int, prepare
from adacal_jax.metrics.scores import SCORES
from adacal_jax.metrics.top_label import BINNED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CalibrationState:
    """Totals that batches are added to, in `jit`, `scan` or `shard_map`. Start from `empty`.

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
        """A state that has seen nothing.

        Args:
          num_classes: K; or None for top-1-only data, when `update` takes (confidence, correct).
          num_bins: bins of ECE, its parts and MCE.
          classwise: also keep classwise ECE, for 24 bytes a class and bin.
          classwise_bins: bins of classwise ECE.
        """
        totals = {name: wide.zeros(positive_int(num_bins, "num_bins")) for name in BinSums._fields}
        totals |= {name: wide.zeros() for name in ("invalid", "top_label_brier")}
        if num_classes is not None:
            num_classes = positive_int(num_classes, "num_classes")
            totals |= {name: wide.zeros() for name in ("nll", "infinite_nll", "brier")}
        if classwise:
            if num_classes is None:
                raise UserError("Classwise ECE needs every class's probability: give num_classes.")
            totals["classwise"] = wide.zeros(num_classes, positive_int(classwise_bins, "classwise_bins"))
        return cls(totals, num_classes)

    def update(
        self, probs: Any, labels: Any, mask: Any = None, from_logits: bool = False
    ) -> "CalibrationState":
        """The state with one more batch. Under `jit`, an invalid row makes every later result NaN."""
        inputs = prepare(probs, labels, mask, from_logits, top_label=self.num_classes is None)
        if self.num_classes not in (None, inputs.values.shape[-1] if inputs.values.ndim else None):
            raise UserError(f"This state is for {self.num_classes} classes, not {inputs.values.shape[-1]}.")
        if inputs.labels.size == 0:
            return self
        totals, invalid = _update(self.totals, inputs)
        if is_true(invalid):
            raise UserError(explain(inputs))
        return CalibrationState(totals, self.num_classes)

    def merge(self, other: "CalibrationState") -> "CalibrationState":
        """The state that has seen the examples of both."""
        if jax.tree.map(jnp.shape, self) != jax.tree.map(jnp.shape, other):
            raise UserError("Only states with the same num_classes, num_bins and classwise can be merged.")
        return _merge(self, other)

    def psum(self, axis_name: Hashable) -> "CalibrationState":
        """The merge of all states along an axis of `shard_map`, `pmap` or `vmap`."""
        return jax.tree.map(wide.carry, lax.psum(self, axis_name))

    def compute(self) -> dict[str, Any]:
        """The metrics by name, and `count`: an exact int, or a float32 under a transformation."""
        results, invalid = _compute(self.totals)
        if is_true(invalid):
            raise UserError(
                f"{wide.to_int(self.totals['invalid'])} invalid rows were added under jit: NaN, a label out "
                "of range, or logits passed as probabilities. Call update outside jit to see which."
            )
        if not isinstance(invalid, jax.core.Tracer):
            results["count"] = wide.to_int(self.totals["size"].sum(1))
            if not results["count"]:
                raise UserError("There are no examples to measure: this state is empty, or all was masked.")
        return results


@jax.jit
def _merge(first: CalibrationState, second: CalibrationState) -> CalibrationState:
    return jax.tree.map(lambda a, b: wide.carry(a + b), first, second)


@jax.jit
def _update(totals: dict[str, jax.Array], inputs: Inputs) -> tuple[dict[str, jax.Array], jax.Array]:
    return auto_sharded(_added, totals, inputs)


def _added(totals: dict[str, jax.Array], inputs: Inputs) -> tuple[dict[str, jax.Array], jax.Array]:
    top = inputs.top()
    batch = BinSums.of(top, equal_width_edges(totals["size"].shape[1]))._asdict()
    batch["invalid"] = top.invalid.sum()
    for name in sorted(SCORES.keys() & totals.keys()):
        batch[name] = jnp.where(top.mask & ~top.invalid, SCORES[name](inputs, top), 0).sum()
    if "nll" in totals:
        infinite = batch["nll"] >= wide.LARGEST
        batch |= {"infinite_nll": infinite.astype(jnp.int32), "nll": jnp.where(infinite, 0, batch["nll"])}
    if "classwise" in totals:
        batch["classwise"] = class_excess(inputs, top, totals["classwise"].shape[2])
    return jax.tree.map(wide.add, totals, batch), top.invalid.any()


@jax.jit
def _compute(wide_totals: dict[str, jax.Array]) -> tuple[dict[str, Any], jax.Array]:
    totals = jax.tree.map(wide.to_float, wide_totals)
    sums = BinSums(*(totals[name] for name in BinSums._fields))
    count = sums.size.sum()
    results = {name: read(sums) for name, (read, equal_mass) in BINNED.items() if not equal_mass}
    results |= {name: totals[name] / count for name in SCORES if name in totals}
    results["accuracy"] = sums.hits.sum() / count
    if "nll" in totals:
        results["nll"] = jnp.where(totals["infinite_nll"] > 0, jnp.inf, results["nll"])
    if "classwise" in totals:
        results["classwise_ece"] = classwise_error(totals["classwise"], count)
    invalid = totals["invalid"] > 0
    results = jax.tree.map(lambda x: jnp.where(invalid | (count == 0), jnp.nan, x), results)
    return {"count": count, **results}, invalid
