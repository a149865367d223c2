"""The error for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator

from adacal_jax.errors import UserError


class MissingExtra(UserError, ImportError):
    """An optional dependency is missing. The message has the install command."""


@contextlib.contextmanager
def needs_extra(extra: str, package: str) -> Iterator[None]:
    """Wraps the import of `package`, which the named extra of `setup.cfg` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {package}. Install it with `pip install {package}`, "
            f"or in a clone of adacal_jax with `pip install '.[{extra}]'`."
        ) from error
