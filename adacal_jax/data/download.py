"""Fetching and verifying the official archives."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tqdm import tqdm

from adacal_jax._io.claim import lock_folder
from adacal_jax._io.console import say
from adacal_jax._io.files import atomic, make_folder, remove_partials
from adacal_jax.errors import UserError

STALL_SECONDS = 60.0


class Remote(NamedTuple):
    """A file to download, with the size and SHA-256 that TFDS has on record for it."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(files: Sequence[Remote], folder: Path, mirror: str | None = None) -> None:
    """Downloads the files that `folder` lacks, under their official names, and verifies their checksums.

    A lock makes concurrent callers wait for each other. `mirror` is a URL, folder or bucket to fetch the
    files from, instead of their official URLs.
    """
    make_folder(folder, "data_dir")
    with lock_folder(folder, ".download", wait=True):
        remove_partials(folder)
        for file in files:
            if not (folder / file.name).exists():
                _fetch(file, f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url, folder / file.name)


def _open(url: str) -> IO[bytes]:
    if url.startswith(("http://", "https://")):  # Not through TFDS, whose downloader has no timeout.
        return urllib.request.urlopen(url, timeout=STALL_SECONDS)
    from etils import epath  # A mirror may be a folder or a bucket.

    return epath.Path(url).open("rb")


def _fetch(file: Remote, url: str, path: Path) -> None:
    """Downloads `file` from `url`, with a progress bar. `path` is written only if the checksum matches."""
    say(f"Downloading {url} ({file.size / 1e6:,.0f} MB)")
    digest = hashlib.sha256()
    with atomic(path) as target, tqdm(total=file.size, unit="B", unit_scale=True, mininterval=1) as bar:
        try:
            with _open(url) as source:
                while block := source.read(1 << 16):
                    target.write(block)
                    digest.update(block)
                    bar.update(len(block))
            if digest.hexdigest() != file.sha256:
                raise OSError("its checksum is wrong")
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"Could not download {url} ({error}). Download it manually and put it at {path}."
            ) from error
