"""Plot the lead over `herding` against training steps: `python scripts/plot_learned.py RUN RESULTS PICTURE BANK...`.

RUN is a folder of `train_learned.py`. RESULTS is one of `benchmarks/families.py`, whose episodes are reused.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

from apl_bench.analysis import stats
from apl_gym.bank.build import open_bank
from apl_gym.envs.tasks import task_settings
from apl_perf.families import BASELINE, PROTOCOL, RULES, Cell, Player, play_all

FAMILIES, TASKS, ROUNDS = ("clean", "long_tail", "junk"), 30, 8
EPISODES = (512, 2048, 5632)
KEYWORDS = {"learner": "residual", "evaluate_on": "test", **PROTOCOL}


def main(run, results, picture, *paths):
    """Play each kept agent on the first tasks of some families, and draw a panel for each family."""
    banks = [open_bank(task_settings(data=path)) for path in paths]
    agents = {"0": Player("apl_agents.learned.policy:Untrained", {})}
    for episodes in EPISODES:
        agents[str(ROUNDS * episodes)] = Player("learned", {"checkpoint": f"{run}/after-{episodes}.safetensors"})
    figure, steps = Figure(figsize=(10, 3.2), layout="constrained"), np.array(list(agents), int) / 1000
    for family, axes in zip(FAMILIES, figure.subplots(1, len(FAMILIES)), strict=True):
        players = agents | {"herding": Player(BASELINE, {}), "rule": Player(RULES[family], {})}
        cells = [Cell(bank, family, KEYWORDS, False, players, Path(results)) for bank in banks]
        play_all(cells, TASKS)
        by_set = [cell.areas(TASKS) for cell in cells]
        leads = {key: np.mean([areas[key] - areas["herding"] for areas in by_set], axis=0) for key in players}
        mean, half = np.transpose([stats.band(leads[key]) for key in agents])
        gain = stats.band(leads[list(agents)[-1]] - leads["0"])
        print(family, *(f"{each:+.2f}" for each in mean), "gain {:+.2f} ± {:.2f}".format(*gain))
        axes.plot(steps, mean, marker="o", label="learned")
        axes.fill_between(steps, mean - half, mean + half, alpha=0.2, linewidth=0)
        axes.axhline(leads["rule"].mean(), color="tab:orange", linestyle="--", label="the family's rule")
        axes.axhline(0, color="grey", linewidth=1, label="herding")
        axes.set(title=family, xlabel="training steps (thousands)")
    figure.axes[0].set_ylabel("lead in area (points)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
