"""Images without labels or splits: those of a labelling project, and those that a classifier is shown."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL.Image import Image

from apl_gym.bank.bank import Bank
from apl_gym.bank.scan import CheckedFiles, batched, check_images, digest_of, find_scale, format_faults, read_known
from apl_gym.bank.vectors import CPU_BATCH, EmbeddingCache, WantedImage
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.archives import is_unpacked
from apl_gym.data.formats import holds_images, list_images
from apl_gym.data.images import upright_rgb, view_numbers
from apl_gym.data.pixel_scale import NO_SCALE, Depth, PixelScale
from apl_gym.data.table_columns import NO_CHOICES, TableChoices
from apl_gym.errors import InputError
from apl_gym.utils.files import absolute
from apl_gym.utils.text import first_few, shown

ImageInput = str | os.PathLike[str] | Image
Pictures = ImageInput | Iterable[ImageInput]


@dataclass(frozen=True, eq=False)
class ImageCollection:
    """Unlabelled images, each with an id that copies of it share.

    Rows are in the order of the ids, so that their order owes nothing to the files' names.

    Attributes:
        root: The images' folder, or None if only their embeddings are known.
        ids: Each image's id by its name, which is a path from `root`.
        scale: Black and white in the deep images.
        depths: What each deep image holds, by its name.
    """

    root: Path | None
    ids: Mapping[str, str]
    scale: PixelScale = NO_SCALE
    depths: Mapping[str, Depth] = field(default_factory=dict)

    @classmethod
    def of_folder(cls, folder: Path, *, quick: bool = False, choices: TableChoices = NO_CHOICES) -> Self:
        """Collect every readable image in a folder, at any depth, with the digest of its content as its id.

        An archive or a table will do for the folder. With `quick`, no image is decoded, so damaged ones are among them.
        """
        root, checked = _readable_images(folder, choices, quick=quick)
        ids = {name: digest.hex() for name, digest in checked.digests.items()}
        return cls(root, ids, find_scale(root, checked, checked.depths), checked.depths)

    @classmethod
    def of_bank(cls, bank: Bank, root: Path | None) -> Self:
        """Collect a bank's pool.

        An embedding's last bits change when it is computed again, so the id comes from the name where there is one.
        """
        if bank.pool_names is None:
            return cls(None, {str(row): digest_of(vector.tobytes()).hex() for row, vector in enumerate(bank.pool)})
        names = list(map(str, bank.pool_names.tolist()))
        if twice := [repr(name) for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Answers are kept by `pool_names`, so each must occur once: {first_few(twice)}.")
        scale = PixelScale.from_text(bank.pixel_scale)
        return cls(root, {name: digest_of(os.fsencode(name)).hex() for name in names}, scale)

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """The names of each id, in the order of the rows."""
        names: dict[str, list[str]] = {image: [] for image in sorted(self.ids.values())}
        for name, image in self.ids.items():
            names[image].append(name)
        return names

    @cached_property
    def rows(self) -> dict[str, int]:
        """The row of each id."""
        return {image: row for row, image in enumerate(self.names)}

    def find(self, image: str | os.PathLike[str]) -> str:
        """Return the id of an image that is given by its id, its name or its path."""
        if not isinstance(image, str | os.PathLike):
            raise InputError(f"An image is given by its question, its name or its path, not by {image!r:.60}.")
        if (name := os.fspath(image)) in self.names:
            return name
        if name not in self.ids and self.root is not None:
            name = Path(os.path.relpath(name, self.root)).as_posix() if name else name
        if name not in self.ids:
            raise InputError(f"There is no image {os.fspath(image)!r} here. One that was added needs a new start.")
        return self.ids[name]

    def files(self, image: str) -> list[Path]:
        """Return the paths where an id's image should be. A name from an embedding file cannot lead out of `root`."""
        if self.root is None:
            return []
        paths = (Path(os.path.normpath(self.root / name)) for name in self.names.get(image, ()))
        return [path for path in paths if path.is_relative_to(self.root)]

    def wanted(self, settings: BankSettings) -> list[WantedImage]:
        """List the images in the order of the rows, with the views that the settings ask for."""
        views = view_numbers(settings.views or 0, settings.train_views or 0).values()
        return [(first, self.digest(first), views) for first, *_ in self.names.values()]

    def digest(self, name: str) -> bytes:
        """Return the digest of a file's content, with the scale's mark after it if the image is deep."""
        return bytes.fromhex(self.ids[name]) + self.scale.mark(self.depths.get(name))

    def embed(self, vectors: EmbeddingCache, settings: BankSettings) -> dict[str, np.ndarray]:
        """Embed the images, computing only what the cache lacks, and return them as `read_vectors` does."""
        wanted = self.wanted(settings)
        vectors.embed_missing(self.root or Path(), lambda: wanted)
        return read_vectors(vectors, [digest for _, digest, _ in wanted], settings)

    def bank_rows(self) -> Sequence[int]:
        """Return, for each row, its row in the bank that it came from: the place of its first name in `ids`."""
        places = {name: place for place, name in enumerate(self.ids)}
        return [places[names[0]] for names in self.names.values()]


