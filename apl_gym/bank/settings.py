"""The settings that decide which embeddings a bank holds."""

from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from apl_gym.options import CHECKED

Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class ViewSettings:
    """How an augmented view is made. The defaults are the paper's."""

    crop_scale: tuple[float, float] = (0.08, 1.0)
    greyscale: float = 0.2
    jitter: tuple[float, float, float, float] = (0.4, 0.4, 0.4, 0.1)
    flip: float = 0.5


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class BankSettings:
    """Where the embeddings come from."""

    data: Any = "demo"
    """A set's name, a path, or a `Bank`."""
    data_root: Path | None = None
    backbone: str | None = None
    views: NonNegativeInt | None = None
    view_recipe: ViewSettings = ViewSettings()  # noqa: RUF009 (frozen)
    pool_size: PositiveInt | None = None
    val_size: NonNegativeInt | None = None
    test_size: PositiveInt | None = None
    device: str = "auto"
    precision: Precision = "auto"
