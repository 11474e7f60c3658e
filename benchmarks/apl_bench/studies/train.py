"""`apl train`: the training loop, with its logs, checkpoints and resuming.

A training folder holds `training.json` (the settings), the last two checkpoints, `steps.json` (their environment
steps), `agent.safetensors` (a copy of the latest), TensorBoard's `logs/`, and `sources/` (a copy of the user's
plug-ins). Every file is written atomically, so a kill at any moment loses one update at most.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from rich.console import Console
from torch.utils.tensorboard import SummaryWriter

from apl_agents.base import Agent
from apl_agents.learned.linear import is_linear
from apl_agents.learned.policy import CandidatePolicy, Untrained
from apl_agents.rl.per_candidate import CandidateTrainer
from apl_agents.rl.trainer import LinearTrainer, PSPTrainer, Trainer, derive_seed
from apl_bench.analysis import stats
from apl_bench.results.records import read_json, write_file, write_json, writing
from apl_bench.runner.code import Code, chosen_code, list_files
from apl_bench.runner.identity import plugin_files, plugin_sources
from apl_gym.bank.bank import Bank
from apl_gym.config.names import plugin_names
from apl_gym.config.overrides import deep_merge, flatten_keys, nest_keys
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.code_digest import changed_code, digest_code, is_users_source
from apl_gym.utils.files import file_lock, set_aside
from apl_gym.utils.plugins import is_plugin, load_plugin
from apl_gym.utils.progress import progress_bar
from apl_gym.wrappers.task_sampler import FOR_TRAINING, TaskSampler

TRAINABLE_AGENTS = ("learned", "psp")
EVALUATION_TASKS = 32
_TRAINING_STREAM, _EVALUATION_STREAM = 0, 1
_CHECKPOINT = re.compile(r"checkpoint-(\d+)\.safetensors")
_USE_ANOTHER_FOLDER = "Give this run another --out."
_NOT_RECORDED = ("data", "data_root", "device")  # they may change when a run is resumed
_ABOUT_THE_CHECKS = (
    "The checks use the banks and the validation images that training does, so they do not show that the agent beats "
    "another, or does as well on other data. Their ± is half the 95% interval over the tasks."
)
_ABSENT = "not set"

# Release 214020c's folders do not say which settings were given. These are its defaults that have changed since,
_FIRST_DEFAULTS = {
    "residual.prior": 0.3,
    "distilled.steps": 8,
    "distilled.learning_rate": 0.05,
    "ust.per_class": 10,
    "tasks.related": 0.5,
}
# and these stand for what it did before there was a setting.
_ADDED_SINCE = {
    "residual.intercept": False,
    "prompt.anchor": 0.0,
    "prompt.join": "fitting",
    "ust.plain_view": False,
    "ust.check_names": False,
    "wrappers": [],
    "rules": [],
}
# The same for any folder that does not have these.
_BEFORE_FAMILIES = {"tasks.neighbourhood": 1.0, "balanced": False}
_FORM = "learned.algorithm"  # a folder without it trained the linear form


class Count(NamedTuple):
    """How far a run has come, in episodes and in environment steps."""

    episodes: int
    steps: int


class TrainingRun:
    """Everything that decides what a training run learns, with the task sampler and the trainer made from it.

    Args:
        agent: A name in `TRAINABLE_AGENTS`, or a `CandidatePolicy` as `module:Class`.
        data: The banks, or their names or paths.
        seed: Fixes the tasks and the exploration.
        keywords: Those of `TaskSampler`, and the agent's own settings as a mapping under its name.

    Attributes:
        notes: The choices that were made for the user, in sentences.

    Raises:
        InputError: If a name or a setting is wrong, or does not suit training.
    """

    def __init__(self, agent: str, data: Sequence[Any], seed: int, keywords: Mapping[str, Any]) -> None:
        self.agent, self.seed = agent, seed
        self._data, self._keywords = list(data), dict(keywords)
        env = dict(keywords)
        agent_settings, tasks = env.pop(agent, {}), env.pop("tasks", {})
        if not isinstance(agent_settings, Mapping) or not isinstance(tasks, Mapping):
            raise InputError(f"`{agent}` and `tasks` are groups of settings. Write them as in tasks.classes=10.")
        if env.get("evaluate_on", "val") != "val":
            raise InputError("Training never looks at test data. Leave out `evaluate_on`.")
        if env.get("shots") is not None:
            raise InputError("`shots` could leave a task nothing to ask. Use `initial_labels`.")
        if all(env.get(name) in (None, FOR_TRAINING.get(name)) for name in ("learner", "self_training", "training")):
            env.setdefault("views", 0)  # nothing would read them
        make_trainer, defaults = _trainer_for(agent, agent_settings)
        self.sampler, notes = _sampler_for(self._data, defaults, {**env, "tasks": tasks})
        self.trainer = make_trainer(self.sampler, seed, agent_settings)
        self.notes = [*notes, *self.trainer.notes]
        self.plugins = [*plugin_names(self.sampler.settings), *filter(is_plugin, [agent])]

    def settings(self) -> dict[str, Any]:
        """Return every setting by dotted name, in JSON's types. A bank is known by its content, not by its path."""
        groups = vars(self.sampler.settings) | {"tasks": self.sampler.ranges, self.agent: self.trainer.settings}
        flat = _recorded({name: _as_mapping(value) for name, value in groups.items()})
        banks = [_training_fingerprint(source.bank) for source in self.sampler.sources]
        return json.loads(json.dumps({"agent": self.agent, "seed": self.seed, "data": banks, **flat}, default=_to_json))

    def code(self) -> Code:
        """Digest, file by file, the code that decides what it learns."""
        roots = [self.trainer, self.trainer.agent, self.sampler, *chosen_code(vars(self.sampler.settings))]
        roots += [self.agent.replace(":", ".")] * is_plugin(self.agent)
        return digest_code(roots)

    def given(self) -> list[str]:
        """Return the names in `settings()` whose values the user chose."""
        names = ("tasks.rounds" if name == "rounds" else name for name in _recorded(self._keywords))
        return sorted({"agent", "seed", "data", *names})

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Make the same run with some settings changed, by dotted name."""
        return type(self)(self.agent, self._data, self.seed, deep_merge(self._keywords, nest_keys(settings)))

    def command(self, episodes: int) -> str:
        """Return the command that repeats the run, with its data and plug-ins in the current folder."""
        names = [part.name if isinstance(part, Bank) else Path(part).name for part in self._data]
        words = ["apl", "train", "--agent", self.agent, "--data", ",".join(names)]
        words += ["--episodes", str(episodes), "--seed", str(self.seed)]
        return shlex.join([*words, *_as_flags(_recorded(self._keywords))])

    def comparison(self, checkpoint: Path) -> str:
        """Return the command that compares the trained agent with herding."""
        settings = flatten_keys({self.agent: {"checkpoint": str(checkpoint), **self.trainer.needed_settings}})
        return shlex.join(["apl", "compare", "--agents", f"{self.agent},herding", *_as_flags(settings)])


class TrainingFolder:
    """The folder of one training run. Use it in a `with`, which keeps other processes out.

    Attributes:
        agent_file: The latest weights, under the name that users give to agents.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.agent_file = path / "agent.safetensors"
        self._settings_file = path / "training.json"
        self._steps_file = path / "steps.json"
        self._sources = path / "sources"
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        busy = f"Another training is running in {self.path}. {_USE_ANOTHER_FOLDER}"
        with writing(self.path):
            self._lock.enter_context(file_lock(self.path / ".train.lock", wait=False, busy=busy))
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def claim(self, run: TrainingRun) -> tuple[TrainingRun, dict[str, Any]]:
        """Record the run in a folder without checkpoints, or check that it is the run that made them.

        Returns:
            The run to go on with, and the settings that it keeps from the folder, as their defaults have changed since.

        Raises:
            InputError: If the folder holds another run, or the user's own code has changed. Nothing is written then.
        """
        if not self.checkpoints():
            if self.agent_file.exists():
                raise InputError(
                    f"{self.agent_file} has no checkpoint to go on from, and would be lost. {_USE_ANOTHER_FOLDER}"
                )
            self._record(run)
            return run, {}
        stored = read_json(self._settings_file) or {}
        settings, given, sources = stored.get("settings"), stored.get("given", []), stored.get("sources", {})
        code = stored.get("code", {})
        if not (
            isinstance(settings, dict)
            and isinstance(given, list)
            and isinstance(sources, dict)
            and isinstance(code, dict)
        ):
            raise InputError(
                f"{self._settings_file} is missing or damaged, so the checkpoints' settings are unknown. "
                f"{_USE_ANOTHER_FOLDER}"
            )
        kept, given_now = {}, run.given()
        if settings.get("agent") == run.agent == "learned" and _FORM not in settings:
            settings[_FORM] = "linear"
            if _FORM not in given_now:  # the other defaults depend on the form, so it comes first
                run = run.with_settings(kept := {_FORM: "linear"})
        current = run.settings()
        if "given" not in stored:
            # Any value but a former default may have been given.
            given = [name for name in settings.keys() & current if _FIRST_DEFAULTS.get(name, _ABSENT) != settings[name]]
            settings = _ADDED_SINCE | settings
        settings = _BEFORE_FAMILIES | settings
        self._check_settings(settings, current, {*given, *given_now})
        if code:
            self._refuse_edits(run, list(filter(is_users_source, changed_code(code, run.code()))))
        else:  # an earlier release recorded only the plug-ins' files
            self._refuse_edits(run, changed_code(sources, plugin_sources(run.plugins)))
        changed = {name: value for name, value in settings.items() if current.get(name, value) != value}
        return run.with_settings(changed) if changed else run, kept | changed

    def update_code(self, run: TrainingRun) -> bool:
        """Record the code that the run goes on with, and return whether it was trained with other code so far."""
        stored, code = read_json(self._settings_file) or {}, run.code()
        if is_other := stored.get("code") != code:
            write_json(self._settings_file, stored | {"code": code}, indent=1)
        return is_other

    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoint files by their number of episodes."""
        return {int(match[1]): file for file in self.path.iterdir() if (match := _CHECKPOINT.fullmatch(file.name))}

    def save(self, count: Count, write: Callable[[Path], object]) -> None:
        """Add a checkpoint by calling `write` with its path, and keep only the one before it, as a spare."""
        present = {str(episodes) for episodes in self.checkpoints()}
        steps = {episodes: steps for episodes, steps in self._steps().items() if episodes in present}
        write_json(self._steps_file, {"steps": steps | {str(count.episodes): count.steps}})
        write(self.path / f"checkpoint-{count.episodes:08}.safetensors")  # named by its count, so the two agree
        self._update_agent_file()
        with writing(self.path):
            for _, file in sorted(self.checkpoints().items())[:-2]:
                file.unlink()

    def resume(self, run: TrainingRun) -> Count:
        """Load the latest checkpoint, if there is one, and return its count. Unrecorded steps are estimated."""
        if not (checkpoints := self.checkpoints()):
            return Count(0, 0)
        episodes, latest = max(checkpoints.items())
        try:
            run.trainer.load(latest, episodes)
        except InputError as error:
            raise InputError(f"{error} Delete it to go on from the checkpoint before it.") from None
        # In a folder that was copied in part, or after a checkpoint was deleted, this may be the only copy.
        if self.agent_file.exists() and self.agent_file.read_bytes() not in map(Path.read_bytes, checkpoints.values()):
            [kept] = set_aside(self.agent_file)
            warnings.warn(f"{self.agent_file} is not one of the checkpoints, and is kept as {kept.name}.", stacklevel=2)
        self._update_agent_file()
        return Count(episodes, self._steps().get(str(episodes), episodes * sum(run.sampler.ranges.rounds) // 2))

    def _steps(self) -> dict[str, int]:
        """Return the steps behind each checkpoint, by its episodes. They are only logged, so damage is passed over."""
        stored = (read_json(self._steps_file) or {}).get("steps")
        return {key: steps for key, steps in stored.items() if type(steps) is int} if isinstance(stored, dict) else {}

    def _update_agent_file(self) -> None:
        _, latest = max(self.checkpoints().items())
        write_file(self.agent_file, latest.read_bytes())

    def _record(self, run: TrainingRun) -> None:
        for relative, source in plugin_files(run.plugins).items():
            with writing(self._sources):
                write_file(self._sources / relative, source.read_bytes())
        content = {"settings": run.settings(), "given": run.given(), "sources": plugin_sources(run.plugins)}
        write_json(self._settings_file, content | {"code": run.code()}, indent=1)

    def _check_settings(self, stored: Mapping[str, Any], current: Mapping[str, Any], given: set[str]) -> None:
        """Refuse a difference in any setting that the user gave, then or now."""
        values = {name: (stored.get(name, _ABSENT), current.get(name, _ABSENT)) for name in {**stored, **current}}
        changes = [
            f"{name} was {old}, and is now {new}" for name, (old, new) in values.items() if name in given and old != new
        ]
        if changes:
            listed = "; ".join(changes[:5])
            raise InputError(f"{self.path} holds a run with other settings: {listed}. {_USE_ANOTHER_FOLDER}")

    def _refuse_edits(self, run: TrainingRun, edited: list[str]) -> None:
        if edited:
            has_copies = all((self._sources / name).is_file() for name in edited)
            copies = f" ({self._sources} has the code as it was)" * has_copies
            start = shlex.quote(f"{run.agent}.checkpoint={self.agent_file}")
            raise InputError(
                f"{list_files(edited)} changed after the training in {self.path} began, so it cannot go on. "
                f"The folder is untouched. Undo the change{copies}, or give this run another --out. "
                f"To start that one from these weights, add --set {start}."
            )


def train(run: TrainingRun, episodes: int, out: Path, console: Console, check_every: int = 1000) -> Path:
    """Train the agent in a folder, resuming from its latest checkpoint if it has one.

    Args:
        run: What to train.
        episodes: The episodes to reach, counting those already in `out`. The last update may go beyond it.
        out: The run's folder.
        console: Where progress is printed.
        check_every: Episodes between evaluations on fixed tasks, or 0 for none.

    Returns:
        The file of the trained agent.

    Raises:
        InputError: If the folder is in use, cannot be written, or holds another run.
    """
    with TrainingFolder(out) as folder:
        run, kept = folder.claim(run)
        if kept:
            listed = ", ".join(f"{name}={_as_text(value)}" for name, value in kept.items())
            console.print(f"Some defaults have changed since this run began. It keeps its own: {listed}.")
        done = folder.resume(run)
        if done.episodes >= episodes:
            console.print(f"{out} has been trained for {done.episodes} episodes already. Raise --episodes to go on.")
            return folder.agent_file
        if folder.update_code(run):
            console.print("apl-gym or a library has changed since this run was last trained. It uses the new code.")
        start = done.episodes
        console.print(f"Going on from episode {start}." if start else f"Training {run.agent} in {out}.")
        for note in run.notes:
            console.print(note, markup=False)
        if check_every:
            console.print(_ABOUT_THE_CHECKS)
        # Purging drops what a killed process logged after its last checkpoint.
        with (
            SummaryWriter(out / "logs", purge_step=start + 1 if start else 0, flush_secs=10) as writer,
            progress_bar("episodes", episodes, completed=start, console=console) as bar,
        ):
            if check_every and not start:
                _log_evaluation(run, done, writer, console)
            while (before := done.episodes) < episodes:
                done = _train_step(run, done, folder, writer)
                bar.update(completed=(after := done.episodes))
                if check_every and (after >= episodes or after // check_every > before // check_every):
                    _log_evaluation(run, done, writer, console)
                elif not console.is_terminal and 10 * after // episodes > 10 * before // episodes:
                    console.print(f"episode {after} of {max(after, episodes)}, step {done.steps}")
        return folder.agent_file


def evaluate(run: TrainingRun) -> np.ndarray:
    """Return the agent's area under the validation curve on each of some tasks, which are the same at every call."""
    seeds = (derive_seed(run.seed, _EVALUATION_STREAM, number) for number in range(EVALUATION_TASKS))
    return np.array([episode_area(run.trainer.agent, run.sampler, seed) for seed in seeds])


