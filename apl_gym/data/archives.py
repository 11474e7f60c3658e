"""Zip and tar archives, which are unpacked into the cache once and then read as folders.

Only plain files are ever made, and only here is a member's name turned into a path.
"""

import bz2
import contextlib
import copy
import functools
import hashlib
import json
import lzma
import os
import shutil
import stat
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from apl_gym.data.image_folders import is_system_file
from apl_gym.errors import InputError
from apl_gym.utils.files import cache_error, cache_folder, file_lock
from apl_gym.utils.progress import progress_bar
from apl_gym.utils.text import first_few, reading, shown

VERSION = 1
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")
MAX_GROWTH, ALLOWANCE_BYTES = 100, 250 * 10**6
"""A file may unpack to `MAX_GROWTH` times its size, and `ALLOWANCE_BYTES` more. Packed files in it share that limit."""
MAX_DEPTH = 50
_LEAST_BYTES = 4096  # what an empty file or a folder takes
_UTF8_FLAG, _PASSWORD_FLAG = 0x800, 0x1
_NOTES, _ROOM = "notes.json", "room.json"
_BLOCK_BYTES = 1 << 14  # zipfile expands as many bytes of LZMA at once, whatever they come to
_TAR_HEADERS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, b"x", b"X", b"g")  # the last three are pax's
# NotImplementedError is zipfile's word for a compression method that it lacks, and gzip and bz2 raise OSError.
_DAMAGE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, UnicodeError)


class Unpacking:
    """A folder that is being filled, within a limit.

    Attributes:
        folder: Where the files go.
        notes: What the user should know, each time the folder is used.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.notes: list[str] = []
        self._limit, self._taken = limit, 0
        self._free = shutil.disk_usage(folder).free

    @property
    def room(self) -> int:
        """How many bytes of the limit are left."""
        return self._limit - self._taken

    def reserve(self, size: int, *, is_file: bool = True) -> None:
        """Count some bytes before they are written, and raise an `AplError` if they are too many."""
        self._taken += max(size, _LEAST_BYTES * is_file)
        if self._taken > self._limit:
            raise InputError(
                f"It unpacks to more than {self._limit / 1e6:,.0f} MB, which is the limit for a file of its size. "
                "If you trust it, unpack it yourself and give the folder."
            )
        if self._taken > self._free:
            raise cache_error(OSError(f"unpacking needs more than the {self._free / 1e6:,.0f} MB that are free"))

    def write(self, name: str, content: IO[bytes], size: int) -> None:
        """Write a file of `size` bytes. An error in reading is passed on, and one in writing names the cache."""
        file = self.folder / name
        if not os.path.exists(file.parent):  # noqa: PTH110 (never raises)
            self.reserve(_LEAST_BYTES * name.count("/"))
        with contextlib.ExitStack() as stack:
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                output = stack.enter_context(file.open("xb"))
            except OSError as error:
                raise InputError(f"Its file {shown(name)[:200]} cannot be unpacked: {error.strerror}.") from None
            while block := content.read(_BLOCK_BYTES):
                if (size := size - len(block)) < 0:
                    raise InputError(f"It is damaged: its file {shown(name)[:200]} is longer than it says.")
                try:
                    output.write(block)
                    output.flush()
                except OSError as error:
                    raise cache_error(error) from error


def unpack_once(path: Path, files: Sequence[Path], fill: Callable[[Unpacking], None], variant: str = "") -> Path:
    """Return the cache's folder for what is packed in `path`. It is filled, whole or not at all, if it is stale.

    Args:
        path: The file or folder that the user named.
        files: The files that are unpacked.
        fill: Unpacks them.
        variant: Tells apart the ways to unpack them.
    """
    states = [(str(file.resolve()), (now := file.stat()).st_size, now.st_mtime_ns, now.st_ctime_ns) for file in files]
    home, is_nested = _unpacked_folder(), is_unpacked(path)
    if is_nested:  # it shares the limit of the archive that it came in, and goes when that changes
        home = home.joinpath(*path.relative_to(home).parts[:2])
    place = home / _key(str(path.resolve()), variant)
    done, name = place / _key(states), plain_name(path)
    room = (home if is_nested else done) / _ROOM
    own_limit = MAX_GROWTH * sum(state[1] for state in states) + ALLOWANCE_BYTES
    try:
        if not ((done / _NOTES).exists() and (done / "files" / name).is_dir()):
            with file_lock(place.with_suffix(".lock"), busy=f"Waiting for another process that unpacks {path.name}."):
                if not ((done / _NOTES).exists() and (done / "files" / name).is_dir()):
                    limit = int(room.read_text()) if is_nested and room.exists() else own_limit
                    _fill(done, name, limit, room, fill)
        notes = json.loads((done / _NOTES).read_text(encoding="utf-8"))
    except OSError as error:
        raise cache_error(error) from error
    for note in notes:
        warnings.warn(f"{path.name}: {note}", stacklevel=2)
    return done / "files" / name


def is_archive(path: Path) -> bool:
    """Tell whether a path is that of an archive, by its suffix."""
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and not os.path.isdir(path)  # noqa: PTH112 (never raises)


def is_unpacked(folder: Path) -> bool:
    """Tell whether a folder is one of the cache's, and so no place to keep anything in or to show to the user."""
    return folder.is_relative_to(_unpacked_folder())


def plain_name(path: Path) -> str:
    """Return a folder's name, or a file's without its suffixes: "photos" for photos.tar.gz."""
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.stem.lower().endswith(".tar") else path.stem


