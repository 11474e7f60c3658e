"""The batched environment as a `VecEnv`. This is the only module that needs Stable-Baselines3."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from apl_gym.envs.vector import Arrays, as_array, bare_batch, info_by_task
from apl_gym.errors import InputError

try:
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ImportError("StableBaselinesBatch needs Stable-Baselines3: pip install stable-baselines3") from error


class StableBaselinesBatch(VecEnv):
    """Gives Stable-Baselines3 the batched environment. Its observation is a dict, so use "MultiInputPolicy".

    Args:
        envs: From `gym.make_vec("APL-Tasks-v0", ...)`. Its `autoreset_mode` is not used: a task that ends is replaced
            in the same step, and its last observation is the info's `terminal_observation`.

    Attributes:
        envs: As above.

    Raises:
        InputError: If `envs` is another environment, or is wrapped.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = bare_batch(envs, "StableBaselinesBatch")
        self._actions: Any = None
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Arrays:
        """Begin new tasks in all sub-environments, with the seeds and the options that were set."""
        if any(options != self._options[0] for options in self._options):
            raise InputError("A batch takes one dict of options for all its sub-environments.")
        observation, info = self.envs.reset(seed=self._seeds, options=self._options[0])
        self.reset_infos = info_by_task(info)
        self._reset_seeds()
        self._reset_options()
        return _copied(observation)

    def step_async(self, actions: np.ndarray) -> None:
        """Keep the scores `(B, N)` for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> tuple[Arrays, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Play one round, and replace the tasks that it ends."""
        observation, rewards, terminated, _, info = self.envs.advance(self._actions)
        ended, infos = as_array(terminated), [each | {"TimeLimit.truncated": False} for each in info_by_task(info)]
        if len(slots := np.flatnonzero(ended)):
            last = {name: as_array(values)[slots] for name, values in observation.items()}
            observation, info = self.envs.reset(options={"reset_mask": ended})
            fresh = info_by_task(info)
            for place, slot in enumerate(slots):
                infos[slot]["terminal_observation"] = {name: values[place] for name, values in last.items()}
                self.reset_infos[slot] = fresh[slot]
        return _copied(observation), as_array(rewards), ended, infos

    def close(self) -> None:
        """Free the batch's memory."""
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return the batch's attribute, once for each of these sub-environments."""
        name = f"single_{attr_name}" if attr_name in ("action_space", "observation_space") else attr_name
        return [getattr(self.envs, name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Refuse, since the sub-environments are not objects."""
        raise InputError(f"The sub-environments of a batch have no attributes, so {attr_name!r} cannot be set.")

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        """Refuse, since the sub-environments are not objects."""
        raise InputError(f"The sub-environments of a batch have no methods. Call {method_name!r} on its `envs`.")

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Say that no sub-environment has a wrapper."""
        return [False for _ in self._get_indices(indices)]


def _copied(observation: Arrays) -> Arrays:
    """Copy even with `copy=False`, since an algorithm stores an observation only after the next step."""
    return {name: as_array(values).copy() for name, values in observation.items()}
