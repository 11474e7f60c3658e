"""The learners: classifiers that are trained on the labels of an episode."""

from apl_gym.learners.registry import HEADS, LEARNERS

__all__ = ["HEADS", "LEARNERS"]
