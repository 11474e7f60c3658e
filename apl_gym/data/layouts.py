"""How each named set lists its images and classes. Every reader takes the set's folder, and that of its images.

CoOp's `split_zhou_*.json`: for train, val and test, a list of [path, label, class name].
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from apl_gym.data.image_folders import Tree, folder_name
from apl_gym.data.source import Images
from apl_gym.errors import InputError
from apl_gym.utils.text import first_few, readable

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


class Listing(NamedTuple):
    class_names: list[str]
    parts: dict[str, Images]


def read_dtd(folder: Path, images: Path) -> Listing:
    return _class_folders(images, {})


def read_eurosat(folder: Path, images: Path) -> Listing:
    return _class_folders(images, EUROSAT_NAMES)


def read_caltech(folder: Path, images: Path) -> Listing:
    return _class_folders(images, CALTECH_NAMES, CALTECH_LEFT_OUT)


def read_pets(folder: Path, images: Path) -> Listing:
    parts = {}
    for part, file in (("pool", "trainval.txt"), ("test", "test.txt")):
        rows = map(str.split, _lines(folder / "annotations" / file))
        parts[part] = [(f"{name}.jpg", int(label) - 1) for name, label, *_ in rows]
    breeds = ((label, name.rpartition("_")[0].lower()) for pairs in parts.values() for name, label in pairs)
    return Listing(_in_label_order(breeds), {part: Images.of(pairs) for part, pairs in parts.items()})


def read_flowers(folder: Path, images: Path) -> Listing:
    from torchvision.datasets import Flowers102

    labels = _matlab(folder / "imagelabels.mat", "labels")
    pairs = [(f"image_{number:05d}.jpg", int(label) - 1) for number, label in enumerate(labels, 1)]
    return Listing([name.removesuffix("?") for name in Flowers102.classes], {"pool": Images.of(pairs)})


def read_cars(folder: Path, images: Path) -> Listing:
    parts = {}
    for part, inner, file in (
        ("pool", "cars_train", "devkit/cars_train_annos.mat"),
        ("test", "cars_test", "cars_test_annos_withlabels.mat"),
    ):
        rows = _matlab(folder / file, "annotations")
        parts[part] = Images.of([(f"{inner}/{row['fname']}", int(row["class"]) - 1) for row in rows])
    names = (str(name).rpartition(" ") for name in _matlab(folder / "devkit/cars_meta.mat", "class_names"))
    return Listing([f"{year} {model}" for model, _, year in names], parts)


def read_aircraft(folder: Path, images: Path) -> Listing:
    variants = _lines(folder / "variants.txt")
    parts = {}
    for part, official in (("pool", "train"), ("val", "val"), ("test", "test")):
        rows = (line.split(" ", 1) for line in _lines(folder / f"images_variant_{official}.txt"))
        parts[part] = Images.of([(f"{name}.jpg", variants.index(variant)) for name, variant in rows])
    return Listing(variants, parts)


def read_imagenet(folder: Path, images: Path) -> Listing:
    """The official test labels are secret, so the official validation set is the test set, as in CoOp."""
    tree = Tree(images)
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
        parts[part] = Images.of([(name, label) for below, label in folders for name in tree.images(below)])
    return Listing([names[synset] for synset in synsets], parts)


def _imagenet_names(file: Path) -> dict[str, str]:
    if file.exists():
        return dict(line.split(maxsplit=1) for line in _lines(file))
    # torchvision keeps its names in a pickle. These are CLIP's, in the order of the sorted synsets.
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data.imagenet_info import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _class_folders(images: Path, renamed: dict[str, str], left_out: tuple[str, ...] = ()) -> Listing:
    tree = Tree(images)
    names = sorted({folder_name(folder) for folder in tree.children()[0]}.difference(left_out))
    pairs = [(image, label) for label, name in enumerate(names) for image in tree.images(f"{name}/")]
    return Listing([renamed.get(name, name) for name in names], {"pool": Images.of(pairs)})


def _in_label_order(pairs: Iterable[tuple[int, str]]) -> list[str]:
    distinct = sorted(set(pairs))
    if [label for label, _ in distinct] != list(range(len(distinct))):
        raise ValueError("its labels must run from the first to the last without a gap, with one class name each")
    return [name for _, name in distinct]


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _matlab(file: Path, variable: str) -> list:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with file.open("rb") as opened:
        try:
            return list(loadmat(opened, squeeze_me=True)[variable].ravel())
        except (MatReadError, OSError) as error:
            raise ValueError(f"{file.name}: {error}") from None


Entries = list[tuple[str, NonNegativeInt, str]]
FORM = "It must hold 'train', 'val' and 'test', each a list of [path, label, class name]."


class _SplitFile(BaseModel):
    train: Entries
    val: Entries
    test: Entries


def read_split_file(file: Path) -> Listing:
    try:
        split = _SplitFile.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{step!r}]" for step in fault["loc"])
        raise InputError(f"{file.name}{place}: {fault['msg'] if place else 'Not a JSON object'}. {FORM}") from None
    except ValueError as error:
        raise InputError(f"{file.name} is not valid JSON: {error}.") from None
    parts = {"pool": split.train, "val": split.val, "test": split.test}
    return Listing(
        _class_names(file, [entry for entries in parts.values() for entry in entries]),
        {part: Images.of([(path.replace("\\", "/"), n) for path, n, _ in entries]) for part, entries in parts.items()},
    )


def _class_names(file: Path, entries: Entries) -> list[str]:
    names: dict[int, str] = {}
    for path, label, spelling in entries:
        if not (name := readable(spelling)):
            raise InputError(f"{file.name} gives {path} no class name.")
        if names.setdefault(label, name) != name:
            raise InputError(f"{file.name} calls label {label} {names[label]!r}, but {name!r} for {path}.")
    if absent := set(range(len(names))) - names.keys():
        raise InputError(f"{file.name} has no label {min(absent)}. Labels must run from 0 without a gap.")
    return [names[label] for label in range(len(names))]
