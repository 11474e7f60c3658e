"""From an image file's bytes to the upright RGB picture that a viewer shows."""

import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from apl_gym.data import limits
from apl_gym.errors import InputError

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
