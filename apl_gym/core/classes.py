"""From text embeddings to class logits, with one text or several for each class.

A template, class names and descriptions as tokens, split into what may be learned and what is fixed.

A task's classes: their words, the backbone that reads them, and the zero-shot classifier.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.loading import load_backbone
from apl_gym.backbones.text_tower import TextTower
from apl_gym.bank.bank import Bank, backbone_name, check_origin
from apl_gym.config.env_settings import EnvSettings
from apl_gym.data.descriptions import class_descriptions, described_name
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.utils.devices import dot_rows


class TextClassifier:
    """`embeddings` are raw, and grouped by class: the first `counts[0]` are class 0's, and so on."""

    def __init__(self, embeddings: Tensor, counts: Sequence[int], scale: float, combine: str = "as") -> None:
        self.log_shares: Tensor | None = None
        if len(embeddings) == len(counts):
            self.weights = scale * normalize(embeddings, dim=-1)
            return
        table = pad_sequence(list(embeddings.split(list(counts))), batch_first=True)  # (K, most texts, D)
        sizes = torch.tensor(counts, device=table.device)[:, None]
        if combine == "ae":  # eq. 17–18
            self.weights = scale * normalize(table.sum(dim=1), dim=-1)
        elif combine == "as":  # the mean of logits is the logit of the mean unit vector
            self.weights = scale * normalize(table, dim=-1).sum(dim=1) / sizes
        else:
            self.weights = scale * normalize(table, dim=-1).flatten(0, 1)
            self.log_shares = ((torch.arange(table.shape[1], device=table.device) < sizes) / sizes).log()

    def logits(self, features: Tensor) -> Tensor:
        """(n, K) for unit image embeddings (n, D)."""
        return text_logits(features, self.weights, self.log_shares)

    __call__ = logits


def text_logits(features: Tensor, weights: Tensor, log_shares: Tensor | None) -> Tensor:
    logits = dot_rows(features, weights)
    if log_shares is None:
        return logits
    return (logits.unflatten(-1, log_shares.shape) + log_shares).logsumexp(dim=-1)  # eq. 15–16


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
        self._encode, self._room = tower.vocabulary.encode, tower.max_symbols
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


@dataclass(frozen=True, kw_only=True, eq=False)
class Classes:
    names: tuple[str, ...]
    descriptions: tuple[tuple[str, ...], ...] | None
    template: str
    text: Tensor  # (K, D) the bank's class embeddings
    logit_scale: float
    combine: str
    join: str
    backbone_name: str | None
    precision: str
    _origin: Bank = field(repr=False)  # the classes' part of the bank, without any image or label

    @classmethod
    def of(cls, bank: Bank, settings: EnvSettings, device: torch.device) -> Self:
        return cls(
            names=tuple(bank.class_names),
            descriptions=chosen_descriptions(settings, bank.class_names),
            template=bank.template or DEFAULT_TEMPLATE,
            text=torch.tensor(bank.text, dtype=torch.float32, device=device),
            logit_scale=bank.logit_scale,
            combine=settings.prompt.combine,
            join=settings.prompt.join,
            backbone_name=backbone_name(bank, settings.backbone),
            precision=settings.precision,
            _origin=Bank(
                pool=np.zeros((0, bank.text.shape[1])),
                text=bank.text,
                class_names=bank.class_names,
                backbone=bank.backbone,
                template=bank.template,
            ),
        )

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def backbone(self) -> Backbone:
        """Loaded on first use: without prompts and descriptions, nothing needs it."""
        if self.backbone_name is None:
            raise InputError(
                "Prompts and descriptions need the text tower, but the embeddings do not say which backbone made them. "
                "Name it with `backbone` (--backbone), or use `--learner residual` without descriptions."
            )
        backbone = load_backbone(self.backbone_name, str(self.text.device), self.precision)
        if backbone.dim != self.text.shape[1]:
            raise InputError(
                f"The backbone {backbone.name!r} gives {backbone.dim} dimensions, but the embeddings have "
                f"{self.text.shape[1]}, so another one made them."
            )
        check_origin(
            self._origin,
            backbone.name,
            lambda template, names: backbone.encode_text([template.replace("{}", name) for name in names]).numpy(),
        )
        return backbone

    @cached_property
    def zero_shot(self) -> TextClassifier:
        if self.descriptions is None:
            return TextClassifier(self.text, [1] * len(self), self.logit_scale)
        tower = self.backbone.text_tower
        wording = Wording(tower, self.template, self.names, self.descriptions, self.join)
        embeddings = tower(tower.prepare(wording.plain_prompts()))
        return TextClassifier(embeddings, wording.counts, self.logit_scale, self.combine)


def chosen_descriptions(settings: EnvSettings, names: Sequence[str]) -> tuple[tuple[str, ...], ...] | None:
    if settings.descriptions is None:
        return None
    try:
        return class_descriptions(settings.descriptions, names)
    except InputError as error:
        if settings.preset != "paper":
            raise
        raise InputError(f"{error} The paper preset uses descriptions, unless `descriptions` is None.") from None
