"""The names of a report's files and LaTeX labels, such as `accuracy_residual_noise-rate-0p2_3fa9c1`.

A paper includes a table by its name, so the name follows from the table's own conditions: some of them in words, and a
digest of them all. They are read from its first row, which stays the first when rows, data sets or seeds are added.
"""

import contextlib
import hashlib
import itertools
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from apl_bench.analysis.tasks import dotted
from apl_bench.results.csv_io import read_results
from apl_bench.results.records import Manifest, results_files
from apl_gym.errors import InputError

_FACTS = (
    *("data", "learner", "backbone", "preset", "schedule", "self_training"),
    *("split", "evaluated_on", "pool_family", "pool_share", "balanced"),
)
_NOT_AMONG_THE_SETTINGS = {"learner", "preset", "device"}  # the first two are facts
_GRID_VALUE = re.compile(r"([^\s=]+)=(.*?)(?=, [^\s=]+=|\Z)")
_TOLD_FIRST = ("noise_rate", "long_tail", "junk", "near_copies", "misleading_names", "backbone", "rounds", "query_size")
_MAX_WORD_LENGTH, _MAX_WORDS_LENGTH, _DIGEST_LENGTH = 32, 72, 6

Run = tuple[Any, ...]


@dataclass
class _Part:
    """One condition of one results file: the facts of its first row, its runs in order, and the finished ones."""

    facts: Mapping[str, Any]
    runs: list[Run] = field(default_factory=list)
    finished: set[Run] = field(default_factory=set)

    def continues(self, earlier: Self) -> bool:
        """Return whether this is the earlier table with more runs, or with its failed ones mended."""
        if _conditions(earlier.facts) == _conditions(self.facts):
            return earlier.finished.issubset(self.runs)
        # The same runs may have come with another first row.
        return earlier.facts.get("condition") == self.facts.get("condition") and set(earlier.runs).issubset(self.runs)


def file_stems(latest: Path, without_manifest: Collection[Path]) -> dict[tuple[Path, str], str]:
    """Name each condition of a results file, and of the files that came before it in its folder.

    Conditions cannot tell apart two tables in which only the code, or the images, behind a row differ. The earlier
    then keeps its name, and the digest of the later also covers its first runs. A warning gives both names.

    Args:
        latest: The results file.
        without_manifest: The files that the JSON file beside them does not describe.

    Returns:
        What follows the kind in a file's name, by results file and condition. A part shares its name only with an
        earlier one of which it has every finished run.
    """
    paths = results_files(latest.parent, ".csv")
    stems: dict[tuple[Path, str], str] = {}
    named: dict[str, _Part] = {}
    displaced = {}
    for path in reversed(paths[paths.index(latest) :] if latest in paths else [latest]):
        manifest = None if path in without_manifest else Manifest.read(path.with_suffix(".json"))
        earlier = dict(named)
        for condition, part in _parts(path, manifest, is_earlier=path != latest).items():
            continued = (stem for stem, old in earlier.items() if named[stem] is old and part.continues(old))
            stem = next(continued, None) or next(stem for stem in _candidates(part) if stem not in named)
            if path == latest and (plain := next(_candidates(part))) != stem and plain in named:
                displaced[plain] = stem
            stems[path, condition], named[stem] = stem, part
    if displaced:
        old, new = (", ".join(f"*_{stem}" for stem in some) for some in (displaced, displaced.values()))
        warnings.warn(
            f"The files {old} stay with earlier runs under the same conditions. Those of {latest.name} are {new}.",
            stacklevel=3,
        )
    return stems


def _parts(path: Path, manifest: Manifest | None, *, is_earlier: bool) -> dict[str, _Part]:
    parts: dict[str, _Part] = {}
    # A manifest also has the runs that are still to be played, in an order that does not depend on their timing.
    for cell in manifest.cells if manifest else ():
        runs = [(*cell.place[1:], cell.setup, seed) for seed in range(cell.seeds)]
        parts.setdefault(cell.place[0], _Part(cell.facts)).runs.extend(runs)
    with contextlib.suppress(InputError):  # a file that is reported has been read before, and any other names nothing
        for each in read_results(path) if is_earlier or not manifest else ():
            part = parts.setdefault(each.condition, _Part(vars(each)))
            run: Run = (each.data, each.agent, each.setup, each.seed)
            if not manifest:  # then nothing vouches for the setup, if there is one
                part.runs.append(run := (*run, each.round, str(each.accuracy)))
            if each.status == "finished":
                part.finished.add(run)
    return parts


def _conditions(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's conditions by name. A setting counts alike as a flag, in a file and as a value of a grid."""
    try:
        given = dotted(dict(json.loads(facts.get("settings", ""))))
    except (ValueError, TypeError):  # a file of one's own may lack the column
        given = {}
    settings = {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}
    if condition := facts.get("condition"):
        settings |= dict(_GRID_VALUE.findall(condition)) or {"": condition}
    known = {name: facts.get(name) or "" for name in _FACTS}
    return known | {"settings": {name: settings[name] for name in settings.keys() - _NOT_AMONG_THE_SETTINGS}}


def _candidates(part: _Part) -> Iterator[str]:
    """Yield names without end: first that of the conditions alone, and then with ever more of the runs."""
    conditions = _conditions(part.facts)
    settings, preset = conditions["settings"], conditions["preset"]
    order = sorted(settings, key=lambda name: (name not in _TOLD_FIRST, "." in name, name))
    phrases = [conditions["learner"].rpartition(":")[2], "" if preset in ("", "default") else f"{preset} preset"]
    phrases += [f"{name} {_spell(settings[name])}" for name in order]
    words = ""
    for word in filter(None, map(_slug, phrases)):
        if len(words) + len(word) <= _MAX_WORDS_LENGTH:
            words += f"{word}_"
    digest = hashlib.sha256(json.dumps(conditions, sort_keys=True).encode())
    for run in itertools.chain(part.runs, itertools.count()):
        yield words + digest.hexdigest()[:_DIGEST_LENGTH]
        digest.update(json.dumps(run).encode())


def _spell(value: str) -> str:
    if value in ("true", "false"):
        return "on" if value == "true" else "off"
    return re.split(r"[/\\](?=[^/\\]{4})", value)[-1]  # the end of a path, but all of ViT-B/32


def _slug(phrase: str) -> str:
    """Keep to small letters, digits and hyphens, which LaTeX and every file system take. 0.2 becomes 0p2."""
    plain = unicodedata.normalize("NFKD", phrase).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[^a-z\d]+", "-", re.sub(r"(?<=\d)\.(?=\d)", "p", plain))[:_MAX_WORD_LENGTH].strip("-")
