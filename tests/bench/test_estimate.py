"""The estimate of the time, on a clock that only the work of an agent moves."""

from pathlib import Path

import pytest
from commands import compare

from apl_agents.psp.sac import VectorisedSAC

pytestmark = pytest.mark.usefixtures("folder")


def test_the_estimate_counts_psps_updates_and_neither_its_warm_up_nor_other_programs(monkeypatch):
    steps = []
    monkeypatch.setattr(VectorisedSAC, "step", lambda *_: steps.append(1.0 if steps else 9.0))
    monkeypatch.setattr(VectorisedSAC, "pop_losses", lambda _: {"q_loss": 0.0} if steps else {})
    clocks = {"process_time": lambda: sum(steps, 0.0), "perf_counter": lambda: 3 * sum(steps, 0.0)}
    monkeypatch.setattr("apl_gym.utils.timing.time", type("Clocks", (), clocks))
    output = compare("--agents psp --seeds 5 --rounds 4 --set psp.hidden=8 --dry-run")
    assert f"5 to play, about {5 * 3 * 4} seconds" in output  # four steps in each round but the first


def test_a_users_agent_is_timed_by_its_first_run():
    Path("mine.py").write_text("from apl_agents.heuristics.simple import Random as Mine")
    before, after = compare("--agents mine:Mine --seeds 2 --rounds 1").split("[1/2]")
    assert "plus that of mine:Mine, which the first runs will show" in before
    assert "seconds to go" in after
