"""Every vector that a backbone has given, kept by the content it came from, so that none is computed twice."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from apl_gym import backbones
from apl_gym.bank.cache import key_of
from apl_gym.bank.database import Store, open_store
from apl_gym.bank.encoding import Job, encode
from apl_gym.bank.progress import batches, progress_bar
from apl_gym.bank.screening import digest_of
from apl_gym.bank.settings import BankSettings, ViewSettings
from apl_gym.bank.views import without_colour
from apl_gym.data.places import cache_folder
from apl_gym.errors import BackboneError
from apl_gym.hardware import choose_device

VERSION = 1  # Raise it when decoding, views or preprocessing change what a model sees.
TEXT_PREFIX = b"text2"  # Change it when the tokens of a text change, so that images need not be embedded again.
BLOCK_IMAGES = 256

Wanted = tuple[str, bytes, Iterable[range]]  # an image's name, its digest, and the numbers of its augmented views


def model_key(backbone: str, settings: BankSettings) -> str:
    # "auto" shares its vectors with bf16, so that a bank made on a GPU is found on a CPU.
    return key_of(VERSION, backbones.backbone_identity(backbone), settings.precision == "fp32")


def recipe_key(recipe: ViewSettings) -> str:
    return key_of(dataclasses.astuple(recipe))


@contextlib.contextmanager
def open_vectors(backbone: str, settings: BankSettings) -> Iterator["Vectors"]:
    with open_store(cache_folder() / f"vectors-v{VERSION}" / f"{model_key(backbone, settings)}.sqlite") as store:
        yield Vectors(store, backbone, settings)


class Vectors:
    """The model is loaded only when something is missing."""

    def __init__(self, store: Store, backbone: str, settings: BankSettings) -> None:
        self._store, self._name, self._settings = store, backbone, settings
        self._recipe = bytes.fromhex(recipe_key(settings.view_recipe))[:8]
        self._train_recipe = bytes.fromhex(recipe_key(without_colour(settings.view_recipe)))[:8]

    @functools.cached_property
    def _backbone(self) -> "backbones.Backbone":
        return backbones.load_backbone(self._name, self._settings.device, self._settings.precision)

    def logit_scale(self) -> float:
        if b"scale" not in self._store:
            self._store.put([(b"scale", repr(float(self._backbone.logit_scale)).encode())])
        return float(self._store.get(b"scale"))

    def of_classes(self, template: str, class_names: Sequence[str]) -> np.ndarray:
        prompts = [template.replace("{}", name) for name in class_names]
        keys = {prompt: TEXT_PREFIX + digest_of(prompt.encode()) for prompt in prompts}
        for batch in batches([prompt for prompt, key in keys.items() if key not in self._store], 256):
            self._put([keys[prompt] for prompt in batch], self._backbone.encode_text(batch).numpy().astype("<f4"))
        return np.stack([np.frombuffer(self._store.get(keys[prompt]), "<f4") for prompt in prompts])

    def embed(self, root: Path, wanted: Callable[[], Iterable[Wanted]]) -> None:
        """Compute what is missing. Each batch is kept as soon as it is done."""
        total = sum(len(job.views) for job in self._jobs(root, wanted()))
        if not total:
            return
        backbone, on_gpu = self._backbone, choose_device(self._settings.device).type == "cuda"
        with progress_bar("Embedding images", total) as advance:
            for jobs, vectors in encode(
                self._jobs(root, wanted()), backbone, self._settings.view_recipe, on_gpu=on_gpu
            ):
                self._put([self._key(job.digest, view) for job in jobs for view in job.views], vectors.astype("<f2"))
                advance(len(vectors))
                total -= len(vectors)
            advance(total)  # Copies of one image were counted, but needed no work.

    def of_images(self, digests: Iterable[bytes], views: range) -> Iterator[np.ndarray]:
        """Blocks of (images, views, D)."""
        for batch in batches(digests, BLOCK_IMAGES):
            with self._store.reading():
                content = b"".join(self._store.get(self._key(digest, view)) for digest in batch for view in views)
            yield np.frombuffer(content, "<f2").reshape(len(batch), len(views), -1)

    def _key(self, digest: bytes, view: int) -> bytes:
        if view < 0:
            return digest + self._train_recipe + b"train" + bytes([-view])
        return digest + self._recipe + bytes([view]) if view else digest

    def _jobs(self, root: Path, wanted: Iterable[Wanted]) -> Iterator[Job]:
        for batch in batches(wanted, BLOCK_IMAGES):
            with self._store.reading():
                missing = [
                    [view for view in itertools.chain([0], *augmented) if self._key(digest, view) not in self._store]
                    for _, digest, augmented in batch
                ]
            for (name, digest, _), views in zip(batch, missing, strict=True):
                if views:
                    yield Job(root / name, digest, views)

    def _put(self, keys: list[bytes], vectors: np.ndarray) -> None:
        if not np.isfinite(vectors).all():
            raise BackboneError(f"{self._name} gave NaN. Its weights may be damaged; or try precision='fp32'.")
        self._store.put(zip(keys, map(np.ndarray.tobytes, vectors), strict=True))
