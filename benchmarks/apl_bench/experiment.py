"""Experiments: grids of data sets, agents, learners and settings, and their TOML files.

This module imports no torch, so that a mistake in a file is refused at once.
"""

import dataclasses
import io
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.overrides import deep_merge, flatten_keys, nest_keys
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.text import read_text, reading

VERSION = 1
SHIPPED = Path(__file__).with_name("experiments")
MAX_FILE_BYTES = 1 << 20
TOPICS = {
    "budget": ("labels", "rounds", "query_size", "initial_labels", "shots"),
    "noise": ("noise", "noise_rate", "oracle"),
}
"""Settings that an experiment varies together: to name one is to name all."""


def as_varied(name: str) -> str:
    """Return a name of `Experiment.varies` with underscores, or raise an `InputError` if it is unknown."""
    defaults = dataclasses.asdict(EnvSettings())
    known = {*TOPICS, "labels", "pool", "split", *defaults, *flatten_keys(defaults)}
    if (name := name.lower().replace("-", "_")) in ("evaluate_on", "balanced"):
        raise InputError(f"Rows that differ in {name} are scored otherwise, and cannot be ranked together.")
    if name not in known:
        raise unknown_name("setting to vary", name, known)
    return name


def _as_list(value: Any) -> Any:
    """Let one value count as a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _as_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted names, whether TOML had them in quotes or not, and read a hyphen in a name as an underscore."""
    return nest_keys(
        {name if ":" in name else name.replace("-", "_"): _as_json_value(name, each) for name, each in given.items()}
    )


