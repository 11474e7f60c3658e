"""Planning an experiment's runs.

Every row is checked against every data set before any image is embedded. Then the banks are opened, and every
environment and agent is made once, so that a mistake shows before anything is played.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from apl_agents.base import Agent
from apl_agents.heuristics.pcb import PCB
from apl_agents.registry import make, resolve
from apl_bench.experiment import Experiment
from apl_bench.results.records import Cell, Manifest, code_of
from apl_bench.runner.cautions import collecting
from apl_bench.runner.code import Code, run_code
from apl_bench.runner.env_cache import EnvCache, load_settings
from apl_bench.runner.grid import PUBLISHED_SUFFIX, Row, all_quotes
from apl_bench.runner.identity import (
    BANK_KEYWORDS,
    HARDWARE,
    Setup,
    as_json,
    bank_fingerprint,
    changes_from,
    digest,
    env_changes,
    file_digest,
    plugin_files,
    replace_paths,
    setup_id,
)
from apl_bench.runner.rollout import run_facts, unwrap
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import embed_data, usable_data
from apl_gym.bank.scan import ScannedImages
from apl_gym.bank.teachers import teacher_keys
from apl_gym.config.env_settings import REVISION, EnvSettings
from apl_gym.config.names import plugin_names
from apl_gym.config.overrides import flatten_keys
from apl_gym.core.learner import Learner
from apl_gym.core.state import Task
from apl_gym.data.formats import DEMO_FILES
from apl_gym.data.named import NAMED_SETS
from apl_gym.envs.active_prompt import ActivePromptEnv, check_against_data
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError
from apl_gym.learners.registry import learner_class
from apl_gym.utils.devices import choose_device, choose_precision
from apl_gym.utils.files import data_folder
from apl_gym.utils.plugins import is_plugin

SEEDS, SEEDS_WHEN_SLOW = 5, 1
"""The default number of seeds, and that for a slow learner on a CPU."""

_MAX_VALUES_FOR_ONE_THREAD = 1 << 24
_BUILT_IN_VALUES = {"noise": ("symmetric", "pair"), "descriptions": ("builtin",)}  # any other value is a file
_FILE_SETTINGS = (*_BUILT_IN_VALUES, "checkpoint", "weights")
_FOLDER_SETTINGS = ("backbone", "teachers", "data_root")
_TINY_TASK = Task(
    pool_size=2,
    n_classes=2,
    dim=2,
    query_size=1,
    rounds=1,
    preset="default",
    device="cpu",
    sampling="multinomial",
    reward_has_indicator=True,
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The runs that an experiment asks for, ready to be played.

    Attributes:
        manifest: Its rows on each data set.
        setups: The setups, by id.
        envs: The banks and environments that were made.
        sources: The files and plug-in sources that the setups name, by digest.
        slow: The ids of the setups whose learner is slow.
    """

    manifest: Manifest
    setups: dict[str, Setup]
    envs: EnvCache
    sources: dict[str, Path]
    slow: set[str]


def local_hardware(device: str, precision: str) -> tuple[str, str]:
    """Return the device and the precision that these settings, such as "auto", mean on this machine."""
    chosen = choose_device(device)
    return str(chosen), choose_precision(precision, chosen)


def check_rows(rows: Sequence[Row], home: Path | None, *, keep_models: bool = False) -> None:
    """Import every plug-in and check every setting that can be checked without data, before any image is embedded."""
    for row in {digest(row.agent, row.agent_settings): row for row in rows}.values():
        resolve(row.agent)
        if not is_plugin(row.agent):  # only the built-in agents are sure to accept a task that is made up
            settings = locate_files(row.agent_settings, home)[0]
            settings.pop("checkpoint", None)  # it suits only the real task
            make(row.agent, _TINY_TASK, 0, **settings)
    for keywords in {digest(row.keywords): row.keywords for row in rows}.values():
        learner = load_settings(keywords).learner
        if keep_models and is_plugin(learner):
            _check_exportable(learner, learner_class(learner))


