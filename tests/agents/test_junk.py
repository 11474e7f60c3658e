"""Agents and shortlist rules take known junk as explored."""

import dataclasses

import numpy as np
import pytest

from apl_agents import Agent, check_agent, make
from apl_agents.heuristics.herding import Herding
from apl_agents.heuristics.pcb import PCB
from apl_gym.core.rules import CandidateFeatures, make_rule
from apl_gym.core.state import with_junk_as_labelled
from apl_gym.errors import InputError


def as_junk(state, count):
    """Turn the last labelled images into junk."""
    kept = {key: vars(state)[key][:-count] for key in ("labelled_indices", "labelled_features", "labels")}
    junk = {"junk_indices": state.labelled_indices[-count:], "junk_features": state.labelled_features[-count:]}
    return dataclasses.replace(state, **kept, **junk)


def without_junk(state):
    return dataclasses.replace(state, junk_indices=state.junk_indices[:0], junk_features=state.junk_features[:0])


def choice(name, task, state):
    if name.startswith("rule:"):
        return list(make_rule(name[5:]).rank(CandidateFeatures(state, np.arange(len(state.indices)))))
    agent = make(name, task, 0, **{"steps": 5} if name == "gcnal" else {})
    assert agent.reads_junk
    return agent.compute_action(state).tolist()


@pytest.mark.parametrize("count", [9, 12])
@pytest.mark.parametrize("name", ["herding", "coreset", "gcnal", "skactiveml:CoreSet", "rule:novelty", "rule:coverage"])
def test_junk_covers_the_pool_as_a_label_does(name, count, scene):
    task, state = scene(labels=[0, 1, 2] * 4)
    junk = as_junk(state, count)
    assert choice(name, task, junk) == choice(name, task, state) != choice(name, task, without_junk(junk))


@pytest.mark.parametrize("name", ["pcb", "rule:balance"])
def test_a_class_that_draws_junk_does_not_take_every_query(name, scene):
    task, state = scene(probabilities=np.eye(2)[np.arange(40) % 2], labels=(1, 1), query_size=2)
    junk = dataclasses.replace(state, junk_indices=np.array([4, 6, 8, 10]), junk_features=state.features[0:8:2])

    def picked_classes(shown):
        if name == "pcb":
            picks = np.flatnonzero(make("random_pcb", task, 0, proposal_size=40).weights(shown))
        else:
            picks = np.array(choice(name, task, shown)[:2])
        return (picks % 2).tolist()

    assert (picked_classes(state), picked_classes(junk)) == ([0, 0], [1, 1])


def test_junk_is_listed_as_labelled_only_once(scene):
    once = with_junk_as_labelled(as_junk(scene()[1], 2), np.array([3, 2]))
    assert with_junk_as_labelled(once).labels.tolist() == [0, 3, 2]


def test_an_agent_with_its_own_weights_must_say_that_it_reads_junk(scene):
    class Mine(Herding):
        def weights(self, state):
            return np.ones(len(state.indices))

    task, _ = scene()
    assert [PCB(kind(task)).reads_junk for kind in (Herding, type("Same", (Herding,), {}), Mine)] == [True, True, False]


def test_check_agent_finds_an_agent_that_counts_on_labels_after_the_first_round():
    class Hasty(Agent):
        def weights(self, state):
            if state.round == 0:
                return np.ones(len(state.indices))
            return 2 - (state.features @ state.labelled_features.T).max(axis=1)

    with pytest.raises(InputError, match="Hasty fails when every answer so far is junk"):
        check_agent(Hasty)


def test_check_agent_warns_of_reading_junk_without_saying_so():
    class Wary(Agent):
        def weights(self, state):
            return 2 - (state.features @ state.junk_features.T).max(axis=1, initial=0)

    with pytest.warns(UserWarning, match="reads_junk = True"):
        check_agent(Wary)
