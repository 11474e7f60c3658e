"""Visual descriptions of classes, from the shipped, model-written sets or a user's own.

A file may spell the classes differently from the data set, so its keys are matched to the class names.
"""

import difflib
import json
import re
import reprlib
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apl_gym.data.class_names import plain_names
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.text import first_few, folded, read_text, reading

BUILTIN = "builtin"
FORMAT_VERSION = 1
SHIPPED_FOLDER = Path(__file__).with_name("described")
MAX_LISTED_CLASSES = 20

DescriptionSource = str | Path | Mapping[str, str | Sequence[str]]
_Table = dict[str, tuple[str, ...]]
_Forms = Callable[[str], set[Hashable]]

_EXPECTED_SHAPE = '{"class name": ["description", ...], ...}'

# A sentence's capital goes; that of "V-shaped" or "LED" stays.
_CAPITALISED = re.compile(r"[A-Z][a-z]|A ")
_SUBJECT = re.compile(r"^(?:which|that|it|they)\s+", re.IGNORECASE)
_ADVERB = r"(?:(?:often|usually|typically|sometimes|mostly|generally|commonly|always|also)\s+)?"
_VERB = re.compile(
    _ADVERB + r"(?:is|are|has|have|can|may|might|appears|comes|consists|contains|features|grows|includes|lacks|lives"
    r"|looks|resembles|seems|shows|stands|wears)\s",
    re.IGNORECASE,
)
_PREPOSITION = r"(?:as|at|by|for|from|in|into|like|near|of|on|to|with)"
_KIND = r"(?:type|kind|sort|breed|species|member|animal|mammal|bird|insect|dog|cat|plant|vehicle|car|aircraft|tool)"
# "covered in fur", "in a vase" and "a small dog" say what a thing is; other phrases name something that it has.
_COMPLEMENT = re.compile(
    _ADVERB + rf"(?:(?:\w{{3,}}ed|made|found|seen|worn|grown|full|similar)\s+{_PREPOSITION}\s|{_PREPOSITION}\s"
    rf"|an?\s+(?:[\w,-]+\s+){{0,3}}{_KIND}(?:$|,|\s+(?:{_PREPOSITION}|that|which)\s))",
    re.IGNORECASE,
)

# Runs of letters, runs of digits, and the marks that tell "C++" from "C", "A-" from "A" and "-1" from "1".
_WORD = re.compile(r"\d+|[^\W\d]+|(?<!\S)-(?=\d)|(?<=\w)-(?!\S)|[^\w\s\-\u2010-\u2015/\\.,:;?!'\u2019\"()\[\]]")
_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_YEAR = re.compile(r"(?:19|20)\d\d")
# Three letters must stay, since "TTS" is not the plural of "TT".
_PLURALS = ((r"(?<=[a-z]{3})s$", ""), (r"(?<=[sxzho])es$", ""), (r"(?<=[a-z]{2})ies$", "y"))


@dataclass
class Matches:
    """The result of `match_names`. A name that is in neither dict fits no key."""

    keys: dict[str, str] = field(default_factory=dict)
    ambiguous: dict[str, list[str]] = field(default_factory=dict)
    """The keys that fit a name, where there are several, or where they fit another name as well."""
    guessed: list[str] = field(default_factory=list)
    """Names in `keys` whose key could mean something else, as "glasses" does beside "glass"."""


def shipped_sets() -> tuple[str, ...]:
    """Return the names of the description sets that come with the package."""
    return tuple(sorted(path.stem for path in SHIPPED_FOLDER.glob("*.json")))


