"""From the `data` keyword to a bank: find the data, embed its images, and cache the result.

A ready bank needs no model, so neither torch nor a model library is imported here.
"""

import dataclasses
import hashlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from apl_gym.backbones import loading
from apl_gym.backbones.identity import read_record
from apl_gym.bank.bank import PARTS, TEACHER_LOGITS, Bank, backbone_name, check_bank, subset_bank, unit_rows
from apl_gym.bank.cache import BankWriter, cached_bank, find_bank, key_of
from apl_gym.bank.duplicates import row_digests
from apl_gym.bank.npz import load_bank
from apl_gym.bank.scan import ScannedImages, batched, format_faults, scan_images
from apl_gym.bank.teachers import teacher_keys, teacher_logits
from apl_gym.bank.vectors import TEXT_PREFIX, WantedImage, key_by_name, open_embedding_cache, recipe_key
from apl_gym.config.env_settings import DEFAULT_VIEWS, BankSettings, ViewSettings
from apl_gym.data.class_names import plain_names
from apl_gym.data.formats import find_data
from apl_gym.data.images import view_numbers, without_colour
from apl_gym.data.source import Source
from apl_gym.data.table_columns import TableChoices
from apl_gym.errors import InputError
from apl_gym.utils.files import absolute
from apl_gym.utils.text import check_class_count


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
    elif settings.view_recipe != ViewSettings() or settings.pixel_range:
        unused = "pixel_range" if settings.pixel_range else "view_recipe"
        warnings.warn(f"{unused} has no effect on {found.name}, which is embedded already.", stacklevel=2)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found


def inspect_data(settings: BankSettings, *, download: bool) -> Bank | ScannedImages:
    """Return a ready bank, or the images for one: all that can be known without a model."""
    if isinstance(settings.data, Bank):
        return subset_bank(check_bank(settings.data), settings)
    found = find_data(settings.data, settings.data_root, download=download, choices=TableChoices.of(settings))
    return scan_images(found, settings) if isinstance(found, Source) else subset_bank(load_bank(found), settings)


def check_usable(images: ScannedImages) -> None:
    """Raise an `InputError` unless the images make a pool, a test set and at least two classes."""
    if "pool" not in images.parts or "test" not in images.parts:
        raise InputError(
            f"{images.source.root} has too few readable images for both a pool and a test set. "
            "Without a given split, a class needs two images that are not near copies, to have one in each. "
            "If yours only look alike, give a split of your own."
        )
    check_class_count(len(images.source.class_names))


def embed_data(found: Bank | ScannedImages, settings: BankSettings) -> Bank:
    """Turn what `inspect_data` found into the bank: embed its images, or a ready bank's classes in another template."""
    if isinstance(found, ScannedImages):
        bank = _with_copy_groups(build_bank(found, settings), found)
        files = image_files(found) if settings.keep_images else {}
        return dataclasses.replace(bank, notes=tuple(found.notes), **files)
    if settings.template is None or (settings.template == found.template and not found.lacks_plain_words):
        return found
    name = backbone_name(found, settings.backbone)
    if name is None:
        raise InputError(f"{found.name} does not name its backbone, so another template needs `backbone` too.")
    with open_embedding_cache(name, settings, found) as vectors:
        text = vectors.of_classes(settings.template, plain_names(found.class_names))
    if text.shape != found.text.shape:
        raise InputError(f"{name} gives {text.shape[1]} dimensions, but {found.name} has {found.text.shape[1]}.")
    return dataclasses.replace(found, text=text, template=settings.template, plain_words=True)


