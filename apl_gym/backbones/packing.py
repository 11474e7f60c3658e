"""Lays prompts out as rows for the tower, so that no row is computed that cannot change the result.

A prompt is a sequence of integers: a token's id, or `~i` (negative) for context vector i. In a causal tower a
position depends only on what comes before it, so prompts that begin alike share rows, and none is padded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Prompt = Sequence[int]

_GROUP_ROWS = 48  # attention is quadratic in a group's rows, and repeats a shared beginning in every group


@dataclass(frozen=True)
class Groups:
    """Attention runs on G groups of S rows. A group holds some prompts whole."""

    rows: Tensor  # (G·S,) the row at each place
    visible: Tensor  # (G, 1, S, S) whether a place may attend to another
    places: Tensor  # (rows,) a place where each row is


@dataclass(frozen=True)
class Chunk:
    """Consecutive prompts that go through the tower together."""

    symbols: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    pooled: Tensor  # (prompts,) the row that gives each prompt's embedding
    groups: Groups | None  # None: the prompts are of one length, one after another, and unmasked


def pack_padded(prompts: Sequence[Prompt], length: int, pad: int, rows: int, device: torch.device) -> list[Chunk]:
    """For a tower in which padding is attended to, and so counts."""
    table = torch.tensor([[*prompt, *[pad] * (length - len(prompt))] for prompt in prompts], device=device)
    positions = torch.arange(length, device=device)
    return [
        Chunk(
            part.flatten(),
            positions.repeat(len(part)),
            torch.arange(1, len(part) + 1, device=device) * length - 1,
            None,
        )
        for part in table.tensor_split(-(-table.numel() // max(rows, length)))
    ]


def pack_causal(prompts: Sequence[Prompt], rows: int, device: torch.device) -> list[Chunk]:
    _, paths = _share_beginnings(prompts)
    return [_causal_chunk([prompts[index] for index in run], device) for run in _runs(paths, rows)]


def _share_beginnings(prompts: Sequence[Prompt]) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """The symbol and position of each distinct beginning, and each prompt as a path through them."""
    row_of: dict[tuple[int, int, int], int] = {}
    paths = []
    for prompt in prompts:
        path = [-1]
        for position, symbol in enumerate(prompt):
            path.append(row_of.setdefault((path[-1], symbol, position), len(row_of)))
        paths.append(path[1:])
    return [(symbol, position) for _, symbol, position in row_of], paths


def _runs(paths: list[list[int]], limit: int) -> Iterator[range]:
    """Runs of consecutive paths with at most `limit` distinct rows; a longer path is a run by itself."""
    start, rows = 0, set[int]()
    for index, path in enumerate(paths):
        if rows and len(rows) + sum(row not in rows for row in path) > limit:
            yield range(start, index)
            start, rows = index, set()
        rows.update(path)
    yield range(start, len(paths))


def _causal_chunk(prompts: Sequence[Prompt], device: torch.device) -> Chunk:
    rows, paths = _share_beginnings(prompts)
    runs = list(_runs(paths, _GROUP_ROWS))
    members = [np.unique(np.concatenate([paths[index] for index in run])) for run in runs]
    size = max(map(len, members))
    table = np.zeros((len(runs), size), np.int64)
    visible = np.tile(np.eye(size, dtype=bool), (len(runs), 1, 1))  # a spare place sees itself, and is never read
    places = np.zeros(len(rows), np.int64)
    for group, (run, member) in enumerate(zip(runs, members, strict=True)):
        table[group, : len(member)] = member
        places[member] = group * size + np.arange(len(member))
        for index in run:
            path = np.searchsorted(member, paths[index])
            visible[group][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    symbols, positions = torch.tensor(rows, device=device).T
    groups = Groups(*(torch.as_tensor(array, device=device) for array in (table.ravel(), visible[:, None], places)))
    return Chunk(symbols, positions, torch.tensor([path[-1] for path in paths], device=device), groups)
