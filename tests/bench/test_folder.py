"""What a folder keeps: it grows, never mixes, and can be replayed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import apl, compare, results, untimed
from support import made_up_bank, made_up_env

import apl_agents
from apl_bench.runner import session
from apl_gym.bank.npz import save_bank

pytestmark = pytest.mark.usefixtures("folder")
RELEASED = Path(__file__).with_name("released")


def test_more_seeds_and_agents_add_to_a_folder(played):
    compare("--agents random --seeds 2")
    compare("--agents entropy --seeds 1 --baseline entropy")
    assert {row["agent"] for row in results()} == {"random", "entropy"}
    assert "3 of 6 episodes" in compare("--agents random,entropy --seeds 3")
    assert sorted(played) == [(agent, seed) for agent in ("entropy", "random") for seed in range(3)]
    compare("--agents random --seeds 1")
    assert json.loads(Path("results/results.json").read_text())["baseline"] == "entropy"
    compare("--agents random,entropy --seeds 3 --out whole")
    assert untimed("results") == untimed("whole")
    assert not Path("results/results-1.csv").exists()


def change_bank():
    save_bank(made_up_bank(noise=0.5, seed=1), "things.npz")


def change_noise():
    np.savetxt("noise.csv", np.ones((4, 4)), delimiter=",")


def change_helper():
    Path("rule.py").write_text("def score(state): return state.probabilities[:, 1] ** 2")
    del sys.modules["mine"], sys.modules["rule"]


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--query-size 5", None),
        ("--self-training off", None),
        ("--self-training published", None),
        ("--set mine:Mine_pcb.proposal_size=9", None),
        ("--set residual.ridge=2", None),
        ("", change_bank),
        ("", change_noise),
        ("", change_helper),
    ],
)
def test_other_settings_never_overwrite_or_mix(flags, change, played):
    np.savetxt("noise.csv", np.eye(4), delimiter=",")
    Path("rule.py").write_text("def score(state): return state.probabilities[:, 0]")
    Path("mine.py").write_text(
        "import apl_agents\nfrom rule import score\n"
        "class Mine(apl_agents.Agent):\n    def weights(self, state): return score(state)"
    )
    usual = "--agents mine:Mine_pcb --noise noise.csv"
    compare(f"{usual} --seeds 2")
    first = Path("results/results.csv").read_bytes()
    if change:
        change()
    assert "results-1.csv" in compare(f"{usual} --seeds 1 {flags}")
    assert Path("results/results-1.csv").read_bytes() == first
    assert {row["seed"] for row in results()} == {"0"}
    assert len(played) == 3


def test_one_name_never_stands_for_two_banks():
    compare("--agents random --seeds 1")
    change_bank()
    compare("--agents entropy --seeds 1")
    assert {row["agent"] for row in results()} == {"entropy"}


def test_a_checkpoint_counts_by_its_content_and_not_its_place(played):
    for seed in range(2):
        apl_agents.make("psp", made_up_env(), seed, hidden=8).save("first")
        shutil.copy("first", "copy")
        for name in ("first", "copy"):
            compare(f"--agents psp --seeds 1 --set psp.hidden=8 --set psp.checkpoint={name}")
            assert len(played) == 1 + seed


def test_going_back_to_earlier_settings_plays_nothing_again(played):
    compare("--agents random,margin --seeds 1")
    first = results()
    compare("--agents random --seeds 1 --rounds 2")
    compare("--agents random --seeds 1 --set residual.ridge=0.5")  # the default, spelt out
    assert results() == first
    assert len(played) == 3


def test_running_into_a_released_folder_loses_nothing():
    shutil.copytree(RELEASED, "results")
    compare("--agents random --seeds 1")
    assert Path("results/results-1.csv").read_bytes() == (RELEASED / "results-1.csv").read_bytes()
    assert Path("results/results-2.csv").read_bytes() == (RELEASED / "results.csv").read_bytes()


def test_a_results_file_that_someone_else_wrote_is_kept(played):
    compare("--agents random --seeds 1")
    own = Path("results/results.csv")
    own.write_bytes(edited := own.read_bytes().replace(b"data,", b"my notes,data,", 1))
    compare("--agents random --seeds 1")
    assert Path("results/results-1.csv").read_bytes() == edited
    own.write_bytes(own.read_bytes().splitlines(keepends=True)[0])
    compare("--agents random --seeds 1")
    assert len(results()) == 4
    assert len(played) == 1


def test_a_damaged_run_is_played_again_and_a_newer_format_is_refused(played):
    compare("--agents random --seeds 2")
    before, [run] = untimed("results"), Path("results").glob("runs/*/seed-1.json")
    run.write_bytes(run.read_bytes()[:100])
    compare("--agents random --seeds 2")
    assert (played[2:], untimed("results")) == ([("random", 1)], before)
    run.write_text('{"version": 2}')
    assert "format version 2" in compare("--agents random --seeds 2", fails=True)


def test_runs_of_another_torch_are_kept_with_a_warning(monkeypatch):
    compare("--agents random --seeds 1")
    later = session.versions() | {"torch": "99"}
    monkeypatch.setattr(session, "versions", lambda: later)
    assert "may round differently: torch." in compare("--agents random --seeds 1")


def test_a_failed_run_is_shown_and_tried_again(played):
    Path("shaky.py").write_text(
        "import os, apl_agents.heuristics.simple as u\nclass Shaky(u.Random):\n"
        "    def reset(self, seed=None): self.seed = seed\n"
        "    def weights(self, state):\n"
        "        if self.seed == 1 and state.round == 2 and not os.path.exists('mended'): raise KeyError('=oops')\n"
        "        return super().weights(state)"
    )
    output = compare("--agents shaky:Shaky,random,margin", fails=True)
    assert "shaky:Shaky: 1 of 5 runs failed, so it has no mean" in output
    assert "shaky.py" in output
    [failed] = results(agent="shaky:Shaky", seed="1")
    assert (failed["status"], failed["accuracy"], failed["error"]) == ("failed", "", "KeyError: '=oops'")
    assert len(results(status="finished", round="3")) == 14
    Path("mended").touch()
    compare("--agents shaky:Shaky,random,margin")
    assert played[15:] == [("shaky:Shaky", 1)]
    assert len(results(status="finished")) == len(results()) == 60


def test_runs_replay_from_the_folder_alone(folder):
    np.savetxt("noise.csv", np.eye(4) + 0.2, delimiter=",")
    flags = "--noise noise.csv --max-candidates 50 --initial-labels 3 --pool-size 100"
    compare(f"--agents psp,badge_pcb --seeds 2 --bounds 2 --set psp.hidden=8 {flags}")
    Path("noise.csv").unlink()
    Path("moved").mkdir()
    Path("things.npz").rename("moved/things.npz")
    assert "--data-root" in apl("replay", fails=True)
    assert "6 of 6 runs came out the same" in apl("replay", "--data-root", "moved")

    run = folder / "results/runs" / results(agent="psp")[0]["setup"] / "seed-0.json"
    record = json.loads(run.read_text())
    assert {"torch", "apl-gym"} <= record["versions"].keys()
    record["rounds"][2]["accuracy"] += 1e-9
    run.write_text(json.dumps(record))
    assert "psp, seed 0: in round 2, accuracy" in apl("replay", "--data-root", "moved", fails=True)
    change_bank()
    assert "is not the data of these runs" in apl("replay", fails=True)
