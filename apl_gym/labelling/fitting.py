"""Turn a project's answers into a fitted `Episode`, on the embeddings of its images and its current classes.

Every fit builds a new episode from the current answers, so undo needs no special case.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch

from apl_gym.bank.bank import Bank, backbone_name
from apl_gym.bank.cache import key_of
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.bank.vectors import EmbeddingCache, open_embedding_cache
from apl_gym.config.env_settings import REVISION, EnvSettings
from apl_gym.config.names import plugin_names
from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Pool, Samples
from apl_gym.core.self_training import Labelled
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import InputError
from apl_gym.labelling.settings import to_json
from apl_gym.labelling.store import NO_CLASS, SKIPPED, Answer, Database, Guesses, SnapshotTable
from apl_gym.learners.registry import make_learner
from apl_gym.utils.code_digest import digest_code
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_device
from apl_gym.utils.text import first_few, folded

_MAX_GUESSES = 10


class Embeddings:
    """The embeddings of a project's images and classes. A folder's images are embedded when they are first needed.

    Args:
        collection: The images.
        given: Their bank, if they came as embeddings.
        settings: They name the backbone, the template and the views.
    """

    def __init__(self, collection: ImageCollection, given: Bank | None, settings: EnvSettings) -> None:
        self.collection, self._given, self._settings = collection, given, settings
        self.is_from_folder = given is None
        self._backbone = settings.backbone if given is None else backbone_name(given, settings.backbone)
        self._template = settings.template or (given.template if given else None)
        self._device = choose_device(settings.device)
        self._classes: Classes | None = None
        self._origin = given  # every later embedding must come from the model that made the first
        self._pool: Pool | None = None

    def classes(self, names: Sequence[str]) -> Classes:
        """Embed class names. The latest result is reused while the names stay the same."""
        classes = self._classes
        if classes is None or classes.names != tuple(names):
            self._classes = classes = Classes.of(self._text_bank(tuple(names)), self._settings, self._device)
        return classes

    def pool(self, names: Sequence[str], rows: np.ndarray) -> Pool:
        """Make a pool of these classes whose id i is the collection's row `rows[i]`."""
        bank, bank_rows = self._images
        if self._pool is None or self._pool.classes.names != tuple(names):
            self._pool = Pool(bank, self.classes(names))
        return self._pool.reordered(bank_rows[rows])

    def features(self) -> np.ndarray:
        """Return the image embeddings by the collection's rows, shape `(N, D)`, as the bank holds them."""
        bank, bank_rows = self._images
        return bank.pool[bank_rows] if self._given else bank.pool

    @cached_property
    def _images(self) -> tuple[Bank, np.ndarray]:
        """A bank of the images, and its row for each of the collection's."""
        if self._given is not None:
            return self._given, np.array(self.collection.bank_rows())
        with self._open_cache() as vectors:
            pool, views = self.collection.embed(vectors, self._settings)
        bank = Bank(
            pool=pool,
            pool_views=views.get("pool_views"),
            pool_train_views=views.get("pool_train_views"),
            text=pool[:0],
            class_names=(),
        )
        return bank, np.arange(len(pool))

    @contextlib.contextmanager
    def _open_cache(self) -> Iterator[EmbeddingCache]:
        name, empty = str(self._backbone), np.zeros((0, 0))
        with open_embedding_cache(name, self._settings, self._origin) as vectors:
            self._origin = self._origin or Bank(
                pool=empty, text=empty, class_names=(), backbone=name, weights_digest=vectors.weights_digest
            )
            yield vectors

    def _text_bank(self, names: tuple[str, ...]) -> Bank:
        """Make a bank whose class embeddings are those of `names`, reusing those that came with the images."""
        given, template = self._given, self._template or DEFAULT_TEMPLATE
        if given is None:
            with self._open_cache() as vectors:
                text, scale = vectors.of_classes(template, names), vectors.logit_scale()
            return Bank(
                pool=text[:0],
                text=text,
                class_names=names,
                backbone=self._backbone,
                weights_digest=vectors.weights_digest,
                template=template,
                logit_scale=scale,
            )
        same_template = self._template == given.template
        known = dict(zip(map(folded, given.class_names), given.text, strict=True)) if same_template else {}
        if new := [name for name in names if folded(name) not in known]:
            known |= zip(map(folded, new), self._embed_new_classes(given, template, new), strict=True)
        text = np.array([known[folded(name)] for name in names], np.float32)
        return dataclasses.replace(given, text=text, class_names=names, template=self._template)

    def _embed_new_classes(self, given: Bank, template: str, names: list[str]) -> np.ndarray:
        """Embed classes that an embedding file lacks, with the backbone that made the file."""
        if self._backbone is None:
            raise InputError(
                f"{given.name} has no class embedding for {first_few([repr(name) for name in names], 3)} in "
                f"{template!r}, and does not name the backbone that could make one. Give `backbone` (--backbone)."
            )
        with self._open_cache() as vectors:
            text = vectors.of_classes(template, names)
        if text.shape[1] != (dim := given.text.shape[1]):
            raise InputError(f"{self._backbone} gives {text.shape[1]} dimensions, but {given.name} has {dim}.")
        return text


