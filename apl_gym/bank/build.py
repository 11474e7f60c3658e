"""From the `data` keyword to a bank: find the data, embed its images, and cache the result.

Every embedding is cached by the content that it came from, so that none is computed twice. A ready bank needs no
model, so torch and the model libraries are imported only when something has to be embedded.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from apl_gym.backbones import loading
from apl_gym.bank.bank import Bank, backbone_name, check_bank, check_origin, subset_bank
from apl_gym.bank.cache import BankWriter, KeyValueStore, cached_bank, key_of, open_store
from apl_gym.bank.npz import load_bank
from apl_gym.bank.scan import ScannedImages, batched, digest_of, format_faults, scan_images, thread_count
from apl_gym.config.env_settings import DEFAULT_VIEWS, BankSettings, ViewSettings
from apl_gym.data.formats import find_data
from apl_gym.data.images import decode, numbered_view, view_numbers, without_colour
from apl_gym.data.source import Source
from apl_gym.errors import BackboneError, InputError
from apl_gym.utils.files import cache_folder
from apl_gym.utils.progress import progress_bar
from apl_gym.utils.text import check_class_count

if TYPE_CHECKING:
    from torch import Tensor

    from apl_gym.backbones.base import Backbone

VERSION = 1  # Raise it when decoding, views or preprocessing change what a model sees.
TEXT_PREFIX = b"text2"  # Change it when the tokens of a text change, so that images need not be embedded again.
CPU_BATCH = 32
GPU_BATCH = 256
BLOCK_IMAGES = 256

WantedImage = tuple[str, bytes, Iterable[range]]
"""An image's name, its digest, and the numbers of its augmented views."""


def open_bank(settings: BankSettings) -> Bank:
    """Return the bank that the settings ask for. Images are embedded first, unless the cache has them.

    Raises:
        InputError: If the data cannot be found or used.
        BackboneError: If a model is needed, and cannot be loaded.
    """
    return embed_data(usable_data(settings), settings)


def usable_data(settings: BankSettings) -> Bank | ScannedImages:
    """Find, download and check the data, with a warning for all that the user should know. Nothing is embedded."""
    found = inspect_data(settings, download=True)
    if isinstance(found, ScannedImages):
        check_usable(found)
        if found.unreadable:
            warnings.warn(f"Unreadable images are left out:{format_faults(found.unreadable, 10)}", stacklevel=2)
    elif settings.view_recipe != ViewSettings():
        warnings.warn(f"view_recipe has no effect on {found.name}, which is embedded already.", stacklevel=2)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found


def inspect_data(settings: BankSettings, *, download: bool) -> Bank | ScannedImages:
    """Return a ready bank, or the images for one: all that can be known without a model."""
    if isinstance(settings.data, Bank):
        return subset_bank(check_bank(settings.data), settings)
    found = find_data(settings.data, settings.data_root, download=download)
    return scan_images(found, settings) if isinstance(found, Source) else subset_bank(load_bank(found), settings)


def check_usable(images: ScannedImages) -> None:
    """Raise an `InputError` unless the images make a pool, a test set and at least two classes."""
    if "pool" not in images.parts or "test" not in images.parts:
        raise InputError(
            f"{images.source.root} has too few readable images for both a pool and a test set. "
            "Without a given split, a class needs two images to have one in each."
        )
    check_class_count(len(images.source.class_names))


def embed_data(found: Bank | ScannedImages, settings: BankSettings) -> Bank:
    """Turn what `inspect_data` found into the bank: embed its images, or a ready bank's classes in another template."""
    if isinstance(found, ScannedImages):
        return build_bank(found, settings)
    if settings.template in (None, found.template):
        return found
    name = backbone_name(found, settings.backbone)
    if name is None:
        raise InputError(f"{found.name} does not name its backbone, so another template needs `backbone` too.")
    with open_embedding_cache(name, settings) as vectors:
        check_origin(found, name, vectors.of_classes)
        text = vectors.of_classes(settings.template or "", found.class_names)
    if text.shape != found.text.shape:
        raise InputError(f"{name} gives {text.shape[1]} dimensions, but {found.name} has {found.text.shape[1]}.")
    return dataclasses.replace(found, text=text, template=settings.template)


