"""Decoding image files, and making their augmented views.

torchvision's random transforms draw from torch's global generator, so the draws for a view are made here instead.
"""

import dataclasses
import io
import math

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from apl_gym.config.env_settings import ViewSettings
from apl_gym.errors import InputError

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# Pillow cannot read HEIC. It counts as an image all the same, so that a phone's photos are not passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
_MAX_ASPECT = 4 / 3
# By EXIF orientation.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(content: bytes, *, rough: bool = False, least_side: int = 1) -> Image.Image:
    """Decode a file's bytes to the upright RGB image that a viewer shows.

    Args:
        content: The file's bytes.
        rough: Whether a smaller image will do. The whole file is still read, but faster.
        least_side: With `rough`, the shortest side that is wanted, in pixels.

    Raises:
        InputError: If the image is damaged, too large or of an unknown format. The message does not name the file.
    """
    too_large = f"the limit is {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"{image.width} × {image.height} is too large; {too_large}")
        if rough:
            image.draft(None, (least_side, least_side))
        image.load()
        return upright_rgb(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"too large; {too_large}") from None
    except UnidentifiedImageError:
        raise InputError(f"not one of {', '.join(FORMATS)}" if content else "the file is empty") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on a damaged file.
        raise InputError(f"damaged ({error})") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the image's EXIF orientation and convert it to 8-bit RGB, on white where it is transparent."""
    return _as_rgb(_upright(image))


def view_numbers(views: int, train_views: int) -> dict[str, range]:
    """Number the augmented views, by the bank's array that holds them.

    Self-training's views count up from 1, and training's down from -1.
    """
    numbers = {"pool_views": range(1, 1 + views), "pool_train_views": range(-1, -1 - train_views, -1)}
    return {name: some for name, some in numbers.items() if some}


def numbered_view(image: Image.Image, size: int, recipe: ViewSettings, seed: int, number: int) -> Image.Image:
    """Make the view with this number (see `view_numbers`) from its own random draws. Number 0 is the image itself."""
    if number < 0:
        return make_view(image, size, without_colour(recipe), np.random.default_rng((seed, -number, 1)))
    return make_view(image, size, recipe, np.random.default_rng((seed, number))) if number else image


def without_colour(recipe: ViewSettings) -> ViewSettings:
    """Return the recipe with only its crop and flip, which is how PCB trains."""
    return dataclasses.replace(recipe, greyscale=0.0, jitter=(0.0, 0.0, 0.0, 0.0))


def make_view(image: Image.Image, size: int, recipe: ViewSettings, rng: np.random.Generator) -> Image.Image:
    """Make a `size` by `size` view: a random resized crop, then greyscale, colour jitter and a flip."""
    from torchvision.transforms import functional  # takes seconds, and a ready bank makes no views

    jitters = (
        functional.adjust_brightness,
        functional.adjust_contrast,
        functional.adjust_saturation,
        functional.adjust_hue,
    )
    view = image.crop(crop_box(image.width, image.height, recipe.crop_scale, rng))
    # Colours change pixel by pixel, so that is done on whichever is smaller: the crop or the model's input.
    if view.width * view.height > size * size:
        view = view.resize((size, size), Image.Resampling.BICUBIC)
    if rng.random() < recipe.greyscale:
        view = view.convert("L")
    for kind in rng.permutation(len(jitters)):
        if strength := recipe.jitter[kind]:
            adjust = jitters[kind]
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
    """Draw a box (left, top, right, bottom) with a share of the area in `scale` and a moderate aspect ratio.

    If ten draws do not fit in the image, the box is the central one.
    """
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = _MAX_ASPECT ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            break
    else:
        across, down = min(width, round(height * _MAX_ASPECT)), min(height, round(width * _MAX_ASPECT))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _upright(image: Image.Image) -> Image.Image:
    """Avoid Pillow's `exif_transpose`, which writes every tag back and so fails on a photo with one odd tag."""
    try:
        transposition = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError:  # Pillow's word for metadata that it cannot parse
        return image
    return image if transposition is None else image.transpose(transposition)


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
