"""Users' observation wrappers, as the `wrappers` keyword applies them: each with a check of what it returns."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import gymnasium as gym

from apl_gym.core.state import Observation
from apl_gym.errors import InputError
from apl_gym.utils.plugins import make_plugin, plugin_class


class CheckedWrapper(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Checks that the wrapper inside it keeps the environment's keys and actions, and declares the keys that it adds.

    Args:
        env: A user's wrapper around an environment.
    """

    def __init__(self, env: gym.Wrapper) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._name = type(env).__name__
        space, inner_space = env.observation_space, env.env.observation_space
        assert isinstance(inner_space, gym.spaces.Dict)
        if not isinstance(space, gym.spaces.Dict) or env.action_space != env.env.action_space:
            raise InputError(
                f"The wrapper {self._name} changes the form of the observation or the action. Those in `wrappers` may "
                f"only add keys, since agents need the rest. Apply it yourself instead: {self._name}(env)."
            )
        self._keys = set(space.spaces)
        if dropped := inner_space.spaces.keys() - self._keys:
            raise InputError(f"The wrapper {self._name} drops {_listed(dropped)} from its observation_space.")

    def observation(self, observation: Observation) -> Observation:
        """Return the observation, if it has exactly the keys of the space."""
        if not isinstance(observation, Mapping):
            raise InputError(f"The wrapper {self._name} must return a dict, not {type(observation).__name__}.")
        if missing := self._keys - observation.keys():
            raise InputError(
                f"The wrapper {self._name} returned an observation without {_listed(missing)}. It must have every key "
                "of its observation_space, the environment's too: return `observation | {...}`."
            )
        if undeclared := observation.keys() - self._keys:
            raise InputError(
                f"The wrapper {self._name} adds {_listed(undeclared)}, which its observation_space lacks. In its "
                "__init__, set `self.observation_space = gym.spaces.Dict({**env.observation_space, key: space})`."
            )
        return observation

    def clone(self) -> Self:
        """Copy the environment with its wrappers. Call it as `env.get_wrapper_attr("clone")()`."""
        inner: Any = self.unwrapped
        return copy.deepcopy(self, {id(inner): inner.clone()})


def load_wrapper(name: str | type[gym.Wrapper]) -> type[gym.Wrapper]:
    """Import the wrapper class that `module:Class` names.

    `gym.make_vec` keeps the keyword `wrappers` for itself and calls each entry, so a name needs this there:
    `gym.make_vec(id, wrappers=[load_wrapper("module:Class")])`.

    Args:
        name: The name. A class is checked and returned.

    Returns:
        The class.

    Raises:
        InputError: If it cannot be found, or is not a subclass of `gymnasium.Wrapper`.
    """
    if isinstance(name, gym.Wrapper):
        raise InputError(f"Give the class {type(name).__name__} in `wrappers`, not an object that already has an env.")
    return plugin_class(name, "wrapper", gym.Wrapper)


def apply_wrappers(env: gym.Env, wrappers: Iterable[type[gym.Wrapper]]) -> gym.Env:
    """Wrap an environment in each of these classes, the first innermost."""
    for wrapper in wrappers:
        env = CheckedWrapper(make_plugin(wrapper, "wrapper", gym.Wrapper, env))
    return env


def _listed(keys: Iterable[object]) -> str:
    return ", ".join(sorted(map(repr, keys)))
