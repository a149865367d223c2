"""An array type that records what is done to it, so that one formula serves NumPy, JAX, SQL and ONNX.

The first axis is always the rows, and has length 1 here. SQL has no portable infinity, and its engines raise
on log(0) and on underflow, so the graph uses `HUGE` for infinity and guards `log` and `exp`.
"""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

HUGE = 1e30
_UNDERFLOW = -300.0  # The exponential of anything lower is taken as 0.
_ELEMENTWISE: dict[str, Callable] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": np.abs,
    "floor": np.floor,
    "exp": np.exp,
    "log": np.log,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "where": np.where,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "isnan": np.isnan,
}
_NEUTRAL = {"add": 0, "multiply": 1, "minimum": math.inf}


def _elementwise(op: str, *operands: Any) -> Any:
    """Records the operation `op` as a node. If no operand is a node, it just computes the result."""
    if not any(isinstance(x, Node) for x in operands):
        return _ELEMENTWISE[op](*operands)
    if op in _NEUTRAL:  # Leave out what changes nothing, such as `x + 0` or `1 * x`.
        for node, other in (operands, operands[::-1]):  # Both orders of the two operands.
            if isinstance(other, int | float) and other == _NEUTRAL[op]:
                return node
    inputs = tuple(x if isinstance(x, Node) else _constant(x) for x in operands)
    return Node(op, inputs, shape=np.broadcast_shapes(*(x.shape for x in inputs)))


def _constant(value: object) -> "Node":
    array = np.asarray(value)
    # Infinity is clipped to a finite number, which SQL can spell.
    array = array if array.dtype == bool else array.astype(np.float64).clip(-1e300, 1e300)
    return Node("constant", inputs=(), shape=array.shape, data=array)


def _operator(op: str, swapped: bool = False) -> Callable[..., "Node"]:
    """Returns a `Node` method such as `__sub__` or, with the operands `swapped`, `__rsub__`."""
    return lambda *operands: _elementwise(op, *(operands[::-1] if swapped else operands))


