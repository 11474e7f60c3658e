"""The step before embedding: choose a bank's images, check that each can be read, and identify each by its content."""

import contextlib
import hashlib
import itertools
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL.Image import Image

from apl_gym.bank.bank import PARTS, TRAINING_PARTS
from apl_gym.bank.cache import KeyValueStore, open_store
from apl_gym.config.env_settings import BankSettings
from apl_gym.data import copies
from apl_gym.data.images import decode, depth_of_file, used_range_of_file
from apl_gym.data.junk import JUNK
from apl_gym.data.pixel_scale import DEPTHS, NO_SCALE, Depth, PixelScale, Range, choose_range
from apl_gym.data.source import PUBLISHED, ImageList, Source
from apl_gym.data.splits import draw_parts, subset
from apl_gym.errors import InputError
from apl_gym.utils.files import cache_folder
from apl_gym.utils.progress import progress_bar
from apl_gym.utils.text import first_few

Item = TypeVar("Item")

VERSION = 2
DIGEST_BYTES = 16
MAX_IMAGE_BYTES = 2 * 10**9
# File times are coarse: a file written this recently could change again and keep its times.
SETTLED_NANOSECONDS = 2 * 10**9
SCALE_SAMPLE = 64  # images of each depth decide a set's scale, so that a page need not wait for all
_BATCH_FILES = 512
_DEPTH_CODES: tuple[Depth | None, ...] = (None, *DEPTHS)
_NOT_DECODED = b"\0"  # before the path in a known file's key, so that a full check does not trust a quick one
_LARGE_GROUP = 20  # more files than one picture usually has copies


@dataclass(frozen=True)
class CheckedFiles:
    """What is known of some image files, each by its name.

    Attributes:
        digests: The digest of each readable file's content.
        depths: What each of those holds, if it is deep.
        faults: Why each of the others cannot be read.
    """

    digests: dict[str, bytes] = field(default_factory=dict)
    depths: dict[str, Depth] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ScannedImages:
    """The images that a bank will hold, each known to be readable.

    Attributes:
        source: The data set, without its unreadable images.
        parts: The chosen images of each part.
        digests: The digest of each image's content, by its name. A deep image's has the scale's mark after it.
        groups: The number that an image shares with its copies and near copies, by its digest.
        unreadable: Why each image that was left out cannot be read, by its name.
        subsets: The parts of which only a subset was chosen.
        scale: Black and white in the deep images.
    """

    source: Source
    parts: Mapping[str, ImageList]
    digests: Mapping[str, bytes]
    groups: Mapping[bytes, int]
    unreadable: Mapping[str, str]
    subsets: Collection[str]
    scale: PixelScale

    @property
    def split(self) -> str:
        """Where the split comes from, marked as a subset if images are missing from it."""
        partial = self.subsets or (self.unreadable and self.source.split == PUBLISHED)
        return self.source.split + ("; subset" if partial else "")

    def groups_of(self, part: str) -> list[int]:
        """Return the group of each image in a part, which may be absent."""
        return [self.groups[self.digests[name]] for name in self.parts[part].names] if part in self.parts else []

    @cached_property
    def notes(self) -> list[str]:
        """What the user should know: the source's notes, copies of test images, and classes without images."""
        notes = list(self.source.notes)
        if self.source.draw != "nothing":
            notes += self._large_group_notes()
        if "pool" not in self.parts or "test" not in self.parts:
            return notes
        for part, place in TRAINING_PARTS.items():
            known = dict(zip(self.groups_of(part), self.parts[part].names, strict=True)) if part in self.parts else {}
            tested = zip(self.groups_of("test"), self.parts["test"].names, strict=True)
            if same := [f"{known[group]} = {name}" for group, name in tested if group in known]:
                notes.append(
                    f"{len(same):,} of the test images have a copy or near copy in the {place}, which flatters "
                    f"accuracy: {first_few(same, 3)}. The split is used as it was given."
                )
        for part, place in (("pool", "pool"), ("test", "test set")):
            labels = self.parts[part].labels
            counts = np.bincount(labels[labels != JUNK], minlength=len(self.source.class_names))
            absent = [self.source.class_names[label] for label in np.flatnonzero(counts == 0)]
            if absent and part not in self.subsets:
                notes.append(f"These classes have no image in the {place}: {first_few(absent)}.")
        return notes

    def _large_group_notes(self) -> Iterator[str]:
        """Name each group that has most of a class, as the frames of one fixed camera may."""
        sizes = Counter(label for images in self.parts.values() for label in images.labels.tolist())
        for part, images in self.parts.items():
            members = list(zip(self.groups_of(part), images.labels.tolist(), strict=True))
            for (group, label), count in Counter(members).items():
                if label != JUNK and count >= _LARGE_GROUP and count > sizes[label] / 2:
                    yield (
                        f"{count:,} of the {sizes[label]:,} images of {self.source.class_names[label]!r}, such as "
                        f"{images.names[members.index((group, label))]}, are near copies of one another, so all are in "
                        f"{part!r}. If they should count as different images, give a split of your own."
                    )


