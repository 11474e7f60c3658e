"""`check_agent` passes every agent of ours, and names each fault."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from apl_agents import Agent, check_agent
from apl_agents.registry import AGENTS
from apl_gym.errors import InputError

SMALL = {"psp": {"hidden": 8, "updates_per_round": 1}, "gcnal": {"steps": 2}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["", "_pcb"])
@pytest.mark.parametrize("name", [*AGENTS, "own_agent:Disagreement", "skactiveml:Clue"])
def test_our_agents_and_the_example_pass(name, suffix, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")
    check_agent(name + suffix, **SMALL.get(name, {}))


class Good(Agent):
    def weights(self, state):
        return self.rng.random(len(state.indices))


def variant(**members):
    return type("Mine", (Good,), members)


def weighing(function):
    return variant(weights=lambda self, state: function(state))


def top(state, count):
    return np.isin(np.arange(len(state.indices)), np.argsort(state.probabilities.max(axis=1))[:count])


def scale_in_place(state):
    state.features[:] *= 2
    return np.ones(len(state.indices))


def scale_next_obs(self, obs, action, reward, next_obs, terminated):
    next_obs["features"] *= 2


class WantsTheEnv(Good):
    def __init__(self, env, seed=None, **settings):
        super().__init__(env, seed, **settings)
        self.size = env.action_space.shape[0]


class Network(Good):
    def __init__(self, task, seed=None, **settings):
        super().__init__(task, seed, **settings)
        self.layer = self.make_layer()

    def make_layer(self):
        return torch.nn.Linear(self.task.dim, 1)

    def weights(self, state):
        return self.layer(torch.from_numpy(state.features))[:, 0].sigmoid().detach().numpy()


class NoSeedArgument(Good):
    def __init__(self, task):
        super().__init__(task)


class NoSuperInit(Good):
    def __init__(self, task, seed=None):
        pass


class DropsSeed(Good):
    def __init__(self, task, seed=None, **settings):
        super().__init__(task, **settings)


class DropsSettings(Good):
    def __init__(self, task, seed=None, **settings):
        super().__init__(task, seed)


class DictSettings(Good):
    def __init__(self, task, seed=None, **settings):
        super().__init__(task, seed)
        self.settings = settings


class NeedsObserve(Good):
    """Counts rounds in `observe`, which a Collector does not call."""

    rounds = 0

    def weights(self, state):
        assert self.rounds == state.round
        return super().weights(state)

    def observe(self, obs, action, reward, next_obs, terminated):
        self.rounds = 0 if terminated else self.rounds + 1


class OneEpisode(Good):
    last = -1

    def weights(self, state):
        assert state.round > self.last
        self.last = state.round
        return super().weights(state)


@dataclasses.dataclass(frozen=True)
class Settings:
    power: float = 1.0


FAULTS = {
    "not an agent": (dict, "must be a subclass of apl_agents.Agent"),
    "a function": (top, "takes a subclass of apl_agents.Agent, or an agent's name, not <function top"),
    "wants the env": (WantsTheEnv, "given a Task, and never the environment. It has pool_size, n_classes"),
    "state as a dict": (weighing(lambda state: state["features"]), "ordinary round.*has the attributes indices, "),
    "extra as an attribute": (weighing(lambda state: state.cost), "'cost'.*a wrapper's keys in the dict extras"),
    "no wrapper": (weighing(lambda state: state.extras["cost"]), "KeyError: 'cost'.*that wrapper in `wrappers`"),
    "network": (Network, "torch's global generator.*fork_rng"),
    "observe changes the state": (variant(observe=scale_next_obs), r"changes next_obs\['features'\] in observe"),
    "abstract": (type("Mine", (Agent,), {}), "must define weights"),
    "no seed argument": (NoSeedArgument, r"cannot be made by a call with \(task, seed=1.*keyword argument 'seed'"),
    "no super init": (NoSuperInit, r"does not call super\(\).__init__"),
    "drops the seed": (DropsSeed, "does not pass its seed on"),
    "defaults in a dict": (variant(default_settings=lambda self, task: {"a": 1}), "an instance of a dataclass"),
    "defaults a class": (variant(default_settings=lambda self, task: Settings), "an instance of a dataclass"),
    "settings in a dict": (DictSettings, "has a dict as its `settings`"),
    "reset without a seed": (variant(reset=lambda self: None), r"fails in reset\(seed\). TypeError"),
    "reset without super": (variant(reset=lambda self, seed=None: None), r"Call super\(\).reset\(seed\)"),
    "shape": (weighing(lambda state: state.probabilities), r"shape \(35, 3\). It must have length 35"),
    "positions": (weighing(lambda state: np.arange(state.query_size)), r"shape \(12,\).*give the picks a weight of 1"),
    "nothing": (weighing(lambda state: None), "shape"),
    "negative": (weighing(lambda state: np.log(state.probabilities[:, 0] / 2)), "35 negative weights"),
    "NaN": (weighing(lambda state: state.features[:, 0] * np.nan), "NaN or infinite"),
    "gradient": (weighing(lambda state: torch.ones(len(state.indices), requires_grad=True)), "detach"),
    "first round": (
        weighing(lambda state: 1 + (state.features @ state.labelled_features.T).max(axis=1)),
        "fails in the first round, when nothing is labelled yet. ValueError",
    ),
    "last round": (
        weighing(lambda state: np.argpartition(state.features[:, 0], state.query_size) + 1),
        "fails in the last round, when all 5 candidates that are left must be picked. ValueError",
    ),
    "changes the state": (weighing(scale_in_place), "changes state.features in place"),
    "own action": (variant(compute_action=lambda self, obs: np.full(41, 2.0)), "Write weights, not compute_action"),
    "observe": (variant(observe=lambda self, obs, *rest: obs.labels), "fails in observe.*the environment's dicts"),
    "metrics": (variant(pop_metrics=lambda self: {"loss": [1.0]}), "dict of floats"),
    "numpy's generator": (weighing(lambda state: np.random.rand(len(state.indices))), "from `np.random`. Draw"),  # noqa: NPY002
    "torch's generator": (weighing(lambda state: torch.rand(len(state.indices)).numpy()), "torch's global"),
    "python's generator": (weighing(lambda state: [random.random() for _ in state.indices]), "Python's `random`"),
    "unseeded": (weighing(lambda state: np.random.default_rng().random(len(state.indices))), "unseeded generator"),
    "second episode": (OneEpisode, "first round of its second episode"),
    "pcb": (weighing(lambda state: top(state, {12: 12, 5: 5}[state.query_size])), "inside PCB.*KeyError"),
    "collector": (NeedsObserve, "fails in a Tianshou Collector"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    agent_class, message = FAULTS[fault]
    with pytest.raises(InputError, match=message):
        check_agent(agent_class)


@pytest.mark.parametrize(
    ("agent_class", "message"),
    [
        (weighing(lambda state: top(state, 1)), "1 positive weights for a query of 12 in an ordinary round"),
        (weighing(lambda state: top(state, 0)), "0 positive weights for a query of 12 in an ordinary round"),
        (
            weighing(lambda state: top(state, state.query_size if len(state.labels) else 1)),
            "1 positive weights for a query of 12 in the first round",
        ),
        (weighing(lambda state: np.argsort(state.features[:, 0])), "If they come from argsort"),
        (weighing(lambda state: top(state, 12)), "12 positive weights for a query of 17 when PCB raises"),
        (weighing(lambda state: torch.rand(len(state.indices)).numpy() > -1), "uses torch's global generator"),
        (DropsSettings, "accepts any setting"),
    ],
)
def test_what_is_allowed_but_seldom_meant_gets_one_warning(agent_class, message):
    with pytest.warns(UserWarning, match=message) as caught:
        check_agent(agent_class)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_network_that_is_seeded_as_advised_passes():
    class Seeded(Network):
        def make_layer(self):
            with torch.random.fork_rng():
                torch.manual_seed(int(self.rng.integers(2**63)))
                return super().make_layer()

    check_agent(Seeded)


@pytest.mark.filterwarnings("error")
def test_zero_weights_do_not_matter_when_every_candidate_is_taken():
    check_agent(weighing(lambda state: state.features[:, 0] - state.features[:, 0].min()))


@pytest.mark.filterwarnings("error")
def test_a_class_is_checked_with_its_settings():
    agent_class = variant(default_settings=classmethod(lambda cls, task: Settings()))
    check_agent(agent_class, power=2.0)
    with pytest.raises(InputError, match="Did you mean 'power'"):
        check_agent(agent_class, powr=2.0)


def test_the_agents_own_exception_is_the_cause():
    with pytest.raises(InputError) as caught:
        check_agent(weighing(lambda state: state.extras["cost"]))
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_object_is_refused_for_its_class(scene):
    with pytest.raises(InputError, match="give it the class: Good"):
        check_agent(Good(scene()[0]))
