"""The conditions that `apl noise` runs, and the checks of its flags. It imports no torch, so mistakes show at once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from apl_gym.config.learner_settings import Training
from apl_gym.config.names import check_keywords
from apl_gym.errors import InputError, unknown_name

KINDS = ("symmetric", "pair")
RATES = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)
SHOTS, FEWER_SHOTS, RATE_WITH_FEWER = 16, (2, 4, 8), 0.5
TRAININGS: tuple[str, ...] = get_args(Training)
NO_QUERIES: dict[str, Any] = {"rounds": 0, "shots": 0, "query_size": 1, "max_candidates": 1}
"""The env's keywords for one fit and no query. A single candidate saves scoring the pool."""
CHOSEN_BY_THE_STUDY = {
    *NO_QUERIES,
    *("noise", "noise_rate", "data", "training", "oracle", "initial_labels", "wrappers", "rules", "shortlist_size"),
}


class NoiseCondition(NamedTuple):
    """A kind and rate of label noise, and a number of labels per class. At the rate 0 the kind is "none"."""

    noise: str
    noise_rate: float
    shots: int

    @property
    def noise_name(self) -> str:
        """The noise in words, such as "50% pair"."""
        return f"{100 * self.noise_rate:g}% {self.noise}" if self.noise_rate else "clean"

    @property
    def keywords(self) -> dict[str, Any]:
        """The env's keywords for this condition."""
        return self._asdict() if self.noise_rate else {"shots": self.shots}


def noise_grid(
    kinds: Sequence[str] = (), rates: Sequence[float] = (), shots: Sequence[int] = ()
) -> list[NoiseCondition]:
    """List the conditions of JoAPR's supplement or, if `rates` or `shots` are given, every combination of them.

    Raises:
        InputError: If a kind is unknown, or a rate or a number of labels is out of range.
    """
    for kind in kinds:
        if kind not in KINDS:
            raise unknown_name("noise", kind, KINDS)
    if wrong := [rate for rate in rates if not 0 <= rate <= 1]:
        raise InputError(f"A noise rate is a share from 0 to 1, such as 0.25 or 25%, not {wrong[0]:g}.")
    if wrong := [count for count in shots if count < 1]:
        raise InputError(f"Each class needs at least one label, not {wrong[0]}.")
    blocks = [[(rate, count) for count in shots or [SHOTS] for rate in rates or RATES]]
    if not rates and not shots:
        blocks.append([(RATE_WITH_FEWER, count) for count in FEWER_SHOTS])
    conditions = (
        NoiseCondition(kind if rate else "none", float(rate), count)
        for block in blocks
        for kind in kinds or KINDS
        for rate, count in block
    )
    return list(dict.fromkeys(conditions))


def check_study_keywords(keywords: Mapping[str, Any], trainings: Sequence[str]) -> None:
    """Refuse wrong keywords of the env, unknown ways of training, and keywords that the study sets itself."""
    if taken := sorted(keywords.keys() & CHOSEN_BY_THE_STUDY):
        raise InputError(f"The study chooses `{taken[0]}` itself. `apl noise --help` has the flags that narrow it.")
    for training in trainings:
        check_keywords({**keywords, "training": training})
