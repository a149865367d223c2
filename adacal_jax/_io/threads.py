"""Limiting the BLAS threads of NumPy and SciPy."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import threadpoolctl

P = ParamSpec("P")
T = TypeVar("T")


def on_one_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates `function` to run with a single BLAS thread.

    On our small matrix products, NumPy's and SciPy's thread pools contend and run ten times slower.
    """

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        with threadpoolctl.threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return limited
