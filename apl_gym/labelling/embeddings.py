"""The vectors of a project's images, and of whichever classes it has at the moment."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from apl_gym.bank.bank import Bank
from apl_gym.bank.collection import Collection
from apl_gym.bank.origin import backbone_name, check_origin
from apl_gym.bank.vectors import open_vectors
from apl_gym.classes import Classes
from apl_gym.data.names import first_few, folded
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.hardware import choose_device
from apl_gym.pool import Pool
from apl_gym.settings import EnvSettings


class Embeddings:
    """`given` is the bank of an embedding file. A folder's images are embedded when a pool is first wanted."""

    def __init__(self, collection: Collection, given: Bank | None, settings: EnvSettings) -> None:
        self.collection, self._given, self._settings = collection, given, settings
        self.is_from_folder = given is None
        self._backbone = settings.backbone if given is None else backbone_name(given, settings.backbone)
        self._template = settings.template or (given.template if given else None)
        self._device = choose_device(settings.device)
        self._classes: Classes | None = None
        self._pool: Pool | None = None

    def classes(self, names: Sequence[str]) -> Classes:
        classes = self._classes
        if classes is None or classes.names != tuple(names):
            self._classes = classes = Classes.of(self._text_bank(tuple(names)), self._settings, self._device)
        return classes

    def pool(self, names: Sequence[str], rows: np.ndarray) -> Pool:
        """With id i for the collection's row `rows[i]`."""
        bank, bank_rows = self._images
        if self._pool is None or self._pool.classes.names != tuple(names):
            self._pool = Pool(bank, self.classes(names))
        return self._pool.reordered(bank_rows[rows])

    def features(self) -> np.ndarray:
        """By the collection's rows, as the bank holds them."""
        bank, bank_rows = self._images
        return bank.pool[bank_rows] if self._given else bank.pool

    @cached_property
    def _images(self) -> tuple[Bank, np.ndarray]:
        if self._given is not None:
            return self._given, np.array(self.collection.bank_rows())
        pool, views = self.collection.embedded(str(self._backbone), self._settings)
        bank = Bank(
            pool=pool,
            pool_views=views.get("pool_views"),
            pool_train_views=views.get("pool_train_views"),
            text=pool[:0],
            class_names=(),
        )
        return bank, np.arange(len(pool))

    def _text_bank(self, names: tuple[str, ...]) -> Bank:
        given, template = self._given, self._template or DEFAULT_TEMPLATE
        if given is None:
            with open_vectors(str(self._backbone), self._settings) as vectors:
                text, scale = vectors.of_classes(template, names), vectors.logit_scale()
            fields = {"backbone": self._backbone, "template": template, "logit_scale": scale}
            return Bank(pool=text[:0], text=text, class_names=names, **fields)  # type: ignore[arg-type]
        has_template = self._template == given.template
        known = dict(zip(map(folded, given.class_names), given.text, strict=True)) if has_template else {}
        if new := [name for name in names if folded(name) not in known]:
            known |= zip(map(folded, new), self._text_beside(given, template, new), strict=True)
        text = np.array([known[folded(name)] for name in names], np.float32)
        return dataclasses.replace(given, text=text, class_names=names, template=self._template)

    def _text_beside(self, given: Bank, template: str, names: list[str]) -> np.ndarray:
        if self._backbone is None:
            raise InputError(
                f"{given.name} has no class embedding for {first_few([repr(name) for name in names], 3)} in "
                f"{template!r}, and does not name the backbone that could make one. Give `backbone` (--backbone)."
            )
        with open_vectors(self._backbone, self._settings) as vectors:
            check_origin(given, self._backbone, vectors.of_classes)
            text = vectors.of_classes(template, names)
        if text.shape[1] != (dim := given.text.shape[1]):
            raise InputError(f"{self._backbone} gives {text.shape[1]} dimensions, but {given.name} has {dim}.")
        return text
