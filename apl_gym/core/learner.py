"""The interface of learners, and the heads in which a trained classifier is exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np
from torch import Tensor
from typing_extensions import override

from apl_gym.backbones.base import Backbone
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.learner_settings import RobustSettings, Training
from apl_gym.core.classes import TextClassifier, text_logits
from apl_gym.core.pool import Input, Pool, centre
from apl_gym.errors import InputError
from apl_gym.utils.devices import dot_rows

Need = Literal["local_features", "images", "teachers"]


class Learner(ABC):
    """Base class of learners: classifiers of image embeddings that are trained once a round.

    A subclass implements `fit` and `logits`. Everything else has a default. A learner sees the pool's embeddings
    and the class names, but no label except those passed to `fit`. Pass a subclass to the environment as
    `learner=MyLearner` or `learner="module:MyLearner"`, and it is made with no arguments. `apl_gym.check_learner`
    tests one.

    Attributes:
        pool: The episode's images, set by `reset`. None before the first reset.
        rng: The generator from which every random choice must come, set by `reset`.
        junk: The pool ids that have been answered as belonging to no class, shape `(j,)`, set before each `fit`. They
            are never among its examples. A learner that makes its own use of the unlabelled pool should leave them out.
        reads: What `logits` takes: "embeddings" `(n, D)`; "local_features" `(n, 1 + M, D)`, which is each embedding
            followed by those of M places in the image; or "images" `(n, 3, H, W)`, as the backbone takes them.
        needs: What else the bank must keep for `fit`: any of "local_features", "images" and "teachers". A bank that
            is made from images then keeps it, and a ready one that lacks it is refused before any work is done.
        takes_pseudo_labels: Whether self-training adds pseudo-labels to the examples. Set it to False if the learner
            makes its own use of the unlabelled pool.
        needs_labels: Whether `fit` needs at least one example. If False, `shots=0` fits the learner at reset.
        takes_robust_training: Whether the environment's `training` keyword (GCE, JoAPR) applies. It does to every
            `GradientLearner`.
        is_slow: Whether a round takes seconds or more on a CPU. Experiments then play fewer seeds by default, and
            give each run all the cores.
        schedule_name: What results record as the prompt schedule: "fast", "paper", or "none" without prompts.
        prompts: The learned `apl_gym.Prompts`, or None if there are none.
        clean_probabilities: For each example of the last `fit`, the probability that its label is right, shape
            `(m,)`. None if the learner does not estimate it.
    """

    pool: Pool = None  # type: ignore[assignment]  # always set by the time that `fit` and `logits` run
    rng: np.random.Generator
    junk: np.ndarray = np.zeros(0, np.int64)
    reads: Input = "embeddings"
    needs: tuple[Need, ...] = ()
    takes_pseudo_labels: bool = True
    needs_labels: bool = True
    takes_robust_training: bool = False
    is_slow: bool = False
    schedule_name: str = "none"
    prompts: Any = None
    clean_probabilities: np.ndarray | None = None

    def reset(self, pool: Pool, rng: np.random.Generator) -> None:
        """Begin an episode, and forget all training. An override must call `super().reset(pool, rng)`.

        Args:
            pool: The episode's images and classes.
            rng: The generator from which every random choice must come.
        """
        self.pool = pool
        self.rng = rng
        self.junk = np.zeros(0, np.int64)

    @abstractmethod
    def fit(self, ids: np.ndarray, targets: Tensor, weights: Tensor) -> None:
        """Train on all the episode's examples so far. The arguments must be left unchanged.

        The oracle's labels come first, and then self-training's pseudo-labels. An oracle's label always has weight 1
        and a pseudo-label has `ust.weight`, so `weights == 1` picks out the labels that are to be fully trusted. With
        `ust.weight=1`, as in the paper, pseudo-labels are meant to count as the oracle's and cannot be told apart.

        Args:
            ids: The examples' pool ids, shape `(m,)`. `self.pool.features(ids)` gives their embeddings.
            targets: Class probabilities, shape `(m, K)`. The environment's are one-hot. A class may have no example.
            weights: Each example's weight in the loss, shape `(m,)`.
        """

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Classify embeddings, each on its own. Until an episode's first `fit`, zero-shot logits are used instead.

        Args:
            features: Unit-length image embeddings, shape `(n, D)`, unless `reads` names another form. They need not
                come from the pool.

        Returns:
            Logits, shape `(n, K)`. A class can be ruled out with minus infinity.
        """

    def logits_given(self, features: Tensor, zero_shot: Tensor) -> Tensor:
        """Return the same as `logits`. Override it to reuse zero-shot probabilities that are already computed.

        Args:
            features: Unit-length image embeddings, shape `(n, D)`.
            zero_shot: Their zero-shot probabilities, shape `(n, K)`.

        Returns:
            Logits, shape `(n, K)`.
        """
        return self.logits(features)

    def head(self) -> "Head":
        """Return the trained classifier without the pool, which `apl_gym.Classifier` exports.

        Returns:
            A head that gives the same logits as `logits`, and that later training leaves unchanged.

        Raises:
            InputError: By default, since the learner cannot be exported.
        """
        raise InputError(f"{type(self).__name__} cannot be exported: it needs a `head` method.")

    def snapshot(self) -> dict[str, Tensor] | None:
        """Return all that `fit` has changed except `rng`, so that an interrupted run need not fit again.

        Returns:
            Tensors by name, for `restore`. None, the default, means that the run fits again.
        """
        return None

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Load a snapshot in place of a `fit`. It is called after `reset`.

        Args:
            snapshot: What `snapshot` returned.

        Raises:
            NotImplementedError: By default. A learner that overrides `snapshot` must override this too.
        """
        raise NotImplementedError(f"{type(self).__name__} has `snapshot`, so it needs `restore` too.")

    def set_training(self, training: Training, robust: RobustSettings) -> None:  # noqa: B027 (an optional hook)
        """Receive the environment's choice of loss. Override it if `takes_robust_training` is True.

        Args:
            training: "plain", "gce", "joapr" or "joapr_star".
            robust: The settings of GCE and JoAPR.
        """

    @classmethod
    def default_settings(cls, preset: str) -> dict[str, Any]:
        """Return the environment keywords that come with this learner, such as `{"max_candidates": 500}`.

        Args:
            preset: The environment's preset, "default" or "paper".

        Returns:
            Keywords that override the preset's, and that the user's override. By default none.
        """
        return {}

    @classmethod
    def trains_on_views(cls, settings: EnvSettings) -> bool:
        """Say whether `fit` reads `pool.train_views`, which are only embedded if it does.

        Args:
            settings: The environment's settings.

        Returns:
            By default, whether the prompts' schedule is "paper".
        """
        return settings.prompt.schedule == "paper"

    @classmethod  # noqa: B027 (an optional hook)
    def check_settings(cls, settings: EnvSettings, backbone: Callable[[], Backbone]) -> None:
        """Refuse settings or a model that the learner cannot work with. It is called before images are embedded.

        Args:
            settings: The environment's settings.
            backbone: Loads the model.
        """

    def estimate_seconds(self, fit_sizes: Sequence[int], *, scored: int, train_views: int) -> list[float] | None:
        """Predict how long an episode's rounds take, for a learner that is too slow to be timed on a trial round.

        It is called after `reset`.

        Args:
            fit_sizes: The number of examples in each `fit` of the episode.
            scored: The number of embeddings that are classified after each `fit`.
            train_views: The number of training views of each image.

        Returns:
            Seconds for each of `fit_sizes`. None, the default, means that a trial round is timed.
        """
        return None


def is_oracle_label(weights: Tensor) -> Tensor:
    """Tell the oracle's labels from pseudo-labels by their weights `(m,)`, as `Learner.fit` describes."""
    return weights == 1


