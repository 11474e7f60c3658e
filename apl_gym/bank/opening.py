"""From the `data` keyword to a bank."""

import dataclasses
import warnings

from apl_gym.bank.bank import Bank
from apl_gym.bank.files import load_bank
from apl_gym.bank.in_memory import checked
from apl_gym.bank.origin import backbone_name, check_origin
from apl_gym.bank.screening import Screened, fault_list, screen
from apl_gym.bank.settings import BankSettings, ViewSettings
from apl_gym.bank.subsets import cut_down
from apl_gym.data.finding import find_data
from apl_gym.data.limits import check_class_count
from apl_gym.data.source import Source
from apl_gym.errors import InputError


def open_bank(settings: BankSettings) -> Bank:
    """The bank that the settings ask for. Images are embedded first, unless the cache has them."""
    return embed_data(usable_data(settings), settings)


def usable_data(settings: BankSettings) -> Bank | Screened:
    """The data before any embedding, with a warning for everything that the user should know."""
    found = inspect_data(settings, download=True)
    if isinstance(found, Screened):
        check_usable(found)
        if found.unreadable:
            warnings.warn(f"Unreadable images are left out:{fault_list(found.unreadable, 10)}", stacklevel=2)
    elif settings.view_recipe != ViewSettings():
        warnings.warn(f"view_recipe has no effect on {found.name}, which is embedded already.", stacklevel=2)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found


def inspect_data(settings: BankSettings, *, download: bool) -> Bank | Screened:
    """A ready bank, or the images for one: all that can be known without a model."""
    if isinstance(settings.data, Bank):
        return cut_down(checked(settings.data), settings)
    found = find_data(settings.data, settings.data_root, download=download)
    return screen(found, settings) if isinstance(found, Source) else cut_down(load_bank(found), settings)


def check_usable(images: Screened) -> None:
    if "pool" not in images.parts or "test" not in images.parts:
        raise InputError(
            f"{images.source.root} has too few readable images for both a pool and a test set. "
            "Without a given split, a class needs two images to have one in each."
        )
    check_class_count(len(images.source.class_names))


def embed_data(found: Bank | Screened, settings: BankSettings) -> Bank:
    # A ready bank needs no model, and so none of the libraries that these two modules import.
    if isinstance(found, Screened):
        from apl_gym.bank.building import build_bank

        return build_bank(found, settings)
    if settings.template in (None, found.template):
        return found
    name = backbone_name(found, settings.backbone)
    if name is None:
        raise InputError(f"{found.name} does not name its backbone, so another template needs `backbone` too.")
    from apl_gym.bank.vectors import open_vectors

    with open_vectors(name, settings) as vectors:
        check_origin(found, name, vectors.of_classes)
        text = vectors.of_classes(settings.template or "", found.class_names)
    if text.shape != found.text.shape:
        raise InputError(f"{name} gives {text.shape[1]} dimensions, but {found.name} has {found.text.shape[1]}.")
    return dataclasses.replace(found, text=text, template=settings.template)