def unpacked(path: Path) -> Path:
    """Return the folder with an archive's files, below any folders that hold them all. Any other path is returned.

    Raises:
        InputError: If the archive is damaged, unpacks to too much, or has a name that leads out of it.
    """
    if not is_archive(path):
        return path
    with reading(path, "archive"):
        path.open("rb").close()  # so that a lack of permission is not taken for damage
        folder = unpack_once(path, [path], functools.partial(_unpack, path))
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        folder = inside[0]
    # A site that zips each download does so to an archive too.
    return unpacked(inside[0]) if len(inside) == 1 and is_archive(inside[0]) and not is_unpacked(path) else folder


class _Member(NamedTuple):
    """A file in an archive. A link or a device cannot be opened."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None


def _fill(done: Path, name: str, limit: int, room: Path, fill: Callable[[Unpacking], None]) -> None:
    shutil.rmtree(done.parent, ignore_errors=True)  # what the file held before, or a killed process left
    try:
        (folder := done / "files" / name).mkdir(parents=True)
        fill(unpacking := Unpacking(folder, limit))
        (draft := done / "draft").write_text(str(unpacking.room))
        draft.replace(room)
        draft.write_text(json.dumps(unpacking.notes), encoding="utf-8")
        draft.replace(done / _NOTES)
    except BaseException:
        shutil.rmtree(done.parent, ignore_errors=True)
        raise


def _unpack(path: Path, unpacking: Unpacking) -> None:
    written: set[str] = set()
    links: list[str] = []
    misread: list[str] = []
    try:
        with path.open("rb") as file, progress_bar(f"Unpacking {shown(path.name)}", path.stat().st_size) as bar:
            is_zip = path.suffix.lower() == ".zip" or file.peek().startswith(b"PK\3\4")
            for member in (_zip_members if is_zip else _tar_members)(file, unpacking, misread):
                parts = _safe_parts(member.name)
                if not parts or any(map(is_system_file, parts)):
                    continue
                if not (member.open and (content := member.open())):
                    links.append(shown(member.name))
                    continue
                if (name := "/".join(parts)) in written:
                    (unpacking.folder / name).unlink()  # a file that was added again replaces the earlier one
                written.add(name)
                with content:
                    unpacking.write(name, content, member.size)
                bar.update(completed=file.tell())
    except NotImplementedError as error:
        raise InputError(f"It cannot be unpacked here: {error}. Unpack it yourself, and give the folder.") from None
    except (*_DAMAGE_ERRORS, RecursionError) as error:  # tarfile follows a chain of headers by recursion
        raise InputError(f"It is damaged or cut short: {str(error).splitlines()[0].rstrip(':.')}.") from None
    if links:
        unpacking.notes.append(f"Links and devices are left out: {first_few(links, 3)}.")
    if misread:
        unpacking.notes.append(f"Its names are not UTF-8. If {misread[0]!r} looks wrong, unpack it yourself.")


def _safe_parts(name: str) -> list[str]:
    """Split a member's name. A leading slash is dropped, as tar does."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if any(not part.strip(". ") or Path(part).drive or "\0" in part for part in parts):
        raise InputError(f"Its file {shown(name)[:200]} would lie outside it.")
    if len(parts) > MAX_DEPTH:
        raise InputError(f"Its folders are nested more than {MAX_DEPTH} deep.")
    return parts


def _zip_members(file: IO[bytes], unpacking: Unpacking, misread: list[str]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        for member in members:
            unpacking.reserve(member.file_size)
            if member.flag_bits & _PASSWORD_FLAG:
                raise InputError("It has a password. Unpack it yourself, and give the folder.")
        for member in members:
            name = member.filename
            if not member.flag_bits & _UTF8_FLAG and name == member.orig_filename:  # macOS does not set the flag
                name = _decoded(name.encode("cp437"), "cp437", misread)
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            yield _Member(name, member.file_size, None if is_link else functools.partial(_open_zipped, archive, member))


def _open_zipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile would expand a few bytes of bzip2 to gigabytes in memory. The stream has checksums of its own.
    stream = copy.copy(member)
    stream.compress_type, stream.file_size = zipfile.ZIP_STORED, member.compress_size
    del stream.CRC
    return bz2.BZ2File(archive.open(stream))


def _tar_members(file: IO[bytes], unpacking: Unpacking, misread: list[str]) -> Iterator[_Member]:
    class CountedInfo(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
            if self.type in _TAR_HEADERS:  # these are read into memory, whatever their length
                unpacking.reserve(self.size, is_file=False)
            return super()._proc_member(archive)  # type: ignore[misc]

    with tarfile.open(fileobj=file, encoding="utf-8", tarinfo=CountedInfo) as archive:
        files: dict[str, tarfile.TarInfo] = {}
        for member in archive:
            # A hard link is how tar stores a file's second name, so it becomes a copy.
            original = files.get(member.linkname) if member.islnk() else member if member.isfile() else None
            unpacking.reserve(size := (original or member).size)
            if original:
                files[member.name] = original
            if not member.isdir():
                name = _decoded(member.name.encode(errors="surrogateescape"), "latin-1", misread)
                yield _Member(name, size, functools.partial(archive.extractfile, original) if original else None)
        # tarfile takes a missing or damaged header for the end, and a compressed stream's checksum comes last.
        rest = archive.fileobj.read(1 << 20) if archive.fileobj else b""
        if not rest or rest[: tarfile.BLOCKSIZE].strip(b"\0"):
            raise tarfile.ReadError("its end is missing")


def _decoded(name: bytes, old_encoding: str, misread: list[str]) -> str:
    try:
        return name.decode()
    except UnicodeError:
        misread.append(name.decode(old_encoding))
        return misread[-1]


def _unpacked_folder() -> Path:
    return cache_folder() / f"unpacked-v{VERSION}"


def _key(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
