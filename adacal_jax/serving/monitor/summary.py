"""What a series means, in plain words, and what to do about it."""

import itertools
import shlex

from adacal_jax._io.files import Json
from adacal_jax.decisions import Rule
from adacal_jax.posthoc import Calibrator
from adacal_jax.reporting.analysis.verdict import percent
from adacal_jax.reporting.rendering.summary import Finding, Instruction
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.series import Period

TITLES = {
    "accuracy": "Accuracy of the most probable class",
    "auroc": "AUROC",
    "error": "Rule's error on decided cases",
    "referred": "Share referred",
    "precision": "Rule's precision",
    "recall": "Rule's recall",
    "cost": "Rule's cost per case",
}
_IN_SUMMARY = {
    "accuracy": "the accuracy of the most probable class",
    "auroc": "AUROC",
    "error": "the rule's error on decided cases",
    "cost": "the rule's cost per case",
}


def _formatted(metric: str, value: float) -> str:
    if metric == "cost":
        return f"{value:.3g}"
    return f"{value:.3f}" if metric == "auroc" else percent(value)


def _which_periods(chosen: list[Period], periods: list[Period], noun: str = "periods") -> str:
    """Returns a phrase for the `chosen` periods, such as "2 of 6 periods (2024-01, 2024-03)"."""
    if len(periods) == 1:  # Without a time column, its name is like "rows 1 to 500".
        return "these rows" if periods[0].name.startswith("rows ") else periods[0].name
    names = ", ".join(period.name for period in chosen[-4:])
    return f"{len(chosen)} of {len(periods)} {noun} ({'most recently ' if len(chosen) > 4 else ''}{names})"


def _drift_finding(periods: list[Period], watches_inputs: bool) -> Finding:
    if not (drifted := [period for period in periods if period.drifted]):
        watched = "scores, input columns" if watches_inputs else "scores"
        text = f"The {watched} and estimated priors show no change that is both significant and large."
        return Finding("Drift", "No drift detected", text)
    alarms = [change for period in drifted for change in period.changes if change.alarm]
    # Each name once, in the order of its largest change.
    names = list(dict.fromkeys(change.name for change in sorted(alarms, key=lambda change: -change.size)))
    text = f"What moved, most first: {', '.join(names[:8])}{', and more' if len(names) > 8 else ''}."
    return Finding("Drift", f"Drift in {_which_periods(drifted, periods)}", text, is_problem=True)


def _as_clause(values: dict[str, str]) -> str:
    """Joins the formatted metrics that the summary shows into one clause."""
    return "; ".join(f"{words} is {values[name]}" for name, words in _IN_SUMMARY.items() if name in values)


def _estimates_finding(latest: Period) -> Finding:
    if_calibrated = _as_clause(
        {
            name: f"{_formatted(name, value)} ({_formatted(name, low)} to {_formatted(name, high)})"
            for name, (value, low, high) in latest.estimated.items()
        }
    )
    text = f"If a score still means the same probability, {if_calibrated}. "
    if latest.miscalibrated:
        text += "The labels contradict that assumption, so trust the observed metrics instead."
    elif latest.under_label_shift and not latest.labelled_rows:
        if_shifted = _as_clause(
            {name: _formatted(name, value) for name, value in latest.under_label_shift.items()}
        )
        text = (
            "The scores suggest new class priors, so there are two estimates. "
            f"If only the priors changed, {if_shifted}. {text}Only labels can tell which holds."
        )
    else:
        text += "Only labels can test that assumption."
    return Finding(f"Estimated without labels, for {latest.name}", headline="", text=text)


def moved_classes(
    periods: list[Period], calibrator: Calibrator, old_priors: dict[str, float]
) -> dict[str, float]:
    """Returns the old prior of the positive class, or else of the three classes or labels that moved most."""
    if len(old_priors) == 2 and not calibrator.multilabel:
        names = [calibrator.class_names[calibrator.positive]]
    else:
        names = sorted(
            old_priors,
            key=lambda name: -max(abs(period.priors[name] - old_priors[name]) for period in periods),
        )
    return {name: old_priors[name] for name in names[:3]}


