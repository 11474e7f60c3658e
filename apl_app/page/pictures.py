"""The pool's images as the page shows them: redrawn, upright, and never as a file's own bytes."""

import contextlib
import io

from fastapi import Response

from apl_gym.bank.scan import digest_of, read_image_file
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.data.images import decode
from apl_gym.data.pixel_scale import PixelScale
from apl_gym.errors import InputError

FULL_SIDE, THUMBNAIL_SIDE = 1280, 224
_MAX_PNG_SIDE = {FULL_SIDE: 320, THUMBNAIL_SIDE: 96}  # JPEG's blocks would show where an image is enlarged


def image_response(collection: ImageCollection, image: str, side: int, *, by_content: bool) -> Response | None:
    """Serve an image at up to `side` pixels from the first of its files that can be read, or return None.

    With `by_content`, the id is a digest of the content, so a file that has changed no longer counts.
    """
    for file in collection.files(image):
        with contextlib.suppress(InputError):
            content = read_image_file(file)
            if not by_content or digest_of(content).hex() == image:
                return _reencode(content, side, collection.scale)
    return None


def _reencode(content: bytes, side: int, scale: PixelScale) -> Response:
    """Encode an image as the model saw it, in a format that every browser shows."""
    image, buffer = decode(content, scale=scale, rough=True, least_side=side), io.BytesIO()
    image.thumbnail((side, side))
    image.info.clear()
    kind = "png" if max(image.size) <= _MAX_PNG_SIDE[side] else "jpeg"
    image.save(buffer, kind, quality=90)
    return Response(buffer.getvalue(), media_type=f"image/{kind}", headers={"Cache-Control": "private, max-age=600"})
