"""`CandidatePolicy`, which picks its query one row at a time by a network's scores, and `learned`, which is one."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tianshou.data import Batch
from torch import Tensor, nn
from torch.nn.functional import normalize
from typing_extensions import override

from apl_agents.base import Agent, as_tensor, is_batched
from apl_agents.heuristics.simple import selection_weights
from apl_agents.learned.belief import BeliefNetwork
from apl_agents.learned.evidence import Evidence
from apl_agents.learned.linear import LinearPolicy, is_linear
from apl_agents.learned.open_query import FEATURES, OpenQuery
from apl_agents.settings import LearnedSettings
from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.core.state import State, Task
from apl_gym.data.junk import JUNK
from apl_gym.envs.vector import batch_state
from apl_gym.errors import InputError
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import dot_rows
from apl_gym.utils.tensor_files import TensorFormat, load_tensors

FORMAT = TensorFormat("apl-gym candidate policy", 1, "the weights of a policy that `apl train` trained")
SHIPPED = Path(__file__).with_name("shipped.safetensors")

BONUS = {
    "always": {
        **dict.fromkeys(("log_information", "log_variance", "log_herding", "log_coverage"), 0.16),
        **dict.fromkeys(("log_coverage_unknown", "log_coverage_few_labels", "popularity", "doubt"), 0.16),
        **{"network": 0.4, "real": 0.4, "zero_shot_agreement": 0.15, "class_surplus": 0.25},
    },
    "first_round": {"network": 0.5, "log_information": 0.3, "log_herding": 0.3, "class_in_query": 0.4},
    "trend": {"network": 0.4, "log_information": 0.2, "log_herding": 0.25, "class_surplus": 0.3},
}
"""What is added to the network's score: some features, and more of that score. Each has the size of a change in its
weight that matters. The second group counts until the first answer, and the third times the feature `shots` less 1."""

_BONUS_TERMS = [(stage, name, unit) for stage, units in BONUS.items() for name, unit in units.items()]
_SHOTS, _FIRST_ROUND = FEATURES.index("shots"), FEATURES.index("is_first_round")
_LAST_SHOTS = 2.3  # nine labels a class, beyond which no policy has been trained
_MOST_SCORINGS = 16  # in a round. A larger query takes several rows after each, and steers away from their like
_CROWDING = 4.0
_WORK = 10_000  # rows times the root of (K + 20), for which a small query takes well under a second
_FEWEST_ROWS, _ROWS_PER_PICK = 800, 40
_MOST_ASKED, _ASKED_PER_PICK = 1024, 16  # of more answers than the larger of these allows, it sees a random sample

Watcher = Callable[[OpenQuery, Tensor, Tensor], None]
"""Is shown the open query, its features `(B, N, F)` and the picks `(B,)` that are about to be added."""


class CandidatePolicy(Agent):
    """A policy that scores every candidate with a network, picks the best, and repeats until the query is full.

    A subclass writes `make_network`, and `apl train --agent module:Class` trains it. It learns nothing while it plays.
    Its settings are `LearnedSettings`, or a subclass of them. Without a `checkpoint` it warns that it is untrained.

    Attributes:
        belief: The network that guesses each row's class and whether it is junk. Many features are computed from it.
        network: What `make_network` returned.
        bonus: The weights of the `BONUS` features, in their units. They start at 0.

    Raises:
        InputError: If the checkpoint cannot be read, or is that of another network.
    """

    FEATURES: ClassVar[tuple[str, ...]] = FEATURES
    """The names of the F features of a candidate."""
    slower_for_larger_queries = True
    reads_junk = True
    settings: LearnedSettings

    def __init__(self, task: Task | gym.Env | VectorEnv, seed: int | None = None, **settings: Any) -> None:
        super().__init__(task, seed, **settings)
        name = type(self).__name__
        if not isinstance(self.settings, LearnedSettings):
            raise InputError(f"{name}'s settings must be a subclass of apl_agents.settings.LearnedSettings.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self.rng.integers(1 << 63)))
            self.belief, self.network = BeliefNetwork(), self.make_network(len(FEATURES))
        if not isinstance(self.network, nn.Module):
            raise InputError(f"{name}.make_network must return a torch module, not {self.network!r}.")
        if any(map(nn.parameter.is_lazy, self.network.parameters())):
            raise InputError(f"{name}'s network has a lazy layer, which no checkpoint fits. Give the layer its sizes.")
        self.bonus = nn.Parameter(torch.zeros(len(_BONUS_TERMS)))
        layout = torch.zeros(len(_BONUS_TERMS), len(FEATURES) + 1, len(BONUS))
        for term, (stage, feature, unit) in enumerate(_BONUS_TERMS):
            layout[term, (*FEATURES, "network").index(feature), list(BONUS).index(stage)] = unit
        self._layout: Tensor
        self.register_buffer("_layout", layout, persistent=False)
        self._first_digest: str | None = _digest(self) if list(self.network.parameters()) else None
        self._start()
        self.to(self.task.device).eval()

    @classmethod
    @override
    def default_settings(cls, task: Task) -> LearnedSettings:
        return LearnedSettings()

    def make_network(self, n_features: int) -> nn.Module:
        """Make the network that scores candidates. By default it has two hidden layers of 64.

        Args:
            n_features: F, the length of `FEATURES`.

        Returns:
            A module from features `(B, N, F)` to scores `(B, N)` or `(B, N, 1)`.
        """
        return nn.Sequential(nn.Linear(n_features, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def score(self, features: Tensor, free: Tensor) -> Tensor:
        """Run the network. Override it for one that looks across candidates, and so needs the mask.

        Args:
            features: Of some rows of B tasks, in no order, shape `(B, N, F)`.
            free: Which of them may be picked, shape `(B, N)`. The others' scores are ignored.

        Returns:
            Scores, shape `(B, N)` or `(B, N, 1)`.
        """
        return self.network(features)

    def predict(self, features: Tensor, free: Tensor) -> Tensor:
        """Return what `score` does, as `(B, N)`, or raise an `InputError` if it has another shape."""
        scores = self.score(features, free)
        if not isinstance(scores, Tensor) or scores.shape not in (free.shape, (*free.shape, 1)):
            given = tuple(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise InputError(
                f"{type(self).__name__}'s network must give one score for each candidate, but turned features of "
                f"shape {tuple(features.shape)} into {given}."
            )
        return scores.reshape(free.shape)

    def preferences(self, features: Tensor, free: Tensor, perturbation: Tensor | float = 0.0) -> Tensor:
        """Add the bonus to the network's scores `(B, N)`. Its weights may have a `perturbation` for each task."""
        weights = torch.tensordot(self.bonus + perturbation, self._layout, dims=1)
        trend = features[:, 0, _SHOTS].clamp(max=_LAST_SHOTS) - 1
        stages = torch.stack([torch.ones_like(trend), features[:, 0, _FIRST_ROUND], trend], dim=1)
        weights = (weights @ stages[:, :, None]).mT  # (B, 1, F + 1)
        return (1 + weights[:, :, -1]) * self.predict(features, free) + (weights[:, :, :-1] @ features.mT)[:, 0]

    @torch.no_grad()
    def choose(
        self,
        state: BatchState,
        *,
        perturbation: Tensor | float = 0.0,
        temperature: float = 0.0,
        watcher: Watcher | None = None,
    ) -> Tensor:
        """Pick the queries of B tasks. The keywords are for exploring in training.

        Args:
            state: The tasks.
            perturbation: Added to `bonus`, shape `(B, len(bonus))`.
            temperature: Above 0, each pick is drawn from the softmax of the preferences over this.
            watcher: Called before each pick.

        Returns:
            The rows in the order picked, padded with −1, shape `(B, Q)`.

        Raises:
            InputError: If the network's scores have the wrong shape, or are not numbers.
        """
        self._warn_if_untrained()
        evidence, size = Evidence(state), int(state.query_size.max())
        query = OpenQuery(evidence, self.belief(evidence))
        picks = state.query_size.new_full((len(state.query_size), size), -1)
        at_once = 1 if watcher or temperature else math.ceil(size / _MOST_SCORINGS)
        for place in range(size):
            if place % at_once == 0:
                features = query.features()
                scores = self.preferences(features, query.free, perturbation).masked_fill(~query.free, 0)
                if not scores.isfinite().all():
                    raise InputError(f"{type(self).__name__}'s network gave NaN or infinite scores.")
            if temperature:
                scores += temperature * as_tensor(self.rng.gumbel(size=scores.shape), str(scores.device))
            else:  # the same image again teaches nothing, whatever the weights say
                scores = scores - 1e4 * query.repeats
            best = scores.masked_fill(~query.free, -torch.inf).argmax(dim=1)
            picks[:, place] = best = best.masked_fill(query.wanted == 0, -1)
            if watcher:
                watcher(query, features, best)
            scores = scores - _CROWDING * query.add(best)
        return picks

    @override
    def weights(self, state: State) -> np.ndarray:
        size, count = len(state.indices), int(state.query_size)
        if count >= size:
            return np.ones(size)
        affordable = (
            int(_WORK / (state.probabilities.shape[1] + 20) ** 0.5) - len(state.labels) - len(state.junk_indices)
        )
        enough = max(_FEWEST_ROWS, _ROWS_PER_PICK * count, affordable)
        most = max(min(self.settings.most_rows, enough), 2 * count)
        rows = np.arange(size) if size <= most else self.rng.choice(size, most, replace=False)
        return selection_weights(rows[self.choose(self._as_batch(state, rows))[0].cpu().numpy()], size)

    @deterministic_cuda()
    def forward(self, batch: Batch, state: Any = None, **kwargs: Any) -> Batch:
        """Act for a Tianshou `Collector`, in single environments or in the batched one with `full_state=True`."""
        if not is_batched(batch.obs):
            return super().forward(batch, state, **kwargs)
        tasks = batch_state(dict(batch.obs.items()), self.task.device)
        scores = torch.zeros(len(batch.obs), tasks.row_mask.shape[1] + 1)  # padding goes to the spare column
        return Batch(act=scores.scatter_(1, self.choose(tasks).cpu() % scores.shape[1], 1)[:, :-1].numpy())

    def as_batch(self, state: State) -> BatchState:
        """Make a batch of one task from an observation. Its first n rows are the candidates, in order."""
        return self._as_batch(state, np.arange(len(state.indices)))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the weights of a file that `apl train` wrote.

        Raises:
            InputError: If it cannot be read, is damaged, or is that of another network. Nothing has then changed.
        """
        load_weights(self, load_tensors(path, FORMAT)[0], "weights.", path)
        self.learned_from_validation = True  # training spent validation labels, perhaps those of the set that is scored
        self.weights_digest = _digest(self)

    def _warn_if_untrained(self) -> None:
        """Say once if its weights are still the random first ones, whose results would pass for a trained policy's."""
        first, self._first_digest = self._first_digest, None
        if first is not None and not self.learned_from_validation and first == _digest(self):
            warnings.warn(
                f"{type(self).__name__} is untrained: it has no `checkpoint`, so it picks with random weights. "
                "Give it the agent.safetensors that `apl train` wrote.",
                stacklevel=2,
            )

    def _start(self) -> None:
        """Set the weights to start from."""
        if self.settings.checkpoint is not None:
            self.load(self.settings.checkpoint)

    def _as_batch(self, state: State, rows: np.ndarray) -> BatchState:
        device, answers = self.task.device, np.append(state.labels, np.full(len(state.junk_indices), JUNK))
        asked = state.asked_features
        mean = (state.features.sum(axis=0) + asked.sum(axis=0)) / (len(state.features) + len(asked))
        if len(asked) > (most := max(_MOST_ASKED, _ASKED_PER_PICK * int(state.query_size))):
            kept = self.rng.choice(len(asked), most, replace=False)
            asked, answers = asked[kept], answers[kept]
        features = as_tensor(np.concatenate([state.features[rows], asked]), device)
        points = normalize(features - as_tensor(mean, device), dim=1)
        probabilities = as_tensor(np.pad(state.probabilities[rows], ((0, len(asked)), (0, 0))), device)
        return BatchState(
            cosines=dot_rows(points, points)[None],
            text_cosines=dot_rows(features, as_tensor(state.class_embeddings, device))[None],
            probabilities=probabilities[None],
            answers=torch.as_tensor(np.append(np.full(len(rows), UNASKED), answers), device=device)[None],
            row_mask=torch.ones(1, len(features), dtype=torch.bool, device=device),
            class_mask=torch.ones(1, probabilities.shape[1], dtype=torch.bool, device=device),
            query_size=torch.tensor([int(state.query_size)]).to(device),
        )


