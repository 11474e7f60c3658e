"""The environment in the forms that other people's RL code takes. See docs/rl.md."""

from apl_gym.envs.tasks import TaskRanges
from apl_gym.wrappers.dense_state import DenseState
from apl_gym.wrappers.shortlist import Shortlist
from apl_gym.wrappers.task_sampler import TaskSampler

__all__ = ["DenseState", "Shortlist", "TaskRanges", "TaskSampler"]