def _as_json_value(name: str, value: Any) -> Any:
    """Convert a setting to what a results folder can store. TOML has no null, so "none" stands for it."""
    if isinstance(value, Mapping):
        return dict(value) if name == "descriptions" else _as_keywords(value)  # its keys are class names
    if isinstance(value, list | tuple):
        return [_as_json_value(name, each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{name} is {value!r:.60}, and an experiment can record only text, numbers and lists of them. "
            'Name a class of your own as "module:Class".'
        )
    return None if isinstance(value, str) and value.lower() == "none" else value


Count = Annotated[int, Field(strict=True, ge=0)]
Name = Annotated[
    str, BeforeValidator(lambda name: name.strip() if isinstance(name, str) else name), Field(min_length=1)
]
Names = Annotated[list[Name], BeforeValidator(_as_list)]
Keywords = Annotated[dict[str, Any], AfterValidator(_as_keywords)]
Percent = Annotated[float, Field(ge=0, le=100)]
Quotable = Literal[
    "accuracy", "pseudo_accuracy", "pseudo_labels", "seconds", "overlap_entropy", "overlap_coreset", "overlap_badge"
]


class _Table(BaseModel):
    """A table of the TOML file. An unknown key is refused with the nearest known one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = " The environment's keywords go under `settings`." if "settings" in cls.model_fields else ""
                raise InputError(f"{unknown_name('key', key, cls.model_fields)}{hint}")
        return given


class Variant(_Table):
    """A row of the results with a name and settings of its own.

    Attributes:
        name: The row's name in tables and figures.
        agent: The agent that plays it.
        settings: Keywords of the environment, which go over the experiment's. With `shots` and `rounds=0`, the row is
            a bound: it makes no queries.
        agent_settings: The agent's settings.
    """

    name: Name
    agent: Name = "random"
    settings: Keywords = {}
    agent_settings: Keywords = {}


class _Origin(_Table):
    """Where published figures come from, and the protocol behind them."""

    source: str = ""
    backbone: str = ""
    split: str = ""
    schedule: str = ""
    settings: Keywords = {}
    departures: list[str] = []


class Quote(_Origin):
    """A published row, which the report sets beside the row of the same name.

    It may also have its own `source`, `backbone`, `split`, `schedule` and `departures`, as `Published` has, and
    `settings` that go over those of `Published`.

    Attributes:
        name: The row's name.
        accuracy: The final accuracy in %, by data set.
        spread: The published ± of that accuracy, by data set.
        by_round: For each data set and measure, the values from round 1. Shares are in %.
        when: The values of the grid for which the row stands. By default it stands for all.
        note: A remark for the report.
    """

    name: Name
    accuracy: dict[str, Percent] = {}
    spread: dict[str, Percent] = {}
    by_round: dict[str, dict[Quotable, list[float]]] = {}
    when: Keywords = {}
    note: str = ""


class Published(_Origin):
    """Published figures to set beside an experiment's results.

    Attributes:
        source: The paper and its table.
        backbone: The paper's backbone. The report marks a figure whose backbone, split or schedule is not the run's.
        split: The paper's split, such as "published".
        schedule: The paper's training schedule, such as "paper".
        settings: The paper's other settings, as keywords of the environment. The report lists each that differs from
            the run's. A value may also be in words, such as `views = "drawn anew"`. With `preset`, those that are left
            out are taken to be the preset's; without it, they are not compared.
        departures: Sentences on how the runs differ from the paper whatever their settings.
        rows: The published rows.
    """

    rows: list[Quote] = []

    def quotes(self) -> list[Quote]:
        """Return the rows, with this table's origin and settings where a row gives none."""
        origin = set(_Origin.model_fields)
        shared = self.model_dump(include=origin)
        return [
            row.model_copy(update=deep_merge(shared, row.model_dump(include=origin, exclude_defaults=True)))
            for row in self.rows
        ]


class Experiment(_Table):
    """A comparison: every row is played on every data set, for every seed and every combination of the grid.

    The fields are also the keys of an experiment's TOML file. A single value may stand for a list of one.

    Attributes:
        version: The version of the file format.
        title: A title for the report.
        notes: Text for the top of the report.
        data: Names of data sets, or paths; by default "demo". A relative path is tried beside the experiment's file,
            then in the current folder, and then under `data_root`.
        agents: Rows that are named after their agents: built-in names, `"module:Class"` or `"skactiveml:Strategy"`.
            With `_published` after it, a name also gets the paper preset and the agent's published self-training.
        learners: Built-in names or `"module:Class"`; by default `coop`. Several become a part of the grid.
        variants: Rows with a name and settings of their own.
        with_pcb: Agents whose rows are each played a second time inside PCB, as "NAME + PCB". Such a row's settings
            go under `psp_pcb`, for example, and not under `psp`.
        bounds: Rows without queries, by labels for each class: 0 is zero-shot, and "all" is fully labelled.
        seeds: The number of episodes of each row, with seeds from 0. By default 5, or 1 if prompts train on a CPU.
        overlap_seeds: The number of seeds whose queries are compared with the heuristics'. With a slow learner all
            are, unless this is 0.
        baseline: The row that the others are tested against. By default `random`, or else the first row.
        varies: The settings of the task that the experiment is about, such as "budget", "learner", "noise" or
            "prompt.length". Rows that differ in these are ranked together, and marked. A row that differs in any other
            is shown, but not ranked. An agent's settings, the reward, the sampling and the rules need no mention.
        settings: Keywords of the environment for every row, and each agent's settings under its name. They are stored,
            so they can be text, paths, numbers and arrays, and a plug-in is given as `"module:Class"`.
            `self_training` may also be "published": each agent then has it or not, as in its own paper.
            `pool_share` is 0.8 by default, so each seed has its own draw of the pool, the same for every row. If any
            row has the paper preset, the default for all rows is 1.
        grid: A list of values for any of those settings. Each combination gets its own tables.
        published: Published figures for the report.
    """

    version: Literal[1] = 1
    title: str = ""
    notes: str = ""
    data: Names = ["demo"]
    agents: Names = []
    learners: Names = []
    variants: list[Variant] = []
    with_pcb: Names = []
    bounds: Annotated[list[Count | Literal["all"]], BeforeValidator(_as_list)] = []
    seeds: Annotated[Count, Field(ge=1)] | None = None
    overlap_seeds: Count = 1
    baseline: Name | None = None
    varies: Annotated[list[Annotated[Name, AfterValidator(as_varied)]], BeforeValidator(_as_list)] = []
    settings: Keywords = {}
    grid: Keywords = {}
    published: Published = Published()


def shipped_experiments() -> list[str]:
    """List the names of the experiments that come with apl-gym."""
    return sorted((path.stem for path in SHIPPED.glob("*.toml")), key=lambda name: (len(name), name))


def find_experiment(name: str | Path) -> Path:
    """Return the absolute path of an experiment's file, given its path or a shipped experiment's name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if (stem := str(name).removesuffix(".toml")) in shipped_experiments():
        return SHIPPED / f"{stem}.toml"
    raise InputError(f"There is no file {path}. {unknown_name('shipped experiment', stem, shipped_experiments())}")


def read_experiment(name: str | Path) -> Experiment:
    """Read an experiment's TOML file.

    Args:
        name: The file's path, or the name of a shipped experiment.

    Returns:
        The experiment.

    Raises:
        InputError: If the file cannot be read, or has an unknown key or a wrong value.
    """
    path = find_experiment(name)
    with reading(path, "experiment file"):
        text = read_text(path, max_bytes=MAX_FILE_BYTES).text
    try:
        content = tomllib.loads(io.StringIO(text, newline=None).read())
    except tomllib.TOMLDecodeError as error:
        hint = " Text needs straight quotes, and a path with backslashes single ones: 'C:\\data'."
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if isinstance(version := content.get("version"), int) and version != VERSION:
        raise InputError(f"{path} has format version {version}, and this apl-gym reads version {VERSION}.")
    return as_experiment(content, str(path))


def as_experiment(content: Mapping[str, Any], origin: str = "the experiment") -> Experiment:
    """Validate an experiment's keys. The `InputError` for a fault names its place in `origin`."""
    try:
        return Experiment.model_validate(dict(content))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(
            str(part + 1 if isinstance(part, int) else part) for part in fault["loc"] if "[" not in str(part)
        )
        cause = fault.get("ctx", {}).get("error") or f"{fault['msg']}, not {fault['input']!r:.60}."
        cause = "It is missing." if fault["type"] == "missing" else cause
        raise InputError(f"In {origin}{f', at {place}' if place else ''}: {cause}") from None


def check_distinct(kind: str, names: Sequence[str]) -> None:
    """Raise an `InputError` if there is no name, or one is given twice."""
    if not names:
        raise InputError(f"Name at least one {kind}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The {kind} {repeated[0]!r} is named twice.")
