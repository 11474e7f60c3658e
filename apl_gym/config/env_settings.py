"""The environment's settings: every keyword with its default and its limits, and the presets."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
)
from pydantic.dataclasses import dataclass

from apl_gym.config.learner_settings import (
    DistilledSettings,
    PLOTSettings,
    PromptSettings,
    ResidualSettings,
    RobustSettings,
    Training,
    TransductiveSettings,
    UPLSettings,
    XPLSettings,
)
from apl_gym.config.overrides import CHECKED, override
from apl_gym.errors import InputError, unknown_name

REVISION = 2
"""The revision of the built-in methods. Stored runs and fits are identified by the settings that differ from the
defaults, so raise this once for each release in which a default, or what a method does, changes results."""

DEFAULT_VIEWS = 5
JOAPR_STEPS = 30  # on the `fast` schedule, where a step is an epoch, and the partition needs many
IMAGENET_CANDIDATES = 50_000
PAPER_TEACHERS = ("RN101", "ViT-B/32", "ViT-B/16", "ViT-L/14")
SHORTLIST_SIZE = 64
OFFERED_PER_LABEL = 4  # a shortlist has at least this many candidates for each label that is wanted

_CHOOSE_A_FAMILY = (
    "The keywords of the families are long_tail, junk, near_copies, noise_rate and misleading_names. "
    "APL-Tasks-v0 and `apl train` also take tasks.families."
)
_INSTEAD = {
    "wrong_answers": "The keyword of that family is noise_rate, the share of wrong answers.",
    **dict.fromkeys(("family", "families"), _CHOOSE_A_FAMILY),
}

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "prompt": {
            "schedule": "paper",
            "context": "description",
            "start": "random",
            "join": "literal",
            "anchor": 0.0,
            "learning_rate": 0.002,
        },
        "residual": {"schedule": "paper"},
        "robust": {"warm_up": 1, "warm_up_loss": "penalised", "equal_parts": True},
        "ust": {"per_class": 16, "batch_size": 32, "weight": 1.0, "plain_view": False, "check_names": False},
        "hybrid": {"gaps": "cosines"},
    },
}

Precision = Literal["auto", "fp32", "bf16"]


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):  # True would pass for 1, which is no tail at all
        raise ValueError("give the largest class's size over the smallest's, such as 20")
    return value


Share = Annotated[float, Field(ge=0, le=1)]
Ratio = Annotated[float, Field(ge=1), BeforeValidator(_not_a_switch)]
ViewCount = Annotated[int, Field(ge=0, le=100)]
HueShift = Annotated[float, Field(ge=0, le=0.5)]


def check_template(template: str) -> str:
    """Return a prompt template if it has one place for the class name, or else raise `ValueError`."""
    if template.count("{}") != 1:
        raise ValueError('a template needs one "{}", where the class name goes')
    return template


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise ValueError("give the smallest share first, and above 0")
    return bounds


def _split_at_comma(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _check_black_first(limits: tuple[float, float]) -> tuple[float, float]:
    if not -math.inf < limits[0] < limits[1] < math.inf:
        raise ValueError("give the value of black and then that of white, such as 0,4095")
    return limits


PixelRange = Annotated[tuple[float, float], BeforeValidator(_split_at_comma), AfterValidator(_check_black_first)]
BackboneName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
BackboneNames = Annotated[tuple[BackboneName, ...], BeforeValidator(_split_at_comma), Field(min_length=1)]
Heading = Annotated[str, Field(coerce_numbers_to_str=True)]


def _as_sequence(value: Any) -> Any:
    return () if value is None else value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ViewSettings:
    """The `view_recipe` group: how an augmented view of an image is made. The defaults are the paper's."""

    crop_scale: Annotated[tuple[Share, Share], AfterValidator(_check_ascending)] = (0.08, 1.0)
    """The smallest and the largest share of the image's area that the random crop keeps."""
    greyscale: Share = 0.2
    """The probability that a view is turned grey."""
    jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, HueShift] = (0.4, 0.4, 0.4, 0.1)
    """How far brightness, contrast, saturation and hue may be changed."""
    flip: Share = 0.5
    """The probability that a view is mirrored left to right."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class SelfTrainingSettings:
    """The `ust` group: uncertainty-augmented self-training, the paper's Algorithm 2."""

    per_class: PositiveInt | None = 10
    """The most pseudo-labels that a class keeps. None lifts the cap, and lets favoured classes swamp the rest."""
    batch_size: PositiveInt | None = None
    """The thresholds are means over shuffled batches of this size, or by default over the whole pool."""
    weight: PositiveFloat = 0.5
    """The weight of a pseudo-label in training, against 1 for a real label. The paper's is 1."""
    plain_view: bool = True
    """Whether the teacher judges the image itself beside its views. Algorithm 2 shows it the views alone."""
    check_names: bool = True
    """Make no pseudo-labels while the real labels show that the class names mean little to the model."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HybridSettings:
    """The `hybrid` group: the paper's reward, eq. 4–5."""

    beta: NonNegativeFloat = 0.7
    """The weight of the gap on the pseudo-labels, against 1 for the gap on the real ones."""
    gaps: Literal["probabilities", "cosines"] = "probabilities"
    """What a gap is measured in. Cosines are the logits over the backbone's logit scale."""
    indicator: Literal["keep", "drop", "negate"] = "keep"
    """What is done with the MS indicator. The other two values are the paper's ablations."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class BankSettings:
    """The settings that decide which embeddings a bank holds. `ActivePromptEnv` describes each as a keyword."""

    data: Any = "demo"
    data_root: Path | None = None
    backbone: str | None = None
    template: Annotated[str, AfterValidator(check_template)] | None = None
    views: ViewCount | None = None
    train_views: ViewCount | None = None  # unless it is given, `views=0` means 0 here too
    view_recipe: ViewSettings = ViewSettings()
    local_features: bool = False
    keep_images: bool = False
    teachers: BackboneNames | None = None
    pool_size: PositiveInt | None = None
    val_size: NonNegativeInt | None = None
    test_size: PositiveInt | None = None
    skip_unreadable: bool = False
    path_column: Heading | None = None
    label_column: Heading | None = None
    sheet: Heading | None = None
    pixel_range: PixelRange | None = None
    device: str = "auto"
    precision: Precision = "auto"

    def size_of(self, part: str) -> int | None:
        """Return how many images of "pool", "val" or "test" to keep, or None for all."""
        return {"pool": self.pool_size, "val": self.val_size, "test": self.test_size}[part]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class EnvSettings(BankSettings):
    """All the settings of an environment. `ActivePromptEnv` describes each as a keyword."""

    learner: Any = "coop"
    training: Training = "plain"
    descriptions: Any = None
    rounds: NonNegativeInt = 8
    query_size: PositiveInt | None = None
    initial_labels: Any = 0
    shots: NonNegativeInt | Literal["all"] | None = None
    max_candidates: PositiveInt | None = None
    rules: Annotated[tuple[Any, ...], BeforeValidator(_as_sequence)] = ()
    shortlist_size: PositiveInt | None = None
    sampling: Literal["multinomial", "top_k"] = "multinomial"
    self_training: bool = True
    reward: Any = "hybrid"
    noise: Any = None
    noise_rate: Share | None = None
    oracle: Any = None
    long_tail: Ratio | None = None
    junk: Annotated[float, Field(ge=0, lt=1)] | None = None
    near_copies: Annotated[float, Field(ge=0, le=0.95)] = 0.0
    misleading_names: Share = 0.0
    pool_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    balanced: bool | None = None
    wrappers: Annotated[tuple[Any, ...], BeforeValidator(_as_sequence)] = ()
    evaluate_on: Literal["test", "val"] = "test"
    preset: Literal["default", "paper"] = "default"
    prompt: PromptSettings = PromptSettings()
    residual: ResidualSettings = ResidualSettings()
    transductive: TransductiveSettings = TransductiveSettings()
    distilled: DistilledSettings = DistilledSettings()
    upl: UPLSettings = UPLSettings()
    plot: PLOTSettings = PLOTSettings()
    xpl: XPLSettings = XPLSettings()
    robust: RobustSettings = RobustSettings()
    ust: SelfTrainingSettings = SelfTrainingSettings()
    hybrid: HybridSettings = HybridSettings()

    @property
    def is_balanced(self) -> bool:
        """Whether every class weighs the same in accuracy and in validation scores."""
        return self.long_tail is not None if self.balanced is None else self.balanced

    def shortlist_length(self, n_classes: int) -> int | None:
        """Return how many candidates the `rules` put forward for data with this many classes, or None without rules."""
        query_size = self.query_size or n_classes
        usual = max(SHORTLIST_SIZE, OFFERED_PER_LABEL * query_size)
        return max(self.shortlist_size or usual, query_size) if self.rules else None


def build_settings(
    keywords: Mapping[str, Any], learner_defaults: Callable[[str], Mapping[str, Any]] = lambda preset: {}
) -> EnvSettings:
    """Validate the environment's keywords, and fill in those that are not given.

    Each of these goes over the one before: the defaults, the preset, the learner's own defaults, what `training` and
    `data` imply, and the keywords. `envs.keywords.resolve_settings` supplies the learner's part.

    Args:
        keywords: The keywords that the user gave.
        learner_defaults: The learner's `default_settings`, which takes the preset's name.

    Returns:
        The settings.

    Raises:
        InputError: If a keyword is unknown, or its value is wrong.
    """
    preset = str(keywords.get("preset") or "default")
    if preset not in PRESETS:
        raise unknown_name("preset", preset, PRESETS)
    for name in keywords.keys() & _INSTEAD:
        raise InputError(f"Unknown setting {name!r}. {_INSTEAD[name]}")
    settings = EnvSettings()
    for changes in filter(None, (PRESETS[preset], learner_defaults(preset))):
        settings = override(settings, changes)
    implied: dict[str, Any] = {}
    if isinstance(training := keywords.get("training"), str) and training.startswith("joapr"):
        implied["prompt"] = {"steps": max(JOAPR_STEPS, settings.prompt.steps)}
    if isinstance(data := keywords.get("data"), str) and data.lower() == "imagenet":
        implied["max_candidates"] = IMAGENET_CANDIDATES
    for changes in filter(None, (implied, {**keywords, "preset": preset})):
        settings = override(settings, changes)
    if settings.rounds == 0 and settings.shots is None:
        raise InputError("Bad setting rounds=0: an episode without queries needs `shots`, which is 0 for zero-shot.")
    if settings.shortlist_size is not None and not settings.rules:
        raise InputError("Bad setting shortlist_size: there is a shortlist only with `rules`, such as margin.")
    return settings
