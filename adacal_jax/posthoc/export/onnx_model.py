"""Writes a graph as an ONNX model of standard operators, in float64."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.extras import needs_extra
from adacal_jax.posthoc.export.graph import Node, Output

with needs_extra("onnx", "onnx"):
    import onnx
    from onnx import TensorProto, helper, numpy_helper

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "abs": "Abs",
    "floor": "Floor",
    "exp": "Exp",
    "log": "Log",
    "maximum": "Max",
    "minimum": "Min",
    "where": "Where",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "isnan": "IsNaN",
}
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
_OUTPUT_TYPES = {
    "number": TensorProto.DOUBLE,
    "bool": TensorProto.BOOL,
    "class_name": TensorProto.STRING,
    "label_list": TensorProto.BOOL,
}


class Builder:
    """Collects the operators of an ONNX model. A method that adds a value returns its name."""

    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: object) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"_constant{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, operator: str, *inputs: str, name: str = "", domain: str = "", **attributes: object) -> str:
        """Adds one ONNX operator, such as "Add", on the named inputs. Its result may be given a `name`."""
        name = name or f"_value{len(self.nodes)}"
        self.nodes.append(
            # The None defaults are spelled out, so that mypy does not match `attributes` to them.
            helper.make_node(
                operator,
                inputs,
                outputs=[name],
                name=None,
                doc_string=None,
                domain=domain,
                overload=None,
                **attributes,
            )
        )
        return name

    def take(self, table: np.ndarray, index: str) -> str:
        return self.add("Gather", self.constant(table), self.add("Cast", index, to=TensorProto.INT64))

    def add_input(self, node: Node) -> str:
        """Declares a float or string input of the model, and returns the name of its float64 value.

        A string is converted to the index of its category.
        """
        spec = node.data
        is_text = node.op == "category"
        dtype = TensorProto.STRING if is_text else TensorProto.DOUBLE
        self.inputs.append(helper.make_tensor_value_info(spec.name, dtype, ["rows", *node.shape[1:]]))
        if not is_text:
            return spec.name
        indices = self.add(
            "LabelEncoder",
            spec.name,
            domain="ai.onnx.ml",
            keys_strings=list(spec.index_by_text),
            values_int64s=list(spec.index_by_text.values()),
            default_int64=spec.unknown_index,
        )
        return self.add("Cast", indices, to=TensorProto.DOUBLE)

    def emit(self, node: Node, inputs: list[str]) -> str:
        """Adds the operators that compute `node` from the named inputs, and returns the result's name.

        `node.data` is a constant's value, the matrix of "matmul", the table of "take", or the positions of
        "gather".
        """
        if node.op in ("numbers", "category"):
            return self.add_input(node)
        if node.op == "constant":
            return self.constant(node.data)
        if node.op == "matmul":
            return self.add("MatMul", inputs[0], self.constant(node.data))
        if node.op == "take":
            return self.take(node.data, inputs[0])
        if node.op in _REDUCTIONS:
            # The input has one axis more than the result, so `node.ndim` is its last.
            return self.add(_REDUCTIONS[node.op], inputs[0], self.constant([node.ndim]), keepdims=0)
        if node.op in _OPERATORS:
            return self.add(_OPERATORS[node.op], *inputs)
        # A "gather": flatten each input to `[rows, values]`, join them, and pick positions in each row.
        flattened = [
            self.add("Reshape", name, self.constant([-1, math.prod(operand.shape)]))
            for name, operand in zip(inputs, node.inputs, strict=True)
        ]
        # The positions were traced on a single row, and `[0]` drops that axis.
        return self.add("Gather", self.add("Concat", *flattened, axis=1), self.constant(node.data[0]), axis=1)

    def add_formula(self, outputs: Sequence[Output], scores: str | None = None) -> list[str]:
        """Adds the operators that compute `outputs`, and returns the names of their results.

        `scores` names a value of the model to read the scores from, such as a network's logits. By default,
        they are a new input.
        """

        @functools.cache  # A node that several others read is added once.
        def add_node(node: Node) -> str:
            if scores and node.op == "numbers":  # The graph's numeric input.
                return self.add("Cast", scores, to=TensorProto.DOUBLE)
            return self.emit(node, list(map(add_node, node.inputs)))

        return [add_node(output.node) for output in outputs]

    def add_output(self, output: Output, value: str) -> None:
        """Makes the named `value` an output of the model. A class index becomes the class's name."""
        if output.kind == "class_name":
            value = self.take(np.array([*output.names, ""], object), value)  # "" is for an invalid row.
        self.add("Identity", value, name=output.name)
        shape: list[str | int] = ["rows", *output.node.shape[1:]]
        self.outputs.append(helper.make_tensor_value_info(output.name, _OUTPUT_TYPES[output.kind], shape))

    def serialized(self, **metadata: str) -> bytes:
        """Returns the model, which takes any number of rows."""
        inputs = sorted(self.inputs, key=lambda value: value.name != "scores")  # The scores come first.
        model = helper.make_model(
            helper.make_graph(self.nodes, "classifier", inputs, self.outputs, self.constants),
            producer_name="adacal_jax",
            ir_version=9,
            opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 2)],
        )
        helper.set_model_props(model, metadata)
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()
