"""The vectors of a project's images, and of whichever classes it has at the moment.

From the answers that stand to an `Episode`. Each fit makes a new one, so undo needs no special case.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.torch
from torch import Tensor

from apl_gym.bank.bank import Bank, backbone_name, check_origin
from apl_gym.bank.build import open_vectors
from apl_gym.bank.cache import key_of
from apl_gym.bank.unlabelled import Collection
from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Pool, Samples
from apl_gym.core.self_training import Labelled
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.labelling.store import NO_CLASS, NONE_OF_THESE, SKIPPED, Answer, Database, Guesses
from apl_gym.learners.registry import make_learner
from apl_gym.utils.devices import choose_device
from apl_gym.utils.text import first_few, folded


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


_GUESSES = 10


@dataclass(frozen=True, eq=False)
class Fit:
    episode: Episode
    rows: np.ndarray  # the collection's row for each pool id, ascending
    examples: list[Answer]  # in the order of `episode.labelled`

    def ids(self, rows: Sequence[int]) -> np.ndarray:
        """The pool ids of those of these rows that are in the pool."""
        return np.flatnonzero(np.isin(self.rows, rows))


class Fitter:
    """Not for two threads at once. `basis` is a text that changes with the settings."""

    def __init__(self, embeddings: Embeddings, settings: EnvSettings, seed: int, basis: str, db: Database) -> None:
        self._embeddings, self._settings, self._seed, self._basis, self._db = embeddings, settings, seed, basis, db
        self._images = key_of("".join(embeddings.collection.names))
        self._latest: tuple[tuple[str, str], Fit] | None = None

    def fit(self, names: Sequence[str], answers: Sequence[Answer]) -> Fit:
        told = [(answer.image, answer.label) for answer in answers if answer.label != SKIPPED]
        keys = key_of(self._basis, self._seed, names), key_of(self._images, told)
        if self._latest is None or self._latest[0] != keys:
            fit = self._told(names, answers)
            if fit.examples:
                self._train(fit.episode, *keys)
            self._latest = keys, fit
        return self._latest[1]

    def _told(self, names: Sequence[str], answers: Sequence[Answer]) -> Fit:
        """The pool lacks what is none of the classes, so a learner that uses unlabelled images cannot use that."""
        row_of, numbers = self._embeddings.collection.rows, {name: number for number, name in enumerate(names)}
        belongs = np.ones(len(row_of), bool)
        belongs[rows_of(answers, row_of, NONE_OF_THESE)] = False
        rows = np.flatnonzero(belongs if belongs.any() else ~belongs)
        examples = [answer for answer in answers if answer.label not in NO_CLASS]
        pool = self._embeddings.pool(names, rows)
        rng = np.random.default_rng((self._seed, len(examples)))
        episode = Episode(pool, make_learner(pool.classes, self._settings), self._settings, rng)
        ids = np.searchsorted(rows, np.array([row_of[answer.image] for answer in examples], np.int64))
        episode.tell(Labelled(ids, np.array([numbers[answer.label] for answer in examples], np.int64)))
        return Fit(episode, rows, examples)

    def _train(self, episode: Episode, basis: str, examples: str) -> None:
        """A learner with a snapshot, such as `coop`, goes on from its last fit, also in another process."""
        saved = self._db.rows("SELECT examples, safetensors FROM snapshot WHERE basis = ?", basis)
        for fitted_to, content in saved:
            episode.restore(safetensors.torch.load(content))
            if fitted_to == examples:
                return
        if self._settings.self_training and getattr(episode.learner, "takes_pseudo_labels", True):
            if not saved:
                episode.fit()  # the teacher
            episode.self_train()
        episode.fit()
        if (snapshot := getattr(episode.learner, "snapshot", lambda: None)()) and self._db.is_writable:
            content = safetensors.torch.save({name: _portable(tensor) for name, tensor in snapshot.items()})
            self._db.rows("INSERT OR REPLACE INTO snapshot VALUES (1, ?, ?, ?)", basis, examples, content)


def rows_of(answers: Iterable[Answer], row_of: Mapping[str, int], *labels: str) -> list[int]:
    return [row_of[answer.image] for answer in answers if answer.label in labels]


def best_guesses(episode: Episode, samples: Samples) -> list[Guesses]:
    names = episode.pool.classes.names
    best = episode.logits(samples).softmax(dim=1).topk(min(_GUESSES, len(names)))
    return [
        tuple((names[number], share) for number, share in zip(numbers, shares, strict=True))
        for numbers, shares in zip(best.indices.cpu().tolist(), best.values.cpu().tolist(), strict=True)
    ]


def _portable(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().clone()
