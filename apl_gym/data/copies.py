"""Finding copies of an image: the same pixels, or the picture resized, recompressed, turned or mirrored.

Whether two images are copies depends on those two alone, and on no label or model. docs/results.md has the measurements
behind the thresholds.
"""

import hashlib

import numpy as np
from PIL import Image

VERSION = 1  # Raise it when a sketch or a threshold changes, since the cache holds sketches and groups.
SIDE = 16
SKETCH = np.dtype(
    [
        ("pixels", "<u8"),  # a digest of the decoded image
        ("size", "<u4", 2),
        ("file_size", "<u4"),
        ("colour", "u1", 3),  # the mean
        ("grey", "i1", (SIDE, SIDE)),  # a thumbnail less its mean, in steps of `step` grey levels
        ("step", "<f4"),
    ]
)
"""What is kept of an image to compare it with others."""

_MIN_CORRELATION = 0.8
# In grey levels. A thumbnail's cell averages fewer pixels of a small image, so resizing and JPEG change it more.
_TOLERANCE, _TOLERANCE_TIMES_SIDE = 4, 500
_COARSE_TOLERANCE = 6
# Resizing without a filter changes every cell a little, and an added object only a few. So above this correlation, the
# tolerance grows by a multiple of the median change.
_HIGH_CORRELATION, _TOLERANCE_PER_MEDIAN = 0.97, 6
_BLOCK_ROWS = 4096


def sketch(image: Image.Image, file_size: int) -> bytes:
    """Return the `SKETCH` of an upright RGB image."""
    pixels = hashlib.sha256(repr(image.size).encode())
    pixels.update(image.tobytes())
    grey = np.asarray(image.convert("F").resize((SIDE, SIDE), Image.Resampling.BICUBIC), np.float64)
    grey -= grey.mean()
    step = max(abs(grey).max() / 127, 1e-3)  # which rounds a blank image's float noise to nothing
    colour = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    values = (int.from_bytes(pixels.digest()[:8]), image.size, file_size, colour, np.rint(grey / step), step)
    return np.array(values, SKETCH).tobytes()


def group_copies(sketches: np.ndarray) -> np.ndarray:
    """Return each image's group: a random-looking uint64 that it shares with its copies, and with theirs.

    The number is the digest of the group's largest image, so a smaller copy that joins leaves it as it was.
    """
    sketches = sketches[order := np.lexsort((sketches["pixels"], sketches["file_size"], sketches["size"].prod(1)))]
    _, place = np.unique(sketches["pixels"], return_inverse=True)
    last = np.zeros(place.max() + 1, int)
    np.maximum.at(last, place, np.arange(len(place)))
    groups = np.empty(len(order), np.uint64)
    groups[order] = sketches["pixels"][_join_near_copies(sketches, last[place])]
    return groups


def _join_near_copies(sketches: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Return the last row of each row's group. `leaders` gives that for the groups so far, and is changed."""
    from scipy.spatial import KDTree

    blocks = np.split(sketches, range(_BLOCK_ROWS, len(sketches), _BLOCK_ROWS))
    coarse = np.concatenate([_coarse_look(block) for block in blocks])
    detail = np.concatenate([_detail(block["grey"]) for block in blocks])
    # A blank image has nothing to tell its copies by, other than its pixels.
    rows = np.flatnonzero((leaders == np.arange(len(leaders))) & (detail > 0))
    tree = KDTree(coarse[rows])
    for row in rows:
        others = rows[tree.query_ball_point(coarse[row], _COARSE_TOLERANCE, p=np.inf, return_sorted=False)]
        others = others[others > row]
        others = others[_find(leaders, others) != _find(leaders, row)]
        if len(others) and len(copies := _near_copies(sketches, detail, row, others)):
            joined = leaders[[row, *copies]]
            leaders[joined] = joined.max()
    return _find(leaders, np.arange(len(leaders)))


def _find(leaders: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Follow these rows' leaders to the end, and shorten the way for the next time."""
    while (leaders[rows] != (above := leaders[leaders[rows]])).any():
        leaders[rows] = above
    return above


def _near_copies(sketches: np.ndarray, detail: np.ndarray, row: int, others: np.ndarray) -> np.ndarray:
    """Return those of `others` that, in one of the eight orientations, have this row's detail and differ nowhere much.

    The first test parts faint textures, such as tiles of sea. The second parts images that share most of their detail,
    such as digits, or objects before one background.
    """
    turns = [np.rot90(sketches["grey"][row], turn) for turn in range(4)]
    own = np.array([*turns, *(turn.T for turn in turns)], np.float32)
    theirs = sketches["grey"][others].astype(np.float32)
    products = theirs.reshape(-1, SIDE**2) @ _sharpen(own).reshape(-1, SIDE**2).T
    correlations = products / (detail[row] * detail[others, None])
    found, turn = np.nonzero(correlations >= _MIN_CORRELATION)
    if not len(others := others[found]):
        return others
    changes = abs(theirs[found] * sketches["step"][others, None, None] - own[turn] * sketches["step"][row])
    side = np.minimum(sketches["size"][others].min(axis=1), sketches["size"][row].min())
    noise = np.median(changes, axis=(1, 2)) * (correlations[found, turn] >= _HIGH_CORRELATION)
    return others[changes.max(axis=(1, 2)) <= _TOLERANCE + _TOLERANCE_TIMES_SIDE / side + _TOLERANCE_PER_MEDIAN * noise]


def _coarse_look(sketches: np.ndarray) -> np.ndarray:
    """Return the mean colour and the greys of a 4 × 4 grid, sorted so that no orientation changes them."""
    cells = sketches["grey"].reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean(axis=(2, 4)).reshape(-1, 16)
    return np.hstack([sketches["colour"], np.sort(cells) * sketches["step"][:, None]])


def _detail(greys: np.ndarray) -> np.ndarray:
    """Return each thumbnail's norm under the weights of `_sharpen`."""
    return np.sqrt((greys * _sharpen(greys.astype(np.float32))).sum(axis=(1, 2)))


def _sharpen(greys: np.ndarray) -> np.ndarray:
    """Weigh each cosine of the thumbnails by its frequency, or any two smooth slopes would correlate."""
    from scipy.fft import dctn, idctn

    frequencies = np.hypot(*np.indices((SIDE, SIDE), np.float32))
    return idctn(dctn(greys, axes=(1, 2), norm="ortho") * frequencies, axes=(1, 2), norm="ortho")
