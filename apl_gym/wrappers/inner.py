"""What the wrappers ask of the environment that they wrap."""

import gymnasium as gym

from apl_gym.errors import InputError


def check_inner(env: object, wrapper: str) -> None:
    space = getattr(env, "observation_space", None)
    if not isinstance(env, gym.Env) or not isinstance(space, gym.spaces.Dict) or "residuals" not in space.spaces:
        raise InputError(
            f"{wrapper} needs one apl-gym environment with its own observations, not {type(env).__name__}. "
            "Apply it before other wrappers that change them, and to each env of a vector env."
        )
