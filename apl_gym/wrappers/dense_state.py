"""The state as the paper writes it: a dense gradient embedding for each candidate."""

import gymnasium as gym
import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from apl_gym.config.overrides import CHECKED, override
from apl_gym.core.state import Observation, Rows, check_wrappable, gradient_embeddings
from apl_gym.errors import InputError
from apl_gym.wrappers.task_sampler import TaskSampler

MAX_BYTES = 10**9


@dataclass(frozen=True, kw_only=True, config=CHECKED)
class _DenseSettings:
    padded: bool = False
    max_bytes: PositiveFloat = MAX_BYTES


class DenseState(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Replaces the observation by the candidates' gradient embeddings (eq. 2), shape `(n, K·D)`.

    The action stays the environment's. Over a `TaskSampler`, N, K and D are the largest that it can draw, and a
    smaller task is padded with zeros.

    Args:
        env: An apl-gym environment or a `TaskSampler`.
        padded: Give a fixed shape `(N, K·D)` instead, with a row for each pool id, and zeros for those that are not
            candidates.
        max_bytes: The most that an observation may take.

    Raises:
        InputError: If an observation could pass `max_bytes`, or `env` does not have the environment's own observations.
    """

    def __init__(self, env: gym.Env, padded: bool = False, max_bytes: float = MAX_BYTES) -> None:
        check_wrappable(env, "DenseState")
        settings = override(_DenseSettings(), {"padded": padded, "max_bytes": max_bytes})
        padded, max_bytes = settings.padded, settings.max_bytes
        gym.utils.RecordConstructorArgs.__init__(self, padded=padded, max_bytes=max_bytes)
        super().__init__(env)
        self.padded = padded
        is_sampler = isinstance(env.unwrapped, TaskSampler)
        self._task = task = env.get_wrapper_attr("largest_task" if is_sampler else "task")
        rows, width = task.pool_size, task.n_classes * task.dim
        if not padded and not is_sampler:
            rows = min(rows, env.get_wrapper_attr("settings").max_candidates or rows, task.shortlist_size or rows)
        if 4 * rows * width > max_bytes:
            raise InputError(
                f"A dense state of {rows:,} × {task.n_classes:,} × {task.dim:,} takes {4e-6 * rows * width:,.1f} MB, "
                f"and the limit is {max_bytes / 1e6:,.1f} MB. Use the env's `residuals` and `features`, which are its "
                f"factors; or lower `{'pool_size' if padded else 'max_candidates'}`; or raise `max_bytes`."
            )
        box = gym.spaces.Box(-1, 1, (rows, width) if padded else (width,), np.float32)
        self.observation_space = box if padded else Rows(box)

    def observation(self, observation: Observation) -> np.ndarray:
        """Multiply out the observation's `residuals` and `features`."""
        task = self._task
        factors = {
            name: np.pad(observation[name], ((0, 0), (0, width - observation[name].shape[1])))
            for name, width in (("residuals", task.n_classes), ("features", task.dim))
        }
        if self.padded:
            for name, factor in factors.items():
                factors[name] = np.zeros((task.pool_size, factor.shape[1]), np.float32)
                factors[name][observation["indices"]] = factor
        return gradient_embeddings(observation | factors)
