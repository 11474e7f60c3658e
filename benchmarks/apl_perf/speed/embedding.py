"""The speed of embedding images, from files to a cached bank, against the bare model on ready tensors."""

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

from apl_gym.backbones.loading import load_backbone
from apl_gym.bank.build import open_bank
from apl_gym.bank.vectors import CPU_BATCH, GPU_BATCH
from apl_gym.config.env_settings import DEFAULT_VIEWS, BankSettings
from apl_gym.errors import InputError
from apl_perf.speed.measure import Row, best_time
from apl_perf.synthetic import save_random_clip

SIZES = {"64 px tiles": (64, 64), "500 × 375 photos": (500, 375)}
TURN_SECONDS = 4
MIN_BATCHES, MAX_BATCHES = 2, 16
REPEATS = 2


def embedding(data: Path) -> list[Row]:
    """Time the embedding of small tiles and of photos. `data` is a data root that holds EuroSAT."""
    tiles = sorted((data / "eurosat/2750").glob("*/*.jpg"))
    if not tiles:
        raise InputError(f"The embedding benchmark needs EuroSAT's images in {data / 'eurosat/2750'}.")
    with tempfile.TemporaryDirectory() as scratch:
        return _rows(tiles, save_random_clip(Path(scratch, "model")), Path(scratch))


def _rows(tiles: list[Path], name: str, scratch: Path) -> list[Row]:
    backbone = load_backbone(name)
    batch = torch.randn(GPU_BATCH if backbone.device.type == "cuda" else CPU_BATCH, 3, *[backbone.image_size] * 2)
    batch_time = best_time(lambda: backbone.encode_images(batch), repeats=1)
    n_batches = min(MAX_BATCHES, max(MIN_BATCHES, round(TURN_SECONDS / batch_time)))
    n_vectors = n_batches * len(batch)
    # Two files without views for each one with them: a share that is high, and so costly, among the named sets.
    n_pool = n_vectors // (1 + DEFAULT_VIEWS + 2)
    for size in SIZES.values():
        _write_images(tiles, size, scratch / str(size), {"train": n_pool, "test": 2 * n_pool})

    def bare() -> None:
        for _ in range(n_batches):
            backbone.encode_images(batch)

    works: list[Callable[[], None]] = [bare]
    works += [functools.partial(_from_files, scratch / str(size), name) for size in SIZES.values()]
    # They take turns, so that a busy neighbour slows all of them alike.
    turns = [[best_time(work, repeats=1, warm_up=0) for work in works] for _ in range(REPEATS)]
    baseline, *times = map(min, zip(*turns, strict=True))
    return [
        Row(
            work=f"embedding {kind}, ViT-B/32, with decoding and views",
            ours=f"{n_vectors / ours:.1f} images/s",
            baseline=f"{n_vectors / baseline:.1f} images/s",
            figure=100 * baseline / ours,
            unit="%",
            target=90,
            note=f"random weights; {3 * n_pool} JPEG files made of EuroSAT's tiles, {n_vectors} vectors, empty cache",
        )
        for kind, ours in zip(SIZES, times, strict=True)
    ]


def _from_files(folder: Path, backbone: str) -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, APL_CACHE=cache),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        open_bank(BankSettings(data=folder, backbone=backbone))


def _write_images(tiles: list[Path], size: tuple[int, int], folder: Path, counts: dict[str, int]) -> None:
    """Write mosaics of the tiles, since an enlarged tile would decode faster than a photo does."""
    numbered = [(part, number) for part, count in counts.items() for number in range(count)]
    corners = [(left, top) for left in range(0, size[0], 64) for top in range(0, size[1], 64)]
    for first, (part, number) in enumerate(numbered):
        image = Image.new("RGB", size)
        for step, corner in enumerate(corners):
            with Image.open(tiles[(first + 577 * step) % len(tiles)]) as tile:
                image.paste(tile, corner)
        file = folder / part / ("odd" if number % 2 else "even") / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file, quality=90)
