"""NumPy's and SciPy's own threads."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import threadpoolctl

P = ParamSpec("P")
T = TypeVar("T")


def on_one_thread(function: Callable[P, T]) -> Callable[P, T]:
    """On our small products the two libraries' pools spin against each other, and take ten times as long."""

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        with threadpoolctl.threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return limited
