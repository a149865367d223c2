"""Runs a metric under `jit`, and explains what is wrong when its input is invalid."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.metrics.inputs import Inputs, is_true
from adacal_jax.metrics.zero_copy import split_for_zero_copy

T = TypeVar("T")


def auto_sharded(function: Callable[..., T], *args: object) -> T:
    """Returns `function(*args)`, and leaves its partitioning across devices to XLA.

    On a mesh with explicit axes, JAX otherwise requires each operation's output sharding to be unambiguous.
    If an argument is on such a mesh, those axes are automatic during the call, and the result is replicated.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=replicated)(*args)


@functools.partial(jax.jit, static_argnames=("core", "options"))
def _guarded(core: Callable[..., T], inputs: Inputs, args: tuple, options: tuple) -> tuple[T, jax.Array]:
    """Runs the metric function `core` under `jit`. Returns its result, and whether the input is unusable.

    Input is unusable if a row is invalid or all rows are masked. `top.guard` then turns the result to NaN.
    `options` holds `core`'s keywords as `(name, value)` pairs, because a static argument must be hashable.
    """

    def run_core(inputs: Inputs, args: tuple) -> tuple[T, jax.Array]:
        top = inputs.top()  # Each row's top-1 prediction, mask and validity.
        return top.guard(core(inputs, top, *args, **dict(options))), top.is_unusable

    def mean_over_labels(inputs: Inputs, args: tuple) -> tuple[T, jax.Array]:
        per_label, _ = jax.vmap(run_core, in_axes=(-1, None))(inputs, args)  # The labels are the last axis.
        if isinstance(per_label, tuple):  # A named tuple, such as `Reliability` or `Interval`.
            raise UserError("multilabel needs a metric of one number. Pass one column, with binary=True.")
        top = inputs.top()
        # Labels whose metric is NaN, such as an AUROC with no positives, are skipped.
        return top.guard(jax.tree.map(jnp.nanmean, per_label)), top.is_unusable

    return auto_sharded(mean_over_labels if inputs.multilabel else run_core, inputs, args)


def run_metric(core: Callable[..., T], inputs: Inputs, *args: object, **options: object) -> T:
    """Runs a metric's implementation under `jit`, and validates the input.

    Invalid input raises `UserError`. Under a JAX transformation, invalid values make the result NaN instead.

    It returns `core(inputs, top, *args, **options)`, where `top` is `inputs.top()`. `args` are traced.
    `options` are static, so they must be hashable.
    """
    if inputs.labels.size == 0:
        raise UserError("There are no examples to measure: the arrays are empty.")
    # Wrap a large NumPy array of probabilities so that JAX does not copy it. `explain` needs it unwrapped.
    wrapped = (
        dataclasses.replace(inputs, values=split_for_zero_copy(inputs.values))
        if inputs.form == "probs"
        else inputs
    )
    result, invalid = _guarded(core, wrapped, args, tuple(options.items()))
    if is_true(invalid):  # Always False under a JAX transformation.
        raise UserError(explain(inputs))
    return result


def explain(inputs: Inputs) -> str:
    """Returns an error message that says what is wrong with the first invalid row."""
    # An array that is sharded across several hosts cannot be fetched to find the row.
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(inputs)):
        return "The input has NaN, a label out of range, rows that are not probabilities, or no unmasked row."
    inputs = jax.device_get(inputs)
    invalid = np.asarray(inputs.top().invalid)
    if not invalid.any():
        return "There are no examples to measure: every row is masked, ignored or has weight 0."
    # `invalid` is flat. Find the first invalid row's position in the shape that the caller passed.
    index = tuple(int(i) for i in np.unravel_index(invalid.argmax(), inputs.labels.shape))
    where = f"Row {index[0] if len(index) == 1 else index} ({invalid.sum()} of {invalid.size} are invalid)"
    row = np.asarray(inputs.values[index], np.float64)
    label = float(inputs.labels[index])
    if inputs.mask is not None and inputs.mask[index] != 1:
        return f"{where} has mask {inputs.mask[index]}. It must be 0 or 1; for weights use weights=."
    if inputs.weights is not None and not 0 <= inputs.weights[index] < np.inf:
        return f"{where} has weight {inputs.weights[index]:g}. Weights must be finite and non-negative."
    if np.isnan(row).any():
        return f"{where} contains NaN. Fix it, or exclude it with mask=."
    if inputs.is_binary:
        return (
            f"{where} has score {row:g} and label {label:g}. Labels must be 0 or 1, "
            "and scores must be in [0, 1] unless from_logits=True."
        )
    if inputs.form == "top_label":
        return (
            f"{where} has confidence {row:g} and correctness {label:g}. "
            "Confidence must be in [0, 1], and correctness must be 0 or 1."
        )
    if not (label.is_integer() and 0 <= label < row.size):
        return (
            f"{where} has label {label:g}, which is out of range: labels must be whole numbers "
            f"from 0 to {row.size - 1}. Exclude padding with ignore_label= or mask=."
        )
    if inputs.form == "logits":
        return f"{where} has a logit of +inf, or no finite logit."
    return (
        f"{where} is not a probability distribution: it ranges from {row.min():.4g} to {row.max():.4g} "
        f"and sums to {row.sum():.4g}. For logits pass from_logits=True."
    )