class Planner:
    """Turns an experiment's rows into a `Plan`.

    Args:
        experiment: The experiment.
        home: Its file. A relative path is tried beside it first.
        threads: The threads of each run. By default they depend on the learner and the size of the pool.
        banks: Banks that are open already, for some of `experiment.data`.
        keep_models: Whether to refuse a learner that cannot be exported.
        hardware: Says what a device and a precision mean where the runs are played.
        device: The device on which environments are made here, if the runs are played elsewhere.
    """

    def __init__(
        self,
        experiment: Experiment,
        home: Path | None = None,
        threads: int | None = None,
        *,
        banks: Mapping[str, Bank] | None = None,
        keep_models: bool = False,
        hardware: Callable[[str, str], tuple[str, str]] = local_hardware,
        device: str | None = None,
    ) -> None:
        self._experiment, self._home, self._threads = experiment, home, threads
        self._given_banks, self._keep_models, self._hardware = banks or {}, keep_models, hardware
        self._envs = EnvCache(device=device)
        self._found: dict[str, Bank | ScannedImages] = {}  # until it is opened
        self._opened: dict[str, tuple[str, Bank]] = {}
        self._test_copies: dict[str, int] = {}
        self._codes: dict[str, Code] = {}
        self._sources: dict[str, Path] = {}
        self._slow: set[str] = set()
        self._shown: set[str] = set()
        self._cautions: dict[str, list[str]] = {}  # of each bank and environment, which warn only when they are made

    def plan(self, rows: Sequence[Row]) -> Plan:
        """Plan rows that have passed `check_rows`."""
        experiment = self._experiment
        for data, row in itertools.product(experiment.data, {digest(row.keywords): row for row in rows}.values()):
            if data not in self._given_banks:
                self._check_data(data, row)
        made = {(data, index): self._setup(data, row) for data in experiment.data for index, row in enumerate(rows)}
        # Data sets go by their banks' names, unless two share one.
        names = {data: made[data, 0][1].facts["data"] for data in experiment.data}
        names = names if len(set(names.values())) == len(names) else {data: data for data in names}
        setups = {setup.id: setup for setup, _ in made.values()}
        is_slow_on_cpu = any(setups[slow].env["device"] == "cpu" for slow in self._slow)
        seeds = experiment.seeds or (SEEDS_WHEN_SLOW if is_slow_on_cpu else SEEDS)
        cells = [
            cell.model_copy(update={"seeds": seeds, "facts": cell.facts | {"data": names[data]}})
            for (data, _), (_, cell) in made.items()
        ]
        conditions = {row.condition.label: row.condition for row in rows}
        shared = {label: self._condition_id(condition.shared_keywords) for label, condition in conditions.items()}
        as_published = any(variant.agent.endswith(PUBLISHED_SUFFIX) for variant in experiment.variants)
        manifest = Manifest(
            family=digest(REVISION, self._home and self._home.stem, shared),
            revision=REVISION,
            code=digest(self._code(None, {})),
            title=experiment.title,
            notes=experiment.notes,
            baseline=experiment.baseline,
            varies=experiment.varies + ["preset", "self_training"] * as_published,
            conditions={label: condition.values for label, condition in conditions.items()},
            quotes=all_quotes(experiment),
            cells=cells,
        )
        return Plan(manifest=manifest, setups=setups, envs=self._envs, sources=self._sources, slow=self._slow)

    def find_data(self, settings: EnvSettings, source: dict[str, Any]) -> Bank | ScannedImages:
        """Find the data and its teachers. `source` holds the keywords that decide the bank, as `Setup.source` does."""
        found = usable_data(settings)
        if isinstance(found, ScannedImages):
            teacher_keys(settings)
        return found

    def open_bank(self, found: Bank | ScannedImages, settings: EnvSettings, source: dict[str, Any]) -> Bank:
        """Embed what `find_data` found."""
        return embed_data(found, settings)

    def _check_data(self, data: str, row: Row) -> None:
        settings = self._settings(data, self._locate(row.keywords)[0])
        source, here = _source(settings), self._here(settings)
        if (key := digest(source)) not in self._found:
            with collecting(self._shown) as self._cautions[key]:
                self._found[key] = self.find_data(here, source)
        with collecting(self._shown):  # the row's environment gives these warnings again
            check_against_data(here, self._found[key])

    def _settings(self, data: str, given: Mapping[str, Any]) -> EnvSettings:
        return resolve_settings(data=locate_data(data, given.get("data_root"), self._home), **given)

    def _here(self, settings: EnvSettings) -> EnvSettings:
        """Return the settings for work on this machine, which may lack the device that the runs are played on."""
        return dataclasses.replace(settings, device="auto") if self._envs.device else settings

    def _setup(self, data: str, row: Row) -> tuple[Setup, Cell]:
        """Return a row's setup on one data set, and its cell, as yet without seeds."""
        given, env_files = self._locate(row.keywords)
        settings = self._settings(data, given)
        source = _source(settings)
        with collecting(self._shown) as of_bank:
            fingerprint, bank = self._bank(data, settings, source)
        of_data = self._cautions.get(digest(source), [])
        of_bank = self._cautions.setdefault(digest(data, source), [*of_data, *of_bank, *bank.notes])
        keywords = {name: value for name, value in as_json(settings).items() if name not in BANK_KEYWORDS}
        keywords |= dict(zip(HARDWARE, self._hardware(settings.device, settings.precision), strict=True))
        with collecting(self._shown) as of_env:
            env = unwrap(self._envs.env(fingerprint, keywords))
        of_env = self._cautions.setdefault(digest(fingerprint, keywords), of_env)
        if self._keep_models:
            _check_exportable(settings.learner, type(env.learner))

        method, (changes, agent_files) = resolve(row.agent), self._locate(row.agent_settings)
        with collecting(self._shown) as of_agent:  # a user's agent may refuse, and should before the others have run
            agent = make(row.agent, env, 0, **changes)
        defaults, agent_settings = _agent_settings(agent)

        files, plugins = env_files | agent_files, plugin_names(settings)
        modules = plugin_files([*plugins, *filter(None, [method.plugin])])
        decisive = {
            "revision": REVISION,
            "bank": fingerprint,
            "env": env_changes(keywords) | {"device": keywords["device"].partition(":")[0]},
            "agent": [row.agent, None, *filter(None, [agent.weights_digest])],  # None keeps the earlier ids
            "agent_settings": changes_from(defaults, changes),
        }
        if env.weights_digest != bank.weights_digest:  # the vectors do not tell which text encoder they meet
            decisive["weights"] = env.weights_digest
        code = self._code(row.agent, keywords)
        setup = Setup(
            id=setup_id(digest(replace_paths(decisive, files)), code),
            bank=fingerprint,
            source=source,
            env=keywords,
            agent=row.agent,
            agent_settings=agent_settings | changes,
            agent_changes=changes,
            files=files,
            modules={relative: self._add_source(path) for relative, path in modules.items()},
            threads=self._threads or _default_threads(env),
            code=code,
            test_copies=self._test_copies[fingerprint],
            view_counts={
                name: 0 if views is None else views.shape[1]
                for name, views in (("views", bank.pool_views), ("train_views", bank.pool_train_views))
            },
        )
        if env.learner.is_slow:
            self._slow.add(setup.id)
        names = {"data": bank.name, "split": bank.split, "agent": row.name, "condition": row.condition.label}
        recorded = {"settings": row.settings_column, "code": code_of(setup.id), "test_copies": setup.test_copies}
        facts = names | run_facts(env, agent) | recorded
        cautions = list(dict.fromkeys(" ".join(each.split()) for each in (*of_bank, *of_env, *of_agent)))
        return setup, Cell(setup=setup.id, bank=setup.bank, seeds=0, facts=facts, cautions=cautions)

    def _code(self, agent: str | None, keywords: Mapping[str, Any]) -> Code:
        key = digest(agent, keywords.get("learner"), plugin_names(keywords), keywords.get("descriptions") == "builtin")
        if key not in self._codes:
            self._codes[key] = run_code(agent, keywords)
        return self._codes[key]

    def _bank(self, data: str, settings: EnvSettings, source: dict[str, Any]) -> tuple[str, Bank]:
        """Return a bank with its fingerprint, opening it only once."""
        key = digest(data if data in self._given_banks else source)
        if key not in self._opened:
            bank = self._given_banks.get(data) or self.open_bank(self._found.pop(key), self._here(settings), source)
            fingerprint = bank_fingerprint(bank)
            self._envs.banks.setdefault(fingerprint, bank)
            self._test_copies[fingerprint] = bank.test_copies
            self._opened[key] = fingerprint, bank
        return self._opened[key]

    def _condition_id(self, given: dict[str, Any]) -> str:
        """Digest the settings and the code on which two commands must agree, for their rows to stand in one table."""
        names = {field.name for field in dataclasses.fields(EnvSettings)} - {"data_root", "self_training"}
        keywords, files = self._locate({name: value for name, value in given.items() if name in names})
        # A variant may bring the `shots` that rounds=0 needs, or the `rules` that a `shortlist_size` needs.
        size = {"shortlist_size": keywords.pop("shortlist_size")} if keywords.get("shortlist_size") else {}
        settings = load_settings({"shots": 0 if keywords.get("rounds") == 0 else None} | keywords)
        device, precision = self._hardware(settings.device, settings.precision)
        chosen = {
            "device": device.partition(":")[0],
            "precision": precision,
            "self_training": given.get("self_training", settings.self_training),  # it may be "published"
        }
        shared = replace_paths(env_changes(as_json(settings) | size) | chosen, files)
        return digest(shared, self._code(None, vars(settings)))

    def _locate(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the settings with absolute paths, and a digest for each file among those."""
        located, files = locate_files(settings, self._home)
        return located, {str(path): self._add_source(path) for path in files}

    def _add_source(self, path: Path) -> str:
        self._sources[file_id := file_digest(path)] = path
        return file_id


def _source(settings: EnvSettings) -> dict[str, Any]:
    resolved = as_json(settings)
    return {name: resolved[name] for name in (*BANK_KEYWORDS, "backbone", "precision")}


def locate_files(settings: Mapping[str, Any], home: Path | None) -> tuple[dict[str, Any], list[Path]]:
    """Find the files that settings name, beside the experiment's file `home` or in the current folder.

    Returns:
        The settings with absolute paths, and the files.
    """
    files = dict(_named_files(settings, _search_folders(home)))
    located = replace_paths(settings, {value: str(path) for value, path in files.items()})

    def beside_home(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(beside_home, value))
        is_there = home and isinstance(value, str) and os.path.isdir(home.parent / value)  # noqa: PTH112 (never raises)
        return str(home.parent / value) if home and is_there else value

    located |= {name: beside_home(settings[name]) for name in _FOLDER_SETTINGS if name in settings}
    return located, list(files.values())


def locate_data(data: str, data_root: Any, home: Path | None) -> str:
    """Find a data set as `locate_files` finds a file, or else under `data_root`. A set's name stays as it is."""
    if data.lower() in (*DEMO_FILES, *NAMED_SETS):
        return data
    path = Path(os.path.expanduser(data))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
    places = [folder / path for folder in (*_search_folders(home), data_folder(data_root))]
    return str(next(filter(os.path.exists, places), data))


def _search_folders(home: Path | None) -> list[Path]:
    return [home.parent, Path.cwd()] if home else [Path.cwd()]


def _named_files(settings: Mapping[str, Any], folders: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each value that names a file, with that file."""
    for name, value in flatten_keys(settings).items():
        if not isinstance(value, str) or value in _BUILT_IN_VALUES.get(name, ()):
            continue
        path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        may_be_file = path.suffix or len(path.parts) > 1 or name in _FILE_SETTINGS
        if may_be_file and (found := next(filter(os.path.isfile, (folder / path for folder in folders)), None)):
            yield value, found


def _check_exportable(name: str, learner: type[Learner]) -> None:
    if learner.head is Learner.head:
        raise InputError(
            f"The models of {name} cannot be kept, since it cannot be exported. "
            "Give the learner a `head` method, or leave out --keep-models."
        )


def _agent_settings(agent: Agent) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the agent's default settings and those in force. PCB's are joined with those of the agent inside."""
    defaults: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for part in (agent.base, agent) if isinstance(agent, PCB) else (agent,):
        defaults |= as_json(part.default_settings(part.task))
        settings |= as_json(part.settings)
    return defaults, settings


def _default_threads(env: ActivePromptEnv) -> int:
    """Choose a run's threads. Rounding depends on their number, so it must not depend on the number of jobs."""
    is_large = env.learner.is_slow or env.task.pool_size * env.task.dim > _MAX_VALUES_FOR_ONE_THREAD
    return torch.get_num_threads() if is_large else 1
