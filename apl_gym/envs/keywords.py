"""The environment's keywords as a type, and how they become its settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import gymnasium
from numpy.typing import ArrayLike

from apl_gym.config.env_settings import (
    DEFAULT_VIEWS,
    PAPER_TEACHERS,
    EnvSettings,
    HybridSettings,
    Precision,
    SelfTrainingSettings,
    ViewSettings,
    build_settings,
)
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
from apl_gym.config.overrides import override
from apl_gym.core.learner import Learner
from apl_gym.core.oracle import Annotator
from apl_gym.core.rewards import Reward
from apl_gym.core.rules import RuleChoice
from apl_gym.learners.registry import declared_needs, learner_class

PathLike = str | os.PathLike[str]
Changes = Mapping[str, Any]
WrapperChoice = str | type[gymnasium.Wrapper]


class _NotGiven:
    def __repr__(self) -> str:
        return "NOT_GIVEN"


NOT_GIVEN: Any = _NotGiven()
"""The default of every keyword. It differs from any value, so that a preset fills in only what the user left out."""


class EnvKeywords(TypedDict, total=False):
    """The keywords of `ActivePromptEnv` other than `data` and `render_mode`, for code that passes them on."""

    data_root: PathLike | None
    backbone: str | None
    template: str | None
    views: int | None
    train_views: int | None
    view_recipe: ViewSettings | Changes
    local_features: bool
    keep_images: bool
    teachers: str | Sequence[str] | None
    pool_size: int | None
    val_size: int | None
    test_size: int | None
    skip_unreadable: bool
    path_column: str | int | None
    label_column: str | int | None
    sheet: str | None
    pixel_range: tuple[float, float] | None
    device: str
    precision: Precision
    learner: str | type[Learner] | Learner
    training: Training
    descriptions: PathLike | Mapping[str, Any] | None
    rounds: int
    query_size: int | None
    initial_labels: int | ArrayLike
    shots: int | Literal["all"] | None
    max_candidates: int | None
    rules: RuleChoice | Sequence[RuleChoice]
    shortlist_size: int | None
    sampling: Literal["multinomial", "top_k"]
    self_training: bool
    reward: str | type[Reward] | Reward
    noise: PathLike | ArrayLike | None
    noise_rate: float | None
    oracle: str | type[Annotator] | Annotator | None
    long_tail: float | None
    junk: float | None
    near_copies: float
    misleading_names: float
    pool_share: float
    balanced: bool | None
    wrappers: WrapperChoice | Sequence[WrapperChoice]
    evaluate_on: Literal["test", "val"]
    preset: Literal["default", "paper"]
    prompt: PromptSettings | Changes
    residual: ResidualSettings | Changes
    transductive: TransductiveSettings | Changes
    distilled: DistilledSettings | Changes
    upl: UPLSettings | Changes
    plot: PLOTSettings | Changes
    xpl: XPLSettings | Changes
    robust: RobustSettings | Changes
    ust: SelfTrainingSettings | Changes
    hybrid: HybridSettings | Changes


def resolve_settings(**keywords: Any) -> EnvSettings:
    """Turn the environment's keywords into its settings, with the defaults that the preset and the learner bring.

    A learner that is given as `module:Class` is imported, to ask it for its defaults.

    Raises:
        InputError: If a keyword is unknown, or its value is wrong.
    """
    learner = learner_class(keywords.get("learner", EnvSettings.learner))
    settings = build_settings(keywords, learner.default_settings)
    if not isinstance(settings.data, str | os.PathLike | None) or str(settings.data).lower().endswith(".npz"):
        return settings  # a `Bank` or an embedding file keeps what it has
    needs = declared_needs(settings.learner)
    implied: dict[str, Any] = {
        "local_features": settings.local_features or "local_features" in needs,
        "keep_images": settings.keep_images or "images" in needs,
    }
    if settings.teachers is None and "teachers" in needs:
        implied["teachers"] = PAPER_TEACHERS
    if settings.train_views is None and learner.trains_on_views(settings):
        implied["train_views"] = DEFAULT_VIEWS if settings.views is None else settings.views
    return override(settings, implied)
