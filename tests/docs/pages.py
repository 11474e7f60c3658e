"""Reads the code blocks of the README and of the pages under docs/.

A block is run unless the line above it is `<!-- not run: REASON -->`. One with `title="NAME"` is written to that file.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]

BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<excuse>.+) -->\n)?"
    r'```(?P<language>\w*)(?: title="(?P<file>.+)")?\n'
    r"(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    file: str | None
    excuse: str | None


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(**found.groupdict()) for found in BLOCK.finditer(read(page))]


def commands(script):
    """The words of each command of a shell block, without the variables set before it."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            words = shlex.split(command, comments=True)
            while words and re.match(r"\w+=", words[0]):
                del words[0]
            if words:
                yield words
