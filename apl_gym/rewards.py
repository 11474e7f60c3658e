"""The paper's reward, and the gain on validation data."""

import torch
from torch import Tensor

from apl_gym.episode import Episode
from apl_gym.evaluation import HeldOut
from apl_gym.self_training import Labelled
from apl_gym.settings import HybridSettings


def mean_gap(scores: Tensor, labels: Tensor) -> float:
    """Eq. 5, averaged: how far the label's score falls short of the best class's. An empty mean is 0."""
    if not len(labels):
        return 0.0
    return float((scores.amax(dim=1) - scores.gather(1, labels[:, None])[:, 0]).mean())


def student_gap(episode: Episode, examples: Labelled, settings: HybridSettings) -> float:
    logits = episode.logits(episode.pool.samples(examples.ids))
    scores = logits.softmax(dim=1) if settings.gaps == "probabilities" else logits / episode.pool.classes.logit_scale
    return mean_gap(scores, torch.tensor(examples.labels, device=logits.device))


def hybrid_reward(ms_indicator: float, real_gap: float, pseudo_gap: float, settings: HybridSettings) -> float:
    """Eq. 4."""
    factor = {"keep": ms_indicator, "negate": -ms_indicator, "drop": 1.0}[settings.indicator]
    return factor * (real_gap + settings.beta * pseudo_gap) + 0.0  # adding 0.0 turns −0.0 into 0.0


def validation_score(episode: Episode, validation: HeldOut, reward: str) -> float:
    """The `accuracy` and `likelihood` rewards are gains in this. They use labels that nobody paid for."""
    return (validation.accuracy if reward == "accuracy" else validation.log_likelihood)(episode.logits)
