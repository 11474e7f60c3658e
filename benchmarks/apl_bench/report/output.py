"""Writing a report's files, in place of an earlier report's but of nothing else.

The page ends with a comment that lists the digests of the report's files, by which the next report knows them.
"""

import hashlib
import re
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

from apl_bench.results.records import writing
from apl_gym.utils.files import atomic_write, set_aside

PAGE = "index.html"
_NAME = r"[a-z\d_-]+\.(?:md|tex|pdf|html)"
_OLD_NAME = re.compile(r"[a-z\d-]+\.(?:md|tex|pdf)")  # such as 1-accuracy.tex, from before names held the conditions
_DIGESTS = re.compile(rb"<!-- written: (.*) -->\n\Z")
_CAPTION_FILES = re.compile(r"<code>([^<]*)</code></figcaption>")


def write_output(out: Path, page: str, files: Mapping[str, bytes]) -> None:
    """Write the page and its files, and delete those of the earlier report, so that no paper inputs a stale one.

    A file that no report wrote, or that has been edited since, is renamed to NAME-N.EXT with a warning. Files with an
    earlier release's names are left as they are, with a warning: a paper may include them, and no table succeeds them
    for certain.
    """
    files = {**files, PAGE: page.encode()}
    with writing(out):
        written, kept = _written_before(out), []
        old = sorted(name for name in written if _OLD_NAME.fullmatch(name) and (out / name).is_file())
        for name in sorted({*written, *files}.difference(old)):
            if not (path := out / name).is_file() or (content := _content(path)) == files.get(name):
                continue
            if name not in written or written[name] not in (None, _digest(content)):
                kept += set_aside(path)
            elif name not in files:
                path.unlink()
    if kept:
        names = ", ".join(path.name for path in kept)
        warnings.warn(f"Files in {out} were edited, or are not a report's. They are kept as {names}.", stacklevel=3)
    if old:
        warnings.warn(
            f"Files in {out} have an earlier release's names, and are no longer updated: "
            f"{textwrap.shorten(', '.join(old), 80, placeholder=' …')}. Put the names that {PAGE} shows under each "
            "table and figure into your paper, and delete these.",
            stacklevel=3,
        )
    digests = dict.fromkeys(old, "old") | {name: _digest(content) for name, content in files.items()}
    listed = " ".join(f"{name}={digest}" for name, digest in digests.items())
    files[PAGE] += f"<!-- written: {listed} -->\n".encode()
    for name, content in files.items():
        atomic_write(out / name, content)


def _written_before(out: Path) -> dict[str, str | None]:
    """Return the digests of the earlier report's files by name. A page of release 214020c only names them."""
    page = (out / PAGE).read_bytes() if (out / PAGE).is_file() else b""
    if listed := _DIGESTS.search(page):
        return dict(re.findall(rf"(?:^| )({_NAME})=(\w+)", listed[1].decode(errors="replace")))
    names = [name for each in _CAPTION_FILES.findall(page.decode(errors="replace")) for name in each.split(", ")]
    ours = [name for name in names if re.fullmatch(_NAME, name)]
    return dict.fromkeys([*ours, PAGE] if ours else [])


def _content(path: Path) -> bytes:
    return _DIGESTS.sub(b"", path.read_bytes()) if path.name == PAGE else path.read_bytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
