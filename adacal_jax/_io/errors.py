"""The errors that a command shows as one line, without a traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a flag, a file or an array. The message says what is wrong and how to fix it."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UserError:
    """Returns the error for an unknown name, listing the valid choices."""
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(valid)}.")