@dataclass(frozen=True, eq=False)
class Fit:
    """An episode whose learner is fitted to a project's answers.

    Attributes:
        episode: The episode.
        rows: The collection's row for each pool id, ascending.
        examples: The answers that name a class, in the order of `episode.labelled`.
    """

    episode: Episode
    rows: np.ndarray
    examples: list[Answer]

    def ids(self, rows: Sequence[int]) -> np.ndarray:
        """Return the pool ids of some of the collection's rows, leaving out those that are not in the pool."""
        return np.flatnonzero(np.isin(self.rows, rows))


class Fitter:
    """Fits a learner to the answers, and reuses the latest fit while they stay the same. It is not thread-safe.

    Args:
        embeddings: The project's embeddings.
        settings: They choose the learner.
        seed: The project's seed.
        key: A text that changes with the settings, such as `settings_key` gives.
        database: Where the learner's snapshot is stored.
    """

    def __init__(self, embeddings: Embeddings, settings: EnvSettings, seed: int, key: str, database: Database) -> None:
        self._embeddings, self._settings, self._seed, self._settings_key = embeddings, settings, seed, key
        self._snapshots = SnapshotTable(database)
        self._images_key = key_of("".join(embeddings.collection.names))
        self._latest: tuple[tuple[str, str], Fit] | None = None

    @deterministic_cuda()
    def fit(self, names: Sequence[str], answers: Sequence[Answer]) -> Fit:
        """Return an episode with these classes whose learner is fitted to these answers."""
        told = [(answer.image, answer.label) for answer in answers if answer.label != SKIPPED]
        keys = key_of(self._settings_key, self._seed, names), key_of(self._images_key, told)
        if self._latest is None or self._latest[0] != keys:
            fit, labelled = self._new_episode(names, answers)
            if len(labelled):
                self._train(fit.episode, labelled, *keys)
            self._latest = keys, fit
        return self._latest[1]

    def _new_episode(self, names: Sequence[str], answers: Sequence[Answer]) -> tuple[Fit, Labelled]:
        """Make an untrained episode, and the answers as it takes them.

        Its pool lacks the images that are in no class, so that a learner cannot use them as unlabelled ones.
        """
        row_of, numbers = self._embeddings.collection.rows, {name: number for number, name in enumerate(names)}
        in_pool = np.ones(len(row_of), bool)
        in_pool[rows_with_label(answers, row_of, NONE_OF_THESE)] = False
        rows = np.flatnonzero(in_pool if in_pool.any() else ~in_pool)  # a pool cannot be empty
        examples = [answer for answer in answers if answer.label not in NO_CLASS]
        pool = self._embeddings.pool(names, rows)
        rng = np.random.default_rng((self._seed, len(examples)))
        episode = Episode(pool, make_learner(pool.classes, self._settings), self._settings, rng)
        ids = np.searchsorted(rows, np.array([row_of[answer.image] for answer in examples], np.int64))
        labelled = Labelled(ids, np.array([numbers[answer.label] for answer in examples], np.int64))
        return Fit(episode, rows, examples), labelled

    def _train(self, episode: Episode, labelled: Labelled, setup_key: str, answers_key: str) -> None:
        """Train on the answers. A learner with a snapshot, such as `coop`, goes on from its last fit in any process."""
        if weights := episode.pool.classes.weights_digest:
            setup_key = key_of(setup_key, weights)
        if saved := self._snapshots.load(setup_key):
            fitted_to, content = saved
            episode.restore(safetensors.torch.load(content))
            if fitted_to == answers_key:
                episode.tell(labelled)
                return
        episode.update(labelled, fit_teacher=True)
        if snapshot := episode.learner.snapshot():
            tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in snapshot.items()}
            self._snapshots.save(setup_key, answers_key, safetensors.torch.save(tensors))


def settings_key(keywords: Mapping[str, Any]) -> str:
    """Digest what a stored fit depends on: the methods' revision, the keywords, and a plug-in learner's code.

    The plug-in must be imported already. A learner that is given as a class or an object gets a new key each time,
    since nothing tells whether its code or its attributes are as they were.
    """
    if not isinstance(keywords["learner"], str):
        return uuid.uuid4().hex
    code = digest_code(name.replace(":", ".") for name in plugin_names(keywords))
    return key_of(REVISION, sorted(to_json(keywords).items()), *sorted(code.items()))


def rows_with_label(answers: Iterable[Answer], row_of: Mapping[str, int], *labels: str) -> list[int]:
    """Return the collection's rows of the images whose answer is one of `labels`."""
    return [row_of[answer.image] for answer in answers if answer.label in labels]


def best_guesses(episode: Episode, samples: Samples) -> list[Guesses]:
    """List each image's ten likeliest classes with their probabilities."""
    names = episode.pool.classes.names
    best = episode.logits(samples).softmax(dim=1).topk(min(_MAX_GUESSES, len(names)))
    return [
        tuple((names[number], share) for number, share in zip(numbers, shares, strict=True))
        for numbers, shares in zip(best.indices.cpu().tolist(), best.values.cpu().tolist(), strict=True)
    ]
