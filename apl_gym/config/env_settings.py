"""The settings that decide which embeddings a bank holds.

Every keyword of the environment, and the presets.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.learner_settings import (
    ResidualSettings,
    RobustSettings,
    ScheduleSettings,
    Training,
    TransductiveSettings,
)
from apl_gym.config.overrides import CHECKED, override
from apl_gym.errors import InputError, unknown_name

DEFAULT_VIEWS = 5


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise ValueError("give the smallest share first, and above 0")
    return bounds


def _as_sequence(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | type) else value


def check_template(template: str) -> str:
    if template.count("{}") != 1:
        raise ValueError('a template needs one "{}", where the class name goes')
    return template


Precision = Literal["auto", "fp32", "bf16"]
Share = Annotated[float, Field(ge=0, le=1)]
ViewCount = Annotated[int, Field(ge=0, le=100)]
HueShift = Annotated[float, Field(ge=0, le=0.5)]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ViewSettings:
    """How an augmented view is made. The defaults are the paper's."""

    crop_scale: Annotated[tuple[Share, Share], AfterValidator(_ascending)] = (0.08, 1.0)
    greyscale: Share = 0.2
    jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, HueShift] = (0.4, 0.4, 0.4, 0.1)
    """Brightness, contrast, saturation and hue."""
    flip: Share = 0.5


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class BankSettings:
    """Where the embeddings come from."""

    data: Any = "demo"
    """A set's name, a path, or a `Bank`."""
    data_root: Path | None = None
    backbone: str | None = None
    template: Annotated[str, AfterValidator(check_template)] | None = None
    """The zero-shot prompt, such as "a photo of a {}."; by default the data's own."""
    views: ViewCount | None = None
    """Augmented views of each pool image: 5 are made by default, and a ready bank keeps at most this many."""
    train_views: ViewCount | None = None
    """Cropped and flipped views of each pool image, for the `paper` schedule. None are made by default, and a ready
    bank keeps at most this many. Unless it is given, `views=0` means 0 here too."""
    view_recipe: ViewSettings = ViewSettings()
    pool_size: PositiveInt | None = None
    val_size: NonNegativeInt | None = None
    test_size: PositiveInt | None = None
    skip_unreadable: bool = False
    """Leave out images that are missing or cannot be decoded, instead of stopping."""
    device: str = "auto"
    precision: Precision = "auto"

    def size_of(self, part: str) -> int | None:
        return getattr(self, f"{part}_size")


REVISION = 2
"""Of the built-in methods. Stored runs and fits are known by the settings that were changed, so raise this whenever
a default, or what a method does with its settings, changes results."""

