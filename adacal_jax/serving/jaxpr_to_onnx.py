"""Translates a JAX function to ONNX, one primitive at a time, so that no network is written twice.

To support another primitive, add it to `_PAIRS` or `_FORMULAS`, or write an `_op_` method.
bfloat16 runs as float32.
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from adacal_jax.errors import UserError
from adacal_jax.posthoc.export.onnx_model import Builder, TensorProto, helper

# Each primitive that is one ONNX operator, as PRIMITIVE:OPERATOR.
_PAIRS = """add:Add add_any:Add sub:Sub mul:Mul div:Div max:Max min:Min pow:Pow neg:Neg abs:Abs sign:Sign
exp:Exp log:Log tanh:Tanh sin:Sin cos:Cos erf:Erf logistic:Sigmoid sqrt:Sqrt floor:Floor ceil:Ceil eq:Equal
lt:Less le:LessOrEqual gt:Greater ge:GreaterOrEqual and:And or:Or not:Not copy:Identity name:Identity
stop_gradient:Identity sharding_constraint:Identity device_put:Identity"""
_OPERATORS = dict(pair.split(":") for pair in _PAIRS.split())
# Primitives that are short formulas of others.
_FORMULAS: dict[str, Callable] = {
    "square": lambda x, **_: x * x,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "erfc": lambda x: 1 - jax.lax.erf(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "ne": lambda x, y: ~(x == y),  # noqa: SIM201
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "integer_pow": lambda x, y: math.prod([x if y > 0 else 1 / x] * abs(y)),
    "stack": lambda *xs, axis: jax.lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "unstack": lambda x, axis: [jax.lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])],
    "split": lambda x, sizes, axis: [
        jax.lax.slice_in_dim(x, sum(sizes[:k]), sum(sizes[: k + 1]), axis=axis) for k in range(len(sizes))
    ],
    "reduce_and": lambda x, axes, **_: x.astype(np.int32).min(axes) > 0,
    "reduce_or": lambda x, axes, **_: x.astype(np.int32).max(axes) > 0,
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
# Primitives that only wrap another jaxpr, which is inlined.
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


def _onnx_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _onnx_pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Reorders JAX's `[(low0, high0), (low1, high1)]` to ONNX's `[low0, low1, high0, high1]`."""
    return [int(low) for low, _ in padding] + [int(high) for _, high in padding]


def _unsupported(what: str) -> UserError:
    return UserError(
        f"The network uses the JAX operation {what}, which has no ONNX translation. Export to .jax."
    )


