"""ALFA-Mix and GCNAL, alone and inside PCB, on the pools that break clustering and graphs."""

import numpy as np
import pytest

from apl_agents import PCB
from apl_agents.heuristics.alfa_mix import AlfaMix
from apl_agents.heuristics.gcnal import GCNAL

AXES = np.eye(8, dtype=np.float32)
POOLS = {
    "all alike": {"features": AXES[[0] * 40], "labelled_features": AXES[[0] * 3], "probabilities": [[0.6, 0.4]] * 40},
    "three kinds": {"features": AXES[[0, 1, 2] * 9], "probabilities": [[0.5, 0.5], [0.49, 0.51], [0.52, 0.48]] * 9},
    "certain": {"probabilities": np.eye(4)[np.arange(40) % 4]},
    "uniform": {"probabilities": np.full((40, 4), 0.25)},
    "one class": {"n_classes": 1, "labels": (0,)},
    "one label": {"labels": (3,)},
    "two rows": {"rows": 2, "query_size": 1},
    "one dimension": {"dim": 1},
    "fewer rows than dimensions": {"dim": 64},
    "hundreds to pick": {"rows": 3000, "query_size": 200},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("balanced", [False, True], ids=["alone", "pcb"])
@pytest.mark.parametrize(("kind", "settings"), [(AlfaMix, {}), (GCNAL, {"steps": 2})], ids=["alfa_mix", "gcnal"])
def test_exactly_a_query_is_picked(scene, kind, settings, balanced, pool):
    task, state = scene(**POOLS[pool])
    agent = kind(task, 0, **settings)
    action = (PCB(agent, 0) if balanced else agent).compute_action(state)
    assert np.count_nonzero(action) == np.count_nonzero(action[state.indices]) == state.query_size