def _priors_finding(latest: Period, calibrator: Calibrator, old_priors: dict[str, float]) -> Finding:
    shares = "; ".join(
        f"{name!r} is {percent(latest.priors[name])}, against {percent(old)} in the reference"
        for name, old in moved_classes([latest], calibrator, old_priors).items()
    )
    check = "The scores are consistent with that, which does not prove it."
    if latest.contradicts_label_shift:
        check = "The scores contradict that, so do not rely on these shares."
    text = f"{shares}. This assumes that each class's scores are distributed as before (label shift). {check}"
    return Finding(f"Estimated class priors, for {latest.name}", headline="", text=text)


def _labels_finding(periods: list[Period]) -> Finding:
    if not (labelled := [period for period in periods if period.labelled_rows]):
        text = (
            "Without labels, a change in outcomes that leaves the scores as they were cannot be seen. "
            "When labels arrive, even for some rows, add them and name them with --label_column."
        )
        return Finding("Labels", "None yet", text)
    last, labelled_rows = labelled[-1], sum(period.labelled_rows for period in periods)
    accuracy, ece = (percent(last.observed[name]) for name in ("accuracy", "ece"))
    text = f"In {last.name}, accuracy is {accuracy} and ECE {ece}."
    if labelled_rows < (total_rows := sum(period.rows for period in periods)):
        text += (
            f" Only {labelled_rows:,} of {total_rows:,} rows have a label. If one outcome becomes known "
            "sooner than another, the observed metrics are biased."
        )
    if miscalibrated := [period for period in labelled if period.miscalibrated]:
        return Finding(
            "Labels",
            f"Miscalibrated in {_which_periods(miscalibrated, labelled, 'labelled periods')}",
            text,
            is_problem=True,
        )
    return Finding("Labels", "No miscalibration detected", text)


def findings(
    periods: list[Period], calibrator: Calibrator, old_priors: dict[str, float], watches_inputs: bool
) -> list[Finding]:
    """Returns the summary's paragraphs: on drift, the labels, and the latest estimates and priors."""
    return [
        _drift_finding(periods, watches_inputs),
        _labels_finding(periods),
        _estimates_finding(periods[-1]),
        _priors_finding(periods[-1], calibrator, old_priors),
    ]


def _command(name: str, flags: Json) -> str:
    """Returns a shell command. A flag that is True needs no value, and one that is unset is left out."""
    words = [
        f"--{flag}" if value is True else f"--{flag}={value}"
        for flag, value in flags.items()
        if value is not None and value is not False and value != ""
    ]
    return f"adacal {name} {shlex.join(words)}"


def _rule_flags(rule: Rule | None) -> Json:
    """Returns the flags of `evaluate` that ask for this decision rule again."""
    if rule is None:
        return {}
    if rule.kind == "f1":
        return {"maximize": "f1"}
    if rule.costs is None:  # A guarantee, such as --max_error=0.05.
        return {rule.kind: rule.target, "certainty": rule.certainty}
    if rule.num_classes > 2 or rule.costs.diagonal().any():  # The two flags below cannot express these.
        return {"costs": "COSTS.csv", "cost_referral": rule.referral}
    negative = 1 - rule.positive
    return {  # `costs` is `[true class, decision]`.
        "cost_false_negative": rule.costs[rule.positive, negative],
        "cost_false_positive": rule.costs[negative, rule.positive],
        "cost_referral": rule.referral,
    }


def _format_flags(request: MonitorFlags) -> Json:
    """Returns the flags with which another command reads the monitored file in the same way."""
    return {
        "encoding": request.encoding,
        "delimiter": request.delimiter,
        "sheet": request.sheet,
        "noquoted": not request.quoted,
    }


