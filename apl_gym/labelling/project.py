"""A labelling project with a learner fitted to its answers: accuracy, review, predictions and export."""

import dataclasses
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from apl_gym.bank.bank import Bank
from apl_gym.bank.scan import batched
from apl_gym.config.overrides import override
from apl_gym.data.class_lists import ClassList
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.envs.keywords import PathLike
from apl_gym.errors import AplError, InputError
from apl_gym.labelling.accuracy import Accuracy, Answered, Unanswered, estimate_accuracy
from apl_gym.labelling.dataset import LabelledDataset, LabellingKeywords
from apl_gym.labelling.export_folder import ExportFolder
from apl_gym.labelling.fitting import Fit, Fitter, best_guesses
from apl_gym.labelling.ranking import rank_by_class
from apl_gym.labelling.store import BULK, Answer, Guesses, Question
from apl_gym.learners.classifier import Classifier, Prediction
from apl_gym.learners.transductive import Transductive
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.files import absolute
from apl_gym.utils.text import folded

# Most learners fit a wrong label as well as a right one, so the mixture reviews them, whichever learner is in use.
_REVIEW_SETTINGS = {"learner": "transductive", "training": "plain", "transductive": {"cross_check": True}}
# A second look is cheap, and the images asked are hard: few slips ever become more likely wrong than right.
_REVIEW_ODDS_RATIO = 2
_PREDICTION_BATCH = 4096
_MOST_ESTIMATED = 10_000  # unanswered images that stand for all


