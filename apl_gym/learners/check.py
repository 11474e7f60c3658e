"""Test a learner on a small made-up pool, and say what is wrong with it."""

from typing import Any

from apl_gym.learners.registry import check_learner_choice


def check_learner(learner: Any) -> None:
    """Test a learner."""
    check_learner_choice(learner)
