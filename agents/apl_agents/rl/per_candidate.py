"""The trainer of any `CandidatePolicy`."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm
from tianshou.data import ReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step
from typing_extensions import override

from apl_agents.learned.linear import is_linear
from apl_agents.learned.policy import FORMAT, CandidatePolicy, load_weights
from apl_agents.rl.algorithms import BonusSearch, HindsightLearning, QueryPPO
from apl_agents.rl.rollouts import SingleTask, play
from apl_agents.rl.trainer import Progress, Trainer, check_reward
from apl_gym.config import overrides
from apl_gym.core.state import Task
from apl_gym.envs.task_batch import TaskBatch, unsupported_settings
from apl_gym.envs.task_source import DrawnTask
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.tensor_files import load_tensors, save_tensors
from apl_gym.wrappers.task_sampler import TaskSampler

_CPU_VALUES, _GPU_VALUES = 1 << 20, 1 << 27  # cosines in the tasks that are played together
_UPDATE_BYTES = 4 << 30  # what the episodes of an update may keep, unless the user says how many there are


@dataclass(frozen=True, kw_only=True, config=overrides.CHECKED)
class CandidateTraining:
    """How `apl train` trains `learned`, or your own `CandidatePolicy`. Give them as `--set AGENT.NAME=VALUE`."""

    algorithm: Literal["auto", "hindsight+pgpe", "hindsight", "pgpe", "ppo"] = "auto"
    """What learns: "hindsight" teaches the network and the belief, "pgpe" tunes the bonus, and "ppo" trains the network
    and the bonus from rewards alone. Hindsight needs settings that the batched environment can play. "auto" is
    "hindsight+pgpe" with those, and "ppo" with any others."""
    tasks_per_update: PositiveInt = 32
    """The tasks that are drawn for each update. By default they are fewer if so many could take more than 4 GB."""
    pairs_per_task: PositiveInt = 1
    """The pairs of episodes on each task. Under "pgpe", a pair is played with a perturbation and its opposite."""
    exploration: PositiveFloat = 1.0
    """The size of those perturbations, relative to each weight's own scale."""
    learning_rate: PositiveFloat = 0.8
    """The step size of "pgpe"."""
    network_rate: PositiveFloat = 2e-3
    """Adam's learning rate under "hindsight". "ppo" takes a quarter of it."""
    batch_size: PositiveInt = 48
    """The picks in a gradient step of "hindsight", or the queries in one of "ppo"."""
    passes: PositiveInt = 2
    """Passes over each update's episodes."""
    temperature: PositiveFloat = 0.15
    """Under "ppo", picks are drawn from the softmax of the scores over this. The trained agent takes the best."""


