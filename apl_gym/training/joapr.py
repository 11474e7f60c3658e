"""JoAPR (Guo and Gu 2024), the supplement's Algorithm 1: warm up, partition the labels, refurbish them, retrain."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.config.learner_settings import RobustSettings
from apl_gym.errors import DivergenceError
from apl_gym.training import losses
from apl_gym.training.losses import GCE, Classifier, Lesson
from apl_gym.training.partition import Partition
from apl_gym.training.warm_up import WarmUp


class JoAPR(GCE):
    judges_labels = True

    def __init__(self, lesson: Lesson, settings: RobustSettings, rng: np.random.Generator) -> None:
        super().__init__(lesson, settings, rng)
        self._warm_up = WarmUp(lesson, settings.warm_up)
        self._zero_shot = lesson.zero_shot(lesson.features).softmax(dim=1)
        self._partition = Partition(_array(lesson.weights))
        self._refurbished: Tensor | None = None  # until the warm-up ends

    def score(self, log_p: Tensor) -> Tensor:
        """L_Divide: cross-entropy, with the entropy as the compensation term."""
        return losses.cross_entropy(log_p, self.lesson.targets) + losses.entropy(log_p)

    def begin_epoch(self, epoch: int, classifier: Classifier) -> None:
        lesson, is_first = self.lesson, self._refurbished is None
        log_p = classifier(lesson.features).log_softmax(dim=1)
        if not log_p.isfinite().all():
            raise DivergenceError("Training gave NaN or infinite logits. Lower the learning rate.")
        if is_first and not self._warm_up.is_over(epoch, log_p):
            return
        self._posterior, is_clean = self._partition.split(_array(self.score(log_p)))
        self._belief = (lesson.targets * log_p.exp()).sum(dim=1)  # p(y|x)
        clean = log_p.new_tensor(is_clean)
        trust = clean * log_p.new_tensor(self._posterior) * (1 if is_first else self._belief)  # ω
        guesses = log_p.exp() if lesson.views is None else mean_prediction(classifier, lesson.views)
        if anchor := self._warm_up.anchor:
            guesses = normalize(guesses ** (1 - anchor) * self._zero_shot**anchor, p=1, dim=1, eps=1e-30)
        self._refurbished = refurbish(lesson.targets, guesses, trust)
        self._weights = equal_parts(lesson.weights, clean) if self.settings.equal_parts else lesson.weights

    def loss(self, classifier: Classifier, features: Tensor, batch: Tensor) -> Tensor:
        if self._refurbished is None:
            return self._warm_up_loss(classifier, features, batch)
        features, targets, weights = mix_up(
            (features, self._refurbished[batch], self._weights[batch]), self.settings.mixup, self.rng
        )
        log_p = classifier(normalize(features, dim=-1)).log_softmax(dim=1)
        fit = losses.weighted_mean(losses.cross_entropy(log_p, targets), weights)
        return fit + self.settings.prior_weight * losses.prior_penalty(log_p, weights)  # L_Retrain

    def _warm_up_loss(self, classifier: Classifier, features: Tensor, batch: Tensor) -> Tensor:
        if self.settings.warm_up_loss == "gce":
            return super().loss(classifier, features, batch)
        log_p = classifier(features).log_softmax(dim=1)
        penalty = self.settings.entropy_weight * losses.entropy(log_p)
        each = losses.cross_entropy(log_p, self.lesson.targets[batch]) - penalty
        return losses.weighted_mean(each, self.lesson.weights[batch])

    def clean_probabilities(self) -> np.ndarray:
        """w alone will not do: two Gaussians split the labels even if all are right, or all wrong."""
        raised = self._posterior + (1 - self._posterior) * _array(self._belief)
        mean = np.average(raised, weights=_array(self.lesson.weights))
        return (raised / max(1, mean / self._warm_up.most_clean)).clip(0, 1)


class JoAPRStar(JoAPR):
    def score(self, log_p: Tensor) -> Tensor:
        """Without the compensation term."""
        return losses.cross_entropy(log_p, self.lesson.targets)


def mean_prediction(classifier: Classifier, views: Tensor) -> Tensor:
    """p̄ (m, K), for views (m, L, D)."""
    return classifier(views.flatten(0, 1)).softmax(dim=1).unflatten(0, views.shape[:2]).mean(dim=1)


def refurbish(labels: Tensor, guesses: Tensor, trust: Tensor) -> Tensor:
    """ω·y + (1 − ω)·p̄, squared and renormalised. A noisy label has ω = 0."""
    return normalize(torch.lerp(guesses, labels, trust[:, None]).square(), p=1, dim=1)


def equal_parts(weights: Tensor, clean: Tensor) -> Tensor:
    """Weights under which each part, unless it is empty, sums to 1: on average, the same as equal batches."""
    return weights / torch.where(clean > 0, weights @ clean, weights @ (1 - clean))


def mix_up(batch: tuple[Tensor, ...], concentration: float, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """MixMatch's form: each example is blended with a random partner, and keeps the larger share."""
    if not concentration:
        return batch
    share = float(rng.beta(concentration, concentration))
    partners = torch.as_tensor(rng.permutation(len(batch[0])), device=batch[0].device)
    return tuple(torch.lerp(part, part[partners], min(share, 1 - share)) for part in batch)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(np.float64)
