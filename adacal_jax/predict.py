"""Adds calibrated probabilities and decisions to new rows.

adacal predict --calibrator=report/calibrator.json --input=new_scores.csv --output=decisions.csv
adacal predict --workdir=run --input=photos/ --output=decisions.csv
"""

from collections.abc import Sequence

from adacal_jax._cli import flags, process, sections

_HELP_SECTIONS = {
    "Most used": "calibrator workdir input output overwrite",
    "Inputs": "score_column class_columns from_logits allow_unusual",
    "New class priors": "adapt_priors base_rate reference rule",
    **sections.TABLE_FORMAT,
}


def main(argv: Sequence[str]) -> int:
    from adacal_jax._cli.deployed import open_deployment  # Slow: import after Ctrl-C handling is set up.
    from adacal_jax.serving.flags import PredictFlags
    from adacal_jax.serving.predicting import predict

    request = PredictFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, PredictFlags)[0])
    print("\n".join(predict(open_deployment(request.calibrator, request.workdir), request)))
    return 0


if __name__ == "__main__":
    process.run(main)
