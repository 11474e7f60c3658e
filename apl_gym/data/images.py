"""From an image file's bytes to the upright RGB picture that a viewer shows.

Augmented views. torchvision's random transforms draw from torch's global generator, so the draws are made here.
"""

import dataclasses
import io
import math

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torchvision.transforms import functional

from apl_gym.config.env_settings import ViewSettings
from apl_gym.errors import InputError
from apl_gym.utils import text as limits

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# Pillow cannot read HEIC. It counts as an image all the same, so that a phone's photos are not passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(content: bytes, *, rough: bool = False, least_side: int = 1) -> Image.Image:
    """`rough` reads the whole file, but is quicker, and may give a picture that is smaller, down to `least_side`."""
    too_large = f"the limit is {limits.MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > limits.MAX_PIXELS:
            raise InputError(f"{image.width} × {image.height} is too large; {too_large}")
        if rough:
            image.draft(None, (least_side, least_side))
        image.load()
        return as_shown(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"too large; {too_large}") from None
    except UnidentifiedImageError:
        raise InputError(f"not one of {', '.join(FORMATS)}" if content else "the file is empty") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on a damaged file.
        raise InputError(f"damaged ({error})") from None


def as_shown(image: Image.Image) -> Image.Image:
    return _as_rgb(_upright(image))


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes every tag back, and so fails on a sound photo with one odd tag."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError:  # Pillow's word for metadata that it cannot parse
        return image
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_8_bits(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_8_bits(values: np.ndarray) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    low, high = values.min(), values.max()
    white = 1 if values.dtype.kind == "f" else 255 if high <= 255 else 65535
    if not 0 <= low <= high <= white:
        raise InputError(f"its values run from {low:g} to {high:g}, so white is unknown; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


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
