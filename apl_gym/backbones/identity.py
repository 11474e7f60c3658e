"""What tells two models of one name apart, and the record that lets a warm cache do so without loading either."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from apl_gym.backbones.hub import latest_commit
from apl_gym.errors import InputError
from apl_gym.utils.files import atomic_write, cache_folder

VERSION = 1


class Identity(NamedTuple):
    """Digests of a loaded model. They do not depend on its name, its folder, the device or the precision.

    Attributes:
        weights: The library's name, a colon, and a digest of the weights and of how pixels are scaled. Files store it,
            so it must stay the same in every release.
        config: A digest of the configuration files and the tokenizer.
    """

    weights: str
    config: str


class Revision(NamedTuple):
    """The state of the files from which a model was loaded.

    Attributes:
        stamp: The hub's commit, or a digest of a folder's file times.
        repo: The hub's repository, or "" for a folder.
        file: A file of that repository which the model needs.
    """

    stamp: str
    repo: str = ""
    file: str = ""

    @classmethod
    def of_folder(cls, folder: Path) -> "Revision":
        """Return a folder's present state. Copying tools can keep a file's modification time, but not its ctime."""
        files = [(path.name, path.stat()) for path in sorted(folder.glob("[!.]*.*")) if path.is_file()]
        return cls(short_digest([(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in files]))

    @classmethod
    def of_download(cls, repo: str, file: str, path: Path) -> "Revision":
        """Return the state of a repository whose file is at `path`, in the folder of its commit."""
        return cls(path.parents[file.count("/")].name, repo, file)

    def is_current(self, name: str) -> bool:
        """Say whether the model of this name still has these files, as far as can be told without a download."""
        if self.repo:
            return latest_commit(self.repo, self.file) in (self.stamp, None)
        return self == Revision.of_folder(Path(name))


class Record(NamedTuple):
    """The model that a name gave when it was last loaded."""

    identity: Identity
    revision: Revision


def read_record(name: str) -> Record | None:
    """Return the record of a canonical name, or None if it is absent or damaged."""
    try:
        identity, revision = json.loads(_record_file(name).read_bytes())
        return Record(Identity(*identity), Revision(*revision))
    except (OSError, ValueError, TypeError):
        return None


def write_record(name: str, record: Record) -> None:
    """Store the record of a canonical name."""
    if read_record(name) != record:
        with contextlib.suppress(InputError):  # a model must load even where the cache cannot be written
            atomic_write(_record_file(name), json.dumps(record).encode())


def weight_digests(name: str, revision: Revision, compute: Callable[[], list[str]]) -> list[str]:
    """Return the digests of a model's weights, which take seconds, and so are computed only if its files are new."""
    file = _record_file(name).with_suffix(".weights.json")
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored_revision, digests = json.loads(file.read_bytes())
        if Revision(*stored_revision) == revision:
            return digests
    digests = compute()
    with contextlib.suppress(InputError):
        atomic_write(file, json.dumps([revision, digests]).encode())
    return digests


def may_be_converted(weights: str, other: str) -> bool:
    """Say whether two digests come from different libraries, which lay the same weights out differently."""
    return weights.partition(":")[0] != other.partition(":")[0]


def short_digest(facts: object) -> str:
    """Return 32 hex digits for values that JSON can hold."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _record_file(name: str) -> Path:
    return cache_folder() / f"backbones-v{VERSION}" / f"{short_digest(name)}.json"
