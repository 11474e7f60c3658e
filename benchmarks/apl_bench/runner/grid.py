"""Expanding an experiment into its rows, and checking their names and settings without opening any data.

This module imports no torch, so that `check_experiment` can refuse a misspelling at once.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apl_agents.registry import AGENTS, PCB_SUFFIX, check_agent_name, check_agent_settings, resolve
from apl_bench.experiment import Experiment, Quote, Variant, check_distinct
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.names import check_keywords
from apl_gym.config.overrides import deep_merge, flatten_keys, nest_keys
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.plugins import is_plugin

MAX_ROWS = 100_000
MAX_RUNS = 1_000_000
POOL_SHARE = 0.8
"""The default `pool_share` of a comparison. On the whole pool, an agent that ignores its seed would have no spread."""
PUBLISHED = "published"
"""As the value of `self_training`: each agent has it or not, as in its own paper."""
PUBLISHED_SUFFIX = "_published"
"""After an agent's name, it asks for the whole published system."""

_PUBLISHED_SYSTEM = {"preset": "paper", "self_training": PUBLISHED}
_BOOLEAN_WORDS = ("on", "off", "true", "false", "yes", "no")  # the environment reads these itself
_CHOSEN_BY_THE_RUNNER = {"name", "env", "task", "seed", "base"}  # among an agent's arguments
_NOT_IN_THE_SETTINGS_COLUMN = ("data_root", "learner", "preset")


@dataclass(frozen=True, kw_only=True)
class Condition:
    """One combination of the grid's values. Agents are compared within a condition, never across.

    Attributes:
        values: The grid's values, by dotted name.
        keywords: The experiment's settings with those values, the agents' settings included.
        pool_share: The share of the pool that each seed draws, unless a row's settings give another.
    """

    values: dict[str, Any]
    keywords: dict[str, Any]
    pool_share: float

    @property
    def shared_keywords(self) -> dict[str, Any]:
        """The `keywords`, and the default that the comparison brings."""
        return {"pool_share": self.pool_share} | self.keywords

    @property
    def label(self) -> str:
        """The `condition` column, such as "noise_rate=0.25"."""
        spelt = {name: value if isinstance(value, str) else json.dumps(value) for name, value in self.values.items()}
        return ", ".join(f"{name}={value}" for name, value in spelt.items())


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row of a results table, which is played on every data set.

    Attributes:
        condition: Its combination of the grid.
        name: Its name in the results.
        agent: The agent's name, as `apl_agents.make` takes it.
        agent_settings: The agent's settings.
        keywords: The environment's keywords.
        settings_column: What results.csv shows of the settings.
    """

    condition: Condition
    name: str
    agent: str
    agent_settings: dict[str, Any]
    keywords: dict[str, Any]
    settings_column: str


def expand(experiment: Experiment, only: Sequence[str] | None = None) -> list[Row]:
    """Return an experiment's rows, for each condition in turn.

    Args:
        experiment: The experiment.
        only: The names of the rows to take. A name that the experiment lacks is taken as one more agent.

    Raises:
        InputError: If the rows or the grid are malformed, or too many.
    """
    return [_with_published_self_training(row) for row in _rows(experiment, only)]


def check_experiment(experiment: Experiment, only: Sequence[str] | None = None, home: Path | None = None) -> None:
    """Refuse a misspelt name or a wrong setting, importing neither torch nor a plug-in.

    It knows only the built-in learners' names, and not those that Python code has added to `LEARNERS`.
    """
    with plugins_beside(home):
        for row in _rows(experiment, only):
            check_agent_settings(row.agent, row.agent_settings)
            check_keywords(row.keywords | ({"self_training": True} if _is_as_published(row) else {}))


@contextlib.contextmanager
def plugins_beside(home: Path | None) -> Iterator[None]:
    """Let plug-ins be imported from the folder of an experiment's file, if they are found nowhere else.

    The current folder stays on the path too, for the modules that a plug-in imports only inside a function.
    """
    folders = [str(Path.cwd()), *([str(home.absolute().parent)] if home else [])]
    sys.path.extend(folders)  # last, so that no file there hides a library
    try:
        yield
    finally:
        for folder in folders:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def all_variants(experiment: Experiment) -> list[Variant]:
    """List the agents and the variants, each followed by its copy inside PCB if it has one, and then the bounds."""
    inside_pcb, without_queries = _inside_pcb(experiment), {"rounds": 0, "initial_labels": 0, "self_training": False}
    variants = [
        *(each for row in _agents_and_variants(experiment) for each in (row, inside_pcb.get(row.name)) if each),
        *(Variant(name=bound_name(shots), settings=without_queries | {"shots": shots}) for shots in experiment.bounds),
    ]
    if variants:
        check_distinct("row", [variant.name for variant in variants])
    return variants


def all_quotes(experiment: Experiment) -> list[Quote]:
    """List the published rows. A row's copy inside PCB gets the original's figures, unless it has its own."""
    quotes, inside_pcb = [], _inside_pcb(experiment)
    quoted = {quote.name for quote in experiment.published.rows}
    for quote in experiment.published.quotes():
        quotes.append(quote)
        if (copy := inside_pcb.get(quote.name)) and copy.name not in quoted:
            note = f"The published figure is that of {quote.name}. {quote.note}".strip()
            quotes.append(quote.model_copy(update={"name": copy.name, "note": note}))
    return quotes


def bound_name(shots: int | str) -> str:
    """Return the name of the row that has this many labels of each class, and no queries."""
    return {0: "zero-shot", "all": "fully-labelled"}.get(shots, f"{shots}-shot")


def setting_groups(agents: Iterable[str]) -> set[str]:
    """Return the names under which these agents' settings go. `psp_published` takes those of `psp` too."""
    return {name for agent in agents for name in (agent, agent.removesuffix(PUBLISHED_SUFFIX))}


