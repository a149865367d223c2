"""Opening what `--calibrator` or `--workdir` names."""

from adacal_jax import posthoc
from adacal_jax.errors import UserError
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.flags import InputFlags


def open_deployment(request: InputFlags) -> Deployment:
    if (request.calibrator is None) == (request.workdir is None):
        raise UserError("Give --calibrator to calibrate predictions, or --workdir to apply a run to inputs.")
    if request.workdir is None:
        return Deployment(posthoc.load(request.path("calibrator")))
    from adacal_jax.runs.run import deployment, load  # Imported late: it loads Flax.

    return deployment(load(request.path("workdir")))
