"""From the `data` keyword to a bank."""

import dataclasses
import warnings

from apl_gym.bank.bank import LABELS, VECTORS, Bank
from apl_gym.bank.checks import check_shapes, class_numbers
from apl_gym.bank.files import load_bank
from apl_gym.bank.screening import Screened, fault_list, screen
from apl_gym.bank.settings import BankSettings
from apl_gym.bank.subsets import cut_down
from apl_gym.data.finding import find_data
from apl_gym.data.limits import check_class_count
from apl_gym.data.source import Source
from apl_gym.errors import InputError


def open_bank(settings: BankSettings) -> Bank:
    """The bank that the settings ask for. Images are embedded first, unless the cache has them."""
    found = inspect_data(settings, download=True)
    if isinstance(found, Screened):
        check_usable(found)
        if found.unreadable:
            warnings.warn(f"Unreadable images are left out:{fault_list(found.unreadable, 10)}", stacklevel=2)
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return embed_data(found, settings)


def inspect_data(settings: BankSettings, *, download: bool) -> Bank | Screened:
    """A ready bank, or the images for one: all that can be known without a model."""
    if isinstance(settings.data, Bank):
        _check_made_by_hand(settings.data)
        return cut_down(settings.data, settings)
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
    if found.backbone is None:
        raise InputError(f"{found.name} does not name its backbone, so its classes cannot be given another template.")
    from apl_gym.bank.vectors import open_vectors

    with open_vectors(found.backbone, settings) as vectors:
        text = vectors.of_classes(settings.template or "", found.class_names)
    if text.shape != found.text.shape:
        raise InputError(
            f"{found.backbone} gives {text.shape[1]} dimensions, but {found.name} has {found.text.shape[1]}."
        )
    return dataclasses.replace(found, text=text, template=settings.template)


def _check_made_by_hand(bank: Bank) -> None:
    names = (*VECTORS, *LABELS, "pool_names")
    arrays = {name: getattr(bank, name) for name in names if getattr(bank, name) is not None}
    try:
        check_shapes({name: array.shape for name, array in arrays.items()} | {"class_names": (len(bank.class_names),)})
        labels = {name: array for name, array in arrays.items() if name in LABELS}
        if wrong := [name for name, array in labels.items() if array.dtype.kind not in "iu"]:
            raise InputError(f"{wrong[0]!r} must hold integers.")
        class_numbers(labels, bank.class_names, first_label=0)
    except InputError as error:
        raise InputError(f"Cannot use the bank {bank.name!r}. {error}") from None