class Head(ABC):
    """A trained classifier as plain tensors, without the pool. `Learner.head` returns one.

    `TextHead` and `LinearHead` cover linear classifiers. For any other, write a dataclass that extends this class,
    and name it to `Classifier.load` as `head`.

    Attributes:
        kind: The name under which it is saved, by default that of its class.
        reads: What `logits` takes, as in `Learner`.
    """

    kind: ClassVar[str]
    reads: ClassVar[Input] = "embeddings"

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """Classify images.

        Args:
            features: Unit-length image embeddings, shape `(n, D)`, unless `reads` names another form.

        Returns:
            Logits, shape `(n, K)`.
        """

    def to_tensors(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Split the head into what a safetensors file can hold. By default these are the dataclass's fields.

        Returns:
            The tensors, and the other values, which JSON must be able to hold.
        """
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        return tensors, {name: value for name, value in values.items() if name not in tensors}

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], backbone: Callable[[], Backbone]
    ) -> Self:
        """Rebuild a head from what `to_tensors` returned.

        Args:
            tensors: The tensors, on the device to run on.
            metadata: The other values.
            backbone: Loads the model, for a head that needs the text encoder.

        Returns:
            The head.
        """
        return cls(**tensors, **metadata)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextHead(Head):
    """A head whose logits are `features @ weights.T`, as with class embeddings from a template or from prompts.

    Attributes:
        weights: The class embeddings times the logit scale, shape `(K, D)`.
        log_shares: Only for `prompt.combine="log_mean_exp"`, where `weights` has T rows for each class: the log of
            each row's share in its class, shape `(K, T)`.
    """

    kind = "text"
    weights: Tensor
    log_shares: Tensor | None = None

    @classmethod
    def of(cls, classifier: TextClassifier) -> Self:
        """Take the class embeddings of a text classifier, such as `pool.classes.zero_shot`."""
        return cls(weights=classifier.weights.detach(), log_shares=classifier.log_shares)

    @override
    def logits(self, features: Tensor) -> Tensor:
        return text_logits(features, self.weights, self.log_shares)


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearHead(Head):
    """A linear classifier of centred embeddings, added to the zero-shot classifier.

    With x = unit(f − mean) and zero-shot logits z, its logits are
    x·coefficientsᵀ + bias + probability_weight·softmax(z − favour) + logit_weight·z.

    Attributes:
        weights: The zero-shot classifier's, as in `TextHead`.
        log_shares: The zero-shot classifier's, as in `TextHead`.
        mean: The pool's mean embedding, shape `(D,)`.
        coefficients: Shape `(K, D)`.
        bias: Shape `(K,)`.
        probability_weight: The weight of the zero-shot probabilities.
        logit_weight: The weight of the zero-shot logits.
        favour: An offset of shape `(K,)` that some exported files hold. None stands for zeros.
    """

    kind = "linear"
    weights: Tensor
    log_shares: Tensor | None = None
    mean: Tensor
    coefficients: Tensor
    bias: Tensor
    probability_weight: float = 0.0
    logit_weight: float = 0.0
    favour: Tensor | None = None

    @override
    def logits(self, features: Tensor) -> Tensor:
        zero_shot = text_logits(features, self.weights, self.log_shares)
        guess = (zero_shot if self.favour is None else zero_shot - self.favour).softmax(dim=-1)
        linear = dot_rows(centre(features, self.mean), self.coefficients)
        return linear + self.bias + self.probability_weight * guess + self.logit_weight * zero_shot
