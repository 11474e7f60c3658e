"""Train Tianshou's stock PPO to choose what gets labelled.

Usage: python examples/ppo_tianshou.py [--data NAME|PATH] [--steps N]
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic

from apl_gym.wrappers import Shortlist

STEPS = 36_864


def make_env(data):
    """Make the fastest env, with flat spaces and a reward that measures learning."""
    return Shortlist(gym.make("APL-Custom-v0", data=data, learner="residual", self_training=False, reward="accuracy"))


def make_ppo(env, seed=0):
    """Build PPO with a small MLP that scores the shortlist's slots."""
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (Tianshou shuffles its batches with NumPy's global generator)
    bodies = [Net(state_shape=env.observation_space.shape, hidden_sizes=[64, 64]) for _ in range(2)]
    policy = ProbabilisticActorPolicy(
        actor=ContinuousActorProbabilistic(preprocess_net=bodies[0], action_shape=env.size, unbounded=True),
        dist_fn=lambda moments: torch.distributions.Independent(torch.distributions.Normal(*moments), 1),
        action_space=env.action_space,
        action_scaling=False,
        action_bound_method="tanh",  # clipping would tie the best slots
        deterministic_eval=True,
    )
    critic, adam = ContinuousCritic(preprocess_net=bodies[1]), AdamOptimizerFactory(lr=5e-4)
    return PPO(policy=policy, critic=critic, optim=adam, gamma=0.3, ent_coef=0, return_scaling=True)


def train(ppo, data, steps, seed=0, **more):
    """Train on four envs. `more` goes to Tianshou's trainer."""
    envs, batch = DummyVectorEnv([lambda: make_env(data)] * 4), min(steps, 512)
    envs.seed(seed)
    collector = Collector(ppo, envs, VectorReplayBuffer(batch + 4, 4))
    schedule = {"collection_step_num_env_steps": batch, "batch_size": 128, "update_step_num_repetitions": 4}
    ppo.run_training(
        OnPolicyTrainerParams(training_collector=collector, max_epochs=1, epoch_num_steps=steps, **schedule, **more)
    )


def main(data="demo", steps=STEPS):
    """Train, and then play one episode on a new seed."""
    env = make_env(data)
    ppo = make_ppo(env)
    train(ppo, data, steps)
    (obs, info), done = env.reset(seed=10_000), False
    while not done:
        obs, _, done, _, info = env.step(ppo.policy.compute_action(obs))
        print(f"{info['labels_used']} labels: {info['accuracy']:.1%}")
    return ppo


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo")
    parser.add_argument("--steps", type=int, default=STEPS)
    main(**vars(parser.parse_args()))
