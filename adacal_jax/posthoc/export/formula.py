"""Exports a calibrator as SQL or ONNX, by tracing the formulas that `predict` runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adacal_jax._io.categories import CategoryIndex
from adacal_jax._io.files import atomic, write_text
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc.columns import in_class_order
from adacal_jax.posthoc.export.graph import HUGE, Node, Output, Source, xp
from adacal_jax.posthoc.segments import Cut

if TYPE_CHECKING:
    from adacal_jax.posthoc.calibrator import Calibrator

MAX_SQL_CLASSES = 100
_ONNX_NAMES = ("scores", "probabilities", "decision", "refer")


def _score_columns(calibrator: "Calibrator", columns: Sequence[str]) -> Sequence[str]:
    """Returns the columns to read: `columns`, else those that it was fitted on, else default names."""
    count = len(calibrator.class_names)
    is_binary = count == 2 and not calibrator.multilabel
    if columns and not (len(set(columns)) == len(columns) == count or (is_binary and len(columns) == 1)):
        raise UserError(f"The calibrator is for {count} classes, but the columns are {listed(columns)}.")
    if columns:
        return in_class_order(columns, calibrator.class_names, calibrator.positive)
    if calibrator.columns:
        return calibrator.columns
    if is_binary and calibrator.input_width != 2:
        return ["score"]
    return [f"{'logit' if calibrator.from_logits else 'prob'}_{name}" for name in calibrator.class_names]


def _segment_numbers(cut: Cut) -> Any:
    name = f"input_{cut.column}" if cut.column in _ONNX_NAMES else cut.column
    if cut.edges is not None:
        return cut.range_numbers(Node("numbers", (), (1,), Source(name, [cut.column])))  # type: ignore[arg-type]
    codes = CategoryIndex(cut.names).spellings()
    return Node("category", (), (1,), Source(name, [cut.column], codes, len(cut.names)))


def _outputs(calibrator: "Calibrator", columns: Sequence[str]) -> list[Output]:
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


def export(
    calibrator: "Calibrator",
    path: Path,
    dialect: str,
    table: str,
    columns: Sequence[str],
    keep_columns: Sequence[str],
) -> str:
    """Implements `Calibrator.export`."""
    if path.suffix.lower() not in (".sql", ".onnx"):
        raise UserError(f"The file to export to must end in .sql or .onnx, and {path} does not.")
    columns = _score_columns(calibrator, columns)
    if names.says_logits(columns) and not calibrator.from_logits:
        raise UserError(f"The calibrator takes probabilities, but {listed(columns)} are named as logits.")
    outputs, segments = _outputs(calibrator, columns), [cut.column for cut in calibrator.cuts]
    form = "logits" if calibrator.from_logits else "probabilities"
    if len(columns) == 1:
        positive = calibrator.class_names[calibrator.positive]
        form = f"the {'log-odds' if calibrator.from_logits else 'probability'} of {positive!r}"
    beside = f", and the segments {listed(segments)}" if segments else ""
    if path.suffix.lower() == ".onnx":
        from adacal_jax.posthoc.export.onnx_model import onnx_model

        with atomic(path) as file:
            file.write(onnx_model(outputs))
        shape = "[N]" if len(columns) == 1 else f"[N, {len(columns)}]"
        results = listed([output.name for output in outputs])
        return f"Wrote {path}. It takes 'scores' ({shape}: {form}){beside}. It returns {results}."
    from adacal_jax.posthoc.export.sql_query import sql_query

    if len(columns) > MAX_SQL_CLASSES:
        raise UserError(
            f"SQL export is limited to {MAX_SQL_CLASSES} classes, not {len(columns)}. Export to .onnx."
        )
    query, added = sql_query(outputs, dialect, table, [*columns, *segments], keep_columns)
    write_text(path, query)
    return (
        f"Wrote {path}, for {dialect}. From the table {table!r} it reads {listed(columns)} ({form}){beside}. "
        f"It adds {listed(added)}."
    )