def _rearranged(nodes: Sequence["Node"], arrange: Callable[[list[np.ndarray]], np.ndarray]) -> "Node":
    """Records indexing, stacking or reshaping, by applying `arrange` to the positions of the values.

    The values of all `nodes` are numbered in turn. `arrange` gets those numbers, as one array in each node's
    shape, so its result says which value goes where. For two nodes of shape `(1, 2)` it gets `[[0, 1]]` and
    `[[2, 3]]`, and concatenating them gives `[[0, 1, 2, 3]]`.
    """
    starts = np.cumsum([0, *(math.prod(node.shape) for node in nodes)])
    positions = arrange(
        [np.arange(starts[i], starts[i + 1]).reshape(node.shape) for i, node in enumerate(nodes)]
    )
    return Node("gather", tuple(nodes), shape=positions.shape, data=positions)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation of the graph, which behaves like the float64 or bool array that it computes.

    Attributes:
      op: an elementwise operation; "sum", "max" or "min" over the last axis; or one that has `data`.
      data: for "constant" its value; for "matmul" the matrix; for "take" the table; for "gather" the
        positions in the flattened, concatenated inputs; for "numbers" and "category" an `InputSpec`.
    """

    op: str
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    data: Any = None

    __array_ufunc__ = None  # Makes `ndarray + node` call `Node.__radd__`.
    dtype = np.dtype(np.float64)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__, __or__, __invert__ = _operator("and"), _operator("or"), _operator("not")
    __truediv__, __neg__, __abs__ = _operator("divide"), _operator("negative"), _operator("abs")

    def __array_namespace__(self) -> types.SimpleNamespace:
        return xp

    def __bool__(self) -> bool:
        raise TypeError("A formula that is exported cannot branch on its data. Use xp.where.")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "Node":
        return _rearranged([self], lambda positions: positions[0][index])

    def __matmul__(self, matrix: np.ndarray) -> "Node":
        return Node(
            "matmul",
            inputs=(self,),
            shape=(*self.shape[:-1], matrix.shape[1]),
            data=np.asarray(matrix, np.float64),
        )

    def _reduced(self, op: str, axis: int, keepdims: bool = False) -> "Node":
        assert axis == -1, "Only the last axis can be reduced."
        node = Node(op, inputs=(self,), shape=self.shape[:-1])
        return node[..., None] if keepdims else node

    sum = functools.partialmethod(_reduced, "sum")
    max = functools.partialmethod(_reduced, "max")
    min = functools.partialmethod(_reduced, "min")

    def any(self, axis: int) -> "Node":
        return where(self, 1, 0).max(axis) > 0

    def argmax(self, axis: int) -> "Node":
        count = self.shape[-1]
        # The lowest index that holds the maximum, so a tie goes to the first, as in NumPy.
        return where(self >= self.max(axis, keepdims=True), np.arange(count), count - 1).min(axis)


where, maximum, minimum = (functools.partial(_elementwise, op) for op in ("where", "maximum", "minimum"))


def _exp(x: Any) -> Any:
    # SQL engines raise on underflow.
    return where(x < _UNDERFLOW, 0, _elementwise("exp", x))


def _log(x: Any) -> Any:
    # SQL engines raise on log(0), and have no portable -inf.
    return where(x > 0, _elementwise("log", x), -HUGE)


def _take(table: np.ndarray, index: Node, axis: int = 0) -> Node:
    # Records `table[index]`. Only axis 0 is supported: `axis` is there to match the array API.
    return Node(
        "take", inputs=(index,), shape=(*index.shape, *table.shape[1:]), data=np.asarray(table, np.float64)
    )


# The part of the array API that the calibrators and the decision rules use.
xp = types.SimpleNamespace(
    nan=math.nan,
    asarray=np.asarray,
    broadcast_to=np.broadcast_to,
    cumsum=np.cumsum,
    abs=abs,
    floor=functools.partial(_elementwise, "floor"),
    where=where,
    maximum=maximum,
    minimum=minimum,
    exp=_exp,
    log=_log,
    take=_take,
    log1p=lambda x: _log(1 + x),
    expm1=lambda x: where(abs(x) < 1e-5, x * (1 + x / 2), _exp(x) - 1),  # A Taylor series near 0.
    clip=lambda x, low, high: minimum(maximum(x, low), high),
    sign=lambda x: where(x < 0, -1, where(x > 0, 1, 0)),
    isnan=functools.partial(_elementwise, "isnan"),
    isinf=lambda x: abs(x) > 1e29,
    isfinite=lambda x: abs(x) <= 1e29,
    matmul=lambda x, matrix, precision=None: x @ matrix,
    searchsorted=lambda knots, x: where(x[..., None] > np.asarray(knots), 1, 0).sum(-1),
    concat=lambda nodes, axis: _rearranged(nodes, lambda positions: np.concatenate(positions, axis)),
    stack=lambda nodes, axis: _rearranged(nodes, lambda positions: np.stack(positions, axis)),
)


class InputSpec(NamedTuple):
    """An input of the graph.

    Attributes:
      name: its name in an ONNX model.
      columns: its columns in a SQL table.
      index_by_text: for a column of categories, the category index that each spelling stands for.
      unknown_index: the index of any other text.
    """

    name: str
    columns: Sequence[str]
    index_by_text: Mapping[str, int] = {}
    unknown_index: int = 0


class Output(NamedTuple):
    """An output of the graph.

    Attributes:
      name: its name in an ONNX model.
      columns: its columns in the result of a SQL query.
      kind: "number", "bool", "class_name" (`node` indexes `names`) or "label_list" (`node` says which of
        them apply).
    """

    name: str
    columns: Sequence[str]
    node: Node
    kind: str = "number"
    names: Sequence[str] = ()
