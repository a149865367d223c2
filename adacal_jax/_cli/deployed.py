"""Opening what `--calibrator` or `--workdir` names."""

from adacal_jax import posthoc
from adacal_jax._io.files import local_path
from adacal_jax.errors import UserError
from adacal_jax.serving.deployment import Deployment


def open_deployment(calibrator: str | None, workdir: str | None) -> Deployment:
    """Loads a saved calibrator file or a trained run's folder. Exactly one of the two must be given."""
    if calibrator is not None and workdir is None:
        return Deployment(calibrator=posthoc.load(local_path(calibrator, "--calibrator")), model=None)
    if workdir is not None and calibrator is None:
        from adacal_jax.runs.run import deployment, load  # Imported late: it loads Flax.

        return deployment(load(local_path(workdir, "--workdir")))  # The run's calibrator and its model.
    raise UserError("Give --calibrator to calibrate predictions, or --workdir to apply a run to inputs.")
