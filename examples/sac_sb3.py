"""Train Stable-Baselines3's stock SAC to choose what gets labelled.

Usage: python examples/sac_sb3.py [--data NAME|PATH] [--steps N]
It needs `pip install stable-baselines3`.
"""

import argparse

import gymnasium as gym
from stable_baselines3 import SAC

from apl_gym.wrappers import Shortlist

STEPS = 10_000


def main(data="demo", steps=STEPS):
    """Train, and then play one episode on a new seed."""
    env = Shortlist(gym.make("APL-Custom-v0", data=data, learner="residual", self_training=False, reward="accuracy"))
    # A round gains about 0.01, so the entropy bonus has to be far below its default.
    sac = SAC("MlpPolicy", env, buffer_size=steps, gamma=0.3, ent_coef=1e-4, seed=0, verbose=1)
    sac.learn(steps, log_interval=100)
    (obs, info), done = env.reset(seed=10_000), False
    while not done:
        obs, _, done, _, info = env.step(sac.predict(obs, deterministic=True)[0])
        print(f"{info['labels_used']} labels: {info['accuracy']:.1%}")
    return sac


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo")
    parser.add_argument("--steps", type=int, default=STEPS)
    main(**vars(parser.parse_args()))
