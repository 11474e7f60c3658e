"""One run of active learning, and the order of a round, for both the environment and the labelling tool.

A round is `select`, someone's answers, `update` and `next_round`. An episode knows only the labels that it is told,
so it cannot leak another.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.learner import Learner
from apl_gym.core.pool import BankSamples, Pool, Samples
from apl_gym.core.query import draw_query, row_weights
from apl_gym.core.rules import CandidateFeatures, fill_slots, make_rule, sample_rows
from apl_gym.core.self_training import NOTHING, Labelled, names_mislead, pseudo_label
from apl_gym.core.state import State, residuals
from apl_gym.errors import InputError


class Selection(NamedTuple):
    """The images that an action chose.

    Attributes:
        ids: Their distinct pool ids, shape `(query_size,)`.
        ms_indicator: The log-probability of the draw (eq. 3).
    """

    ids: np.ndarray
    ms_indicator: float


class FitCache(Protocol):
    """A store of an episode's fits, which lets an interrupted run be played again without the training."""

    def fit(self, learner: Learner, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        """Leave the learner as `learner.fit(ids, targets, weights)` would, by calling that or by restoring it."""


class Episode:
    """The labels so far, and the learner that is trained on them.

    Args:
        pool: The images, in the order of this episode's pool ids.
        learner: It is reset here.
        settings: The environment's settings. They are not kept, since their `data` can hold the true labels.
        rng: The source of every random choice but the query's.
        fit_cache: If given, every fit goes through it.

    Attributes:
        pool: The images' embeddings by pool id, and the classes.
        learner: The learner.
        round: The number of rounds done.
        answers: All the answers so far, in the order given, as `ids` and `labels`. The label of junk is −1.
        labelled: Those that name a class, in the same form.
        pseudo_labelled: Self-training's current pseudo-labels, in the same form.
        self_trains: Whether self-training is on, and the learner takes pseudo-labels.
        is_fitted: Whether the learner has been trained. Until then, the classifier is the zero-shot one.
    """

    def __init__(
        self,
        pool: Pool,
        learner: Learner,
        settings: EnvSettings,
        rng: np.random.Generator,
        fit_cache: FitCache | None = None,
    ) -> None:
        self.pool = pool
        self.learner = learner
        self.round = 0
        self.answers = NOTHING
        self.labelled = NOTHING
        self.pseudo_labelled = NOTHING
        self.is_fitted = False
        self.fit_cache = fit_cache
        self._full_query = settings.query_size or len(pool.classes)
        self._max_candidates = settings.max_candidates
        self._rules = [make_rule(choice) for choice in settings.rules]
        self._shortlist_size = settings.shortlist_length(len(pool.classes))
        self._sampling = settings.sampling
        self._ust = settings.ust
        # A stream each, so that one part's draws, or its absence, do not shift another's.
        learner_rng, self._candidate_rng, self._ust_rng, self._shortlist_rng = rng.spawn(4)
        learner.reset(pool, learner_rng)
        self.self_trains = settings.self_training and learner.takes_pseudo_labels
        self._draw_candidates()

    @property
    def candidates(self) -> np.ndarray:
        """The pool ids that the agent may pick from, ascending, as a new array."""
        return self._offered.copy()

    @property
    def junk(self) -> np.ndarray:
        """The pool ids that were answered as belonging to no class, in the order given, as a new array."""
        return self.answers.junk

    @property
    def query_size(self) -> int:
        """The number of images to pick in this round."""
        return min(self._full_query, len(self._offered))

    def select(self, action: ArrayLike, rng: np.random.Generator, size: int | None = None) -> Selection:
        """Turn an action into the images to label. The episode does not change.

        Args:
            action: A non-negative weight for each candidate, shape `(n,)`, or for each pool id, shape `(N,)`.
            rng: The generator for the draw.
            size: The number to draw, if that is less than `query_size`.

        Returns:
            The chosen pool ids, and the draw's MS indicator.

        Raises:
            InputError: If the action is wrong. Nothing has then been drawn from `rng`.
        """
        weights = row_weights(action, self._offered, self.pool.size)
        query = draw_query(weights, size or self.query_size, rng, self._sampling)
        return Selection(self._offered[query.positions], query.ms_indicator)

    def update(self, answers: Labelled, *, fit_teacher: bool = False) -> None:
        """Add the answers, rebuild the pseudo-labels, and train the learner on both.

        Args:
            answers: New labels by pool id. The label of junk is −1.
            fit_teacher: Self-training's teacher is the last round's learner, or at first the zero-shot classifier.
                Set this when the answers of many rounds come at once: an untrained learner is then fitted to them
                first, and is the teacher.
        """
        self.tell(answers)
        if self.self_trains and self._can_fit:
            if fit_teacher and not self.is_fitted:
                self.fit()
            self._self_train()
        self.fit()

    def next_round(self, number: int | None = None, without: np.ndarray = NOTHING.ids) -> None:
        """Begin a round, and choose its candidates.

        Args:
            number: The number of rounds done, if that is not one more than before.
            without: Unlabelled pool ids that must not be offered.
        """
        self.round = self.round + 1 if number is None else number
        self._draw_candidates(without)

    def tell(self, answers: Labelled) -> None:
        """Add answers without training on them."""
        self.answers += answers
        self.labelled = self.answers.without_junk()
        self.learner.junk = self.junk

    def fit(self) -> None:
        """Train the learner on the labels and the pseudo-labels as they stand. If it needs labels, it waits for one."""
        if not self._can_fit:
            return
        examples = self.labelled + self.pseudo_labelled
        targets = one_hot(torch.tensor(examples.labels, device=self.pool.device), len(self.pool.classes)).float()
        weights = targets.new_ones(len(examples))
        weights[len(self.labelled) :] = self._ust.weight
        if self.fit_cache is None:
            self.learner.fit(examples.ids.copy(), targets, weights)
        else:
            self.fit_cache.fit(self.learner, examples.ids.copy(), targets, weights)
        self.is_fitted = True

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Load the learner's `snapshot` in place of a `fit`."""
        self.learner.restore(snapshot)
        self.is_fitted = True

    @torch.no_grad()
    def logits(self, samples: Samples) -> Tensor:
        """Classify images with the current classifier.

        Args:
            samples: Such as `episode.pool.samples(ids)`.

        Returns:
            Logits, shape `(n, K)`.

        Raises:
            InputError: If the learner's logits have the wrong shape, or are not numbers.
        """
        features = samples.features
        if not self.is_fitted or not len(features):
            return self.pool.classes.zero_shot.logits(features)
        learner, as_tensor = self.learner, partial(torch.as_tensor, dtype=torch.float32, device=features.device)
        if learner.reads == "embeddings":
            logits = as_tensor(learner.logits_given(*samples))
        elif isinstance(samples, BankSamples):
            logits = torch.cat([as_tensor(learner.logits(batch)) for batch in samples.inputs(learner.reads)])
        else:
            raise InputError(f"This learner reads {learner.reads}, so give it what `pool.samples(ids)` returns.")
        if logits.shape != (expected := (len(features), len(self.pool.classes))):
            raise InputError(f"The learner gave logits of shape {tuple(logits.shape)}, not {expected}.")
        if not logits.amax(dim=1).isfinite().all():
            raise InputError("The learner gave NaN or infinite logits. If it is trained by gradient, lower its rate.")
        return logits

    def state(self) -> State:
        """Return what the agent sees now. Every array is new, so the agent may keep or change it."""
        return self._state_of(self._offered)

    @property
    def _can_fit(self) -> bool:
        return len(self.labelled) > 0 or not self.learner.needs_labels

    def _state_of(self, ids: np.ndarray) -> State:
        features, zero_shot = samples = self.pool.samples(ids)
        current = self.logits(samples).softmax(dim=-1) if self.is_fitted else zero_shot.clone()
        probabilities = current.cpu().numpy()
        junk = self.junk
        return State(
            indices=ids.copy(),
            features=features.cpu().numpy(),
            probabilities=probabilities,
            zero_shot=zero_shot.cpu().numpy(),
            residuals=residuals(probabilities),
            labelled_indices=self.labelled.ids.copy(),
            labelled_features=self.pool.features(self.labelled.ids).cpu().numpy(),
            labels=self.labelled.labels.copy(),
            junk_indices=junk,
            junk_features=self.pool.features(junk).cpu().numpy(),
            class_embeddings=normalize(self.pool.classes.text, dim=1).cpu().numpy(),
            round=np.int64(self.round),
            query_size=np.int64(self.query_size),
        )

    def _draw_candidates(self, without: np.ndarray = NOTHING.ids) -> None:
        is_free = np.ones(self.pool.size, bool)
        is_free[self.answers.ids] = is_free[without] = False
        ids = np.flatnonzero(is_free)
        if self._max_candidates is not None and len(ids) > self._max_candidates:
            ids = np.sort(self._candidate_rng.choice(ids, self._max_candidates, replace=False))
        self._offered = self._unlabelled = ids
        if self._shortlist_size and len(ids):
            self._offered = self._shortlist(self._shortlist_size)

    def _shortlist(self, size: int) -> np.ndarray:
        """Return the candidates that the rules put forward, and random ones if those would not fill a query."""
        rows = sample_rows(len(self._offered), size, self._shortlist_rng)
        sample = self._offered[rows]
        state = self._state_of(sample)
        slots = fill_slots(self._rules, CandidateFeatures(state, np.arange(len(sample))), size)
        chosen = sample[slots[slots >= 0]]
        spare = sample[~np.isin(sample, chosen)][: max(0, self._full_query - len(chosen))]
        return np.sort(np.concatenate([chosen, spare]))

    def _self_train(self) -> None:
        """Rebuild the pseudo-labels, with the learner as it stands for the teacher."""
        has_teacher = self.is_fitted or self.pool.classes.have_meaning
        if not has_teacher or (self._ust.check_names and names_mislead(self.pool, self.labelled)):
            self.pseudo_labelled = NOTHING
            return
        ids = self._unlabelled[~np.isin(self._unlabelled, self.answers.ids)]
        self.pseudo_labelled = pseudo_label(self.logits, self.pool, ids, self._ust, self._ust_rng, self.learner.reads)
