"""Limiting the BLAS threads of NumPy and SciPy."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import threadpoolctl

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


def on_one_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates `function` to run with a single BLAS thread.

    On our small matrix products, NumPy's and SciPy's thread pools contend and run ten times slower.
    """

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        with threadpoolctl.threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return limited


def in_parallel(function: Callable[[Item], T], items: Iterable[Item], values: int) -> list[T]:
    """Maps a NumPy function over `items`, on two threads if the calls are large.

    `values` is the number of array elements that each call works on.
    """
    if values < 200_000:
        return list(map(function, items))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))
