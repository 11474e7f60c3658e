"""Images without labels or splits: those of a labelling project, and those that a classifier is shown."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL.Image import Image

from apl_gym.bank.bank import Bank
from apl_gym.bank.scan import batched, check_images, digest_of, format_faults
from apl_gym.bank.vectors import CPU_BATCH, EmbeddingCache, WantedImage
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.image_folders import FolderTree
from apl_gym.data.images import upright_rgb, view_numbers
from apl_gym.errors import InputError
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
    """

    root: Path | None
    ids: Mapping[str, str]

    @classmethod
    def of_folder(cls, folder: Path, *, quick: bool = False) -> Self:
        """Collect every readable image in a folder, at any depth, with the digest of its content as its id.

        With `quick`, no image is decoded, so damaged ones are among them.
        """
        names = list(FolderTree(folder).images(""))
        digests, faults = check_images(folder, names, quick=quick)
        unreadable = format_faults({shown(name): fault for name, fault in faults.items()}, 10)
        if not digests:
            raise InputError(f"{folder} has no images" + (f" that can be read:{unreadable}" if faults else "."))
        if faults:
            warnings.warn(f"Unreadable images in {folder} are left out:{unreadable}", stacklevel=2)
        return cls(folder, {name: digests[name].hex() for name in names if name in digests})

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
        return cls(root, {name: digest_of(os.fsencode(name)).hex() for name in names})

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
        return [(names[0], bytes.fromhex(image), views) for image, names in self.names.items()]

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
    given: Pictures, vectors: EmbeddingCache, settings: BankSettings
) -> tuple[list[str | None], np.ndarray]:
    """Embed files, folders and PIL images.

    Returns:
        Each image's path, if it has one, and the embeddings, shape `(n, D)`, rounded to fp16 as a bank's are.

    Raises:
        InputError: If an image cannot be read.
    """
    items = _expand_folders([given] if isinstance(given, str | os.PathLike | Image) else given)
    places = {item: os.path.abspath(item) for item in items if isinstance(item, str)}  # noqa: PTH100 (links stay)
    digests, faults = check_images(Path(), list(places.values()))
    if faults:
        named = {shown(path): faults[place] for path, place in places.items() if place in faults}
        raise InputError(f"{len(named):,} of the images cannot be read:{format_faults(named, 10)}")
    files = ImageCollection(Path(), {place: digest.hex() for place, digest in digests.items()})
    from_files = files.embed(vectors, settings)["pool"] if places else np.zeros(0)
    from_memory = _embed_in_memory([item for item in items if isinstance(item, Image)], vectors)
    row_of = {path: files.rows[files.ids[place]] for path, place in places.items()}
    rows = [from_files[row_of[item]] if isinstance(item, str) else next(from_memory) for item in items]
    return [item if isinstance(item, str) else None for item in items], np.array(rows)


def _expand_folders(given: Iterable[ImageInput]) -> list[str | Image]:
    items: list[str | Image] = []
    for item in given:
        if isinstance(item, Image):
            items.append(item)
        elif not isinstance(item, str | os.PathLike):
            raise InputError(f"An image must be a path or a PIL image, not {type(item).__name__}.")
        elif os.path.isdir(path := os.path.expanduser(item)):  # noqa: PTH111, PTH112 (these never raise)
            items += (str(Path(path, name)) for name in ImageCollection.of_folder(Path(path).absolute()).ids)
        else:
            items.append(path)
    return items


def _embed_in_memory(images: list[Image], vectors: EmbeddingCache) -> Iterator[np.ndarray]:
    for batch in batched(images, CPU_BATCH):
        model = vectors.backbone
        pixels = torch.stack([model.preprocess(upright_rgb(image)) for image in batch])
        yield from model.encode_images(pixels).numpy().astype(np.float16)
