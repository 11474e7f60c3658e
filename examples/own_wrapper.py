"""An observation key of your own. From this folder: python own_wrapper.py, or wrappers=["own_wrapper:Novelty"]."""

import gymnasium as gym

import apl_gym


class Novelty(gym.ObservationWrapper):
    """Adds each candidate's cosine distance to the nearest labelled image. Agents read `state.extras["novelty"]`."""

    def __init__(self, env):
        super().__init__(env)
        one_for_each_candidate = apl_gym.Rows(gym.spaces.Box(0, 2, ()))
        self.observation_space = gym.spaces.Dict({**env.observation_space, "novelty": one_for_each_candidate})

    def observation(self, observation):
        """Return all the environment's keys, and the new one."""
        cosines = observation["features"] @ observation["labelled_features"].T
        return observation | {"novelty": 1 - cosines.max(axis=1, initial=-1).clip(max=1)}


if __name__ == "__main__":
    env = gym.make("APL-Demo-v0", learner="residual", wrappers=[Novelty], rounds=3)
    obs, _ = env.reset(seed=0)
    while env.unwrapped.is_running:
        obs, _, _, _, info = env.step(obs["novelty"])  # the further an image is from the labels, the likelier its pick
        print(f"{info['labels_used']} labels: mean novelty {obs['novelty'].mean():.3f}")
