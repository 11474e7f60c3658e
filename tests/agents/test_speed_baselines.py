"""The speed benchmark's baselines do the same job as the agents, and its measure of memory is right."""

import numpy as np
import pytest
import torch

import apl_agents
from apl_agents.psp.soft_dtw import soft_dtw_path
from apl_perf.speed.activeml import their_queries
from apl_perf.speed.agents import working_memory
from apl_perf.speed.plain_psp import plain_path


@pytest.mark.parametrize(("name", "size"), [("entropy", 20), ("coreset", 20), ("badge", 1)])
def test_scikit_activeml_picks_the_same_rows(scene, name, size):
    pytest.importorskip("skactiveml")
    task, state = scene(rows=400, query_size=size)  # only BADGE's first pick is certain
    assert set(their_queries(state)[name]()) == set(np.flatnonzero(apl_agents.make(name, task).weights(state)))


def test_the_plain_soft_dtw_finds_the_same_path():
    first, second = np.split(np.random.default_rng(0).normal(size=110), [60])
    np.testing.assert_array_equal(plain_path.py_func(first, second), soft_dtw_path(first, second, 1.0, banded=False))


def test_working_memory_is_the_peak_of_both_libraries():
    def work():
        for _ in range(3):
            np.ones(1_000_000, np.float32)
            torch.ones(2_000_000)

    assert working_memory(work) == pytest.approx(12e6, rel=0.02)
