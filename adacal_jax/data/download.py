"""Fetching the official archives through TFDS, which verifies them."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from adacal_jax.claim import claim
from adacal_jax.errors import UserError
from adacal_jax.files import make_folder


class Remote(NamedTuple):
    """A file to download, with the size and SHA-256 that TFDS has on record for it."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(files: Sequence[Remote], folder: Path, mirror: str | None = None) -> None:
    """Puts the files into `folder`, under their official names. Concurrent callers take turns."""
    make_folder(folder, "data_dir")
    with claim(folder, ".download", wait=True):
        for file in files:
            if not (folder / file.name).exists():
                _fetch(file, f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url, folder)


def _fetch(file: Remote, url: str, folder: Path) -> None:
    from tensorflow_datasets.core.download import checksums, download_manager  # Seconds to import.

    for leftover in folder.glob(".download-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        manager = download_manager.DownloadManager(
            download_dir=scratch,
            url_infos={url: checksums.UrlInfo(size=file.size, checksum=file.sha256, filename=file.name)},
            force_checksums_validation=True,
        )
        try:
            Path(manager.download(url)).replace(folder / file.name)
        except Exception as error:  # TFDS passes on whatever the network's libraries raise.
            mismatch = isinstance(error, download_manager.NonMatchingChecksumError)
            why = (
                "its checksum is wrong"
                if mismatch
                else getattr(error, "strerror", None) or type(error).__name__
            )
            raise UserError(
                f"Could not download {url} ({why}). Get that file some other way and put it at "
                f"{folder / file.name}."
            ) from error
