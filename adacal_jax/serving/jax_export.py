"""Exporting a network and its calibrator as one file that needs only JAX to run."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import export

from adacal_jax._io.files import atomic, make_folder
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.model import ServedModel

_NAME = "adacal_jax_probabilities"


def export_model(path: Path, model: ServedModel, calibrator: Calibrator) -> None:
    """Serialises the model with `jax.export`. It replaces an earlier export at `path`, but no other file."""
    if path.exists() and not (path.is_file() and _NAME.encode() in path.read_bytes()):
        raise UserError(f"{path} is not an exported run, and would be lost. Choose another name.")

    def probabilities(inputs: jax.Array) -> jax.Array:
        logits, _ = model.function("tpu")(jax.tree.map(jnp.asarray, model.members), inputs)
        return jnp.asarray(calibrator.predict(logits))

    probabilities.__name__ = _NAME
    inputs = jax.ShapeDtypeStruct(
        (*export.symbolic_shape("batch"), *model.input_type.shape), model.input_type.dtype
    )
    exported = export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))(inputs)
    make_folder(path.parent, "path")
    with atomic(path) as file:
        file.write(exported.serialize())
