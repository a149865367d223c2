"""Exports a calibrator as SQL or ONNX, by tracing the formulas that `predict` runs."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adacal_jax._io.categories import CategoryIndex
from adacal_jax._io.files import atomic, write_text
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import listed
from adacal_jax.decisions.rule import joined_warnings
from adacal_jax.decisions.wording import rule_in_words
from adacal_jax.errors import UserError
from adacal_jax.posthoc.columns import in_class_order
from adacal_jax.posthoc.export.graph import HUGE, Node, Output, Source, xp
from adacal_jax.posthoc.segments import Cut
from adacal_jax.posthoc.table import maps_for

if TYPE_CHECKING:
    from adacal_jax.posthoc.calibrator import Calibrator

MAX_SQL_CLASSES = 100
_ONNX_NAMES = ("scores", "probabilities", "decision", "refer")


def _score_columns(calibrator: "Calibrator", columns: Sequence[str]) -> Sequence[str]:
    """Returns the columns to read: `columns`, else those that it was fitted on, else default names."""
    if columns and names.says_logits(columns) and not calibrator.from_logits:
        raise UserError(f"The calibrator takes probabilities, but {listed(columns)} are named as logits.")
    if columns:
        return in_class_order(columns, calibrator)
    if calibrator.columns:
        return calibrator.columns
    if len(calibrator.class_names) == 2 and not calibrator.multilabel and calibrator.input_width != 2:
        return ["score"]
    return [f"{'logit' if calibrator.from_logits else 'prob'}_{name}" for name in calibrator.class_names]


def _segment_numbers(cut: Cut) -> Any:
    name = f"input_{cut.column}" if cut.column in _ONNX_NAMES else cut.column
    if cut.edges is not None:
        return cut.range_numbers(Node("numbers", (), (1,), Source(name, [cut.column])))  # type: ignore[arg-type]
    codes = CategoryIndex(cut.names).spellings(cut.spellings)
    return Node("category", (), (1,), Source(name, [cut.column], codes, len(cut.names)))


def traced_outputs(calibrator: "Calibrator", columns: Sequence[str]) -> list[Output]:
    """Traces the probabilities and decisions. An invalid row gets NaN or NULL, and is referred."""
    class_names, rule, is_score = calibrator.class_names, calibrator.rule, len(columns) == 1
    scores = Node("numbers", (), (1,) if is_score else (1, len(columns)), Source("scores", columns))
    values = xp.where(scores <= HUGE, xp.maximum(scores, -HUGE), HUGE)  # NaN and NULL become invalid, too.
    is_cellwise = is_score or calibrator.multilabel
    segments = {cut.column: _segment_numbers(cut) for cut in calibrator.cuts}
    probs: Any = calibrator.calibrated(
        values[..., None] if is_cellwise else values, segments, calibrator.from_logits
    )
    probs = probs[..., 0] if is_cellwise else probs
    outputs = [Output("probabilities", calibrator.output_columns(len(columns)), probs)]
    if rule is None:
        return outputs
    classes: Any
    refer: Any
    classes, refer = rule.applied(rule.both_classes(probs) if is_cellwise else probs)
    if calibrator.multilabel:
        assigned = (classes > 0) & ~xp.isnan(probs)
        decision, refer = Output("decision", ["decision"], assigned, "names", class_names), refer.any(-1)
    else:
        classes = xp.where(xp.isnan(probs if is_score else probs[:, 0]), len(class_names), classes)
        decision = Output("decision", ["decision"], classes, "name", class_names)
    return [*outputs, decision, Output("refer", ["refer"], refer, "bool")]


def _inputs_in_words(calibrator: "Calibrator", columns: Sequence[str]) -> str:
    form = "logits" if calibrator.from_logits else "probabilities"
    if len(columns) == 1:
        positive = calibrator.class_names[calibrator.positive]
        form = f"the {'log-odds' if calibrator.from_logits else 'probability'} of {positive!r}"
    segments = listed([cut.column for cut in calibrator.cuts])
    return f"({form})" + (f", and the segments {segments}" if segments else "")


def _header(calibrator: "Calibrator", table: str, columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """Returns the sentences that say what a query does."""
    method, rule = maps_for(calibrator.multilabel)[calibrator.method].title, calibrator.rule
    lines = [
        f"From the table {table!r} it reads {listed(columns)} {_inputs_in_words(calibrator, columns)}. "
        f"It adds {listed(added)}.",
        f"Calibrator: {method}. A row whose scores are missing or invalid gets NULL.",
    ]
    if rule is not None:
        label_column = calibrator.reference.label_column if calibrator.reference else None
        lines.append(f"Rule: {rule_in_words(rule, calibrator.class_names, label_column)}")
        if rule.multilabel and rule.threshold is not None:
            lines += [
                f"{x!r}: {y!r}" for x, y in zip(calibrator.class_names, rule.threshold.tolist(), strict=True)
            ]
        lines += [joined_warnings(rule.warnings)] if rule.warnings else []
    return lines


def to_sql(
    calibrator: "Calibrator", dialect: str, table: str, columns: Sequence[str], keep_columns: Sequence[str]
) -> tuple[str, str]:
    """Returns the query of `Calibrator.to_sql`, and a sentence on what it reads and adds."""
    from adacal_jax.posthoc.export.sql_query import sql_query

    if len(columns := _score_columns(calibrator, columns)) > MAX_SQL_CLASSES:
        raise UserError(
            f"SQL export is limited to {MAX_SQL_CLASSES} classes, not {len(columns)}. Export to .onnx."
        )
    inputs = [*columns, *(cut.column for cut in calibrator.cuts)]
    query, added = sql_query(traced_outputs(calibrator, columns), dialect, table, inputs, keep_columns)
    header = [*_header(calibrator, table, columns, added), f"Written by adacal_jax, for {dialect}."]
    if dialect == "spark" and not keep_columns:
        header.append("`* EXCEPT` needs Spark 4. For Spark 3, export it with keep_columns.")
    # Wrapping also replaces any line break in a user's name, which would end the comment.
    return "".join(f"-- {line}\n" for text in header for line in textwrap.wrap(text, 107)) + query, header[0]


def export(
    calibrator: "Calibrator",
    path: Path,
    dialect: str,
    table: str,
    columns: Sequence[str],
    keep_columns: Sequence[str],
) -> str:
    """Implements `Calibrator.export`."""
    scores = _score_columns(calibrator, columns)
    if path.suffix.lower() == ".sql":
        query, summary = to_sql(calibrator, dialect, table, columns, keep_columns)
        write_text(path, query)
        return f"Wrote {path}, for {dialect}. {summary}"
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The file to export to must end in .sql or .onnx, and {path} does not.")
    from adacal_jax.posthoc.export.onnx_model import Builder

    builder, outputs = Builder(), traced_outputs(calibrator, scores)
    for output, value in zip(outputs, builder.add_formula(outputs), strict=True):
        builder.add_output(output, value)
    with atomic(path) as file:
        file.write(builder.serialized())
    shape = "[N]" if len(scores) == 1 else f"[N, {len(scores)}]"
    results = listed([output.name for output in outputs])
    takes = f"'scores' {shape} {_inputs_in_words(calibrator, scores)}"
    return f"Wrote {path}. It takes {takes}. It returns {results}."
