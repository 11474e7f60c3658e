import io
import struct
import zlib

import numpy as np
import pytest
from data.trees import picture
from PIL import ExifTags, Image, ImageOps

from apl_gym.data.images import decode
from apl_gym.errors import InputError

COLOUR = picture("colour")
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(16)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def deep(dtype, scale):
    return Image.fromarray((np.asarray(GREY, float) * scale).astype(dtype))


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
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_pixels(form):
    content, clean = FORMS[form]
    np.testing.assert_array_equal(decode(content), clean.convert("RGB"))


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
        (saved(deep("f4", 40), "TIFF"), "white is unknown"),
        (claiming_size(16_000, 10_000), "the limit is 150,000,000 pixels"),
        (claiming_size(90_000, 90_000), "the limit is 150,000,000 pixels"),
    ],
    ids=range(7),
)
def test_an_unreadable_image_gives_its_reason(content, message, rough):
    with pytest.raises(InputError, match=message):
        decode(content, rough=rough)
