"""Describes the public interface. `fixtures/released*.json` hold this description of each release."""

import dataclasses
import importlib
import inspect
import re

MODULES = (
    "",
    ".averaging",
    ".conformal",
    ".controller",
    ".data",
    ".losses",
    ".methods",
    ".metrics",
    ".mixing",
    ".posthoc",
    ".reporting",
    ".runs",
)
WITHOUT_ALL = {".errors": ["UserError"], ".models": ["MODELS", "Classifier", "build_backbone"]}


def parameters(function):
    """`[name, kind, default]` for each parameter. A default that is no plain value counts as "object"."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "object"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, re.sub("<.*>", "", default(p.default))] for p in found]


def members(kind):
    """The public attributes that a class of ours declares."""
    names = {name for base in kind.__mro__ if base.__module__.startswith("adacal_jax") for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def interface():
    """Each public name, with its parameters, or None if it cannot be called."""
    found = {}
    for path in (*MODULES, *WITHOUT_ALL):
        module = importlib.import_module(f"adacal_jax{path}")
        for name in WITHOUT_ALL.get(path) or module.__all__:
            value, key = getattr(module, name), f"adacal_jax{path}.{name}"
            found[key] = parameters(value) if callable(value) and name != "UserError" else None
            if inspect.isclass(value) and path != ".models":
                for member in members(value):
                    attribute = inspect.getattr_static(value, member, None)
                    is_method = inspect.isfunction(attribute) or isinstance(attribute, classmethod)
                    found[f"{key}.{member}"] = parameters(getattr(value, member)) if is_method else None
    return found


def flags(command, capsys):
    """The flags that a command's --help lists."""
    try:
        importlib.import_module(f"adacal_jax.{command}").main(["--help"])
    except SystemExit:
        return sorted(re.findall(r"^  --(?:\[no\])?(\w+):", capsys.readouterr().out, re.MULTILINE))
