"""Command-line flags, generated from the fields of dataclasses."""

import dataclasses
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
    """Returns the text of `--help`. `sections` maps titles to flag names, and a flag is listed only once."""
    lines, listed = [usage.rstrip()], set()
    for title, names in sections.items():
        lines.append(f"\n{title}:")
        for flag in (parser[name] for name in names.split() if name not in listed):
            # Not `if not flag.default`: a default of 0 or "" is shown.
            default = "" if flag.default is None or flag.default is False else f" Default: {flag.default}."
            text = f"  --{'[no]' if flag.boolean else ''}{flag.name}: {flag.help}{default}"
            lines.append(textwrap.fill(text, 100, subsequent_indent=" " * 6, break_on_hyphens=False))
            listed.add(flag.name)
    return "\n".join([*lines, "\nIn every command:\n  --flagfile: Read flags from this file."])


def _define_flag(parser: flags.FlagValues, field: dataclasses.Field, is_list: bool) -> None:
    """Adds the flag of a dataclass field to `parser`. With `is_list`, it takes comma-separated values."""
    define, help_text = _DEFINERS[value_type(field)], field.metadata["help"]
    if field.metadata.get("choices"):
        help_text += f" One of {', '.join(field.metadata['choices'])}."
    if is_list:
        define, help_text = flags.DEFINE_list, f"{help_text} Takes a comma-separated list."
    if field.metadata["accumulates"]:
        define, help_text = flags.DEFINE_multi_string, f"{help_text} May be repeated."
    # absl's list parser takes its default as text.
    default = str(field.default) if is_list and field.default is not None else field.default
    define(field.name, default, help_text, flag_values=parser)


def _flag_value(field: dataclasses.Field, parsed: Any, is_list: bool) -> object:
    """Converts what absl parsed for a flag to the type of its field or, with `is_list`, to a list of them.

    `parsed` is one of three things:

    - for a flag that may be repeated (it "accumulates"), one string per use: `--a=x --a=y,z` is ["x", "y,z"];
    - with `is_list`, the strings between the commas: `--a=1,2` is ["1", "2"];
    - otherwise a single value, which absl has already converted.
    """
    field_type = value_type(field)
    if field.metadata["accumulates"]:
        kept: list[str] = []
        for text in parsed:
            # An empty value clears those before it, such as a flag file's.
            kept = [*kept, text] if text else []
        # A `str` field gets "x,y,z", and a list field ["x", "y", "z"].
        return ",".join(kept) if field_type is str else flags.ListParser().parse(",".join(kept))
    try:
        return [field_type(item) for item in parsed] if is_list else parsed
    except ValueError as error:
        raise UserError(f"--{field.name} takes a list of {field_type.__name__} values: {error}.") from None


def parse(
    argv: Sequence[str], usage: str, sections: Mapping[str, str], *classes: type, lists: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Parses the command line against the fields of the given dataclasses. On `--help`, prints and exits.

    Args:
      argv: the arguments, without the program name.
      usage: the text that `--help` prints above the flags.
      sections: the titles of `--help`, each with the names of its flags, separated by spaces.
      *classes: dataclasses whose fields were declared with `setting`.
      lists: the names of fields that accept several comma-separated values.

    Returns:
      One dict per dataclass, holding only the flags that the user passed.
    """
    parser = flags.FlagValues()
    parser.set_gnu_getopt(True)
    for cls in classes:
        for field in dataclasses.fields(cls):
            _define_flag(parser, field, is_list=field.name in lists)
    if {"-h", "--help", "--helpfull"} & set(argv):
        print(_help(parser, usage, sections))
        raise SystemExit(0)
    try:
        positional = parser(["", *argv])[1:]  # absl expects, and returns, a program name first.
    except flags.Error as error:
        raise UserError(f"{error} (--help lists the flags).") from None
    if positional:
        raise UserError(
            f"Unexpected argument {positional[0]!r}. Write flags as --name=value; --help lists them."
        )
    return [
        {
            field.name: _flag_value(field, parser[field.name].value, is_list=field.name in lists)
            for field in dataclasses.fields(cls)
            if parser[field.name].present
        }
        for cls in classes
    ]
