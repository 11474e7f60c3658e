"""Which values are black and white in a set's deep images: those with more than 8 bits, or with floats.

Such a file does not say how much of its range is used. Stretching each image alone would make night look like day, so a
whole set has one scale.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from apl_gym.config.env_settings import PixelRange

Depth = Literal["integers", "floats"]
"""What a deep image holds. Floats rarely share the range of integers, so each has its own."""
DEPTHS: tuple[Depth, ...] = ("integers", "floats")
Range = tuple[float, float]

USUAL_WHITES = (1, 255, 1023, 4095, 10_000, 16_383, 65_535)  # 10,000 is a reflectance of 1 in satellite products
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.001, 0.02
_OVERSHOOT = 0.1  # of the range. Resampling and atmospheric correction leave values a little outside it
_LEAST_USED = 1 / 8  # of a usual range, or else the images would be flat
_MEASURED_SIDE = 512
_PACKED = struct.Struct("<2d")


class PixelScale(BaseModel):
    """The values that are black and white, for each depth of which a set has images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    integers: PixelRange | None = None
    floats: PixelRange | None = None

    @classmethod
    def given(cls, pixel_range: Range | None) -> Self:
        """Return the scale that the keyword `pixel_range` stands for."""
        return cls(integers=pixel_range, floats=pixel_range)

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Read what `text` gave, or raise `ValueError`."""
        return cls.model_validate_json(text or "{}")

    @property
    def text(self) -> str | None:
        """The scale as JSON, as banks, projects and classifiers store it, or None without deep images."""
        return self.model_dump_json(exclude_none=True) if self.ranges else None

    @property
    def ranges(self) -> dict[Depth, Range]:
        """The range of each depth that has one."""
        return {depth: limits for depth in DEPTHS if (limits := getattr(self, depth))}

    def over(self, other: "PixelScale") -> Self:
        """Return this scale, with the ranges that it lacks from another."""
        return type(self)(integers=self.integers or other.integers, floats=self.floats or other.floats)

    def only(self, depths: Iterable[Depth]) -> Self:
        """Return the scale without the ranges of other depths."""
        return self.model_validate({depth: self.ranges[depth] for depth in set(depths)})

    def mark(self, depth: Depth | None) -> bytes:
        """Return what follows an image's digest in the cache's keys, so that no vector outlives its scale."""
        return _PACKED.pack(*self.ranges[depth]) if depth else b""

    @classmethod
    def from_mark(cls, mark: bytes) -> Self:
        """Return a scale that shows the image of this `mark` as its set's scale does."""
        return cls.given(_PACKED.unpack(mark) if mark else None)

    def __str__(self) -> str:
        return ", and ".join(f"{black:g} to {white:g} for {depth}" for depth, (black, white) in self.ranges.items())


NO_SCALE = PixelScale()


def used_range(values: np.ndarray, no_data: float | None = None) -> Range | None:
    """Return an image's lowest and highest value but for outliers, or None if it has only gaps and saturated pixels."""
    sample = values[:: 1 + len(values) // _MEASURED_SIDE, :: 1 + values.shape[1] // _MEASURED_SIDE].astype(float)
    if values.dtype.kind == "f":
        is_real = abs(sample) < 1e30  # which NaN is not, nor the lowest float that marks a gap
    else:
        limits = np.iinfo(values.dtype)
        is_real = (sample != limits.max) & (sample != (limits.min or limits.max))
    if not (sample := sample[is_real & (sample != no_data) & (sample != -9999)]).size:
        return None
    return _without_outliers(sample, sample, _OUTLYING_PIXELS)


def choose_range(used: Sequence[Range], depth: Depth) -> Range:
    """Choose black and white from what each image uses: the smallest usual range if it fits, or else round numbers."""
    whites = USUAL_WHITES if depth == "floats" else USUAL_WHITES[1:]
    lows, highs = np.transpose(used or [(0, 0)])
    low, high = _without_outliers(lows, highs, _OUTLYING_IMAGES)
    slack = 1 + _OVERSHOOT * (depth == "floats")
    white = next((white for white in whites if high <= white * slack), 0)
    is_flat = 0 < high - low < _LEAST_USED * white and (depth, white) != ("integers", 255)
    if white and low >= -_OVERSHOOT * white and not is_flat:
        return 0, white
    step = 2.0 ** math.ceil(math.log2(high - low or abs(high))) / 4
    black = math.floor(low / step) * step
    return black, max(math.ceil(high / step) * step, black + step)


def to_8_bits(values: np.ndarray, limits: Range) -> np.ndarray:
    """Map a range onto 0 to 255, in steps of equal width. What is outside it is clipped, and NaN is black."""
    black, white = limits
    with np.errstate(over="ignore", invalid="ignore"):
        shares = (values.astype(np.result_type(values, np.float32)) - black) / (white - black)
        # Equal steps give back the 8 bits exactly, whether they were shifted up or stretched.
        return np.nan_to_num(shares * 256, copy=False).clip(0, 255).astype(np.uint8)


def _without_outliers(lows: np.ndarray, highs: np.ndarray, share: float) -> Range:
    return float(np.quantile(lows, share, method="lower")), float(np.quantile(highs, 1 - share, method="higher"))
