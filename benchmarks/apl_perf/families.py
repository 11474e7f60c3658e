"""The benchmark of task families: each agent's paired lead over `herding`, and over the family's best rule.

The folder of results has a file for each episode, `SET-FAMILY-ID/AGENT-ID/TASK.json`. An id is a digest of all that
decides the episode, so a stopped run resumes, several processes share the work, and the baselines are played once.
"""

import contextlib
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import apl_agents
from apl_app.commands.options import option, split, split_paths
from apl_bench.analysis import stats
from apl_bench.results.records import read_json, write_json, writing
from apl_bench.runner.code import code_digest
from apl_bench.runner.identity import as_json, bank_fingerprint, digest, file_digest, replace_paths
from apl_bench.runner.planning import locate_files
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import open_bank
from apl_gym.config.overrides import apply_assignments
from apl_gym.core.state import Task
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.envs.keywords import resolve_settings
from apl_gym.envs.tasks import FAMILIES
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.code_digest import digest_code
from apl_gym.utils.files import file_lock
from apl_gym.utils.progress import progress_bar
from apl_gym.wrappers.task_sampler import TaskSampler

BASELINE = "herding"
RULES = {
    "clean": "herding_balanced",
    "long_tail": "herding_tail",
    "junk": "herding_junk",
    "near_copies": "herding_copies",
    "wrong_answers": "herding_noise",
    "misleading_names": "herding_names",
}
"""The best hand-made rule for each family."""

FULL_SIZE: dict[str, dict[str, Any]] = {
    "clean": {},
    "long_tail": {"long_tail": 40},
    "junk": {"junk": 0.5},
    "near_copies": {"near_copies": 0.5},
    "wrong_answers": {"noise_rate": 0.2},
    "misleading_names": {"misleading_names": 0.5},
}
"""The environment's keywords that make each family out of a whole set."""

PROTOCOL = {"balanced": True, "self_training": False, "reward": "hybrid"}  # the reward that needs no validation set
POOL_SHARE = 0.8  # at full size; on one fixed pool, all the episodes of a deterministic agent would be the same
TASKS, FULL_SIZE_TASKS = 100, 5

Areas = dict[str, np.ndarray]  # in %, for each task: of "herding", of "rule", and of each agent as "agent NAME"


@dataclass(frozen=True)
class Player:
    """An agent's name, with changes to its settings."""

    name: str
    settings: Mapping[str, Any]

    def folder_name(self, task: Task) -> str:
        """Name its results after its settings, and the content of its files, weights and code."""
        method = apl_agents.resolve(self.name)
        changes, paths = locate_files(self.settings, None)
        settings = as_json(method.build(task, 0, **changes).settings)  # this also checks them
        facts = {"name": self.name, "changes": changes, "settings": settings, "code": code_digest(self.name)}
        return _folder_name(self.name, facts, paths)


class Cell:
    """One family of tasks on one set, with the stored episodes of some players.

    Args:
        bank: The set.
        family: A name in `FAMILIES`.
        keywords: Those of `TaskSampler`, where `tasks` changes the family's, or of the environment with `full_size`.
        full_size: Whether to play the whole set, and not tasks that are drawn from it.
        players: The agents, by the keys of `Areas`.
        out: The folder of results.
    """

    def __init__(
        self,
        bank: Bank,
        family: str,
        keywords: Mapping[str, Any],
        full_size: bool,
        players: Mapping[str, Player],
        out: Path,
    ) -> None:
        self.name, self.family, self.players = bank.name, family, players
        keywords, paths = locate_files(keywords, None)
        self.env: ActivePromptEnv | TaskSampler
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # said once already, of the whole bank
            if full_size:
                keywords = {"pool_share": POOL_SHARE, **FULL_SIZE[family], **keywords}
                self.env = ActivePromptEnv(data=bank, **keywords)
            else:
                keywords["tasks"] = {**FAMILIES[family], **keywords.get("tasks", {})}
                self.env = TaskSampler(bank, **keywords)
        of_tasks = digest_code([TaskSampler], skip=["apl_gym.learners.registry.LEARNERS"])
        facts = {"bank": bank_fingerprint(bank), "code": [code_digest(**vars(self.env.settings)), of_tasks], **keywords}
        self.folder = out / _folder_name(f"{bank.name}-{family}", facts, paths)
        self._folders = {key: self.folder / player.folder_name(self.env.task) for key, player in players.items()}

    def play(self, task: int, wait: bool) -> bool:
        """Play the task's missing episodes, and return True. Unless `wait`, leave it to a process that is at it."""
        if all(self._area(key, task) is not None for key in self.players):
            return True
        lock = file_lock(self.folder / "locks" / str(task), wait=wait, busy="Waiting for another process.")
        with contextlib.ExitStack() as stack:
            with writing(self.folder):
                try:
                    stack.enter_context(lock)
                except InputError:
                    return False
            for key, player in self.players.items():
                if self._area(key, task) is None:
                    write_json(self._folders[key] / f"{task}.json", play_curve(self.env, player, task))
        return True

    def areas(self, tasks: int) -> Areas:
        """Read the areas of the first `tasks` tasks, which must have been played."""
        return {key: 100 * np.array([self._area(key, task) for task in range(tasks)], float) for key in self.players}

    def _area(self, key: str, task: int) -> float | None:
        curve = read_json(self._folders[key] / f"{task}.json")
        if curve is None or not {"labels", "accuracy"} <= curve.keys():
            return None
        return float(stats.area(np.array(curve["labels"]), np.array(curve["accuracy"])))


