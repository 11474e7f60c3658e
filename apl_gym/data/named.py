"""The papers' data sets by name: found in CoOp's layout or torchvision's, or else downloaded to the latter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from apl_gym.data import joapr_sets, layouts
from apl_gym.data.download import Download, download_and_unpack
from apl_gym.data.source import DEFAULT_TEMPLATE, NOT_PUBLISHED, PUBLISHED, Draw, Source
from apl_gym.errors import InputError
from apl_gym.utils.files import data_folder, file_lock
from apl_gym.utils.text import check_class_count, readable

_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_EUROSAT = "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd"
_CALTECH = "https://data.caltech.edu/records/mzrjq-6wc02/files"


@dataclass(frozen=True, kw_only=True)
class NamedSet:
    """A data set that `data=` takes by name.

    Attributes:
        name: The name that users give.
        n_classes: The number of classes in the whole set.
        template: The zero-shot prompt.
        places: Where it may be, CoOp's layout first: its folder under the data root, and its images' under that.
        landmark: A glob that the images' folder must match for the set to count as present.
        read: Lists its images, given those two folders.
        split_file: The name of CoOp's split file, which replaces `read` if it is found.
        draw: The parts to draw without that file. Where `read` finds no test set, that is drawn too.
        own_split: What the results call the split, if `read` draws it.
        beside: What its test set needs of another set, as paths from the folder that holds both.
        note: What a user must know of the set.
        download: Its files, which are those that torchvision downloads.
        by_hand: How to get a set that has no `download`, with "{}" for its folder.
    """

    name: str
    n_classes: int
    template: str = DEFAULT_TEMPLATE
    places: tuple[tuple[str, str], ...]
    landmark: str = ""
    read: Callable[[Path, Path], layouts.Listing]
    split_file: str | None = None
    draw: Draw = "nothing"
    own_split: str = ""
    beside: tuple[str, ...] = ()
    note: str = ""
    download: Download | None = None
    by_hand: str = ""

    def locate(self, root: Path) -> tuple[Path, Path] | None:
        """Return the set's folder and its images' folder, if present. `root` may also be the set's own folder."""
        places = [(root / folder, images) for folder, images in self.places]
        for folder, images in self.places:
            top, _, below = folder.partition("/")
            places += [(root / below, images)] * (top.casefold() == root.name.casefold())
        for place, images in places:
            if any((place / images).glob(self.landmark or "*")):
                return place, place / images
        return None

    def missing_beside(self, folder: Path) -> Path | None:
        """Return the first thing that the set in `folder` needs of another set, and that is absent."""
        return next((path for name in self.beside if not (path := folder.parent / name).exists()), None)


