"""The `predict` command: calibrates new rows, corrects them for new class priors, and writes them."""

import dataclasses
from pathlib import Path

import numpy as np

from adacal_jax._io.outputs import output_file
from adacal_jax._io.settings import check_share
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.writing import WRITTEN, is_writable
from adacal_jax.decisions.rule import joined_warnings
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.priors import checked_priors, reweighted
from adacal_jax.posthoc.reference import Reference, max_sample_rows
from adacal_jax.predictions.checked import checked_weights
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.flags import PredictFlags
from adacal_jax.serving.output import write_answers
from adacal_jax.serving.rows import NewRows

NO_REFERENCE = (
    "This calibrator is from an older release, and has no summary of the rows that it was fitted on. "
    "Give those rows with --reference."
)


def _sample(deployment: Deployment, request: PredictFlags, path: Path) -> NewRows:
    """Returns a random sample of a file's rows, with their calibrated probabilities, weights and groups.

    The file is streamed, and its length is not known. So each row is kept with probability `keep_rate`, and
    whenever the sample grows too large, that rate is halved and a random half of the sample is dropped.
    """
    # `other_arrays` makes columns of all an .npz file's arrays, since one of them may hold the weights.
    stream = deployment.answers(path, request, request.allow_unusual, other_arrays=True)
    # The file has weights or groups if it has the column that held them when the calibrator was fitted.
    weight_column = deployment.fitted_column("weight_column", stream.table)
    group_column = deployment.fitted_column("group_column", stream.table)
    rng = np.random.default_rng(0)
    keep_rate = 1.0
    parts: list[NewRows] = []
    for block in stream.blocks:
        cells, header = Contents.of_block(stream.table, block.rows), stream.table.header
        rows = NewRows(
            probs=deployment.calibrator.distributions(block.probs),
            weights=cells.weights(header.index(weight_column)) if weight_column else None,
            groups=cells.group_names(header.index(group_column)) if group_column else None,
        )
        parts.append(rows.take(rng.random(len(rows)) < keep_rate))
        if sum(map(len, parts)) > max_sample_rows(block.probs.shape[1]):
            keep_rate /= 2
            parts = [part.take(rng.random(len(part)) < 0.5) for part in parts]
    probs, weights, groups = zip(*((part.probs, part.weights, part.groups) for part in parts), strict=True)
    return NewRows(
        probs=np.concatenate(probs),
        weights=checked_weights(np.concatenate(weights), sum(map(len, parts))) if weight_column else None,
        groups=np.concatenate(groups) if group_column else None,
    )


def _priors_note(calibrator: Calibrator, old_priors: np.ndarray, new_priors: np.ndarray) -> str:
    """Says how the `[L, K]` priors changed: the positive class's, or else the five that moved most."""
    # One share per name in `class_names`. Multi-label priors have a row (absent, present) for each label,
    # and others a single row.
    old, new = (priors[:, 1] if calibrator.multilabel else priors[0] for priors in (old_priors, new_priors))
    is_binary = len(old) == 2 and not calibrator.multilabel
    shown = [calibrator.positive] if is_binary else np.argsort(-np.abs(new - old))[:5].tolist()
    changes = ", ".join(f"{calibrator.class_names[k]!r} from {old[k]:.2%} to {new[k]:.2%}" for k in shown)
    return (
        f"Corrected for new class priors: {changes}{', ...' if len(old) > 5 else ''}. "
        "This assumes that each class's scores are distributed as before."
    )


def _new_priors(deployment: Deployment, request: PredictFlags, reference: Reference) -> np.ndarray:
    """Returns the `[L, K]` priors that `--base_rate` gives, or else those estimated from `--input`."""
    calibrator = deployment.calibrator
    if request.base_rate is None:
        rows = _sample(deployment, request, request.path("input"))
        # Estimates them by maximum likelihood, and raises if label shift cannot explain the scores.
        return checked_priors(reference, rows.probs, calibrator.positive, rows.weights, rows.groups)
    if request.adapt_priors:
        raise UserError("Give --base_rate if the rate is known, or --adapt_priors to estimate it, not both.")
    if calibrator.multilabel or len(calibrator.class_names) > 2:
        raise UserError("--base_rate is for two classes. For more, use --adapt_priors.")
    check_share(request.base_rate, "--base_rate")
    # Expand it as if it were one row's score: 0.1 gives [[0.9, 0.1]] if class 1 is the positive class.
    return calibrator.distributions(np.array([request.base_rate]))[0]


def _with_new_priors(deployment: Deployment, request: PredictFlags, answers: Answers) -> Answers:
    """Corrects the answers for label shift, to `--base_rate` or to priors estimated from `--input`."""
    calibrator, reference = deployment.calibrator, deployment.calibrator.reference
    if calibrator.rule is not None and calibrator.rule.kind != "costs":
        raise UserError(
            f"The saved {calibrator.rule.kind} rule holds only for the probabilities that it was fitted on. "
            "Predict without new priors, or pass --norule for the corrected probabilities alone."
        )
    if request.reference:
        rows = _sample(deployment, request, request.path("reference"))
        reference = Reference.of(rows.probs, calibrator.positive, rows.weights, rows.groups)
    if reference is None:
        raise UserError(NO_REFERENCE)
    priors = _new_priors(deployment, request, reference)

    def corrected(answer: Answer) -> Answer:
        # `[N, L, K]`: a distribution for each of L labels, where L is 1 unless the scores are multi-label.
        probs = reweighted(calibrator.distributions(answer.probs), reference, priors)
        # Back to the answer's own shape: `[N, L]` scores of the positive class, or `[N, K]`.
        is_score = calibrator.multilabel or answer.probs.shape[1] == 1
        return answer._replace(probs=probs[..., calibrator.positive] if is_score else probs[:, 0])

    note = _priors_note(calibrator, np.array(reference.priors), priors)
    return answers._replace(blocks=map(corrected, answers.blocks), notes=lambda: [*answers.notes(), note])


def predict(deployment: Deployment, request: PredictFlags) -> list[str]:
    """Writes the calibrated probabilities of `--input` to `--output`. Returns the lines to print."""
    if not request.rule:
        deployment = dataclasses.replace(
            deployment, calibrator=dataclasses.replace(deployment.calibrator, rule=None)
        )
    source, output = request.path("input"), request.path("output")
    if not is_writable(output) and output.suffix.lower() != ".npy":
        raise UserError(f"--output must end in {', '.join(WRITTEN)} or .npy, and {output} does not.")
    inputs = [request.path(flag) for flag in ("input", "calibrator", "reference") if getattr(request, flag)]
    with output_file(output, "--output", inputs, request.overwrite):
        answers = deployment.answers(source, request, request.allow_unusual)
        if request.adapt_priors or request.base_rate is not None:
            answers = _with_new_priors(deployment, request, answers)
        elif request.reference:
            raise UserError("--reference is only used with --adapt_priors or --base_rate.")
        written = write_answers(output, answers, deployment.calibrator)
    rule = deployment.calibrator.rule
    rule_warnings = [f"Warning: {joined_warnings(rule.warnings)}"] if rule and rule.warnings else []
    return [*answers.notes(), *rule_warnings, written]
