"""From the answers that stand to an `Episode`. Each fit makes a new one, so undo needs no special case."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
from torch import Tensor

from apl_gym.bank.cache import key_of
from apl_gym.episode import Episode
from apl_gym.labelling.batches import Guesses
from apl_gym.labelling.database import Database
from apl_gym.labelling.embeddings import Embeddings
from apl_gym.labelling.records import NO_CLASS, NONE_OF_THESE, SKIPPED, Answer
from apl_gym.learners import make_learner
from apl_gym.self_training import Labelled
from apl_gym.settings import EnvSettings
from apl_gym.vectors import Samples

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
