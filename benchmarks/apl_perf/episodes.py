"""Play one episode, for the measurements that need whole ones."""

from typing import Any

import apl_agents
from apl_gym.envs.active_prompt import ActivePromptEnv


def play_episode(env: ActivePromptEnv, name: str, seed: int = 0, **settings: Any) -> list[float]:
    """Play an episode with a new agent of this name, and return the accuracy in each round, from round 0."""
    agent = apl_agents.make(name, env, seed, **settings)
    observation, info = env.reset(seed=seed)
    accuracies = [info["accuracy"]]
    while env.is_running:
        action = agent.compute_action(observation)
        following, reward, terminated, _, info = env.step(action)
        agent.observe(observation, action, reward, following, terminated)
        accuracies.append(info["accuracy"])
        observation = following
    return accuracies