Combine = Literal["as", "ae", "log_mean_exp"]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PromptSettings(ScheduleSettings):
    """The prompts of `coop` and its kin, and how they are trained."""

    context: Literal["shared", "class", "description"] = "class"
    """Who has context vectors of their own."""
    start: str = "template"
    """The context's first values: "template", "random", or a template of your own such as "a sketch of {}."."""
    length: PositiveInt | None = None
    """Context vectors in a prompt. By default the template's tokens, or 16 random ones; extra ones are random."""
    position: Literal["front", "middle", "end"] | None = None
    """Where the class name stands. By default where the template has it, or at the end."""
    combine: Combine = "as"
    """Over a class's descriptions: the mean logit, the mean embedding, or eq. 15–16."""
    join: Literal["fitting", "literal"] = "fitting"
    """What stands between a name and its description: the verb that fits, or PCB's literal ", which is/has "."""
    anchor: NonNegativeFloat = 0.2
    """How firmly `coop` holds to the zero-shot classifier at one label a class, on the `fast` schedule. 0 is CoOp."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class DistilledSettings:
    steps: PositiveInt = 12
    """Adam steps a round. The context is carried over."""
    learning_rate: PositiveFloat | None = None
    """By default a quarter of the spread of the backbone's token embeddings: 0.003 with CLIP, 0.046 with SigLIP."""
    damping: PositiveFloat = 15.0
    """Directions in which the pool varies less than this many middling eigenvalues weigh less in the loss."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class UPLSettings:
    per_class: PositiveInt = 16
    """Zero-shot's most confident images of each class, which stand in for labels."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class SelfTrainingSettings:
    """UST, the paper's Algorithm 2."""

    per_class: PositiveInt | None = 10
    """The most pseudo-labels that a class keeps. None lifts the cap, and lets favoured classes swamp the rest."""
    batch_size: PositiveInt | None = None
    """The thresholds are means over shuffled batches of this size, or by default over the whole pool."""
    weight: PositiveFloat = 0.5
    """Of a pseudo-label in training, against 1 for a real label. The paper's is 1; see docs/methods.md."""
    plain_view: bool = True
    """Whether the teacher judges the image itself beside its views. Algorithm 2 shows it the views alone."""
    check_names: bool = True
    """Make no pseudo-labels while the paid labels show that the class names mean little to the model."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class HybridSettings:
    """The paper's reward, eq. 4–5."""

    beta: NonNegativeFloat = 0.7
    gaps: Literal["probabilities", "cosines"] = "probabilities"
    indicator: Literal["keep", "drop", "negate"] = "keep"
    """What is done with the MS indicator. The other two values are the paper's ablations."""


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class EnvSettings(BankSettings):
    """See docs/environment.md."""

    learner: Any = "coop"
    training: Training = "plain"
    descriptions: Any = None
    rounds: NonNegativeInt = 8
    query_size: PositiveInt | None = None
    initial_labels: Any = 0
    shots: NonNegativeInt | Literal["all"] | None = None
    max_candidates: PositiveInt | None = None
    sampling: Literal["multinomial", "top_k"] = "multinomial"
    self_training: bool = True
    reward: Any = "hybrid"
    noise: Any = None
    noise_rate: Share | None = None
    oracle: Any = None
    wrappers: Annotated[tuple[Any, ...], BeforeValidator(_as_sequence)] = ()
    evaluate_on: Literal["test", "val"] = "test"
    preset: Literal["default", "paper"] = "default"
    prompt: PromptSettings = PromptSettings()
    residual: ResidualSettings = ResidualSettings()
    transductive: TransductiveSettings = TransductiveSettings()
    distilled: DistilledSettings = DistilledSettings()
    upl: UPLSettings = UPLSettings()
    robust: RobustSettings = RobustSettings()
    ust: SelfTrainingSettings = SelfTrainingSettings()
    hybrid: HybridSettings = HybridSettings()


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "descriptions": "builtin",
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
JOAPR_STEPS = 30  # on the `fast` schedule, where a step is an epoch, and the partition needs many
# The prompt settings that a learner or a way of training brings with it.
_OWN_PROMPTS: dict[str, dict[str, Any]] = {
    "cocoop": {"context": "shared", "start": "a photo of a {}.", "epochs": 10, "batch_size": 1},
    "upl": {"context": "shared", "anchor": 0.0},
    "joapr": {"steps": JOAPR_STEPS},
    "joapr_star": {"steps": JOAPR_STEPS},
}
_IMAGENET_CANDIDATES = 50_000


def build_settings(keywords: Mapping[str, Any], learner_defaults: Mapping[str, Any] | None = None) -> EnvSettings:
    keywords = dict(keywords)
    return env_settings(**keywords)


def env_settings(**keywords: Any) -> EnvSettings:
    """The defaults, changed by the preset, by what the learner and its training imply, and by the keywords."""
    preset = str(keywords.pop("preset", None) or "default")
    if preset not in PRESETS:
        raise unknown_name("preset", preset, PRESETS)
    implied = {"preset": preset, **PRESETS[preset]}
    if keywords.get("learner", "coop") != "coop":
        implied.pop("descriptions", None)  # in the protocol they are part of the learned prompts
    for choice in (keywords.get("learner"), keywords.get("training")):
        if isinstance(choice, str) and choice in _OWN_PROMPTS:
            implied["prompt"] = implied.get("prompt", {}) | _OWN_PROMPTS[choice]
    if isinstance(data := keywords.get("data"), str) and data.lower() == "imagenet":
        implied["max_candidates"] = _IMAGENET_CANDIDATES
    settings = override(override(EnvSettings(), implied), keywords)
    if settings.rounds == 0 and settings.shots is None:
        raise InputError("Bad setting rounds=0: an episode without queries needs `shots`, which is 0 for zero-shot.")
    # A `Bank` or an embedding file keeps the views that it has.
    is_ready = not isinstance(settings.data, str | os.PathLike | None) or str(settings.data).lower().endswith(".npz")
    if settings.train_views is None and not is_ready and _trains_on_views(settings):
        return override(settings, {"train_views": DEFAULT_VIEWS if settings.views is None else settings.views})
    return settings


def _trains_on_views(settings: EnvSettings) -> bool:
    if settings.learner == "residual":
        return settings.residual.schedule == "paper" and (settings.residual.by_gradient or settings.training != "plain")
    return settings.prompt.schedule == "paper" and settings.learner not in ("transductive", "distilled")
