"""Make a demo bank from Fashion-MNIST's four idx files (Debian: dataset-fashion-mnist).

python scripts/make_demo_bank.py FOLDER_OF_IDX_FILES demo-clip
"""

import csv
import gzip
import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from apl_gym.bank.build import open_bank
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import BankSettings, ViewSettings
from apl_gym.data.formats import DEMO_FILES
from apl_gym.errors import unknown_name

BACKBONES = {"demo": "google/siglip-base-patch16-224", "demo-clip": "ViT-B-32:openai"}
CLASSES = ("t-shirt or top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
# The official files are in random order, so their first rows are a fair sample.
ROWS = {"train": ("train", range(1000)), "val": ("train", range(1000, 1250)), "test": ("t10k", range(750))}
# At 28 pixels, a small crop is a blur; and there is no colour to change.
VIEWS = ViewSettings(crop_scale=(0.75, 1.0), greyscale=0.0, jitter=(0.2, 0.2, 0.0, 0.0))


def read_idx(file: Path, header_bytes: int) -> np.ndarray:
    """Return the bytes of a gzipped idx file, after its header."""
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)


def write_images(fashion_mnist: Path, folder: Path) -> Path:
    """Write the chosen images as PNG files, and return the table that lists them."""
    rows = [("path", "label", "split")]
    for split, (official, numbers) in ROWS.items():
        images = read_idx(fashion_mnist / f"{official}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(fashion_mnist / f"{official}-labels-idx1-ubyte.gz", 8)
        for number in numbers:
            name = f"{official}-{number:05d}.png"
            Image.fromarray(images[number]).save(folder / name)
            rows.append((name, CLASSES[labels[number]], split))
    table = folder / "demo.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return table


def main(fashion_mnist: Path, name: str, out: Path | None = None) -> None:
    """Embed the demo bank NAME, and write it into the package or to --out."""
    if name not in BACKBONES:
        raise typer.BadParameter(str(unknown_name("demo bank", name, BACKBONES)))
    with tempfile.TemporaryDirectory() as folder:
        table = write_images(fashion_mnist, Path(folder))
        bank = open_bank(BankSettings(data=table, backbone=BACKBONES[name], views=2, view_recipe=VIEWS))
        save_bank(bank, out or DEMO_FILES[name])


if __name__ == "__main__":
    typer.run(main)
