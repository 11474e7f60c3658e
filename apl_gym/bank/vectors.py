"""The cache of one model's embeddings of images and texts.

Every embedding is filed under the model's digest and the content that it came from, so that none is computed twice and
two models of one name never mix. Torch and the model libraries are imported only when something has to be embedded.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from apl_gym.backbones import loading
from apl_gym.backbones.identity import Identity
from apl_gym.bank.bank import Bank, check_origin
from apl_gym.bank.cache import KeyValueStore, key_of, open_store
from apl_gym.bank.scan import batched, digest_of, read_known, thread_count
from apl_gym.config.env_settings import BankSettings, ViewSettings
from apl_gym.data.images import numbered_view, without_colour
from apl_gym.errors import BackboneError
from apl_gym.utils.files import cache_folder
from apl_gym.utils.progress import progress_bar

if TYPE_CHECKING:
    from torch import Tensor

    from apl_gym.backbones.base import Backbone

VERSION = 2  # Raise it when decoding, views or preprocessing change what a model sees.
TEXT_PREFIX = b"text2"  # Change it when the tokens of a text change, so that images need not be embedded again.
_LOCAL_PREFIX = b"local"
CPU_BATCH = 32
GPU_BATCH = 256
BLOCK_IMAGES = 256
_CHECKED_IMAGES = 16  # embedded again, before the vectors of version 1 are taken over
_MIN_COSINE, _MIN_COSINE_FP32 = 0.999, 0.9999  # between two vectors that one model gives an image

WantedImage = tuple[str, bytes, Iterable[range]]
"""An image's name, its digest, and the numbers of its augmented views."""


class _Job(NamedTuple):
    """An image with the views of it that are still to be embedded."""

    file: Path
    digest: bytes
    views: list[int]  # as `numbered_view` takes them


