"""What a report shows for each task."""

from collections.abc import Callable
from typing import NamedTuple

from adacal_jax.reporting.analysis.verdict import percent
from adacal_jax.reporting.rendering.tables import MetricTable, metric_table
from adacal_jax.reporting.results import Results


class View(NamedTuple):
    """A task's part of the report.

    Attributes:
      title: the title of the main table of metrics.
      describe_quality: says in plain words how good the model is, calibration apart.
      main_rows: the number of metrics in the main table. Any others go in a collapsed one.
      axes: the names of the predicted and the observed quantity, for the table of segments.
      headline_metrics: the rows of the main table that the console prints.
      default_rule: what decides if no rule is asked for.
      case_noun: the name of what is decided, in the plural.
      lists_classes: whether the page has a table of classes.
    """

    title: str
    describe_quality: Callable[[Results], str]
    main_rows: int = 7
    axes: tuple[str, str] = ("Confidence", "Accuracy")
    headline_metrics: tuple[str, ...] = ("Accuracy", "ECE", "NLL", "Perplexity")
    default_rule: str = "the top class"
    case_noun: str = "cases"
    lists_classes: bool = True


def _describe_accuracy(results: Results) -> str:
    metrics, base = results.variants["raw"].top_label, results.base_rate
    text = f"Its top class is right in {percent(metrics.values['accuracy'])} of cases."
    return f"{text} Always predicting the most common class gets {percent(base.accuracy)}." if base else text


def _describe_binary_ranking(results: Results) -> str:
    metrics = results.variants["raw"].binary
    assert metrics is not None
    rate = percent(metrics.observed_rate.value)
    text = f"The positive class is {results.positive_label!r}, which is {rate} of cases."
    if metrics.auroc is None:
        return text
    return (
        f"{text} The model ranks a positive above a negative {metrics.auroc.value:.1%} of the time (AUROC)."
    )


def _describe_multilabel_ranking(results: Results) -> str:
    auroc = results.variants["raw"].top_label.values["auroc"]
    text = f"It scores {len(results.classes):,} labels."
    if not auroc >= 0:  # An undefined AUROC is NaN, which fails any comparison.
        return text
    return f"{text} On average it ranks a row with a label above one without {auroc:.1%} of the time (AUROC)."


_AT_50 = "a threshold of 50%"
VIEWS = {
    "binary": View(
        "The positive class",
        _describe_binary_ranking,
        main_rows=11,
        axes=("Predicted", "Observed"),
        headline_metrics=("Accuracy at 50%", "ECE", "NLL"),
        default_rule=_AT_50,
        lists_classes=False,
    ),
    "multilabel": View(
        "Means over the labels",
        _describe_multilabel_ranking,
        axes=("Predicted", "Observed"),
        headline_metrics=("Average precision", "ECE", "NLL"),
        default_rule=_AT_50,
        case_noun="pairs of a row and a label",
    ),
    "multiclass": View("Metrics", _describe_accuracy),
    "top_label": View("Metrics", _describe_accuracy),
}


def metric_tables(results: Results, is_run: bool) -> list[tuple[str, MetricTable]]:
    """Returns the task's tables of metrics with their titles, main one first."""
    view, table = VIEWS[results.task], metric_table(results, is_run)
    rows = list(table.rows.items())  # The most important metrics come first.
    parts = {view.title: rows[: view.main_rows], "More metrics": rows[view.main_rows :]}
    return [(title, MetricTable(table.headings, dict(part))) for title, part in parts.items() if part]
