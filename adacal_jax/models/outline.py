"""A stable text description of a user's model, which tells it from other models."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Mapping

import flax.linen as nn
import jax
import numpy as np


def outline(value: object) -> str:
    """Returns a module's class and fields as text that is the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        skipped = ("parent", "name") if isinstance(value, nn.Module) else ()  # Flax adds these two.
        fields = [field for field in dataclasses.fields(value) if field.name not in skipped]
        # Flax's layers gain fields between releases, so those that have their default are left out.
        if type(value).__module__.startswith("flax."):
            fields = [field for field in fields if getattr(value, field.name) is not field.default]
        settings = ", ".join(f"{field.name}={outline(getattr(value, field.name))}" for field in fields)
        return f"{type(value).__name__}({settings})"
    if isinstance(value, functools.partial):
        return f"partial{outline([value.func, value.args, value.keywords])}"
    if isinstance(value, Mapping) or hasattr(value, "to_dict"):  # A mapping, or a configuration object.
        items = value.items() if isinstance(value, Mapping) else value.to_dict().items()
        return "{" + ", ".join(sorted(f"{key}: {outline(item)}" for key, item in items)) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(outline, value))}]"
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)
        return repr(array.item()) if array.size == 1 else hashlib.sha256(array.tobytes()).hexdigest()[:8]
    if isinstance(value, bool | int | float | str | enum.Enum | np.dtype | None):
        return repr(value)
    # A function, a class or any other object: its repr may hold a memory address.
    return getattr(value, "__name__", type(value).__name__)
