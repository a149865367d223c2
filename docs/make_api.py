"""Writes api.md from the docstrings of every name in an `__all__`: python docs/make_api.py"""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path

MODULES = (
    "runs",
    "data",
    "metrics",
    "posthoc",
    "decisions",
    "conformal",
    "sklearn",
    "reporting",
    "losses",
    "mixing",
    "averaging",
    "controller",
    "methods",
)
_OPENING = """# API reference

Generated from the docstrings by `python docs/make_api.py`. `Config`, `Dataset`, `train`, `load` and
`run_sweep` are also in `adacal_jax` itself. Bad input raises `adacal_jax.errors.UserError`, a `ValueError`.
"""


def _signature(function: Callable) -> str:
    """Without types, and with `...` for a default that is no plain value."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_"):
            default = parameter.default
            is_plain = default is parameter.empty or re.fullmatch(r"[^<A-Z]*|None|True|False", repr(default))
            shown = default if is_plain else ...
            parameters.append(parameter.replace(annotation=parameter.empty, default=shown))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _text(value: object) -> str:
    """A docstring as Markdown: arguments as a list, and examples as code."""
    blocks = []
    for block in inspect.cleandoc(value.__doc__ or "").split("\n\n"):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif re.match(r"(Args|Attributes|Returns):\n", block):
            block = re.sub(r"^  (\w[\w, ]*): ", r"- `\1`: ", block.replace(":\n", ":\n\n", 1), flags=re.M)
        blocks.append(block)
    return "\n\n".join(blocks)


def _class(name: str, kind: type) -> Iterator[str]:
    settings = [f for f in dataclasses.fields(kind) if f.metadata] if name == "Config" else []
    yield f"### `{name}`"
    if not (kind.__doc__ or "").startswith(f"{name}("):  # Python's own, where a class has none.
        yield _text(kind)
    if settings:
        rows = (f"| `{f.name}` | `{f.default!r}` | {f.metadata['help']} |" for f in settings)
        yield "\n".join(["| Field and flag | Default | Meaning |", "|---|---|---|", *rows])
    for member, raw in vars(kind).items():
        value = getattr(raw, "__func__", None) or getattr(raw, "fget", None) or getattr(raw, "func", raw)
        if inspect.isfunction(value) and value.__doc__ and not member.startswith("_"):
            is_called = inspect.isfunction(raw) or isinstance(raw, classmethod)
            yield f"#### `{name}.{member}{_signature(value) if is_called else ''}`\n\n{_text(value)}"


def _module(path: str) -> Iterator[str]:
    module = importlib.import_module(path)
    yield f"## `{path}`\n\n{_text(module)}"
    values = {name: getattr(module, name) for name in module.__all__}
    for name, value in values.items():
        if inspect.isclass(value):
            yield from _class(name, value)
        elif callable(value):
            yield f"### `{name}{_signature(value)}`\n\n{_text(value)}"
    if constants := [f"`{name}`" for name, value in values.items() if not callable(value)]:
        yield f"### Constants\n\n{', '.join(constants)}."


def page() -> str:
    parts = [part for name in MODULES for part in _module(f"adacal_jax.{name}")]
    return "\n\n".join([_OPENING.strip(), *filter(None, map(str.strip, parts))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
