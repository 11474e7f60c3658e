"""One data set's runs: a cell of the grid, a way of training and a seed each."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from apl_bench.keywords import merged
from apl_bench.noise_study.grid import Cell
from apl_bench.runner.fingerprints import bank_fingerprint, digest
from apl_bench.runner.setup import HARDWARE, OF_THE_BANK, env_changes, plain
from apl_gym.classes import chosen_descriptions
from apl_gym.env import ActivePromptEnv
from apl_gym.errors import InputError
from apl_gym.learners import check_learner, check_training
from apl_gym.settings import JOAPR_STEPS, REVISION, env_settings

# Every way of training gets the same model and the same number of steps.
_ALIKE = {"residual": {"by_gradient": True}, "prompt": {"steps": JOAPR_STEPS}}
# Nothing is queried, so a single candidate saves scoring the pool.
_NO_QUERIES: dict[str, Any] = {"rounds": 0, "shots": 0, "query_size": 1, "max_candidates": 1}
_CHOSEN_BY_THE_STUDY = {*_NO_QUERIES, *Cell._fields, "data", "training", "oracle", "initial_labels"}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A row of noise.csv. docs/noise.md says what each column holds."""

    data: str
    learner: str
    training: str
    noise: str
    noise_rate: float
    shots: int
    seed: int
    labels: int
    wrong_labels: int
    accuracy: float
    zero_shot: float
    auroc: float | None
    seconds: float
    evaluated_on: str
    backbone: str
    settings: str
    setup: str

    @property
    def key(self) -> tuple[str, Cell, str, int]:
        return self.setup, Cell(self.noise, self.noise_rate, self.shots), self.training, self.seed


def check_keywords(keywords: Mapping[str, Any], trainings: Sequence[str]) -> None:
    """Before any image is embedded."""
    if taken := sorted(keywords.keys() & _CHOSEN_BY_THE_STUDY):
        raise InputError(f"The study chooses `{taken[0]}` itself. `apl noise --help` has the flags that narrow it.")
    for training in trainings:
        settings = env_settings(**keywords, training=training)
        check_learner(settings.learner)
        check_training(settings)


class Subject:
    """A data set, and the keywords that all its trials share."""

    def __init__(self, data: str, keywords: Mapping[str, Any]) -> None:
        keywords = merged(_ALIKE, keywords)
        env = ActivePromptEnv(**keywords, **_NO_QUERIES, data=data)
        self.bank, self.settings = env.bank, env.settings
        self._keywords = {name: value for name, value in keywords.items() if name not in OF_THE_BANK}
        left_out = (*OF_THE_BANK, *HARDWARE, *_CHOSEN_BY_THE_STUDY)
        self._changes = env_changes({key: value for key, value in plain(env.settings).items() if key not in left_out})
        descriptions = chosen_descriptions(env.settings, env.bank.class_names)  # a file counts by its content
        self.setup = digest(REVISION, bank_fingerprint(self.bank), self._changes | {"descriptions": descriptions})
        """Stands for all that a trial depends on, but its cell, its training and its seed."""

    @cached_property
    def zero_shot(self) -> float:
        own: dict[str, Any] = {"data": self.bank, "learner": "residual", "descriptions": self.settings.descriptions}
        return ActivePromptEnv(**self._keywords | _NO_QUERIES | own).reset(seed=0)[1]["accuracy"]

    @lru_cache(maxsize=1)  # noqa: B019 (it holds one env, for the next seed)
    def _env(self, cell: Cell, training: str) -> ActivePromptEnv:
        noise: dict[str, Any] = {"noise": cell.noise, "noise_rate": cell.noise_rate} if cell.noise_rate else {}
        own: dict[str, Any] = {"data": self.bank, "shots": cell.shots, "training": training}
        return ActivePromptEnv(**self._keywords | _NO_QUERIES | noise | own)

    def trial(self, cell: Cell, training: str, seed: int) -> Trial:
        env, settings = self._env(cell, training), self.settings
        start = time.perf_counter()
        _, info = env.reset(seed=seed)
        seconds = time.perf_counter() - start
        return Trial(
            data=self.bank.name,
            learner=settings.learner if isinstance(settings.learner, str) else type(env.learner).__name__,
            training=training,
            **cell._asdict(),
            seed=seed,
            labels=info["labels_used"],
            wrong_labels=info["wrong_labels"],
            accuracy=info["accuracy"],
            zero_shot=self.zero_shot,
            auroc=wrong_label_auroc(env),
            seconds=round(seconds, 4),
            evaluated_on=settings.evaluate_on,
            backbone=self.bank.backbone or settings.backbone or "unknown",
            settings=json.dumps(self._changes, sort_keys=True, ensure_ascii=False),
            setup=self.setup,
        )


def wrong_label_auroc(env: ActivePromptEnv) -> float | None:
    """The chance that a wrong label is trusted less than a right one. None unless there are both.

    A learner without `clean_probabilities` trusts a label as far as it predicts it.
    """
    episode = env.episode
    is_right = np.asarray(env.bank.pool_labels)[env.labelled_rows] == episode.labelled.labels
    if is_right.all() or not is_right.any():
        return None
    trust = getattr(episode.learner, "clean_probabilities", None)
    if trust is None:
        log_p = episode.logits(episode.pool.samples(episode.labelled.ids)).cpu().double().log_softmax(dim=1).numpy()
        trust = log_p[np.arange(len(log_p)), episode.labelled.labels]
    return float(roc_auc_score(is_right, trust))