class EmbeddingCache:
    """One backbone's embeddings of images and texts. The model is loaded only when one is missing.

    Attributes:
        key: The cache key of the model and the precision.
        weights_digest: The digest of the model's weights. It is None for vectors of version 1 whose model is not here.
    """

    def __init__(self, name: str, settings: BankSettings, files: contextlib.ExitStack) -> None:
        self._name, self._settings, self._files = name, settings, files
        self._keeps_local = settings.local_features
        self._old_file = cache_folder() / "vectors-v1" / f"{key_by_name(name, settings)}.sqlite"
        self._identity: Identity | None = None
        self._absence: BackboneError | None = None
        try:
            self._identity = loading.identify(name, settings.device, settings.precision)
        except BackboneError as error:
            if not self._old_file.exists():
                raise
            self._absence = error  # The old vectors serve as they are, since none can be added.
        # "auto" shares its vectors with bf16, so that a bank made on a GPU is found on a CPU.
        self.key = (
            key_of(VERSION, self._identity, settings.precision == "fp32") if self._identity else self._old_file.stem
        )
        self.weights_digest = self._identity.weights if self._identity else None
        self._recipe = bytes.fromhex(recipe_key(settings.view_recipe))[:8]
        self._train_recipe = bytes.fromhex(recipe_key(without_colour(settings.view_recipe)))[:8]

    @functools.cached_property
    def backbone(self) -> "Backbone":
        """The model, loaded on first use."""
        if self._absence:
            raise self._absence
        backbone = loading.load_backbone(self._name, self._settings.device, self._settings.precision)
        if backbone.identity != self._identity:
            raise BackboneError(f"{self._name!r} has just been replaced by another model. Run again to use that one.")
        return backbone

    @functools.cached_property
    def _store(self) -> KeyValueStore:
        file = cache_folder() / f"vectors-v{VERSION}" / f"{self.key}.sqlite"
        return self._files.enter_context(open_store(file if self._identity else self._old_file))

    def logit_scale(self) -> float:
        """Return the backbone's factor from cosine similarities to logits."""
        if b"scale" not in self._store:
            self._store.put([(b"scale", repr(float(self.backbone.logit_scale)).encode())])
        return float(self._store.get(b"scale"))

    def of_classes(self, template: str, words: Sequence[str]) -> np.ndarray:
        """Return the unit embeddings, shape `(K, D)`, of the template filled with each class's `plain_names`."""
        prompts = [template.replace("{}", name) for name in words]
        keys = {prompt: TEXT_PREFIX + digest_of(prompt.encode()) for prompt in prompts}
        for batch in batched([prompt for prompt, key in keys.items() if key not in self._store], 256):
            self._put([keys[prompt] for prompt in batch], self.backbone.encode_text(batch).numpy().astype("<f4"))
        return np.stack([np.frombuffer(self._store.get(keys[prompt]), "<f4") for prompt in prompts])

    def embed_missing(self, root: Path, wanted: Callable[[], Iterable[WantedImage]]) -> None:
        """Embed the images and views that the cache lacks, and store each batch as soon as it is done.

        Args:
            root: The folder at which the images' names start.
            wanted: Lists the images. It is called more than once: to count the work, and to do it.
        """
        total = sum(self.missing(root, wanted).values())
        if total:
            self.backbone  # noqa: B018 (before the bar, whose clock would count a download)
            with progress_bar("Embedding images", total, keep=True) as bar:
                self.embed(root, wanted(), bar.advance)
                bar.update(completed=total)  # Copies of one image may have been embedded twice.

    def missing(self, root: Path, wanted: Callable[[], Iterable[WantedImage]]) -> dict[bytes, int]:
        """Count the vectors that the cache lacks, by the image's digest. The arguments are `embed_missing`'s."""
        if self._identity and self._old_file.exists():
            self._adopt(root, wanted)
        return {job.digest: len(job.views) for job in self._jobs(root, wanted())}

    def embed(self, root: Path, wanted: Iterable[WantedImage], advance: Callable[[int], None] = lambda _: None) -> None:
        """Do the work of `embed_missing` without a progress bar, and tell `advance` the size of each batch."""
        backbone, recipe = self.backbone, self._settings.view_recipe
        from apl_gym.utils.devices import choose_device

        on_gpu = choose_device(self._settings.device).type == "cuda"
        for jobs, found in _encode(self._jobs(root, wanted), backbone, recipe, on_gpu=on_gpu, local=self._keeps_local):
            keys, vectors = [self._key(job.digest, view) for job in jobs for view in job.views], found.astype("<f2")
            if self._keeps_local:
                # An embedding that other banks hold already stays as it is, to the last bit.
                new = [row for row, key in enumerate(keys) if key not in self._store]
                self._put([keys[row] for row in new], vectors[new, 0])
                self._put([_LOCAL_PREFIX + key for key in keys], vectors[:, 1:])
            else:
                self._put(keys, vectors)
            advance(len(vectors))

    def image_embeddings(self, digests: Iterable[bytes], views: range) -> Iterator[np.ndarray]:
        """Yield stored fp16 embeddings in blocks of shape `(images, views, D)`. View 0 is the image itself."""
        return self._read(digests, views, b"")

    def local_features(self, digests: Iterable[bytes], views: range, dim: int) -> Iterator[np.ndarray]:
        """Yield stored fp16 local features of width `dim`, in blocks of shape `(images, views, M, D)`."""
        return (block.reshape(*block.shape[:2], -1, dim) for block in self._read(digests, views, _LOCAL_PREFIX))

    def _read(self, digests: Iterable[bytes], views: range, prefix: bytes) -> Iterator[np.ndarray]:
        for batch in batched(digests, BLOCK_IMAGES):
            with self._store.reading():
                found = [self._store.get(prefix + self._key(digest, view)) for digest in batch for view in views]
            yield np.frombuffer(b"".join(found), "<f2").reshape(len(batch), len(views), -1)

    def offer(self, digests: Iterable[bytes], views: range, vectors: np.ndarray) -> None:
        """Add the vectors `(images, views, D)` of a bank without a digest to those that `embed_missing` may adopt."""
        with open_store(self._old_file) as old:
            for batch in batched(zip(digests, vectors, strict=True), BLOCK_IMAGES):
                entries = [
                    (self._key(digest, view), row)
                    for digest, rows in batch
                    for view, row in zip(views, rows, strict=True)
                ]
                old.put([(key, row.tobytes()) for key, row in entries if key not in old])

    def _adopt(self, root: Path, wanted: Callable[[], Iterable[WantedImage]]) -> None:
        """Take over the wanted vectors of version 1, which knew a model only by its name, if this model gives them too.

        The name may have meant several models in turn, so the checks are spread from the first stored to the last.
        """
        with open_store(self._old_file) as old:
            places = np.sort(np.fromiter((place for place, _ in self._offered(old, root, wanted())), np.int64))
            if not len(places):
                return
            least = _MIN_COSINE_FP32 if self._settings.precision == "fp32" else _MIN_COSINE
            chosen = set(places[np.linspace(0, len(places) - 1, _CHECKED_IMAGES, dtype=int)].tolist())
            checked = [job for place, job in self._offered(old, root, wanted()) if place in chosen]
            for jobs, vectors in _encode(checked, self.backbone, self._settings.view_recipe, on_gpu=False):
                for job, vector in zip(jobs, vectors, strict=True):
                    earlier = np.frombuffer(old.get(self._key(job.digest, *job.views)), "<f2")
                    if (
                        earlier.shape != vector.shape
                        or not earlier @ vector / np.linalg.norm(earlier.astype(float)) >= least
                    ):
                        return
            keys = (self._key(digest, view) for _, digest, more in wanted() for view in itertools.chain([0], *more))
            for batch in batched(keys, 16 * BLOCK_IMAGES):
                with old.reading(), self._store.reading():
                    entries = [(key, vector) for key in batch if key not in self._store and (vector := old.get(key))]
                self._store.put(entries)

    def _offered(self, old: KeyValueStore, root: Path, wanted: Iterable[WantedImage]) -> Iterator[tuple[int, _Job]]:
        """Yield a job for each missing vector that `old` has, with its place in the order of storing."""
        for job in self._jobs(root, wanted):
            for view in job.views:
                if place := old.place(self._key(job.digest, view)):
                    yield place, _Job(job.file, job.digest, [view])

    def _key(self, digest: bytes, view: int) -> bytes:
        if view < 0:
            return digest + self._train_recipe + b"train" + bytes([-view])
        return digest + self._recipe + bytes([view]) if view else digest

    def _jobs(self, root: Path, wanted: Iterable[WantedImage]) -> Iterator[_Job]:
        prefix = _LOCAL_PREFIX if self._keeps_local else b""  # local features are stored after the embedding
        for batch in batched(wanted, BLOCK_IMAGES):
            with self._store.reading():
                missing = [
                    [
                        view
                        for view in itertools.chain([0], *more)
                        if prefix + self._key(digest, view) not in self._store
                    ]
                    for _, digest, more in batch
                ]
            for (name, digest, _), views in zip(batch, missing, strict=True):
                if views:
                    yield _Job(root / name, digest, views)

    def _put(self, keys: list[bytes], vectors: np.ndarray) -> None:
        if not np.isfinite(vectors).all():
            raise BackboneError(f"{self._name} gave NaN. Its weights may be damaged; or try precision='fp32'.")
        self._store.put(zip(keys, map(np.ndarray.tobytes, vectors), strict=True))


