"""The overwrite guard: an output is replaced whole or not at all, and never an input or a user's file."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.claim import lock_folder
from adacal_jax._io.files import atomic, make_folder, remove_partials, utf8
from adacal_jax.errors import UserError

_MANIFEST = ".adacal_files"  # The SHA-256 of each file that we wrote, one a line.
_PICTURES = """reliability reliability_scaled reliability_calibrated risk_coverage thresholds segments shift
strength learned_epochs"""
_REPORT_FILES = (
    file_names.RESULTS,
    file_names.CALIBRATOR,
    file_names.REPORT,
    *(f"{name}.png" for name in _PICTURES.split()),
)
_TABLES = ("main", "main_[0-9]*", "table_5_[0-9]", "scaling", "shift", "grid", "differences")
_SWEEP_FILES = (
    file_names.RUNS,
    file_names.REPORT,
    "tables/figure_[0-9]_[0-9]_column*.png",
    *(f"tables/{name}.{ending}" for name in _TABLES for ending in ("md", "csv", "tex")),
)
# For each kind of folder: the file that marks it, some text in that file, and the files that get replaced.
_KINDS = {
    "run": (file_names.CONFIG, b'"format_version"', _REPORT_FILES),
    "sweep": (file_names.RUNS, b"method,variant,seed,status,", _SWEEP_FILES),
    "monitor": (file_names.MONITOR, b'"adacal_jax monitor"', (file_names.MONITOR, file_names.REPORT)),
    "report": (file_names.RESULTS, b'"test_scaled"', _REPORT_FILES),
}


def content_of(path: Path) -> bytes:
    """Returns a file's bytes. Empty for anything else, such as a folder or a missing file."""
    return path.read_bytes() if path.is_file() else b""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def kind_of(folder: Path) -> str | None:
    """Returns "run", "sweep", "monitor" or "report" for a folder that we wrote, and otherwise None."""
    for kind, (marker_file, marker_text, _) in _KINDS.items():
        if marker_text in content_of(folder / marker_file):
            return kind
    return None


def _write_together(files: Mapping[Path, bytes]) -> None:
    """Writes all `files` under temporary names, then renames them, last first, if no write failed."""
    with contextlib.ExitStack() as rename_on_exit:
        for path, content in files.items():
            path.parent.mkdir(exist_ok=True)
            remove_partials(path.parent, path.name)
            file = rename_on_exit.enter_context(atomic(path))
            file.write(content)
            file.flush()  # Here, so that a full disk is found before the first rename.
            os.fsync(file.fileno())


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """A folder whose files are replaced together.

    `kind` is a result of `kind_of`. `flag` is the command-line flag that named the folder, for messages.
    """

    path: Path
    kind: str
    flag: str

    def _existing_digests(self) -> dict[Path, str]:
        """Returns the digest of each existing file that a write to this kind of folder would replace."""
        _, _, patterns = _KINDS[self.kind]
        paths = [path for pattern in patterns for path in self.path.glob(pattern)]
        if self.kind == "sweep":  # A file called "tables" would be in the way of that subfolder.
            paths += [path for path in self.path.glob("tables") if not path.is_dir()]
        return {path: digest(content_of(path)) for path in paths}

    def check(self) -> None:
        """Creates the folder, and raises if writing to it would replace anything but our own old output.

        Our files are recognised by the manifest, a hidden file that lists the SHA-256 of each one we wrote.
        """
        make_folder(self.path, self.flag)
        existing_kind = kind_of(self.path)  # Such as "run" or "report". None if it holds no output of ours.
        if existing_kind not in (None, self.kind):
            raise UserError(
                f"{self.path} is a {existing_kind} folder, whose report would be lost. "
                f"Choose another {self.flag}."
            )
        manifest = self.path / _MANIFEST
        # Older releases wrote no manifest, so their output is trusted without a check of each file.
        if existing_kind == self.kind and not manifest.exists():
            return
        our_digests = content_of(manifest).decode().split()
        for path, file_digest in self._existing_digests().items():
            if file_digest not in our_digests:
                raise UserError(f"{path} is not ours, and would be lost. Choose another {self.flag}.")

    def replace(self, files: Mapping[str, str | bytes]) -> None:
        """Writes `files`, by name, and deletes the files of our previous output that are not among them."""
        new_files = {
            self.path / name: utf8(data) if isinstance(data, str) else data for name, data in files.items()
        }
        make_folder(self.path, self.flag)
        with lock_folder(self.path, name=".output", wait=True):
            self.check()
            old_digests = self._existing_digests()
            stale_files = old_digests.keys() - new_files.keys()
            # An old calibrator may still be in use, so refuse to delete it.
            if (calibrator := self.path / file_names.CALIBRATOR) in stale_files:
                raise UserError(
                    f"This report has no calibrator, so {calibrator} would be lost. "
                    f"Choose another {self.flag}."
                )
            # The manifest tells `check` which files are ours. A crash may leave old and new, so list both.
            manifest = "\n".join([*old_digests.values(), *map(digest, new_files.values())]).encode()
            # The last entry is put in place first, so no new file appears before the manifest lists it.
            _write_together({**new_files, self.path / _MANIFEST: manifest})
            for path in stale_files:
                path.unlink()


def check_output_file(path: Path, flag: str, inputs: Iterable[Path], overwrite: bool) -> None:
    """Checks that it is safe to write to `path`, and creates its folder. `flag` names it in errors.

    Raises if `path` is one of the `inputs`, belongs to a training run, or exists without `overwrite`.
    """
    for source in filter(Path.exists, inputs):
        is_inside_source = source.is_dir() and source.resolve() in path.resolve().parents
        # A Parquet file in an input folder would be read as one of that table's parts.
        is_parquet_part = is_inside_source and path.suffix.lower() == ".parquet"
        if is_parquet_part or (path.exists() and path.samefile(source)):
            raise UserError(f"{flag} would overwrite the input {source}. Choose another name.")
    if path.resolve().name in file_names.ALL and kind_of(path.resolve().parent) == "run":
        raise UserError(f"{flag} would overwrite {path}, which is part of a run. Choose another name.")
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists. Choose another {flag}, or pass --overwrite.")
    make_folder(path.parent, flag)


@contextlib.contextmanager
def output_file(path: Path, flag: str, inputs: Iterable[Path], overwrite: bool) -> Iterator[None]:
    """Locks and checks one output file, and removes what a killed writer left of it."""
    make_folder(path.parent, flag)
    with lock_folder(path.parent, name=f".{path.name}"):
        check_output_file(path, flag, inputs, overwrite)
        remove_partials(path.parent, path.name)
        yield
