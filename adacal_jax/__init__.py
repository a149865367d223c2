"""Train calibrated classifiers, and measure calibration honestly, in JAX."""

import lazy_loader

__version__ = "0.2.0"

# `__init__.pyi` lists the names, each of which is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
