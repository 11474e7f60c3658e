"""Finding copies of an image: the same pixels, or the picture resized, recompressed, turned or mirrored.

Whether two images are copies depends on those two alone, and on no label or model. docs/results.md has the measurements
behind the thresholds.
"""

import functools
import hashlib

import numpy as np
from PIL import Image

from apl_gym.utils.arrays import in_blocks

VERSION = 1  # Raise it when a sketch or a threshold changes, since the cache holds sketches and groups.
SIDE = 16
SKETCH = np.dtype(
    [
        ("pixels", "<u8"),  # a digest of the decoded image
        ("size", "<u4", 2),
        ("file_size", "<u4"),
        ("colour", "u1", 3),  # the mean
        ("grey", "i1", SIDE**2),  # a thumbnail less its mean, in steps of `step` grey levels
        ("step", "<f4"),
    ]
)
"""What is kept of an image to compare it with others."""

_MIN_CORRELATION = 0.8
# A strict search asks for more, and for `_HIGH_CORRELATION` if the mean colours differ by more than JPEG changes them.
_MIN_STRICT_CORRELATION, _STRICT_COLOUR_TOLERANCE = 0.9, 2
# In grey levels. A thumbnail's cell averages fewer pixels of a small image, so resizing and JPEG change it more.
_TOLERANCE, _TOLERANCE_TIMES_SIDE = 4, 500
# Resizing without a filter changes every cell a little, and an added object only a few. So above this correlation, the
# tolerance grows by a multiple of the median change.
_HIGH_CORRELATION, _TOLERANCE_PER_MEDIAN = 0.98, 6
# Only images that agree this well are compared at all: in mean colour, and in coarse greys, give or take a share.
_COLOUR_TOLERANCE, _GREY_TOLERANCE, _GREY_SHARE = 6, 2, 0.2
_BLOCK_ROWS = 4096
_CELLS = np.arange(SIDE**2).reshape(SIDE, SIDE)
_ORIENTATIONS = np.array([np.rot90(cells, turn).ravel() for cells in (_CELLS, _CELLS.T) for turn in range(4)])


def sketch(image: Image.Image, file_size: int) -> bytes:
    """Return the `SKETCH` of an upright RGB image."""
    pixels = hashlib.sha256(repr(image.size).encode())
    pixels.update(image.tobytes())
    grey = np.asarray(image.convert("F").resize((SIDE, SIDE), Image.Resampling.BICUBIC), np.float64).ravel()
    grey -= grey.mean()
    step = max(abs(grey).max() / 127, 1e-3)  # which rounds a blank image's float noise to nothing
    colour = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
    values = (int.from_bytes(pixels.digest()[:8]), image.size, file_size, colour, np.rint(grey / step), step)
    return np.array(values, SKETCH).tobytes()


def group_copies(sketches: np.ndarray, *, strict: bool = False) -> np.ndarray:
    """Return each image's group: a random-looking uint64 that it shares with its copies, and with theirs.

    The number is the digest of the group's largest image, so a smaller copy that joins leaves it as it was.

    Args:
        sketches: The images, as an array of `SKETCH`.
        strict: Whether to leave doubtful pairs apart. Joining one does no harm to a split, but falsifies a count.
    """
    sketches = sketches[order := np.lexsort((sketches["pixels"], sketches["file_size"], sketches["size"].prod(1)))]
    _, place = np.unique(sketches["pixels"], return_inverse=True)
    last = np.zeros(place.max() + 1, int)
    np.maximum.at(last, place, np.arange(len(place)))
    groups = np.empty(len(order), np.uint64)
    groups[order] = sketches["pixels"][_join_near_copies(sketches, last[place], strict)]
    return groups


def _join_near_copies(sketches: np.ndarray, leaders: np.ndarray, strict: bool) -> np.ndarray:
    """Return the last row of each row's group. `leaders` gives that for the groups so far, and is changed."""
    from scipy.spatial import KDTree

    blocks = in_blocks(sketches, _BLOCK_ROWS)
    coarse = np.concatenate([_coarse_look(block) for block in blocks])
    detail = np.concatenate([np.linalg.norm(block["grey"] @ _weights(), axis=1) for block in blocks])
    # A blank image has nothing to tell its copies by, other than its pixels.
    rows = np.flatnonzero((leaders == np.arange(len(leaders))) & (detail > 0))
    tree = KDTree(coarse[rows], leafsize=64)
    for row in rows[tree.indices]:  # neighbours in turn, which the CPU's cache likes
        others = rows[tree.query_ball_point(coarse[row], 1, p=np.inf, return_sorted=False)]
        others = others[others > row]
        others = others[_find(leaders, others) != _find(leaders, row)]
        if len(others) and len(copies := _near_copies(sketches, detail, row, others, strict)):
            joined = leaders[[row, *copies]]
            leaders[joined] = joined.max()
    return _find(leaders, np.arange(len(leaders)))


def _find(leaders: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Follow these rows' leaders to the end, and shorten the way for the next time."""
    while (leaders[rows] != (above := leaders[leaders[rows]])).any():
        leaders[rows] = above
    return above


def _near_copies(sketches: np.ndarray, detail: np.ndarray, row: int, others: np.ndarray, strict: bool) -> np.ndarray:
    """Return those of `others` that, in one of the eight orientations, have this row's detail and differ nowhere much.

    The first test parts faint textures, such as tiles of sea. The second parts images that share most of their detail,
    such as digits, or objects before one background.
    """
    own, theirs = sketches["grey"][row][_ORIENTATIONS], sketches["grey"][others].astype(np.float32)
    products = theirs @ (own @ _weights() @ _weights().T).T
    correlations = products / (detail[row] * detail[others, None])
    least = np.array(_MIN_CORRELATION)
    if strict:
        shifts = abs(sketches["colour"][others].astype(int) - sketches["colour"][row]).max(axis=1, keepdims=True)
        least = np.where(shifts > _STRICT_COLOUR_TOLERANCE, _HIGH_CORRELATION, _MIN_STRICT_CORRELATION)
    found, turn = np.nonzero(correlations >= least)
    if not len(others := others[found]):
        return others
    changes = abs(theirs[found] * sketches["step"][others, None] - own[turn] * sketches["step"][row])
    side = np.minimum(sketches["size"][others].min(axis=1), sketches["size"][row].min())
    noise = np.median(changes, axis=1) * (correlations[found, turn] >= _HIGH_CORRELATION)
    return others[changes.max(axis=1) <= _TOLERANCE + _TOLERANCE_TIMES_SIDE / side + _TOLERANCE_PER_MEDIAN * noise]


def _coarse_look(sketches: np.ndarray) -> np.ndarray:
    """Return the mean colour and quantiles of a 4 × 4 grid of greys, in tolerances. No orientation changes them."""
    cells = sketches["grey"].reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean(axis=(2, 4)).reshape(-1, 16)
    greys = np.sort(cells)[:, [0, 2, 5, 10, 13, 15]] * sketches["step"][:, None]
    stretched = np.arcsinh(greys * _GREY_SHARE / _GREY_TOLERANCE) / _GREY_SHARE
    return np.hstack([sketches["colour"] / _COLOUR_TOLERANCE, stretched])


@functools.cache
def _weights() -> np.ndarray:
    """Return the cosine transform with more weight on higher frequencies, or any two slopes would correlate."""
    from scipy.fft import dct

    cosines = dct(np.eye(SIDE), norm="ortho")
    frequencies = np.hypot(*np.indices((SIDE, SIDE))).ravel()
    return (np.kron(cosines, cosines) * np.sqrt(frequencies)).astype(np.float32)
