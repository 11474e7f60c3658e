"""How `psp` is trained across episodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from tianshou.algorithm.algorithm_base import TrainingStats

from apl_agents.psp.agent import PSP
from apl_bench.training.course import Course
from apl_gym.errors import InputError
from apl_gym.wrappers.task_sampler import TaskSampler

EPISODES_PER_UPDATE = 2


class PSPCourse(Course):
    """The agent's own soft actor-critic, from a replay of the latest episodes. A checkpoint leaves the replay out."""

    agent: PSP
    default_tasks: ClassVar[dict[str, Any]] = {"classes": "all"}

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        shapes = {(count, source.bank.pool.shape[1]) for source in sampler.sources for count in source.class_counts}
        if len(shapes) > 1:
            raise InputError(
                f"psp's networks take one number of classes and one width, but these tasks have {sorted(shapes)}. "
                "Train on one bank, or on banks of one backbone with --set tasks.classes=N."
            )
        task = sampler.largest_task
        agent = PSP(task, seed, **settings)
        if agent.settings.updates_per_round == 0:
            raise InputError("With psp.updates_per_round=0, nothing would be trained.")
        state_bytes = 4 * task.pool_size * (task.dim + 3 * task.n_classes)
        slots = min(agent.settings.replay_size, int(agent.settings.replay_megabytes * 1e6 / state_bytes))
        super().__init__(agent, agent.algorithm, sampler, list(range(EPISODES_PER_UPDATE)), slots)

    def learn(self, new_steps: int) -> TrainingStats:
        return self.agent.algorithm.update(self.collector.buffer, self.agent.settings.updates_per_round * new_steps)

    def save(self, path: Path, command: str) -> None:
        self.agent.save(path)

    def load(self, path: Path, episodes: int) -> None:
        self.agent.load(path)