class CandidateTrainer(Trainer):
    """Play a `CandidatePolicy` on drawn tasks, and update it with the chosen algorithms.

    Args:
        policy_class: The policy to train.
        sampler: Its tasks and settings are played in batches, or one at a time where a batch cannot honour them.
        seed: Fixes the first weights.
        settings: Changes to `CandidateTraining`, and to the policy's own settings.

    Attributes:
        defaults: The keywords of `TaskSampler` with which `apl train` makes the sampler.
        policy: The policy that plays and is updated.
        agent: The average of its weights so far, later updates counting more. It wanders less, and is what is saved.
        algorithms: The Tianshou algorithms.

    Raises:
        InputError: If a setting or the network is wrong, or hindsight is asked for where it cannot be had.
    """

    agent: CandidatePolicy
    defaults: ClassVar[Mapping[str, Any]] = {
        "reward": "accuracy",
        "tasks": {
            "families": ("clean", "long_tail", "junk") * 2 + ("near_copies", "wrong_answers", "misleading_names"),
            "mixed": 0.05,
            "classes": (6, 13),
            "neighbourhood": 1.4,
            "pool_per_class": (20, 40),
            "imbalance": (1, 1.5),
            "rounds": 8,
            "query_per_class": (0.9, 1.1),
            "held_out_per_class": 30,
        },
    }

    def __init__(
        self,
        policy_class: type[CandidatePolicy],
        sampler: TaskSampler,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        check_reward(sampler)
        if sampler.settings.evaluate_on != "val":
            raise InputError("Training never looks at test data. Leave out `evaluate_on`.")
        changes, own = _split_settings(policy_class, sampler.largest_task, settings or {})
        training = overrides.override(CandidateTraining(), changes)
        self._sampler, self._unsupported = sampler, unsupported_settings(sampler.settings)
        if training.algorithm == "auto":
            training = dataclasses.replace(training, algorithm="ppo" if self._unsupported else "hindsight+pgpe")
            if self._unsupported:
                self.notes = [f"It trains by PPO, which is slower, as hindsight needs {'; '.join(self._unsupported)}."]
        if "hindsight" in training.algorithm and self._unsupported:
            raise InputError(f"Hindsight needs {'; '.join(self._unsupported)}. The algorithms ppo and pgpe do not.")
        if "tasks_per_update" not in changes:
            training = dataclasses.replace(training, tasks_per_update=_tasks_that_fit(training, sampler.largest_task))
        self.training, self.policy = training, policy_class(sampler.largest_task, seed, **own)
        _check_network(self.policy, needs_weights=training.algorithm != "pgpe")
        self.policy.learned_from_validation = True
        self.needed_settings = {name: value for name, value in own.items() if name != "checkpoint"}
        self.agent, self.settings = copy.deepcopy(self.policy), vars(self.policy.settings) | vars(training)
        self.algorithms: list[OnPolicyAlgorithm] = []
        policy, rate = self.policy, training.network_rate
        if "hindsight" in training.algorithm:
            self.algorithms.append(HindsightLearning(policy=policy, learning_rate=rate))
        if "pgpe" in training.algorithm:
            self.algorithms.append(BonusSearch(policy=policy, learning_rate=training.learning_rate))
        if training.algorithm == "ppo":
            self.algorithms.append(QueryPPO(policy=policy, temperature=training.temperature, learning_rate=rate / 4))
        self._updates = 0

    @override
    @deterministic_cuda()
    def train_step(self, seed: int) -> Progress:
        """Play the episodes of one update, and learn from them. Give each call another `seed`."""
        self.policy.reset(seed)
        start, training = time.perf_counter(), self.training
        with torch.random.fork_rng(devices=[]), policy_within_training_step(self.policy):
            torch.manual_seed(seed)  # for a network with dropout
            buffer = self.collect()
            episodes = int(buffer.done.sum())
            metrics = {
                "return": buffer.rew.sum() / episodes,
                "steps_per_second": len(buffer) / (time.perf_counter() - start),
            }
            for algorithm in self.algorithms:
                metrics |= algorithm.update(buffer, training.batch_size, training.passes).get_loss_stats_dict()
        self.policy.eval()
        self._updates += 1
        for average, value in zip(self.agent.state_dict().values(), self.policy.state_dict().values(), strict=True):
            if not value.isfinite().all():
                raise InputError("Training has made a weight NaN or infinite. Lower `network_rate`.")
            average.copy_(average.lerp(value, 5 / (self._updates + 4)) if value.is_floating_point() else value)
        return Progress(episodes, len(buffer), metrics)

    @deterministic_cuda()
    def collect(self) -> ReplayBuffer:
        """Draw the tasks of an update, and play each of them several times."""
        training, sampler, policy, rng = self.training, self._sampler, self.policy, self.policy.rng
        tasks = [
            sampler.sources[rng.integers(len(sampler.sources))].draw(rng) for _ in range(training.tasks_per_update)
        ]
        tasks.sort(key=lambda task: (len(task.members), len(task.rows)))  # neighbours need little padding
        numbers = np.repeat(range(len(tasks)), 2 * training.pairs_per_task).tolist()
        half = rng.choice([-1.0, 1.0], (len(numbers) // 2, len(policy.bonus)))
        noise = np.stack([half, -half], axis=1).reshape(len(numbers), -1)
        buffer = ReplayBuffer(sum(tasks[number].rounds for number in numbers))
        ways: dict[str, Any] = {
            "exploration": training.exploration * ("pgpe" in training.algorithm),
            "temperature": training.temperature * (training.algorithm == "ppo"),
        }
        if self._unsupported:
            seeds = rng.integers(1 << 63, size=len(tasks)).tolist()
            for place, number in enumerate(numbers):
                single = SingleTask(sampler, tasks[number], seeds[number], policy)
                play(policy, single, [number], buffer, noise=noise[place : place + 1], **ways)
            return buffer
        has_hindsight, size = "hindsight" in training.algorithm, self._batch_size(tasks)
        for some in (slice(start, start + size) for start in range(0, len(numbers), size)):
            played = [tasks[number] for number in numbers[some]]
            batch = TaskBatch(played, sampler.settings, policy.bonus.device, hindsight=has_hindsight)
            hindsight = batch.hindsight() if has_hindsight else None
            play(policy, batch, numbers[some], buffer, noise=noise[some], hindsight=hindsight, **ways)
        return buffer

    @override
    def save(self, path: str | Path, command: str = "") -> None:
        """Write a checkpoint, which the policy's `checkpoint` setting takes. `command` goes into its metadata."""
        tensors = self.agent.state_dict(prefix="weights.") | self.policy.state_dict(prefix="latest.")
        for number, optimiser in enumerate(self._optimisers()):
            for place, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser.{number}.{place}.{name}": value for name, value in state.items()}
        save_tensors(path, FORMAT, tensors, {"command": command})

    @override
    def load(self, path: Path, episodes: int) -> None:
        tensors, _ = load_tensors(path, FORMAT)
        load_weights(self.agent, tensors, "weights.", path)
        load_weights(self.policy, tensors, "latest.", path)
        for number, optimiser in enumerate(self._optimisers()):
            states: dict[int, dict[str, torch.Tensor]] = {}
            for key in (key for key in tensors if key.startswith(f"optimiser.{number}.")):
                *_, place, name = key.split(".")
                states.setdefault(int(place), {})[name] = tensors[key]
            optimiser.load_state_dict(optimiser.state_dict() | {"state": states})
        self._updates = episodes // (2 * self.training.pairs_per_task * self.training.tasks_per_update)

    def _optimisers(self) -> list[Any]:
        return [optimiser for algorithm in self.algorithms for optimiser in algorithm._optimizers]

    def _batch_size(self, tasks: list[DrawnTask]) -> int:
        """Return how many episodes to play at once. On a CPU, their cosines should stay in the cache."""
        values = np.mean([len(task.rows) ** 2 for task in tasks])
        return max(2, int((_CPU_VALUES if self.policy.bonus.is_cpu else _GPU_VALUES) / values) // 2 * 2)


def _split_settings(
    policy_class: type[CandidatePolicy], task: Task, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split settings into those of the training and the policy's own."""
    defaults, name = policy_class.default_settings(task), policy_class.__name__
    of_training = {field.name for field in dataclasses.fields(CandidateTraining)}
    own = {field.name for field in dataclasses.fields(defaults)} if dataclasses.is_dataclass(defaults) else set()
    if shared := sorted(own & of_training):
        raise InputError(f"{name}'s setting `{shared[0]}` has the name of a setting of the training. Rename it.")
    for key in settings.keys() - own - of_training:
        raise unknown_name("setting", key, own | of_training)
    if is_linear(settings.get("checkpoint")):
        raise InputError(f"{settings['checkpoint']} is of the linear form, which only learned.algorithm=linear trains.")
    changes = {key: value for key, value in settings.items() if key in of_training}
    return changes, {key: value for key, value in settings.items() if key in own}


@deterministic_cuda()
def _check_network(policy: CandidatePolicy, *, needs_weights: bool) -> None:
    """Refuse a network that could not be trained, before any episode is played."""
    name = type(policy).__name__
    for key, _ in policy.named_parameters():
        if key.partition(".")[0] not in ("belief", "network", "bonus"):
            raise InputError(f"{name}'s parameter {key} would not be trained. Make it part of `make_network`'s module.")
    if needs_weights and not any(values.requires_grad for values in policy.network.parameters()):
        raise InputError(
            f"{name}'s network has no parameters to train. Keep its layers in attributes or an nn.ModuleList, "
            "or set algorithm=pgpe to tune only the bonus."
        )
    features = policy.bonus.new_zeros(2, 3, len(policy.FEATURES))
    with torch.no_grad():
        policy.predict(features, features[:, :, 0] == 0)


def _tasks_that_fit(training: CandidateTraining, largest: Task) -> int:
    """Return how many tasks an update can keep. PPO keeps every pick's features, and hindsight the cosines."""
    picks = min(largest.rounds * largest.query_size, largest.pool_size)
    if training.algorithm == "ppo":
        row_bytes = 2 * picks * len(CandidatePolicy.FEATURES)
    else:
        row_bytes = 4 * (largest.pool_size + largest.rounds * largest.n_classes)
    task_bytes = 2 * training.pairs_per_task * largest.pool_size * row_bytes
    return min(training.tasks_per_update, max(1, _UPDATE_BYTES // task_bytes))
