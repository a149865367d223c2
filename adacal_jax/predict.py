"""Predicts for new rows: python -m adacal_jax.predict --calibrator=FILE --input=NEW --output=OUT.csv"""

from collections.abc import Sequence

from adacal_jax._cli import flags, process


def main(argv: Sequence[str]) -> int:
    from adacal_jax._cli.deployed import open_deployment  # Slow: import after Ctrl-C handling is set up.
    from adacal_jax.serving.flags import PredictFlags
    from adacal_jax.serving.predicting import predict

    request = PredictFlags(**flags.parse(argv, __doc__, PredictFlags)[0])
    print("\n".join(predict(open_deployment(request), request)))
    return 0


if __name__ == "__main__":
    process.run(main)
