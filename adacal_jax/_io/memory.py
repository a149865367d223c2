"""Checking that data fits in memory, to raise a clear error instead of being OOM-killed."""

import ctypes
import functools
import os
import sys
from pathlib import Path

from adacal_jax.errors import UserError


@functools.cache
def _limit() -> float:
    """Returns the usable memory in bytes: physical RAM, or the tightest cgroup limit (Docker, Slurm)."""
    try:
        limit = float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except (AttributeError, ValueError):  # The platform does not tell, as on Windows.
        return float("inf")
    cgroups = Path("/proc/self/cgroup")
    if not cgroups.exists():
        return limit
    for line in cgroups.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        # Where cgroup v1 keeps the limit, or else where v2 does.
        mount, name = ("memory", "memory.limit_in_bytes") if controller == "memory" else ("", "memory.max")
        for folder in (Path(cgroup), *Path(cgroup).parents):  # A parent's limit applies too.
            file = Path("/sys/fs/cgroup", mount, folder.relative_to("/"), name)
            # The file says "max" if there is no limit.
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limit = min(limit, int(text))
    return limit


def check_fits(size: int, what: str, cure: str, copies: int = 3) -> None:
    """Raises if `copies` copies of `size` bytes do not fit in memory.

    Args:
      size: the size of one copy, in bytes.
      what: a description of the data, which starts the error message.
      cure: advice, which ends the error message.
      copies: the default counts the data as loaded, after splitting, and on the device.
    """
    if copies * size > (limit := _limit()):
        raise UserError(
            f"{what} would take {size / 1e9:,.1f} GB, and {copies * size / 1e9:,.1f} GB with working copies, "
            f"but there are {limit / 1e9:,.1f} GB of memory. {cure}"
        )


def release_freed_memory() -> None:
    """Returns glibc's free pages to the OS. It changes no setting of the allocator."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
