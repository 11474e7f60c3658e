"""An experiment: a grid of sets, agents, learners and settings, and its TOML file."""

import io
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from bs4 import UnicodeDammit
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from apl_gym.config.overrides import nested
from apl_gym.errors import InputError, unknown_name

VERSION = 1
SHIPPED = Path(__file__).with_name("experiments")
MOST_BYTES = 1 << 20
MOST_RUNS = 1_000_000


def _listed(value: Any) -> Any:
    """One value counts as a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _as_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """A hyphen in a name is an underscore, and a dotted name means the same with quotes as without."""
    return nested({name if ":" in name else name.replace("-", "_"): _plain(name, each) for name, each in given.items()})


def _plain(name: str, value: Any) -> Any:
    """As a folder can record it. TOML has no null, so "none" stands for it, as it does on the command line."""
    if isinstance(value, Mapping):
        return dict(value) if name == "descriptions" else _as_keywords(value)  # its keys are class names
    if isinstance(value, list | tuple):
        return [_plain(name, each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{name} is {value!r:.60}, and an experiment can record only text, numbers and lists of them.")
    return None if isinstance(value, str) and value.lower() == "none" else value


Count = Annotated[int, Field(strict=True, ge=0)]
Name = Annotated[
    str, BeforeValidator(lambda name: name.strip() if isinstance(name, str) else name), Field(min_length=1)
]
Names = Annotated[list[Name], BeforeValidator(_listed)]
Keywords = Annotated[dict[str, Any], AfterValidator(_as_keywords)]
Percent = Annotated[float, Field(ge=0, le=100)]
Quotable = Literal[
    "accuracy", "pseudo_accuracy", "pseudo_labels", "seconds", "overlap_entropy", "overlap_coreset", "overlap_badge"
]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = " The environment's keywords go under `settings`." * ("settings" in cls.model_fields)
                raise InputError(f"{unknown_name('key', key, cls.model_fields)}{hint}")
        return given


class Variant(_Table):
    """A row with a name and settings of its own."""

    name: Name
    agent: Name = "random"
    settings: Keywords = {}
    agent_settings: Keywords = {}


class _Origin(_Table):
    source: str = ""
    backbone: str = ""
    split: str = ""
    schedule: str = ""


class Quote(_Origin):
    """A published row. Its figures are by data set, with shares in %."""

    name: Name
    accuracy: dict[str, Percent] = {}
    spread: dict[str, Percent] = {}
    by_round: dict[str, dict[Quotable, list[float]]] = {}
    """From round 1."""
    when: Keywords = {}
    """The values of the grid for which it stands."""
    note: str = ""


class Published(_Origin):
    rows: list[Quote] = []

    def quotes(self) -> list[Quote]:
        """The rows, each with the whole of its origin."""
        shared = {name: getattr(self, name) for name in _Origin.model_fields}
        return [
            row.model_copy(update={name: getattr(row, name) or shared[name] for name in shared}) for row in self.rows
        ]


class Experiment(_Table):
    """See docs/experiments.md."""

    version: Literal[1] = 1
    title: str = ""
    notes: str = ""
    data: Names = ["demo"]
    agents: Names = []
    learners: Names = []
    variants: list[Variant] = []
    with_pcb: Names = []
    bounds: Annotated[list[Count | Literal["all"]], BeforeValidator(_listed)] = []
    seeds: Annotated[Count, Field(ge=1)] | None = None
    overlap_seeds: Count = 1
    baseline: Name | None = None
    settings: Keywords = {}
    grid: Keywords = {}
    published: Published = Published()


def shipped_experiments() -> list[str]:
    return sorted((path.stem for path in SHIPPED.glob("*.toml")), key=lambda name: (len(name), name))


def find_experiment(name: str | Path) -> Path:
    """A file's path, or the name of a shipped one."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if (stem := str(name).removesuffix(".toml")) in shipped_experiments():
        return SHIPPED / f"{stem}.toml"
    raise InputError(f"There is no file {path}. {unknown_name('shipped experiment', stem, shipped_experiments())}")


def read_experiment(name: str | Path) -> Experiment:
    path = find_experiment(name)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over 1 MB, so it is no experiment's TOML file.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
        content = tomllib.loads(io.StringIO(text, newline=None).read())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Text needs straight quotes, and a path with backslashes single ones: 'C:\\data'."
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if isinstance(version := content.get("version"), int) and version != VERSION:
        raise InputError(f"{path} has format version {version}, and this apl-gym reads version {VERSION}.")
    return as_experiment(content, str(path))


def as_experiment(content: Mapping[str, Any], origin: str = "the experiment") -> Experiment:
    try:
        return Experiment.model_validate(dict(content))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(
            str(part + 1 if isinstance(part, int) else part) for part in fault["loc"] if "[" not in str(part)
        )
        cause = fault.get("ctx", {}).get("error") or f"{fault['msg']}, not {fault['input']!r:.60}."
        cause = "It is missing." if fault["type"] == "missing" else cause
        raise InputError(f"In {origin}{f', at {place}' * bool(place)}: {cause}") from None


def check_names(kind: str, names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"Name at least one {kind}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The {kind} {repeated[0]!r} is named twice.")
