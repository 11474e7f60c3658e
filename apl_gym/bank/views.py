"""Augmented views. torchvision's random transforms draw from torch's global generator, so the draws are made here."""

import dataclasses
import math

import numpy as np
from PIL import Image
from torchvision.transforms import functional

from apl_gym.bank.settings import ViewSettings

MAX_ASPECT = 4 / 3
JITTERS = (
    functional.adjust_brightness,
    functional.adjust_contrast,
    functional.adjust_saturation,
    functional.adjust_hue,
)


def view_numbers(views: int, train_views: int) -> dict[str, range]:
    """By the bank's array that holds them. Self-training's views count up from 1, and training's down from -1."""
    numbers = {"pool_views": range(1, 1 + views), "pool_train_views": range(-1, -1 - train_views, -1)}
    return {name: some for name, some in numbers.items() if some}


def numbered_view(image: Image.Image, size: int, recipe: ViewSettings, seed: int, number: int) -> Image.Image:
    """The view of this number, each from draws of its own. Number 0 is the image itself."""
    if number < 0:
        return make_view(image, size, without_colour(recipe), np.random.default_rng((seed, -number, 1)))
    return make_view(image, size, recipe, np.random.default_rng((seed, number))) if number else image


def without_colour(recipe: ViewSettings) -> ViewSettings:
    """The crop and the flip alone, as PCB trains."""
    return dataclasses.replace(recipe, greyscale=0.0, jitter=(0.0, 0.0, 0.0, 0.0))


def make_view(image: Image.Image, size: int, recipe: ViewSettings, rng: np.random.Generator) -> Image.Image:
    """A random resized crop, then greyscale, colour jitter and a flip."""
    view = image.crop(crop_box(image.width, image.height, recipe.crop_scale, rng))
    # Colours change pixel by pixel, so that is done on whichever is smaller: the crop or the model's input.
    if view.width * view.height > size * size:
        view = view.resize((size, size), Image.Resampling.BICUBIC)
    if rng.random() < recipe.greyscale:
        view = view.convert("L")
    for kind in rng.permutation(len(JITTERS)):
        if strength := recipe.jitter[kind]:
            adjust = JITTERS[kind]
            low, high = (
                (-strength, strength) if adjust is functional.adjust_hue else (max(0, 1 - strength), 1 + strength)
            )
            view = adjust(view, rng.uniform(low, high))
    if rng.random() < recipe.flip:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return view.resize((size, size), Image.Resampling.BICUBIC).convert("RGB")


def crop_box(
    width: int, height: int, scale: tuple[float, float], rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """A box with a share of the area in `scale` and a moderate aspect; the central one if ten tries do not fit."""
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = MAX_ASPECT ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            break
    else:
        across, down = min(width, round(height * MAX_ASPECT)), min(height, round(width * MAX_ASPECT))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
