"""What a report shows for each task."""

from collections.abc import Callable
from typing import NamedTuple

from adacal_jax.reporting.analysis.verdict import percent
from adacal_jax.reporting.rendering.tables import (
    MAIN_ROWS,
    MetricTable,
    binary_table,
    changes_anything,
    top_label_table,
)
from adacal_jax.reporting.results import Results, Variant

Tables = list[tuple[str, MetricTable]]


class View(NamedTuple):
    """A task's part of the report.

    Attributes:
      tables: returns the titled tables of metrics, main one first. Its second argument is `usual_scaling`.
      quality: says in plain words how good the model is, calibration apart.
      scaling: the plain scaling method to show beside the calibrator.
      axes: the names of the predicted and the observed quantity, for the table of segments.
      headline_metrics: the rows of the main table that the console prints.
      default_rule: what decides if no rule is asked for.
      cases: the name of what is decided.
      lists_classes: whether the page has a table of classes.
    """

    tables: Callable[[Results, str], Tables]
    quality: Callable[[Results], str]
    scaling: str = "temperature"
    axes: tuple[str, str] = ("Confidence", "Accuracy")
    headline_metrics: tuple[str, ...] = ("Accuracy", "ECE", "NLL", "Perplexity")
    default_rule: str = "Always taking the top class"
    cases: str = "cases"
    lists_classes: bool = True


def _shipped(results: Results) -> Variant:
    return results.variants.get("calibrated", results.variants["raw"])


def _top_label_quality(results: Results) -> str:
    metrics, base = _shipped(results).top_label, results.base_rate
    assert metrics is not None
    subject = "After calibration, its" if changes_anything(results) else "Its"
    text = f"{subject} top class is right in {percent(metrics.values['accuracy'])} of cases."
    return f"{text} Always predicting the most common class gets {percent(base.accuracy)}." if base else text


def _binary_quality(results: Results) -> str:
    metrics = _shipped(results).binary
    assert metrics is not None
    rate = percent(metrics.observed_rate.value)
    text = f"The positive class is {results.positive_label!r}, which is {rate} of cases."
    if metrics.auroc is None:
        return text
    return (
        f"{text} The model ranks a positive above a negative {metrics.auroc.value:.1%} of the time (AUROC)."
    )


def _multilabel_quality(results: Results) -> str:
    metrics = _shipped(results).top_label
    assert metrics is not None
    text = f"It scores {len(results.classes):,} labels."
    if not (auroc := metrics.values["auroc"]) >= 0:
        return text
    return f"{text} On average it ranks a row with a label above one without {auroc:.1%} of the time (AUROC)."


def _top_label_tables(results: Results, _: str) -> Tables:
    table = top_label_table(results)
    return [("Metrics", table.part(slice(MAIN_ROWS))), ("More metrics", table.part(slice(MAIN_ROWS, None)))]


def _multilabel_tables(results: Results, _: str) -> Tables:
    return [("Means over the labels", top_label_table(results))]


def _binary_tables(results: Results, scaling: str) -> Tables:
    return [("The positive class", binary_table(results, scaling))]


_AT_50 = "The default threshold of 50%"
VIEWS = {
    "binary": View(
        _binary_tables,
        _binary_quality,
        "platt",
        ("Predicted", "Observed"),
        ("Accuracy at 50%", "ECE", "NLL"),
        _AT_50,
        lists_classes=False,
    ),
    "multilabel": View(
        _multilabel_tables,
        _multilabel_quality,
        axes=("Predicted", "Observed"),
        headline_metrics=("Average precision", "ECE", "NLL"),
        default_rule=_AT_50,
        cases="pairs of a row and a label",
    ),
    "multiclass": View(_top_label_tables, _top_label_quality),
    "top_label": View(_top_label_tables, _top_label_quality),
}


def usual_scaling(results: Results, is_run: bool) -> str:
    """Returns the plain scaling method to show. For a run this is always temperature scaling."""
    return "temperature" if is_run else VIEWS[results.task].scaling


def metric_tables(results: Results, is_run: bool) -> Tables:
    """Returns the task's tables of metrics with their titles, main one first."""
    return VIEWS[results.task].tables(results, usual_scaling(results, is_run))