class Learned(CandidatePolicy):
    """The `learned` agent: the default network, with weights that were trained on tasks of every family.

    Given a `checkpoint` of the linear form, it plays that form. The training of a subclass starts from these weights.
    """

    learned_from_validation = True
    reads_junk = True
    _linear: LinearPolicy | None

    @override
    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        if self._linear is not None:
            self._linear.reset(seed)

    @override
    def weights(self, state: State) -> np.ndarray:
        return super().weights(state) if self._linear is None else self._linear.weights(state)

    @override
    def choose(self, state: BatchState, **options: Any) -> Tensor:
        if self._linear is not None:
            raise InputError("These weights are of the linear form, which cannot play the batched environment.")
        return super().choose(state, **options)

    @override
    def load(self, path: str | os.PathLike[str]) -> None:
        if is_linear(path):
            self._linear = LinearPolicy(self.task, checkpoint=path, most_rows=self.settings.most_rows)
            self._linear.rng, self.reads_junk, self.weights_digest = self.rng, False, None
        else:
            super().load(path)
            self._linear, self.reads_junk = None, type(self).reads_junk

    @override
    def _start(self) -> None:
        try:
            self.load(self.settings.checkpoint or SHIPPED)
        except InputError as error:
            if self.settings.checkpoint or type(self).make_network is Learned.make_network:
                raise
            raise InputError(
                f"{type(self).__name__} extends Learned, whose weights do not fit another network. "
                "Extend apl_agents.CandidatePolicy."
            ) from error