def build_bank(images: ScannedImages, settings: BankSettings) -> Bank:
    """Return the bank of these images from the cache, or else build it, embedding only what is new."""
    source = images.source
    backbone = loading.canonical_name(settings.backbone or loading.DEFAULT_BACKBONE)
    n_views = DEFAULT_VIEWS if settings.views is None else settings.views
    augmented = view_numbers(n_views, settings.train_views or 0)
    template = settings.template or source.template
    fields: dict[str, Any] = {
        "name": source.name,
        "split": images.split,
        "class_names": source.class_names,
        "backbone": backbone,
        "template": template,
    }

    def digests(part: str) -> Iterator[bytes]:
        return (images.digests[name] for name in images.parts[part].names)

    def wanted() -> Iterator[WantedImage]:
        for part, listed in images.parts.items():
            numbers = augmented.values() if part == "pool" else ()
            yield from ((name, images.digests[name], numbers) for name in listed.names)

    def write(writer: BankWriter) -> dict[str, Any]:
        with open_embedding_cache(backbone, settings) as vectors:
            # The text comes first: a fault in a class name should show before the long work.
            writer.add("text", vectors.of_classes(template, source.class_names))
            vectors.embed_missing(source.root, wanted)
            for part, listed in images.parts.items():
                writer.add_blocks(
                    part, len(listed), (rows[:, 0] for rows in vectors.image_embeddings(digests(part), range(1)))
                )
                writer.add(f"{part}_labels", listed.labels)
            names = images.parts["pool"].names
            for array, numbers in augmented.items():
                writer.add_blocks(array, len(names), vectors.image_embeddings(digests("pool"), numbers))
            text_type = f"<U{max(map(len, names))}"
            writer.add_blocks("pool_names", len(names), (np.array(batch, text_type) for batch in batched(names, 4096)))
            return fields | {"logit_scale": vectors.logit_scale()}

    views = (n_views, _recipe_key(settings.view_recipe)) if n_views else None
    facts: list[object] = [fields, _model_key(backbone, settings), views, _contents_key(images)]
    if any(text != text.lower() for text in (template, *source.class_names)):
        facts.append(TEXT_PREFIX.decode())  # a bank without it may hold the embeddings of capitals, wrong for SigLIP 2
    if settings.train_views:
        facts.append((settings.train_views, _recipe_key(without_colour(settings.view_recipe))))
    return cached_bank(key_of(*facts), write)


class _Job(NamedTuple):
    """An image with the views of it that are still to be embedded."""

    file: Path
    digest: bytes
    views: list[int]  # as `numbered_view` takes them


