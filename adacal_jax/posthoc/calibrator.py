"""The fitted `Calibrator`, and how it is saved to and loaded from JSON."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.files import from_jsonable, jsonable, local_path, write_text
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.decisions.rule import Rule
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import Array, as_array
from adacal_jax.metrics.log_space import Limits, expand_log_odds, log_softmax, probabilities, to_log_space
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.columns import holds_logits, recognised_columns, value_columns
from adacal_jax.posthoc.corrections import apply_correction
from adacal_jax.posthoc.export import formula
from adacal_jax.posthoc.reference import Reference
from adacal_jax.posthoc.segments import Cut, Segments, named_columns
from adacal_jax.posthoc.table import maps_for
from adacal_jax.predictions.checked import checked_form, column_names
from adacal_jax.predictions.values import refuse_invalid, valid_rows

if TYPE_CHECKING:
    import pandas as pd

    from adacal_jax.serving.monitor.monitor import Monitoring

FORMAT_VERSION = 3
KIND = "adacal_jax calibrator"
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """A fitted calibrator, as returned by `calibrate` and `load`. It is a pytree.

    Attributes:
      method: the name of the calibration method, such as "temperature".
      parameters: the method's fitted arrays, by name.
      class_names: the classes, in column order.
      from_logits: whether it was fitted on logits.
      candidates: (method, cross-validated NLL) pairs, if the method was selected by "auto".
      multilabel: whether it calibrates one binary score per label.
      rule: the decision rule for its output, if one was asked for. `decide` applies both.
      reference: a summary of the rows that it was fitted on, for `monitor` and `estimate_priors`.
    """

    method: str = dataclasses.field(metadata=_STATIC)
    parameters: Parameters
    class_names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    from_logits: bool = dataclasses.field(metadata=_STATIC)
    candidates: tuple[tuple[str, float], ...] = dataclasses.field(default=(), metadata=_STATIC)
    limits: Limits = dataclasses.field(default=Limits(), metadata=_STATIC)
    # For each column that it corrects by, how that column is divided into segments.
    cuts: tuple[Cut, ...] = dataclasses.field(default=(), metadata=_STATIC)
    corrections: tuple[np.ndarray, ...] = ()  # One table of per-segment corrections for each cut.
    # The prediction columns of the table that it was fitted on.
    columns: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    # The class of a binary score.
    positive: int = dataclasses.field(default=1, metadata=_STATIC)
    multilabel: bool = dataclasses.field(default=False, metadata=_STATIC)
    rule: Rule | None = None
    # The number of score columns that it was fitted on, which is 1 for a binary score. None if unknown.
    input_width: int | None = dataclasses.field(default=None, metadata=_STATIC)
    reference: Reference | None = dataclasses.field(default=None, metadata=_STATIC)
    # Logits are first divided by this. It is for a classifier's margins, whose scale is arbitrary.
    logit_scale: float = dataclasses.field(default=1.0, metadata=_STATIC)

    def __repr__(self) -> str:
        segments = "".join(f", by {cut.column}" for cut in self.cuts)
        return f"Calibrator({self.method}, {len(self.class_names)} classes{segments})"

    def mapped(self, logs: Array, numbers: dict[str, Array]) -> Array:
        """Applies the calibration map and then the per-segment corrections, in log space.

        Args:
          logs: finite `[N, 1]` log-odds or `[N, K]` log-probabilities (see `metrics.log_space`).
          numbers: each row's segment index, `[N]`, by column name. Missing columns get no correction.

        Returns:
          Calibrated log-odds `[N, 1]` or logits `[N, K]`.
        """
        # Look up the method, such as "platt", by its name, and apply it with the fitted parameters.
        logs = maps_for(self.multilabel)[self.method].apply(self.parameters, logs)
        # A cut divides one column, such as "region", into segments. Each segment has a log-scale and biases.
        for cut, by_segment in zip(self.cuts, self.corrections, strict=True):
            if cut.column in numbers:
                # A correction takes log-odds or log-probabilities, so logits are normalised first.
                logs = apply_correction(
                    by_segment, numbers[cut.column], logs if logs.shape[1] == 1 else log_softmax(logs)
                )
        return logs

    def _checked_segment_indices(self, segments: Segments | None, rows: int) -> dict[str, Array]:
        """Validates `segments`, and returns each row's segment index, `[rows]`, by column name.

        `self.cuts` has one entry for each column that this calibrator corrects by.
        """
        if segments is None and self.cuts:
            raise UserError(
                f"This calibrator corrects by {listed([cut.column for cut in self.cuts])}. Give those "
                "columns, in the DataFrame or as segments, or pass segments={} to go without the corrections."
            )
        columns = named_columns(segments)
        if not columns:
            return {}
        # A bare array comes back under the name "segment". It stands for the only column, if there is one.
        if len(self.cuts) == 1 and list(columns) == ["segment"]:
            columns = {self.cuts[0].column: columns["segment"]}
        for cut in self.cuts:
            if cut.column not in columns or columns[cut.column].size != rows:
                raise UserError(
                    f"segments needs a column {cut.column!r} with a value for each of the {rows} rows."
                )
        return {cut.column: cut.segment_indices(columns[cut.column]) for cut in self.cuts}

    def _frame_arguments(
        self, frame: Any, segments: Segments | None, from_logits: bool | None
    ) -> tuple[ArrayLike, Segments | None, bool | None]:
        """Turns a DataFrame into the three arguments of `predict`: scores, `segments` and `from_logits`.

        The score columns are picked by name. If no name is recognised, the whole frame is taken as scores.
        `segments` and `from_logits` are inferred from the column names only if they are None.
        """
        header = column_names(frame)
        # A table with no rows, to reuse the name matching of files. `find` returns the matching indices.
        table = TableReader("The DataFrame", list(header))
        segment_columns = [cut.column for cut in self.cuts]  # Those that it corrects by, such as "region".
        if segments is None and all(table.find(name) for name in segment_columns):
            segments = {name: frame[header[table.find(name)[0]]] for name in segment_columns}

        has_all_score_columns = bool(recognised_columns(table, self))
        # Having only some is an error, unless the frame has one column, which may be a binary score.
        has_some_score_columns = len(header) > 1 and any(name in self.columns for name in header)
        if has_all_score_columns or has_some_score_columns:
            names = [header[k] for k in value_columns(table, self)]  # Raises if any is missing.
            frame = frame[names if len(names) > 1 else names[0]]
            from_logits = holds_logits(names, self) if from_logits is None else from_logits
        return frame, segments, from_logits

    def predict(
        self, probs: ArrayLike, segments: Segments | None = None, *, from_logits: bool | None = None
    ) -> Array:
        """Calibrates a model's predictions.

        Args:
          probs: `[..., K]` predictions, or `[N]` scores of the positive class. A DataFrame's columns are
            matched by name, and the result is in the order of `class_names`.
          segments: as for `calibrate`, if it has per-segment corrections. Default: the DataFrame's columns.
            A segment that was not seen during fitting gets no correction.
          from_logits: whether `probs` holds logits. Defaults to the setting used for fitting.

        Returns:
          Calibrated probabilities in the shape of `probs`: float64 for NumPy arrays, float32 for JAX arrays.
        """
        if column_names(probs):  # A DataFrame.
            probs, segments, from_logits = self._frame_arguments(probs, segments, from_logits)
        from_logits = self.from_logits if from_logits is None else from_logits

        # Validate the input, and flatten it to rows. A "score" is a lone value for the positive class.
        inputs, num_classes = as_array(probs, "probs"), len(self.class_names)
        is_score = not self.multilabel and num_classes == 2 and (inputs.ndim < 2 or inputs.shape[-1] == 1)
        if not is_score and inputs.shape[-1:] != (num_classes,):
            raise UserError(
                f"This calibrator is for {num_classes} classes, but probs has shape {inputs.shape}."
            )
        if not is_score and not self.multilabel:  # Each row is a distribution over the classes.
            inputs = checked_form(inputs, from_logits)  # Raises if supposed logits look like probabilities.
        rows = inputs.reshape(-1, 1 if is_score else num_classes)
        segment_indices = self._checked_segment_indices(segments, rows.shape[0])
        # Raise on a NaN or a value out of range. Under `jit`, such a row gives NaN instead.
        if not isinstance(rows, jax.core.Tracer):
            refuse_invalid(np.asarray(rows, np.float64), from_logits, self.multilabel)

        # Compute with JAX if the input or any fitted parameter (`self` is a pytree) is a JAX array.
        in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((rows, self, segment_indices)))
        rows = jnp.asarray(rows, jnp.float32) if in_jax else rows.astype(np.float64)
        if self.multilabel:  # A last axis of 1 marks each label's value as a binary score of its own.
            rows = rows[..., None]
        return self.calibrated(rows, segment_indices, from_logits).reshape(inputs.shape)

    def calibrated(self, values: Array, numbers: dict[str, Array], from_logits: bool) -> Array:
        """Converts to log space, calibrates and converts back: `predict` without its argument checks.

        It uses only array operations, so that `export` can trace it into SQL or ONNX.

        Args:
          values: `[N, K]` predictions, `[N, 1]` binary scores or `[N, L, 1]` multi-label scores.
          numbers: each row's segment index, `[N]`, by column name. Empty for no per-segment corrections.
          from_logits: whether `values` holds logits.

        Returns:
          Probabilities in the shape of `values`, with NaN for an invalid row.
        """
        xp = values.__array_namespace__()
        is_score = values.shape[-1] == 1
        # Calibration works on class 1's log-odds, so a score of class 0 is negated before it and after it.
        sign = -1 if is_score and self.positive == 0 else 1
        if from_logits and self.logit_scale != 1:
            values = values / self.logit_scale
        logs = sign * to_log_space(values if from_logits else xp.clip(values, 0, 1), from_logits)
        if self.method != "identity" or numbers:  # There is a map or a per-segment correction to apply.
            logs = self.limits.applied(logs, from_logits)  # Clips log(0) and the like to finite bounds.
            if self.multilabel:
                logs = self.mapped(logs[..., 0], numbers={})[..., None]  # The map takes and gives `[N, L]`.
            else:
                logs = self.mapped(logs, numbers)
        # A score gets a sigmoid. Classes get a softmax, for which two classes' log-odds become two logits.
        probs = probabilities(sign * logs) if is_score else probabilities(expand_log_odds(logs))
        return xp.where(valid_rows(values, from_logits)[..., None], probs, xp.nan)

    def distributions(self, probs: np.ndarray) -> np.ndarray:
        """Reshapes `predict`'s output to `[N, L, K]`: one distribution per row, or one per label of a row."""
        num_classes = len(self.class_names)
        if not self.multilabel and probs.ndim > 1 and probs.shape[-1] == num_classes:
            return probs.reshape(-1, 1, num_classes)
        # Otherwise each value is the probability of class `positive` (0 or 1), which expands to K = 2.
        scores = probs.reshape(-1, num_classes if self.multilabel else 1)
        return np.stack([1 - scores, scores] if self.positive else [scores, 1 - scores], -1)

    def output_columns(self, width: int) -> list[str]:
        """Returns the names of the probability columns that `predict` adds to `width` columns of scores."""
        return ["calibrated"] if width == 1 else [f"p_{name}" for name in self.class_names]

    def export(
        self,
        path: str | os.PathLike,
        *,
        dialect: str = "duckdb",
        table: str = "scores",
        columns: Sequence[str] = (),
        keep_columns: Sequence[str] = (),
    ) -> str:
        """Exports the calibrator, with its segment corrections and rule, as a SQL query or an ONNX model.

        Args:
          path: a `.sql` or `.onnx` file. They need the extras `sql` and `onnx`.
          dialect: "duckdb", "postgres", "sqlite", "spark", "databricks", "bigquery" or "snowflake".
          table: the table or view that the query reads.
          columns: the columns of scores: one per class, or one binary score. Default: those that it was
            fitted on, or else `score`, `prob_CLASS` or `logit_CLASS`.
          keep_columns: the table's columns that the query returns. Default: all.

        Returns:
          A sentence that says what the file reads and returns.
        """
        return formula.export(
            self, local_path(path, "The export's path"), dialect, table, columns, keep_columns
        )

    def to_sql(
        self,
        dialect: str = "duckdb",
        table: str = "scores",
        *,
        columns: Sequence[str] = (),
        keep_columns: Sequence[str] = (),
    ) -> str:
        """Returns the SQL query that `export` would write. It needs the extra `sql`.

        Args:
          dialect: as for `export`, like the other arguments.
          table: the table or view that the query reads.
          columns: the columns of scores.
          keep_columns: the table's columns that the query returns.
        """
        return formula.to_sql(self, dialect, table, columns, keep_columns)[0]

    def decide(self, frame: Any, **flags: Any) -> "pd.DataFrame":
        """Calibrates and decides new rows, exactly as the `predict` command does.

        Args:
          frame: a DataFrame with the columns that it was fitted on, or an array of predictions.
          **flags: `score_column`, `class_columns` or `from_logits`, as for that command.

        Returns:
          The columns that `predict` adds, on the frame's index: the probabilities and, with a rule,
          `decision` and `refer`. Where `refer` is true, `decision` is only a suggestion for the person.
        """
        from adacal_jax.serving.deployment import Deployment  # It builds on this module.

        return Deployment(self).decide(frame, **flags)

    def monitor(self, frame: Any, **flags: Any) -> "Monitoring":
        """Checks new rows for drift and loss of performance, as the `monitor` command does.

        Args:
          frame: a DataFrame of the new rows.
          **flags: that command's flags, such as `time_column="date"`. `reference` and `labels` may be
            DataFrames.

        Returns:
          The results, which a notebook shows as a page.
        """
        from adacal_jax.serving.monitor.monitor import monitor_frame  # It builds on this module.

        return monitor_frame(self, frame, **flags)

    def to_json(self) -> str:
        """Returns the text of `calibrator.json`."""
        # Format 3 adds only `logit_scale`. A file that does not need it stays readable by readers of 2.
        version = 2 if self.logit_scale == 1 else FORMAT_VERSION
        content = {"kind": KIND, "format_version": version, **jsonable(self)}
        content["checksum"] = _checksum(content)
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in content.items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def save(self, path: str | os.PathLike) -> None:
        """Saves the calibrator as JSON, for `posthoc.load` and `adacal predict`.

        Args:
          path: the local file to write.
        """
        write_text(local_path(path, "The calibrator's path"), self.to_json())


