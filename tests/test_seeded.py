"""Seeded results and run ids stay as seeded.json records them, until a default is corrected on purpose."""

import json
from pathlib import Path

import pytest
from seeded import COMPARISONS, QUICK, episode, run_ids

RECORDED = json.loads(Path(__file__).with_name("seeded.json").read_text())


@pytest.mark.parametrize("name", QUICK)
def test_a_seeded_episode_repeats_the_record(name):
    played, recorded = episode(**QUICK[name]), RECORDED[name]
    assert played["rows"] == recorded["rows"]
    # Another processor's rounding may turn a test image or a pseudo-label that lies on a boundary.
    assert played["accuracy"] == pytest.approx(recorded["accuracy"], abs=0.005)
    assert played["rewards"] == pytest.approx(recorded["rewards"], abs=0.005, rel=0.02)


@pytest.mark.parametrize("flags", COMPARISONS)
def test_a_run_keeps_its_id(flags):
    assert run_ids(flags) == RECORDED[flags]
