"""The names of a run folder's files, and reading those that are text."""

import json
from pathlib import Path
from typing import Any

from adacal_jax.errors import UserError

FORMAT_VERSION = 1

CONFIG = "config.json"
HISTORY = "history.jsonl"
RESULTS = "results.json"
PREDICTIONS = "predictions.npz"
LEARNED_EPOCHS = "learned_epochs.npy"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
FAILURE = "failure.json"
ALL = (CONFIG, HISTORY, RESULTS, PREDICTIONS, LEARNED_EPOCHS, REPORT, CHECKPOINTS, TENSORBOARD)

# The settings in a config that belong to its method.
METHOD_SETTINGS = ("strength", "adapt_rate", "adapt_start", "class_signal", "top_r", "threshold")


def _parse(text: bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _read_versioned(path: Path) -> dict[str, Any]:
    content = _parse(path.read_bytes(), path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by adacal_jax: it has no format_version.")
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {content['format_version']}, from a newer release. Upgrade adacal_jax."
        )
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}.")
    return _read_versioned(folder / CONFIG)


def unfinished(folder: Path) -> UserError:
    return UserError(f"The run in {folder} is not finished. Train with the same settings again to resume it.")


def read_results(folder: Path) -> dict[str, Any]:
    if not (folder / RESULTS).is_file():
        raise unfinished(folder)
    return _read_versioned(folder / RESULTS)


def read_history(folder: Path) -> list[dict[str, Any]]:
    return [_parse(line, folder / HISTORY) for line in (folder / HISTORY).read_bytes().splitlines()]


def status(folder: Path) -> str:
    marks = ((FAILURE, "failed"), (RESULTS, "done"), (CONFIG, "unfinished"))
    return next((word for name, word in marks if (folder / name).exists()), "to do")


def run_folders(parent: Path) -> list[Path]:
    """The runs directly inside `parent`, finished or not."""
    found = sorted({path.parent for name in (CONFIG, FAILURE) for path in parent.glob(f"*/{name}")})
    if not found:
        raise UserError(f"There are no run folders in {parent}.")
    return found
