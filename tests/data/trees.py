"""Small trees of made-up images: users' folders, and each named set as its loaders expect it."""

import json
import zlib

import numpy as np
import scipy.io
from PIL import Image

from apl_gym.bank.scan import scan_images
from apl_gym.config.env_settings import BankSettings

SYNSETS = ("n01440764", "n01443537", "n15075141")


def picture(seed, size=(24, 20)):
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(size, Image.Resampling.BILINEAR)


def photo(seed, size=(96, 72)):
    """A picture with more detail, in brightness rather than in colour."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    pixels = rng.integers(40, 180, (6, 8, 1)) + rng.integers(40, size=3)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(name).save(root / name)
    return root


def class_folders(root, classes=("cat", "dog"), count=10, suffix="png"):
    return write_images(root, [f"{name}/{number}.{suffix}" for name in classes for number in range(count)])


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def parts(source):
    """Each part's images. They are read only if there is a split to draw."""
    if source.draw == "nothing":
        return {part: source.listed[part] for part in ("pool", "val", "test") if source.listed.get(part)}
    return scan_images(source, BankSettings()).parts


def labelled(source):
    """Each part as a list of (path, class name)."""
    return {
        part: [(name, source.class_names[label]) for name, label in zip(images.names, images.labels, strict=True)]
        for part, images in parts(source).items()
    }


def dtd(folder):
    classes = ("woven", "banded", "polka-dotted")
    class_folders(folder / "images", classes, suffix="jpg")
    (folder / "images/woven/.directory").write_text("[Dolphin]")
    write_lines(folder / "labels/train1.txt", [f"{name}/{n}.jpg" for name in classes for n in range(10)])


def pets(folder):
    breeds = ("Abyssinian", "american_bulldog", "Bengal")
    for file, numbers in (("trainval", range(10)), ("test", range(10, 13))):
        rows = [(f"{breed}_{n}", label) for label, breed in enumerate(breeds, 1) for n in numbers]
        write_images(folder / "images", [f"{name}.jpg" for name, _ in rows])
        write_lines(folder / f"annotations/{file}.txt", [f"{name} {label} 1 1" for name, label in rows])


def eurosat(folder):
    class_folders(folder / "2750", ("SeaLake", "AnnualCrop", "Forest"), suffix="jpg")


def flowers102(folder):
    labels = np.repeat([77, 60, 1], 10).astype(np.uint8)
    write_images(folder / "jpg", [f"image_{n:05d}.jpg" for n in range(1, 31)])
    scipy.io.savemat(folder / "imagelabels.mat", {"labels": labels})
    scipy.io.savemat(folder / "setid.mat", {"trnid": np.arange(1, 31)})


def caltech101(folder):
    classes = ("BACKGROUND_Google", "Faces", "Faces_easy", "Leopards", "airplanes", "ceiling_fan")
    write_images(folder / "101_ObjectCategories", [f"{c}/image_{n:04d}.jpg" for c in classes for n in range(1, 11)])


def cars(folder):
    (folder / "devkit").mkdir(parents=True)
    names = np.array(["AM General Hummer SUV 2000", "Acura RL Sedan 2012", "Acura TL Type-S 2008"], dtype=object)
    scipy.io.savemat(folder / "devkit/cars_meta.mat", {"class_names": names})
    for images, file, count in (("train", "devkit/cars_train_annos", 30), ("test", "cars_test_annos_withlabels", 9)):
        rows = np.array([(1 + n % 3, f"{n:05d}.jpg") for n in range(count)], [("class", "O"), ("fname", "O")])
        scipy.io.savemat(folder / f"{file}.mat", {"annotations": rows})
        write_images(folder, [f"cars_{images}/{name}" for name in rows["fname"]])


def aircraft(folder):
    variants = ("707-320", "F/A-18", "Cessna 172")
    write_lines(folder / "variants.txt", variants)
    for part, numbers in (("train", range(15)), ("val", range(15, 21)), ("test", range(21, 30))):
        write_lines(folder / f"images_variant_{part}.txt", [f"{n:07d} {variants[n % 3]}" for n in numbers])
    write_images(folder / "images", [f"{n:07d}.jpg" for n in range(30)])


def imagenet(folder):
    for part, count in (("train", 5), ("val", 2)):
        write_images(folder, [f"{part}/{synset}/{n}.JPEG" for synset in SYNSETS for n in range(count)])


# The function that builds each set, and its folder in CoOp's layout and in torchvision's.
LAYOUTS = {
    "dtd": (dtd, "dtd", "dtd/dtd"),
    "pets": (pets, "oxford_pets", "oxford-iiit-pet"),
    "eurosat": (eurosat, "eurosat", "eurosat"),
    "flowers102": (flowers102, "oxford_flowers", "flowers-102"),
    "caltech101": (caltech101, "caltech-101", "caltech101"),
    "cars": (cars, "stanford_cars", "stanford_cars"),
    "aircraft": (aircraft, "fgvc_aircraft", "fgvc-aircraft-2013b/data"),
    "imagenet": (imagenet, "imagenet/images", ""),
}


def named_set(root, name, layout="coop"):
    build, coop, torchvision = LAYOUTS[name]
    build(root / (coop if layout == "coop" else torchvision))
    return root


def write_split_file(file, **parts):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(parts))
