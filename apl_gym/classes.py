"""A task's classes: their words, the backbone that reads them, and the zero-shot classifier."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from apl_gym.backbones import canonical_name, load_backbone
from apl_gym.backbones.base import Backbone
from apl_gym.bank.bank import Bank
from apl_gym.classifier import TextClassifier
from apl_gym.data.descriptions import class_descriptions
from apl_gym.errors import InputError
from apl_gym.settings import EnvSettings
from apl_gym.wording import Wording

_PLAIN_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True, kw_only=True, eq=False)
class Classes:
    names: tuple[str, ...]
    descriptions: tuple[tuple[str, ...], ...] | None
    template: str
    text: Tensor  # (K, D) the bank's class embeddings
    logit_scale: float
    combine: str
    backbone_name: str | None
    precision: str

    @classmethod
    def of(cls, bank: Bank, settings: EnvSettings, device: torch.device) -> Self:
        return cls(
            names=tuple(bank.class_names),
            descriptions=_descriptions(bank, settings),
            template=bank.template or _PLAIN_TEMPLATE,
            text=torch.tensor(bank.text, dtype=torch.float32, device=device),
            logit_scale=bank.logit_scale,
            combine=settings.prompt.combine,
            backbone_name=_backbone_name(bank, settings.backbone),
            precision=settings.precision,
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
        return backbone

    @cached_property
    def zero_shot(self) -> TextClassifier:
        if self.descriptions is None:
            return TextClassifier(self.text, [1] * len(self), self.logit_scale)
        tower = self.backbone.text_tower
        wording = Wording(tower, self.template, self.names, self.descriptions)
        embeddings = tower(tower.prepare(wording.plain_prompts()))
        return TextClassifier(embeddings, wording.counts, self.logit_scale, self.combine)


def _descriptions(bank: Bank, settings: EnvSettings) -> tuple[tuple[str, ...], ...] | None:
    if settings.descriptions is None:
        return None
    try:
        return class_descriptions(settings.descriptions, bank.class_names)
    except InputError as error:
        if settings.preset != "paper":
            raise
        raise InputError(f"{error} The paper preset uses descriptions, unless `descriptions` is None.") from None


def _backbone_name(bank: Bank, asked: str | None) -> str | None:
    if asked is None or bank.backbone is None:
        return asked or bank.backbone
    names = canonical_name(asked), canonical_name(bank.backbone)
    # A folder may be a copy of the model that the bank names, for working offline.
    if names[0] != names[1] and not any(Path(name).is_absolute() for name in names):
        raise InputError(
            f"These embeddings were made with {bank.backbone!r}, so the backbone {asked!r} cannot be used with them. "
            "Leave `backbone` out, or embed the images again with `apl embed`."
        )
    return asked
