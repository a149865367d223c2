"""Dataclass fields that double as command-line flags, and the validation of their values."""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from adacal_jax._io.files import local_path
from adacal_jax.errors import UserError, unknown

T = TypeVar("T")

_ACCEPTED: dict[type, type | tuple[type, ...]] = {
    int: numbers.Integral,
    float: numbers.Real,
    str: (str, os.PathLike),
    bool: bool,
}


def setting(
    default: object,
    text: str,
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
    choices: Sequence[str] = (),
    is_path: bool = False,
    accumulates: bool = False,
    role: object = None,
) -> Any:
    """Returns a dataclass field that carries a flag's help text and validation rules.

    Args:
      default: the default value.
      text: the `--help` text.
      least: inclusive lower bound.
      above: exclusive lower bound.
      below: exclusive upper bound.
      choices: the allowed values. Empty allows any.
      is_path: whether the value must be a local path, not a URL.
      accumulates: a repeated flag adds to this comma-separated list, instead of replacing it.
      role: stored in the field's metadata, for the dataclass's own use.
    """
    rules = {"least": least, "above": above, "below": below, "choices": choices, "is_path": is_path}
    return dataclasses.field(
        default=default, metadata={"help": text, "role": role, "accumulates": accumulates, **rules}
    )


def value_type(field: dataclasses.Field) -> type:
    """Returns a field's type without its `| None`: `int` for `int | None`."""
    return (typing.get_args(field.type) or (field.type,))[0]  # type: ignore[return-value]


def checked(field: dataclasses.Field, value: Any) -> object:
    """Validates `value` against the field's rules, and returns it converted to the field's type."""
    kind, rules, name = value_type(field), field.metadata, field.name
    if type(value) is type(field.default) and value == field.default:  # The default, even None, is valid.
        return value
    # A bool is an `Integral` to Python, but is not accepted as a number.
    if not isinstance(value, _ACCEPTED[kind]) or (isinstance(value, bool) and kind is not bool):
        raise UserError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    value = kind(value)
    if rules["is_path"]:
        local_path(value, name)
    if rules["choices"] and value not in rules["choices"]:
        raise unknown(name, value, rules["choices"])
    if kind in (int, float):
        if not math.isfinite(value):
            raise UserError(f"{name} must be finite, not {value}.")
        if value < rules["least"]:
            raise UserError(f"{name} must be at least {rules['least']}, not {value}.")
        if value <= rules["above"]:
            raise UserError(f"{name} must be above {rules['above']}, not {value}.")
        if value >= rules["below"]:
            raise UserError(f"{name} must be below {rules['below']}, not {value}.")
    return value


def check_share(value: float, name: str) -> None:
    """Raises unless `value` lies strictly between 0 and 1."""
    if not 0 < value < 1:
        raise UserError(f"{name} must be between 0 and 1, not {value}.")


def borrowed(owner: type, name: str, role: object) -> Any:
    """Returns a copy of another dataclass's setting, with its own `role`."""
    field = next(field for field in dataclasses.fields(owner) if field.name == name)
    return dataclasses.field(default=field.default, metadata={**field.metadata, "role": role})


def from_keywords(flags: type[T], **keywords: Any) -> T:
    """Returns the dataclass `flags(**keywords)`, after converting its `list[str]` fields to lists of strings.

    For such a field, a single value is accepted too: "age" becomes ["age"], and (1, 2) becomes ["1", "2"].
    """
    for field in dataclasses.fields(flags):  # type: ignore[arg-type]
        value = keywords.get(field.name)
        if value is not None and value_type(field) == list[str]:
            items = [value] if np.ndim(value) == 0 else value  # A lone string or number has no dimensions.
            keywords[field.name] = list(map(str, items))
    return flags(**keywords)
