"""The kinds of noise, its rates and the numbers of labels that are tried."""

from collections.abc import Sequence
from typing import NamedTuple

from apl_gym.errors import InputError, unknown_name

KINDS = ("symmetric", "pair")
RATES = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 1)
SHOTS, FEWER_SHOTS, RATE_WITH_FEWER = 16, (2, 4, 8), 0.5


class Cell(NamedTuple):
    noise: str  # "none" at the rate 0, where the kinds do not differ
    noise_rate: float
    shots: int


def grid(kinds: Sequence[str] = (), rates: Sequence[float] = (), shots: Sequence[int] = ()) -> list[Cell]:
    """The supplement's cells. With `rates` or `shots`, every combination of them instead."""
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
    cells = (
        Cell(kind if rate else "none", float(rate), count)
        for block in blocks
        for kind in kinds or KINDS
        for rate, count in block
    )
    return list(dict.fromkeys(cells))
