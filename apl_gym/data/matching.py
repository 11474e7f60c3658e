"""Pair class names with the keys of a table that may spell them differently."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from apl_gym.data.names import folded

# Runs of letters, runs of digits, and the marks that tell "C++" from "C", "A-" from "A" and "-1" from "1".
_WORD = re.compile(r"\d+|[^\W\d]+|(?<!\S)-(?=\d)|(?<=\w)-(?!\S)|[^\w\s\-\u2010-\u2015/\\.,:;?!'\u2019\"()\[\]]")
_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_YEAR = re.compile(r"(?:19|20)\d\d")
# Three letters must stay, since "TTS" is not the plural of "TT".
_PLURALS = ((r"(?<=[a-z]{3})s$", ""), (r"(?<=[sxzho])es$", ""), (r"(?<=[a-z]{2})ies$", "y"))


@dataclass
class Matches:
    """What was found for each class name. A name that is in neither dict fits no key."""

    keys: dict[str, str] = field(default_factory=dict)
    ambiguous: dict[str, list[str]] = field(default_factory=dict)
    """The keys that fit a name, where there are several, or where they fit another name as well."""
    guessed: list[str] = field(default_factory=list)
    """Names in `keys` whose key could mean something else, as "glasses" does beside "glass"."""


def match_names(names: Iterable[str], keys: Iterable[str]) -> Matches:
    """Pair names with keys, one to one, by the strictest rule that applies. Both are taken and given in folded form."""
    names, spare = list(dict.fromkeys(names)), set(keys)
    matches = Matches({name: name for name in names if name in spare})
    spare -= matches.keys.keys()
    for name_forms, key_forms, is_guess in _RULES:
        waiting = [name for name in names if name not in matches.keys and name not in matches.ambiguous]
        if not waiting:
            break
        names_by_form, keys_by_form = _by_form(names, name_forms), _by_form(spare, key_forms)
        for name in waiting:
            fitting = sorted({key for form in name_forms(name) for key in keys_by_form[form]})
            claimants = {other for key in fitting for form in key_forms(key) for other in names_by_form[form]}
            if len(fitting) == len(claimants) == 1:
                matches.keys[name] = fitting[0]
                spare.remove(fitting[0])
                if is_guess:
                    matches.guessed.append(name)
            elif fitting:
                matches.ambiguous[name] = fitting
    return matches


_Forms = Callable[[str], set[Hashable]]


def _by_form(names: Iterable[str], forms: _Forms) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for name in names:
        for form in forms(name) if _words(name) else ():
            groups[form].append(name)
    return groups


def _words(name: str) -> list[str]:
    unaccented = folded(_ACCENT.sub("", unicodedata.normalize("NFD", name)))
    return _WORD.findall(unaccented.replace("&", " and "))


def _joined(words: Iterable[str]) -> str:
    """Only a gap between digits counts: "1.5" is not "15"."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))


def _unpunctuated(name: str) -> set[Hashable]:
    return {_joined(_words(name))}


def _year_apart(name: str) -> set[Hashable]:
    words = _words(name)
    return {(*filter(_YEAR.fullmatch, words), _joined(word for word in words if not _YEAR.fullmatch(word)))}


def _alternatives(name: str) -> set[Hashable]:
    return {_joined(_words(part)) for part in name.split(" or ")}


def _singulars(name: str) -> set[Hashable]:
    text = " ".join(_words(name))
    return {_joined(form.split()) for form in (text, *(re.sub(*rule, text) for rule in _PLURALS))}


def _unordered(name: str) -> set[Hashable]:
    return {tuple(sorted(_words(name)))}


# The forms of a name, the forms of a key, and whether a shared form makes the pair only likely.
_RULES: tuple[tuple[_Forms, _Forms, bool], ...] = (
    (_unpunctuated, _unpunctuated, False),
    (_year_apart, _year_apart, False),
    (_unpunctuated, _alternatives, False),
    (_singulars, _singulars, True),
    (_unordered, _unordered, True),
    (_alternatives, _alternatives, True),
)
