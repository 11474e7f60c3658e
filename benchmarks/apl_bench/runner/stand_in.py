"""What a dry run has in place of embedding images: the time that it would take, and a bank of random vectors."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.loading import DEFAULT_BACKBONE, canonical_name, load_backbone
from apl_gym.bank.bank import TEACHER_LOGITS, Bank
from apl_gym.bank.build import image_files
from apl_gym.bank.scan import ScannedImages
from apl_gym.config.env_settings import DEFAULT_VIEWS, BankSettings
from apl_gym.data.class_names import plain_names
from apl_gym.utils.timing import work_seconds

_TRIAL_IMAGES = 4
_MAX_ROWS = 20_000


def embedding_seconds(images: ScannedImages, settings: BankSettings) -> dict[Hashable, float]:
    """Estimate how long the backbone and any teachers take to embed the images and their views.

    Returns:
        The seconds of each piece of work. Banks share the vectors of pieces with the same key, through the cache.
    """
    pool = len(images.parts.get("pool", ()))
    own: dict[Hashable, int] = {part: len(listed) for part, listed in images.parts.items()}
    own |= {(name, settings.view_recipe): each * pool for name, each in _view_counts(settings).items()}
    work = [(settings.backbone or DEFAULT_BACKBONE, settings.local_features, own)]
    work += [(teacher, False, {"pool": pool}) for teacher in settings.teachers or ()]
    seconds: dict[Hashable, float] = {}
    for name, is_local, counts in work:
        per_image = _seconds_per_image(_load(name, settings))
        seconds |= {(canonical_name(name), is_local, piece): count * per_image for piece, count in counts.items()}
    return seconds


def stand_in_bank(images: ScannedImages, settings: BankSettings) -> Bank:
    """Make a bank with the classes and all the arrays that the real one would have."""
    rng, names, backbone = np.random.default_rng(0), images.source.class_names, _load(settings.backbone, settings)
    template = settings.template or images.source.template
    vectors, fields = {}, dict[str, Any]()
    for part, listed in images.parts.items():
        fields[f"{part}_labels"] = labels = rng.permutation(listed.labels)[:_MAX_ROWS]
        vectors[part] = rng.standard_normal((len(labels), backbone.dim), np.float32)
    pool = vectors["pool"]
    vectors |= {name: np.repeat(pool[:, None], each, axis=1) for name, each in _view_counts(settings).items() if each}
    if settings.local_features:
        fields |= {f"{name}_local": array[..., None, :] for name, array in vectors.items()}
    if settings.keep_images:
        fields |= {name: files[:_MAX_ROWS] for name, files in image_files(images).items()}
    if teachers := settings.teachers:
        logits = rng.standard_normal((len(pool), len(teachers), len(names)), np.float32)
        fields |= {"teachers": teachers, TEACHER_LOGITS: logits}
    text = backbone.encode_text([template.replace("{}", name) for name in plain_names(names)]).numpy()
    fields |= vectors
    return Bank(**fields, text=text, class_names=names, backbone=backbone.name, template=template, plain_words=True)


def _view_counts(settings: BankSettings) -> dict[str, int]:
    views = DEFAULT_VIEWS if settings.views is None else settings.views
    return {"pool_views": views, "pool_train_views": settings.train_views or 0}


def _load(name: str | None, settings: BankSettings) -> Backbone:
    return load_backbone(name or DEFAULT_BACKBONE, settings.device, settings.precision)


def _seconds_per_image(backbone: Backbone) -> float:
    images = torch.zeros(_TRIAL_IMAGES, 3, backbone.image_size, backbone.image_size)
    backbone.encode_images(images[:1])  # the first call lays out the weights
    return work_seconds(lambda: backbone.encode_images(images))[0] / _TRIAL_IMAGES
