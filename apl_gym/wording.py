"""A template, class names and descriptions as tokens, split into what may be learned and what is fixed."""

import re
import warnings
from collections.abc import Sequence

from apl_gym.backbones.tower import TextTower
from apl_gym.data.descriptions import described_name
from apl_gym.errors import InputError

# Whatever touches the name stays with it: tokenizers split at spaces, but may merge punctuation.
_TEMPLATE = re.compile(r"(?P<before>.*?)(?P<left>\S*)\{\}(?P<right>\S*?)(?P<after>(?:\s.*?)?)(?P<stop>\.?)\s*", re.S)


class Wording:
    """A class has a text for each of its descriptions, or one with its name alone."""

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
        self._encode, self._room, self._stop = tower.vocabulary.encode, tower.room, parts["stop"]
        self.before, self.after = self._encode(parts["before"]), self._encode(parts["after"])
        described = descriptions or [()] * len(names)
        self.counts = [max(1, len(some)) for some in described]
        self._texts = [
            (parts["left"] + name + parts["right"], described_name("", description, join))
            for name, some in zip(names, described, strict=True)
            for description in some or ("",)
        ]

    def plain_prompts(self) -> list[list[int]]:
        """The texts with the template's own words."""
        return self.prompts([(self.before, self.after)] * len(self._texts))

    def prompts(self, surroundings: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[list[int]]:
        """For each text: the symbols before, the name, the symbols after, the description and the full stop."""
        prompts, shortened = [], []
        for (name, description), (before, after) in zip(self._texts, surroundings, strict=True):
            ending = description + self._stop
            head, tail = (self._encode(name), self._encode(ending)) if after else (self._encode(name + ending), [])
            room = self._room - len(before) - len(after)
            if room < 1:
                raise InputError(
                    f"A context of {len(before) + len(after)} vectors leaves no room for a class name: the text tower "
                    f"reads {self._room} tokens."
                )
            if len(head) + len(tail) > room:
                shortened.append(name + description)
            prompts.append([*before, *head[:room], *after, *tail[: max(0, room - len(head))]])
        if shortened:
            warnings.warn(
                f"{len(shortened)} class texts are longer than the text tower's {self._room} tokens, and were cut "
                f"short. The first begins {shortened[0][:60]!r}.",
                stacklevel=2,
            )
        return prompts