def read_vectors(vectors: EmbeddingCache, digests: Sequence[bytes], settings: BankSettings) -> dict[str, np.ndarray]:
    """Read cached embeddings, shape `(n, D)`, and any views, shape `(n, L, D)`, by their fields' names in a bank."""
    arrays = {
        name: np.concatenate(list(vectors.image_embeddings(digests, numbers)))
        for name, numbers in {"pool": range(1), **view_numbers(settings.views or 0, settings.train_views or 0)}.items()
    }
    return arrays | {"pool": arrays["pool"][:, 0]}


def embed_pictures(
    given: Pictures, vectors: EmbeddingCache, settings: BankSettings, scale: PixelScale = NO_SCALE
) -> tuple[list[str | None], np.ndarray]:
    """Embed files, PIL images, and all the images of folders, archives and tables.

    Args:
        given: The images.
        vectors: The backbone's cache.
        settings: They give the choices for a table, and any `pixel_range`.
        scale: That of the images that a classifier was trained on. Where it has no range, the given files decide.

    Returns:
        Each image's path, if it has one, and the embeddings, shape `(n, D)`, rounded to fp16 as a bank's are.

    Raises:
        InputError: If an image cannot be read.
    """
    items, files = _find_pictures(given, settings, scale)
    from_files = files.embed(vectors, settings)["pool"] if files.ids else np.zeros(0)
    from_memory = _embed_in_memory([item for item in items if isinstance(item, Image)], vectors, files.scale)
    rows = [
        next(from_memory) if isinstance(item, Image) else from_files[files.rows[files.ids[item[1]]]] for item in items
    ]
    return _paths(items), np.array(rows)


def read_pictures(
    given: Pictures, settings: BankSettings, scale: PixelScale = NO_SCALE
) -> tuple[list[str | None], Iterator[Image]]:
    """Check images as `embed_pictures` does. Return their paths, and an iterator that decodes each in turn."""
    items, files = _find_pictures(given, settings, scale)

    def read(item: tuple[str, str] | Image) -> Image:
        if isinstance(item, Image):
            return upright_rgb(item, files.scale)
        return read_known(Path(item[1]), files.digest(item[1]))

    return _paths(items), map(read, items)


def _paths(items: Iterable[tuple[str, str] | Image]) -> list[str | None]:
    return [None if isinstance(item, Image) else item[0] for item in items]


def _find_pictures(
    given: Pictures, settings: BankSettings, scale: PixelScale
) -> tuple[list[tuple[str, str] | Image], ImageCollection]:
    """List the images as `_expand` does, and check the files among them."""
    items = _expand([given] if isinstance(given, str | os.PathLike | Image) else given, TableChoices.of(settings))
    places = dict(item for item in items if isinstance(item, tuple))
    checked = check_images(Path(), list(places.values()))
    if checked.faults:
        named = {shown(path): checked.faults[place] for path, place in places.items() if place in checked.faults}
        raise InputError(f"{len(named):,} of the images cannot be read:{format_faults(named, 10)}")
    scale = PixelScale.given(settings.pixel_range).over(scale)
    if (guessed := find_scale(Path(), checked, checked.depths, besides=scale)).ranges:
        warnings.warn(
            f"The classifier has no scale for such images, so these decide: black to white is {guessed}. "
            "To fix it, give `pixel_range` (--pixel-range).",
            stacklevel=4,
        )
    ids = {place: digest.hex() for place, digest in checked.digests.items()}
    return items, ImageCollection(Path(), ids, scale.over(guessed), checked.depths)


def _readable_images(path: Path, choices: TableChoices, *, quick: bool = False) -> tuple[Path, CheckedFiles]:
    """List and check the images that a path holds, with a warning of the unreadable ones."""
    root, names = list_images(path, choices)
    checked = check_images(root, names, quick=quick)
    unreadable = format_faults({shown(name): fault for name, fault in checked.faults.items()}, 10)
    if not checked.digests:
        raise InputError(f"{path} has no images" + (f" that can be read:{unreadable}" if checked.faults else "."))
    if checked.faults:
        warnings.warn(f"Unreadable images in {path} are left out:{unreadable}", stacklevel=3)
    return root, checked


def _expand(given: Iterable[ImageInput], choices: TableChoices) -> list[tuple[str, str] | Image]:
    """List the images: those in memory, and for each file the path to show and the one to read."""
    items: list[tuple[str, str] | Image] = []
    for item in given:
        if isinstance(item, Image):
            items.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise InputError(f"An image must be a path or a PIL image, not {type(item).__name__}.")
        elif holds_images(place := absolute(path := os.path.expanduser(item))):  # noqa: PTH111 (never raises)
            root, checked = _readable_images(place, choices)
            # A table's images are files of their own. Packed ones are shown inside their file, and not in the cache.
            start = path if root == place or is_unpacked(root) else root
            items += ((str(Path(start, name)), str(root / name)) for name in checked.digests)
        else:
            items.append((path, str(place)))
    return items


def _embed_in_memory(images: list[Image], vectors: EmbeddingCache, scale: PixelScale) -> Iterator[np.ndarray]:
    for batch in batched(images, CPU_BATCH):
        model = vectors.backbone
        pixels = torch.stack([model.preprocess(upright_rgb(image, scale)) for image in batch])
        yield from model.encode_images(pixels).numpy().astype(np.float16)
