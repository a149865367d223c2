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

_NAME = "adacal_jax_probabilities"
_OTHER_FORMATS = """.pt .pth .ckpt .safetensors .h5 .keras .pb .tflite .ort .mlmodel .mlpackage .engine .trt
.pkl .pickle .joblib .npz .npy .json .sql .csv .zip"""


def _jax_model(model: ServedModel, calibrator: Calibrator) -> bytearray:
    def probabilities(inputs: jax.Array) -> jax.Array:
        logits, _ = model.function("tpu")(jax.tree.map(jnp.asarray, model.members), inputs)
        return jnp.asarray(calibrator.predict(logits))

    probabilities.__name__ = _NAME
    shape = (*jax.export.symbolic_shape("batch"), *model.input_type.shape)
    inputs = jax.ShapeDtypeStruct(shape, model.input_type.dtype)
    return jax.export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))(inputs).serialize()


def _repadded(ids: jax.Array, pad_id: int) -> jax.Array:
    """Turns a tokenizer's own padding, at the end of each row, into ours. It would be read as words."""
    positions = jnp.arange(ids.shape[1])[None]
    last = jnp.where((ids == pad_id) | (ids == PADDING), 0, positions).max(1, keepdims=True)
    return jnp.where(positions > last, PADDING, ids)


def _onnx_model(model: ServedModel, calibrator: Calibrator) -> bytes:
    """The network is translated from its jaxpr. The calibrator and the rule follow it, in float64."""
    from adacal_jax.serving.jaxpr_to_onnx import NetworkBuilder

    def network(inputs: jax.Array) -> tuple[jax.Array, ...]:
        if isinstance(model.input_type, Text):
            inputs = _repadded(inputs, model.input_type.pad_id)
        logits, features = model.function("tpu")(jax.tree.map(jnp.asarray, model.members), inputs)
        return (logits,) if model.familiarity is None else (logits, model.familiarity.is_unfamiliar(features))

    input_type, builder = model.input_type, NetworkBuilder()
    preprocessing: dict = {"type": input_type.name, "shape": input_type.shape, "dtype": input_type.dtype}
    shape: Sequence = (*jax.export.symbolic_shape("rows"), *input_type.shape)
    if isinstance(input_type, Text):
        shape = jax.export.symbolic_shape("rows, tokens", constraints=[f"tokens <= {input_type.shape[0]}"])
        preprocessing |= {"max_tokens": input_type.shape[0], "padding": PADDING}
    logits, *unfamiliar = builder.add_function(network, jax.ShapeDtypeStruct(shape, input_type.dtype))
    outputs = traced_outputs(calibrator, calibrator.class_names)
    for output, value in zip(outputs, builder.add_formula(outputs, logits), strict=True):
        is_widened = output.name == "refer" and unfamiliar
        builder.add_output(output, builder.add("Or", value, *unfamiliar) if is_widened else value)
    for value in unfamiliar:
        builder.add_output(Output("unfamiliar", (), Node("constant", (), (1,), np.zeros(1)), "bool"), value)
    return builder.serialized(
        written_by=_NAME,
        class_names=json.dumps(calibrator.class_names),
        preprocessing=json.dumps(preprocessing | (input_type.preprocessing or {})),
    )


def export_model(path: Path, model: ServedModel, calibrator: Calibrator, overwrite: bool = False) -> None:
    """Writes the format that the ending names. Without `overwrite`, it replaces only an export."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise UserError(f"A run is exported as .onnx, or as .jax for jax.export, and not as {path.suffix}.")
    if os.path.lexists(path) and not overwrite and _NAME.encode() not in content_of(path):
        raise UserError(f"{path} is not an exported run, and would be lost. Choose another name.")
    is_onnx, tokenizer = path.suffix.lower() == ".onnx", path.with_name("tokenizer.json")
    text = model.input_type.truncating_tokenizer() if is_onnx and isinstance(model.input_type, Text) else None
    if text and os.path.lexists(tokenizer) and not path.exists() and content_of(tokenizer) != text.encode():
        raise UserError(f"{tokenizer} is another model's, and would be lost. Export into another folder.")
    make_folder(path.parent, "path")
    with atomic(path) as file:
        file.write((_onnx_model if is_onnx else _jax_model)(model, calibrator))
        if text:
            write_text(tokenizer, text)
