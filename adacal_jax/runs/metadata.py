"""Reading and validating a run folder's JSON files."""

import json
import typing
from pathlib import Path

from adacal_jax._io.file_names import CONFIG, FAILURE, HISTORY, RESULTS, is_run_folder
from adacal_jax._io.files import Json
from adacal_jax.errors import UserError
from adacal_jax.reporting import released_keys as results
from adacal_jax.runs.records import FORMAT_VERSION, Description, Failure
from adacal_jax.training.history import Epoch

# A run cannot be opened without these. Any other missing setting takes its default.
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


def _missing_keys(content: object, schema: type) -> list[str]:
    """Lists the keys that the `TypedDict` `schema` requires and `content` lacks, such as "data.sizes"."""
    entries = content if isinstance(content, dict) else {}
    missing = sorted(schema.__required_keys__ - entries.keys())  # type: ignore[attr-defined]
    for key, value_type in schema.__annotations__.items():
        if key in entries and typing.is_typeddict(value_type):
            missing += [f"{key}.{nested_key}" for nested_key in _missing_keys(entries[key], value_type)]
    return missing


def _raise_if_missing(path: Path, missing: list[str]) -> None:
    if missing:
        raise UserError(f"{path} is damaged: it lacks {missing[0]!r}. Restore it from a copy.")


def _read_versioned(path: Path, newest_version: int) -> Json:
    """Reads a JSON object, whose `format_version` must be at most `newest_version`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by adacal_jax: it has no format_version.")
    if content["format_version"] > newest_version:
        raise UserError(
            f"{path} has format {content['format_version']}, from a newer release. Upgrade adacal_jax."
        )
    return content


def read_description(folder: Path) -> Description:
    """Reads `config.json`. Raises `UserError` if it is missing, damaged or from a newer release."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}.")
    content = _read_versioned(folder / CONFIG, FORMAT_VERSION)
    _raise_if_missing(folder / CONFIG, _missing_keys(content, Description))
    _raise_if_missing(
        folder / CONFIG, [f"config.{name}" for name in _NEEDED_SETTINGS if name not in content["config"]]
    )
    return typing.cast(Description, content)


def finished_file(folder: Path, name: str) -> Path:
    """Returns the path of a file that only a finished run has. Raises `UserError` if it is missing."""
    if not (folder / name).is_file():
        raise UserError(
            f"The run in {folder} is not finished. Train with the same settings again to resume it."
        )
    return folder / name


def read_results(folder: Path) -> Json:
    """Reads `results.json`. Raises `UserError` if it is missing, damaged or from a newer release."""
    content = _read_versioned(finished_file(folder, RESULTS), results.FORMAT_VERSION)
    _raise_if_missing(folder / RESULTS, [key for key in _NEEDED_RESULTS if key not in content])
    return content


def read_history(folder: Path, epochs: int) -> list[Epoch] | None:
    """Reads `history.jsonl`. Returns None if it is missing, damaged or incomplete."""
    try:
        history = [json.loads(line) for line in (folder / HISTORY).read_bytes().splitlines() if line.strip()]
    except (ValueError, FileNotFoundError):
        return None
    if any(_missing_keys(record, Epoch) for record in history):
        return None
    return history if [record["epoch"] for record in history] == list(range(1, epochs + 1)) else None


def read_failure(folder: Path) -> Failure | None:
    """Reads the `failure.json` that a sweep wrote, or returns None if there is none."""
    try:
        content = json.loads((folder / FAILURE).read_bytes())
    except (ValueError, FileNotFoundError):
        return None
    return None if _missing_keys(content, Failure) else content


def status(folder: Path) -> str:
    """Returns the run's status: "failed", "done", "unfinished" or "to do"."""
    if read_failure(folder) is not None:
        return "failed"
    if (folder / RESULTS).exists():
        return "done"
    return "unfinished" if (folder / CONFIG).exists() else "to do"


def run_folders(parent: Path) -> list[Path]:
    """Lists the run folders directly inside `parent`, finished or not. Raises if there are none."""
    folders = [
        folder for folder in sorted(parent.glob("*/")) if is_run_folder(folder) or read_failure(folder)
    ]
    if not folders:
        raise UserError(f"There are no run folders in {parent}.")
    return folders
