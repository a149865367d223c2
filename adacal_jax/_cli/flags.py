"""Command-line flags, generated from the fields of dataclasses."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from absl import flags

from adacal_jax._io.settings import value_type
from adacal_jax.errors import UserError

_DEFINERS: dict[object, Callable] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list[str]: flags.DEFINE_list,
}


def _help(parser: flags.FlagValues, usage: str, sections: Mapping[str, str]) -> str:
    """Lists the flags by section, each in the first section that names it."""
    lines, listed = [usage.rstrip()], set()
    for title, names in sections.items():
        lines.append(f"\n{title}:")
        for flag in (parser[name] for name in names.split() if name not in listed):
            default = "" if flag.default is None or flag.default is False else f" Default: {flag.default}."
            text = f"  --{'[no]' if flag.boolean else ''}{flag.name}: {flag.help}{default}"
            lines.append(textwrap.fill(text, 100, subsequent_indent=" " * 6, break_on_hyphens=False))
            listed.add(flag.name)
    return "\n".join([*lines, "\nIn every command:\n  --flagfile: Read flags from this file."])


def parse(
    argv: Sequence[str], usage: str, sections: Mapping[str, str], *kinds: type, lists: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Parses the command line against the fields of the given dataclasses. On `--help`, prints and exits.

    Args:
      argv: the arguments, without the program name.
      usage: the text that `--help` prints above the flags.
      sections: the titles of `--help`, each with the names of its flags, separated by spaces.
      *kinds: dataclasses whose fields were declared with `setting`.
      lists: the names of fields that accept several comma-separated values.

    Returns:
      One dict per dataclass, holding only the flags that the user passed.
    """
    parser = flags.FlagValues()
    parser.set_gnu_getopt(True)
    types = {field.name: value_type(field) for kind in kinds for field in dataclasses.fields(kind)}
    accumulating = set()
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):
        define, text = _DEFINERS[types[field.name]], field.metadata["help"]
        if field.metadata.get("choices"):
            text += f" One of {', '.join(field.metadata['choices'])}."
        if field.name in lists:
            define, text = flags.DEFINE_list, f"{text} Takes a comma-separated list."
        if field.metadata["accumulates"]:
            define, text = flags.DEFINE_multi_string, f"{text} May be repeated."
            accumulating.add(field.name)
        default = str(field.default) if field.name in lists and field.default is not None else field.default
        define(field.name, default, text, flag_values=parser)
    if {"-h", "--help", "--helpfull"} & set(argv):
        print(_help(parser, usage, sections))
        raise SystemExit(0)
    try:
        positional = parser(["", *argv])[1:]
    except flags.Error as error:
        raise UserError(f"{error} (--help lists the flags).") from None
    if positional:
        raise UserError(
            f"Unexpected argument {positional[0]!r}. Write flags as --name=value; --help lists them."
        )

    def value(name: str) -> object:
        parsed: Any = parser[name].value
        if name in accumulating:  # An empty value clears what came before it, such as a flag file's.
            text = functools.reduce(lambda text, part: f"{text},{part}" if text and part else part, parsed)
            return text if types[name] is str else flags.ListParser().parse(text)
        try:
            return [types[name](item) for item in parsed] if name in lists else parsed
        except ValueError as error:
            raise UserError(f"--{name} takes a list of {types[name].__name__} values: {error}.") from None

    return [
        {f.name: value(f.name) for f in dataclasses.fields(kind) if parser[f.name].present} for kind in kinds
    ]
