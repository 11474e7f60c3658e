"""A reward of your own. From this folder: python own_reward.py, or reward="own_reward:WorstClassGain" anywhere."""

import gymnasium as gym
import numpy as np

import apl_gym


class WorstClassGain(apl_gym.Reward):
    """The round's gain in the validation accuracy of the worst class."""

    uses_validation = True  # this gives the validation scores, and marks the results of an agent that learns from them

    def score(self, outcome):
        """Return one number for the round that has just been played."""
        return np.nanmin(outcome.validation.class_accuracies) - np.nanmin(outcome.validation_before.class_accuracies)


if __name__ == "__main__":
    env = gym.make("APL-Demo-v0", learner="residual", reward=WorstClassGain, rounds=3)
    env.reset(seed=0)
    while env.unwrapped.is_running:
        _, reward, _, _, info = env.step(np.ones(env.action_space.shape))
        print(f"{info['labels_used']} labels: reward {reward:+.3f}")
