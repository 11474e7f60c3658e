"""How names are compared and shown."""

import re
import unicodedata
from collections.abc import Sequence

# Underscores, and the invisible characters that exports and pasting leave behind.
_GAPS = re.compile(r"[_\x00-\x1f\u200b\ufeff]")
# Control characters, and the stand-ins for a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def readable(name: str) -> str:
    """A class name as it goes into a prompt. macOS stores accents apart from their letters, so they are joined."""
    return " ".join(_GAPS.sub(" ", unicodedata.normalize("NFC", name)).split())


def folded(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return readable(unicodedata.normalize("NFKC", name)).casefold()


def loose(path: str) -> str:
    """A path as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", path).casefold()


def shown(path: str) -> str:
    """A file's name as one line of valid text. What cannot be printed is written as \\xNN."""
    return _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", path)


def first_few(items: Sequence[object], count: int = 5, separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - count:,} more" if len(items) > count else ""
    return separator.join(map(str, items[:count])) + more
