"""How names are compared and shown."""

import unicodedata
from collections.abc import Sequence


def readable(name: str) -> str:
    """A class name as it goes into a prompt. macOS stores accents apart from their letters, so they are joined."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def folded(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return readable(name).casefold()


def first_few(items: Sequence[object], count: int = 5, separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - count:,} more" if len(items) > count else ""
    return separator.join(map(str, items[:count])) + more
