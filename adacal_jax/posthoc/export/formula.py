"""Exports a calibrator as SQL or ONNX, by tracing the formulas that `predict` runs."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from adacal_jax._io.categories import CategoryIndex
from adacal_jax._io.files import atomic, write_text
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import listed
from adacal_jax.decisions.rule import Rule, joined_warnings
from adacal_jax.decisions.wording import rule_in_words
from adacal_jax.errors import UserError
from adacal_jax.posthoc.columns import in_class_order
from adacal_jax.posthoc.export.graph import HUGE, InputSpec, Node, Output, xp
from adacal_jax.posthoc.segments import Cut
from adacal_jax.posthoc.table import maps_for

if TYPE_CHECKING:
    from adacal_jax.posthoc.calibrator import Calibrator

MAX_SQL_CLASSES = 100
_RESERVED_ONNX_NAMES = ("scores", "probabilities", "decision", "refer")


def _score_columns(calibrator: "Calibrator", columns: Sequence[str]) -> Sequence[str]:
    """Returns the columns to read: `columns`, else those that it was fitted on, else default names."""
    if columns and names.says_logits(columns) and not calibrator.from_logits:
        raise UserError(f"The calibrator takes probabilities, but {listed(columns)} are named as logits.")
    if columns:
        return in_class_order(columns, calibrator)
    if calibrator.columns:
        return calibrator.columns
    # Two classes have one score, unless it was fitted on a column for each.
    if len(calibrator.class_names) == 2 and not calibrator.multilabel and calibrator.input_width != 2:
        return ["score"]
    return [f"{'logit' if calibrator.from_logits else 'prob'}_{name}" for name in calibrator.class_names]


def _float_input(name: str, columns: Sequence[str]) -> Any:
    """Returns a symbolic array that reads numeric `columns` in SQL, or the input `name` in ONNX."""
    shape = (1,) if len(columns) == 1 else (1, len(columns))  # One row stands for all of them.
    return Node(op="numbers", inputs=(), shape=shape, data=InputSpec(name, columns))


def _segment_index_node(cut: Cut) -> Any:
    """Returns the graph node that reads one input column, and gives the index of each row's segment.

    `cut` says how that column is divided into segments: by numeric bin edges, or else by category.
    """
    onnx_name = f"input_{cut.column}" if cut.column in _RESERVED_ONNX_NAMES else cut.column
    if cut.edges is not None:
        return cut.bin_indices(_float_input(onnx_name, columns=[cut.column]))
    return Node(
        op="category",
        inputs=(),
        shape=(1,),  # One row stands for all of them.
        data=InputSpec(
            name=onnx_name,
            columns=[cut.column],
            # An export can only match exact text, so list the usual ways to write each category, and those
            # seen during fitting. The categories ("1", "2") give {"1": 0, "1.0": 0, "2": 1, "2.0": 1, ...}.
            index_by_text=CategoryIndex(cut.names).spellings(seen=cut.spellings),
            unknown_index=len(cut.names),
        ),
    )


def _decision_outputs(rule: Rule, probs: Any, class_names: Sequence[str], multilabel: bool) -> list[Output]:
    """Returns an export's two rule outputs: each row's decision, and whether to refer the row to a person.

    `probs` is a symbolic `[N]` or `[N, K]` array, with NaN for invalid rows. Operations on it, such as those
    of the NumPy-like module `xp`, compute nothing: they are recorded, to be written as SQL or ONNX.
    """
    is_score = probs.ndim == 1
    # The rule takes a distribution in the last axis, so each binary score is expanded to two classes.
    distributions = rule.both_classes(probs) if is_score or multilabel else probs
    class_index, refer = cast(Any, rule.applied(distributions))
    if multilabel:
        kind = "label_list"
        decision = (class_index > 0) & ~xp.isnan(probs)  # `[N, labels]`: whether each label applies.
        refer = refer.any(-1)
    else:
        kind = "class_name"
        is_invalid = xp.isnan(probs if is_score else probs[:, 0])
        # An invalid row gets an index that names no class.
        decision = xp.where(is_invalid, len(class_names), class_index)
    # `name` is for ONNX, and `columns` is for SQL.
    return [
        Output(name="decision", columns=["decision"], node=decision, kind=kind, names=class_names),
        Output(name="refer", columns=["refer"], node=refer, kind="bool"),
    ]


def traced_outputs(calibrator: "Calibrator", columns: Sequence[str]) -> list[Output]:
    """Traces the probabilities and decisions. An invalid row gets NaN or NULL, and is referred.

    `columns` names the columns of scores: one per class or label, or one binary score. The arrays here are
    symbolic, and `xp` is their NumPy-like namespace: both record operations in a graph.
    """
    scores = _float_input("scores", columns)
    # SQL has no portable infinity, so the graph treats ±HUGE as ±inf. NaN and NULL fail any comparison, so
    # they become +inf too, which `calibrated` rejects both as a probability and as a logit.
    values = xp.where(scores <= HUGE, xp.maximum(scores, -HUGE), HUGE)
    # Each of the `cuts` divides one column, such as a region, into segments with their own corrections.
    segments = {cut.column: _segment_index_node(cut) for cut in calibrator.cuts}
    if len(columns) == 1 or calibrator.multilabel:  # Each cell is a binary score. It needs a last axis of 1.
        probs: Any = calibrator.calibrated(values[..., None], segments, calibrator.from_logits)[..., 0]
    else:
        probs = calibrator.calibrated(values, segments, calibrator.from_logits)
    outputs = [Output("probabilities", calibrator.output_columns(len(columns)), probs)]
    if calibrator.rule is not None:
        outputs += _decision_outputs(calibrator.rule, probs, calibrator.class_names, calibrator.multilabel)
    return outputs


def _inputs_in_words(calibrator: "Calibrator", columns: Sequence[str]) -> str:
    """Says what the inputs hold, such as "(the probability of 'fraud'), and the segments 'channel'"."""
    form = "logits" if calibrator.from_logits else "probabilities"
    if len(columns) == 1:
        positive = calibrator.class_names[calibrator.positive]
        form = f"the {'log-odds' if calibrator.from_logits else 'probability'} of {positive!r}"
    segments = listed([cut.column for cut in calibrator.cuts])
    return f"({form})" + (f", and the segments {segments}" if segments else "")


def _header(calibrator: "Calibrator", table: str, columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """Returns the sentences that say what a query does. It reads `columns`, and adds those in `added`."""
    rule = calibrator.rule
    lines = [
        f"From the table {table!r} it reads {listed(columns)} {_inputs_in_words(calibrator, columns)}. "
        f"It adds {listed(added)}.",
        f"Calibrator: {maps_for(calibrator.multilabel)[calibrator.method].title}. "
        "A row whose scores are missing or invalid gets NULL.",
    ]
    if rule is not None:
        label_column = calibrator.reference.label_column if calibrator.reference else None
        lines.append(f"Rule: {rule_in_words(rule, calibrator.class_names, label_column)}")
        if rule.multilabel and rule.threshold is not None:  # List each label's threshold.
            lines += [
                f"{label!r}: {threshold!r}"
                for label, threshold in zip(calibrator.class_names, rule.threshold.tolist(), strict=True)
            ]
        if rule.warnings:
            lines.append(joined_warnings(rule.warnings))
    return lines


def to_sql(
    calibrator: "Calibrator", dialect: str, table: str, columns: Sequence[str], keep_columns: Sequence[str]
) -> tuple[str, str]:
    """Returns the query of `Calibrator.to_sql`, and a sentence on what it reads and adds."""
    from adacal_jax.posthoc.export.sql_query import sql_query

    columns = _score_columns(calibrator, columns)
    if len(columns) > MAX_SQL_CLASSES:
        raise UserError(
            f"SQL export is limited to {MAX_SQL_CLASSES} classes, not {len(columns)}. Export to .onnx."
        )
    inputs = [*columns, *(cut.column for cut in calibrator.cuts)]
    query, added = sql_query(traced_outputs(calibrator, columns), dialect, table, inputs, keep_columns)
    header = [*_header(calibrator, table, columns, added), f"Written by adacal_jax, for {dialect}."]
    if dialect == "spark" and not keep_columns:
        header.append("`* EXCEPT` needs Spark 4. For Spark 3, export it with keep_columns.")
    # Wrapping also replaces any line break in a user's name, which would end the comment.
    comment = "".join(f"-- {line}\n" for text in header for line in textwrap.wrap(text, 107))
    return comment + query, header[0]  # The header's first line says what it reads and adds.


def export(
    calibrator: "Calibrator",
    path: Path,
    dialect: str,
    table: str,
    columns: Sequence[str],
    keep_columns: Sequence[str],
) -> str:
    """Implements `Calibrator.export`: writes SQL or ONNX by the suffix, and returns a summary of the file."""
    score_columns = _score_columns(calibrator, columns)
    if path.suffix.lower() == ".sql":
        query, summary = to_sql(calibrator, dialect, table, columns, keep_columns)
        write_text(path, query)
        return f"Wrote {path}, for {dialect}. {summary}"
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The file to export to must end in .sql or .onnx, and {path} does not.")
    from adacal_jax.posthoc.export.onnx_model import Builder

    builder, outputs = Builder(), traced_outputs(calibrator, score_columns)
    for output, value in zip(outputs, builder.add_formula(outputs), strict=True):
        builder.add_output(output, value)
    with atomic(path) as file:
        file.write(builder.serialized())
    shape = "[N]" if len(score_columns) == 1 else f"[N, {len(score_columns)}]"
    takes = f"'scores' {shape} {_inputs_in_words(calibrator, score_columns)}"
    return f"Wrote {path}. It takes {takes}. It returns {listed([output.name for output in outputs])}."
