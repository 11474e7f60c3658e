"""From an experiment to its rows, checked without opening any data.

Finds the files that an experiment names.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apl_agents
from apl_agents.registry import AGENTS, PCB_SUFFIX
from apl_bench.experiment import MOST_RUNS, Experiment, Quote, Variant, check_names
from apl_bench.plan import as_record
from apl_bench.runner.identity import file_digest, with_paths
from apl_gym.config.env_settings import env_settings
from apl_gym.config.overrides import dotted, merged, nested
from apl_gym.data.formats import DEMO_FILES
from apl_gym.data.named import NAMED_SETS
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.registry import check_learner
from apl_gym.utils.files import data_folder

MOST_ROWS = 100_000
PUBLISHED = "published"
"""As the value of `self_training`: each agent has it or not, as in its own paper."""
PUBLISHED_SUFFIX = "_published"
"""After an agent's name, it asks for the whole published system."""
_PUBLISHED_SYSTEM = {"preset": "paper", "self_training": PUBLISHED}
_SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no")  # the environment reads these itself


@dataclass(frozen=True, kw_only=True)
class Condition:
    """One combination of the grid. Agents are compared within it, never across."""

    values: dict[str, Any]  # by dotted name
    keywords: dict[str, Any]  # those with the experiment's settings, the agents' included

    @property
    def label(self) -> str:
        spelt = {name: value if isinstance(value, str) else json.dumps(value) for name, value in self.values.items()}
        return ", ".join(f"{name}={value}" for name, value in spelt.items())


@dataclass(frozen=True, kw_only=True)
class Row:
    """A line of a table. It is played on every data set."""

    condition: Condition
    name: str
    agent: str
    agent_settings: dict[str, Any]
    keywords: dict[str, Any]  # the environment's
    record: str  # the `settings` column


def expand(experiment: Experiment, only: Sequence[str] | None = None) -> list[Row]:
    """`only` picks rows by name; a name that the experiment lacks is taken as one more agent."""
    check_names("data set", experiment.data)
    variants = {variant.name: variant for variant in all_variants(experiment)}
    if experiment.baseline is not None and experiment.baseline not in (rows_named := [*variants, *(only or ())]):
        raise unknown_name("baseline", experiment.baseline, rows_named)
    if only is not None:
        check_names("agent", only)
        for name in only:
            if variants and name not in variants and ":" not in name and not _is_agent(name):
                raise unknown_name("row or agent", name, {*variants, *AGENTS})
    chosen = [variants.get(name) or Variant(name=name, agent=name) for name in (variants if only is None else only)]
    check_names("agent", [variant.name for variant in chosen])
    agents = setting_groups(variant.agent for variant in (*variants.values(), *chosen))
    rows = [
        _row(condition, variant, agents) for condition in _conditions(experiment, len(chosen)) for variant in chosen
    ]
    if (runs := len(rows) * len(experiment.data) * (experiment.seeds or 1)) > MOST_RUNS:
        raise InputError(f"The experiment has {runs:,} runs; the limit is {MOST_RUNS:,}.")
    return rows


def bound_name(shots: int | str) -> str:
    return {0: "zero-shot", "all": "fully-labelled"}.get(shots, f"{shots}-shot")


def _is_agent(name: str) -> bool:
    return name.removesuffix(PUBLISHED_SUFFIX).removesuffix(PCB_SUFFIX) in AGENTS


def setting_groups(agents: Iterable[str]) -> set[str]:
    """The names under which these agents' settings go. `psp_published` takes those of `psp` too."""
    return {name for agent in agents for name in (agent, agent.removesuffix(PUBLISHED_SUFFIX))}


def all_variants(experiment: Experiment) -> list[Variant]:
    """The agents and the variants, each followed by its twin inside PCB if it has one; then the bounds."""
    twins, without_queries = _pcb_twins(experiment), {"rounds": 0, "initial_labels": 0, "self_training": False}
    variants = [
        *(each for row in _named_rows(experiment) for each in (row, twins.get(row.name)) if each),
        *(Variant(name=bound_name(shots), settings=without_queries | {"shots": shots}) for shots in experiment.bounds),
    ]
    if variants:
        check_names("row", [variant.name for variant in variants])
    return variants


def all_quotes(experiment: Experiment) -> list[Quote]:
    """The published rows. A twin inside PCB stands beside its original's figures, unless it has its own."""
    quotes, twins = [], _pcb_twins(experiment)
    quoted = {quote.name for quote in experiment.published.rows}
    for quote in experiment.published.quotes():
        quotes.append(quote)
        if (twin := twins.get(quote.name)) and twin.name not in quoted:
            quotes.append(quote.model_copy(update={"name": twin.name}))
    return quotes


def _named_rows(experiment: Experiment) -> list[Variant]:
    return [*(Variant(name=agent, agent=agent) for agent in experiment.agents), *experiment.variants]


def _pcb_twins(experiment: Experiment) -> dict[str, Variant]:
    """The rows that `with_pcb` adds, by the names of their originals."""
    rows = _named_rows(experiment)
    plain = {row.agent for row in rows if not row.agent.endswith((PCB_SUFFIX, PUBLISHED_SUFFIX))}
    for agent in set(experiment.with_pcb) - plain:
        raise InputError(f"with_pcb names {agent!r}. Here it can take: {', '.join(sorted(plain)) or 'no agent'}.")
    return {
        row.name: row.model_copy(update={"name": f"{row.name} + PCB", "agent": row.agent + PCB_SUFFIX})
        for row in rows
        if row.agent in experiment.with_pcb
    }


