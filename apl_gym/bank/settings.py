"""The settings that decide which embeddings a bank holds."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.options import CHECKED

DEFAULT_VIEWS = 5


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise ValueError("give the smallest share first, and above 0")
    return bounds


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