class Project(LabelledDataset):
    """All of `apl_agents.Labeller` but the choice of what to ask, with its arguments but the agent's.

    Threads may share it, and no answer waits for a fit.
    """

    def __init__(
        self,
        data: PathLike | Bank,
        classes: ClassList | None = None,
        *,
        store: PathLike | None = None,
        images: PathLike | None = None,
        labels: PathLike | None = None,
        overwrite: bool = False,
        seed: int | None = None,
        background: bool = False,
        **keywords: Unpack[LabellingKeywords],
    ) -> None:
        super().__init__(
            data,
            classes,
            store=store,
            images=images,
            labels=labels,
            overwrite=overwrite,
            seed=seed,
            background=background,
            **keywords,
        )
        self._fit_lock = threading.RLock()
        self._estimated: tuple[object, Accuracy] | None = None
        self._fitter = Fitter(self.embeddings, self.settings, self.seed, self._settings_key, self.database)
        self._review_fitter = self._fitter  # the page asks for a review after every batch, and one fit can serve both
        if (review_settings := override(self.settings, _REVIEW_SETTINGS)) != self.settings:
            self._review_fitter = Fitter(self.embeddings, review_settings, self.seed, "review", self.database)

    def accuracy(self) -> Accuracy:
        """Estimate how often the predictions for the unanswered images are right, "(none of these)" included.

        The `transductive` learner's cross-validation judges, whichever learner is in use.

        Returns:
            The `estimate`, the ends `low` and `high` of its 90% interval, and the same `by_class`.
        """
        with self._fit_lock:
            names, answers = self._classes_and_answers()
            basis = self._fitter.fit(names, answers), self._review_fitter.fit(names, answers), answers
            if self._estimated is None or self._estimated[0] != basis:
                self._estimated = basis, self._estimate(*basis)
            accuracy = self._estimated[1]
            if self.database.is_writable and accuracy.images:
                now = {name: value for name, value in vars(accuracy).items() if name != "by_class"}
                self.database.set_fact("accuracy", [*self._estimates_before(accuracy), now])
        return accuracy

    def accuracy_history(self) -> list[Accuracy]:
        """List how the estimate has moved: as it was before each batch and each call of `accuracy`, and as it is now.

        Returns:
            The estimates by their number of `answers`, ascending. Only the last has `by_class`.
        """
        with self._fit_lock:
            now = self.accuracy()
            return [*(Accuracy(**each) for each in self._estimates_before(now) if each["answers"]), now]

    def review(self) -> list[Question]:
        """List the labels that look wrong: those with at least twice the usual odds of it, by cross-validation.

        The `transductive` learner judges, whichever learner is in use. A label given with `confirm` is not listed.

        Returns:
            The images with their labels and guesses, the most doubtful first.
        """
        with self._fit_lock:
            fit = self._review_fitter.fit(*self._classes_and_answers())
            reviewed = self.answers.reviewed()  # not from the fit, which is reused while the labels stay the same
            return self._with_guesses(fit, [each for each in _doubtful_answers(fit) if each.image not in reviewed])

    def answered(self, label: str, most: int | None = None) -> list[Question]:
        """List the images that have a given answer, for correcting them.

        Args:
            label: A class, "(none of these)" or "(skipped)".
            most: The greatest number to list; by default all.

        Returns:
            The images with their guesses, the latest first.
        """
        with self._fit_lock:
            names, answers = self._classes_and_answers()
            matching = [answer for answer in reversed(answers) if folded(answer.label) == folded(label)]
            return self._with_guesses(self._review_fitter.fit(names, answers), matching[:most])

    def classifier(self) -> Classifier:
        """Fit the learner to all the answers so far, once every image is embedded.

        Returns:
            A classifier that can be saved, and can classify other images.

        Raises:
            InputError: If the learner is your own and has no `head` method.
        """
        self.embeddings.wait()  # without the lock, so that batches go on meanwhile
        with self._fit_lock:
            return _classifier_of(self._fit())

    def predictions(self, *, wait: bool = True) -> list[Prediction]:
        """Classify all the project's images, with the learner fitted to all the answers so far.

        Args:
            wait: Whether to wait for the images that are still being embedded. Otherwise they are left out.

        Returns:
            A prediction for every file, labelled or not. Its `path` is the image's name.
        """
        if wait:
            self.embeddings.wait()
        with self._fit_lock:
            return self._predictions(self._fit())

    def predictions_by_class(self) -> dict[str, list[Prediction]]:
        """List what the classifier takes each unanswered image for, to confirm or correct many with `tell_many`.

        Returns:
            For each class and for "(none of these)", the predictions of it, from the surest to the least sure. Their
            `path` is the image's name, and copies of an image are listed once.
        """
        with self._fit_lock:
            names, answers = self._classes_and_answers()
            predictions = self._predictions(self._fitter.fit(names, answers))
        return rank_by_class(predictions, self.collection, names, answers)

    def export(self, folder: PathLike) -> list[Path]:
        """Write labels.csv, predictions.csv and classifier.safetensors.

        Args:
            folder: Where to write them. An earlier labels.csv that differs is kept, as labels-1.csv. So are predictions
                and a classifier, unless this project wrote them with the same settings and they are unchanged.

        Returns:
            The paths of labels.csv, of any earlier files that were moved, of the predictions, and of the classifier.

        Raises:
            AplError: If a file cannot be written, the backbone cannot be loaded, or the learner has no `head` method.
                The message names the files that were written before that.
        """
        out, labels = ExportFolder(absolute(folder), self.database, self._settings_key), self.labels()
        out.begin(labels)  # first, since they need no model
        written = f"{out.files[0]} is written"
        kept = "".join(f" An earlier file is kept as {file.name}." for file in out.files[1:])
        try:
            self.embeddings.wait()
            with self._fit_lock:
                fit = self._fit()
                out.write_predictions(self._predictions(fit), labels)
                written = f"{out.files[0]} and {out.files[-1].name} are written"
                classifier = _classifier_of(fit)
        except AplError as error:
            raise AplError(f"{written}, but no classifier could be made. {error}{kept}") from error
        out.write_classifier(classifier)
        return out.files

    def _fit(self) -> Fit:
        return self._fitter.fit(*self._classes_and_answers())

    def _estimates_before(self, now: Accuracy) -> list[dict[str, Any]]:
        """Read the stored estimates, less those whose answers have been undone."""
        return [each for each in self.database.fact("accuracy") or () if each["answers"] < now.answers]

    @deterministic_cuda()
    def _estimate(self, fit: Fit, judge: Fit, answers: list[Answer]) -> Accuracy:
        names, mixture = fit.episode.pool.classes.names, judge.episode.learner
        assert isinstance(mixture, Transductive)
        is_open = fit.is_embedded & judge.is_embedded
        is_open[[self.collection.rows[answer.image] for answer in answers]] = False
        rows = np.flatnonzero(is_open)[:_MOST_ESTIMATED]  # they are ordered by a digest, so these are a random sample
        samples = self.embeddings.pool(names, rows).samples(np.arange(len(rows)))
        predicted = np.where(fit.is_rejected[rows], JUNK, fit.episode.logits(samples).argmax(dim=1).cpu().numpy())
        total = max(len(rows), self.embeddings.total - len(answers))
        rest = Unanswered(predicted, judge.episode.logits(samples).cpu().numpy(), fit.junk[rows], total)
        # A person confirms in bulk what is right, which would flatter the classifier.
        evidence = {answer.image: answer.label for answer in answers if answer.source != BULK}
        counts = np.array([answer.image in evidence for answer in judge.examples], bool)
        n_junk = list(evidence.values()).count(NONE_OF_THESE)
        answered = Answered(judge.episode.labelled.labels[counts], mixture.held_out_logits[counts], n_junk)
        return estimate_accuracy(names, rest, answered)

    @deterministic_cuda()
    def _guesses(self, fit: Fit, rows: Sequence[int]) -> list[Guesses]:
        """Guess the classes of some of the collection's rows, which need not be in the learner's pool."""
        pool = self.embeddings.pool(fit.episode.pool.classes.names, np.array(rows, np.int64))
        return best_guesses(fit, rows, pool.samples(np.arange(pool.size)))

    def _with_guesses(self, fit: Fit, answers: list[Answer]) -> list[Question]:
        row_of, no_guess = self.collection.rows, ((fit.episode.pool.classes.names[0], 0.0),)
        rows = fit.embedded([row_of[answer.image] for answer in answers]).tolist()
        guesses = dict(zip(rows, self._guesses(fit, rows), strict=True))
        return [self._question(each.image, guesses.get(row_of[each.image], no_guess), each.label) for each in answers]

    def _predictions(self, fit: Fit) -> list[Prediction]:
        """Predict with the exported classifier, so as to agree with `apl predict`, or else with the learner itself."""
        rows = np.flatnonzero(fit.is_embedded).tolist()
        try:
            classifier = _classifier_of(fit)
        except InputError:  # a user's learner without a `head`
            batches = batched(rows, _PREDICTION_BATCH)
            found = [Prediction(None, *guesses[0]) for batch in batches for guesses in self._guesses(fit, batch)]
        else:
            found = classifier.predictions([None] * len(rows), self.embeddings.features()[rows])
        by_row, row_of = dict(zip(rows, found, strict=True)), self.collection.rows
        named = ((name, row_of[image]) for name, image in self.collection.ids.items())
        return [dataclasses.replace(by_row[row], path=name) for name, row in named if row in by_row]


def _classifier_of(fit: Fit) -> Classifier:
    return Classifier.of(fit.episode, junk=fit.detector)


def _doubtful_answers(fit: Fit) -> list[Answer]:
    """Find the answers with high odds of being wrong, the most doubtful first."""
    mixture = fit.episode.learner
    assert isinstance(mixture, Transductive)
    clean, noise_rate = mixture.clean_probabilities, mixture.noise_rate
    is_doubtful = (1 - clean) * (1 - noise_rate) > _REVIEW_ODDS_RATIO * clean * noise_rate
    return [fit.examples[row] for row in np.argsort(clean, kind="stable") if is_doubtful[row]]
