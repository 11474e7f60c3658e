"""What class names say to a model: their plain words, and whether they have any.

Only prompts use the plain words. Everything that a user reads keeps the names as they were given.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.utils.text import folded

NO_MEANING = (
    "The class names carry no meaning, so the classifier learns from the labels alone. It needs fewer labels if you "
    "rename the classes in words, or describe them with `descriptions`. If the images show these very digits "
    "or letters, say so with `template` (--template), as in 'a photo of the digit {}.'."
)

_WORDNET_ID = r"n\d{8}"
_ID_WORD = (
    r"(?:class|classe|clase|klasse|cls|category|categ|label|lbl|type|kind|group|cluster|id|idx|index|no|item|object"
    r"|folder|set|sample|subject|person|product|sku|code|variant|species|breed|target|cat|sp|dir"
    r"|(?:new|untitled) ?folder)"
)
_THEN_WORDS = r"[ .:-]*+(?!(?:to|or)\b)(?=.*[^\W\d]|\d{3}-\d)"
# "001.Forest", "03 cat", "1. cat", "(1) cat", "class 1 cat" and "n02085620-Chihuahua", but not "1.5 litre".
_MARKED_PREFIX = re.compile(
    rf"(?:(?:{_WORDNET_ID}|0\d+|[Cc]lass ?\d+)(?:[ .]|[:)-](?!\d)|(?=[A-Z][a-z]))"
    rf"|[(\[]\d+[)\]]|\d+(?:[.:)]| - )(?!\d)){_THEN_WORDS}"
)
# "1 cat", "10-dog" and "c0 safe driving" look like "7 up" and "8-ball", so only the whole list can tell.
_BARE_PREFIX = re.compile(rf"[cC#]?(\d{{1,6}})(?: (?!-)|-(?!\d)|(?=[A-Z][a-z]{{2}})){_THEN_WORDS}")

# In a word's shape, A is a capital, a is a small letter, and s is itself: "iPhone" and "SUVs" have no gap.
_HUMP = re.compile(r"(?<=[Aas0][as])(?=A)|(?<=[A0])(?=A[as]{2}|Aa(?!$))|(?<=AA)(?=Aa$)")
_BEFORE_NUMBER = re.compile(r"(?<=[as]{3})(?=0)")
_SURNAME = re.compile(r"(?:Mac|De|Di|La|Le)[A-Z][a-z]+")
_CAPITALISED = re.compile(r"(?<![\w'’])[^\W\d_]{2,}")
_RARE = 0.1  # in a list with fewer humps than this, those beside spaces are brands: "Chevrolet TrailBlazer SS"

_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
_ID = re.compile(
    rf"[(\[#]?(?:{_NUMBER.pattern}|[a-z])[)\].]?|{_WORDNET_ID}|/[mg]/\w+( \w+)?|(?=.*\d)[\da-f]{{8}}[\da-f-]*"
    rf"|{_ID_WORD}(?:[ .:#(-]*\d+\)?|[ .:#-]+(?:[a-z]\d*|[ivx]+))|(?:new|untitled) ?folder"
    r"|(?=[ivx])x{0,3}(?:i[vx]|v?i{0,3})"
)
_REST = ("other", "others", "unknown", "background", "misc")
_CODE = re.compile(r"([a-z]{1,2})[ .-]?(\d{1,9})")
_SHOWS_SYMBOLS = re.compile(r"\b(?:number|numeral|digit|letter|character|symbol|alphabet)s?\b", re.IGNORECASE)


def plain_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the words that stand for each class in a prompt: "annual crop" for "AnnualCrop" or "01.Annual crop".

    Give all the classes at once. A name stays as it is if it needs no change, or if it would become another's.
    """
    unnumbered = _without_prefixes(names)
    split = [re.sub(r"[^\W_]+", lambda word: _split_humps(word[0]), name) for name in unnumbered]
    if sum(map(str.__ne__, split, unnumbered)) < max(2, _RARE * len(names)):
        split = [name if " " in name else words for name, words in zip(unnumbered, split, strict=True)]
    plain = [
        name if words == name else _CAPITALISED.sub(lambda word: _lowered(word[0]), words)
        for name, words in zip(names, split, strict=True)
    ]
    while True:  # a name that is put back can meet yet another's words
        counts = Counter(map(folded, plain))
        apart = [name if counts[folded(words)] > 1 else words for name, words in zip(names, plain, strict=True)]
        if apart == plain:
            return tuple(plain)
        plain = apart


def names_mean_nothing(names: Sequence[str], template: str) -> bool:
    """Say whether all the names are mere ids, such as "3", "B", "class 0", "c1" or "n02085620".

    A template can give them sense: one that says "the digit {}", or a user's own "a Boeing {}" for numbers that do not
    simply count the classes.
    """
    # A task joins the names of merged classes with "or".
    keys = [part for words in plain_names(names) for part in folded(words).split(" or ")]
    if len(named := [key for key in keys if key not in _REST]) > 1:
        keys = named
    if _SHOWS_SYMBOLS.search(template) and not any(re.fullmatch(_WORDNET_ID, key) for key in keys):
        return False
    if template != DEFAULT_TEMPLATE and all(key.isdecimal() and len(key) < 10 for key in keys):
        return _counts(list(map(int, keys)))
    codes = [code for key in keys if (code := _CODE.fullmatch(key))]
    is_series = len(codes) == len(keys) and len({code[1] for code in codes}) == 1
    if is_series and (_counts([int(code[2]) for code in codes]) or any(code[2].startswith("0") for code in codes)):
        return True
    return all(map(_ID.fullmatch, keys))


def _without_prefixes(names: Sequence[str]) -> list[str]:
    bare = [match for name in names if (match := _BARE_PREFIX.match(name))]
    numbers = [match[1] for match in bare]
    is_padded = len(set(map(len, numbers))) == 1 and any(re.match(r"0\d", number) for number in numbers)
    # "1 finger" and "2 fingers" count fingers, not classes.
    units = {re.sub(r"e?s?$", "", re.split(r"[ -]", folded(match.string[match.end() :]))[0]) for match in bare}
    is_numbered = 2 * len(bare) > len(names) and (is_padded or (len(units) > 1 and _counts(list(map(int, numbers)))))
    prefixes = (_MARKED_PREFIX.match(name) or (is_numbered and _BARE_PREFIX.match(name)) for name in names)
    return [name[prefix.end() :] if prefix else name for name, prefix in zip(names, prefixes, strict=True)]


def _counts(numbers: Sequence[int]) -> bool:
    """Say whether the numbers count from 0 or 1, with at most a few left out."""
    return len(set(numbers)) == len(numbers) and min(numbers) <= 1 and max(numbers) <= 1.25 * len(numbers)


def _split_humps(word: str) -> str:
    shape = "".join("A" if c.isupper() else "0" if c.isdigit() else "s" if c == "s" else "a" for c in word)
    humps = [hump.start() for hump in _HUMP.finditer(shape) if not word.endswith("Mc", 0, hump.start())]
    if not humps or _SURNAME.fullmatch(word):
        return word
    gaps = sorted({0, *humps, *(gap.start() for gap in _BEFORE_NUMBER.finditer(shape)), len(word)})
    return " ".join(word[start:stop] for start, stop in itertools.pairwise(gaps))


def _lowered(word: str) -> str:
    return word.lower() if word.istitle() else word
