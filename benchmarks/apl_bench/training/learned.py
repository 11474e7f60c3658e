"""How `learned` is trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tianshou.algorithm.algorithm_base import TrainingStats

from apl_agents.learned import weights_file
from apl_agents.learned.search import PGPE, Explorer
from apl_bench.storage import write_whole
from apl_bench.training.course import Course
from apl_gym.errors import InputError
from apl_gym.wrappers.task_sampler import TaskSampler


class LearnedCourse(Course):
    agent: Explorer
    algorithm: PGPE

    def __init__(self, sampler: TaskSampler, seed: int, settings: Mapping[str, Any]) -> None:
        if sampler.settings.reward == "hybrid":
            raise InputError("The hybrid reward says nothing of which labels help. Use accuracy or likelihood.")
        agent = Explorer(sampler.largest_task, seed, **settings)
        tasks, pairs = agent.settings.tasks_per_update, agent.settings.pairs_per_task
        places = [task for task in range(tasks) for _ in range(2 * pairs)]
        super().__init__(agent, PGPE(policy=agent), sampler, places, slots=0)

    def learn(self, new_steps: int) -> TrainingStats:
        stats = self.algorithm.update(self.collector.buffer, batch_size=None, repeat=1)
        self.collector.reset_buffer()
        return stats

    def save(self, path: Path, command: str) -> None:
        tables = {"weights": self.agent.table, "centre": self.agent.centre.detach().numpy()}
        write_whole(path, weights_file.to_bytes(tables, command))

    def load(self, path: Path, episodes: int) -> None:
        self.agent.table = weights_file.read(path)
        self.agent.centre.data = torch.from_numpy(weights_file.read(path, "centre"))
        self.algorithm.updates = episodes // self.episodes_per_update
