"""An environment that draws a new task at each reset."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from apl_gym.bank.build import open_bank
from apl_gym.config.env_settings import env_settings
from apl_gym.config.overrides import override
from apl_gym.core.state import Observation, Rows, Task, observation_space
from apl_gym.envs.active_prompt import ActivePromptEnv, Info
from apl_gym.envs.tasks import DrawnTask, TaskRanges, TaskSource
from apl_gym.errors import InputError, unknown_name

FOR_TRAINING = {"learner": "residual", "self_training": False, "reward": "likelihood", "evaluate_on": "val"}
_SPENT_ON_THE_BANK = ("template", "views", "train_views", "view_recipe", "pool_size", "val_size", "test_size")


class NarrowerRows(Rows):
    """Rows that may be narrower than the space's own, as K and D change with the task."""

    def contains(self, x: Any) -> bool:
        (width,) = self.feature_space.shape or ()
        if not isinstance(x, np.ndarray) or x.ndim != 2 or x.shape[1] > width:
            return False
        return super().contains(np.pad(x, ((0, 0), (0, width - x.shape[1]))))


class TaskSampler(gymnasium.Env[Observation, ArrayLike]):
    """Each reset picks one of the banks in `data`, and cuts a task from it within the `TaskRanges` in `tasks`.

    The other keywords are `ActivePromptEnv`'s, with the defaults in `FOR_TRAINING`. `rounds` and `query_size` fix
    what would be drawn. Unless `evaluate_on="test"`, no task holds a test image.

    Observation, reward and info are those of the current task's env. `queried` has rows of the whole bank, and info
    also has `bank`, its place in `data`. The spaces fit every task, so an action by pool id may be padded.

    Attributes:
        task: the current task's sizes; `largest_task` before the first reset.
        largest_task: the most of each size. An agent made for it can play every task.
    """

    metadata: ClassVar[dict[str, Any]] = ActivePromptEnv.metadata  # type: ignore[misc]

    def __init__(
        self,
        data: Any = "demo",
        *,
        tasks: TaskRanges | Mapping[str, Any] | None = None,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        self.render_mode = render_mode
        self.ranges = tasks if isinstance(tasks, TaskRanges) else override(TaskRanges(), tasks or {}, "tasks.")
        keywords = FOR_TRAINING | {name: value for name, value in keywords.items() if value is not None}
        if (rounds := keywords.pop("rounds", None)) is not None:
            self.ranges = override(self.ranges, {"rounds": rounds})
        self.settings = settings = env_settings(**keywords)
        if settings.oracle is not None or not isinstance(settings.initial_labels, int | np.integer):
            raise InputError("Rows change with the task, so tasks take no `oracle`, and `initial_labels` as a count.")
        names = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
        if not names:
            raise InputError("Tasks need at least one bank in `data`.")
        held_out = {settings.evaluate_on} | (set() if settings.reward == "hybrid" else {"val"})
        banks = (open_bank(override(settings, {"data": name})) for name in names)
        self.sources = [TaskSource(bank, self.ranges, held_out) for bank in banks]
        self._keywords = {name: value for name, value in keywords.items() if name not in _SPENT_ON_THE_BANK}

        pool_size = max(source.largest_pool for source in self.sources)
        query_size = min(settings.query_size or max(source.largest_query for source in self.sources), pool_size)
        if settings.initial_labels >= (smallest := min(source.smallest_pool for source in self.sources)):
            raise InputError(f"initial_labels must be below {smallest}, as the smallest task may have no more images.")
        if (settings.max_candidates or query_size) < query_size:
            raise InputError(f"max_candidates={settings.max_candidates} is below the largest query, {query_size}.")
        # A task of each bank now, so that settings which do not suit it are refused before any training.
        samples = [self._env_for(source.draw(np.random.default_rng(0))).task for source in self.sources]
        self.task = self.largest_task = dataclasses.replace(
            samples[0],
            pool_size=pool_size,
            n_classes=max(source.class_counts[1] for source in self.sources),
            dim=max(sample.dim for sample in samples),
            query_size=query_size,
            rounds=self.ranges.rounds[1],
        )
        self.observation_space = _space_up_to(self.largest_task)
        self.action_space = gymnasium.spaces.Box(0, 1, (pool_size,), np.float32)
        self._env: ActivePromptEnv | None = None
        self._key = (-1, -1)  # the current task's bank and seed
        self._latest: dict[tuple[int, int], tuple[ActivePromptEnv, np.ndarray]] = {}  # shared with clones

    @property
    def current(self) -> ActivePromptEnv:
        """The current task's env."""
        if self._env is None:
            raise ResetNeeded("No task has been drawn. Call reset().")
        return self._env

    @property
    def is_running(self) -> bool:
        return self._env is not None and self._env.is_running

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """A seed fixes this task, its episode, and the tasks that follow."""
        for name in (options or {}).keys() - {"bank"}:
            raise unknown_name("option", name, ["bank"])
        wanted = (options or {}).get("bank")
        if wanted is not None and wanted not in range(len(self.sources)):
            raise InputError(f"The option `bank` is a place in `data`, 0 to {len(self.sources) - 1}, not {wanted!r}.")
        super().reset(seed=seed)
        drawn_place = self.np_random.integers(len(self.sources))
        place = int(drawn_place if wanted is None else wanted)
        task_seed, episode_seed = self.np_random.integers(1 << 63, size=2).tolist()
        if (place, task_seed) != self._key:
            self._take_up(place, task_seed)
        observation, info = self.current.reset(seed=episode_seed)
        return observation, self._widened(info)

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, Info]:
        if np.shape(action) == self.action_space.shape:
            action = np.asarray(action)[: self.task.pool_size]
        observation, reward, terminated, truncated, info = self.current.step(action)
        return observation, reward, terminated, truncated, self._widened(info)

    def render(self) -> Any:
        return self.current.render()

    def clone(self) -> Self:
        """A copy that goes on independently. It shares the banks."""
        shared = (self.settings, self.observation_space, self.action_space, self.spec, self._latest)
        copies = {} if self._env is None else {id(self._env): self._env.clone()}
        return copy.deepcopy(self, {id(part): part for part in shared} | copies)

    def _take_up(self, place: int, task_seed: int) -> None:
        """Clones that are given one seed, to compare actions on one task, build its env only once."""
        key = (place, task_seed)
        if (built := self._latest.get(key)) is None:
            drawn = self.sources[place].draw(np.random.default_rng(task_seed))
            self._latest.clear()
            built = self._latest[key] = (self._env_for(drawn), drawn.rows)
        self._env, self._rows, self._key = built[0].clone(), built[1], key
        self.task = self._env.task

    def _env_for(self, drawn: DrawnTask) -> ActivePromptEnv:
        budget = {"rounds": drawn.rounds, "query_size": drawn.query_size}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # said once already, of the whole bank
            return ActivePromptEnv(data=drawn.bank, render_mode=self.render_mode, **budget | self._keywords)

    def _widened(self, info: Info) -> Info:
        asked = info["queried"][info["queried"] >= 0]
        queried = np.full(self.largest_task.query_size, -1)
        queried[: len(asked)] = self._rows[asked]
        return info | {"queried": queried, "bank": self._key[0]}


def _space_up_to(largest: Task) -> gymnasium.spaces.Dict:
    spaces: dict[str, Any] = dict(observation_space(largest))
    for name in ("features", "probabilities", "zero_shot", "residuals", "labelled_features"):
        spaces[name] = NarrowerRows(spaces[name].feature_space)
    return gymnasium.spaces.Dict(**spaces)