class Untrained(CandidatePolicy):
    """What the training of `learned` starts from: the product of two heuristics, `herding` and `information`."""

    @override
    def _start(self) -> None:
        *_, last = self.network.children()
        with torch.no_grad():
            for values in last.parameters():
                values.zero_()
            for term, (stage, name, unit) in enumerate(_BONUS_TERMS):
                if stage == "always" and name in ("log_herding", "log_information"):
                    self.bonus[term] = 0.4 / unit
        super()._start()


def _digest(module: nn.Module) -> str:
    contents = hashlib.sha256()
    for values in module.state_dict().values():
        contents.update(values.cpu().double().numpy().tobytes())
    return contents.hexdigest()[:16]


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str, path: str | os.PathLike[str]) -> None:
    """Check the tensors whose names start with `prefix`, which came from `path`, and load them into a module."""
    found = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    shapes, wanted = ({name: value.shape for name, value in each.items()} for each in (found, module.state_dict()))
    if wrong := sorted(name for name in shapes.keys() | wanted if shapes.get(name) != wanted.get(name)):
        raise InputError(
            f"{path} is not a checkpoint of {type(module).__name__}'s network: {wrong[0]} differs. "
            "It needs the class and the settings that it was trained with."
        )
    if wrong := [name for name, value in found.items() if not value.isfinite().all()]:
        raise InputError(f"{path} is damaged: {wrong[0]} holds a number that is not finite.")
    module.load_state_dict(found)
