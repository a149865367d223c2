"""Tells a report's own files from a user's files of the same names, which are never replaced."""

import base64
import os
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.files import remove_partials

MARK = "adacal_jax"
PICTURES = (
    "reliability",
    "reliability_scaled",
    "reliability_calibrated",
    "risk_coverage",
    "thresholds",
    "segments",
    "shift",
    "strength",
    "learned_epochs",
)
_PAGE_MARK = b".verdict.undetected { border-color"  # Every release's pages have this CSS rule.


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and not path.is_symlink() else b""


def is_our_page(path: Path) -> bool:
    """Returns whether `path` is an HTML page that this package wrote."""
    return _PAGE_MARK in _content(path)


def is_our_picture(path: Path, page: Path) -> bool:
    """Returns whether `path` is a plot that this package wrote.

    Plots are recognised by their PNG metadata or, for the first release, by their embedded copy in `page`.
    """
    png = _content(path)
    return f"Software\0{MARK}".encode() in png[:200] or bool(
        png and is_our_page(page) and base64.b64encode(png) in _content(page)
    )


def foreign_files(folder: Path) -> list[Path]:
    """Returns the files in `folder` that are named like a report's files but were not written by a report."""
    page, results, calibrator = (
        folder / file_names.REPORT,
        folder / file_names.RESULTS,
        folder / file_names.CALIBRATOR,
    )
    ours = {
        page: is_our_page(page),
        results: all(
            key in _content(results) for key in (b'"format_version"', b'"verdict"', b'"test_scaled"')
        ),
        calibrator: f'"{MARK} calibrator"'.encode() in _content(calibrator),
    }
    ours |= {(path := folder / f"{name}.png"): is_our_picture(path, page) for name in PICTURES}
    return [path for path, is_ours in ours.items() if os.path.lexists(path) and not is_ours]


def remove_report(folder: Path) -> None:
    """Removes an earlier report's files, and their partial copies. `foreign_files` must be empty."""
    for name in (
        *(f"{name}.png" for name in PICTURES),
        file_names.REPORT,
        file_names.CALIBRATOR,
        file_names.RESULTS,
    ):
        (folder / name).unlink(missing_ok=True)
        remove_partials(folder, name)