NAMED_SETS = {
    named.name: named
    for named in (
        NamedSet(
            name="dtd",
            n_classes=47,
            template="{} texture.",
            places=(("dtd", "images"), ("dtd/dtd", "images")),
            read=layouts.read_dtd,
            split_file="split_zhou_DescribableTextures.json",
            draw="val and test",
            download=Download("dtd", {f"{_OXFORD}/dtd/download/dtd-r1.0.1.tar.gz": "fff73e5086ae6bdbea199a49dfb8a4c1"}),
        ),
        NamedSet(
            name="pets",
            n_classes=37,
            template="a photo of a {}, a type of pet.",
            places=(("oxford_pets", "images"), ("oxford-iiit-pet", "images")),
            read=layouts.read_pets,
            split_file="split_zhou_OxfordPets.json",
            draw="val",
            download=Download(
                "oxford-iiit-pet",
                {
                    f"{_OXFORD}/pets/data/images.tar.gz": "5c4f3ee8e5d25df40f4fd59a7f44e54c",
                    f"{_OXFORD}/pets/data/annotations.tar.gz": "95a8c909bbe2e81eed6a22bccdf3f68f",
                },
            ),
        ),
        NamedSet(
            name="eurosat",
            n_classes=10,
            template="a centered satellite photo of {}.",
            places=(("eurosat", "2750"),),
            read=layouts.read_eurosat,
            split_file="split_zhou_EuroSAT.json",
            draw="val and test",
            download=Download("eurosat", {f"{_EUROSAT}/EuroSAT.zip": "c8fa014336c82ac7804f0398fcb19387"}),
        ),
        NamedSet(
            name="flowers102",
            n_classes=102,
            template="a photo of a {}, a type of flower.",
            places=(("oxford_flowers", "jpg"), ("flowers-102", "jpg")),
            read=layouts.read_flowers,
            split_file="split_zhou_OxfordFlowers.json",
            draw="val and test",
            download=Download(
                "flowers-102",
                {
                    f"{_OXFORD}/flowers/102/102flowers.tgz": "52808999861908f626f3c1f4e79d11fa",
                    f"{_OXFORD}/flowers/102/imagelabels.mat": "e0620be6f572b9609742df49c70aed4d",
                    f"{_OXFORD}/flowers/102/setid.mat": "a5357ecc9cb78c4bef273ce3793fc85c",
                },
            ),
        ),
        NamedSet(
            name="caltech101",
            n_classes=100,
            places=(("caltech-101", "101_ObjectCategories"), ("caltech101", "101_ObjectCategories")),
            read=layouts.read_caltech,
            split_file="split_zhou_Caltech101.json",
            draw="val and test",
            download=Download(
                "caltech101",
                {f"{_CALTECH}/caltech-101.zip": "3138e1922a9193bfa496528edbbc45d0"},
                inner="caltech-101/101_ObjectCategories.tar.gz",
            ),
        ),
        NamedSet(
            name="cars",
            n_classes=196,
            places=(("stanford_cars", ""),),
            landmark="cars_train",
            read=layouts.read_cars,
            split_file="split_zhou_StanfordCars.json",
            draw="val",
            by_hand="Put cars_train/ and cars_test/ in {}, and with them either split_zhou_StanfordCars.json, "
            "or devkit/ and cars_test_annos_withlabels.mat.",
        ),
        NamedSet(
            name="aircraft",
            n_classes=100,
            template="a photo of a {}, a type of aircraft.",
            places=(("fgvc_aircraft", "images"), ("fgvc-aircraft-2013b/data", "images")),
            read=layouts.read_aircraft,
            download=Download("", {f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz": None}),
        ),
        NamedSet(
            name="imagenet",
            n_classes=1000,
            places=(("imagenet", "images"), ("imagenet", ""), ("", "")),
            landmark="train/n[0-9]*",
            read=layouts.read_imagenet,
            by_hand="Get ILSVRC2012 from image-net.org, and unpack it to train/ and val/ in {}, each with a folder "
            "for every class (n01440764, …).",
        ),
        NamedSet(
            name="sun397",
            n_classes=397,
            places=(("sun397", "SUN397"), ("SUN397", "")),
            landmark="[a-z]/*",
            read=joapr_sets.read_sun397,
            split_file="split_zhou_SUN397.json",
            draw="val",
            by_hand="Get SUN397.tar.gz from vision.princeton.edu/projects/2010/SUN, and unpack it to SUN397/ in {}. "
            "Beside that put split_zhou_SUN397.json, or Training_01.txt and Testing_01.txt.",
        ),
        NamedSet(
            name="ucf101",
            n_classes=101,
            template="a photo of a person doing {}.",
            places=(("ucf101", "UCF-101-midframes"), ("UCF-101-midframes", "")),
            read=joapr_sets.read_ucf101,
            split_file="split_zhou_UCF101.json",
            own_split="by group of clips (not the published one)",
            by_hand="The videos that torchvision reads will not do: it needs each one's middle frame, as CoOp provides "
            "them. Put those in {}, named as in UCF-101-midframes/Archery/v_Archery_g08_c01.jpg.",
        ),
        NamedSet(
            name="food101n",
            n_classes=101,
            template="a photo of {}, a type of food.",
            places=(("food-101N", "images"), ("Food-101N_release", "images")),
            read=joapr_sets.read_food101n,
            # An embedding file keeps the split's name, but no note.
            own_split="by file name, with noisy pool and val labels",
            beside=(joapr_sets.FOOD101_TEST_LIST, joapr_sets.FOOD101_IMAGES),
            note="About a fifth of food101n's pool and validation labels are wrong, and which ones is not known. So "
            "`wrong_labels` counts only the noise that is added to them, and validation figures and the accuracy of "
            "pseudo-labels measure agreement with noisy labels. The test set is Food-101's, which is clean.",
            by_hand="It needs Food-101N's images/ in {}, and for the test set Food-101 beside that folder, as "
            "food-101/ with images/ and meta/. torchvision's Food101 can download the latter.",
        ),
    )
}


def read_named(named: NamedSet, data_root: Path | None, *, download: bool) -> Source:
    """List a named set's images. One that is absent is downloaded first, if `download` allows.

    Raises:
        InputError: If the set is absent, incomplete or not in a known layout.
    """
    root = data_folder(data_root)
    folder, images = named.locate(root) or _fetch(named, root, download)
    if missing := named.missing_beside(folder):
        raise InputError(
            f"The test set of {named.name} is absent: there is no {missing}. {named.by_hand.format(folder)}"
        )
    split_file = _find_split_file(named, root, folder)
    try:
        listing = layouts.read_split_file(split_file) if split_file else named.read(folder, images)
        check_class_count(n_classes := len(listing.class_names))
        if any(((part.labels < 0) | (part.labels >= n_classes)).any() for part in listing.parts.values()):
            raise ValueError(f"a label is not one of the {n_classes} classes")
    except OSError as error:
        raise InputError(f"{named.name} is incomplete. Cannot read {error.filename}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Cannot use {named.name} in {split_file.parent if split_file else folder}. {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is not as {named.name} needs it: {error!r}.") from None

    draw: Draw = "nothing" if split_file else named.draw if "test" in listing.parts else "val and test"
    split = PUBLISHED if split_file else named.own_split or (PUBLISHED if draw == "nothing" else NOT_PUBLISHED)
    notes = [named.note] if named.note else []
    if named.split_file and not split_file:
        notes.append(
            f"The split of {named.name} is our own, not the published one. "
            f"For that, put CoOp's {named.split_file} in {folder}."
        )
    if n_classes != named.n_classes:
        notes.append(f"{folder} has {n_classes} classes, where the whole of {named.name} has {named.n_classes}.")
    return Source(
        name=named.name,
        root=listing.root or images,
        class_names=tuple(map(readable, listing.class_names)),
        listed=listing.parts,
        draw=draw,
        split=split,
        template=named.template,
        notes=tuple(notes),
    )


def _find_split_file(named: NamedSet, root: Path, folder: Path) -> Path | None:
    if named.split_file is None:
        return None
    folders = [folder, *(root / place for place, _ in named.places), root]
    files = [place / named.split_file for place in folders] + sorted(folder.glob("split_zhou_*.json"))
    return next((file for file in files if file.is_file()), None)


def _fetch(named: NamedSet, root: Path, download: bool) -> tuple[Path, Path]:
    absent = f"{named.name} is not in {root}; data_root or $APL_DATA can name another folder."
    folder, images = named.places[0]
    if named.download is None:
        raise InputError(f"{absent} It is not downloaded for you. {named.by_hand.format(root / folder)}")
    if not download:
        raise InputError(f"{absent} `apl embed {named.name}` or its environment will download it.")
    staging, busy = root / f".download-{named.name}", f"Waiting for another process that is downloading {named.name}."
    try:
        with file_lock(staging.with_suffix(".lock"), busy=busy):
            if named.locate(root) is None:
                Console(stderr=True).print(f"Downloading {named.name} to {root}", markup=False)
                download_and_unpack(named.download, root, staging)
    except (InputError, OSError) as error:
        raise InputError(
            f"{absent} {str(error).rstrip('.')}. Try again, since finished downloads are kept, or put its images in "
            f"{root / folder / images}."
        ) from error
    if found := named.locate(root):
        return found
    raise InputError(f"{absent} The download did not bring the expected folders.")
