"""Embed a collection in a background thread, so that the images which are done can be used meanwhile."""

import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from apl_gym.bank.scan import check_images, format_faults, mark_decoded
from apl_gym.bank.unlabelled import ImageCollection, read_vectors
from apl_gym.bank.vectors import EmbeddingCache, WantedImage
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import AplError, InputError
from apl_gym.utils.text import shown

_CHUNK_SECONDS = 1.0  # about what a stop waits for, and a kill loses
_FIRST_CHUNK, _MAX_CHUNK = 4, 4096


class EmbeddingStream:
    """Embeds a collection's images in a given order. The cache keeps each chunk, so another stream goes on from there.

    The vectors that are cached already are read, and the model is loaded if it is needed, before the thread starts.

    Args:
        collection: The images. They need not have been decoded before.
        order: All its rows, in the order in which to embed them.
        open_cache: Opens the backbone's cache for the calling thread.
        settings: They give the views.
        on_unreadable: It is told the ids of the images that turn out to be unreadable, which are left out.

    Attributes:
        arrays: The embeddings and any views by the collection's rows, under their fields' names in a bank.
        is_ready: Which rows of those are filled. The others are zero.
        unreadable: Why each image that was left out cannot be read, by its name.
        failure: The message of the error that ended the work early, if one did.
        is_running: Whether more images may come.
    """

    def __init__(
        self,
        collection: ImageCollection,
        order: np.ndarray,
        open_cache: Callable[[], AbstractContextManager[EmbeddingCache]],
        settings: BankSettings,
        on_unreadable: Callable[[list[str]], None],
    ) -> None:
        assert collection.root is not None
        self._root, self._collection, self._wanted = collection.root, collection, collection.wanted(settings)
        self._open_cache, self._settings, self._on_unreadable = open_cache, settings, on_unreadable
        self._changed, self._stop = threading.Condition(), threading.Event()
        self.arrays: dict[str, np.ndarray] = {}
        self.is_ready = np.zeros(len(order), bool)
        self.unreadable: dict[str, str] = {}
        self.failure: str | None = None
        with open_cache() as vectors:
            missing = vectors.missing(self._root, lambda: self._wanted)
            self._fill(vectors, [row for row, (_, digest, _) in enumerate(self._wanted) if digest not in missing])
            if missing:
                vectors.backbone  # noqa: B018 (the libraries change torch's global state while they load a model)
        self.is_running = bool(missing)
        self._thread = threading.Thread(target=self._run, args=(order[~self.is_ready[order]].tolist(),))
        self._thread.start()

    def wait(self, is_enough: Callable[[np.ndarray], bool]) -> bool:
        """Wait until `is_enough(is_ready)`, or until no more images will come. Return whether it holds."""
        with self._changed:
            while not is_enough(self.is_ready):
                if not self.is_running:
                    return False
                self._changed.wait(_CHUNK_SECONDS)  # on Windows, Ctrl+C cannot end a wait without a limit
        return True

    def close(self) -> None:
        """Stop after the chunk that is being embedded."""
        self._stop.set()
        self._thread.join()

    @property
    def _must_stop(self) -> bool:
        # The thread is no daemon, since the process aborts if it exits while one is inside torch.
        return self._stop.is_set() or not threading.main_thread().is_alive()

    def _run(self, rows: list[int]) -> None:
        failure, size = None, _FIRST_CHUNK
        try:
            with self._open_cache() as vectors:
                while rows and not self._must_stop:
                    start = time.perf_counter()
                    self._fill(vectors, self._embed(vectors, rows[:size]))
                    del rows[:size]
                    fitting = round(size * _CHUNK_SECONDS / (time.perf_counter() - start))
                    size = max(2, min(fitting, 2 * size, _MAX_CHUNK))
        except Exception as error:  # such as a lack of memory: whoever waits must hear of it
            failure = str(error) if isinstance(error, AplError) else f"{type(error).__name__}: {error}".rstrip(": ")
        if rows:
            self.failure = (
                f"Embedding has stopped with {len(rows):,} images to go. The next start goes on from there. "
                f"{failure or 'The project was closed.'}"
            )
        try:
            if self.failure and not self._must_stop:
                warnings.warn(self.failure, stacklevel=1)
        finally:
            with self._changed:
                self.is_running = False
                self._changed.notify_all()

    def _embed(self, vectors: EmbeddingCache, rows: list[int]) -> list[int]:
        """Put some rows in the cache, and return those that could be read."""
        wanted = {row: self._wanted[row] for row in rows}
        try:
            vectors.embed(self._root, wanted.values())
        except InputError:
            wanted = self._find_readable(rows)
            vectors.embed(self._root, wanted.values())
        mark_decoded(self._root, {name: digest for name, digest, _ in wanted.values()})  # or an export would decode all
        return list(wanted)

    def _find_readable(self, rows: list[int]) -> dict[int, WantedImage]:
        """Check some rows' files, and report the images of which no copy can be read."""
        ids = self._collection.ids
        copies = {row: self._collection.names[ids[self._wanted[row][0]]] for row in rows}
        checked = check_images(self._root, [name for names in copies.values() for name in names])
        readable: dict[int, WantedImage] = {}
        lost = {}
        for row, (first, *others) in copies.items():
            _, digest, views = self._wanted[row]
            if sound := [name for name in (first, *others) if checked.digests.get(name, b"").hex() == ids[name]]:
                readable[row] = sound[0], digest, views
            else:
                lost[first] = checked.faults.get(first, "it has changed, and joins at the next start")
        if lost:
            self._on_unreadable([ids[name] for name in lost])
            self.unreadable = self.unreadable | lost  # a new dict, since other threads may be reading the old
            listed = format_faults({shown(name): fault for name, fault in lost.items()}, 10)
            warnings.warn(f"Unreadable images in {self._root} are left out:{listed}", stacklevel=1)
        return readable

    def _fill(self, vectors: EmbeddingCache, rows: Sequence[int]) -> None:
        if not rows:
            return
        for name, part in read_vectors(vectors, [self._wanted[row][1] for row in rows], self._settings).items():
            if name not in self.arrays:
                self.arrays[name] = np.zeros((len(self.is_ready), *part.shape[1:]), part.dtype)
            self.arrays[name][rows] = part
        with self._changed:
            self.is_ready[rows] = True
            self._changed.notify_all()
