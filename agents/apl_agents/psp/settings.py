"""PSP's settings."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.config.overrides import CHECKED


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class PSPSettings:
    hidden: PositiveInt = 256
    """The width of both hidden layers."""
    rank: PositiveInt | None = 32
    """The rank of the first layer's weight. None is a full weight of hidden × K × D."""
    learning_rate: PositiveFloat = 3e-4
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The discount, γ."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of V that each update mixes into the target V, τ."""
    q_critic: Literal["linear", "joint"] = "linear"
    """Whether a row's score multiplies an output of Q, or is an input of its first layer."""
    score_prior: bool = True
    """Whether log π is taken relative to N(0, 1). Without that, μ and σ grow until the action is one-hot."""
    temperature: NonNegativeFloat = 0.03
    """The weight of log π in eq. 6 and 12."""
    standardise_rewards: bool = True
    """Whether rewards are brought to mean 0 and variance 1, so that one temperature suits any reward."""
    buffer_threshold: NonNegativeInt = 1
    """τ_b: updates begin once the replay holds more transitions than this."""
    updates_per_round: NonNegativeInt = 4
    """Gradient steps in `observe`, each on one transition. 0 freezes the agent."""
    replay_size: PositiveInt = 1000
    """The most transitions kept."""
    replay_megabytes: PositiveFloat = 2000
    """Fewer transitions are kept where they would take more than this."""
    dtw_smoothing: PositiveFloat = 1.0
    """The γ of eq. 20's soft minimum."""
    full_table_rows: NonNegativeInt | None = 5000
    """Soft-DTW fills its whole table up to this many rows, and only the band above. None is always the whole."""
    state: Literal["gradients", "features"] = "gradients"
    """What the networks read of a row: eq. 2's gradient embedding, or the image embedding alone."""
    critics: Literal["vector", "scalar"] = "vector"
    """A value for each row, or one for the whole state as in plain SAC, which needs no alignment."""
    alignment: Literal["soft_dtw", "pad", "vae", "id"] = "soft_dtw"
    """Eq. 8's W."""
    checkpoint: Path | None = None
    """A file that `PSP.save` wrote, to start from. It gives the networks' sizes, unless keywords do."""


PAPER = PSPSettings(
    q_critic="joint", score_prior=False, temperature=1.0, standardise_rewards=False, full_table_rows=None
)
