"""The learners: classifiers that are trained on the labels of an episode."""

from apl_gym.learners.registry import LEARNERS

__all__ = ["LEARNERS"]