def class_descriptions(source: DescriptionSource, class_names: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """Return the descriptions of each class, in the order of `class_names`.

    Names and keys are paired one to one, and may be spelt differently. Spare entries and blank descriptions are
    ignored.

    Args:
        source: "builtin" (the shipped set that covers the most of these classes), a shipped set's name, the path of a
            JSON file of `{class name: [descriptions]}`, or such a mapping. A single string counts as a list of one.
            An empty list stands for the name alone.
        class_names: The classes to describe.

    Raises:
        InputError: If the source cannot be read, or a class has no entry or no clear one.
    """
    origin, table = _load(source, class_names)
    spellings = {folded(name): name for name in class_names}
    matches = _match_classes(class_names, table)
    if matches.ambiguous:
        unclear = [
            f"{spellings[name]!r} fits {' and '.join(map(repr, keys))}" for name, keys in matches.ambiguous.items()
        ]
        raise InputError(
            f"{origin} does not make clear which entry is for which class: {first_few(unclear, separator='; ')}. "
            "Give each of these classes an entry under its own name."
        )
    if len(matches.keys) < len(spellings):
        raise _missing_classes(origin, class_names, table, matches)
    if matches.guessed:
        guesses = [f"{matches.keys[name]!r} for {spellings[name]!r}" for name in matches.guessed]
        warnings.warn(
            f"{origin} spells some classes differently. Taking {first_few(guesses, MAX_LISTED_CLASSES)}.", stacklevel=2
        )
    return tuple(table[matches.keys[folded(name)]] for name in class_names)


def described_name(name: str, description: str, join: str = "fitting") -> str:
    """Join a name and its description into one phrase, to which the caller adds the full stop.

    The "fitting" join is ", which is" or ", which has", and a description that brings its own verb ("is striped",
    "often has spots") keeps it. The "literal" join is PCB's: ", which is/has ", and the description as written.
    """
    if join == "literal" and description:
        return f"{name}, which is/has {description}"
    phrase = " ".join(description.split()).rstrip(". ")
    if not phrase:
        return name
    if _CAPITALISED.match(phrase):
        phrase = phrase[0].lower() + phrase[1:]
    phrase, had_subject = _SUBJECT.subn("", phrase)
    if had_subject or _VERB.match(phrase):
        return f"{name}, which {phrase}"
    return f"{name}, which {'is' if _COMPLEMENT.match(phrase) else 'has'} {phrase}"


def match_names(names: Iterable[str], keys: Iterable[str]) -> Matches:
    """Pair class names with keys, one to one, by the strictest rule that applies.

    Both are taken and returned as `folded` gives them.
    """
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


def _match_classes(class_names: Sequence[str], table: _Table) -> Matches:
    """Match the names as they are spelt, and those that then have no entry by their plain words."""
    names = list(map(folded, class_names))
    matches = match_names(names, table)
    words = dict(zip(map(folded, plain_names(class_names)), names, strict=True))
    settled = {*matches.keys, *matches.ambiguous}
    waiting = [each for each, name in words.items() if each != name and name not in settled]
    more = match_names(waiting, table.keys() - matches.keys.values())
    matches.keys |= {words[each]: key for each, key in more.keys.items()}
    matches.ambiguous |= {words[each]: keys for each, keys in more.ambiguous.items()}
    matches.guessed += [words[each] for each in more.guessed]
    return matches


def _load(source: DescriptionSource, class_names: Sequence[str]) -> tuple[str, _Table]:
    """Return what messages call the source, and its descriptions by `folded` name."""
    if isinstance(source, Mapping):
        origin = "The mapping of descriptions"
        return origin, _checked_table(source, origin)
    if not isinstance(source, str | Path):
        raise InputError(
            f"Descriptions must be {BUILTIN!r}, a shipped set's name, a JSON file's path or a mapping "
            f"{_EXPECTED_SHAPE}, not {reprlib.repr(source)}."
        )
    if isinstance(source, str):
        name = folded(source)
        if name == BUILTIN:
            name = _best_shipped_set(class_names)
        if name in shipped_sets():
            return f"The shipped description set {name!r}", _shipped_table(name)
        if re.fullmatch(r"[\w-]*", source) and not Path(source).is_file():
            raise unknown_name("description set", source, (BUILTIN, *shipped_sets()))
    return f"The descriptions file {source}", _read_json(Path(source).expanduser())


def _shipped_table(name: str) -> _Table:
    return _read_json(SHIPPED_FOLDER / f"{name}.json")


def _best_shipped_set(class_names: Sequence[str]) -> str:
    covered = {name: _coverage(_match_classes(class_names, _shipped_table(name))) for name in shipped_sets()}
    if not any(map(any, covered.values())):
        raise InputError(
            f"No shipped description set ({', '.join(shipped_sets())}) covers any of these classes: "
            f"{first_few([repr(name) for name in class_names])}. Give the path of a JSON file {_EXPECTED_SHAPE}."
        )
    return max(covered, key=covered.__getitem__)


def _coverage(matches: Matches) -> tuple[int, int]:
    """Count the classes that have an entry, and those that have it under their own spelling."""
    return len(matches.keys) + len(matches.ambiguous), sum(name == key for name, key in matches.keys.items())


def _read_json(path: Path) -> _Table:
    origin = f"The descriptions file {path}"
    with reading(path, "descriptions file"):
        decoded = read_text(path)
    if note := decoded.encoding_note(path, decoded.text.split('"')):
        warnings.warn(note, stacklevel=2)
    try:
        content = json.loads(decoded.text, object_pairs_hook=lambda pairs: _without_clashes(pairs, origin))
    except json.JSONDecodeError as error:
        raise InputError(f"{origin} is not valid JSON: {_json_fault(error)}.") from error
    except RecursionError as error:
        raise InputError(f"{origin} is nested too deeply to be {_EXPECTED_SHAPE}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{origin} must hold an object {_EXPECTED_SHAPE}, not {reprlib.repr(content)}.")
    # The shipped files' form, so that an edited copy of one works too. No class's entry is ever an object.
    if "format_version" in content and isinstance(content.get("descriptions"), dict):
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{origin} has format version {content['format_version']!r}; this apl-gym reads {FORMAT_VERSION}."
            )
        content = content["descriptions"]
    return _checked_table(content, origin)