def image_files(images: ScannedImages) -> dict[str, Any]:
    """Return the path and the digest of each part's images, by the names of their fields in a bank."""
    root = absolute(images.source.root)
    return {
        f"{part}_files": np.array([(str(root / name), images.digests[name].hex()) for name in listed.names])
        for part, listed in images.parts.items()
    }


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
    if (words := plain_names(source.class_names)) != source.class_names:
        fields["plain_words"] = True
    if images.scale.text:
        fields["pixel_scale"] = images.scale.text
    if settings.teachers:
        fields["teachers"] = tuple(map(loading.canonical_name, settings.teachers))

    def digests(part: str) -> Iterator[bytes]:
        return (images.digests[name] for name in images.parts[part].names)

    def wanted() -> Iterator[WantedImage]:
        for part, listed in images.parts.items():
            numbers = augmented.values() if part == "pool" else ()
            yield from ((name, images.digests[name], numbers) for name in listed.names)

    def write(writer: BankWriter) -> dict[str, Any]:
        # The text comes first: a fault in a class name should show before the long work.
        writer.add("text", text := vectors.of_classes(template, words))
        if old:
            for part in images.parts:
                vectors.offer(digests(part), range(1), old.arrays[part][:, None])
            for array, numbers in augmented.items():
                vectors.offer(digests("pool"), numbers, old.arrays[array])
        vectors.embed_missing(source.root, wanted)
        for part, listed in images.parts.items():
            writer.add(f"{part}_labels", listed.labels)
            for array, numbers in {part: range(1), **(augmented if part == "pool" else {})}.items():
                forms = {array: vectors.image_embeddings(digests(part), numbers)}
                if settings.local_features:
                    forms[f"{array}_local"] = vectors.local_features(digests(part), numbers, text.shape[1])
                for name, blocks in forms.items():
                    writer.add_blocks(name, len(listed), (rows[:, 0] if array == part else rows for rows in blocks))
        names = images.parts["pool"].names
        if settings.teachers:
            writer.add_blocks(TEACHER_LOGITS, len(names), teacher_logits(images, template, words, settings))
        text_type = f"<U{max(map(len, names))}"
        writer.add_blocks("pool_names", len(names), (np.array(batch, text_type) for batch in batched(names, 4096)))
        return fields | {"logit_scale": vectors.logit_scale(), "weights_digest": vectors.weights_digest}

    views = (n_views, recipe_key(settings.view_recipe)) if n_views else None
    facts: list[object] = [views, _contents_key(images)]
    if any(text != text.lower() for text in (template, *source.class_names)):
        facts.append(TEXT_PREFIX.decode())  # a bank without it may hold the embeddings of capitals, wrong for SigLIP 2
    if words != source.class_names:
        facts.append(words)
    if settings.train_views:
        facts.append((settings.train_views, recipe_key(without_colour(settings.view_recipe))))
    if settings.local_features:
        facts.append("local features")
    if settings.teachers:
        facts.append(teacher_keys(settings))
    # A bank that knows its model only by name serves until that name is first loaded. Then its vectors are checked.
    old = find_bank(key_of(fields, key_by_name(backbone, settings), *facts))
    if old and read_record(backbone) is None:
        return old
    with open_embedding_cache(backbone, settings) as vectors:
        return cached_bank(key_of(fields, vectors.key, *facts), write)


def _with_copy_groups(bank: Bank, images: ScannedImages) -> Bank:
    """Record which test images have copies in the other parts, as a given split's may."""
    groups = {part: images.groups_of(part) for part in PARTS}
    shared = set(groups["test"]).intersection(groups["pool"] + groups["val"])
    found = [
        (next(row_digests([unit_rows(vectors[row : row + 1], part)])), group)
        for part, vectors in bank.embeddings.items()
        for row, group in enumerate(groups[part])
        if group in shared
    ]
    return dataclasses.replace(bank, copy_groups=np.array(found, np.uint64)) if found else bank


def _contents_key(images: ScannedImages) -> str:
    contents = hashlib.sha256()
    for part, listed in images.parts.items():
        contents.update(f"{part} {len(listed)}".encode() + listed.labels.tobytes())
        for name in listed.names:
            contents.update(os.fsencode(name) + b"\0" + images.digests[name])
    return contents.hexdigest()