def _rows(experiment: Experiment, only: Sequence[str] | None) -> list[Row]:
    """Return the rows, in which `self_training` may still be `PUBLISHED`."""
    check_distinct("data set", experiment.data)
    variants = {variant.name: variant for variant in all_variants(experiment)}
    if experiment.baseline is not None and experiment.baseline not in (names := [*variants, *(only or ())]):
        raise unknown_name("baseline", experiment.baseline, names)
    if only is not None:
        check_distinct("agent", only)
        for name in only:
            is_agent = is_plugin(name) or name.removesuffix(PUBLISHED_SUFFIX).removesuffix(PCB_SUFFIX) in AGENTS
            if variants and name not in variants and not is_agent:
                raise unknown_name("row or agent", name, {*variants, *AGENTS})
    chosen = [variants.get(name) or Variant(name=name, agent=name) for name in (variants if only is None else only)]
    check_distinct("agent", [variant.name for variant in chosen])
    for variant in chosen:
        check_agent_name(variant.agent.removesuffix(PUBLISHED_SUFFIX))
    every = [*variants.values(), *chosen]  # so that a row is played alike, whichever others are picked with it
    groups = setting_groups(variant.agent for variant in every)
    conditions = _conditions(experiment, len(chosen), every)
    rows = [_row(condition, variant, groups) for condition in conditions for variant in chosen]
    if (runs := len(rows) * len(experiment.data) * (experiment.seeds or 1)) > MAX_RUNS:
        raise InputError(f"The experiment has {runs:,} runs; the limit is {MAX_RUNS:,}.")
    return rows


def _agents_and_variants(experiment: Experiment) -> list[Variant]:
    return [*(Variant(name=agent, agent=agent) for agent in experiment.agents), *experiment.variants]


def _inside_pcb(experiment: Experiment) -> dict[str, Variant]:
    """Return the rows that `with_pcb` adds, by the names of their originals."""
    rows = _agents_and_variants(experiment)
    plain = {row.agent for row in rows if not row.agent.endswith((PCB_SUFFIX, PUBLISHED_SUFFIX))}
    for agent in set(experiment.with_pcb) - plain:
        raise InputError(f"with_pcb names {agent!r}. Here it can take: {', '.join(sorted(plain)) or 'no agent'}.")
    return {
        row.name: row.model_copy(update={"name": f"{row.name} + PCB", "agent": row.agent + PCB_SUFFIX})
        for row in rows
        if row.agent in experiment.with_pcb
    }


