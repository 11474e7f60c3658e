"""Decoding image files, and making their augmented views.

torchvision's random transforms draw from torch's global generator, so a view's draws are made or seeded here.
"""

import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from apl_gym.config.env_settings import ViewSettings
from apl_gym.data import rasters
from apl_gym.data.pixel_scale import NO_SCALE, Depth, PixelScale, Range
from apl_gym.data.rasters import Raster
from apl_gym.errors import InputError
from apl_gym.utils.extras import import_extra

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
"""The formats that Pillow is asked to read."""
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".jpf", ".jpx", ".heic", ".heif", ".hif", ".jxl"),
)
SUFFIX_PATTERN = "|".join(map(re.escape, SUFFIXES))
_MAX_VALUES = 4 * MAX_PIXELS
_TOO_LARGE = f"too large; the limit is {MAX_PIXELS:,} pixels"
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_XL_STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SCAN, _JPEG_RESTART = b"\xff\xda", re.compile(rb"\xff[\xd0-\xd7]")
_JPEG_FILLER = bytes(range(201, 9, -3))  # any data that holds no marker
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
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


def decode(content: bytes, *, scale: PixelScale = NO_SCALE, rough: bool = False, least_side: int = 1) -> Image.Image:
    """Decode a file's bytes to the upright RGB image that a viewer shows.

    Args:
        content: The file's bytes.
        scale: Black and white in the image's set. Without it, a deep image is taken as a set of its own.
        rough: Whether a smaller image will do. The whole file is still read, but faster.
        least_side: With `rough`, the shortest side that is wanted, in pixels.

    Raises:
        InputError: If the image is damaged, too large or of an unknown format. The message does not name the file.
    """
    with _decoding(content):
        try:
            return _load(_open(content), scale, least_side if rough else None)
        except (OSError, ValueError, SyntaxError) as error:
            if isinstance(error, InputError) or (mended := _mended(content)) is None:
                raise
            return _load(_open(mended), scale, least_side if rough else None)


def upright_rgb(image: Image.Image, scale: PixelScale = NO_SCALE) -> Image.Image:
    """Apply the image's EXIF orientation and convert it to 8-bit RGB, on white where it is transparent."""
    return _load(rasters.in_memory(image) or image, scale)


def depth_of_file(content: bytes) -> Depth | None:
    """Tell from a file's header what it holds, if it is deep. Raises `InputError` as `decode` does."""
    if content.startswith(_JPEG_XL_STARTS):  # its library cannot stop at the header
        return None
    with _decoding(content):
        if _is_heif(content):
            _check_size(_open_heif(content).size)
            return None
        return opened.depth if isinstance(opened := _open(_without_png_metadata(content)), Raster) else None


def used_range_of_file(content: bytes) -> Range | None:
    """Return the range of a deep image's values, but for gaps and outliers. Raises `InputError` as `decode` does."""
    with _decoding(content):
        return opened.read().used_range if isinstance(opened := _open(_without_png_metadata(content)), Raster) else None


def suffix_of(content: bytes) -> str:
    """Return a suffix for an image that came without a name. Files are decoded by their content, so any would do."""
    with contextlib.suppress(Exception):
        if (suffix := f".{Image.open(io.BytesIO(content), formats=FORMATS).format}".lower()) in SUFFIXES[2:]:
            return suffix
    return ".jpg"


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


def strongly_augmented(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply two of RandAugment's 14 operations, at torchvision's usual strength."""
    import torch
    from torchvision.transforms import InterpolationMode, RandAugment

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(1 << 63)))
        return RandAugment(num_ops=2, interpolation=InterpolationMode.BILINEAR)(image)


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


@contextlib.contextmanager
def _decoding(content: bytes) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        known = ", ".join((*FORMATS, "HEIC", "JPEG XL"))
        raise InputError(f"not one of {known}" if content else "the file is empty") from None
    except Exception as error:  # Decoders raise errors of many kinds on a damaged file.
        raise InputError(f"damaged ({str(error).strip()})") from None


def _open(content: bytes) -> Image.Image | Raster:
    opened: Image.Image | Raster | None
    if _is_heif(content):
        _check_size((heif := _open_heif(content)).size)
        return heif.to_pillow()
    if content.startswith(_JPEG_XL_STARTS):
        opened = _decode_jpeg_xl(content)
    elif not (opened := rasters.open_tiff(content)):
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        opened = rasters.as_raster(image, content) or image
    _check_size(opened.size, opened.bands if isinstance(opened, Raster) else 1)
    return opened


def _check_size(size: tuple[int, int], bands: int = 1) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} × {height} is {_TOO_LARGE}")
    if width * height * bands > _MAX_VALUES:
        raise InputError(f"{width} × {height} × {bands} is {_TOO_LARGE} of four bands")


def _load(opened: Image.Image | Raster, scale: PixelScale, least_side: int | None = None) -> Image.Image:
    if isinstance(opened, Raster):
        samples = opened.read()
        image, orientation = samples.image(scale), samples.orientation
    else:
        if least_side:
            opened.draft(None, (least_side, least_side))
        opened.load()
        image, orientation = opened, rasters.orientation_of(opened)
    # Not Pillow's `exif_transpose`, which writes every tag back and so fails on a photo with one odd tag.
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _is_heif(content: bytes) -> bool:
    """AVIF is in the same container, and Pillow reads it."""
    brands = content[8 : min(64, int.from_bytes(content[:4]))]
    return content[4:8] == b"ftyp" and brands.startswith(_HEIF_BRANDS) and b"avi" not in brands


def _open_heif(content: bytes) -> Any:
    return import_extra("pillow_heif", "heic", "HEIC").open_heif(io.BytesIO(content))


def _decode_jpeg_xl(content: bytes) -> Image.Image | Raster:
    import imagecodecs

    room: Any = np.empty(_MAX_VALUES, np.uint8).data  # a larger image is refused, and what stays unused costs nothing
    values = imagecodecs.jpegxl_decode(content, index=0, out=room)
    if not (depth := rasters.depth_of(values.dtype)):
        return Image.fromarray(values)
    samples = rasters.Samples.of(values)
    height, width, bands = samples.values.shape
    return Raster((width, height), bands, depth, lambda: samples)


def _mended(content: bytes) -> bytes | None:
    """Return a file without a fault that viewers overlook, or None if it lacks pixels."""
    if content.startswith(_PNG_START):
        return _without_png_metadata(content)
    if not content.startswith(_JPEG_START):
        return None
    # At the end marker, a decoder makes up what is missing. Nothing is, if more data would make no difference.
    next_restart = bytes([0xFF, 0xD0 + len(_JPEG_RESTART.findall(content, content.rfind(_JPEG_SCAN))) % 8])
    ended = content.rstrip(b"\xff") + _JPEG_END
    filled = content.rstrip(b"\xff") + _JPEG_FILLER + next_restart + _JPEG_FILLER + _JPEG_END
    with contextlib.suppress(OSError):
        if Image.open(io.BytesIO(ended)).tobytes() == Image.open(io.BytesIO(filled)).tobytes():
            return ended
    return None


def _without_png_metadata(content: bytes) -> bytes:
    """Drop a PNG's texts and colour profile, which Pillow refuses above 1 MB. Other files stay as they are."""
    if not content.startswith(_PNG_START):
        return content
    kept, start = [_PNG_START], len(_PNG_START)
    while content[start + 4 : start + 8].isalpha():
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if content[start + 4 : start + 8] not in _PNG_METADATA:
            kept.append(content[start:end])
        start = end
    return b"".join(kept)
