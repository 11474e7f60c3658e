"""XPL (Chakraborty et al. 2024): two prompts, each with visual tokens, that teach each other on unlabelled images."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize, one_hot
from typing_extensions import override

from apl_gym.backbones.base import Backbone
from apl_gym.config.env_settings import EnvSettings, ViewSettings
from apl_gym.core.classes import Classes, text_logits
from apl_gym.core.learner import Head, TextHead
from apl_gym.core.pool import Pool
from apl_gym.data.images import make_view, strongly_augmented, without_colour
from apl_gym.errors import InputError
from apl_gym.learners.coop import PUBLISHED_LENGTH, CoOp, nudged
from apl_gym.learners.gradient import optimise, paper_batches, schedule_length
from apl_gym.utils.arrays import in_blocks
from apl_gym.utils.timing import work_seconds

_TRIAL_IMAGES = 4


class XPLParameters(NamedTuple):
    """The two paths' contexts, and the map that turns either into visual tokens."""

    context: Tensor  # (vectors, width), of the path that predicts
    short_context: Tensor  # (vectors / 2, width)
    weight: Tensor  # (the image encoder's width, width)
    bias: Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class VisualHead(Head):
    """One path's classifier. Every image goes through the image encoder, together with the visual tokens.

    Attributes:
        backbone: The model.
        tokens: The visual tokens, shape `(vectors, the image encoder's width)`.
        weights: As in `TextHead`.
        log_shares: As in `TextHead`.
    """

    kind = "visual"
    reads = "images"
    backbone: Backbone
    tokens: Tensor
    weights: Tensor
    log_shares: Tensor | None = None

    @override
    def logits(self, features: Tensor) -> Tensor:
        tower = self.backbone.image_tower
        embeddings = torch.cat([tower(images, self.tokens) for images in features.split(tower.chunk_images)])
        return text_logits(normalize(embeddings, dim=-1), self.weights, self.log_shares)

    @override
    def to_tensors(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return super().to_tensors()[0], {}

    @classmethod
    @override
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], backbone: Callable[[], Backbone]
    ) -> Self:
        return cls(backbone=backbone(), **tensors)


class Lesson(NamedTuple):
    """What one path is trained on in a step. Its loss is the sum of each image's cross-entropy times its weight."""

    images: Tensor  # (n, 3, H, W)
    targets: Tensor  # (n, K)
    weights: Tensor  # (n,)


