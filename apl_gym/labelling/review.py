"""Which labels look wrong."""

import dataclasses

import numpy as np
import torch

from apl_gym.labelling.fitting import Fit
from apl_gym.labelling.records import Answer
from apl_gym.settings import EnvSettings


def judge_settings(settings: EnvSettings) -> EnvSettings:
    """Most learners fit a wrong label as well as a right one, so the mixture judges, whichever learner is in use."""
    return dataclasses.replace(settings, learner="transductive", training="plain", self_training=False)


def doubtful(fit: Fit) -> list[Answer]:
    """Those that are more likely wrong than right and have had no second look, the most doubtful first."""
    if not fit.examples:
        return []
    clean = torch.as_tensor(fit.episode.learner.clean_probabilities).cpu().numpy()  # type: ignore[attr-defined]
    order = np.argsort(clean, kind="stable")
    return [fit.examples[row] for row in order if clean[row] < 0.5 and fit.examples[row].source != "review"]
