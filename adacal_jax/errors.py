"""`UserError`, the `ValueError` for invalid input. A command shows it as one line, without a traceback."""

import textwrap
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a flag, a file or an array. The message says what is wrong and how to fix it."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UserError:
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(valid)}.")


def one_line(error: BaseException) -> str:
    """Returns another library's error message as one line of at most 600 characters.

    The lines are joined, not cut after the first, because the cause is often on a later one.
    """
    return textwrap.shorten(str(error) or repr(error), 600, placeholder=" ...")
