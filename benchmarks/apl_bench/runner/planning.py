"""From rows to setups: the banks are opened, and every environment and agent is made once, before anything runs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import apl_agents
from apl_bench.experiment import Experiment
from apl_bench.plan import SEEDS, SEEDS_WHEN_SLOW, check_agent_settings
from apl_bench.results.records import Cell, Manifest
from apl_bench.runner import identity as fingerprints
from apl_bench.runner import rollout as probes
from apl_bench.runner.env_cache import EnvCache
from apl_bench.runner.grid import Files, Row, all_quotes
from apl_bench.runner.identity import HARDWARE, OF_THE_BANK, Setup, changes_from, env_changes, identity, plain
from apl_bench.runner.rollout import Entry
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import embed_data, usable_data
from apl_gym.config.env_settings import REVISION, EnvSettings, env_settings
from apl_gym.envs.active_prompt import ActivePromptEnv, check_against_data
from apl_gym.learners.coop import CoOp
from apl_gym.utils.devices import choose_device, choose_precision

_VALUES_FOR_ONE_THREAD = 1 << 24


def hardware(device: str, precision: str) -> tuple[str, str]:
    """What `auto` means on this machine."""
    chosen = choose_device(device)
    return str(chosen), choose_precision(precision, chosen)


@dataclass(frozen=True, kw_only=True)
class Plan:
    manifest: Manifest  # of what was asked for
    setups: dict[str, Setup]
    supplies: EnvCache
    sources: dict[str, Path]  # the files behind the setups' digests
    slow: set[str]  # the setups that train prompts


class Planner:
    """`home` is the experiment's file."""

    def __init__(self, experiment: Experiment, home: Path | None = None, threads: int | None = None) -> None:
        self.supplies = EnvCache()
        self.hardware = hardware
        self.given: Any = {}
        self._experiment, self._home, self._threads = experiment, home, threads
        self._files = Files(home.parent if home else None)
        self._opened: dict[str, tuple[str, Bank]] = {}
        self._slow: set[str] = set()

    def plan(self, rows: Sequence[Row]) -> Plan:
        self.check_agents(rows)
        made = {
            (data, index): self._setup(data, row) for data in self._experiment.data for index, row in enumerate(rows)
        }
        # Data sets go by their banks' names, unless two share one.
        names = {data: made[data, 0][1]["data"] for data in self._experiment.data}
        names = names if len(set(names.values())) == len(names) else {data: data for data in names}
        setups = {setup.id: setup for setup, _ in made.values()}
        on_cpu = any(setups[slow].env["device"] == "cpu" for slow in self._slow)
        seeds = self._experiment.seeds or (SEEDS_WHEN_SLOW if on_cpu else SEEDS)
        cells = [
            Cell(setup=setup.id, bank=setup.bank, seeds=seeds, facts=facts | {"data": names[data]})
            for (data, _), (setup, facts) in made.items()
        ]
        conditions = {row.condition.label: row.condition for row in rows}
        shared = {label: self._shared(condition.keywords) for label, condition in conditions.items()}
        manifest = Manifest(
            family=fingerprints.digest(REVISION, self._home and self._home.stem, shared),
            revision=REVISION,
            title=self._experiment.title,
            notes=self._experiment.notes,
            baseline=self._experiment.baseline,
            conditions={label: condition.values for label, condition in conditions.items()},
            quotes=all_quotes(self._experiment),
            cells=cells,
        )
        return Plan(
            manifest=manifest, setups=setups, supplies=self.supplies, sources=self._files.sources, slow=self._slow
        )

    def check_agents(self, rows: Sequence[Row]) -> None:
        """Before any image is embedded."""
        for row in {fingerprints.digest(row.agent, row.agent_settings): row for row in rows}.values():
            check_agent_settings(row.agent, self._files.located(row.agent_settings)[0])

    def settings(self, data: str, row: Row) -> EnvSettings:
        keywords, _ = self._files.located(row.keywords)
        return env_settings(data=self._files.data(data, keywords.get("data_root")), **keywords)

    def open(self, settings: EnvSettings, source: dict[str, Any]) -> Bank:
        found = usable_data(settings)
        check_against_data(settings, found)
        return embed_data(found, settings)

    def _setup(self, data: str, row: Row) -> tuple[Setup, dict[str, Any]]:
        settings = self.settings(data, row)
        resolved = plain(settings)
        source = {name: resolved[name] for name in (*OF_THE_BANK, "backbone", "precision")}
        if data in self.given:
            self._opened.setdefault(fingerprints.digest(source), (f := fingerprints.bank_fingerprint(self.given[data]), self.given[data]))
            self.supplies.banks.setdefault(f, self.given[data])
        fingerprint, bank = self._bank(settings, source)
        keywords = {name: value for name, value in resolved.items() if name not in OF_THE_BANK}
        keywords |= dict(zip(HARDWARE, self.hardware(settings.device, settings.precision), strict=True))
        changes, agent_files = self._files.located(row.agent_settings)
        files = self._files.located(row.keywords)[1] | agent_files
        env = self.supplies.env(fingerprint, keywords)
        entry = Entry(data=bank.name, env=env, agent=row.agent, agent_settings=changes, changed_settings=row.record)
        agent = entry.make_agent(0)  # a user's agent may refuse, and should before the others have run
        defaults, agent_settings = _agent_settings(agent)
        modules = {name: self._files.keep(path) for name, path in fingerprints.agent_sources(row.agent).items()}
        decisive = {
            "revision": REVISION,
            "bank": fingerprint,
            "env": env_changes(keywords) | {"device": keywords["device"].partition(":")[0]},
            "agent": [row.agent, modules or fingerprints.agent_version(row.agent)],
            "agent_settings": changes_from(defaults, changes),
        }
        setup = Setup(
            id=identity(decisive, files),
            bank=fingerprint,
            source=source,
            env=keywords,
            agent=row.agent,
            agent_settings=agent_settings | changes,
            agent_changes=changes,
            files=files,
            modules=modules,
            threads=self._threads or _default_threads(env),
        )
        if isinstance(env.learner, CoOp):
            self._slow.add(setup.id)
        own = {"data": bank.name, "split": bank.split, "agent": row.name, "condition": row.condition.label}
        return setup, entry.facts(agent) | own

    def _bank(self, settings: EnvSettings, source: dict[str, Any]) -> tuple[str, Bank]:
        if (key := fingerprints.digest(source)) not in self._opened:
            here = dataclasses.replace(settings, device="auto") if self.supplies.device else settings
            bank = self.open(here, source)
            fingerprint = fingerprints.bank_fingerprint(bank)
            self.supplies.banks.setdefault(fingerprint, bank)
            self._opened[key] = fingerprint, bank
        return self._opened[key]

    def _shared(self, given: dict[str, Any]) -> str:
        """What two commands must agree on, for their rows to stand in one table."""
        names = {field.name for field in dataclasses.fields(EnvSettings)} - {"data_root", "self_training"}
        keywords, files = self._files.located({name: value for name, value in given.items() if name in names})
        # A variant may bring the `shots` that rounds=0 needs.
        settings = env_settings(**{"shots": 0 if keywords.get("rounds") == 0 else None} | keywords)
        device, precision = self.hardware(settings.device, settings.precision)
        chosen = {
            "device": device.partition(":")[0],
            "precision": precision,
            "self_training": given.get("self_training", settings.self_training),  # it may be "published"
        }
        return identity(env_changes(plain(settings)) | chosen, files)


def _agent_settings(agent: apl_agents.Agent) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults, and the settings in force."""
    defaults: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for part in (probes.unwrapped(agent), agent):
        defaults |= plain(part.default_settings(part.task))
        settings |= plain(part.settings)
    return defaults, settings


def _default_threads(env: ActivePromptEnv) -> int:
    """Rounding depends on the number of threads, so this must not depend on the number of jobs."""
    is_large = isinstance(env.learner, CoOp) or env.task.pool_size * env.task.dim > _VALUES_FOR_ONE_THREAD
    return torch.get_num_threads() if is_large else 1
