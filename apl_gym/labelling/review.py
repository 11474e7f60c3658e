"""Which labels look wrong."""

from typing import Any

import numpy as np

from apl_gym.labelling.fitting import Fit
from apl_gym.labelling.records import Answer
from apl_gym.options import override
from apl_gym.settings import EnvSettings

# A second look is cheap, and the images asked are hard: few slips ever become more likely wrong than right.
_ODDS_RATIO = 2


def judge_settings(settings: EnvSettings) -> EnvSettings:
    """Most learners fit a wrong label as well as a right one, so the mixture judges, whichever learner is in use."""
    return override(settings, {"learner": "transductive", "training": "plain", "transductive": {"cross_check": True}})


def doubtful(fit: Fit) -> list[Answer]:
    """Those with twice the usual odds of being wrong that have had no second look, the most doubtful first."""
    judge: Any = fit.episode.learner
    clean, usual = judge.clean_probabilities, judge.noise_rate
    stands_out = (1 - clean) * (1 - usual) > _ODDS_RATIO * clean * usual
    listed = (fit.examples[row] for row in np.argsort(clean, kind="stable") if stands_out[row])
    return [answer for answer in listed if answer.source != "review"]
