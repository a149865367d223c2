"""The `predict` command: calibrates new rows, corrects them for new class priors, and writes them."""

import numpy as np

from adacal_jax._io.settings import check_share
from adacal_jax.errors import UserError
from adacal_jax.posthoc.priors import new_priors, reweighted
from adacal_jax.posthoc.reference import Reference, most_rows
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.flags import PredictFlags
from adacal_jax.serving.output import write_answers

NO_REFERENCE = (
    "This calibrator is from an older release, and has no summary of the rows that it was fitted on. "
    "Give those rows with --reference."
)


def _sample(deployment: Deployment, request: PredictFlags, flag: str) -> np.ndarray:
    """Returns the `[N, L, K]` probabilities of a uniform sample of a file's rows, in bounded memory."""
    answers = deployment.answers(request.path(flag), request, request.allow_unusual)
    rng, most, rate, parts = np.random.default_rng(0), most_rows(answers.width), 1.0, []
    for answer in answers.blocks:
        parts.append(answer.probs[rng.random(len(answer.probs)) < rate])
        if sum(map(len, parts)) > most:
            rate, parts = rate / 2, [part[rng.random(len(part)) < 0.5] for part in parts]
    return deployment.calibrator.distributions(np.concatenate(parts))


def _priors_note(deployment: Deployment, old: np.ndarray, new: np.ndarray) -> str:
    calibrator = deployment.calibrator
    old, new = (x[:, 1] if calibrator.multilabel else x[0] for x in (old, new))
    shown = [calibrator.positive] if len(old) == 2 else np.argsort(-np.abs(new - old))[:5].tolist()
    changes = ", ".join(f"{calibrator.class_names[k]!r} from {old[k]:.2%} to {new[k]:.2%}" for k in shown)
    return (
        f"Corrected for new class priors: {changes}{', ...' if len(old) > 5 else ''}. "
        "This assumes that each class's scores are distributed as before, which monitor tests."
    )


def _with_new_priors(deployment: Deployment, request: PredictFlags, answers: Answers) -> Answers:
    calibrator, reference = deployment.calibrator, deployment.calibrator.reference
    if request.reference:
        reference = Reference.of(_sample(deployment, request, "reference"), calibrator.positive, None, None)
    if reference is None:
        raise UserError(NO_REFERENCE)
    if request.base_rate is None:
        priors = new_priors(reference, _sample(deployment, request, "input")).priors
    elif request.adapt_priors:
        raise UserError("Give --base_rate if the rate is known, or --adapt_priors to estimate it, not both.")
    elif calibrator.multilabel or len(calibrator.class_names) > 2:
        raise UserError("--base_rate is for two classes. For more, use --adapt_priors.")
    else:
        check_share(request.base_rate, "--base_rate")
        priors = calibrator.distributions(np.array([request.base_rate]))[0]

    def corrected(answer: Answer) -> Answer:
        probs = reweighted(calibrator.distributions(answer.probs), reference, priors)
        is_score = calibrator.multilabel or answers.width == 1
        return answer._replace(probs=probs[..., calibrator.positive] if is_score else probs[:, 0])

    notes = [_priors_note(deployment, np.array(reference.priors), priors)]
    if calibrator.rule is not None and calibrator.rule.kind != "costs":
        notes.append("Warning: the rule's guarantee was for the old priors, and does not hold for new ones.")
    return answers._replace(blocks=map(corrected, answers.blocks), notes=lambda: [*answers.notes(), *notes])


def predict(deployment: Deployment, request: PredictFlags) -> list[str]:
    """Writes the calibrated probabilities of `--input` to `--output`. Returns the lines to print."""
    sources = [request.path(flag) for flag in ("calibrator", "reference") if getattr(request, flag)]
    source, rule = request.path("input"), deployment.calibrator.rule
    with request.claimed_output(source, *sources) as output:
        answers = deployment.answers(source, request, request.allow_unusual)
        if request.adapt_priors or request.base_rate is not None:
            answers = _with_new_priors(deployment, request, answers)
        elif request.reference:
            raise UserError("--reference is only used with --adapt_priors or --base_rate.")
        written = write_answers(output, answers, deployment.calibrator)
    return [*answers.notes(), *(rule.warnings if rule else ()), written]