class XPL(CoOp):
    """Trains two `VisualHead`s on the labels and on each other's guesses. `prompts` stays None: export `head()`."""

    reads = "images"
    takes_pseudo_labels = False
    takes_robust_training = False
    _parameters: XPLParameters | None = None
    _head: VisualHead | None = None

    def __init__(self, classes: Classes, settings: EnvSettings) -> None:
        self.check_settings(settings, lambda: classes.backbone)
        super().__init__(classes, settings.prompt, PUBLISHED_LENGTH)
        self._short = CoOp(classes, replace(settings.prompt, length=None), max(1, self.length // 2))
        self._xpl, self._backbone = settings.xpl, classes.backbone
        self._weak = without_colour(ViewSettings(crop_scale=(settings.xpl.least_crop, 1.0), flip=settings.xpl.flip))

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Return the settings of the XPL paper, or more steps than CoOp's. It draws its own views."""
        own = {"learning_rate": 0.005} if preset == "paper" else {"steps": 50}
        return {"views": 0, "prompt": {"context": "shared", "anchor": 0.0, "epochs": 250, "batch_size": 40, **own}}

    @classmethod
    @override
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        return False

    @classmethod
    @override
    def check_settings(cls, settings: EnvSettings, backbone: Callable[[], Backbone]) -> None:
        if settings.prompt.context != "shared":
            raise InputError("xpl makes one set of visual tokens for all classes, so prompt.context must be 'shared'.")
        backbone().image_weights()

    @override
    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        super().reset(pool, rng)
        self._parameters = self._head = None

    def first_parameters(self, rng: np.random.Generator) -> XPLParameters:
        """Return untrained parameters. The map is drawn as torch draws a linear layer."""
        context, rows = self.first_context(rng), self._backbone.image_tower.width
        width = context.shape[1]
        layer = (context.new_tensor(rng.uniform(-1, 1, shape) / math.sqrt(width)) for shape in ((rows, width), (rows,)))
        short = self._short.first_context(rng)
        return XPLParameters(context, nudged(short, rng) if short.equal(context) else short, *layer)

    def paths(self, parameters: XPLParameters) -> list[VisualHead]:
        """Return the classifiers of the long and of the short path."""
        heads = []
        for layout, context in ((self.layout, parameters.context), (self._short.layout, parameters.short_context)):
            text, tokens = layout.classifier(context), linear(context, parameters.weight, parameters.bias)
            heads.append(
                VisualHead(backbone=self._backbone, tokens=tokens, weights=text.weights, log_shares=text.log_shares)
            )
        return heads

    @torch.enable_grad()
    @override
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        carried = self._parameters if self.settings.schedule == "fast" else None
        first = carried or self.first_parameters(self.rng)
        parameters = XPLParameters(*(tensor.clone().requires_grad_() for tensor in first))
        unlabelled = np.setdiff1d(np.arange(self.pool.size), np.concatenate([ids, self.junk]))
        labelled_batches = _batches(len(ids), self.settings.batch_size, self.rng)
        unlabelled_batches = _batches(len(unlabelled), self._xpl.ratio * self.settings.batch_size, self.rng)

        def loss() -> Tensor:
            paths, batch = self.paths(parameters), next(labelled_batches)
            images = self._pixels(self._weak_views(ids[batch]))
            taught = Lesson(images, targets[batch], weights[batch] / weights[batch].sum())
            guessed = self.exchange(paths, unlabelled[next(unlabelled_batches)])
            return torch.stack([_loss(path, [taught, *own]) for path, own in zip(paths, guessed, strict=True)]).sum()

        steps = self._epoch_steps(len(ids), len(unlabelled))
        optimise(parameters, self.settings, steps, lambda: (loss() for _ in range(steps)))
        self._keep(XPLParameters(*(tensor.detach() for tensor in parameters)))

    @torch.no_grad()
    def exchange(self, paths: Sequence[VisualHead], ids: np.ndarray) -> list[list[Lesson]]:
        """Return for each path the other's confident guesses on weak views, to be learned on strong ones."""
        if not len(ids):
            return [[] for _ in paths]
        weak = self._weak_views(ids)
        easy, hard = self._pixels(weak), self._pixels([strongly_augmented(view, self.rng) for view in weak])
        lessons = []
        for teacher in reversed(paths):
            confidence, guesses = teacher.logits(easy).softmax(dim=1).max(dim=1)
            sure = confidence >= self._xpl.threshold
            targets = one_hot(guesses, len(self.pool.classes))[sure].float()
            weights = targets.new_full((len(targets),), self._xpl.weight / len(ids))
            lessons.append([Lesson(hard[sure], targets, weights)] if len(targets) else [])
        return lessons

    def _weak_views(self, ids: np.ndarray) -> list[Image]:
        # One image at a time, since a batch of photos at their own size would take gigabytes.
        images = (image for one in ids[:, None] for image in self.pool.images(one))
        return [make_view(image, self._backbone.image_size, self._weak, self.rng) for image in images]

    def _pixels(self, images: Sequence[Image]) -> Tensor:
        return torch.stack(list(map(self._backbone.preprocess, images))).to(self.pool.device)

    def _epoch_steps(self, labelled: int, unlabelled: int) -> int:
        """Count the steps of a pass over the unlabelled images, or over the labelled ones if there are no others."""
        if self.settings.schedule == "fast":
            return 1
        size = self.settings.batch_size
        others = self._xpl.ratio * size
        return paper_batches(unlabelled, others) if unlabelled and others else paper_batches(labelled, size)

    def _keep(self, parameters: XPLParameters) -> None:
        self._parameters, self._head = parameters, self.paths(parameters)[0]

    @override
    def logits(self, features: Tensor) -> Tensor:
        if self._head:
            return self._head.logits(features)
        return super().logits(self._backbone.encode_images(features).to(features.device))

    @override
    def head(self) -> Head:
        return self._head or TextHead.of(self.pool.classes.zero_shot)

    @override
    def snapshot(self) -> dict[str, Tensor] | None:
        return self._parameters._asdict() if self._parameters else None

    @override
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self._keep(XPLParameters(*(snapshot[name].to(self.pool.device) for name in XPLParameters._fields)))

    @override
    def estimate_seconds(self, fit_sizes: Sequence[int], *, scored: int, train_views: int) -> list[float] | None:
        """Count the passes through the image encoder, as if every guess were confident."""
        forward, both = self._seconds_per_image()
        settings, seconds = self.settings, []
        for size in fit_sizes:
            epochs, _ = schedule_length(settings, size)
            others = self.pool.size - size
            labelled, unlabelled = min(size, settings.batch_size), min(others, self._xpl.ratio * settings.batch_size)
            step = 2 * (self._seconds_per_pass() + labelled * both + unlabelled * (forward + both))
            seconds.append(epochs * self._epoch_steps(size, others) * step + scored * forward)
        return seconds

    def _seconds_per_image(self) -> tuple[float, float]:
        """Time a pass through the image encoder without gradients, and one with them."""
        tower, side = self._backbone.image_tower, self._backbone.image_size
        images = torch.zeros(_TRIAL_IMAGES, 3, side, side, device=self._backbone.device)

        def one_pass(tokens: Tensor) -> None:
            total = tower(images, tokens).sum()
            (torch.autograd.grad(total, tokens)[0].sum() if tokens.requires_grad else total).item()  # waits for a GPU

        def best(tokens: Tensor) -> float:
            return min(work_seconds(lambda: one_pass(tokens))[0] for _ in range(2)) / _TRIAL_IMAGES

        tokens = images.new_ones(self.length, tower.width)
        return best(tokens), best(tokens.requires_grad_())


def _loss(path: VisualHead, lessons: Sequence[Lesson]) -> Tensor:
    """Return a scalar with the gradient of a path's loss.

    The activations of a whole step would take tens of gigabytes. So the images go backward a chunk at a time, as far as
    the tokens and the class embeddings, and the result hands those gradients on.
    """
    tokens, weights = (tensor.detach().requires_grad_() for tensor in (path.tokens, path.weights))
    detached, size = replace(path, tokens=tokens, weights=weights), path.backbone.image_tower.chunk_images
    for lesson in lessons:
        for images, targets, shares in zip(*(part.split(size) for part in lesson), strict=True):
            (cross_entropy(detached.logits(images), targets, reduction="none") @ shares).backward()
    assert tokens.grad is not None
    assert weights.grad is not None
    return (path.tokens * tokens.grad).sum() + (path.weights * weights.grad).sum()


def _batches(count: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of positions without end, shuffled anew for each pass. They are empty if `count` or `size` is 0."""
    if not count or not size:
        yield from itertools.repeat(np.zeros(0, np.int64))
    while True:
        yield from in_blocks(rng.permutation(count), size)[: paper_batches(count, size)]
