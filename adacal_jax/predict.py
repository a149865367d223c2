"""Predicts for new rows: python -m adacal_jax.predict --calibrator=FILE --input=NEW --output=OUT.csv"""

from collections.abc import Sequence

from adacal_jax._cli import flags, process
from adacal_jax._io.errors import UserError


def main(argv: Sequence[str]) -> int:
    from adacal_jax.serving.flags import PredictFlags  # Slow: import after Ctrl-C handling is set up.

    request = PredictFlags(**flags.parse(argv, __doc__, PredictFlags)[0])
    if (request.calibrator is None) == (request.workdir is None):
        raise UserError("Give --calibrator to calibrate predictions, or --workdir to apply a run to inputs.")
    if request.workdir is None:
        from adacal_jax.serving.calibrating import apply_calibrator

        lines = apply_calibrator(request)
    else:
        from adacal_jax.runs.run import load, served_model
        from adacal_jax.serving.running import apply_model

        run = load(request.path("workdir"))
        lines = apply_model(request, served_model(run), run.calibrator)
    print("\n".join(lines))
    return 0


if __name__ == "__main__":
    process.run(main)
