"""A task's classes: their names and descriptions, these as tokens, and the zero-shot classifier."""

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
from apl_gym.bank.bank import Bank, backbone_name, check_origin, name_notes
from apl_gym.config.env_settings import EnvSettings, Precision
from apl_gym.data.class_names import plain_names
from apl_gym.data.descriptions import class_descriptions, described_name
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.utils.devices import dot_rows

# Whatever touches the name stays with it: tokenizers split at spaces, but may merge punctuation.
_TEMPLATE = re.compile(r"(?P<before>.*?)(?P<left>\S*)\{\}(?P<right>\S*?)(?P<after>(?:\s.*?)?)(?P<stop>\.?\s*)", re.S)
_ANY_WORD = "a"


@dataclass(frozen=True, kw_only=True, eq=False)
class Classes:
    """The K classes of a task. A learner has them as `self.pool.classes`, and `len()` gives K.

    Attributes:
        names: The class names, in the order of the logits.
        words: What stands for each name in a prompt: "annual crop" for "AnnualCrop" or "01.Annual crop".
        descriptions: Each class's descriptions, or None if none are used.
        have_meaning: False if the names are mere ids, such as "3" or "class 0", and have no descriptions.
        template: The zero-shot prompt, with "{}" for the class name.
        text: The bank's text embedding of each class, shape `(K, D)`. Copy it before you change it.
        logit_scale: The factor that turns cosines into logits.
        combine: How a class's descriptions are combined, as in `PromptSettings`.
        join: What stands between a name and its description, as in `PromptSettings`.
        backbone_name: The model that made the embeddings, if it is known.
        precision: The precision in which that model runs.
        origin: The classes' part of the bank, without any image or label, by which that model is recognised.
    """

    names: tuple[str, ...]
    words: tuple[str, ...]
    descriptions: tuple[tuple[str, ...], ...] | None
    have_meaning: bool
    template: str
    text: Tensor
    logit_scale: float
    combine: str
    join: str
    backbone_name: str | None
    precision: Precision
    origin: Bank = field(repr=False)

    @classmethod
    def of(cls, bank: Bank, settings: EnvSettings, device: torch.device) -> Self:
        """Take a bank's classes, with the descriptions and the backbone that the settings choose."""
        descriptions = chosen_descriptions(settings, bank.class_names)
        for note in name_notes(bank) if descriptions is None else ():
            warnings.warn(note, stacklevel=1)  # from one place, so that a series of tasks says it once
        return cls(
            names=tuple(bank.class_names),
            words=plain_names(bank.class_names),
            descriptions=descriptions,
            have_meaning=descriptions is not None or not bank.has_meaningless_names,
            template=bank.template or DEFAULT_TEMPLATE,
            text=torch.tensor(bank.text, dtype=torch.float32, device=device),
            logit_scale=bank.logit_scale,
            combine=settings.prompt.combine,
            join=settings.prompt.join,
            backbone_name=backbone_name(bank, settings.backbone),
            precision=settings.precision,
            origin=Bank(
                pool=np.zeros((0, bank.text.shape[1])),
                text=bank.text,
                class_names=bank.class_names,
                backbone=bank.backbone,
                weights_digest=bank.weights_digest,
                template=bank.template,
                pixel_scale=bank.pixel_scale,
            ),
        )

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def backbone(self) -> Backbone:
        """The model, loaded on first use and checked against the bank. Only prompts and descriptions need it."""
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
            self.origin,
            backbone.name,
            backbone.identity.weights,
            lambda template, names: backbone.encode_text([template.replace("{}", name) for name in names]).numpy(),
        )
        return backbone

    @property
    def weights_digest(self) -> str | None:
        """The digest of the model's weights: the bank's, or else that of the text encoder, if one is in use."""
        is_used = self.descriptions is not None or "backbone" in vars(self)
        return self.origin.weights_digest or (self.backbone.identity.weights if is_used else None)

    @cached_property
    def zero_shot(self) -> "TextClassifier":
        """The zero-shot classifier. Its `logits(features)` maps embeddings `(n, D)` to logits `(n, K)`.

        If the names have no meaning, every logit is 0, so that nothing leans on them.
        """
        return self.by_texts if self.have_meaning else TextClassifier(self.text, [1] * len(self), 0.0)

    @cached_property
    def by_texts(self) -> "TextClassifier":
        """The classifier that the names and descriptions give, whether or not they mean anything."""
        if self.descriptions is None:
            return TextClassifier(self.text, [1] * len(self), self.logit_scale)
        tower = self.backbone.text_tower
        texts = ClassTexts(tower, self.template, self.words, self.descriptions, self.join)
        embeddings = tower(tower.prepare(texts.plain_prompts()))
        return TextClassifier(embeddings, texts.counts, self.logit_scale, self.combine)


