"""A shortlist rule of your own. From this folder: python own_rule.py, or rules=["own_rule:DenseDoubt"] anywhere."""

import gymnasium as gym
import numpy as np

from apl_gym.wrappers import Rule, Shortlist


class DenseDoubt(Rule):
    """Puts forward the uncertain images that have many others like them."""

    def rank(self, candidates):
        """Return the candidates' positions, best first."""
        return np.argsort(-candidates.doubt * candidates.density)


if __name__ == "__main__":
    env = Shortlist(gym.make("APL-Demo-v0", learner="residual", rounds=3), size=64, rules=[DenseDoubt, "random"])
    env.reset(seed=0)
    while env.unwrapped.is_running:
        info = env.step(np.tile([1.0, -1.0], 32))[-1]  # the rules take turns, so the even slots are DenseDoubt's
        print(f"{info['labels_used']} labels: {info['accuracy']:.1%}")
