"""One run of active learning. It knows only the labels that it is told, so it cannot leak another."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.learner import Learner
from apl_gym.core.pool import Pool, Samples
from apl_gym.core.self_training import NOTHING, Labelled, names_mislead, pseudo_label
from apl_gym.core.state import State, residuals
from apl_gym.errors import InputError


class Episode:
    def __init__(self, pool: Pool, learner: Learner, settings: EnvSettings, rng: np.random.Generator) -> None:
        self.pool = pool
        self.learner = learner
        self.round = 0
        self.labelled = NOTHING
        self.pseudo_labelled = NOTHING
        self._full_query = settings.query_size or len(pool.classes)
        self._max_candidates = settings.max_candidates
        self._ust = settings.ust
        self._is_fitted = False
        # A stream each, so that one part's draws, or its absence, do not shift another's.
        learner_rng, self._candidate_rng, self._ust_rng = rng.spawn(3)
        learner.reset(pool, learner_rng)
        self.show_candidates()

    @property
    def query_size(self) -> int:
        return min(self._full_query, len(self.candidates))

    def show_candidates(self, without: np.ndarray = NOTHING.ids) -> None:
        """Choose the unlabelled ids that the agent may pick from next."""
        is_free = np.ones(self.pool.size, bool)
        is_free[self.labelled.ids] = is_free[without] = False
        ids = np.flatnonzero(is_free)
        if self._max_candidates is not None and len(ids) > self._max_candidates:
            ids = np.sort(self._candidate_rng.choice(ids, self._max_candidates, replace=False))
        self.candidates = ids

    def tell(self, answers: Labelled) -> None:
        self.labelled += answers

    def self_train(self) -> None:
        """Rebuild the pseudo-labels. Called before `fit`, so the teacher is the last round's learner."""
        if not getattr(self.learner, "takes_pseudo_labels", True):
            return
        if self._ust.check_names and names_mislead(self.pool, self.labelled):
            self.pseudo_labelled = NOTHING
            return
        ids = self.candidates[~np.isin(self.candidates, self.labelled.ids)]
        self.pseudo_labelled = pseudo_label(self.logits, self.pool, ids, self._ust, self._ust_rng)

    def fit(self) -> None:
        examples = self.labelled + self.pseudo_labelled
        targets = one_hot(torch.tensor(examples.labels, device=self.pool.device), len(self.pool.classes)).float()
        weights = targets.new_ones(len(examples))
        weights[len(self.labelled) :] = self._ust.weight
        self.learner.fit(examples.ids, targets, weights)
        self._is_fitted = True

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Take up the learner's `snapshot`, in place of a `fit`."""
        self.learner.restore(snapshot)
        self._is_fitted = True

    @torch.no_grad()
    def logits(self, samples: Samples) -> Tensor:
        """The current classifier's."""
        features, learner = samples.features, self.learner
        if not self._is_fitted or not len(features):
            return self.pool.classes.zero_shot.logits(features)
        raw = learner.logits_given(*samples) if isinstance(learner, Learner) else learner.logits(features)
        logits = torch.as_tensor(raw, dtype=torch.float32, device=features.device)
        if logits.shape != (expected := (len(features), len(self.pool.classes))):
            raise InputError(f"The learner gave logits of shape {tuple(logits.shape)}, not {expected}.")
        if not logits.amax(dim=1).isfinite().all():
            raise InputError("The learner gave NaN or infinite logits. If it is trained by gradient, lower its rate.")
        return logits

    def state(self) -> State:
        """Every array is new, so an agent may keep or change it."""
        features, zero_shot = samples = self.pool.samples(self.candidates)
        current = self.logits(samples).softmax(dim=-1) if self._is_fitted else zero_shot.clone()
        probabilities = current.cpu().numpy()
        return State(
            indices=self.candidates.copy(),
            features=features.cpu().numpy(),
            probabilities=probabilities,
            zero_shot=zero_shot.cpu().numpy(),
            residuals=residuals(probabilities),
            labelled_indices=self.labelled.ids.copy(),
            labelled_features=self.pool.features(self.labelled.ids).cpu().numpy(),
            labels=self.labelled.labels.copy(),
            round=np.int64(self.round),
            query_size=np.int64(self.query_size),
        )