def _column_flags(request: MonitorFlags, calibrator: Calibrator) -> Json:
    """Returns the column flags for an `evaluate` command that reads the monitored file.

    `request.label_columns` must list the label columns that were found, even if there is only one.
    """
    if str(request.input).lower().endswith(".npz"):  # It has no columns to name.
        return {}
    scores = [request.score_column] if request.score_column else (request.class_columns or calibrator.columns)
    scores_flag = "score_column" if len(scores) == 1 else "class_columns"
    labels_flag = "label_columns" if calibrator.multilabel else "label_column"
    return {scores_flag: ",".join(scores), labels_flag: ",".join(request.label_columns or ())}


def _refit_command(request: MonitorFlags, calibrator: Calibrator) -> str:
    """Returns the `adacal evaluate` command that fits a calibrator like this one on the monitored file."""
    is_binary = len(calibrator.class_names) == 2 and not calibrator.multilabel
    flags = {
        "predictions": request.input,
        **_column_flags(request, calibrator),
        "positive_label": calibrator.class_names[calibrator.positive] if is_binary else None,
        "ignore_label": None if calibrator.multilabel else "nan",  # Skips the rows that have no label yet.
        "calibrate_by": ",".join(cut.column for cut in calibrator.cuts),
        "weight_column": request.weight_column,
        "group_column": request.group_column,
        **_format_flags(request),
        "from_logits": calibrator.from_logits if request.from_logits is None else request.from_logits,
        "multilabel": calibrator.multilabel,
        **_rule_flags(calibrator.rule),
        "output": "refitted",
    }
    return _command("evaluate", flags)


def _recalibrate_run_command(request: MonitorFlags, calibrator: Calibrator) -> str:
    """Returns the commands that write a run's predictions for the monitored file, and calibrate those."""
    flags = {"workdir": request.workdir, "input": request.input, **_format_flags(request)}
    scored = MonitorFlags(
        input="scored.csv",
        class_columns=calibrator.output_columns(len(calibrator.class_names)),
        from_logits=False,
        label_columns=request.label_columns,
        weight_column=request.weight_column,
        group_column=request.group_column,
    )
    return f"{_command('predict', flags | {'output': scored.input})} && {_refit_command(scored, calibrator)}"


def advice(periods: list[Period], calibrator: Calibrator, request: MonitorFlags) -> Instruction:
    """Says whether to refit, and gives the command."""
    latest, labelled = periods[-1], [period for period in periods if period.labelled_rows]
    if labelled and labelled[-1].miscalibrated:
        # The first period of the unbroken run of miscalibrated ones at the end.
        since = list(itertools.takewhile(lambda period: period.miscalibrated, reversed(labelled)))[-1]
        rows = "these rows" if since is periods[0] else f"the rows from {since.name} on"
        # A command needs one file that has both the rows and their labels. There is none if the rows were
        # passed in memory (no --input), or if the labels are in a separate file (--labels).
        if request.input is None or request.labels:
            return Instruction(f"Fit the calibrator again, on {rows} with their labels.")
        if request.workdir:  # A trained run is being monitored, rather than a calibrator alone.
            text = f"Train again on {rows}, or recalibrate: write the run's predictions, and evaluate them."
            return Instruction(text, _recalibrate_run_command(request, calibrator))
        hint = "" if since is periods[0] else " (remove the earlier rows from the file first)"
        return Instruction(f"Refit the calibrator on {rows}{hint}:", _refit_command(request, calibrator))
    if not latest.drifted:
        return Instruction("Nothing in the latest period calls for a refit.")
    if latest.labelled_rows:
        return Instruction(
            "The data has drifted, but its labels show no miscalibration so far. Keep watching."
        )
    if latest.under_label_shift:
        return Instruction(
            "Get labels for recent rows. Until then, predict --adapt_priors corrects for new priors."
        )
    return Instruction("Get labels for a sample of recent rows, and run this again to see whether to refit.")
