"""JoAPR (Guo and Gu 2024), the supplement's Algorithm 1: warm up, partition the labels, refurbish them, retrain."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import override

from apl_gym.config.learner_settings import RobustSettings
from apl_gym.errors import DivergenceError
from apl_gym.training import losses
from apl_gym.training.losses import GCE, LargeViews, LogitsFunction, TrainingSet
from apl_gym.training.partition import Partition
from apl_gym.training.warm_up import WarmUp


class JoAPR(GCE):
    """Trains on all labels during a warm-up, and then on labels that are partitioned and refurbished each epoch."""

    estimates_clean_labels = True

    def __init__(self, examples: TrainingSet, settings: RobustSettings, rng: np.random.Generator) -> None:
        super().__init__(examples, settings, rng)
        self._warm_up = WarmUp(examples, settings.warm_up)
        self._zero_shot = examples.zero_shot(examples.features).softmax(dim=1)
        self._partition = Partition(_to_numpy(examples.weights))
        self._refurbished: Tensor | None = None  # until the warm-up ends

    def score(self, log_p: Tensor) -> Tensor:
        """Return each label's L_Divide `(m,)`: cross-entropy, with the entropy as the compensation term."""
        return losses.cross_entropy(log_p, self.examples.targets) + losses.entropy(log_p)

    @override
    def begin_epoch(self, epoch: int, classifier: LogitsFunction) -> None:
        examples, is_first = self.examples, self._refurbished is None
        log_p = classifier(examples.inputs).log_softmax(dim=1)
        if not log_p.isfinite().all():
            raise DivergenceError("Training gave NaN or infinite logits. Lower the learning rate.")
        if is_first and not self._warm_up.is_over(epoch, log_p):
            return
        self._posterior, is_clean = self._partition.split(_to_numpy(self.score(log_p)))
        self._label_probability = (examples.targets * log_p.exp()).sum(dim=1)  # p(y|x)
        clean = log_p.new_tensor(is_clean)
        trust = clean * log_p.new_tensor(self._posterior) * (1 if is_first else self._label_probability)  # ω
        guesses = log_p.exp() if examples.views is None else mean_prediction(classifier, examples.views)
        if share := self._warm_up.zero_shot_share:
            guesses = normalize(guesses ** (1 - share) * self._zero_shot**share, p=1, dim=1, eps=1e-30)
        self._refurbished = refurbish(examples.targets, guesses, trust)
        self._weights = equal_parts(examples.weights, clean) if self.settings.equal_parts else examples.weights

    @override
    def loss(self, classifier: LogitsFunction, features: Tensor, batch: Tensor) -> Tensor:
        if self._refurbished is None:
            return self._warm_up_loss(classifier, features, batch)
        features, targets, weights = mix_up(
            (features, self._refurbished[batch], self._weights[batch]), self.settings.mixup, self.rng
        )
        log_p = classifier(normalize(features, dim=-1)).log_softmax(dim=1)
        fit = losses.weighted_mean(losses.cross_entropy(log_p, targets), weights)
        if self.settings.regulariser == "entropy":
            return fit - self.settings.prior_weight * losses.weighted_mean(losses.entropy(log_p), weights)
        return fit + self.settings.prior_weight * losses.prior_penalty(log_p, weights)  # L_Retrain

    def _warm_up_loss(self, classifier: LogitsFunction, features: Tensor, batch: Tensor) -> Tensor:
        if self.settings.warm_up_loss == "gce":
            return super().loss(classifier, features, batch)
        log_p = classifier(features).log_softmax(dim=1)
        penalty = self.settings.entropy_weight * losses.entropy(log_p)
        each = losses.cross_entropy(log_p, self.examples.targets[batch]) - penalty
        return losses.weighted_mean(each, self.examples.weights[batch])

    def clean_probabilities(self) -> np.ndarray:
        """Return the probability `(m,)` that each label is right.

        The posterior w alone will not do: two Gaussians split the labels even if all are right, or all wrong. So it is
        raised where the model predicts the label, and scaled down to the warm-up's bound on the share of right labels.
        """
        raised = self._posterior + (1 - self._posterior) * _to_numpy(self._label_probability)
        mean = np.average(raised, weights=_to_numpy(self.examples.weights))
        return (raised / max(1, mean / self._warm_up.max_clean_share)).clip(0, 1)


class JoAPRStar(JoAPR):
    """JoAPR*, which scores labels without the compensation term."""

    def score(self, log_p: Tensor) -> Tensor:
        """Return each label's cross-entropy `(m,)`."""
        return losses.cross_entropy(log_p, self.examples.targets)


def mean_prediction(classifier: LogitsFunction, views: Tensor | LargeViews) -> Tensor:
    """Return p̄ `(m, K)`, the mean prediction over views `(m, L, …)`."""
    if isinstance(views, LargeViews):
        return torch.cat([mean_prediction(classifier, block) for block in views.blocks()])
    return classifier(views.flatten(0, 1)).softmax(dim=1).unflatten(0, views.shape[:2]).mean(dim=1)


def refurbish(labels: Tensor, guesses: Tensor, trust: Tensor) -> Tensor:
    """Return the new targets `(m, K)`: ω·y + (1 − ω)·p̄, squared and renormalised.

    Args:
        labels: The given labels y, shape `(m, K)`.
        guesses: The model's predictions p̄, shape `(m, K)`.
        trust: ω, shape `(m,)`. It is 0 for a label that was judged noisy.
    """
    return normalize(torch.lerp(guesses, labels, trust[:, None]).square(), p=1, dim=1)


def equal_parts(weights: Tensor, clean: Tensor) -> Tensor:
    """Rescale weights so that the clean and the noisy part each sum to 1: on average, the same as equal batches."""
    return weights / torch.where(clean > 0, weights @ clean, weights @ (1 - clean))


def mix_up(batch: tuple[Tensor, ...], concentration: float, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """Apply MixMatch's mixup: each example is blended with a random partner, and keeps the larger share."""
    if not concentration:
        return batch
    share = float(rng.beta(concentration, concentration))
    partners = torch.as_tensor(rng.permutation(len(batch[0])), device=batch[0].device)
    return tuple(torch.lerp(part, part[partners], min(share, 1 - share)) for part in batch)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(np.float64)
