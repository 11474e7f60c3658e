"""From the `data` keyword to a bank."""

from apl_gym.bank.bank import Bank
from apl_gym.bank.files import load_bank
from apl_gym.bank.settings import BankSettings
from apl_gym.bank.subsets import cut_down
from apl_gym.errors import InputError


def open_bank(settings: BankSettings) -> Bank:
    """The bank that the settings ask for."""
    if settings.data is None:
        raise InputError("Say which data to use: data= takes a folder of images, a table or an embedding file (.npz).")
    return cut_down(settings.data if isinstance(settings.data, Bank) else load_bank(settings.data), settings)