def episode_area(agent: Agent, env: ActivePromptEnv | TaskSampler, seed: int) -> float:
    """Play an episode, and return the area under its learning curve as reports measure it. The agent gets no reward."""
    agent.reset(seed)
    observation, info = env.reset(seed=seed)
    curve = [(info["labels_used"], info["accuracy"])]
    terminated = truncated = False
    while env.is_running and not (terminated or truncated):
        observation, _, terminated, truncated, info = env.step(agent.compute_action(observation))
        curve.append((info["labels_used"], info["accuracy"]))
    return float(stats.area(*np.transpose(curve)))


def _trainer_for(agent: str, settings: Mapping[str, Any]) -> tuple[Callable[..., Trainer], Mapping[str, Any]]:
    """Return what makes an agent's trainer from the sampler, the seed and its settings, and the sampler's defaults."""
    if agent == "psp":
        return PSPTrainer, PSPTrainer.defaults_for(settings)
    if agent == "learned":
        if settings.get("algorithm", "linear" if is_linear(settings.get("checkpoint")) else "auto") == "linear":
            return LinearTrainer, {}
        return functools.partial(CandidateTrainer, Untrained), CandidateTrainer.defaults
    if not is_plugin(agent):
        raise unknown_name("agent to train", agent, TRAINABLE_AGENTS)
    policy_class = load_plugin(agent, "agent to train", CandidatePolicy)
    return functools.partial(CandidateTrainer, policy_class), CandidateTrainer.defaults


