"""A template, class names and descriptions as tokens, split into what may be learned and what is fixed."""

import re
import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from apl_gym.backbones.tower import TextTower
from apl_gym.data.descriptions import described_name
from apl_gym.errors import InputError

# Whatever touches the name stays with it: tokenizers split at spaces, but may merge punctuation.
_TEMPLATE = re.compile(r"(?P<before>.*?)(?P<left>\S*)\{\}(?P<right>\S*?)(?P<after>(?:\s.*?)?)(?P<stop>\.?\s*)", re.S)
_ANY_WORD = "a"


class _Split(NamedTuple):
    """Each text's tokens are `before`, its head, `after` and its tail."""

    before: list[int]
    heads: list[list[int]]
    after: list[int]
    tails: list[list[int]]


class Wording:
    """A class has a text for each of its descriptions, or one with its name alone.

    Texts are tokenised as whole sentences and only then split, since a word's tokens can depend on its neighbours.

    Attributes:
        before, after: the tokens of the template's words on either side of the class name.
        counts: how many texts each class has.
    """

    def __init__(
        self,
        tower: TextTower,
        template: str,
        names: Sequence[str],
        descriptions: Sequence[Sequence[str]] | None,
        join: str = "fitting",
    ) -> None:
        parts = _TEMPLATE.fullmatch(template)
        if parts is None or template.count("{}") != 1:
            raise InputError(f"The template {template!r} must have exactly one {{}}, for the class name.")
        self._encode, self._room = tower.vocabulary.encode, tower.room
        described = descriptions or [()] * len(names)
        self.counts = [max(1, len(some)) for some in described]
        self._texts = [
            (parts["left"] + name + parts["right"], described_name("", description, join) + parts["stop"])
            for name, some in zip(names, described, strict=True)
            for description in some or ("",)
        ]
        self._words = parts["before"], parts["after"]
        self._splits: dict[tuple[str, str], _Split] = {}
        self.before, _, self.after, _ = self._split(*self._words)

    def plain_prompts(self) -> list[list[int]]:
        """The texts with the template's own words."""
        return self.prompts([(self.before, self.after)] * len(self._texts))

    def prompts(self, surroundings: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[list[int]]:
        """For each text: the symbols before, the name, the symbols after, the description and the full stop."""
        prompts, shortened = [], []
        for index, (text, (before, after)) in enumerate(zip(self._texts, surroundings, strict=True)):
            split = self._split(*self._words_for(before, after))
            head, tail = split.heads[index], split.tails[index]
            room = self._room - len(before) - len(after)
            if room < 1:
                raise InputError(
                    f"A context of {len(before) + len(after)} vectors leaves no room for a class name: the text tower "
                    f"reads {self._room} tokens."
                )
            if len(head) + len(tail) > room:
                shortened.append("".join(text))
            prompts.append([*before, *head[:room], *after, *tail[: max(0, room - len(head))]])
        if shortened:
            warnings.warn(
                f"{len(shortened)} class texts are longer than the text tower's {self._room} tokens, and were cut "
                f"short. The first begins {shortened[0][:60]!r}.",
                stacklevel=2,
            )
        return prompts

    def _words_for(self, before: Sequence[int], after: Sequence[int]) -> tuple[str, str]:
        """What the tokenizer reads in place of these symbols: the template's words, or any where it has none."""
        first, last = self._words
        if bool(before) != bool(self.before):
            first = f"{_ANY_WORD} " if before else ""
        if bool(after) != bool(self.after):
            last = f" {_ANY_WORD}" if after else ""
        return first, last

    def _split(self, first: str, last: str) -> _Split:
        if (first, last) not in self._splits:
            sentences = [self._encode(first + name + last + ending) for name, ending in self._texts]
            before = _shared_start(self._encode(first.rstrip()), *sentences)
            name_ends = [
                max(len(before), len(_shared_start(self._encode(first + name), sentence)))
                for (name, _), sentence in zip(self._texts, sentences, strict=True)
            ]
            rests = [sentence[end:] for sentence, end in zip(sentences, name_ends, strict=True)]
            after = _shared_start(self._encode(first + self._texts[0][0] + last)[name_ends[0] :], *rests)
            heads = [sentence[len(before) : end] for sentence, end in zip(sentences, name_ends, strict=True)]
            self._splits[first, last] = _Split(before, heads, after, [rest[len(after) :] for rest in rests])
        return self._splits[first, last]


def _shared_start(*sequences: Sequence[int]) -> list[int]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
