"""Readers of the files in which the named data sets list their images and classes.

Each set's reader takes the set's folder and the folder of its images.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from apl_gym.data.image_folders import FolderTree, folder_name
from apl_gym.data.source import ImageList, Source
from apl_gym.errors import InputError
from apl_gym.utils.text import check_class_count, first_few, read_text, readable

EUROSAT_NAMES = {
    "AnnualCrop": "Annual Crop Land",
    "HerbaceousVegetation": "Herbaceous Vegetation Land",
    "Highway": "Highway or Road",
    "Industrial": "Industrial Buildings",
    "Pasture": "Pasture Land",
    "PermanentCrop": "Permanent Crop Land",
    "Residential": "Residential Buildings",
    "SeaLake": "Sea or Lake",
}
CALTECH_NAMES = {"airplanes": "airplane", "Faces": "face", "Leopards": "leopard", "Motorbikes": "motorbike"}
CALTECH_LEFT_OUT = ("BACKGROUND_Google", "Faces_easy")

_Entries = list[tuple[str, NonNegativeInt, str]]
_SPLIT_FILE_FORM = "It must hold 'train', 'val' and 'test', each a list of [path, label, class name]."


class Listing(NamedTuple):
    """A named set's class names, its images by part, and where their paths start if not in the images' folder."""

    class_names: list[str]
    parts: dict[str, ImageList]
    root: Path | None = None


class _SplitFile(BaseModel):
    train: _Entries
    val: _Entries
    test: _Entries


def read_split_file(file: Path) -> Listing:
    """Read CoOp's `split_zhou_*.json`, which lists `[path, label, class name]` for train, val and test."""
    try:
        split = _SplitFile.model_validate(json.loads(read_text(file).text))
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{step!r}]" for step in fault["loc"])
        raise InputError(
            f"{file.name}{place}: {fault['msg'] if place else 'Not a JSON object'}. {_SPLIT_FILE_FORM}"
        ) from None
    except ValueError as error:
        raise InputError(f"{file.name} is not valid JSON: {error}.") from None
    parts = {"pool": split.train, "val": split.val, "test": split.test}
    return Listing(
        _split_file_classes(file, [entry for entries in parts.values() for entry in entries]),
        {
            part: ImageList.from_pairs([(path.replace("\\", "/"), n) for path, n, _ in entries])
            for part, entries in parts.items()
        },
    )


def read_folder_with_split_file(path: Path) -> Source | None:
    """Read a folder by the CoOp split file in it, if the images that it lists are there or in a subfolder."""
    for file in sorted(path.glob("split_zhou_*.json")):
        listing = read_split_file(file)
        check_class_count(len(listing.class_names))
        first = next(name for images in listing.parts.values() for name in images.names)
        for root in (path.absolute() / folder for folder in ("", *FolderTree(path).children()[0])):
            if (root / first).is_file():
                return Source(
                    name=path.resolve().name, root=root, class_names=tuple(listing.class_names), listed=listing.parts
                )
    return None


def read_dtd(folder: Path, images: Path) -> Listing:
    """List Describable Textures, which has a folder for each class."""
    return _class_folders(images, {})


def read_eurosat(folder: Path, images: Path) -> Listing:
    """List EuroSAT, with CoOp's names for its classes."""
    return _class_folders(images, EUROSAT_NAMES)


def read_caltech(folder: Path, images: Path) -> Listing:
    """List Caltech-101, with CoOp's 100 classes and their names."""
    return _class_folders(images, CALTECH_NAMES, CALTECH_LEFT_OUT)


def read_pets(folder: Path, images: Path) -> Listing:
    """List Oxford-IIIT Pets, with its official test set."""
    parts = {}
    for part, file in (("pool", "trainval.txt"), ("test", "test.txt")):
        rows = map(str.split, _read_lines(folder / "annotations" / file))
        parts[part] = [(f"{name}.jpg", int(label) - 1) for name, label, *_ in rows]
    breeds = ((label, name.rpartition("_")[0].lower()) for pairs in parts.values() for name, label in pairs)
    return Listing(_in_label_order(breeds), {part: ImageList.from_pairs(pairs) for part, pairs in parts.items()})


def read_flowers(folder: Path, images: Path) -> Listing:
    """List Flowers-102, with torchvision's names for its classes."""
    from torchvision.datasets import Flowers102

    labels = _read_matlab(folder / "imagelabels.mat", "labels")
    pairs = [(f"image_{number:05d}.jpg", int(label) - 1) for number, label in enumerate(labels, 1)]
    return Listing([name.removesuffix("?") for name in Flowers102.classes], {"pool": ImageList.from_pairs(pairs)})


