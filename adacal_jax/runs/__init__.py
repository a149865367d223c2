"""Run configuration, and the functions that train, load and sweep runs."""

import lazy_loader

# `__init__.pyi` lists the names, each of which is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
