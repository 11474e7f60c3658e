"""An image as the model saw it, in a format that every browser shows. A file's own bytes are never sent."""

import contextlib
import io

from fastapi import Response

from apl_gym.bank.collection import Collection
from apl_gym.bank.screening import digest_of, read_image_file
from apl_gym.data.images import decode
from apl_gym.errors import InputError

_LONGEST_SIDE = 1280
_LOSSLESS_UP_TO = 320


def picture(collection: Collection, image: str, *, by_content: bool) -> Response | None:
    """None if no copy is left. With `by_content`, a file that has changed is another image, and is not shown."""
    for file in collection.files(image):
        with contextlib.suppress(InputError):
            content = read_image_file(file)
            if not by_content or digest_of(content).hex() == image:
                return _encoded(content)
    return None


def _encoded(content: bytes) -> Response:
    shown, buffer = decode(content, rough=True, least_side=_LONGEST_SIDE), io.BytesIO()
    shown.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    shown.info.clear()
    kind = "png" if max(shown.size) <= _LOSSLESS_UP_TO else "jpeg"
    shown.save(buffer, kind, quality=90)
    return Response(buffer.getvalue(), media_type=f"image/{kind}", headers={"Cache-Control": "private, max-age=600"})
