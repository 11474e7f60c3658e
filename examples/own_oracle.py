"""An oracle of your own. From this folder: python own_oracle.py, or oracle="own_oracle:Hasty" anywhere."""

import gymnasium as gym
import numpy as np

import apl_gym


class Hasty(apl_gym.Annotator):
    """An annotator who, one time in four, gives an image the class of the image before it."""

    def answer(self, rows, true_labels):
        """Return a class number for each image. `self.rng` follows the episode's seed."""
        slips = self.rng.random(len(rows)) < 0.25
        return np.where(slips, np.roll(true_labels, 1), true_labels)


if __name__ == "__main__":
    env = gym.make("APL-Demo-v0", learner="residual", oracle=Hasty, rounds=3)
    env.reset(seed=0)
    while env.unwrapped.is_running:
        info = env.step(np.ones(env.action_space.shape))[-1]
        print(f"{info['labels_used']} labels: {info['wrong_labels']} wrong")
