import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from data.trees import picture
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from apl_gym.data.images import decode, depth_of_file
from apl_gym.errors import InputError

COLOUR = picture("colour")
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(16)
RGB = np.asarray(COLOUR)
RGB_12 = RGB.astype("u2") * 16


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def deep(dtype, scale):
    return Image.fromarray((np.asarray(GREY, float) * scale).astype(dtype))


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return file.getvalue()


def with_text(**options):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "a" * 1_500_000, zip=True)
    return saved(COLOUR, pnginfo=metadata, **options)


FORMS = {
    "greyscale": (saved(GREY), GREY),
    "greyscale with alpha": (saved(GREY.convert("LA")), GREY),
    "palette": (saved(PALETTE), PALETTE),
    "gif": (saved(PALETTE, "GIF"), PALETTE),
    "alpha": (saved(COLOUR.convert("RGBA")), COLOUR),
    "cmyk": (saved(COLOUR.convert("CMYK"), "TIFF"), COLOUR),
    "webp": (saved(COLOUR, "WEBP", lossless=True), COLOUR),
    "16-bit png": (saved(deep("<u2", 257)), GREY),
    "16-bit big-endian tiff": (saved(deep(">u2", 257), "TIFF"), GREY),
    "16-bit pgm": (saved(deep("<u2", 257), "PPM"), GREY),
    "8 bits kept in 16": (saved(deep("<u2", 1)), GREY),
    "float tiff": (saved(deep("f4", 1 / 255), "TIFF"), GREY),
    "long png metadata": (with_text(), COLOUR),
    "a long colour profile": (saved(COLOUR, icc_profile=bytes(2_000_000)), COLOUR),
    "jpeg xl": (imagecodecs.jpegxl_encode(RGB, lossless=True, effort=1), COLOUR),
    "12 bits in a png": (imagecodecs.png_encode(RGB_12), COLOUR),
    "12 bits in a ppm": (b"P6 24 20 65535\n" + RGB_12.astype(">u2").tobytes(), COLOUR),
    "12 bits in jpeg 2000": (imagecodecs.jpeg2k_encode(RGB_12, level=0), COLOUR),
    "12 bits in jpeg xl": (imagecodecs.jpegxl_encode(RGB_12, lossless=True, effort=1, bitspersample=12), COLOUR),
    "12 bits in a tiff": (tiff(RGB_12, photometric="rgb", compression="lzw"), COLOUR),
    "10 bits, signed": (tiff(RGB.astype("i2") * 4, photometric="rgb"), COLOUR),
    "16 bits, stretched": (tiff(RGB.astype("u2") * 257, photometric="rgb", tile=(16, 16)), COLOUR),
    "planes": (tiff(RGB_12.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), COLOUR),
    "a microscope's channels": (tiff(RGB_12.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), COLOUR),
    "white at zero": (tiff(4095 - np.asarray(GREY, "u2") * 16, photometric="miniswhite"), GREY),
    "turned": (tiff(np.rot90(RGB_12), photometric="rgb", extratags=[(274, "H", 1, 6)]), COLOUR),
    "infrared marked as alpha": (tiff(np.dstack([RGB_12, RGB_12[..., 0] // 3]), photometric="rgb"), COLOUR),
    "six bands": (tiff(np.dstack([RGB_12] * 2), photometric="minisblack", planarconfig="contig"), COLOUR),
    "six bands of 8 bits": (tiff(np.dstack([RGB] * 2), photometric="minisblack", planarconfig="contig"), COLOUR),
    "an array of six bands": (tiff(np.dstack([RGB_12] * 2)), COLOUR),
    "floats to 1": (tiff(RGB / 255, photometric="rgb"), COLOUR),
    "floats to 255": (tiff(RGB.astype("f2"), photometric="rgb"), COLOUR),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_pixels(form):
    content, clean = FORMS[form]
    np.testing.assert_array_equal(decode(content), clean.convert("RGB"))


@pytest.mark.parametrize("gap", [np.nan, -9999, -3.4e38, 7777])
def test_gaps_are_black_and_do_not_set_the_scale(gap):
    values, expected = RGB.astype("f4") / 255, RGB.copy()
    values[:9], expected[:9] = gap, 0
    tags = [(42113, "s", 0, "7777")] if gap == 7777 else []
    np.testing.assert_array_equal(decode(tiff(values, photometric="rgb", extratags=tags)), expected)


def test_a_deep_images_transparent_part_is_white():
    alpha, expected = np.full(RGB.shape[:2], 65535, "u2"), RGB.copy()
    alpha[:9], expected[:9] = 0, 255
    np.testing.assert_array_equal(decode(imagecodecs.png_encode(np.dstack([RGB_12, alpha]))), expected)


def test_a_phones_photo_is_turned_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = heic(COLOUR.rotate(90, expand=True), exif=exif.tobytes())
    np.testing.assert_allclose(np.asarray(decode(content), float), COLOUR, atol=4)
    np.testing.assert_allclose(np.asarray(decode(saved(COLOUR, "AVIF", quality=100)), float).mean(), RGB.mean(), atol=2)


def test_heic_names_its_extra(monkeypatch):
    content = heic(COLOUR)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for read in (decode, depth_of_file):
        with pytest.raises(InputError, match=r'pip install "apl-gym\[heic\]"'):
            read(content)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    content = saved(picture(2, (48, 48)), "JPEG", **options)
    whole = np.asarray(decode(content))
    for missing in (1, 2):
        np.testing.assert_array_equal(decode(content[:-missing]), whole)
    for end in range(content.rindex(b"\xff\xda") + 10, len(content) - 4):
        with pytest.raises(InputError, match="damaged"):
            decode(content[:end], rough=True)


def test_a_cmyk_jpeg_is_not_inverted():
    decoded = decode(saved(COLOUR.convert("CMYK"), "JPEG", quality=100))
    np.testing.assert_allclose(np.asarray(decoded, float), COLOUR, atol=4)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = saved(
        COLOUR.rotate(90, expand=True),
        kind,
        exif=exif,
        lossless=True,
        **{"JPEG": {"quality": 100, "subsampling": 0}}.get(kind, {}),
    )
    np.testing.assert_allclose(np.asarray(decode(content), float), COLOUR, atol=4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(COLOUR, exif=exif)
    np.testing.assert_array_equal(decode(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_faulty_metadata_does_not_make_a_photo_unreadable(kind):
    turned, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 4, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + turned + resolution_as_text + bytes(4)
    assert decode(saved(COLOUR, kind, exif=exif)).size == COLOUR.size[::-1]
    assert decode(saved(COLOUR, kind, exif=b"Exif\0\0not a directory")).size == COLOUR.size


def test_what_is_transparent_is_white_whatever_colour_it_hides():
    pixels = np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [1, 2, 3, 255]]], np.uint8)
    assert np.asarray(decode(saved(Image.fromarray(pixels)))).tolist() == [[[255] * 3, [127] * 3, [1, 2, 3]]]
    hidden = np.asarray(PALETTE) == 3
    assert (np.asarray(decode(saved(PALETTE, transparency=3)))[hidden] == 255).all()


def claiming_size(width, height):
    content = saved(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not one of JPEG"),
        (saved(picture(1, (200, 200)), "JPEG")[:-300], "damaged"),
        (saved(COLOUR)[:-200], "damaged"),
        (saved(picture(1, (200, 200)), "JPEG", progressive=True)[:-100], "damaged"),
        (tiff(RGB.astype("u2"))[:-50], "damaged"),
        (heic(COLOUR)[:-50], "damaged"),
        (claiming_size(16_000, 10_000), "the limit is 150,000,000 pixels"),
        (claiming_size(90_000, 90_000), "the limit is 150,000,000 pixels"),
    ],
    ids=range(9),
)
def test_an_unreadable_image_gives_its_reason(content, message, rough):
    with pytest.raises(InputError, match=message):
        decode(content, rough=rough)


@pytest.mark.parametrize("compression", [None, "lerc"])
def test_an_8_bit_tiffs_fourth_band_is_opacity_only_if_it_looks_like_it(compression):
    def decoded(fourth):
        tifffile.imwrite(file := io.BytesIO(), np.dstack([colours, fourth]), compression=compression)
        return np.asarray(decode(file.getvalue()))

    colours, infrared = np.full((16, 16, 3), 40, "u1"), np.arange(256, dtype="u1").reshape(16, 16)
    np.testing.assert_array_equal(decoded(infrared), colours)
    assert decoded((infrared > 127) * np.uint8(255))[[0, -1], 0, 0].tolist() == [255, 40]
