"""Before any embedding: choose the images, see that each can be read, and name each by its content."""

import hashlib
import os
import stat
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from apl_gym.bank.bank import PLACES
from apl_gym.bank.cache import Store, open_store
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.images import decode
from apl_gym.data.source import PUBLISHED, Images, Source, subset
from apl_gym.errors import InputError
from apl_gym.utils import text as limits
from apl_gym.utils.files import cache_folder
from apl_gym.utils.progress import batches, progress_bar
from apl_gym.utils.text import first_few

VERSION = 1
DIGEST_BYTES = 16
# File times are coarse: a file written this recently could change again and keep its times.
SETTLED_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class Screened:
    """The images that a bank will hold."""

    source: Source
    parts: Mapping[str, Images]
    digests: Mapping[str, bytes]  # by image name
    unreadable: Mapping[str, str]  # the reason, by image name
    cut: Collection[str]  # the parts that are subsets

    @property
    def split(self) -> str:
        partial = self.cut or (self.unreadable and self.source.split == PUBLISHED)
        return self.source.split + ("; subset" if partial else "")

    @property
    def notes(self) -> list[str]:
        notes = list(self.source.notes)
        if "pool" not in self.parts or "test" not in self.parts:
            return notes
        in_test = {self.digests[name]: name for name in self.parts["test"].names}
        for part, place in PLACES.items():
            names = self.parts[part].names if part in self.parts else ()
            if twins := [f"{name} = {twin}" for name in names if (twin := in_test.get(self.digests[name]))]:
                notes.append(
                    f"The same image is in the {place} and the test set, which flatters accuracy: {first_few(twins)}."
                )
        for part, place in (("pool", "pool"), ("test", "test set")):
            counts = np.bincount(self.parts[part].labels, minlength=len(self.source.class_names))
            absent = [self.source.class_names[label] for label in np.flatnonzero(counts == 0)]
            if absent and part not in self.cut:
                notes.append(f"These classes have no image in the {place}: {first_few(absent)}.")
        return notes


def fault_list(faults: Mapping[str, str], count: int) -> str:
    return "\n  " + first_few([f"{name}: {reason}" for name, reason in faults.items()], count, "\n  ")


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def screen(source: Source, settings: BankSettings) -> Screened:
    """Unreadable images stop the work or, if they are to be skipped, the parts are drawn again without them."""
    digests: dict[str, bytes] = {}
    unreadable: dict[str, str] = {}
    with _known_files() as known:
        while True:
            whole = source.parts()
            parts = {part: subset(images, settings.size_of(part)) for part, images in whole.items()}
            new = [name for images in parts.values() for name in images.names if name not in digests]
            faults = _examine(source.root, new, known, digests)
            if not faults:
                break
            if not settings.skip_unreadable:
                raise InputError(
                    f"{len(faults):,} of the images in {source.root} cannot be read:{fault_list(faults, 50)}\n"
                    "Mend them, or leave them out with skip_unreadable=True (--skip-unreadable)."
                )
            unreadable |= faults
            source = source.without(faults)
    cut = [part for part in whole if len(parts[part]) < len(whole[part])]
    return Screened(source, {part: images for part, images in parts.items() if images}, digests, unreadable, cut)


def examine(root: Path, names: Sequence[str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The digests of the images that can be read, and the faults of the others."""
    digests: dict[str, bytes] = {}
    with _known_files() as known:
        return digests, _examine(root, names, known, digests)


def _known_files() -> AbstractContextManager[Store]:
    return open_store(cache_folder() / f"files-v{VERSION}.sqlite")


def _examine(root: Path, names: Sequence[str], known: Store, digests: dict[str, bytes]) -> dict[str, str]:
    """Add to `digests`, and return the faults. A file whose size and times are as last seen is not read again."""
    faults = {}
    with progress_bar("Checking images", len(names)) as bar, ThreadPoolExecutor(workers()) as threads:
        for batch in batches(names, 512):
            files = {name: os.fsencode(os.path.join(root, name)) for name in batch}  # noqa: PTH118 (5 times as fast)
            with known.reading():
                last_seen = {name: known.get(file) for name, file in files.items()}
            reading = {}
            for name, file in files.items():
                if last_seen[name] and last_seen[name][DIGEST_BYTES:] == _stamp(file):
                    digests[name] = last_seen[name][:DIGEST_BYTES]
                else:
                    reading[name] = threads.submit(_read, file)
            seen = []
            for name, result in reading.items():
                try:
                    digests[name], stamp = result.result()
                except InputError as error:
                    faults[name] = str(error)
                else:
                    seen += [(files[name], digests[name] + stamp)] if stamp else []
            known.put(seen)
            bar.advance(len(batch))
    return faults


def workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(16, cores or 1)


def _stamp(file: bytes) -> bytes | None:
    """What changes whenever the file does. Copying tools can set the modification time back, but not ctime."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    if any(abs(time.time_ns() - then) < SETTLED_NANOSECONDS for then in (status.st_mtime_ns, status.st_ctime_ns)):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def read_image_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("not a file")
        if status.st_size > limits.MAX_IMAGE_BYTES:
            raise InputError(f"the file is too large; the limit is {limits.MAX_IMAGE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror) from None


def _read(file: bytes) -> tuple[bytes, bytes | None]:
    stamp = _stamp(file)
    content = read_image_file(Path(os.fsdecode(file)))
    decode(content, rough=True)
    return digest_of(content), stamp
