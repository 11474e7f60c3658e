"""`APL-Tasks-v0` as a native Gymnasium vector environment, in which all tasks step as one batch of tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from apl_gym.core.batch_features import ROW_FEATURES, TASK_FEATURES, BatchFeatures
from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.envs.batch_cosines import check_memory
from apl_gym.envs.keywords import EnvKeywords
from apl_gym.envs.task_batch import BatchSizes, Hindsight, TaskBatch, check_batch_settings
from apl_gym.envs.task_ranges import TaskRanges
from apl_gym.envs.task_source import DrawnTask
from apl_gym.envs.tasks import FAMILIES, episode_seeds, task_settings, task_sources
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_device, float64_device

Arrays = dict[str, Any]
"""NumPy arrays or tensors by name, each with a row for each task."""

_FAMILY_NUMBERS = {name: number for number, name in enumerate(FAMILIES)}
_STATE_KEYS = tuple(field.name for field in dataclasses.fields(BatchState) if field.name != "query_size")
_RESET_OPTIONS = ("reset_mask", "tasks")
_COSINE_BOUND = 1.01  # rounding takes a cosine a little past 1


class TaskVectorEnv(VectorEnv):
    """Plays B random tasks at once under the `residual` learner. `gym.make_vec("APL-Tasks-v0", B)` makes it.

    Every task is padded to N rows and K classes, and a row keeps its place for the whole episode. With the same seed,
    sub-environment i draws the tasks that a `TaskSampler` draws with seed + i.

    **Observation.** A dict: `features` `(B, N, F)`, which are the `ROW_FEATURES`; `mask` `(B, N)`, which marks the
    candidates; `task` `(B, G)`, which are the `TASK_FEATURES`; and `query_size` `(B, 1)`.

    **Action.** A score for each row, shape `(B, N)`. Each task's `query_size` best candidates are labelled. Only the
    order of the scores counts, so they may lie outside the space's bounds.

    **Reward.** The round's gain in validation log-likelihood, or in accuracy, with every class weighing the same.

    **Info.** It is for reports: `accuracy`, `labels_used`, `bank` (its position in `data`) and `family` (its position
    in `FAMILIES`), each of shape `(B,)`.

    Args:
        num_envs: B.
        data: A data set's name, a path or a `Bank`, or a list of those.
        tasks: `TaskRanges`, or a dict of changes to them.
        autoreset_mode: Gymnasium's "NextStep", "SameStep" or "Disabled".
        full_state: Add the fields of `BatchState` to the observation, among them N × N cosines for each task.
            Computing all of those is slower, and `hindsight` does it too.
        tensors: Give tensors on `device` in place of NumPy arrays, but for the info. Actions may always be either.
        copy: If False, an observation is not copied, and is valid only until the next call.
        hindsight: Allow `hindsight()`, for training. It is never part of an observation.
        render_mode: It must be None.
        max_episode_steps: What `gym.make_vec` passes on from a spec. It must not cut any task short.
        **keywords: Those of `TaskSampler`, as far as `unsupported_settings` allows.

    Attributes:
        settings: The settings in force, but for the data and what is drawn.
        sources: What draws the tasks of each bank.
        sizes: The padded sizes.
        device: Where the batch is computed.

    Raises:
        InputError: If a keyword is wrong, or the batch cannot honour it.
    """

    ROW_FEATURES, TASK_FEATURES = ROW_FEATURES, TASK_FEATURES

    @deterministic_cuda()
    def __init__(
        self,
        num_envs: int = 1,
        data: Any = "demo",
        *,
        tasks: TaskRanges | Mapping[str, Any] | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        full_state: bool = False,
        tensors: bool = False,
        copy: bool = True,
        hindsight: bool = False,
        render_mode: None = None,
        max_episode_steps: int | None = None,
        **keywords: Unpack[EnvKeywords],
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError(f"num_envs must be a whole number above 0, not {num_envs!r}.")
        if render_mode is not None:
            raise InputError('A batch cannot be drawn. gym.make("APL-Tasks-v0") takes a render_mode.')
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise unknown_name("autoreset_mode", str(autoreset_mode), [mode.value for mode in AutoresetMode]) from None
        self.num_envs, self.metadata = int(num_envs), {"autoreset_mode": self.autoreset_mode, "render_modes": []}
        self.settings = task_settings(**keywords)
        check_batch_settings(self.settings, hindsight=hindsight)
        self.device = choose_device(self.settings.device)
        self.sources = task_sources(data, tasks, **{"views": 0} | dict(keywords))  # nothing would read them
        self.sizes = BatchSizes.of_sources(self.sources, self.settings)
        if max_episode_steps is not None and 0 <= max_episode_steps < self.sizes.rounds:
            raise InputError(f"A batch never truncates a task. Give rounds={max_episode_steps}, not max_episode_steps.")
        if full_state and copy:  # the caller holds one observation while the next is copied
            rows, held_out = self.sizes.rows, sum(self.sizes.held_out.values())
            check_memory(self.num_envs, rows, 4 * self.num_envs * rows * (3 * rows + held_out), self.device)
        on_demand = None if full_state or hindsight else self.sources
        self._cosines = self.sizes.make_cosines(self.num_envs, self.settings, self.device, on_demand)
        self.full_state, self.tensors, self.copy, self._has_hindsight = full_state, tensors, copy, hindsight

        self.single_observation_space = self._space(())
        self.observation_space = self._space((self.num_envs,))
        self.single_action_space = spaces.Box(-1, 1, (self.sizes.rows,), np.float32)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._streams = [np.random.default_rng() for _ in range(self.num_envs)]
        self._origins = np.zeros((2, self.num_envs), np.int64)  # each task's bank and family
        self._batch: TaskBatch | None = None

    @property
    def batch(self) -> TaskBatch:
        """The tasks being played. It is for trainers and reports, and not for agents."""
        if self._batch is None:
            raise ResetNeeded("No tasks have been drawn. Call reset().")
        return self._batch

    def hindsight(self) -> Hindsight:
        """Return the unpaid labels of the current tasks, as a training signal. It needs `hindsight=True`."""
        return self.batch.hindsight()

    @deterministic_cuda()
    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        """Begin new tasks.

        Args:
            seed: One for each sub-environment, or the first of consecutive ones. It fixes the tasks that follow too.
            options: `reset_mask`, of shape `(B,)`, says which sub-environments are reset. `tasks` has a `DrawnTask` to
                play in each of those, from one of `sources`.

        Returns:
            The observation and the info, of all sub-environments.

        Raises:
            InputError: If a seed or an option is wrong.
            ResetNeeded: If the first reset leaves some out.
        """
        if self.closed:
            raise InputError("This environment has been closed. Make a new one.")
        options = options or {}
        for name in options.keys() - _RESET_OPTIONS:
            raise unknown_name("option", name, _RESET_OPTIONS)
        slots = np.flatnonzero(self._checked_mask(options.get("reset_mask"), "reset_mask")).tolist()
        if self._batch is None and len(slots) < self.num_envs:
            raise ResetNeeded("The first reset must be of all sub-environments.")
        seeds, tasks = self.seeds_of(seed), options.get("tasks")
        if tasks is not None and not (
            isinstance(tasks, Sequence)
            and len(tasks) == len(slots)
            and all(isinstance(task, DrawnTask) and task.source in self.sources for task in tasks)
        ):
            raise InputError(
                f"The option `tasks` must be {len(slots)} tasks that were drawn from this env's `sources`."
            )
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
        for slot in slots:
            if seeds[slot] is not None:
                self._streams[slot] = np.random.default_rng(seeds[slot])
        self._begin(slots, tasks)
        return self._observation(), self._info()

    @deterministic_cuda()
    def step(self, actions: Any) -> tuple[Arrays, Any, Any, Any, Arrays]:
        """Play one round of every task, and begin new ones as `autoreset_mode` says.

        Args:
            actions: A score for each row, shape `(B, N)`. Those of rows that are not candidates are ignored.

        Returns:
            The observation, the rewards, which episodes have terminated, which were truncated (none), and the info.

        Raises:
            InputError: If the action has the wrong shape, or NaN for a candidate. Nothing has then changed.
            ResetNeeded: Before the first reset, or if autoreset is disabled and a task has ended.
        """
        running = self.batch.running
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            rewards, ended = self._play(actions, running)
            self._begin(_slots_of(~running))
            return self._results(rewards, ended)
        rewards, ended = self._play(actions, torch.ones_like(running))
        if self.autoreset_mode == AutoresetMode.DISABLED or not (slots := _slots_of(ended)):
            return self._results(rewards, ended)
        is_final, final_obs = ended.cpu().numpy().copy(), np.full(self.num_envs, None)
        last = {name: self._output(value[ended]) for name, value in self._shared_observation().items()}
        for place, slot in enumerate(slots):
            final_obs[slot] = {name: value[place] for name, value in last.items()}
        final = {"final_obs": final_obs, "_final_obs": is_final, "_final_info": is_final.copy()}
        final_info = self._info(is_final)
        self._begin(slots)
        *results, info = self._results(rewards, ended)
        return (*results, info | final | {"final_info": final_info})  # type: ignore[return-value]

    @deterministic_cuda()
    def advance(self, actions: Any, mask: Any = None) -> tuple[Arrays, Any, Any, Any, Arrays]:
        """Step without any autoreset, for libraries that do their own.

        Args:
            actions: As for `step`.
            mask: Which sub-environments play, shape `(B,)`. The others wait, with a reward of 0. By default all play.

        Returns:
            What `step` returns.
        """
        return self._results(*self._play(actions, torch.from_numpy(self._checked_mask(mask, "mask")).to(self.device)))

    def seeds_of(self, seed: Any) -> list[int | None]:
        """Check what `reset` takes as a seed, and return one for each sub-environment."""
        if isinstance(seed, int | np.integer):
            seed = range(seed, seed + self.num_envs)
        seeds = list(seed) if isinstance(seed, Sequence | np.ndarray) else [seed] * self.num_envs
        is_valid = all(each is None or (isinstance(each, int | np.integer) and each >= 0) for each in seeds)
        if len(seeds) != self.num_envs or not is_valid:
            raise InputError(f"The seed must be None, a non-negative integer, or a list of {self.num_envs} of those.")
        return [each if each is None else int(each) for each in seeds]

    def close_extras(self, **_: Any) -> None:
        """Free the batch's memory."""
        self._batch = None
        del self._cosines

    def _begin(self, slots: list[int], tasks: Sequence[DrawnTask] | None = None) -> None:
        if not slots:
            return
        if tasks is None:
            seeds = (episode_seeds(self._streams[slot], len(self.sources)) for slot in slots)
            tasks = [self.sources[bank].draw(np.random.default_rng(seed)) for bank, seed, _ in seeds]
        if self._batch is None:
            self._batch = TaskBatch(
                tasks,
                self.settings,
                self.device,
                sizes=self.sizes,
                cosines=self._cosines,
                hindsight=self._has_hindsight,
            )
            self._features = BatchFeatures(self._batch.state())
        else:
            self._batch.replace(slots, tasks)
        self._origins[:, slots] = np.transpose(
            [(self.sources.index(t.source), _FAMILY_NUMBERS[t.family]) for t in tasks]
        )
        state, at = self._batch.state(), torch.from_numpy(np.array(slots)).to(self.device)
        self._features.begin(state, at, self._cosines.pairs)
        if self._batch.answered is not None:
            self._features.tell(self._batch.answered)
        self._features.update(state, at, self._batch.round / self._batch.rounds)

    def _play(self, actions: Any, active: Tensor) -> tuple[Tensor, Tensor]:
        """Play a round of the `active` tasks, and return the rewards and which of those tasks have ended."""
        batch = self.batch
        if over := _slots_of(active & ~batch.running):
            raise ResetNeeded(f"The task of sub-environment {over[0]} has ended. Reset it, with options['reset_mask'].")
        picks = self._best_candidates(actions, active)
        rewards = batch.step(picks, active)
        if active.any() and batch.answered is not None:
            self._features.tell(batch.answered)
            self._features.update(batch.state(), batch.answered.slots, batch.round / batch.rounds)
        return rewards, active & ~batch.running

    def _best_candidates(self, actions: Any, active: Tensor) -> Tensor:
        try:
            scores = (
                actions.detach() if isinstance(actions, Tensor) else torch.from_numpy(np.array(actions, np.float64))
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"The action must be an array of numbers: {error}") from None
        if scores.shape != (shape := (self.num_envs, self.sizes.rows)):
            raise InputError(f"The action has shape {tuple(scores.shape)}. It must be {shape}: a score for each row.")
        state = self.batch.state()
        # Even a candidate that is scored −inf must rank above the rows that are not candidates.
        scores = scores.to(float64_device(self.device)).double().clamp(min=torch.finfo(torch.float64).min)
        scores.masked_fill_(~(state.candidates & active[:, None]).to(scores.device), -torch.inf)
        if wrong := _slots_of(scores.amax(dim=1).isnan()):
            raise InputError(f"The action has NaN for a candidate of sub-environment {wrong[0]}.")
        picks, wanted = scores.topk(self.sizes.query).indices.to(self.device), state.query_size * active
        return picks.masked_fill_(torch.arange(self.sizes.query, device=self.device) >= wanted[:, None], -1)

    def _results(self, rewards: Tensor, ended: Tensor) -> tuple[Arrays, Any, Any, Any, Arrays]:
        reward, terminated, truncated = map(self._output, (rewards, ended, torch.zeros_like(ended)))
        return self._observation(), reward, terminated, truncated, self._info()

    def _shared_observation(self) -> dict[str, Tensor]:
        state = self.batch.state()
        return {
            "features": self._features.rows,
            "mask": state.candidates,
            "task": self._features.tasks,
            "query_size": state.query_size[:, None],
        } | {name: getattr(state, name) for name in _STATE_KEYS if self.full_state}

    def _observation(self) -> Arrays:
        is_copied = self.copy and (self.tensors or self.device.type == "cpu")  # leaving a GPU is a copy already
        shared = self._shared_observation()
        return {name: self._output(value.clone() if is_copied else value) for name, value in shared.items()}

    def _output(self, value: Tensor) -> Any:
        return value if self.tensors else value.cpu().numpy()

    def _info(self, mask: np.ndarray | None = None) -> Arrays:
        """Report on the tasks in Gymnasium's form, in which `_name` says who has the key `name`."""
        info = {
            "accuracy": self.batch.accuracy.cpu().numpy().astype(np.float64),
            "labels_used": self.batch.labels_used.cpu().numpy(),
            "bank": self._origins[0].copy(),
            "family": self._origins[1].copy(),
        }
        return info | {f"_{name}": np.ones(self.num_envs, bool) if mask is None else mask.copy() for name in info}

    def _checked_mask(self, mask: Any, name: str) -> np.ndarray:
        if mask is None:
            return np.ones(self.num_envs, bool)
        mask = as_array(mask).copy()
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(f"`{name}` must be {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
        return mask

    def _space(self, leading: tuple[int, ...]) -> spaces.Dict:
        rows, classes = self.sizes.rows, self.sizes.classes

        def box(low: float, high: float, *shape: int, dtype: Any = np.float32) -> spaces.Box:
            # A Box keeps four arrays of its shape, which for a batch's cosines would outweigh the batch.
            space = spaces.Box(low, high, (1,), dtype)
            space._shape = (*leading, *shape)
            for name in ("low", "high", "bounded_below", "bounded_above"):
                setattr(space, name, np.broadcast_to(getattr(space, name), space.shape))
            return space

        keys = {
            "features": box(0, 1, rows, len(ROW_FEATURES)),
            "mask": box(0, 1, rows, dtype=np.bool_),
            "task": box(0, 1, len(TASK_FEATURES)),
            "query_size": box(0, self.sizes.query, 1, dtype=np.int64),
        }
        if self.full_state:
            keys |= {
                "cosines": box(-_COSINE_BOUND, _COSINE_BOUND, rows, rows),
                "text_cosines": box(-_COSINE_BOUND, _COSINE_BOUND, rows, classes),
                "probabilities": box(0, 1, rows, classes),
                "answers": box(UNASKED, classes - 1, rows, dtype=np.int64),
                "row_mask": box(0, 1, rows, dtype=np.bool_),
                "class_mask": box(0, 1, classes, dtype=np.bool_),
            }
        return spaces.Dict(list(keys.items()))


def batch_state(observation: Mapping[str, Any], device: torch.device | str | None = None) -> BatchState:
    """Read a `BatchState` from observations that were made with `full_state=True`.

    Args:
        observation: The environment's dict, or a batch of its rows from a replay buffer.
        device: Where the tensors go. By default they stay where they are.

    Returns:
        The state, which shares the observation's memory where it can.

    Raises:
        InputError: If the observation lacks those keys.
    """
    if any(name not in observation for name in _STATE_KEYS):
        raise InputError("This observation has no cosines. Make the environment with full_state=True.")
    fields = {name: torch.as_tensor(observation[name], device=device) for name in (*_STATE_KEYS, "query_size")}
    return BatchState(**fields | {"query_size": fields["query_size"][:, 0]})


def bare_batch(envs: object, adapter: str) -> TaskVectorEnv:
    """Return `envs` if it is a `TaskVectorEnv` without wrappers, or else raise an `InputError` that names `adapter`."""
    if not isinstance(envs, TaskVectorEnv):
        raise InputError(
            f'{adapter} takes the vector environment of gym.make_vec("APL-Tasks-v0", ...), not {type(envs).__name__}. '
            "It resets tasks by itself, which Gymnasium's vector wrappers would not see."
        )
    return envs


def as_array(values: Any) -> np.ndarray:
    """Convert a tensor on any device, or anything else, to a NumPy array. It may share memory with it."""
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def info_by_task(info: Arrays) -> list[dict[str, Any]]:
    """Split a batch's info into a dict for each task, without Gymnasium's masks."""
    columns = {name: values.tolist() for name, values in info.items() if not name.startswith("_")}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _slots_of(mask: Tensor) -> list[int]:
    return np.flatnonzero(mask.cpu().numpy()).tolist()
