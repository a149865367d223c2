"""What a report shows for each task."""

from collections.abc import Callable
from typing import NamedTuple

from adacal_jax.report.rendering.tables import MAIN_ROWS, MetricTable, binary_table, top_label_table
from adacal_jax.report.results import Results

Tables = list[tuple[str, MetricTable]]


class View(NamedTuple):
    """A task's part of the report.

    Attributes:
      tables: returns the titled tables of metrics, main one first. Its second argument is `usual_scaling`.
      scaling: the plain scaling method to show beside the calibrator.
      axes: the names of the predicted and the observed quantity, for the table of segments.
      ece_title: the name of the ECE that the verdict uses.
      lists_classes: whether the page has a table of classes.
    """

    tables: Callable[[Results, str], Tables]
    scaling: str = "temperature"
    axes: tuple[str, str] = ("Confidence", "Accuracy")
    ece_title: str = "ECE"
    lists_classes: bool = True


def _top_label_tables(results: Results, _: str) -> Tables:
    table = top_label_table(results)
    return [("Metrics", table.part(slice(MAIN_ROWS))), ("More metrics", table.part(slice(MAIN_ROWS, None)))]


def _multilabel_tables(results: Results, _: str) -> Tables:
    return [("Means over the labels", top_label_table(results))]


def _binary_tables(results: Results, scaling: str) -> Tables:
    """Returns the positive-class table. A run, which uses temperature scaling, also gets a top-label one."""
    top_label = [("The top label", top_label_table(results))] if scaling == "temperature" else []
    return [("The positive class", binary_table(results, scaling)), *top_label]


VIEWS = {
    "binary": View(_binary_tables, "platt", ("Predicted", "Observed"), "Equal-mass ECE", lists_classes=False),
    "multilabel": View(_multilabel_tables, axes=("Predicted", "Observed")),
    "multiclass": View(_top_label_tables),
    "top_label": View(_top_label_tables),
}


def usual_scaling(results: Results, is_run: bool) -> str:
    """Returns the plain scaling method to show. For a run this is always temperature scaling."""
    return "temperature" if is_run else VIEWS[results.task].scaling


def metric_tables(results: Results, is_run: bool) -> Tables:
    """Returns the task's tables of metrics with their titles, main one first."""
    return VIEWS[results.task].tables(results, usual_scaling(results, is_run))
