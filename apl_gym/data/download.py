"""Download a data set's archives and unpack them. An archive that has arrived whole is kept until the set is in place.

torchvision's own downloads have no timeout, and take a partial archive or a half-unpacked folder for a whole one.
"""

import gzip
import hashlib
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from apl_gym.errors import InputError
from apl_gym.utils.progress import progress_bar

STALL_SECONDS = 60
_BLOCK_BYTES = 1 << 20
_DAMAGE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class Download:
    """The files of a data set, and how they unpack to torchvision's layout.

    Attributes:
        folder: Where they are unpacked, under the data root.
        files: Each file's MD5 by its URL, or None if none is published. A .mat file is no archive, and is copied.
        inner: An archive that comes out of those files, and holds the set.
    """

    folder: str
    files: Mapping[str, str | None]
    inner: str = ""


def download_and_unpack(download: Download, root: Path, staging: Path) -> None:
    """Bring a data set into `root`, by way of the folder `staging`. The caller must hold a lock on that.

    Raises:
        InputError: If a file cannot be downloaded, or is damaged.
        OSError: If the disk is full or cannot be written.
    """
    staging.mkdir(exist_ok=True)
    files = [_fetch(url, md5, staging) for url, md5 in download.files.items()]
    shutil.rmtree(unpacked := staging / "unpacked", ignore_errors=True)
    (folder := unpacked / download.folder).mkdir(parents=True)
    try:
        for file in files:
            _unpack(file, folder)
        if download.inner:
            _unpack(folder / download.inner, folder)
            shutil.rmtree((folder / download.inner).parent)
        _move_in(unpacked, root)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    shutil.rmtree(staging)


def _fetch(url: str, md5: str | None, folder: Path) -> Path:
    """Download a file unless it is there. It gets its name only once it is known to be whole."""
    file = folder / url.rpartition("/")[2]
    if file.exists() and _has_checksum(file, md5):
        return file
    partial = file.with_name(f"{file.name}.partial")
    try:
        _receive(url, partial, f"Downloading {file.name}")
        if not _has_checksum(partial, md5):
            raise OSError("what arrived does not have the published checksum")
        return partial.replace(file)
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)  # urllib wraps an error in connecting
        is_stalled = isinstance(cause, TimeoutError)
        fault = f"the server sent nothing for {STALL_SECONDS:g} s" if is_stalled else cause
        raise InputError(f"Downloading {url} failed: {fault}. You can also save it yourself as {file}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _receive(url: str, file: Path, description: str) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "apl-gym"})
    with urllib.request.urlopen(request, timeout=STALL_SECONDS) as response, file.open("wb") as output:
        with progress_bar(description, float(response.length or 0), keep=True) as bar:
            while block := response.read(_BLOCK_BYTES):
                bar.advance(output.write(block))
        if response.length:  # `read` takes a dropped connection for the end of the file
            raise OSError(f"the connection closed {response.length:,} bytes before the end")


def _has_checksum(file: Path, md5: str | None) -> bool:
    with file.open("rb") as content:
        return not md5 or hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def _unpack(file: Path, folder: Path) -> None:
    try:
        if file.suffix == ".mat":
            shutil.copy(file, folder)
        elif file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                zipped.extractall(folder)
        else:
            with gzip.open(file) as content, tarfile.open(fileobj=content) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python lacks it
                archive.extractall(folder)
                content.read()  # gzip's own checksum is at the very end
    except _DAMAGE_ERRORS as error:
        file.unlink()
        raise InputError(f"{file.name} was damaged, and is deleted: {error}.") from error


def _move_in(folder: Path, target: Path) -> None:
    """Move a folder's content into `target`. What the user already has there, such as a split file, stays."""
    # The images' folder is the largest, and goes last: once it is there, the set counts as present.
    for child in sorted(folder.iterdir(), key=lambda child: sum(1 for _ in child.rglob("*"))):
        if not (target / child.name).exists():
            child.rename(target / child.name)
        elif child.is_dir():
            _move_in(child, target / child.name)
