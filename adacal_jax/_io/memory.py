"""Refusing what will not fit, before the system kills the process for it."""

import os
from pathlib import Path

from adacal_jax._io.errors import UserError


def _limit() -> float:
    """The machine's memory, or the tightest limit of this process's control groups (Docker, Slurm)."""
    try:
        limit = float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except (AttributeError, ValueError):
        return float("inf")
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, kind, group = line.split(":", 2)
        root, name = ("memory", "memory.limit_in_bytes") if kind == "memory" else ("", "memory.max")
        for folder in (Path(group), *Path(group).parents):
            file = Path("/sys/fs/cgroup", root, folder.relative_to("/"), name)
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limit = min(limit, int(text))
    return limit


def check_fits(size: int, what: str, cure: str, copies: int = 3) -> None:
    """Raises unless `copies` of `size` bytes fit: as read, as split, and on the device."""
    if copies * size > (limit := _limit()):
        raise UserError(
            f"{what} would take {size / 1e9:,.1f} GB, and {copies * size / 1e9:,.1f} GB with working copies, "
            f"but there are {limit / 1e9:,.1f} GB of memory. {cure}"
        )