@contextlib.contextmanager
def open_embedding_cache(backbone: str, settings: BankSettings, origin: Bank | None = None) -> Iterator[EmbeddingCache]:
    """Open the embedding cache of a backbone, at the precision and view recipe in `settings`.

    Args:
        backbone: The model's name.
        settings: They give the device, the precision and the view recipe.
        origin: A bank whose vectors the new ones will meet.

    Raises:
        InputError: If another model made `origin`.
        BackboneError: If the model is needed, and cannot be loaded.
    """
    with contextlib.ExitStack() as files:
        vectors = EmbeddingCache(backbone, settings, files)
        if origin is not None:
            check_origin(origin, backbone, vectors.weights_digest, vectors.of_classes)
        yield vectors


def _encode(
    jobs: Iterable[_Job], backbone: "Backbone", recipe: ViewSettings, *, on_gpu: bool, local: bool = False
) -> Iterator[tuple[list[_Job], np.ndarray]]:
    """Yield each batch of jobs with its embeddings, a row for every view of every job.

    With `local`, a row is as `Backbone.encode_local` gives it.
    """
    import torch

    with ThreadPoolExecutor(thread_count()) as threads:
        waiting: deque[tuple[list[_Job], list[Future[list[Tensor]]]]] = deque()

        def finish() -> tuple[list[_Job], np.ndarray]:
            batch, prepared = waiting.popleft()
            wait(prepared)
            pixels = torch.stack([view for views in prepared for view in views.result()])
            return batch, (backbone.encode_local if local else backbone.encode_images)(pixels).numpy()

        for batch in _batch_by_views(jobs, GPU_BATCH if on_gpu else CPU_BATCH):
            waiting.append((batch, [threads.submit(_preprocess, job, backbone, recipe) for job in batch]))
            # A GPU works while the next batch is prepared. On a CPU, the two would only hinder each other.
            if len(waiting) > on_gpu:
                yield finish()
        if waiting:
            yield finish()


def _batch_by_views(jobs: Iterable[_Job], size: int) -> Iterator[list[_Job]]:
    batch, n_views = [], 0
    for job in jobs:
        batch.append(job)
        n_views += len(job.views)
        if n_views >= size:
            yield batch
            batch, n_views = [], 0
    if batch:
        yield batch


def _preprocess(job: _Job, backbone: "Backbone", recipe: ViewSettings) -> list["Tensor"]:
    image = read_known(job.file, job.digest)
    # Seeded by the pixels, a view is the same whatever the file's name, format or place in the set.
    seed = int.from_bytes(digest_of(image.resize((8, 8), 0).tobytes()))
    return [backbone.preprocess(numbered_view(image, backbone.image_size, recipe, seed, view)) for view in job.views]


def key_by_name(backbone: str, settings: BankSettings) -> str:
    """Return a model's key in version 1 of the cache, which did not know its weights."""
    return key_of(1, loading.backbone_identity(backbone), settings.precision == "fp32")


def recipe_key(recipe: ViewSettings) -> str:
    """Return the cache key of a recipe for views."""
    return key_of(dataclasses.astuple(recipe))
