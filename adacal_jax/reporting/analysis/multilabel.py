"""Multi-label metrics: each label is scored as a binary problem, and the report shows the means."""

import math
from collections.abc import Sequence

import numpy as np

from adacal_jax.metrics.noise import summarise_null
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.metrics.offline.summary import MetricSet, mean_interval
from adacal_jax.reporting.analysis.classes import LEVEL, ClassRow
from adacal_jax.reporting.analysis.segments import kuiper_p_value
from adacal_jax.reporting.analysis.verdict import Verdict, beside_floor


def label_means(
    pair_scores: RowScores, per_label: Sequence[Outcomes], values: np.ndarray, resampler: Resampler
) -> MetricSet:
    """Returns the macro-averaged metrics of `N` rows with `L` labels.

    AUROC and average precision skip a label that is always present or always absent.

    Args:
      pair_scores: the scores of all `N * L` (row, label) pairs. Accuracy and the losses are means over these.
      per_label: each label's `[N]` probabilities and outcomes, for ECE, AUROC and average precision.
      values: the `[N, L]` scores as given, to rank by. A sigmoid would round large log-odds into ties.
      resampler: the bootstrap over the pairs, for the confidence intervals.
    """
    num_rows = len(per_label[0])
    row_resampler = Resampler(num_rows, per_label[0].groups)
    # For each label, its observed ECE, and `[draws]` ECEs simulated under perfect calibration.
    simulations = [NullDraws(label, row_resampler).simulate("ece") for label in per_label]
    ece = float(np.mean([observed for observed, _ in simulations]))
    # The noise floor: the mean ECE that perfect calibration would show.
    floor = summarise_null(
        observed=ece,
        simulated=np.mean([simulated for _, simulated in simulations], axis=0),
        tie_tolerance_scale=ece,
    )

    # All the labels pooled, `[N * L]`: `probs` is P(label is present), and `hits` is whether it is.
    pooled: Outcomes = pair_scores.top_label
    accuracy_and_losses = {"accuracy": 1.0 * ((pooled.probs > 0.5) == pooled.hits), **pair_scores.losses}
    # Each label's counts of positives and negatives at every threshold.
    curves = [
        label.counts_by_threshold(scores)[0]
        for label, scores in zip(per_label, values.T, strict=True)
        if 0 < label.hits.sum() < len(label)
    ]
    means = {
        "count": num_rows,
        "ece": ece,
        "noise_floor": floor.mean,
        **{name: pooled.mean(scores) for name, scores in accuracy_and_losses.items()},
        "auroc": float(np.mean([curve.auroc() for curve in curves])) if curves else math.nan,
        "average_precision": float(np.mean([curve.average_precision() for curve in curves]))
        if curves
        else math.nan,
    }
    return MetricSet(
        values=means,
        intervals={
            name: mean_interval(pooled, scores, resampler) for name, scores in accuracy_and_losses.items()
        },
        floors={"ece": floor},
    )


def label_table(names: Sequence[str], per_label: Sequence[Outcomes]) -> list[ClassRow]:
    """Returns a row per label, flagged by Kuiper's test with a Bonferroni correction over the labels.

    Each of `per_label` has the label's `[N]` probabilities, `probs`, and whether it is present, `hits`.
    """
    rows = []
    for name, label in zip(names, per_label, strict=True):
        predicted, observed = label.mean(label.probs), label.mean(label.hits)
        flag = None
        if kuiper_p_value(label) * len(per_label) <= LEVEL:
            flag = "too often" if predicted > observed else "too rarely"
        rows.append(
            ClassRow(
                name=name,
                count=int(label.hits.sum()),
                recall=label.mean(label.hits & (label.probs > 0.5)) / observed if observed else None,
                predicted_over_observed=predicted / observed if observed else None,
                flag=flag,
            )
        )
    return rows


def multilabel_verdict(metrics: MetricSet, labels: list[ClassRow]) -> Verdict:
    ece_sentence = (
        f"Mean ECE over the labels is {beside_floor(metrics.values['ece'], metrics.values['noise_floor'])}."
    )
    # A label's flag is "too often" or "too rarely" if it is miscalibrated, and otherwise None.
    if not (flags := [label.flag for label in labels if label.flag]):
        return Verdict(
            "undetected",
            "No miscalibration detected",
            f"{ece_sentence} No single label is significantly miscalibrated.",
        )
    return Verdict(
        "labels",
        f"Miscalibrated in {len(flags)} of {len(labels)} labels",
        f"{ece_sentence} Of those labels, {flags.count('too often')} get too much probability overall, "
        f"and {flags.count('too rarely')} too little.",
    )