def scan_images(source: Source, settings: BankSettings) -> ScannedImages:
    """Choose the images that the settings ask for, and check them.

    Our own split needs every image's content. Of a given split, only the chosen images are read.

    Raises:
        InputError: If an image cannot be read, and is not to be skipped.
    """
    checked = CheckedFiles()
    with _open_known_files() as known:
        while True:
            whole = {part: source.listed[part] for part in PARTS if source.listed.get(part)}
            sizes = {part: settings.size_of(part) if source.draw == "nothing" else None for part in whole}
            parts = {part: subset(images, sizes[part]) for part, images in whole.items()}
            new = [name for images in parts.values() for name in images.names if name not in checked.digests]
            faults = _check_new(source.root, new, known, checked)
            if not faults:
                break
            if not settings.skip_unreadable:
                raise InputError(
                    f"{len(faults):,} of the images in {source.root} cannot be read:{format_faults(faults, 50)}\n"
                    "Mend them, or leave them out with skip_unreadable=True (--skip-unreadable)."
                )
            source = source.without(faults)
    scale = PixelScale.given(settings.pixel_range)
    pool = parts["pool"].names if "pool" in parts else ()
    for some in (pool, checked.depths):  # held-out images decide only for a depth that the pool lacks
        scale = scale.over(find_scale(source.root, checked, some, besides=scale))
    if settings.pixel_range is None and (note := _note_of_new_scale(source, scale)):
        source = replace(source, notes=(*source.notes, note))
    scale = scale.only(checked.depths.values())
    digests = checked.digests | {
        name: checked.digests[name] + scale.mark(each) for name, each in checked.depths.items()
    }
    names = {digest: name for name, digest in digests.items()}
    groups = _find_groups(source.root, names, strict=source.draw == "nothing")
    if source.draw != "nothing" and "pool" in whole:
        whole = draw_parts(source, digests, groups)
        parts = {part: subset(images, settings.size_of(part), digests) for part, images in whole.items()}
    subsets = [part for part in whole if len(parts[part]) < len(whole[part])]
    parts = {part: images for part, images in parts.items() if images}
    return ScannedImages(source, parts, digests, groups, checked.faults, subsets, scale)


def check_images(root: Path, names: Sequence[str], *, quick: bool = False) -> CheckedFiles:
    """Identify image files by their content, and find those that cannot be read.

    A `quick` check decodes only headers, and so passes a damaged image.
    """
    with _open_known_files() as known:
        _check_new(root, names, known, checked := CheckedFiles(), quick=quick)
    return checked


def mark_decoded(root: Path, digests: Mapping[str, bytes]) -> None:
    """Let a quick check count as a full one, for files that have since been decoded with these digests."""
    files = {os.fsencode(os.path.join(root, name)): digest for name, digest in digests.items()}  # noqa: PTH118
    with _open_known_files() as known:
        seen = {file: known.get(_NOT_DECODED + file) for file in files}
        known.put((file, facts) for file, facts in seen.items() if facts[:DIGEST_BYTES] == files[file][:DIGEST_BYTES])


