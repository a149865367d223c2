"""Reports from Python: on arrays or DataFrames."""

import os
from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

from adacal_jax._io.files import Json
from adacal_jax._io.settings import from_keywords
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc.segments import Segments, named_columns
from adacal_jax.predictions.checked import column_names
from adacal_jax.reporting.flags import INPUTS, EvaluateFlags
from adacal_jax.reporting.pipeline import Source, build_report
from adacal_jax.reporting.report import Report


def analyze(
    probs: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    from_logits: bool = False,
    val_probs: ArrayLike | None = None,
    val_labels: ArrayLike | None = None,
    class_names: Sequence[str] = (),
    positive_label: object = None,
    num_bins: int = 15,
    name: str = "your predictions",
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    segments: Segments | None = None,
    baseline: ArrayLike | None = None,
    **flags: Any,
) -> Report:
    """Evaluates the calibration of predictions, and fits a calibrator and a decision rule. It writes no file.

    Args:
      probs: `[N, K]` class probabilities, or `[N]` for a binary score. Without `labels`, a DataFrame, which
        is read like a table file.
      labels: the true classes, `[N]`.
      from_logits: whether the predictions are logits (log-odds for a binary score).
      val_probs: validation predictions in the same form as `probs`, to fit the calibrator on. Without them,
        the calibrated metrics come from five-fold cross-validation on the test rows.
      val_labels: the true classes of `val_probs`.
      class_names: the name of each class, in column order.
      positive_label: the label that a binary score is the probability of.
      num_bins: the number of bins for ECE.
      name: what the report's title and error messages call the predictions.
      weights: `[N]` sample weights. `weights`, `groups` and `segments` cannot be combined with `val_probs`.
        In that case, pass both data sets as DataFrames and name the columns in `flags`.
      groups: `[N]` group IDs, for rows that are not independent. A group stays in one fold.
      segments: a column `[N]`, or columns by name. Each segment is reported on. To correct
        them too, name the columns in `calibrate_by`; a single column is named "segment".
      baseline: another model's `probs` for the same rows, to compare with.
      **flags: other flags of the `evaluate` command, such as `weight_column="w"`, `ignore_label=-100` or
        `calibrator="beta"`. Its input paths and `fail_if` are not accepted.

    Returns:
      The `Report`.
    """
    # Only arrays need `val_labels`: a DataFrame holds its own labels.
    if labels is not None and (val_probs is None) != (val_labels is None):
        raise UserError("Give both val_probs and val_labels, or neither.")
    # With separate labels, columns are matched by position, which their names must not contradict.
    columns_given = column_names(probs) if labels is not None else ()
    for other in (column_names(val_probs), column_names(baseline), tuple(map(str, class_names))):
        if other != columns_given and sorted(other) == sorted(columns_given):
            raise UserError(
                f"The columns of probs are {listed(columns_given)}, but val_probs, baseline or class_names "
                f"has {listed(other)}. Put them in the same order."
            )
    if command_only := flags.keys() & {*INPUTS, "output", "fail_if"}:  # `INPUTS` name the input files.
        raise UserError(f"{min(command_only)} is only available in the evaluate command.")
    # Segments, weights and groups become named columns, and flags point to them as they would in a table.
    columns: Json = named_columns(segments)
    if columns:
        flags["segment_columns"] = list(columns)
    if weights is not None:
        columns["weights"] = weights
        flags["weight_column"] = "weights"
    if groups is not None:
        columns["groups"] = groups
        flags["group_column"] = "groups"
    if columns and val_probs is not None:
        raise UserError(
            "The validation rows need weights, groups and segments too. Give both as DataFrames, "
            "and name the columns."
        )
    request = from_keywords(
        EvaluateFlags,
        from_logits=from_logits,
        positive_label=None if positive_label is None else str(positive_label),
        num_bins=num_bins,
        class_names=list(class_names) or None,
        **flags,
    )
    return build_report(
        request,
        test=Source(probs, labels, name, columns),
        val=Source(val_probs, val_labels, "the validation data"),
        baseline=Source(baseline, labels, "the baseline"),
    )


def write_report(
    output: str | os.PathLike, probs: ArrayLike, labels: ArrayLike | None = None, **options: Any
) -> Json:
    """Writes a report into a folder: `analyze(probs, labels, **options).save(output)`.

    Args:
      output: the folder to write into.
      probs: as for `analyze`.
      labels: as for `analyze`.
      **options: the other arguments of `analyze`.

    Returns:
      The content of `results.json`.
    """
    return analyze(probs, labels, **options).save(output)
