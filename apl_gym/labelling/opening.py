"""From what the user names to the images, and the file that holds their answers."""

import os
from dataclasses import dataclass
from pathlib import Path

from apl_gym.bank.bank import Bank
from apl_gym.bank.collection import Collection
from apl_gym.bank.opening import usable_data
from apl_gym.bank.settings import BankSettings
from apl_gym.data.places import absolute
from apl_gym.errors import InputError

STORE_NAME = "apl-labels.sqlite"
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Place:
    """A folder of images, an embedding file, or a bank in memory."""

    data: Path | Bank
    store: Path | None

    @classmethod
    def of(cls, data: PathLike | Bank, store: PathLike | None) -> "Place":
        chosen = None if store is None else absolute(store)
        if chosen and os.path.isdir(chosen):  # noqa: PTH112 (never raises)
            chosen /= STORE_NAME
        if isinstance(data, Bank):
            return cls(data, chosen)
        if not isinstance(data, str | os.PathLike) or not data:
            raise InputError(f"Give a folder of images, an embedding file (.npz) or a Bank, not {data!r:.60}.")
        if not os.path.exists(path := absolute(data)):  # noqa: PTH110 (never raises)
            raise InputError(f"There is no folder {path}.")
        if path.is_dir():
            return cls(path, chosen or path / STORE_NAME)
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is not a folder of images or an embedding file (.npz).")
        return cls(path, chosen or path.with_name(f"{path.stem}.{STORE_NAME}"))

    @property
    def is_begun(self) -> bool:
        return self.store is not None and os.path.exists(self.store)  # noqa: PTH110 (never raises)

    @property
    def is_embedded(self) -> bool:
        return isinstance(self.data, Bank) or not self.data.is_dir()

    def read(self, images: Path | None) -> tuple[Collection, Bank | None]:
        """`images` is the folder from which an embedding file's `pool_names` start; by default the file's own."""
        if isinstance(self.data, Path) and not self.is_embedded:
            if images:
                raise InputError("`images` (--images) is for an embedding file. A folder is its own.")
            return Collection.of_folder(self.data), None
        bank = usable_data(BankSettings(data=self.data))
        assert isinstance(bank, Bank)
        return Collection.of_bank(bank, images or (self.data.parent if isinstance(self.data, Path) else None)), bank
