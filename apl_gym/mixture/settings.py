"""The settings of the `transductive` learner. docs/transductive.md says how they were chosen."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.options import CHECKED


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class TransductiveSettings:
    steps: PositiveInt = 5
    """Of EM."""
    shrinkage: PositiveFloat = 0.6
    """Added to the covariance's diagonal, in units of a middling eigenvalue."""
    label_weight: NonNegativeFloat = 10.0
    """While EM runs, a paid label counts in its class's mean as this many more images."""
    text_weight: NonNegativeFloat = 45.0
    """A class's name counts in its mean as this many images."""
    balance: NonNegativeFloat = 0.45
    """The variance of the log class sizes that one label a class cannot tell from none. 0 never evens the sizes."""
    cross_check: bool = True
    """Hold out the paid labels in turn, to find the wrong ones and to weigh the mixture against ridge regression."""
    dimensions: PositiveInt = 320
    """Principal components kept, or twice the number of classes if that is more."""
    most_rows: PositiveInt = 6000
    """A larger pool is thinned at random to this many rows, or to 20 a class if that is more."""