def read_cars(folder: Path, images: Path) -> Listing:
    """List Stanford Cars, with the year first in each class name, as in CoOp."""
    parts = {}
    for part, inner, file in (
        ("pool", "cars_train", "devkit/cars_train_annos.mat"),
        ("test", "cars_test", "cars_test_annos_withlabels.mat"),
    ):
        rows = _read_matlab(folder / file, "annotations")
        parts[part] = ImageList.from_pairs([(f"{inner}/{row['fname']}", int(row["class"]) - 1) for row in rows])
    names = (str(name).rpartition(" ") for name in _read_matlab(folder / "devkit/cars_meta.mat", "class_names"))
    return Listing([f"{year} {model}" for model, _, year in names], parts)


def read_aircraft(folder: Path, images: Path) -> Listing:
    """List FGVC-Aircraft by variant, with its official split."""
    variants = _read_lines(folder / "variants.txt")
    parts = {}
    for part, official in (("pool", "train"), ("val", "val"), ("test", "test")):
        rows = (line.split(" ", 1) for line in _read_lines(folder / f"images_variant_{official}.txt"))
        parts[part] = ImageList.from_pairs([(f"{name}.jpg", variants.index(variant)) for name, variant in rows])
    return Listing(variants, parts)


def read_imagenet(folder: Path, images: Path) -> Listing:
    """List ImageNet. Its test labels are secret, so its validation set is the test set, as in CoOp."""
    tree = FolderTree(images)
    synsets = [folder_name(inner) for inner in tree.children("train/")[0]]
    names = _imagenet_names(folder / "classnames.txt")
    if unknown := [synset for synset in synsets if synset not in names]:
        raise InputError(f"{folder / 'classnames.txt'} needs a line 'FOLDER class name' for {first_few(unknown)}.")
    sorted_val = {folder_name(inner) for inner in tree.children("val/")[0]}
    if not sorted_val:
        raise InputError(f"{images / 'val'} needs a folder for each class, as train has.")
    parts = {}
    for part, inner, present in (("pool", "train", set(synsets)), ("test", "val", sorted_val)):
        folders = [(f"{inner}/{synset}/", label) for label, synset in enumerate(synsets) if synset in present]
        parts[part] = ImageList.from_pairs([(name, label) for below, label in folders for name in tree.images(below)])
    return Listing([names[synset] for synset in synsets], parts)


def _split_file_classes(file: Path, entries: _Entries) -> list[str]:
    names: dict[int, str] = {}
    for path, label, spelling in entries:
        if not (name := readable(spelling)):
            raise InputError(f"{file.name} gives {path} no class name.")
        if names.setdefault(label, name) != name:
            raise InputError(f"{file.name} calls label {label} {names[label]!r}, but {name!r} for {path}.")
    if absent := set(range(len(names))) - names.keys():
        raise InputError(f"{file.name} has no label {min(absent)}. Labels must run from 0 without a gap.")
    return [names[label] for label in range(len(names))]


def _imagenet_names(file: Path) -> dict[str, str]:
    if file.exists():
        return dict(line.split(maxsplit=1) for line in _read_lines(file))
    # torchvision keeps its names in a pickle. These are CLIP's, in the order of the sorted synsets.
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data.imagenet_info import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _class_folders(images: Path, renamed: dict[str, str], left_out: tuple[str, ...] = ()) -> Listing:
    tree = FolderTree(images)
    names = sorted({folder_name(folder) for folder in tree.children()[0]}.difference(left_out))
    pairs = [(image, label) for label, name in enumerate(names) for image in tree.images(f"{name}/")]
    return Listing([renamed.get(name, name) for name in names], {"pool": ImageList.from_pairs(pairs)})


def _in_label_order(pairs: Iterable[tuple[int, str]]) -> list[str]:
    distinct = sorted(set(pairs))
    if [label for label, _ in distinct] != list(range(len(distinct))):
        raise ValueError("its labels must run from the first to the last without a gap, with one class name each")
    return [name for _, name in distinct]


def _read_lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).lines if line.strip()]


def _read_matlab(file: Path, variable: str) -> list:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with file.open("rb") as opened:
        try:
            return list(loadmat(opened, squeeze_me=True)[variable].ravel())
        except (MatReadError, OSError) as error:
            raise ValueError(f"{file.name}: {error}") from None