def _conditions(experiment: Experiment, rows_in_each: int, variants: Sequence[Variant]) -> Iterator[Condition]:
    settings, grid = experiment.settings, flatten_keys(experiment.grid)
    if experiment.learners and "learner" in {*settings, *grid}:
        raise InputError("Give `learners`, or `learner` among the settings, but not both.")
    if len(experiment.learners) == 1:
        settings = settings | {"learner": experiment.learners[0]}
    elif experiment.learners:
        grid = {"learner": experiment.learners} | grid
    for name, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"The grid's {name} must be a list of values to try, not {values!r}.")
        check_distinct(f"value of {name}", [json.dumps(value, default=str).strip('"') for value in values])
    if (count := rows_in_each * math.prod(map(len, grid.values()))) > MAX_ROWS:
        raise InputError(f"The grid has {count:,} rows; the limit is {MAX_ROWS:,}.")
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        keywords = deep_merge(settings, nest_keys(values), EnvSettings)
        # The paper's protocol has the whole pool. Its rivals get that too, so that runs stay paired by seed.
        is_paper = any(_preset(variant, keywords) == "paper" for variant in variants)
        yield Condition(values=values, keywords=keywords, pool_share=1.0 if is_paper else POOL_SHARE)


def _preset(variant: Variant, shared: Mapping[str, Any]) -> Any:
    implied = _PUBLISHED_SYSTEM if variant.agent.endswith(PUBLISHED_SUFFIX) else {}
    return {**implied, **shared, **variant.settings}.get("preset")


def _row(condition: Condition, variant: Variant, agent_groups: set[str]) -> Row:
    name, agent = variant.agent, variant.agent.removesuffix(PUBLISHED_SUFFIX)
    given = deep_merge(condition.keywords, variant.settings, EnvSettings)
    if variant.agent_settings:
        given = deep_merge(given, {name: variant.agent_settings})
    for group in (agent, name):
        if not isinstance(given.get(group, {}), dict):
            raise InputError(f"Name one of the agent's settings, as in {group}.NAME={given[group]}.")
    agent_settings = deep_merge(given.get(agent, {}), given.get(name, {}))
    if taken := sorted(agent_settings.keys() & _CHOSEN_BY_THE_RUNNER):
        raise InputError(f"{agent}.{taken[0]} is not a setting: the comparison chooses it.")
    if "data" in given:
        raise InputError("The data is not a setting. Give it as --data, or at the top of the file, before any [table].")
    if misplaced := sorted(given.keys() & Experiment.model_fields.keys()):
        raise InputError(f"`{misplaced[0]}` is not a setting. In a file it belongs at the top, before any [table].")
    shown = {key: value for key, value in given.items() if key not in _NOT_IN_THE_SETTINGS_COLUMN}
    keywords = {key: value for key, value in given.items() if key not in agent_groups}
    return Row(
        condition=condition,
        name=variant.name,
        agent=agent,
        agent_settings=agent_settings,
        keywords=_env_keywords(name, {"pool_share": condition.pool_share} | keywords),
        settings_column=json.dumps(shown, sort_keys=True, default=str, ensure_ascii=False),
    )


def _env_keywords(agent: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keywords that an agent's name implies, under those that were given."""
    keywords = {**(_PUBLISHED_SYSTEM if agent.endswith(PUBLISHED_SUFFIX) else {}), **given}
    if keywords.get("rounds") == 0:
        keywords.setdefault("self_training", False)  # it follows a query, and there is none
    if isinstance(choice := keywords.get("self_training"), str) and choice.lower() not in (*_BOOLEAN_WORDS, PUBLISHED):
        raise InputError(f'self_training is true, false or "{PUBLISHED}", not {choice!r}.')
    return keywords


def _is_as_published(row: Row) -> bool:
    return str(row.keywords.get("self_training")).lower() == PUBLISHED


def _with_published_self_training(row: Row) -> Row:
    """Replace `PUBLISHED` by what the agent's class declares, which imports it."""
    if not _is_as_published(row):
        return row
    return dataclasses.replace(row, keywords=row.keywords | {"self_training": resolve(row.agent).self_training})
