"""Comparisons on drawn pools, and on hard ones."""

import json
from pathlib import Path

import pytest
from commands import apl, compare, results
from support import made_up_bank

from apl_bench.experiment import Experiment, Variant, read_experiment, shipped_experiments
from apl_bench.runner.grid import expand
from apl_gym.bank.npz import save_bank

pytestmark = pytest.mark.usefixtures("folder")

QUICK = "--self-training off --overlap-seeds 0"
RECORDING = """
import numpy as np
import apl_agents

class Fixed(apl_agents.Agent):
    def weights(self, state):
        with open("pools.txt", "a") as file:
            print(len(state.indices), np.sort(state.features[:, 0]).sum(), file=file)
        return 1.0 * (state.features[:, 0] >= np.sort(state.features[:, 0])[-state.query_size])

class Twin(Fixed):
    pass
"""


def shares(experiment, only=None):
    return [row.keywords["pool_share"] for row in expand(experiment, only)]


def test_a_deterministic_agent_has_a_spread_unless_the_pool_is_whole():
    drawn, whole = (compare(f"--agents herding --seeds 4 {QUICK} {flags}") for flags in ("", "--pool-share 1"))
    assert (drawn.count("± 0.0"), whole.count("± 0.0")) == (1, 5)  # round 0 is zero-shot; the last is repeated
    assert ("each seed draws its own 80%" in drawn, "each seed draws its own" in whole.split("Every")[0]) == (
        True,
        False,
    )
    assert ("the same curve" in drawn, "Every seed gives the same curve for herding" in whole) == (False, True)
    assert not {row["setup"] for row in results()} & {row["setup"] for row in results("results/results-1.csv")}


def test_every_agent_gets_a_seeds_pool():
    Path("fixed.py").write_text(RECORDING)
    compare(f"--agents fixed:Fixed,fixed:Twin --seeds 2 --rounds 1 {QUICK}")
    first, its_twin, second, twin = Path("pools.txt").read_text().splitlines()
    assert first == its_twin != second == twin
    assert first.startswith("96 ")


def test_the_papers_protocol_and_its_rivals_keep_the_whole_pool():
    assert shares(Experiment(agents=["random"], bounds=[0])) == [0.8, 0.8]
    assert shares(Experiment(agents=["random"], settings={"preset": "paper"})) == [1]
    assert shares(Experiment(agents=["random"], grid={"preset": ["default", "paper"]})) == [0.8, 1]
    mixed = Experiment(agents=["random", "psp_published"])
    assert (shares(mixed), shares(mixed, ["random"])) == ([1, 1], [1])
    assert shares(Experiment(agents=["random"], variants=[Variant(name="p", settings={"preset": "paper"})])) == [1, 1]
    assert shares(Experiment(agents=["psp_published"], settings={"preset": "default"})) == [0.8]
    assert shares(Experiment(agents=["random", "psp_published"], settings={"pool_share": 0.5})) == [0.5, 0.5]


def test_the_shipped_experiments_keep_the_whole_pool():
    assert {share for name in shipped_experiments() for share in shares(read_experiment(name))} == {1}


def test_a_whole_pool_never_joins_a_table_of_drawn_ones():
    compare(f"--agents random --seeds 1 --rounds 1 {QUICK}")
    compare(f"--agents margin_published --seeds 1 --rounds 1 {QUICK}")
    assert {row["agent"] for row in results()} == {"margin_published"}


def test_hard_pools_are_flags_and_are_recorded_reported_and_replayed(undrawn_figures):
    flags = "--long-tail 5 --junk 0.25 --near-copies 0.2 --set misleading_names=0.5 --noise-rate 0.1"
    printed = compare(f"--agents margin --bounds 2,all --seeds 2 {flags}")
    family = "long tail of 5 to 1, 25% junk, 20% near copies, 50% misleading names, 10% wrong answers"
    assert "class-balanced test accuracy" in printed
    assert f"Pool: {family}; each seed draws its own 80%." in printed
    assert {(row["pool_family"], row["pool_share"], row["balanced"]) for row in results()} == {(family, "0.8", "True")}
    last = results(agent="margin", round="3")
    assert {row["labels"] for row in last} == {"9"}
    for row in last:
        rounds = json.loads(Path(f"results/runs/{row['setup']}/seed-{row['seed']}.json").read_text())["rounds"]
        assert sum(each["answers"].count(-1) for each in rounds) == int(row["junk_labels"])
    assert any(int(row["junk_labels"]) for row in last)
    assert "6 of 6 runs came out the same" in apl("replay")
    apl("report")
    table = next(Path("results/report").glob("accuracy*.md")).read_text(encoding="utf-8")
    assert family in table
    assert "balanced" in table
    assert list(Path("results/report").glob("junk-labels*.pdf"))


def test_a_file_sweeps_a_family():
    Path("sweep.toml").write_text('agents = ["random"]\nseeds = 1\n[grid]\njunk = ["none", 0.25]')
    compare(f"sweep.toml {QUICK}")
    assert {row["condition"]: row["pool_family"] for row in results()} == {
        "junk=null": "clean",
        "junk=0.25": "25% junk",
    }


def test_a_noise_study_takes_a_bank_with_junk():
    bank = made_up_bank()
    bank.pool_labels[::3] = -1
    save_bank(bank, Path("junk.npz"))
    flags = "--data junk.npz --learner residual --noise pair --noise-rate 0.5 --shots 6 --training plain --seeds 1"
    apl("noise", *flags.split())
    [row] = results("results/noise.csv")
    assert (row["labels"], row["settings"].count("pool_share")) == ("24", 0)
    assert 0 < int(row["wrong_labels"]) < 24
    assert 0 <= float(row["auroc"]) <= 1