class NetworkBuilder(Builder):
    """Builds an ONNX graph from the equations of a jaxpr.

    A value is the name of an ONNX tensor (a `str`), or an array if it does not depend on the inputs.
    `add(operator, *inputs, **attributes)` adds a node, and returns the name of its result. `constant` does so
    for an array, and `_int_vector` for a list of sizes, which may be symbolic.

    The method `_op_NAME` translates a primitive. It takes its equation, its operands and its parameters.
    """

    def add_function(self, function: Callable, argument: jax.ShapeDtypeStruct) -> tuple:
        """Adds the operators of `function`, whose one argument becomes the model's input, named "inputs".

        Returns the tuple that `function` does, with each array replaced by the name of its ONNX tensor.
        """
        shape = [size if isinstance(size, int) else str(size) for size in argument.shape]
        element_type = helper.np_dtype_to_tensor_dtype(argument.dtype)
        self.inputs.append(helper.make_tensor_value_info("inputs", element_type, shape))
        self._symbolic_sizes = {  # Each size such as "rows" is read from the input at run time.
            size: self.add("Shape", "inputs", start=axis, end=axis + 1)
            for axis, size in enumerate(shape)
            if isinstance(size, str)
        }
        jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        tensor_names = [self._tensor_name(result) for result in self._translate_jaxpr(jaxpr, ["inputs"])]
        return jax.tree.unflatten(jax.tree.structure(result_shapes), tensor_names)

    def _tensor_name(self, value: Any) -> str:
        """Returns the name of the ONNX tensor for a value. An array is first added as a constant."""
        return value if isinstance(value, str) else self.constant(np.asarray(value, _onnx_dtype(value.dtype)))

    def _int_vector(self, values: Sequence[Any]) -> str:
        """Adds an int64 vector of sizes to the graph, and returns its name.

        A symbolic size such as `2*rows` is parsed, and becomes operators that compute it at run time.
        """

        def evaluate(node: ast.expr) -> str:  # Adds the operators that compute one size.
            if isinstance(node, ast.Name):
                return self._symbolic_sizes[node.id]
            if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
                return self.add(_ARITHMETIC[type(node.op)], evaluate(node.left), evaluate(node.right))
            if isinstance(node, ast.Call):  # Such as `mod(rows, 3)`.
                raise _unsupported(ast.unparse(node))
            return self.constant(np.array([ast.literal_eval(node)], np.int64))

        if not any(map(jax.export.is_symbolic_dim, values)):
            return self.constant(np.array(values, np.int64))
        # JAX prints a symbolic size as Python, apart from ^ for a power.
        trees = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in values)
        return self.add("Concat", *map(evaluate, trees), axis=0)

    def _translate_jaxpr(self, function: Any, operands: Sequence[Any]) -> list[Any]:
        """Translates each equation of a jaxpr, closed or not, applied to `operands`. Returns its results."""
        # A closed jaxpr wraps a plain one, and carries the values of its constants.
        jaxpr = getattr(function, "jaxpr", function)
        arguments = [*getattr(function, "consts", ()), *operands]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(variable: Any) -> Any:
            return (
                np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
                if isinstance(variable, core.Literal)
                else values[variable]
            )

        for equation in jaxpr.eqns:
            results = self._translate(equation, list(map(read, equation.invars)))
            values.update(
                zip(equation.outvars, results if isinstance(results, list) else [results], strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _translate(self, equation: Any, operands: list[Any]) -> Any:
        """Adds the operators for one equation. Returns its value, or a list if it has several results."""
        primitive, params = equation.primitive.name, equation.params
        if primitive in _CALLS:  # Such as `jit`: inline the function that it wraps.
            return self._translate_jaxpr(params.get("jaxpr") or params["call_jaxpr"], operands)
        output_sizes = [size for variable in equation.outvars for size in variable.aval.shape]
        # What depends on neither the inputs nor their sizes is computed here, once (constant folding).
        # A `str` operand names a run-time tensor. `dim_as_value` has no operands, but reads an input's size.
        is_constant = (
            not any(isinstance(operand, str) for operand in operands) and primitive != "dim_as_value"
        )
        if is_constant and not any(map(jax.export.is_symbolic_dim, output_sizes)):
            return equation.primitive.bind(*operands, **params)
        if primitive in _FORMULAS:  # Rewrite it in simpler primitives, as square(x) = x * x.
            shapes = [
                jax.ShapeDtypeStruct(operand.aval.shape, operand.aval.dtype) for operand in equation.invars
            ]
            return self._translate_jaxpr(
                jax.make_jaxpr(functools.partial(_FORMULAS[primitive], **params))(*shapes), operands
            )
        tensors = list(map(self._tensor_name, operands))
        if primitive in _OPERATORS:  # It is exactly one ONNX operator.
            return self.add(_OPERATORS[primitive], *tensors)
        if primitive in _REDUCTIONS:
            return self.add(
                _REDUCTIONS[primitive],
                *tensors,
                self._int_vector(params["axes"]),
                keepdims=0,
                noop_with_empty_axes=1,
            )
        if primitive == "squeeze" or (primitive == "reshape" and params["dimensions"] is None):
            return self.add("Reshape", *tensors, self._int_vector(output_sizes))
        if (method := getattr(self, f"_op_{primitive}", None)) is None:
            raise _unsupported(primitive)
        return method(equation, *tensors, **params)

    def _op_convert_element_type(self, equation: Any, x: str, **_: Any) -> str:
        return self.add(
            "Cast", x, to=helper.np_dtype_to_tensor_dtype(_onnx_dtype(equation.outvars[0].aval.dtype))
        )

    def _op_dim_as_value(self, equation: Any, dim: Any) -> str:
        return self._op_convert_element_type(equation, self.add("Squeeze", self._int_vector([dim])))

    def _op_select_n(self, equation: Any, which: str, if_false: str, if_true: str, *more: str) -> str:
        if more or equation.invars[0].aval.dtype != bool:
            raise _unsupported("select_n")
        return self.add("Where", which, if_true, if_false)

    def _op_broadcast_in_dim(
        self, equation: Any, x: str, shape: tuple, broadcast_dimensions: tuple, **_: Any
    ) -> str:
        # ONNX's Expand broadcasts as NumPy does, so first give each new axis a size of 1.
        sizes = dict(zip(broadcast_dimensions, equation.invars[0].aval.shape, strict=True))
        aligned_shape = [sizes.get(axis, 1) for axis in range(len(shape))]
        x = self.add("Reshape", x, self._int_vector(aligned_shape))
        return x if tuple(aligned_shape) == tuple(shape) else self.add("Expand", x, self._int_vector(shape))

    def _op_iota(self, equation: Any, shape: tuple, dimension: int, **_: Any) -> str:
        # Count 0, 1, 2, ... along `dimension`, and broadcast that over the other axes.
        end = self.add("Squeeze", self._int_vector([shape[dimension]]))  # Range takes scalars, not vectors.
        steps = self.add("Range", self.constant(np.int64(0)), end, self.constant(np.int64(1)))
        steps = self.add(
            "Reshape", steps, self._int_vector([-1 if k == dimension else 1 for k in range(len(shape))])
        )
        # Range gave int64. Cast that to the dtype of the equation's result.
        return self._op_convert_element_type(equation, self.add("Expand", steps, self._int_vector(shape)))

    def _op_transpose(self, equation: Any, x: str, permutation: Sequence[int]) -> str:
        return self.add("Transpose", x, perm=list(map(int, permutation)))

    def _op_concatenate(self, equation: Any, *parts: str, dimension: int) -> str:
        return self.add("Concat", *parts, axis=dimension)

    def _op_slice(
        self, equation: Any, x: str, start_indices: tuple, limit_indices: tuple, strides: Any
    ) -> str:
        axes = range(len(start_indices))
        # Slice takes vectors of starts, ends, axes and steps. JAX's `strides` is None if all are 1.
        return self.add(
            "Slice",
            x,
            *map(self._int_vector, (start_indices, limit_indices, axes, strides or [1] * len(axes))),
        )

    def _op_dynamic_slice(self, equation: Any, x: str, *starts: str, slice_sizes: tuple) -> str:
        one_element, sizes = self._int_vector([1]), self._int_vector(slice_sizes)
        # JAX has a scalar start for each axis, and ONNX one int64 vector of them all.
        start_vectors = [self.add("Reshape", index, one_element) for index in starts]
        start = self.add("Cast", self.add("Concat", *start_vectors, axis=0), to=TensorProto.INT64)
        # As in JAX, the start is clamped so that the whole slice lies within `x`.
        max_start = self.add("Sub", self.add("Shape", x), sizes)
        start = self.add("Min", self.add("Max", start, self._int_vector([0])), max_start)
        return self.add("Slice", x, start, self.add("Add", start, sizes))

    def _op_rev(self, equation: Any, x: str, dimensions: tuple) -> str:
        # Like x[::-1] on each axis. Slice takes starts, ends, axes and steps, and clamps the ends.
        backwards, before_start = [-1] * len(dimensions), [-(2**62)] * len(dimensions)
        return self.add("Slice", x, *map(self._int_vector, (backwards, before_start, dimensions, backwards)))

    def _op_pad(self, equation: Any, x: str, value: str, padding_config: tuple) -> str:
        low, high, interior = zip(*padding_config, strict=True)
        if any(interior):
            raise _unsupported("pad, with interior padding")
        return self.add("Pad", x, self._int_vector([*low, *high]), value)

    def _op_gather(
        self, equation: Any, x: str, indices: str, dimension_numbers: Any, slice_sizes: tuple, **_: Any
    ) -> str:
        """Translates two kinds of indexing, `x[i : i + n]` and `embeddings[ids]`, and refuses the others.

        For each lookup, JAX's gather cuts a block of shape `slice_sizes` out of `x`. `indices` holds where
        the blocks start on the indexed axes, as `[*lookup_shape, len(indexed_axes)]`.
        """
        x_shape, lookup_shape = equation.invars[0].aval.shape, equation.invars[1].aval.shape[:-1]
        indexed_axes, result_shape = dimension_numbers.start_index_map, equation.outvars[0].aval.shape
        if lookup_shape == ():  # One block, `x[i : i + n]`. ONNX's Slice takes (data, starts, ends, axes).
            start = self.add("Cast", indices, to=TensorProto.INT64)
            end = self.add("Add", start, self._int_vector([slice_sizes[k] for k in indexed_axes]))
            x = self.add("Slice", x, start, end, self._int_vector(indexed_axes))
            # On the axes that are not indexed, the block is `[0:size]`.
            x = self.add("Slice", x, self._int_vector([0] * len(x_shape)), self._int_vector(slice_sizes))
            return self.add("Reshape", x, self._int_vector(result_shape))
        # `embeddings[ids]`. ONNX's Gather is `np.take`: it replaces one axis of `x` by the lookups' axes.
        axis = indexed_axes[0]
        take_shape = (*x_shape[:axis], *lookup_shape, *x_shape[axis + 1 :])
        # JAX's `offset_dims` are the result's axes that come from `x`: all before and after the lookups'.
        axes_from_x = (*range(axis), *range(axis + len(lookup_shape), len(take_shape)))
        if (
            len(indexed_axes) > 1
            or result_shape != take_shape
            or dimension_numbers.offset_dims != axes_from_x
        ):
            raise _unsupported("gather, in this form")
        return self.add("Gather", x, self.add("Reshape", indices, self._int_vector(lookup_shape)), axis=axis)

    def _op_dot_general(self, equation: Any, x: str, y: str, dimension_numbers: tuple, **_: Any) -> str:
        """Translates a tensor contraction to one MatMul, which is faster than Einsum.

        It computes `[*batch, x_free, summed] @ [*batch, summed, y_free]`, and reshapes that to the result.
        """

        def as_matrices(value: str, shape: tuple, batch: Sequence, rows: Sequence, columns: Sequence) -> str:
            """Returns `[*batch, rows, columns]`: the axes `rows` are merged into one, as are `columns`."""
            value = self._op_transpose(equation, value, [*batch, *rows, *columns])
            merged_sizes = [math.prod(shape[axis] for axis in axes) for axes in (rows, columns)]
            return self.add(
                "Reshape",
                self._op_convert_element_type(equation, value),
                self._int_vector([shape[axis] for axis in batch] + merged_sizes),
            )

        (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers  # Each is a tuple of axes.
        x_shape, y_shape = (operand.aval.shape for operand in equation.invars)
        x_free = [axis for axis in range(len(x_shape)) if axis not in (*x_summed, *x_batch)]
        y_free = [axis for axis in range(len(y_shape)) if axis not in (*y_summed, *y_batch)]
        product = self.add(
            "MatMul",
            as_matrices(x, x_shape, x_batch, rows=x_free, columns=x_summed),
            as_matrices(y, y_shape, y_batch, rows=y_summed, columns=y_free),
        )
        return self.add("Reshape", product, self._int_vector(equation.outvars[0].aval.shape))

    def _op_conv_general_dilated(
        self, equation: Any, x: str, kernel: str, dimension_numbers: Any, **params: Any
    ) -> str:
        if max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
            raise _unsupported("conv_transpose")
        # ONNX has one layout, channels first, so the operands are transposed to it and the result back.
        feature_maps = self.add(
            "Conv",
            self._op_transpose(equation, x, dimension_numbers.lhs_spec),
            self._op_transpose(equation, kernel, dimension_numbers.rhs_spec),
            strides=params["window_strides"],
            pads=_onnx_pads(params["padding"]),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        # Each `_spec` is the permutation to that layout, and `argsort` inverts a permutation.
        return self._op_transpose(equation, feature_maps, np.argsort(dimension_numbers.out_spec).tolist())

    def _pooled(self, equation: Any, operator: str, x: str, **attributes: Any) -> str:
        """Pools channels-last feature maps with the ONNX `operator`, which needs the channels first."""
        params = equation.params
        # Each has an entry per axis: (batch, *spatial, channels).
        window, strides = params["window_dimensions"], params["window_strides"]
        pools_batch_or_channels = max(window[0], window[-1], strides[0], strides[-1]) > 1
        if pools_batch_or_channels or max(*params["base_dilation"], *params["window_dilation"]) > 1:
            raise _unsupported(f"{equation.primitive.name}, except on channels-last maps")
        channels_first = [0, len(window) - 1, *range(1, len(window) - 1)]
        pooled = self.add(
            operator,
            self._op_transpose(equation, x, channels_first),
            kernel_shape=window[1:-1],
            strides=strides[1:-1],
            pads=_onnx_pads(params["padding"][1:-1]),
            **attributes,
        )
        return self._op_transpose(equation, pooled, np.argsort(channels_first).tolist())  # Channels last.

    def _op_reduce_window_max(self, equation: Any, x: str, **_: Any) -> str:
        return self._pooled(equation, "MaxPool", x)

    def _op_reduce_window_sum(self, equation: Any, x: str, window_dimensions: tuple, **_: Any) -> str:
        # ONNX has no sum pooling, so multiply the mean by the window's size.
        mean = self._pooled(equation, "AveragePool", x, count_include_pad=1)
        return self.add("Mul", mean, self.constant(np.float32(math.prod(window_dimensions))))
