"""Exports that load on first use, so that importing one name does not load every library."""

import importlib
from collections.abc import Callable, Mapping


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """Returns a module-level `__getattr__` that imports each exported name on first use.

    Args:
      package: the exporting module's name, for error messages.
      homes: maps each name to the module that defines it, relative to `adacal_jax`. A name that maps to
        itself exports that module.
    """

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"adacal_jax.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return load
