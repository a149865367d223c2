"""Exports that load on first use, so that importing one name does not load every library."""

import importlib
from collections.abc import Callable, Mapping


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`. `homes` gives the module that defines each name, or that the name is."""

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"adacal_jax.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return load
