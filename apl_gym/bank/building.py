"""From screened images to a cached bank."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from apl_gym import backbones
from apl_gym.bank.bank import Bank
from apl_gym.bank.cache import BankWriter, cached_bank, key_of
from apl_gym.bank.progress import batches
from apl_gym.bank.screening import Screened
from apl_gym.bank.settings import DEFAULT_VIEWS, BankSettings
from apl_gym.bank.vectors import TEXT_PREFIX, Wanted, model_key, open_vectors, recipe_key
from apl_gym.bank.views import view_numbers, without_colour


def build_bank(images: Screened, settings: BankSettings) -> Bank:
    """The bank of these images: from the cache if it is there, and else embedding only what no bank has needed yet."""
    source = images.source
    backbone = backbones.canonical_name(settings.backbone or backbones.DEFAULT_BACKBONE)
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

    def wanted() -> Iterator[Wanted]:
        for part, listed in images.parts.items():
            numbers = augmented.values() if part == "pool" else ()
            yield from ((name, images.digests[name], numbers) for name in listed.names)

    def write(writer: BankWriter) -> dict[str, Any]:
        with open_vectors(backbone, settings) as vectors:
            # The text comes first: a fault in a class name should show before the long work.
            writer.add("text", vectors.of_classes(template, source.class_names))
            vectors.embed(source.root, wanted)
            for part, listed in images.parts.items():
                writer.add_blocks(
                    part, len(listed), (rows[:, 0] for rows in vectors.of_images(digests(part), range(1)))
                )
                writer.add(f"{part}_labels", listed.labels)
            names = images.parts["pool"].names
            for array, numbers in augmented.items():
                writer.add_blocks(array, len(names), vectors.of_images(digests("pool"), numbers))
            text_type = f"<U{max(map(len, names))}"
            writer.add_blocks("pool_names", len(names), (np.array(batch, text_type) for batch in batches(names, 4096)))
            return fields | {"logit_scale": vectors.logit_scale()}

    views = (n_views, recipe_key(settings.view_recipe)) if n_views else None
    facts: list[object] = [fields, model_key(backbone, settings), views, _contents_key(images)]
    if any(text != text.lower() for text in (template, *source.class_names)):
        facts.append(TEXT_PREFIX.decode())  # a bank without it may hold the embeddings of capitals, wrong for SigLIP 2
    if settings.train_views:
        facts.append((settings.train_views, recipe_key(without_colour(settings.view_recipe))))
    return cached_bank(key_of(*facts), write)


def _contents_key(images: Screened) -> str:
    contents = hashlib.sha256()
    for part, listed in images.parts.items():
        contents.update(f"{part} {len(listed)}".encode() + listed.labels.tobytes())
        for name in listed.names:
            contents.update(os.fsencode(name) + b"\0" + images.digests[name])
    return contents.hexdigest()