def _sampler_for(
    data: Sequence[Any], defaults: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[TaskSampler, list[str]]:
    """Make the sampler, without those of the default families that the data or the keywords rule out.

    Returns:
        The sampler, and a note on each family that was left out.
    """

    def make(**tasks: Any) -> TaskSampler:
        return TaskSampler(data, **deep_merge(deep_merge(defaults, keywords), {"tasks": tasks}))

    usual = () if "families" in keywords["tasks"] else defaults.get("tasks", {}).get("families", ())
    try:
        return make(), []
    except InputError:
        if not usual:
            raise
    families, notes = ["clean"], []
    sampler = make(families=families)  # this raises a fault that is no family's
    for family in dict.fromkeys(name for name in usual if name != "clean"):
        try:
            sampler = make(families=[name for name in usual if name in (*families, family)])
            families.append(family)
        except InputError as error:
            notes.append(f"The tasks leave out the family {family}, since with it: {error}")
    return sampler, notes


def _train_step(run: TrainingRun, done: Count, folder: TrainingFolder, writer: SummaryWriter) -> Count:
    """Collect, update, log and save once. Return the new count."""
    progress = run.trainer.train_step(derive_seed(run.seed, _TRAINING_STREAM, done.episodes))
    done = Count(done.episodes + progress.episodes, done.steps + progress.steps)
    for name, value in (progress.metrics | {"steps": done.steps}).items():
        writer.add_scalar(f"train/{name}", value, done.episodes)
    folder.save(done, lambda path: run.trainer.save(path, run.command(done.episodes)))
    return done


def _log_evaluation(run: TrainingRun, done: Count, writer: SummaryWriter, console: Console) -> None:
    score, half = map(float, stats.band(evaluate(run)))
    writer.add_scalar("check/area", score, done.episodes)
    console.print(
        f"episode {done.episodes}, step {done.steps}: "
        f"area {score:.2%} ± {100 * half:.2f} on the validation data of {EVALUATION_TASKS} fixed tasks"
    )


def _recorded(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flatten_keys(keywords).items() if name not in _NOT_RECORDED}


def _as_mapping(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def _as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in ("--set", f"{name}={_as_text(value)}")]


def _as_text(value: Any) -> str:
    """Spell a value as `--set` reads it."""
    return value if isinstance(value, str) else json.dumps(value, default=_to_json)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, Path | type) else type(value).__qualname__


def _training_fingerprint(bank: Bank) -> str:
    """Digest the parts of a bank that training reads. The test part may change, or be absent."""
    digest = hashlib.sha256()
    extras = (bank.pool_local, bank.val_local, bank.pool_teacher_logits)
    for array in (bank.pool, bank.pool_labels, bank.val, bank.val_labels, bank.text, *extras):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
