"""CoOp (Zhou et al. 2022): context vectors trained through the frozen text encoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from apl_gym.config.learner_settings import PromptSettings
from apl_gym.core.classes import Classes, ClassTexts, TextClassifier
from apl_gym.core.learner import Head, TextHead, is_oracle_label
from apl_gym.core.pool import Pool
from apl_gym.core.trust import trust_in_names
from apl_gym.errors import InputError
from apl_gym.learners.gradient import GradientLearner, schedule_length
from apl_gym.learners.prompts import PromptLayout, Prompts
from apl_gym.utils.timing import work_seconds

FORWARD_COST = 0.5  # the cost of a text pass without gradients, against one with them
_BIAS_WEIGHT = 6.0  # chosen on validation data; much more, and a few Adam steps cannot settle
PUBLISHED_LENGTH = 16
_RANDOM_STD = 0.02
_NUDGE_STD = 0.002

_pass_seconds: dict[tuple[object, ...], float] = {}  # a pass can take a minute, and runs often share their prompts


class CoOp(GradientLearner):
    """Learns context vectors around each class name, by cross-entropy on the labels.

    The `fast` schedule carries the context over from the last round, and the `paper` schedule starts afresh.

    Args:
        classes: The classes.
        settings: The `prompt` group.
        least_length: Unless the settings give a length, random vectors fill a shorter template up to this one.

    Attributes:
        layout: Where the context vectors stand in each class's texts.
        length: The number of context vectors in a prompt.
        trains_once: Whether `fit` does nothing after an episode's first.
    """

    settings: PromptSettings
    prompts: Prompts | None
    is_slow = True
    trains_once = False

    def __init__(self, classes: Classes, settings: PromptSettings, least_length: int = 0) -> None:
        self.settings = settings
        self.schedule_name = settings.schedule
        tower = classes.backbone.text_tower
        template = {"template": classes.template, "random": "{}."}.get(settings.start, settings.start)
        texts = ClassTexts(tower, template, classes.words, classes.descriptions, classes.join)
        words = texts.before + texts.after
        self.length = settings.length or max(len(words), least_length) or PUBLISHED_LENGTH
        if self.length < len(words):
            raise InputError(
                f"prompt.length is {self.length}, but the template {template!r} has {len(words)} tokens. "
                "Give more, or set prompt.start to 'random'."
            )
        self._words = tower.tokens[torch.tensor(words, dtype=torch.int64, device=tower.tokens.device)]
        places = {None: self.length - len(texts.after), "front": 0, "middle": self.length // 2, "end": self.length}
        owners = _context_owners(settings.context, texts.counts)
        self._n_contexts = int(owners[-1]) + 1
        slots = ~(owners[:, None] * self.length + np.arange(self.length))
        before, after = np.hsplit(slots, [places[settings.position]])
        self.layout = PromptLayout(
            backbone=classes.backbone,
            class_names=list(classes.names),
            symbols=texts.prompts(list(zip(before.tolist(), after.tolist(), strict=True))),
            counts=texts.counts,
            combine=settings.combine,
            logit_scale=float(classes.logit_scale),
        )

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Use descriptions with the paper preset, in whose protocol they are part of the learned prompts."""
        return {"descriptions": "builtin"} if preset == "paper" else {}

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self.prompts = None

    def first_context(self, rng: np.random.Generator) -> Tensor:
        """Return the untrained context `(contexts · length, width)`: random vectors, then the template's words."""
        shape = (self._n_contexts, self.length - len(self._words), self._words.shape[1])
        random = self._words.new_tensor(rng.normal(scale=_RANDOM_STD, size=shape))
        return torch.cat([random, self._words.expand(self._n_contexts, -1, -1)], dim=1).flatten(0, 1)

    def first_contexts(self, count: int) -> Tensor:
        """Return several untrained contexts `(count, contexts · length, width)`, which differ."""
        contexts = torch.stack([self.first_context(self.rng) for _ in range(count)])
        return nudged(contexts, self.rng) if count > 1 and self.length == len(self._words) else contexts

    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        is_fast = self.settings.schedule == "fast"
        context = self.prompts.context.clone() if self.prompts and is_fast else self.first_context(self.rng)
        self.train(context, ids, targets, weights)
        self.prompts = Prompts(self.layout, context)

    def train(self, context: Tensor, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        """Train for one round, changing `context` in place."""
        model = partial(self.layout.classifier, context)
        self.descend([context], model, ids, targets, weights, self._anchor_penalty(ids, targets, weights))

    def _anchor_penalty(
        self, ids: np.ndarray, targets: Tensor, weights: Tensor
    ) -> Callable[[TextClassifier], Tensor] | None:
        """Return a Gaussian prior around zero-shot. It widens with more labels, and if they contradict the names."""
        from_oracle = is_oracle_label(weights)
        if self.settings.schedule != "fast" or not self.settings.anchor or not from_oracle.any():
            return None
        pool, per_class = self.pool, float(from_oracle.sum()) / len(self.pool.classes)
        trust = trust_in_names(pool, ids[from_oracle.cpu().numpy()], targets[from_oracle])
        strength = self.settings.anchor * trust / per_class / weights.sum()
        return lambda classifier: strength / 2 * drift(classifier.weights, pool.classes.zero_shot.weights, pool.mean)

    @override
    def logits(self, features: Tensor) -> Tensor:
        return (self.prompts or self.pool.classes.zero_shot).logits(features)

    @override
    def head(self) -> Head:
        return self.prompts.head() if self.prompts else TextHead.of(self.pool.classes.zero_shot)

    @override
    def snapshot(self) -> dict[str, Tensor] | None:
        return {"context": self.prompts.context} | self._snapshot_clean_probabilities() if self.prompts else None

    @override
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.prompts = Prompts(self.layout, snapshot["context"].to(self.pool.device))
        self._restore_clean_probabilities(snapshot)

    def _snapshot_clean_probabilities(self) -> dict[str, Tensor]:
        clean = self.clean_probabilities
        return {} if clean is None else {"clean_probabilities": torch.tensor(clean)}

    def _restore_clean_probabilities(self, snapshot: Mapping[str, Tensor]) -> None:
        if "clean_probabilities" in snapshot:
            self.clean_probabilities = snapshot["clean_probabilities"].cpu().numpy()

    @override
    def estimate_seconds(self, fit_sizes: Sequence[int], *, scored: int, train_views: int) -> list[float] | None:
        scoring = self.scoring_passes(scored)
        passes = [self.text_passes(size) + self.judging_passes(size, train_views) + scoring for size in fit_sizes]
        if self.trains_once:
            passes[1:] = [scoring] * len(passes[1:])
        return [self._seconds_per_pass() * count for count in passes]

    def _seconds_per_pass(self) -> float:
        layout, backbone = self.layout, self.layout.backbone
        key = (backbone.name, str(backbone.device), backbone.precision, *map(len, layout.symbols))
        if key not in _pass_seconds:
            context = self.first_context(np.random.default_rng(0)).requires_grad_()

            def one_pass() -> None:
                (gradient,) = torch.autograd.grad(layout.classifier(context).weights.sum(), context)
                gradient.sum().item()  # waits for a GPU

            _pass_seconds[key] = min(work_seconds(one_pass)[0] for _ in range(2))  # the first also lays out the weights
        return _pass_seconds[key]

    def text_passes(self, examples: int) -> int:
        """Count the text encoder's forward and backward passes in a round with this many examples."""
        return math.prod(schedule_length(self.settings, examples))

    def judging_passes(self, examples: int, views: int) -> float:
        """Count the passes that JoAPR's scoring adds. Here it shares each step's pass."""
        return 0.0

    def scoring_passes(self, images: int) -> float:
        """Count the passes that it takes to classify this many embeddings after a `fit`."""
        return FORWARD_COST


def nudged(contexts: Tensor, rng: np.random.Generator) -> Tensor:
    """Add a little noise to contexts that start from the same words, since training would keep equal ones equal."""
    return contexts + contexts.new_tensor(rng.normal(scale=_NUDGE_STD, size=contexts.shape))


def drift(weights: Tensor, zero_shot: Tensor, mean: Tensor) -> Tensor:
    """Return the squared distance between two sets of class embeddings `(K, D)`, in units of the pool's variance.

    A move along the pool's `mean` favours a class whatever the image. That is how a few labels do most harm, since a
    class without one is only ever pushed down, so it counts more. A move that all classes share changes no prediction.
    """
    moves = weights - zero_shot
    moves = moves - moves.mean(dim=0)
    return (1 - mean @ mean) * moves.square().sum() + _BIAS_WEIGHT * (moves @ mean).square().sum()


def _context_owners(sharing: str, counts: list[int]) -> np.ndarray:
    """Return the index of the context that each text uses."""
    classes = np.repeat(np.arange(len(counts)), counts)
    return {"shared": np.zeros_like(classes), "class": classes, "description": np.arange(len(classes))}[sharing]
