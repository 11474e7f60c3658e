"""The batched environment as a Tianshou vector environment."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from tianshou.data import Batch
from tianshou.env import BaseVectorEnv
from typing_extensions import override

from apl_gym.envs.vector import Arrays, as_array, bare_batch, info_by_task
from apl_gym.errors import InputError

Ids = int | list[int] | np.ndarray | None


class TianshouBatch(BaseVectorEnv):
    """Lets a `Collector` step and reset any of the sub-environments, which still play as one batch.

    Observations are `Batch` objects of NumPy arrays, with the environment's keys.

    Args:
        envs: From `gym.make_vec("APL-Tasks-v0", ...)`. Its `autoreset_mode` is not used.

    Attributes:
        envs: As above.
    """

    def __init__(self, envs: VectorEnv) -> None:  # the base class's would start a worker for each sub-environment
        self.envs = bare_batch(envs, "TianshouBatch")
        self.env_num, self.is_async, self.is_closed = envs.num_envs, False, False
        self._seeds: list[int | None] = [None] * self.env_num

    @override
    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        name = f"single_{key}" if key in ("action_space", "observation_space") else key
        return [getattr(self.envs, name)] * len(self._wrap_id(id))

    @override
    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        raise InputError(f"The sub-environments of a batch have no attributes of their own, so {key!r} cannot be set.")

    @override
    def seed(self, seed: int | list[int] | None = None) -> list[list[int] | None]:
        """Seed each sub-environment's next reset, and the action space."""
        self._seeds = self.envs.seeds_of(seed)
        self.envs.single_action_space.seed(self._seeds[0])
        return [None if each is None else [each] for each in self._seeds]

    @override
    def reset(self, env_id: Ids = None, **kwargs: Any) -> tuple[Any, Any]:
        self._assert_is_not_closed()
        ids, mask = self._selection(env_id)
        seed, options = kwargs.pop("seed", None), kwargs.pop("options", None) or {}
        observation, info = self.envs.reset(
            seed=self._seeds if seed is None else seed, options=options | {"reset_mask": mask}, **kwargs
        )
        self._seeds = [None if is_reset else each for each, is_reset in zip(self._seeds, mask, strict=True)]
        return _rows(observation, ids), _infos(info, ids)

    @override
    def step(self, action: Any, id: Ids = None) -> Any:
        self._assert_is_not_closed()
        ids, mask = self._selection(id)
        scores, action = np.zeros(self.envs.action_space.shape or ()), as_array(action)
        if action.shape != (shape := (len(ids), scores.shape[1])):
            raise InputError(f"The action has shape {action.shape}. It must be {shape}: a score for each row.")
        scores[ids] = action
        observation, *results, info = self.envs.advance(scores, mask)
        return _rows(observation, ids), *(as_array(each)[ids] for each in results), _infos(info, ids)

    @override
    def render(self, **kwargs: Any) -> list[Any]:
        return [None] * self.env_num

    @override
    def close(self) -> None:
        self.envs.close()
        self.is_closed = True

    def _selection(self, ids: Ids) -> tuple[np.ndarray, np.ndarray]:
        ids, mask = np.asarray(self._wrap_id(ids)), np.zeros(self.env_num, bool)
        mask[ids] = True
        return ids, mask


def _rows(observation: Arrays, ids: np.ndarray) -> Batch:
    return Batch({name: as_array(values)[ids] for name, values in observation.items()})


def _infos(info: Arrays, ids: np.ndarray) -> np.ndarray:
    return np.array(info_by_task({name: values[ids] for name, values in info.items()} | {"env_id": ids}))
