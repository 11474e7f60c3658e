"""Measure the search for near copies on real images: what it finds, what it joins, and what it costs."""

import functools
import io
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from apl_gym.data.copies import SKETCH, group_copies, sketch
from apl_gym.data.image_folders import FolderTree
from apl_gym.data.images import decode


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Return the image as it is after being saved as a JPEG."""
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return decode(file.getvalue())


def scaled(image: Image.Image, factor: float, how: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    """Return the image at another size."""
    return image.resize((round(image.width * factor), round(image.height * factor)), how)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "turned": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "JPEG 90": lambda image: as_jpeg(image, 90),
    "JPEG 75": lambda image: as_jpeg(image, 75),
    "JPEG 30": lambda image: as_jpeg(image, 30),
    "224 × 224, JPEG 75": lambda image: as_jpeg(image.resize((224, 224)), 75),
    "half size": lambda image: scaled(image, 0.5),
    "half size, JPEG 75": lambda image: as_jpeg(scaled(image, 0.5), 75),
    "0.7 by nearest neighbour": lambda image: scaled(image, 0.7, Image.Resampling.NEAREST),
}


def copies(
    folders: Annotated[list[Path], typer.Argument(help="Folders of images, each of which is measured alone.")],
    sample: Annotated[int, typer.Option(help="How many images of a folder are copied in each way.")] = 500,
    strict: Annotated[bool, typer.Option(help="Search as for the count of a given split's copies.")] = False,
) -> None:
    """Print the groups among each folder's images, the search's cost, and the share of changed copies that it finds."""
    group = functools.partial(group_copies, strict=strict)
    for folder in folders:
        files = [folder / name for name in FolderTree(folder).images("")]
        sketches = _sketches(decode(file.read_bytes()) for file in files)
        start = time.process_time()
        sizes = np.unique(group(sketches), return_counts=True)[1]
        seconds = time.process_time() - start
        print(
            f"{folder}: {sizes[sizes > 1].sum():,} of {len(files):,} images are in groups, the largest of "
            f"{sizes.max():,}; {seconds:.1f} s"
        )
        rows = np.random.default_rng(0).permutation(len(files))[:sample]
        for name, change in CHANGES.items():
            changed = _sketches(change(decode(files[row].read_bytes())) for row in rows)
            found = [len(set(group(np.array(pair)))) == 1 for pair in zip(sketches[rows], changed, strict=True)]
            print(f"  {name}: {np.mean(found):.1%}")


def _sketches(images: Iterable[Image.Image]) -> np.ndarray:
    return np.frombuffer(b"".join(sketch(image, 0) for image in images), SKETCH)
