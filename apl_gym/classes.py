"""A task's classes: their words, the backbone that reads them, and the zero-shot classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from apl_gym.backbones import load_backbone
from apl_gym.backbones.base import Backbone
from apl_gym.bank.bank import Bank
from apl_gym.bank.origin import backbone_name, check_origin
from apl_gym.classifier import TextClassifier
from apl_gym.data.descriptions import class_descriptions
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.settings import EnvSettings
from apl_gym.wording import Wording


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