def find_scale(
    root: Path, checked: CheckedFiles, names: Iterable[str], *, besides: PixelScale = NO_SCALE
) -> PixelScale:
    """Find black and white in the deep images among `names`, from a sample that follows from their content.

    The depths for which `besides` has a range are passed over.
    """
    ranges: dict[Depth, Range] = {}
    deep = [name for name in names if name in checked.depths]
    for depth in {checked.depths[name] for name in deep}.difference(besides.ranges):
        files = {checked.digests[name]: root / name for name in deep if checked.depths[name] == depth}
        keys = {digest: b"\0range" + digest for digest in sorted(files)[:SCALE_SAMPLE]}
        with _open_known_files() as known, ThreadPoolExecutor(thread_count()) as threads:
            new = [digest for digest, key in keys.items() if key not in known]
            measured = list(zip(new, threads.map(_measure, map(files.__getitem__, new), new), strict=True))
            known.put((keys[digest], np.array(used, "<f8").tobytes()) for digest, used in measured if used)
            used_ranges = np.frombuffer(b"".join(map(known.get, keys.values())), "<f8").reshape(-1, 2)
        ranges[depth] = choose_range(used_ranges.tolist(), depth)
    return PixelScale.model_validate(ranges)


def decode_known(content: bytes, digest: bytes) -> Image | None:
    """Decode a file at the scale whose mark follows its digest, or return None if it no longer has that digest."""
    if digest_of(content) != digest[:DIGEST_BYTES]:
        return None
    return decode(content, scale=PixelScale.from_mark(digest[DIGEST_BYTES:]))


