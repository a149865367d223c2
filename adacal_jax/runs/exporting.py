"""A run as one file that JAX alone can load."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import export

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import atomic, make_folder
from adacal_jax.models import Classifier
from adacal_jax.posthoc import Calibrator
from adacal_jax.run_format.records import DataRecord
from adacal_jax.training.predictor import forward
from adacal_jax.training.state import Weights

_NAME = "adacal_jax_probabilities"


def export_model(
    path: Path, model: Classifier, weights: Weights, calibrator: Calibrator, data: DataRecord
) -> None:
    """An earlier export may be replaced, and no other file."""
    if path.exists() and not (path.is_file() and _NAME.encode() in path.read_bytes()):
        raise UserError(f"{path} is not an exported run, and would be lost. Choose another name.")

    def probabilities(inputs: jax.Array) -> jax.Array:
        return jnp.asarray(calibrator.predict(forward(model, jax.tree.map(jnp.asarray, weights), inputs)))

    probabilities.__name__ = _NAME
    inputs = jax.ShapeDtypeStruct(
        (*export.symbolic_shape("batch"), *data["input_shape"]), data["input_dtype"]
    )
    exported = export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))(inputs)
    make_folder(path.parent, "path")
    with atomic(path) as file:
        file.write(exported.serialize())
