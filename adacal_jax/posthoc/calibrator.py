"""A fitted calibrator, and its file."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import jsonable, local_path, write_text
from adacal_jax.metrics.arguments import Array, as_array
from adacal_jax.metrics.log_space import Limits, as_logits, log_softmax, probabilities, to_logs
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.corrections import corrected
from adacal_jax.posthoc.segments import Cut, Segments, named_columns
from adacal_jax.posthoc.table import MAPS
from adacal_jax.tasks.arrays import checked_form
from adacal_jax.tasks.values import refuse_invalid, valid_rows

FORMAT_VERSION = 1
KIND = "adacal_jax calibrator"
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """What `calibrate` and `load` return. It is a pytree.

    Attributes:
      method: the name of the map that was chosen, such as "temperature".
      parameters: that map's arrays.
      class_names: the classes, in the order of the columns.
      from_logits: it was fitted on logits.
      candidates: each candidate with its cross-validated NLL, where `auto` chose.
    """

    method: str = dataclasses.field(metadata=_STATIC)
    parameters: Parameters
    class_names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    from_logits: bool = dataclasses.field(metadata=_STATIC)
    candidates: tuple[tuple[str, float], ...] = dataclasses.field(default=(), metadata=_STATIC)
    limits: Limits = dataclasses.field(default=Limits(), metadata=_STATIC)
    cuts: tuple[Cut, ...] = dataclasses.field(default=(), metadata=_STATIC)
    corrections: tuple[np.ndarray, ...] = ()  # A table for each cut.
    # Of the table that it was fitted on.
    columns: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    positive: int = dataclasses.field(default=1, metadata=_STATIC)  # The class that a lone score is for.

    def __repr__(self) -> str:
        segments = "".join(f", by {cut.column}" for cut in self.cuts)
        return f"Calibrator({self.method}, {len(self.class_names)} classes{segments})"

    def mapped(self, logs: Array, numbers: dict[str, Array]) -> Array:
        """The map and the corrections, on the scale of `logs.py`. `numbers` are the rows' segments."""
        logs = MAPS[self.method].apply(self.parameters, logs)
        for cut, table in zip(self.cuts, self.corrections, strict=True):
            if cut.column in numbers:
                logs = corrected(
                    table, numbers[cut.column], logs if logs.shape[1] == 1 else log_softmax(logs)
                )
        return logs

    def _segment_numbers(self, segments: Segments | None, rows: int) -> dict[str, Array]:
        columns = named_columns(segments)
        if len(self.cuts) == 1 and list(columns) == ["segment"]:
            columns = {self.cuts[0].column: columns["segment"]}
        for cut in self.cuts if columns else ():
            if cut.column not in columns or columns[cut.column].size != rows:
                raise UserError(
                    f"segments needs a column {cut.column!r} with a value for each of the {rows} rows."
                )
        return {cut.column: cut.numbers(columns[cut.column]) for cut in self.cuts if columns}

    def predict(
        self, probs: ArrayLike, segments: Segments | None = None, *, from_logits: bool | None = None
    ) -> Array:
        """Calibrated probabilities in the shape of `probs`: float64 from NumPy's arrays, float32 from JAX's.

        Args:
          probs: `[..., K]`, or `[N]` scores of the positive class.
          segments: as for `calibrate`. Without them, and for a segment not seen there, no correction is
              added.
          from_logits: `probs` holds logits. By default, as when it was fitted.
        """
        from_logits = self.from_logits if from_logits is None else from_logits
        given, count = as_array(probs, "probs"), len(self.class_names)
        is_score = count == 2 and (given.ndim < 2 or given.shape[-1] == 1)
        if not is_score and given.shape[-1:] != (count,):
            raise UserError(f"This calibrator is for {count} classes, but probs has shape {given.shape}.")
        values = given.reshape(-1, 1) if is_score else checked_form(given, from_logits).reshape(-1, count)
        numbers = self._segment_numbers(segments, values.shape[0])
        if not isinstance(values, jax.core.Tracer):
            refuse_invalid(np.asarray(values, np.float64), from_logits)
        in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((values, self, numbers)))
        values = jnp.asarray(values, jnp.float32) if in_jax else values.astype(np.float64)
        xp = values.__array_namespace__()
        sign = -1 if is_score and self.positive == 0 else 1
        logs = sign * to_logs(values if from_logits else xp.clip(values, 0, 1), from_logits)
        if self.method != "identity" or numbers:
            logs = self.mapped(self.limits.applied(logs, from_logits), numbers)
        found = probabilities(sign * logs if is_score else as_logits(logs))
        return xp.where(valid_rows(values, from_logits)[:, None], found, xp.nan).reshape(given.shape)

    def save(self, path: str | os.PathLike) -> None:
        """Writes it as JSON, which `posthoc.load` and `python -m adacal_jax.predict` read."""
        content = {"kind": KIND, "format_version": FORMAT_VERSION, **jsonable(self)}
        lines = [
            f"  {json.dumps(k)}: {json.dumps(v)}"
            for k, v in (content | {"checksum": _checksum(content)}).items()
        ]
        write_text(local_path(path, "The calibrator's path"), "{\n" + ",\n".join(lines) + "\n}\n")


def _checksum(content: dict) -> str:
    """Of the values alone, so that a formatter which writes 1.0 as 1 does no harm."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _content(path: Path) -> dict:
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
    if content.pop("checksum", None) != _checksum(content):
        raise UserError(
            f"{path} is damaged or was edited: its checksum is wrong. Restore it, or fit it again."
        )
    if content["method"] not in MAPS:
        raise UserError(f"{path} uses {content['method']}, from a newer release. Upgrade adacal_jax.")
    return content


def load(path: str | os.PathLike) -> Calibrator:
    """Reads what `Calibrator.save` wrote. A file that has changed since is refused."""
    content = _content(local_path(path, "The calibrator's path"))
    return Calibrator(
        method=content["method"],
        parameters={name: np.array(value, np.float64) for name, value in content["parameters"].items()},
        class_names=tuple(content["class_names"]),
        from_logits=content["from_logits"],
        candidates=tuple(map(tuple, content["candidates"])),
        limits=Limits(**content["limits"]),
        cuts=tuple(
            Cut(c["column"], tuple(c["names"]), c["edges"] and tuple(c["edges"])) for c in content["cuts"]
        ),
        corrections=tuple(np.array(table, np.float64) for table in content["corrections"]),
        columns=tuple(content["columns"]),
        positive=content["positive"],
    )