def _json_fault(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"remove the comma before the {after[0]} on line {error.lineno}"
    return f"{error.msg} (line {error.lineno}, at {after[:20]!r})"


def _without_clashes(entries: Iterable[tuple[object, object]], origin: str) -> dict[str, object]:
    """Refuse two different entries for one class. It takes pairs, since a dict drops the first of two equal keys."""
    by_key: dict[str, tuple[str, object]] = {}
    for name, entry in entries:
        if not isinstance(name, str):
            raise InputError(f"{origin} must have class names as keys, not {name!r}.")
        key = folded(name)
        if key in by_key and by_key[key][1] != entry:
            raise InputError(f"{origin} has two entries for one class: {by_key[key][0]!r} and {name!r}. Merge them.")
        by_key[key] = name, entry
    return dict(by_key.values())


def _checked_table(entries: Mapping[str, object], origin: str) -> _Table:
    return {
        folded(name): _checked_entry(name, entry, origin)
        for name, entry in _without_clashes(entries.items(), origin).items()
    }


def _checked_entry(name: str, entry: object, origin: str) -> tuple[str, ...]:
    texts = [entry] if isinstance(entry, str) else entry
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"{origin} has {reprlib.repr(entry)} for {name!r}, where a string or a list of strings belongs: "
            f"{_EXPECTED_SHAPE}."
        )
    return tuple(" ".join(unicodedata.normalize("NFC", text).split()) for text in texts if text.strip())


def _missing_classes(origin: str, class_names: Sequence[str], table: _Table, matches: Matches) -> InputError:
    missing = [name for name in class_names if folded(name) not in matches.keys]
    spare_keys = table.keys() - matches.keys.values()
    entries = [repr(name) for name in missing]
    for index, name in enumerate(missing[:MAX_LISTED_CLASSES]):
        if nearest := difflib.get_close_matches(folded(name), spare_keys, n=1):
            entries[index] += f" (nearest entry: {nearest[0]!r})"
    return InputError(
        f"{origin} has no entry for {len(missing)} of {len(class_names)} classes: "
        f"{first_few(entries, MAX_LISTED_CLASSES)}. Every class needs one; an empty list, [], means the name alone."
    )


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
    """Join words, keeping only the gaps between digits: "1.5" is not "15"."""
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
