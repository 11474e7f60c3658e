"""Junk, the images that belong to no class: its number among labels, and its name in tables and folders."""

import re

from apl_gym.utils.text import folded

JUNK = -1
"""The label of a pool image that belongs to no class, and the answer that asking about it gets."""
NONE_OF_THESE = "(none of these)"


def means_junk(label: str) -> bool:
    """Tell whether a label is `NONE_OF_THESE`, in any letter case, and with any brackets, spacing or punctuation."""
    return re.sub(r"\W", "", folded(label)) == "noneofthese"
