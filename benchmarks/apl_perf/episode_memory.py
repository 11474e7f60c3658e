"""Follow a process's allocated memory over many episodes, or over one long one."""

import re
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import typer

from apl_gym.errors import AplError

_READINGS = 8
_STATUS = Path("/proc/self/status")


def allocated_megabytes() -> float:
    """Return the resident memory without mapped files, such as the libraries' code, in MB."""
    return int(re.findall(r"RssAnon:\s+(\d+) kB", _STATUS.read_text(encoding="utf-8"))[0]) * 1024 / 1e6


def episode_memory(
    agent: Annotated[str, typer.Option(help="The agent. `psp` takes one gradient step a round.")] = "psp",
    learner: Annotated[str, typer.Option(help="The learner.")] = "residual",
    episodes: Annotated[int, typer.Option(min=1)] = 200,
    rounds: Annotated[int, typer.Option(min=1, max=90)] = 8,
    same_agent: Annotated[bool, typer.Option(help="Keep one agent, where each episode would make a new one.")] = False,
) -> None:
    """Play on the demo bank, and print the memory at even intervals."""
    if not _STATUS.exists():
        raise AplError("This measurement needs Linux's /proc.")
    import apl_agents

    env = gym.make("apl_gym:APL-Demo-v0", learner=learner, rounds=rounds, device="cpu")
    settings = {"updates_per_round": 1} if agent.startswith("psp") else {}
    player, played = apl_agents.make(agent, env, 0, **settings), 0
    for seed in range(episodes):
        if seed and not same_agent:
            player = apl_agents.make(agent, env, seed, **settings)
        obs, _ = env.reset(seed=seed)
        for number in range(1, rounds + 1):
            action = player.compute_action(obs)
            after, reward, terminated, _, _ = env.step(action)
            player.observe(obs, action, float(reward), after, terminated)
            obs, played = after, played + 1
            if played % max(1, episodes * rounds // _READINGS) == 0:
                print(f"episode {seed + 1}, round {number}: {allocated_megabytes():.0f} MB", flush=True)
