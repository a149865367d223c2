"""The errors that a command shows as one line, without a traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a flag, a file or an array. The message names the cause and the cure."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UserError:
    """The error for a name that is not in a table."""
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(valid)}.")
