"""Exporting a network and its calibrator as one file that needs only JAX to run."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import export

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import atomic, make_folder
from adacal_jax.inputs.input_type import InputType
from adacal_jax.models import Classifier
from adacal_jax.posthoc import Calibrator
from adacal_jax.training.predictor import forward
from adacal_jax.training.state import Weights

_NAME = "adacal_jax_probabilities"


def export_model(
    path: Path, model: Classifier, weights: Weights, calibrator: Calibrator, input_type: InputType
) -> None:
    """Serialises the model with `jax.export`. It replaces an earlier export at `path`, but no other file."""
    if path.exists() and not (path.is_file() and _NAME.encode() in path.read_bytes()):
        raise UserError(f"{path} is not an exported run, and would be lost. Choose another name.")

    def probabilities(inputs: jax.Array) -> jax.Array:
        return jnp.asarray(calibrator.predict(forward(model, jax.tree.map(jnp.asarray, weights), inputs)))

    probabilities.__name__ = _NAME
    inputs = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *input_type.shape), input_type.dtype)
    exported = export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))(inputs)
    make_folder(path.parent, "path")
    with atomic(path) as file:
        file.write(exported.serialize())
