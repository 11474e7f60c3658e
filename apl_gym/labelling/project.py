"""Which labels look wrong.

Answers, and the learner that follows them.
"""

import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apl_gym.bank.bank import Bank
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.overrides import override
from apl_gym.data.class_lists import ClassList
from apl_gym.errors import AplError
from apl_gym.labelling import import_export as exporting
from apl_gym.labelling.dataset import LabelledDataset, PathLike
from apl_gym.labelling.fitting import Fit, Fitter, best_guesses
from apl_gym.labelling.store import Answer, Guesses, Question
from apl_gym.learners.classifier import Classifier, Prediction
from apl_gym.utils.files import absolute
from apl_gym.utils.text import folded

# A second look is cheap, and the images asked are hard: few slips ever become more likely wrong than right.
_ODDS_RATIO = 2


def judge_settings(settings: EnvSettings) -> EnvSettings:
    """Most learners fit a wrong label as well as a right one, so the mixture judges, whichever learner is in use."""
    return override(settings, {"learner": "transductive", "training": "plain", "transductive": {"cross_check": True}})


def doubtful(fit: Fit) -> list[Answer]:
    """Those with twice the usual odds of being wrong that have had no second look, the most doubtful first."""
    judge: Any = fit.episode.learner
    clean, usual = judge.clean_probabilities, judge.noise_rate
    stands_out = (1 - clean) * (1 - usual) > _ODDS_RATIO * clean * usual
    listed = (fit.examples[row] for row in np.argsort(clean, kind="stable") if stands_out[row])
    return [answer for answer in listed if answer.source != "review"]


class Project(LabelledDataset):
    """All of `apl_agents.Labeller` but the choice of what to ask. Threads may share it: no answer waits for a fit."""

    def __init__(self, data: PathLike | Bank, classes: ClassList | None = None, **keywords: Any) -> None:
        super().__init__(data, classes, **keywords)
        self._thinking = threading.RLock()
        self._fitter = Fitter(self.embeddings, self.settings, self.seed, self._basis, self.database)
        self._judge = self._fitter  # the page asks for a review after every batch, and one fit can serve both
        if (judging := judge_settings(self.settings)) != self.settings:
            self._judge = Fitter(self.embeddings, judging, self.seed, "judge", self.database)

    def review(self) -> list[Question]:
        """The labels that look wrong, the most doubtful first."""
        with self._thinking:
            fit = self._judge.fit(*self._standing())
            return self._questions(fit, doubtful(fit))

    def answered(self, label: str, most: int = 100) -> list[Question]:
        """The images that have this answer, the latest first."""
        with self._thinking:
            names, answers = self._standing()
            alike = [answer for answer in reversed(answers) if folded(answer.label) == folded(label)]
            return self._questions(self._judge.fit(names, answers), alike[:most])

    def classifier(self) -> Classifier:
        """Fitted to all the answers so far."""
        with self._thinking:
            return Classifier.of(self._fitter.fit(*self._standing()).episode)

    def predictions(self) -> list[Prediction]:
        """For every file, labelled or not."""
        return self._predictions(self.classifier())

    def export(self, folder: PathLike) -> list[Path]:
        """Write labels.csv, predictions.csv and classifier.safetensors, and give the files' paths."""
        labels = self.labels()
        files = exporting.write_labels(absolute(folder), labels)  # first, since they need no model
        try:
            classifier = self.classifier()
        except AplError as error:
            raise AplError(f"{files[0]} is written, but no classifier could be made. {error}") from error
        return files + exporting.write_model(absolute(folder), classifier, self._predictions(classifier), labels)

    def _guesses(self, fit: Fit, rows: Sequence[int]) -> list[Guesses]:
        """Also for rows that the learner's pool lacks."""
        pool = self.embeddings.pool(fit.episode.pool.classes.names, np.array(rows, np.int64))
        return best_guesses(fit.episode, pool.samples(np.arange(pool.size)))

    def _questions(self, fit: Fit, answers: list[Answer]) -> list[Question]:
        guesses = self._guesses(fit, [self.collection.rows[answer.image] for answer in answers])
        return [self.question(each.image, best, each.label) for each, best in zip(answers, guesses, strict=True)]

    def _predictions(self, classifier: Classifier) -> list[Prediction]:
        by_row = classifier.predictions([None] * len(self.collection.names), self.embeddings.features())
        rows = {name: self.collection.rows[image] for name, image in self.collection.ids.items()}
        return [dataclasses.replace(by_row[row], path=name) for name, row in rows.items()]
