"""Finding copies of an image among embeddings, where the images themselves are not at hand.

Embeddings come as blocks of rows, so that no part is ever whole in memory.
"""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

# One image that is embedded twice, or stored at 8 bits, has a cosine above the first. A near copy is often above the
# second, but so are two tiles of sea. Those are told by the crowd of others above the third.
_SAME, _CLOSE, _SIMILAR, _CROWD = 0.9999, 0.999, 0.995, 4
_AXES, _SAMPLED_ROWS, _NEIGHBOURS, _BLOCK_ROWS = 12, 128, 8, 1024


def row_digests(blocks: Iterable[np.ndarray]) -> Iterator[int]:
    """Yield a 64-bit digest of each embedding."""
    return (int.from_bytes(hashlib.sha256(row.tobytes()).digest()[:8]) for block in blocks for row in block)


def find_duplicate_rows(
    blocks: Iterable[np.ndarray], others: Iterable[np.ndarray], copy_groups: np.ndarray | None
) -> list[int]:
    """Return the indices of the embeddings in `blocks` that occur in `others`, or share a known group with one."""
    groups = {} if copy_groups is None else dict(copy_groups.tolist())
    known = {groups.get(digest, digest) for digest in row_digests(others)}
    return [row for row, digest in enumerate(row_digests(blocks)) if groups.get(digest, digest) in known]


def find_close_rows(vectors: np.ndarray, others: np.ndarray) -> Iterator[int]:
    """Yield the indices of the embeddings that all but equal one of `others`.

    Each is compared only with its nearest neighbours along the first principal axes.
    """
    from scipy.spatial import KDTree

    sample = _unit(others[:: 1 + len(others) // _SAMPLED_ROWS])
    axes = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False).Vh[:_AXES].T
    starts = range(0, len(others), _BLOCK_ROWS)
    tree = KDTree(np.concatenate([_unit(others[start : start + _BLOCK_ROWS]) @ axes for start in starts]))
    for start in range(0, len(vectors), _BLOCK_ROWS):
        block = _unit(vectors[start : start + _BLOCK_ROWS])
        _, nearest = tree.query(block @ axes, _NEIGHBOURS, distance_upper_bound=np.sqrt(2 - 2 * _SIMILAR))
        rows, ranks = np.nonzero(nearest < len(others))
        cosines = np.zeros(nearest.shape)
        cosines[rows, ranks] = (block[rows] * _unit(others[nearest[rows, ranks]])).sum(axis=1)
        least = np.where((cosines >= _SIMILAR).sum(axis=1) < _CROWD, _CLOSE, _SAME)
        yield from (start + np.flatnonzero(cosines.max(axis=1) >= least)).tolist()


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
