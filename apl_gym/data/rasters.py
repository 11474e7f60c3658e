"""Images that Pillow would cut to 8 bits or refuse: 16-bit, float and many-band files, read as arrays."""

import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from apl_gym.data.pixel_scale import USUAL_WHITES, Depth, PixelScale, Range, choose_range, to_8_bits, used_range

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG2000_HEADER = b"\xff\x4f\xff\x51"
_MAX_BANDS = 16  # an array's last axis holds bands if it is no longer than this
_LEAST_PLAIN_ALPHA = 0.25  # the share of pixels that are clear or opaque, in a band that is opacity
_PILLOWS_COMPRESSIONS = (*range(1, 9), 32_773, 32_946)  # none, fax, LZW, JPEG, Deflate and PackBits

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it reports odd tags, without the file's name


class Samples(NamedTuple):
    """An image's values as they are stored.

    Attributes:
        values: Shape `(height, width, bands)`.
        has_alpha: Whether the file says that the last band is opacity.
        orientation: The EXIF orientation.
        no_data: The value that marks a gap.
        is_inverted: Whether the lowest value is white.
    """

    values: np.ndarray
    has_alpha: bool = False
    orientation: int = 1
    no_data: float | None = None
    is_inverted: bool = False

    @classmethod
    def of(cls, values: np.ndarray, orientation: int = 1) -> "Samples":
        """Wrap grey or RGB values, with or without alpha."""
        values = np.atleast_3d(values)
        return cls(values, values.shape[2] in (2, 4), orientation)

    @property
    def colours(self) -> np.ndarray:
        """The bands that are shown: the first three."""
        return self.values[..., : min(3, self.values.shape[2] - self.has_alpha)]

    @property
    def used_range(self) -> Range | None:
        """The range of the values, but for gaps and outliers."""
        return used_range(self.colours, self.no_data)

    def image(self, scale: PixelScale) -> Image.Image:
        """Convert to 8 bits, without turning. Where `scale` has no range, the image is taken as a set of its own."""
        pixels = self.colours
        if depth := depth_of(pixels.dtype):
            limits = scale.ranges.get(depth) or choose_range(list(filter(None, [self.used_range])), depth)
            pixels = to_8_bits(pixels, limits)
            if self.no_data is not None:
                pixels[self.colours == self.no_data] = 0
        if pixels.shape[2] == 2:
            pixels = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
        pixels = ~pixels if self.is_inverted else pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        # Writers mark any fourth band as alpha, but infrared is not mostly at 0 or at a round number.
        alpha = self.values[..., -1]
        opaque = alpha.max() if self.has_alpha else 0
        if opaque in USUAL_WHITES and np.mean((alpha == 0) | (alpha == opaque)) > _LEAST_PLAIN_ALPHA:
            image.putalpha(Image.fromarray(to_8_bits(alpha, (0, float(opaque)))))
        return image


@dataclass(frozen=True)
class Raster:
    """A file whose header has been read.

    Attributes:
        size: The width and the height.
        bands: How many values of each pixel are decoded.
        depth: What it holds, or None for 8 bits.
        read: Decodes it.
    """

    size: tuple[int, int]
    bands: int
    depth: Depth | None
    read: Callable[[], Samples]


def depth_of(dtype: np.dtype) -> Depth | None:
    """Return the depth of an image with values of this type, or None if it needs no scale."""
    return "floats" if dtype.kind == "f" else None if dtype in (np.uint8, np.bool_) else "integers"


def open_tiff(content: bytes) -> Raster | None:
    """Open a TIFF file's first image if it is deep, may have bands that are no colours, or has a rare compression."""
    if not content.startswith(_TIFF_STARTS):
        return None
    import tifffile

    try:
        tiff: Any = tifffile.TiffFile(io.BytesIO(content))
        page = tiff.pages.first
    except (ValueError, IndexError):  # Pillow may still read it
        return None
    depth, is_grey = None if page.dtype is None else depth_of(page.dtype), page.photometric < tifffile.PHOTOMETRIC.RGB
    has_other_bands = page.samplesperpixel > (2 if is_grey else 4)
    has_other_bands |= page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,) and not is_grey
    is_for_pillow = not (depth or has_other_bands) and page.compression in _PILLOWS_COMPRESSIONS
    if page.photometric > tifffile.PHOTOMETRIC.RGB or is_for_pillow:
        return None
    # Microscopes give each channel a page, and tifffile gives one to each row of an array with many bands.
    series = tiff.series[0]
    is_array = series.axes == "QYX" and series.shape[2] <= _MAX_BANDS < series.shape[0]
    stored = series if is_array or series.axes == "CYX" else page
    axes = "YXS" if is_array else stored.axes
    order = sorted(range(len(axes)), key=lambda axis: {"Y": 0, "X": 1}.get(axes[axis], 2))
    height, width, *bands = (stored.shape[axis] for axis in order)

    def read() -> Samples:
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > len(content):
            raise ValueError("the file is cut short")
        no_data = page.tags.valueof("GDAL_NODATA")
        return Samples(
            stored.asarray(maxworkers=1).transpose(order).reshape(height, width, -1),
            has_alpha=len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED,
            orientation=page.tags.valueof("Orientation", 1),
            no_data=None if no_data is None else page.nodata,
            is_inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
        )

    return Raster((width, height), int(np.prod(bands)), depth, read)


def as_raster(image: ImageFile.ImageFile, content: bytes) -> Raster | None:
    """Return the raster of a file that Pillow has opened, if that has more than 8 bits."""
    bands = len(image.getbands())

    def decoded(codec: str) -> Samples:
        import imagecodecs

        return Samples.of(getattr(imagecodecs, f"{codec}_decode")(content), orientation_of(image))

    def raw() -> Samples:
        values = np.frombuffer(content, ">u2", image.width * image.height * bands, image.tile[0].offset)
        return Samples.of(values.reshape(image.height, image.width, bands))

    if image.format == "PNG" and content[24] == 16:
        return Raster(image.size, bands, "integers", lambda: decoded("png"))
    if image.format == "JPEG2000" and content[content.index(_JPEG2000_HEADER) + 42] & 0x7F >= 8:  # its bits, less one
        return Raster(image.size, bands, "integers", lambda: decoded("jpeg2k"))
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65_535):
        return Raster(image.size, bands, "integers", raw)
    return in_memory(image)


def in_memory(image: Image.Image) -> Raster | None:
    """Return the raster of a Pillow image with a deep mode, or None for any other."""
    if not image.mode.startswith(("I", "F")):
        return None
    depth: Depth = "floats" if image.mode == "F" else "integers"
    return Raster(image.size, 1, depth, lambda: Samples.of(np.asarray(image), orientation_of(image)))


def orientation_of(image: Image.Image) -> int:
    """Return an image's EXIF orientation."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError:  # Pillow's word for metadata that it cannot parse
        return 1