def chosen_descriptions(settings: EnvSettings, names: Sequence[str]) -> tuple[tuple[str, ...], ...] | None:
    """Return the descriptions that the settings choose for these classes, or None if they choose none."""
    if settings.descriptions is None:
        return None
    try:
        return class_descriptions(settings.descriptions, names)
    except InputError as error:
        if settings.preset != "paper":
            raise
        raise InputError(f"{error} The paper preset uses descriptions, unless `descriptions` is None.") from None


class TextClassifier:
    """Classifies image embeddings by their cosines with one or more text embeddings for each class.

    Args:
        embeddings: Raw text embeddings `(texts, D)`, grouped by class: the first `counts[0]` are class 0's, and so on.
        counts: The number of texts of each class.
        scale: The logit scale.
        combine: How a class's texts are combined: "as" averages their logits, "ae" their embeddings, and
            "log_mean_exp" their probabilities.
    """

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
        """Return logits `(n, K)` for unit image embeddings `(n, D)`."""
        return text_logits(features, self.weights, self.log_shares)

    __call__ = logits  # training takes any function from embeddings to logits


def text_logits(features: Tensor, weights: Tensor, log_shares: Tensor | None) -> Tensor:
    """Return logits `(n, K)` from a `TextClassifier`'s `weights` and `log_shares`."""
    logits = dot_rows(features, weights)
    if log_shares is None:
        return logits
    return (logits.unflatten(-1, log_shares.shape) + log_shares).logsumexp(dim=-1)  # eq. 15–16


class _Split(NamedTuple):
    """Each text's tokens are `before`, its head, `after` and its tail."""

    before: list[int]
    heads: list[list[int]]
    after: list[int]
    tails: list[list[int]]


class ClassTexts:
    """The classes' texts as tokens, split into the template's words, which can be learned, and the fixed rest.

    A class has a text for each of its descriptions, or one with its name alone. Texts are tokenised as whole sentences
    and only then split, since a word's tokens can depend on its neighbours.

    Attributes:
        before: The tokens of the template's words before the class name.
        after: Those after it.
        counts: The number of texts of each class.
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
        self._encode, self._max_symbols = tower.vocabulary.encode, tower.max_symbols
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
        """Return each text's tokens, with the template's own words."""
        return self.prompts([(self.before, self.after)] * len(self._texts))

    def prompts(self, surroundings: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[list[int]]:
        """Return each text's symbols, with the given ones in place of the template's words.

        `surroundings` has a pair (before, after) for each text. The order is: before, the class name, after, the
        description, the full stop. A text that is too long is cut short, with a warning.
        """
        prompts, shortened = [], []
        for index, (text, (before, after)) in enumerate(zip(self._texts, surroundings, strict=True)):
            split = self._split(*self._words_for(before, after))
            head, tail = split.heads[index], split.tails[index]
            room = self._max_symbols - len(before) - len(after)
            if room < 1:
                raise InputError(
                    f"A context of {len(before) + len(after)} vectors leaves no room for a class name: the text tower "
                    f"reads {self._max_symbols} tokens."
                )
            if len(head) + len(tail) > room:
                shortened.append("".join(text))
            prompts.append([*before, *head[:room], *after, *tail[: max(0, room - len(head))]])
        if shortened:
            warnings.warn(
                f"{len(shortened)} class texts are longer than the text tower's {self._max_symbols} tokens, and "
                f"were cut short. The first begins {shortened[0][:60]!r}.",
                stacklevel=2,
            )
        return prompts

    def _words_for(self, before: Sequence[int], after: Sequence[int]) -> tuple[str, str]:
        """Choose the words to tokenise in place of these symbols: the template's, or any where it has none."""
        first, last = self._words
        if bool(before) != bool(self.before):
            first = f"{_ANY_WORD} " if before else ""
        if bool(after) != bool(self.after):
            last = f" {_ANY_WORD}" if after else ""
        return first, last

    def _split(self, first: str, last: str) -> _Split:
        if (first, last) not in self._splits:
            sentences = [self._encode(first + name + last + ending) for name, ending in self._texts]
            before = _common_prefix(self._encode(first.rstrip()), *sentences)
            name_ends = [
                max(len(before), len(_common_prefix(self._encode(first + name), sentence)))
                for (name, _), sentence in zip(self._texts, sentences, strict=True)
            ]
            rests = [sentence[end:] for sentence, end in zip(sentences, name_ends, strict=True)]
            after = _common_prefix(self._encode(first + self._texts[0][0] + last)[name_ends[0] :], *rests)
            heads = [sentence[len(before) : end] for sentence, end in zip(sentences, name_ends, strict=True)]
            self._splits[first, last] = _Split(before, heads, after, [rest[len(after) :] for rest in rests])
        return self._splits[first, last]


def _common_prefix(*sequences: Sequence[int]) -> list[int]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