def _conditions(experiment: Experiment, rows_in_each: int) -> Iterator[Condition]:
    settings, grid = experiment.settings, dotted(experiment.grid)
    if experiment.learners and "learner" in {*settings, *grid}:
        raise InputError("Give `learners`, or `learner` among the settings, but not both.")
    if len(experiment.learners) == 1:
        settings = settings | {"learner": experiment.learners[0]}
    elif experiment.learners:
        grid = {"learner": experiment.learners} | grid
    for name, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"The grid's {name} must be a list of values to try, not {values!r}.")
        check_names(f"value of {name}", [json.dumps(value, default=str).strip('"') for value in values])
    if (count := rows_in_each * math.prod(map(len, grid.values()))) > MOST_ROWS:
        raise InputError(f"The grid has {count:,} rows; the limit is {MOST_ROWS:,}.")
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        yield Condition(values=values, keywords=merged(settings, nested(values)))


def _row(condition: Condition, variant: Variant, agents: set[str]) -> Row:
    agent, base = variant.agent, variant.agent.removesuffix(PUBLISHED_SUFFIX)
    given = merged(condition.keywords, variant.settings)
    if variant.agent_settings:
        given = merged(given, {agent: variant.agent_settings})
    for group in (base, agent):
        if not isinstance(given.get(group, {}), dict):
            raise InputError(f"Name one of the agent's settings, as in {group}.NAME={given[group]}.")
    if "data" in given:
        raise InputError("The data is not a setting. Give it as --data, or at the top of the file, before any [table].")
    if misplaced := sorted(given.keys() & Experiment.model_fields.keys()):
        raise InputError(f"`{misplaced[0]}` is not a setting. In a file it belongs at the top, before any [table].")
    keywords = _keywords(agent, {key: given[key] for key in given if key not in agents})
    check_learner(env_settings(**keywords).learner)
    return Row(
        condition=condition,
        name=variant.name,
        agent=base,
        agent_settings=merged(given.get(base, {}), given.get(agent, {})),
        keywords=keywords,
        record=as_record(given),
    )


def _keywords(agent: str, given: dict[str, Any]) -> dict[str, Any]:
    """The environment's keywords for one agent. Those that were given go before those that its name implies."""
    method = apl_agents.resolve(agent.removesuffix(PUBLISHED_SUFFIX))
    keywords = (_PUBLISHED_SYSTEM if agent.endswith(PUBLISHED_SUFFIX) else {}) | given
    if keywords.get("rounds") == 0:
        keywords.setdefault("self_training", False)  # it follows a query, and there is none
    if isinstance(choice := keywords.get("self_training"), str) and choice.lower() not in _SWITCH_WORDS:
        if choice.lower() != PUBLISHED:
            raise InputError(f'self_training is true, false or "{PUBLISHED}", not {choice!r}.')
        keywords["self_training"] = method.self_training
    return keywords


_NAMED_BY_WORDS = {"noise": ("symmetric", "pair"), "descriptions": ("builtin",)}
_ALWAYS_FILES = ("checkpoint", "weights")
_FOLDERS = ("backbone", "data_root")


class Files:
    """A relative path is tried in `folder` first, which is the experiment's own.

    Attributes:
        sources: the settings' and agents' files so far, by digest.
    """

    def __init__(self, folder: Path | None) -> None:
        self.sources: dict[str, Path] = {}
        self._folder = folder

    def located(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings with absolute paths, and a digest for each of those."""
        found = dict(_named_files(settings, self._folder))
        absolute = {value: str(path) for value, path in found.items()}
        located = with_paths(settings, absolute) | dict(self._folders_beside(settings))
        return located, {str(path): self.keep(path) for path in found.values()}

    def _folders_beside(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name in _FOLDERS:
            if self._folder and isinstance(value := settings.get(name), str) and os.path.isdir(self._folder / value):  # noqa: PTH112 (never raises)
                yield name, str(self._folder / value)

    def keep(self, path: Path) -> str:
        self.sources[digest := file_digest(path)] = path
        return digest

    def data(self, data: str, data_root: Any) -> str:
        if data.lower() in (*DEMO_FILES, *NAMED_SETS):
            return data
        path = Path(os.path.expanduser(data))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        places = [place / path for place in (self._folder, Path.cwd(), data_folder(data_root)) if place is not None]
        return str(next(filter(os.path.exists, places), data))


def _named_files(settings: Mapping[str, Any], folder: Path | None) -> Iterator[tuple[str, Path]]:
    """Each value that names a file, with that file."""
    for name, value in dotted(settings).items():
        if not isinstance(value, str) or value in _NAMED_BY_WORDS.get(name, ()):
            continue
        path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        if path.suffix or len(path.parts) > 1 or name in (*_NAMED_BY_WORDS, *_ALWAYS_FILES):
            places = [place / path for place in (folder, Path.cwd()) if place is not None]
            if found := next(filter(os.path.isfile, places), None):
                yield value, found
