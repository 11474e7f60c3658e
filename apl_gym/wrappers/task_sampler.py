"""An environment that draws a new task at each reset, for training an agent across data sets."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self, Unpack, cast

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from apl_gym.core.oracle import Annotator
from apl_gym.core.state import Observation, Rows, observation_space
from apl_gym.envs.active_prompt import ActivePromptEnv, Info
from apl_gym.envs.keywords import EnvKeywords
from apl_gym.envs.plugin_wrappers import apply_wrappers, load_wrapper
from apl_gym.envs.step_limit import RoundsEnv
from apl_gym.envs.task_ranges import STRENGTHS, TaskRanges
from apl_gym.envs.task_source import DrawnTask
from apl_gym.envs.tasks import FOR_TRAINING, episode_seeds, has_own_oracle, task_settings, task_sources
from apl_gym.errors import InputError, unknown_name

# These are applied once, to the whole bank, and must not be applied again to each task.
_BANK_KEYWORDS = ("template", "views", "train_views", "view_recipe", "pool_size", "val_size", "test_size")

_Key = tuple[int, int | DrawnTask]  # a task's bank, and its seed or the task itself


class NarrowerRows(Rows):
    """The space of arrays whose rows may be narrower than its own, since K and D change with the task."""

    def contains(self, x: Any) -> bool:
        """Check the array as if it were padded with zeros."""
        (width,) = self.feature_space.shape or ()
        if not isinstance(x, np.ndarray) or x.ndim != 2 or x.shape[1] > width:
            return False
        return super().contains(np.pad(x, ((0, 0), (0, width - x.shape[1]))))


class _DrawnAnswers(Annotator):
    """Gives the answers that were drawn with a task."""

    def __init__(self, answers: np.ndarray) -> None:
        self._answers = answers

    def answer(self, rows: np.ndarray, true_labels: np.ndarray) -> np.ndarray:
        return self._answers[rows]


class TaskSampler(RoundsEnv):
    """An environment in which each reset picks a bank, and cuts a small random task from it.

    `gym.make("APL-Tasks-v0")` makes it, and `TaskVectorEnv` plays the same tasks in a batch.

    The observation, the reward and the info are those of the current task's `ActivePromptEnv`, except that `queried`
    has rows of the whole bank, and that the info also has `bank`, the bank's position in `data`. The spaces fit every
    task, so an action by pool id may be padded. Unless `evaluate_on="test"`, no task holds a test image.

    Args:
        data: A data set's name, a path or a `Bank`, or a list of those.
        tasks: The ranges of a task's sizes and faults, as `TaskRanges` or as a dict of changes to them.
        render_mode: As for `ActivePromptEnv`.
        **keywords: Those of `ActivePromptEnv`, with other defaults for five: `learner="residual"`,
            `self_training=False`, `reward="likelihood"`, `evaluate_on="val"` and `balanced=True`. `rounds` and
            `query_size` fix what would be drawn. `long_tail`, `junk`, `near_copies`, `misleading_names` and
            `noise_rate` give every task that fault. `initial_labels` must be a count. Plug-ins begin afresh with each
            task. An `oracle` must be a class or `"module:Class"`, and is told the task's own row and class numbers.

    Attributes:
        task: The current task's sizes, or `largest_task` before the first reset.
        largest_task: The most of each size. An agent that is made for it can play every task.
        settings: The settings in force, but for the data and what is drawn.
        ranges: The `TaskRanges` in force.
        sources: What draws the tasks of each bank.

    Raises:
        InputError: If a keyword is wrong, or does not suit one of the banks.
    """

    metadata: ClassVar[dict[str, Any]] = ActivePromptEnv.metadata  # type: ignore[misc]

    def __init__(
        self,
        data: Any = "demo",
        *,
        tasks: TaskRanges | Mapping[str, Any] | None = None,
        render_mode: str | None = None,
        **keywords: Unpack[EnvKeywords],
    ) -> None:
        self.render_mode = render_mode
        self.settings = settings = task_settings(**keywords)
        if isinstance(settings.oracle, Annotator):
            raise InputError(
                "Rows change with the task, so give `oracle` as a class or module:Class, not as an object."
            )
        self._wrappers = [load_wrapper(choice) for choice in settings.wrappers]
        self.sources = task_sources(data, tasks, **keywords)
        self.ranges = self.sources[0].ranges
        spent = {*_BANK_KEYWORDS, "rounds", "query_size", "pool_share", *STRENGTHS.values(), "noise"}
        if has_own_oracle(settings):
            spent -= {"noise", "noise_rate"}
        given = {name: value for name, value in keywords.items() if value is not None and name not in spent}
        # The wrappers are put on each clone of a task's env.
        self._keywords: dict[str, Any] = FOR_TRAINING | given | {"rules": settings.rules, "wrappers": ()}

        pool_size = max(source.largest_pool for source in self.sources)
        query_size = min(max(source.largest_query for source in self.sources), pool_size)
        if (settings.max_candidates or query_size) < query_size:
            raise InputError(f"max_candidates={settings.max_candidates} is below the largest query, {query_size}.")
        # A task of each bank now, so that settings which do not suit it are refused before any training.
        samples = [self._env_for(source.draw(np.random.default_rng(0))) for source in self.sources]
        self.task = self.largest_task = dataclasses.replace(
            samples[0].task,
            pool_size=pool_size,
            n_classes=max(source.class_counts[1] for source in self.sources),
            dim=max(sample.task.dim for sample in samples),
            query_size=query_size,
            rounds=self.ranges.rounds[1],
            shortlist_size=settings.shortlist_length(query_size),
        )
        self.action_space = gymnasium.spaces.Box(0, 1, (pool_size,), np.float32)
        self.observation_space = self._space_for_all_tasks(samples[0])
        self._env: gymnasium.Env | None = None  # the current task's, inside its wrappers
        self._key: _Key = (-1, -1)
        self._latest: dict[_Key, tuple[ActivePromptEnv, np.ndarray]] = {}  # shared with clones

    @property
    def current(self) -> ActivePromptEnv:
        """The current task's environment, without wrappers."""
        return cast(ActivePromptEnv, self._wrapped().unwrapped)

    @property
    def is_running(self) -> bool:
        """Whether `step` may be called."""
        return self._env is not None and self.current.is_running

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """Draw a task, and begin an episode on it.

        Args:
            seed: It fixes this task, its episode, and the tasks that follow.
            options: `bank` chooses the bank, by its position in `data`. `task` is a `DrawnTask` to play, from one of
                `sources`.

        Returns:
            The first observation, and the info.

        Raises:
            InputError: If an option is unknown or wrong.
        """
        for name in (options or {}).keys() - {"bank", "task"}:
            raise unknown_name("option", name, ["bank", "task"])
        wanted, task = (options or {}).get("bank"), (options or {}).get("task")
        if task is not None:
            if wanted is not None or not isinstance(task, DrawnTask) or task.source not in self.sources:
                raise InputError("The option `task` must be drawn from one of this env's `sources`, without `bank`.")
            wanted = self.sources.index(task.source)
        if wanted is not None and wanted not in range(len(self.sources)):
            raise InputError(f"The option `bank` is a place in `data`, 0 to {len(self.sources) - 1}, not {wanted!r}.")
        super().reset(seed=seed)
        drawn_index, task_seed, episode_seed = episode_seeds(self.np_random, len(self.sources))
        index = int(drawn_index if wanted is None else wanted)
        if (key := (index, task or task_seed)) != self._key:
            self._load_task(key)
        observation, info = self._wrapped().reset(seed=episode_seed)
        return observation, self._bank_info(info)

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, Info]:
        """Play one round of the current task.

        Args:
            action: Non-negative weights by candidate or by pool id. Weights beyond the task's pool are ignored.

        Returns:
            What `ActivePromptEnv.step` returns.

        Raises:
            InputError: If the action is wrong.
            ResetNeeded: If no episode is running.
        """
        if np.shape(action) == self.action_space.shape:
            action = np.asarray(action)[: self.task.pool_size]
        observation, reward, terminated, truncated, info = self._wrapped().step(action)
        return observation, float(reward), terminated, truncated, self._bank_info(info)

    def render(self) -> Any:
        """Draw the current task, as `ActivePromptEnv.render` does."""
        return self.current.render()

    def clone(self) -> Self:
        """Return a copy that goes on independently. It shares the banks."""
        shared = (self.settings, self.observation_space, self.action_space, self.spec, self._latest)
        copies = {} if self._env is None else {id(self.current): self.current.clone()}
        return copy.deepcopy(self, {id(part): part for part in shared} | copies)

    def _load_task(self, key: _Key) -> None:
        """Switch to a task. Clones that are given one seed, to compare actions, build its env only once."""
        if (built := self._latest.get(key)) is None:
            index, task = key
            drawn = task if isinstance(task, DrawnTask) else self.sources[index].draw(np.random.default_rng(task))
            self._latest.clear()
            built = self._latest[key] = (self._env_for(drawn), drawn.rows)
        self._env, self._rows, self._key = apply_wrappers(built[0].clone(), self._wrappers), built[1], key
        self.task = self.current.task

    def _wrapped(self) -> gymnasium.Env:
        if self._env is None:
            raise ResetNeeded("No task has been drawn. Call reset().")
        return self._env

    def _space_for_all_tasks(self, spare: ActivePromptEnv) -> gymnasium.spaces.Dict:
        """Build the observation space. The wrappers declare their keys on a spare env that poses as the largest."""
        spare.task, spare.action_space = self.largest_task, self.action_space
        spare.observation_space = observation_space(self.largest_task)
        spaces = dict(cast(gymnasium.spaces.Dict, apply_wrappers(spare, self._wrappers).observation_space))
        for name, space in spaces.items():
            if isinstance(space, Rows) and len(space.feature_space.shape or ()) == 1:
                spaces[name] = NarrowerRows(cast(gymnasium.spaces.Box, space.feature_space))
        return gymnasium.spaces.Dict(list(spaces.items()))

    def _env_for(self, drawn: DrawnTask) -> ActivePromptEnv:
        budget: dict[str, Any] = {"rounds": drawn.rounds, "query_size": drawn.query_size}
        if "wrong_answers" in drawn.faults:
            budget["oracle"] = _DrawnAnswers(drawn.answers)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # said once already, of the whole bank
            return ActivePromptEnv(data=drawn.bank, render_mode=self.render_mode, **self._keywords | budget)

    def _bank_info(self, info: Info) -> Info:
        """Restate a task's info in terms of the whole bank."""
        asked = info["queried"][info["queried"] >= 0]
        queried = np.full(self.largest_task.query_size, -1)
        queried[: len(asked)] = self._rows[asked]
        return info | {"queried": queried, "bank": self._key[0]}
