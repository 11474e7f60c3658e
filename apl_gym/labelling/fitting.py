"""Turn a project's answers into a fitted `Episode`, on the embeddings of its images and its current classes.

Every fit builds a new episode from the current answers, so undo needs no special case.
"""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch

from apl_gym.bank.cache import key_of
from apl_gym.config.env_settings import REVISION, EnvSettings
from apl_gym.config.names import plugin_names
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Pool, Samples
from apl_gym.core.self_training import Labelled
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.labelling.embeddings import Embeddings
from apl_gym.labelling.settings import to_json
from apl_gym.labelling.store import SKIPPED, Answer, Database, Guesses, SnapshotTable
from apl_gym.learners.junk_detector import JunkDetector
from apl_gym.learners.registry import make_learner
from apl_gym.utils.arrays import in_blocks
from apl_gym.utils.code_digest import digest_code
from apl_gym.utils.determinism import deterministic_cuda

_MAX_GUESSES = 10
_SURELY_JUNK = 0.85  # chosen on training pools
_BLOCK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Fit:
    """An episode whose learner is fitted to a project's answers.

    Attributes:
        episode: The episode.
        rows: The collection's row for each pool id, ascending.
        examples: The answers that name a class, in the order of `episode.labelled`.
        is_embedded: Which of the collection's rows were embedded at the time, shape `(N,)`. The fit knows nothing of
            the others, nor of their answers.
        detector: What tells junk, once there are answers of both kinds.
        junk: Its probability for each of the collection's rows, shape `(N,)`. Without a detector they are 0.
    """

    episode: Episode
    rows: np.ndarray
    examples: list[Answer]
    is_embedded: np.ndarray
    detector: JunkDetector | None
    junk: np.ndarray

    @property
    def is_rejected(self) -> np.ndarray:
        """Which of the collection's rows are predicted as "(none of these)", shape `(N,)`."""
        return self.junk > (float(self.detector.threshold) if self.detector else 1.0)

    def embedded(self, rows: Sequence[int]) -> np.ndarray:
        """Return those of the collection's rows that were embedded at the time, in the order given."""
        given = np.array(rows, np.int64)
        return given[self.is_embedded[given]]

    def ids(self, rows: Sequence[int]) -> np.ndarray:
        """Return the pool ids of some of the collection's rows, leaving out those that are not in the pool."""
        return np.flatnonzero(np.isin(self.rows, rows))


class Fitter:
    """Fits a learner to the answers, and reuses the latest fit while they stay the same. It is not thread-safe.

    While images are still being embedded, the same answers are fitted again only when there are twice as many, or all.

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
        self._all_images = key_of("".join(embeddings.collection.names))
        self._latest: tuple[tuple[str, str], Fit] | None = None

    @deterministic_cuda()
    def fit(self, names: Sequence[str], answers: Sequence[Answer], *, fresh: bool = False) -> Fit:
        """Return an episode with these classes whose learner is fitted to these answers.

        With `fresh`, it has every image that is embedded by now.
        """
        told = [(answer.image, answer.label) for answer in answers if answer.label != SKIPPED]
        setup_key = key_of(self._settings_key, self._seed, names)
        keys = setup_key, key_of(self._all_images, told)
        if self._latest is None or self._latest[0] != keys or self._is_outgrown(self._latest[1], fresh=fresh):
            fit, labelled = self._new_episode(names, answers)
            if len(labelled):
                answers_key = keys[1] if fit.is_embedded.all() else key_of(keys[1], fit.rows.tolist())
                self._train(fit.episode, labelled, setup_key, answers_key)
            self._latest = keys, fit
        return self._latest[1]

    def _is_outgrown(self, fit: Fit, *, fresh: bool) -> bool:
        had, ready = int(np.count_nonzero(fit.is_embedded)), self._embeddings.ready
        return ready > had and (fresh or ready >= min(2 * had, self._embeddings.total))

    def _new_episode(self, names: Sequence[str], answers: Sequence[Answer]) -> tuple[Fit, Labelled]:
        """Make an untrained episode, and the answers as it takes them.

        Its pool lacks the images that are in no class, by an answer or surely so, so that the learner does not use them
        as unlabelled ones, and the agent does not spend questions on them.
        """
        row_of, embedded = self._embeddings.collection.rows, self._embeddings.take()
        is_embedded, junk = np.zeros(len(row_of), bool), np.zeros(len(row_of), np.float32)
        is_embedded[embedded] = True
        numbers = {name: number for number, name in enumerate(names)} | {NONE_OF_THESE: JUNK}
        told = [answer for answer in answers if answer.label != SKIPPED and is_embedded[row_of[answer.image]]]
        told_rows = np.array([row_of[answer.image] for answer in told], np.int64)
        labels = np.array([numbers[answer.label] for answer in told], np.int64)

        whole = self._embeddings.pool(names, embedded)
        in_pool = is_embedded.copy()
        if detector := JunkDetector.fit(whole, Labelled(np.searchsorted(embedded, told_rows), labels)):
            junk[embedded] = _junk_probabilities(detector, whole)
            in_pool &= junk <= max(_SURELY_JUNK, float(detector.threshold))
        in_pool[told_rows] = has_class = labels != JUNK
        rows = np.flatnonzero(in_pool if in_pool.any() else is_embedded)  # a pool cannot be empty

        examples = [answer for answer in told if answer.label != NONE_OF_THESE]
        pool = self._embeddings.pool(names, rows)
        rng = np.random.default_rng((self._seed, len(examples)))
        episode = Episode(pool, make_learner(pool.classes, self._settings), self._settings, rng)
        labelled = Labelled(np.searchsorted(rows, told_rows[has_class]), labels[has_class])
        return Fit(episode, rows, examples, is_embedded, detector, junk), labelled

    def _train(self, episode: Episode, labelled: Labelled, setup_key: str, answers_key: str) -> None:
        """Train on the answers. A learner with a snapshot, such as `coop`, goes on from its last fit in any process."""
        if (classes := episode.pool.classes).words != classes.names:
            setup_key = key_of(setup_key, classes.words)
        if weights := classes.weights_digest:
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


def best_guesses(fit: Fit, rows: Sequence[int], samples: Samples) -> list[Guesses]:
    """List some rows' ten likeliest classes, after "(none of these)" where that is predicted."""
    names, junk = fit.episode.pool.classes.names, fit.junk[list(rows)].tolist()
    best = fit.episode.logits(samples).softmax(dim=1).topk(min(_MAX_GUESSES, len(names)))
    found = zip(best.indices.cpu().tolist(), best.values.cpu().tolist(), junk, fit.is_rejected[list(rows)], strict=True)
    return [
        (
            *([(NONE_OF_THESE, chance)] if is_rejected else []),
            *((names[number], (1 - chance) * share) for number, share in zip(numbers, shares, strict=True)),
        )
        for numbers, shares, chance, is_rejected in found
    ]


def _junk_probabilities(detector: JunkDetector, pool: Pool) -> np.ndarray:
    blocks = in_blocks(np.arange(pool.size), _BLOCK_ROWS)
    return np.concatenate([detector.probabilities(pool.features(ids)) for ids in blocks])
