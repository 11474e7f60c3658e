"""A data set as lists of image files, before anything is embedded."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from apl_gym.data.limits import check_class_count
from apl_gym.data.names import first_few, folded, readable
from apl_gym.data.splits import Images, plain_name, split_by_class
from apl_gym.errors import InputError

DEFAULT_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    root: Path
    class_names: tuple[str, ...]
    listed: Mapping[str, Images]  # by part, as the files say
    draw: Literal["nothing", "val", "val and test"] = "nothing"  # what is still to be drawn from the pool
    split: str = "given"
    template: str = DEFAULT_TEMPLATE
    skipped: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by reason
    notes: tuple[str, ...] = ()  # what the user should know before trusting a result

    def without(self, names: Collection[str]) -> Self:
        """As if these images had never been there: a class that had no others goes with them."""
        kept = {
            part: images.take(np.flatnonzero([name not in names for name in images.names]))
            for part, images in self.listed.items()
        }
        stays = np.ones(len(self.class_names), bool)
        for listed, value in ((self.listed, False), (kept, True)):
            for images in listed.values():
                stays[images.labels] = value
        numbers = np.cumsum(stays) - 1
        return replace(
            self,
            class_names=tuple(self.class_names[label] for label in np.flatnonzero(stays)),
            listed={part: Images(images.names, numbers[images.labels]) for part, images in kept.items()},
        )

    def parts(self) -> dict[str, Images]:
        """Those of pool, val and test that have images."""
        parts = dict(self.listed)
        if self.draw != "nothing":
            parts |= split_by_class(parts["pool"], with_test=self.draw == "val and test")
        return {part: parts[part] for part in ("pool", "val", "test") if parts.get(part)}


def own_source(
    path: Path,
    root: Path,
    entries: Mapping[str, Sequence[tuple[str, str]]],
    skipped: Mapping[str, Sequence[str]],
    notes: Sequence[str] = (),
) -> Source:
    """A user's data, from (image, class name) pairs by part."""
    class_names, numbers = _classes(Counter(label for pairs in entries.values() for _, label in pairs))
    listed = {
        part: Images.of(sorted(((name, numbers[label]) for name, label in pairs), key=_by_name))
        for part, pairs in entries.items()
        if pairs
    }
    if "pool" not in listed:
        raise InputError(f"{path} has {' and '.join(listed)} images, but none for training.")
    notes = list(notes)
    if "val" in listed and "test" not in listed:
        listed["test"] = listed.pop("val")
        notes.append("There is no test part, so the validation images serve as the test set.")
    if all(name.replace(".", "", 1).isdecimal() for name in class_names):
        notes.append("The class names are numbers. Prompts are made from them, so names in words will work better.")
    given = "test" in listed
    return Source(
        name=path.resolve().name if path.is_dir() else path.stem,
        root=root,
        class_names=class_names,
        listed=listed,
        draw="nothing" if given else "val and test",
        split="given" if given else "seeded",
        skipped={reason: names for reason, names in skipped.items() if names},
        notes=tuple(notes),
    )


def _by_name(pair: tuple[str, int]) -> tuple[str, str]:
    return plain_name(pair[0]), pair[0]


def _classes(spellings: Counter[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in alphabetical order, each by its commonest spelling, and the class number of every spelling."""
    commonest = {folded(name): readable(name) for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    check_class_count(len(commonest))
    # A folder's name that is not valid Unicode arrives with surrogates, which no tokenizer takes.
    if unusable := [
        repr(name) for name in spellings if not folded(name) or any("\ud800" <= c <= "\udfff" for c in name)
    ]:
        raise InputError(f"These class names are blank or not valid text: {first_few(unusable)}. Rename them.")
    numbers = {key: number for number, key in enumerate(sorted(commonest))}
    return tuple(commonest[key] for key in numbers), {name: numbers[folded(name)] for name in spellings}