class EmbeddingCache:
    """One backbone's embeddings of images and texts. The model is loaded only when one is missing."""

    def __init__(self, store: KeyValueStore, backbone: str, settings: BankSettings) -> None:
        self._store, self._name, self._settings = store, backbone, settings
        self._recipe = bytes.fromhex(_recipe_key(settings.view_recipe))[:8]
        self._train_recipe = bytes.fromhex(_recipe_key(without_colour(settings.view_recipe)))[:8]

    @functools.cached_property
    def _backbone(self) -> "Backbone":
        return loading.load_backbone(self._name, self._settings.device, self._settings.precision)

    def logit_scale(self) -> float:
        """Return the backbone's factor from cosine similarities to logits."""
        if b"scale" not in self._store:
            self._store.put([(b"scale", repr(float(self._backbone.logit_scale)).encode())])
        return float(self._store.get(b"scale"))

    def of_classes(self, template: str, class_names: Sequence[str]) -> np.ndarray:
        """Return the unit embeddings, shape `(K, D)`, of the template filled with each class name."""
        prompts = [template.replace("{}", name) for name in class_names]
        keys = {prompt: TEXT_PREFIX + digest_of(prompt.encode()) for prompt in prompts}
        for batch in batched([prompt for prompt, key in keys.items() if key not in self._store], 256):
            self._put([keys[prompt] for prompt in batch], self._backbone.encode_text(batch).numpy().astype("<f4"))
        return np.stack([np.frombuffer(self._store.get(keys[prompt]), "<f4") for prompt in prompts])

    def embed_missing(self, root: Path, wanted: Callable[[], Iterable[WantedImage]]) -> None:
        """Embed the images and views that the cache lacks, and store each batch as soon as it is done.

        Args:
            root: The folder at which the images' names start.
            wanted: Lists the images. It is called twice: to count the work, and to do it.
        """
        total = sum(len(job.views) for job in self._jobs(root, wanted()))
        if not total:
            return
        from apl_gym.utils.devices import choose_device

        backbone, on_gpu = self._backbone, choose_device(self._settings.device).type == "cuda"
        with progress_bar("Embedding images", total, keep=True) as bar:
            for jobs, vectors in _encode(
                self._jobs(root, wanted()), backbone, self._settings.view_recipe, on_gpu=on_gpu
            ):
                self._put([self._key(job.digest, view) for job in jobs for view in job.views], vectors.astype("<f2"))
                bar.advance(len(vectors))
                total -= len(vectors)
            bar.advance(total)  # Copies of one image were counted, but needed no work.

    def image_embeddings(self, digests: Iterable[bytes], views: range) -> Iterator[np.ndarray]:
        """Yield stored fp16 embeddings in blocks of shape `(images, views, D)`. View 0 is the image itself."""
        for batch in batched(digests, BLOCK_IMAGES):
            with self._store.reading():
                content = b"".join(self._store.get(self._key(digest, view)) for digest in batch for view in views)
            yield np.frombuffer(content, "<f2").reshape(len(batch), len(views), -1)

    def _key(self, digest: bytes, view: int) -> bytes:
        if view < 0:
            return digest + self._train_recipe + b"train" + bytes([-view])
        return digest + self._recipe + bytes([view]) if view else digest

    def _jobs(self, root: Path, wanted: Iterable[WantedImage]) -> Iterator[_Job]:
        for batch in batched(wanted, BLOCK_IMAGES):
            with self._store.reading():
                missing = [
                    [view for view in itertools.chain([0], *augmented) if self._key(digest, view) not in self._store]
                    for _, digest, augmented in batch
                ]
            for (name, digest, _), views in zip(batch, missing, strict=True):
                if views:
                    yield _Job(root / name, digest, views)

    def _put(self, keys: list[bytes], vectors: np.ndarray) -> None:
        if not np.isfinite(vectors).all():
            raise BackboneError(f"{self._name} gave NaN. Its weights may be damaged; or try precision='fp32'.")
        self._store.put(zip(keys, map(np.ndarray.tobytes, vectors), strict=True))


@contextlib.contextmanager
def open_embedding_cache(backbone: str, settings: BankSettings) -> Iterator[EmbeddingCache]:
    """Open the embedding cache of a backbone, at the precision and view recipe in `settings`."""
    with open_store(cache_folder() / f"vectors-v{VERSION}" / f"{_model_key(backbone, settings)}.sqlite") as store:
        yield EmbeddingCache(store, backbone, settings)


def _encode(
    jobs: Iterable[_Job], backbone: "Backbone", recipe: ViewSettings, *, on_gpu: bool
) -> Iterator[tuple[list[_Job], np.ndarray]]:
    """Yield each batch of jobs with its embeddings, a row for every view of every job."""
    import torch

    with ThreadPoolExecutor(thread_count()) as threads:
        waiting: deque[tuple[list[_Job], list[Future[list[Tensor]]]]] = deque()

        def finish() -> tuple[list[_Job], np.ndarray]:
            batch, prepared = waiting.popleft()
            wait(prepared)
            pixels = torch.stack([view for views in prepared for view in views.result()])
            return batch, backbone.encode_images(pixels).numpy()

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
    try:
        content = job.file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {job.file} any more: {error.strerror}. Run again to go on.") from None
    if digest_of(content) != job.digest:
        raise InputError(f"{job.file} changed while the images were being embedded. Run again to go on.")
    image = decode(content)
    # Seeded by the pixels, a view is the same whatever the file's name, format or place in the set.
    seed = int.from_bytes(digest_of(image.resize((8, 8), 0).tobytes()))
    return [backbone.preprocess(numbered_view(image, backbone.image_size, recipe, seed, view)) for view in job.views]


def _model_key(backbone: str, settings: BankSettings) -> str:
    # "auto" shares its vectors with bf16, so that a bank made on a GPU is found on a CPU.
    return key_of(VERSION, loading.backbone_identity(backbone), settings.precision == "fp32")


def _recipe_key(recipe: ViewSettings) -> str:
    return key_of(dataclasses.astuple(recipe))


def _contents_key(images: ScannedImages) -> str:
    contents = hashlib.sha256()
    for part, listed in images.parts.items():
        contents.update(f"{part} {len(listed)}".encode() + listed.labels.tobytes())
        for name in listed.names:
            contents.update(os.fsencode(name) + b"\0" + images.digests[name])
    return contents.hexdigest()
