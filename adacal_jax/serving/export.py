"""Exporting a network with its calibrator as one file, which needs only ONNX Runtime or only JAX to run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from adacal_jax._io.files import atomic, make_folder, write_text
from adacal_jax._io.outputs import content_of
from adacal_jax.data.text.encoder import PADDING, Text
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.export.formula import traced_outputs
from adacal_jax.posthoc.export.graph import Node, Output
from adacal_jax.serving.model import ServedModel

_NAME = "adacal_jax_probabilities"  # Every export contains it, which is how one is recognised.
_PORTABLE = "tpu"  # The platform to build for. A network built for "cpu" has convolutions tuned for a CPU.
_OTHER_FORMATS = """.pt .pth .ckpt .safetensors .h5 .keras .pb .tflite .ort .mlmodel .mlpackage .engine .trt
.pkl .pickle .joblib .npz .npy .json .sql .csv .zip"""
# Declares an output of one bool for each row. The node is a placeholder, of which only the shape is read.
_UNFAMILIAR_OUTPUT = Output(
    "unfamiliar", columns=(), node=Node(op="constant", inputs=(), shape=(1,), data=np.zeros(1)), kind="bool"
)


def _jax_model(model: ServedModel, calibrator: Calibrator) -> bytearray:
    """Returns a serialised `jax.export` function from a batch of any size to calibrated probabilities."""

    def probabilities(inputs: jax.Array) -> jax.Array:
        # `members` holds the weights of the network, or of each member of an ensemble.
        logits, _ = model.forward_fn(platform=_PORTABLE)(jax.tree.map(jnp.asarray, model.members), inputs)
        return jnp.asarray(calibrator.predict(logits))

    probabilities.__name__ = _NAME  # The file stores this name, which marks it as an export.
    shape = (*jax.export.symbolic_shape("batch"), *model.input_type.shape)
    inputs = jax.ShapeDtypeStruct(shape, model.input_type.dtype)
    return jax.export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))(inputs).serialize()


def _mark_padding(ids: jax.Array, pad_id: int) -> jax.Array:
    """Replaces the tokenizer's trailing `pad_id`s, which the network would read as words, with `PADDING`.

    With `pad_id` 0, the row [7, 0, 9, 0, 0] becomes [7, 0, 9, PADDING, PADDING].
    """
    positions = jnp.arange(ids.shape[1])[None]
    # `[N, 1]` the position of each row's last token that is not padding.
    last_token = jnp.where((ids == pad_id) | (ids == PADDING), 0, positions).max(1, keepdims=True)
    return jnp.where(positions > last_token, PADDING, ids)


def _onnx_model(model: ServedModel, calibrator: Calibrator) -> bytes:
    """Returns a serialised ONNX model: inputs -> network -> logits -> calibrator and rule (in float64).

    If the run has an out-of-distribution detector, `model.familiarity`, there is also an output `unfamiliar`.
    """
    from adacal_jax.serving.jaxpr_to_onnx import NetworkBuilder

    def network(inputs: jax.Array) -> tuple:
        if isinstance(model.input_type, Text):  # The network would read the tokenizer's padding as words.
            inputs = _mark_padding(inputs, model.input_type.pad_id)
        logits, features = model.forward_fn(platform=_PORTABLE)(
            jax.tree.map(jnp.asarray, model.members), inputs
        )
        return logits, None if model.familiarity is None else model.familiarity.is_unfamiliar(features)

    input_type, builder = model.input_type, NetworkBuilder()
    preprocessing: dict = {"type": input_type.name, "shape": input_type.shape, "dtype": input_type.dtype}
    shape: Sequence = (*jax.export.symbolic_shape("rows"), *input_type.shape)
    if isinstance(input_type, Text):  # The number of tokens may vary too, up to the trained length.
        shape = jax.export.symbolic_shape("rows, tokens", constraints=[f"tokens <= {input_type.shape[0]}"])
        preprocessing |= {"max_tokens": input_type.shape[0], "padding": PADDING}

    # Add the network to the ONNX graph. Each `..._tensor` is the name of a tensor in that graph.
    logits_tensor, unfamiliar_tensor = builder.add_function(
        network, jax.ShapeDtypeStruct(shape, input_type.dtype)
    )

    # Add the calibrator and the decision rule, which compute the outputs "probabilities", "refer" and so on.
    outputs = traced_outputs(calibrator, calibrator.class_names)
    output_tensors = builder.add_formula(outputs, scores=logits_tensor)
    for output, tensor in zip(outputs, output_tensors, strict=True):
        if output.name == "refer" and unfamiliar_tensor is not None:  # An unfamiliar input is referred too.
            tensor = builder.add("Or", tensor, unfamiliar_tensor)
        builder.add_output(output, tensor)
    if unfamiliar_tensor is not None:
        builder.add_output(_UNFAMILIAR_OUTPUT, unfamiliar_tensor)
    return builder.serialized(
        written_by=_NAME,
        class_names=json.dumps(calibrator.class_names),
        preprocessing=json.dumps(preprocessing | (input_type.preprocessing or {})),
    )


def export_model(path: Path, model: ServedModel, calibrator: Calibrator, overwrite: bool = False) -> None:
    """Writes an ONNX model if `path` ends in .onnx, and otherwise a `jax.export` file.

    Without `overwrite`, it refuses to replace a file that is not an earlier export.
    """
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise UserError(f"A run is exported as .onnx, or as .jax for jax.export, and not as {path.suffix}.")
    # An earlier export is recognised by the marker `_NAME` in its bytes.
    if os.path.lexists(path) and not overwrite and _NAME.encode() not in content_of(path):
        raise UserError(f"{path} is not an exported run, and would be lost. Choose another name.")
    is_onnx = path.suffix.lower() == ".onnx"
    # The ONNX model of a text run takes token IDs, so its tokenizer is written beside it.
    tokenizer_path = path.with_name("tokenizer.json")
    tokenizer_json = (
        model.input_type.truncating_tokenizer() if is_onnx and isinstance(model.input_type, Text) else None
    )
    if (  # If `path` exists, the tokenizer beside it is taken to belong to the export being replaced.
        tokenizer_json
        and os.path.lexists(tokenizer_path)
        and not path.exists()
        and content_of(tokenizer_path) != tokenizer_json.encode()
    ):
        raise UserError(
            f"{tokenizer_path} is another model's, and would be lost. Export into another folder."
        )
    make_folder(path.parent, "path")
    with atomic(path) as file:
        file.write(_onnx_model(model, calibrator) if is_onnx else _jax_model(model, calibrator))
        if tokenizer_json:
            write_text(tokenizer_path, tokenizer_json)