def read_known(file: Path, digest: bytes) -> Image:
    """Decode a file that has been scanned, or raise an `InputError` if it has gone or changed since."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file} any more: {error.strerror}. Run again to go on.") from None
    if not (image := decode_known(content, digest)):
        raise InputError(f"{file} changed while the images were in use. Run again to go on.")
    return image


def read_image_file(path: Path) -> bytes:
    """Return an image file's bytes.

    Raises:
        InputError: If it is too large or cannot be read. The message does not name the file.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("not a file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise InputError(f"the file is too large; the limit is {MAX_IMAGE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror) from None


def digest_of(content: bytes) -> bytes:
    """Return the digest by which the cache knows this content."""
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def format_faults(faults: Mapping[str, str], count: int) -> str:
    """Format the first `count` unreadable images for a message, each on a line with its reason."""
    return "\n  " + first_few([f"{name}: {reason}" for name, reason in faults.items()], count, "\n  ")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`, of which the last may be shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def thread_count() -> int:
    """Return how many threads should read and decode images."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(16, cores or 1)


def _open_known_files() -> AbstractContextManager[KeyValueStore]:
    return open_store(cache_folder() / f"files-v{VERSION}.sqlite")


def _check_new(
    root: Path, names: Sequence[str], known: KeyValueStore, checked: CheckedFiles, *, quick: bool = False
) -> dict[str, str]:
    """Add to `checked`, and return the new faults. A file whose size and times are as last seen is not read again."""
    faults, prefix = {}, _NOT_DECODED if quick else b""
    with progress_bar("Checking images", len(names)) as bar, contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(thread_count())
        stack.callback(threads.shutdown, cancel_futures=True)  # so that Ctrl+C does not wait for a whole batch
        for batch in batched(names, _BATCH_FILES):
            files = {name: os.fsencode(os.path.join(root, name)) for name in batch}  # noqa: PTH118 (5 times as fast)
            with known.reading():
                last_seen = {
                    name: (quick and known.get(prefix + file)) or known.get(file) for name, file in files.items()
                }
            pending, facts = {}, {}  # a file's facts are its digest and a byte for its depth
            for name, file in files.items():
                if last_seen[name] and last_seen[name][DIGEST_BYTES + 1 :] == _file_stamp(file):
                    facts[name] = last_seen[name]
                else:
                    pending[name] = threads.submit(_read_and_check, file, quick=quick)
            seen = []
            for name, result in pending.items():
                try:
                    facts[name], stamp = result.result()
                except InputError as error:
                    faults[name] = str(error)
                else:
                    seen += [(prefix + files[name], facts[name] + stamp)] if stamp else []
            known.put(seen)
            for name in filter(facts.__contains__, batch):
                checked.digests[name] = facts[name][:DIGEST_BYTES]
                if depth := _DEPTH_CODES[facts[name][DIGEST_BYTES]]:
                    checked.depths[name] = depth
            bar.advance(len(batch))
    checked.faults.update(faults)
    return faults


def _measure(file: Path, digest: bytes) -> Range | None:
    with contextlib.suppress(InputError):  # a quick check passes a damaged image, which is reported later
        if digest_of(content := read_image_file(file)) == digest:
            return used_range_of_file(content)
    return None


def _note_of_new_scale(source: Source, scale: PixelScale) -> str | None:
    """Remember a set's scale, and say so if it differs from last time."""
    if not scale.text:
        return None
    with _open_known_files() as known:
        key = b"\0scale" + os.fsencode(source.root / source.name)
        before = PixelScale.from_text(known.get(key).decode())
        known.put([(key, scale.text.encode())])
    if before.over(scale) == scale.over(before):
        return None
    return (
        f"The images have changed, and so has their scale: it was {before}, and is now {scale}. That changes their "
        "embeddings, and a split by content. To keep the old one, give it as `pixel_range` (--pixel-range)."
    )


def _find_groups(root: Path, names: Mapping[bytes, str], *, strict: bool) -> dict[bytes, int]:
    """Group the images, which are given by digest. The cache keeps each one's sketch, and each collection's groups."""
    digests = sorted(names)
    key = (b"strict groups" if strict else b"groups") + digest_of(b"".join(digests))
    with open_store(cache_folder() / f"copies-v{copies.VERSION}.sqlite") as store:
        if digests and key not in store:
            sketches = bytearray()
            with progress_bar("Looking for copies", len(digests)) as bar, ThreadPoolExecutor(thread_count()) as threads:
                for batch in batched(digests, _BATCH_FILES):
                    with store.reading():
                        known = {digest: store.get(digest) for digest in batch}
                    new = [digest for digest in batch if not known[digest]]
                    made = dict(zip(new, threads.map(_sketch, (root / names[each] for each in new), new), strict=True))
                    store.put(made.items())
                    sketches += b"".join((known | made).values())
                    bar.advance(len(batch))
                groups = copies.group_copies(np.frombuffer(sketches, copies.SKETCH), strict=strict)
            store.put([(key, groups.astype("<u8").tobytes())])
        return dict(zip(digests, np.frombuffer(store.get(key), "<u8").tolist(), strict=True))


def _sketch(file: Path, digest: bytes) -> bytes:
    try:
        content = read_image_file(file)
        if not (image := decode_known(content, digest)):
            raise InputError("it changed while the images were being checked. Run again to go on")
        return copies.sketch(image, len(content))
    except InputError as error:
        raise InputError(f"Cannot read {file}: {error}.") from None


def _file_stamp(file: bytes) -> bytes | None:
    """Return what changes whenever the file does, or None if that is not to be trusted yet.

    Copying tools can set the modification time back, but not ctime.
    """
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    if any(abs(time.time_ns() - then) < SETTLED_NANOSECONDS for then in (status.st_mtime_ns, status.st_ctime_ns)):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _read_and_check(file: bytes, *, quick: bool) -> tuple[bytes, bytes | None]:
    stamp = _file_stamp(file)
    content = read_image_file(Path(os.fsdecode(file)))
    if not quick:
        decode(content, rough=True)
    return digest_of(content) + bytes([_DEPTH_CODES.index(depth_of_file(content))]), stamp
