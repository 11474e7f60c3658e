"""The environment in the forms that other RL code takes, and what is needed to extend them."""

from apl_gym.core.rules import CandidateFeatures, Rule
from apl_gym.envs.plugin_wrappers import load_wrapper
from apl_gym.envs.task_ranges import TaskRanges
from apl_gym.wrappers.dense_state import DenseState
from apl_gym.wrappers.shortlist import Shortlist
from apl_gym.wrappers.task_sampler import TaskSampler

__all__ = ["CandidateFeatures", "DenseState", "Rule", "Shortlist", "TaskRanges", "TaskSampler", "load_wrapper"]
