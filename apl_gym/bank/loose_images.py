"""Embeddings of the files, folders and pictures that a classifier is shown."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from apl_gym import backbones
from apl_gym.bank.collection import Collection
from apl_gym.bank.encoding import CPU_BATCH
from apl_gym.bank.progress import batches
from apl_gym.bank.screening import examine, fault_list
from apl_gym.bank.settings import BankSettings
from apl_gym.data.images import as_shown
from apl_gym.data.names import shown
from apl_gym.errors import InputError

Picture = str | os.PathLike[str] | Image
Pictures = Picture | Iterable[Picture]


def embed_pictures(given: Pictures, backbone: str, settings: BankSettings) -> tuple[list[str | None], np.ndarray]:
    """Each image's path, if it has one, and its vector, rounded as a bank's are."""
    items = _listed([given] if isinstance(given, str | os.PathLike | Image) else given)
    places = {item: os.path.abspath(item) for item in items if isinstance(item, str)}  # noqa: PTH100 (links stay)
    digests, faults = examine(Path(), list(places.values()))
    if faults:
        named = {shown(path): faults[place] for path, place in places.items() if place in faults}
        raise InputError(f"{len(named):,} of the images cannot be read:{fault_list(named, 10)}")
    files = Collection(Path(), {place: digest.hex() for place, digest in digests.items()})
    from_files = files.embedded(backbone, settings)[0] if places else np.zeros(0)
    from_memory = _from_memory([item for item in items if isinstance(item, Image)], backbone, settings)
    vectors = [from_files[files.rows[files.ids[places[i]]]] if isinstance(i, str) else next(from_memory) for i in items]
    return [item if isinstance(item, str) else None for item in items], np.array(vectors)


def _listed(given: Iterable[Picture]) -> list[str | Image]:
    items: list[str | Image] = []
    for item in given:
        if isinstance(item, Image):
            items.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise InputError(f"An image must be a path or a PIL image, not {type(item).__name__}.")
        elif os.path.isdir(path := os.path.expanduser(item)):  # noqa: PTH111, PTH112 (these never raise)
            items += (str(Path(path, name)) for name in Collection.of_folder(Path(path).absolute()).ids)
        else:
            items.append(path)
    return items


def _from_memory(images: list[Image], backbone: str, settings: BankSettings) -> Iterator[np.ndarray]:
    for batch in batches(images, CPU_BATCH):
        model = backbones.load_backbone(backbone, settings.device, settings.precision)
        pixels = torch.stack([model.preprocess(as_shown(image)) for image in batch])
        yield from model.encode_images(pixels).numpy().astype(np.float16)
