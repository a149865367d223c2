"""The names of a run folder's files, and reading those that are text."""

import json
import typing
from pathlib import Path

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json
from adacal_jax.run_format.records import FORMAT_VERSION, RESULTS_VERSION, Description, Epoch, Failure

CONFIG = "config.json"
HISTORY = "history.jsonl"
RESULTS = "results.json"
PREDICTIONS = "predictions.npz"
CALIBRATOR = "calibrator.json"
LEARNED_EPOCHS = "learned_epochs.npy"
FROZEN = "frozen_backbone.npz"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
FAILURE = "failure.json"
ALL = (
    CONFIG,
    HISTORY,
    RESULTS,
    PREDICTIONS,
    CALIBRATOR,
    LEARNED_EPOCHS,
    FROZEN,
    REPORT,
    CHECKPOINTS,
    TENSORBOARD,
)

# What a run cannot be opened without. A setting that is absent beyond these has its default.
_NEEDED_SETTINGS = (
    "dataset",
    "method",
    "strength",
    "model",
    "width",
    "precision",
    "epochs",
    "batch_size",
    "seed",
    "num_bins",
)
_NEEDED_RESULTS = (
    "test",
    "test_scaled",
    "floors",
    "floors_scaled",
    "intervals",
    "temperature",
    "strength",
    "verdict",
    "notes",
)


def _missing(content: object, record: type) -> list[str]:
    """The keys of a `TypedDict`, and of those inside it, that `content` lacks."""
    found = content if isinstance(content, dict) else {}
    missing = sorted(record.__required_keys__ - found.keys())  # type: ignore[attr-defined]
    for key, kind in record.__annotations__.items():
        if key in found and typing.is_typeddict(kind):
            missing += [f"{key}.{inner}" for inner in _missing(found[key], kind)]
    return missing


def _require(path: Path, missing: list[str]) -> None:
    if missing:
        raise UserError(f"{path} is damaged: it lacks {missing[0]!r}. Restore it from a copy.")


def _read_versioned(path: Path, newest: int) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by adacal_jax: it has no format_version.")
    if content["format_version"] > newest:
        raise UserError(
            f"{path} has format {content['format_version']}, from a newer release. Upgrade adacal_jax."
        )
    return content


def read_description(folder: Path) -> Description:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}.")
    content = _read_versioned(folder / CONFIG, FORMAT_VERSION)
    _require(folder / CONFIG, _missing(content, Description))
    _require(
        folder / CONFIG, [f"config.{name}" for name in _NEEDED_SETTINGS if name not in content["config"]]
    )
    return typing.cast(Description, content)


def unfinished(folder: Path) -> UserError:
    return UserError(f"The run in {folder} is not finished. Train with the same settings again to resume it.")


def read_results(folder: Path) -> Json:
    if not (folder / RESULTS).is_file():
        raise unfinished(folder)
    content = _read_versioned(folder / RESULTS, RESULTS_VERSION)
    _require(folder / RESULTS, [key for key in _NEEDED_RESULTS if key not in content])
    return content


def read_history(folder: Path, epochs: int) -> list[Epoch] | None:
    """The history of a finished run, or None unless it holds every epoch."""
    try:
        history = [json.loads(line) for line in (folder / HISTORY).read_bytes().splitlines() if line.strip()]
    except (ValueError, FileNotFoundError):
        return None
    if any(_missing(record, Epoch) for record in history):
        return None
    return history if [record["epoch"] for record in history] == list(range(1, epochs + 1)) else None


def read_failure(folder: Path) -> Failure | None:
    """None unless the folder has a `failure.json` that a sweep wrote."""
    try:
        content = json.loads((folder / FAILURE).read_bytes())
    except (ValueError, FileNotFoundError):
        return None
    return None if _missing(content, Failure) else content


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()


def status(folder: Path) -> str:
    if read_failure(folder) is not None:
        return "failed"
    if (folder / RESULTS).exists():
        return "done"
    return "unfinished" if (folder / CONFIG).exists() else "to do"


def run_folders(parent: Path) -> list[Path]:
    """The runs directly inside `parent`, finished or not."""
    found = [folder for folder in sorted(parent.glob("*/")) if is_run_folder(folder) or read_failure(folder)]
    if not found:
        raise UserError(f"There are no run folders in {parent}.")
    return found
