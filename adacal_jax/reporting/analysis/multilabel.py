"""Multi-label metrics: each label is scored as a binary problem, and the report shows the means."""

import math
from collections.abc import Sequence

import numpy as np

from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import Floor, NullDraws, Resampler
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.metrics.offline.summary import MetricSet, mean_interval
from adacal_jax.reporting.analysis.classes import LEVEL, ClassRow
from adacal_jax.reporting.analysis.segments import kuiper_p_value
from adacal_jax.reporting.analysis.verdict import Verdict, beside_floor


def label_means(cells: RowScores, labels: Sequence[Outcomes], resampler: Resampler) -> MetricSet:
    """Averages each metric over the labels.

    AUROC and average precision skip a label with only one outcome.
    """
    top, by_row = cells.top, Resampler(len(labels[0]), labels[0].groups)
    observed, simulated = zip(*(NullDraws(label, by_row).simulate("ece") for label in labels), strict=True)
    floor = Floor.of(float(np.mean(observed)), np.mean(simulated, 0), float(np.mean(observed)))
    scores = {"accuracy": 1.0 * ((top.probs > 0.5) == top.hits), **cells.losses}
    values = {"count": len(labels[0]), "ece": float(np.mean(observed)), "noise_floor": floor.mean}
    values |= {name: top.mean(x) for name, x in scores.items()}
    curves = [label.curve(label.probs)[0] for label in labels if 0 < label.hits.sum() < len(label)]
    values["auroc"] = float(np.mean([curve.auroc() for curve in curves])) if curves else math.nan
    values["average_precision"] = (
        float(np.mean([curve.average_precision() for curve in curves])) if curves else math.nan
    )
    return MetricSet(
        values, {name: mean_interval(top, x, resampler) for name, x in scores.items()}, {"ece": floor}
    )


def label_table(names: Sequence[str], labels: Sequence[Outcomes]) -> list[ClassRow]:
    """Returns a row per label, flagged by Kuiper's test with a Bonferroni correction over the labels."""
    rows = []
    for name, label in zip(names, labels, strict=True):
        predicted, observed = label.mean(label.probs), label.mean(label.hits)
        flag = None
        if kuiper_p_value(label) * len(labels) <= LEVEL:
            flag = "too often" if predicted > observed else "too rarely"
        recall = label.mean(label.hits & (label.probs > 0.5)) / observed if observed else None
        rows.append(
            ClassRow(name, int(label.hits.sum()), recall, predicted / observed if observed else None, flag)
        )
    return rows


def multilabel_verdict(metrics: MetricSet, labels: list[ClassRow]) -> Verdict:
    ece = f"Mean ECE over the labels is {beside_floor(metrics.values['ece'], metrics.values['noise_floor'])}."
    if not (flags := [label.flag for label in labels if label.flag]):
        return Verdict(
            "undetected",
            "No miscalibration detected",
            f"{ece} No single label is significantly miscalibrated.",
        )
    return Verdict(
        "labels",
        f"Miscalibrated in {len(flags)} of {len(labels)} labels",
        f"{ece} Of those labels, {flags.count('too often')} get too much probability overall, and "
        f"{flags.count('too rarely')} too little.",
    )
