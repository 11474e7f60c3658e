"""Train a network of your own from hindsight, and score it against herding: python own_policy.py

Or from this folder, with checkpoints and logs: apl train --agent own_policy:Small --data demo
"""

import numpy as np
from torch import nn

import apl_agents
from apl_agents.rl.per_candidate import CandidateTrainer
from apl_bench.studies.train import episode_area
from apl_gym.envs.tasks import FAMILIES
from apl_gym.wrappers import TaskSampler


class Small(apl_agents.CandidatePolicy):
    """Scores each candidate from its features, which say what it would add to the labels and the query so far."""

    def make_network(self, n_features):
        return nn.Sequential(nn.Linear(n_features, 32), nn.GELU(), nn.Linear(32, 1))


def main(train_on="demo", score_on="demo-clip", updates=12, tasks_per_update=8, episodes=24):
    tasks = TaskSampler(train_on, **CandidateTrainer.defaults)  # every family, rewarded on validation images
    settings = {"algorithm": "hindsight", "tasks_per_update": tasks_per_update}  # or "ppo", from rewards alone
    trainer = CandidateTrainer(Small, tasks, seed=0, settings=settings)
    for update in range(updates):
        print(f"update {update}: loss {trainer.train_step(seed=update).metrics['gain_loss']:.3f}")
    trainer.save("small.safetensors")

    scored = TaskSampler(score_on, tasks=FAMILIES["long_tail"], evaluate_on="test")
    agents = {"mine": Small(scored, checkpoint="small.safetensors"), "herding": apl_agents.make("herding", scored)}
    for name, agent in agents.items():
        areas = [episode_area(agent, scored, seed) for seed in range(episodes)]  # a seed fixes the task
        print(f"{name}: area {np.mean(areas):.1%}")


if __name__ == "__main__":
    main()