def families(
    data: Annotated[str, option("Data sets, by name or path, with commas between.", True)] = "demo",
    agents: Annotated[str, option("Built-in agents or module:Class, with commas between.", True)] = "learned",
    learner: Annotated[str, option("The learner.", True)] = "residual",
    tasks: Annotated[
        int | None,
        option("Paired tasks for each set and family.", f"{TASKS}, or {FULL_SIZE_TASKS} at full size", min=1),
    ] = None,
    only: Annotated[str | None, option("Families to play, with commas between.", "all")] = None,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="Play each family on the whole set, in eight rounds of K labels.")
    ] = False,
    evaluate_on: Annotated[str, option("test, or val for choosing settings.", True)] = "test",
    out: Annotated[Path, option("The folder that keeps each episode's result.", True)] = Path("families"),
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A setting of an agent, the tasks or the environment, as learned.checkpoint=FILE or tasks.rounds=4. "
            "The baselines keep their defaults.",
        ),
    ] = None,
) -> None:
    """Print a Markdown table of each agent's lead over herding and over each family's rule. No agent gets a reward."""
    names, chosen = split(agents), list(dict.fromkeys(split(only))) if only else list(FAMILIES)
    for family in set(chosen) - FAMILIES.keys():
        raise unknown_name("family", family, FAMILIES)
    for name in names:
        apl_agents.resolve(name)
    keywords = apply_assignments({"learner": learner, "evaluate_on": evaluate_on, **PROTOCOL}, assignments or (), names)
    groups = {name: keywords.pop(name, {}) for name in dict.fromkeys(names)}
    for name, group in (groups | {"tasks": keywords.get("tasks", {})}).items():
        if not isinstance(group, Mapping):
            raise InputError(f"{name} is a group of settings. Write them as in --set {name}.NAME=VALUE.")
    of_the_env = {name: value for name, value in keywords.items() if name != "tasks" or full_size}
    banks = [open_bank(resolve_settings(data=name, **of_the_env)) for name in split_paths(data)]
    if not banks or len({bank.name for bank in banks}) < len(banks):
        raise InputError(f"--data needs sets with a name of their own, but has {[bank.name for bank in banks]}.")

    cells = []
    for family in chosen:
        players = {"herding": Player(BASELINE, {}), "rule": Player(RULES[family], {})}
        players |= {f"agent {name}": Player(name, settings) for name, settings in groups.items()}
        cells += [Cell(bank, family, keywords, full_size, players, out.expanduser()) for bank in banks]
    count = tasks or (FULL_SIZE_TASKS if full_size else TASKS)
    play_all(cells, count)
    results = {family: {cell.name: cell.areas(count) for cell in cells if cell.family == family} for family in chosen}
    typer.echo(make_table(results, list(groups)))
    typer.echo(f"\nArea under the {evaluate_on} accuracy curve with `{learner}`, in points, on {count} paired tasks.")
    if count > 1:
        typer.echo("± is half a 95% interval.")


def play_all(cells: Sequence[Cell], tasks: int) -> None:
    """Play every missing episode. Tasks that another process is playing are left for last, and then waited for."""
    left = [(cell, task) for task in range(tasks) for cell in cells]  # so a stopped run has some tasks of every cell
    with progress_bar("tasks", len(left)) as bar:
        for wait in (False, True):
            todo, left = left, []
            for cell, task in todo:
                if cell.play(task, wait):
                    bar.advance()
                else:
                    left.append((cell, task))


def play_curve(env: ActivePromptEnv | TaskSampler, player: Player, seed: int) -> dict[str, list[float]]:
    """Play the seed's task with a new agent, which is told no reward. Return `labels` and `accuracy` in each round."""
    observation, info = env.reset(seed=seed)
    agent, infos = apl_agents.make(player.name, env.task, seed, **player.settings), [info]
    while env.is_running:
        observation, _, _, _, info = env.step(agent.compute_action(observation))
        infos.append(info)
    return {"labels": [int(each["labels_used"]) for each in infos], "accuracy": [each["accuracy"] for each in infos]}


def make_table(results: Mapping[str, Mapping[str, Areas]], agents: Sequence[str]) -> str:
    """Lay out a row for each family and set and, with several sets, one for their mean, taken task by task."""
    headings = ["family (its rule)", "set", "herding", "rule − herding"]
    headings += [f"{agent} − {rival}" for agent in agents for rival in ("herding", "rule")]
    rows = [headings, ["---", "---", *["---:"] * (len(headings) - 2)]]
    for family, by_set in results.items():
        named, every = list(by_set.items()), list(by_set.values())
        if len(every) > 1:
            named.append(("**mean**", {key: np.mean([areas[key] for areas in every], axis=0) for key in every[0]}))
        for place, (name, areas) in enumerate(named):
            row = ["" if place else f"{family} (`{RULES[family]}`)", name, f"{areas['herding'].mean():.2f}"]
            row.append(_lead(areas["rule"] - areas["herding"]))
            row += [_lead(areas[f"agent {agent}"] - areas[rival]) for agent in agents for rival in ("herding", "rule")]
            rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _lead(differences: np.ndarray) -> str:
    mean, half = stats.band(differences)
    return f"{mean:+.2f}".replace("-", "−") + (f" ± {half:.2f}" if len(differences) > 1 else "")


def _folder_name(name: str, facts: Mapping[str, Any], paths: Iterable[Path]) -> str:
    identity = digest(replace_paths(facts, {str(path): file_digest(path) for path in paths}))
    return re.sub(r"[^\w-]", "_", name) + f"-{identity}"
