"""The zero-shot logits that other backbones give a pool. Their embeddings go through the cache, as the bank's do."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from apl_gym.backbones.loading import canonical_name
from apl_gym.bank.scan import ScannedImages
from apl_gym.bank.vectors import EmbeddingCache, open_embedding_cache
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import BackboneError, InputError


def teacher_keys(settings: BankSettings) -> list[str]:
    """Return each teacher's cache key. A model that cannot be had is refused here, before any image is embedded."""
    keys = []
    for name in settings.teachers or ():
        try:
            with _open(name, settings) as vectors:
                keys.append(vectors.key)
        except BackboneError as error:
            raise BackboneError(f"{error} It is a teacher: choose others with `teachers`.") from error
    if len(set(keys)) < len(keys):
        raise InputError(f"One model is among the `teachers` twice: {', '.join(settings.teachers or ())}.")
    return keys


def teacher_logits(
    images: ScannedImages, template: str, words: Sequence[str], settings: BankSettings
) -> Iterator[np.ndarray]:
    """Embed the pool with each teacher, and yield their logits in blocks of shape `(images, T, K)`."""
    wanted = [(name, images.digests[name], ()) for name in images.parts["pool"].names]

    def logits_of(name: str) -> Iterator[np.ndarray]:
        with _open(name, settings) as vectors:
            weights = vectors.logit_scale() * vectors.of_classes(template, words)
            vectors.embed_missing(images.source.root, lambda: wanted)
        return _scored(name, settings, [digest for _, digest, _ in wanted], weights)

    for blocks in zip(*map(logits_of, settings.teachers or ()), strict=True):
        yield np.stack(blocks, axis=1)


def _scored(name: str, settings: BankSettings, digests: list[bytes], weights: np.ndarray) -> Iterator[np.ndarray]:
    """Read the cache anew, so that no teacher's model stays in memory while the next one works."""
    with _open(name, settings) as vectors:
        for block in vectors.image_embeddings(digests, range(1)):
            features = block[:, 0].astype(np.float32)
            yield features / np.linalg.norm(features, axis=1, keepdims=True) @ weights.T


def _open(name: str, settings: BankSettings) -> AbstractContextManager[EmbeddingCache]:
    return open_embedding_cache(canonical_name(name), dataclasses.replace(settings, local_features=False))