def _checksum(content: dict) -> str:
    """Hashes the parsed values, so that reformatting the JSON (such as 1.0 to 1) keeps the checksum valid."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _read_checked_json(path: Path) -> dict:
    """Reads a `calibrator.json`, and raises if it is missing, damaged, edited or from a newer release."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"There is no file {path}.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is not a calibrator: {error}.") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise UserError(f"{path} is not a calibrator. evaluate writes one as calibrator.json.")
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a newer release. Upgrade adacal_jax.")
    # The checksum covers the other fields, so it is removed before it is recomputed.
    if content.pop("checksum", None) != _checksum(content):
        raise UserError(
            f"{path} is damaged or was edited: its checksum is wrong. Restore it, or fit it again."
        )
    if content["method"] not in maps_for(content.get("multilabel", False)):
        raise UserError(f"{path} uses {content['method']}, from a newer release. Upgrade adacal_jax.")
    return content


def load(path: str | os.PathLike) -> Calibrator:
    """Loads a calibrator that `Calibrator.save` wrote. Raises if the file's checksum does not match.

    Args:
      path: the local JSON file.

    Returns:
      The saved `Calibrator`.
    """
    calibrator = from_jsonable(Calibrator, _read_checked_json(local_path(path, "The calibrator's path")))
    if calibrator.rule is None or calibrator.rule.kind == "costs":  # There is no threshold.
        return calibrator
    threshold = np.array(calibrator.rule.threshold, np.float64)
    threshold[np.isnan(threshold)] = np.inf  # JSON holds an infinite threshold as null, which became NaN.
    return dataclasses.replace(calibrator, rule=dataclasses.replace(calibrator.rule, threshold=threshold))
