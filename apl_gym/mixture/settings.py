"""The settings of the `transductive` and `distilled` learners."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.options import CHECKED


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TransductiveSettings:
    steps: PositiveInt = 5
    prior: NonNegativeFloat = 1.0


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class DistilledSettings:
    steps: PositiveInt = 4
    learning_rate: PositiveFloat = 0.02
