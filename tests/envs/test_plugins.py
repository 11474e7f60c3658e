"""Users' learners, rewards, oracles, wrappers and rules, in every way that an environment is made."""

import contextlib
import dataclasses
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from support import made_up_bank, made_up_env, play

import apl_agents
import apl_gym
from apl_gym.errors import InputError
from apl_gym.wrappers import Shortlist, TaskSampler, load_wrapper

SOURCE = """
import gymnasium as gym
import numpy as np
import apl_gym

class Means(apl_gym.Learner):
    def fit(self, ids, targets, weights):
        self.means = targets.T @ self.pool.features(ids)

    def logits(self, features):
        return features @ self.means.T

class Labels(apl_gym.Reward):
    def score(self, outcome):
        return len(outcome.episode.labelled)

class Zeros(apl_gym.Annotator):
    def answer(self, rows, true_labels):
        return 0 * true_labels

class LowIds(apl_gym.Rule):
    def rank(self, candidates):
        return np.argsort(candidates.state.indices[candidates.rows])[:20]

class Marked(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        task, self.seen = env.unwrapped.task, 0
        new = {
            "ids": apl_gym.Rows(gym.spaces.Discrete(task.pool_size)),
            "halves": apl_gym.Rows(gym.spaces.Box(0, 1, (task.n_classes,))),
            "seen": gym.spaces.Discrete(1000),
        }
        self.observation_space = gym.spaces.Dict({**env.observation_space, **new})

    def observation(self, observation):
        self.seen += 1
        return observation | {"ids": observation["indices"], "halves": observation["zero_shot"] / 2, "seen": self.seen}
"""
BY_NAME = {"learner": "parts:Means", "reward": "parts:Labels", "oracle": "parts:Zeros", "wrappers": ["parts:Marked"]}
BY_NAME |= {"rules": ["parts:LowIds"]}
BANK = made_up_bank()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("parts", None)


def make(**keywords):
    return gym.make("APL-Custom-v0", **{"data": BANK, "learner": "residual", "rounds": 3, **keywords})


def sampler(**keywords):
    return TaskSampler([BANK, made_up_bank(n_classes=7, dim=24)], tasks={"classes": (2, 7)}, rounds=3, **keywords)


@pytest.mark.parametrize("maker", [make, sampler])
def test_every_kind_works_by_name(maker):
    env = maker(**BY_NAME)
    for seed in range(3):
        for obs, reward, info in play(env, seed):
            assert obs in env.observation_space
            assert len(obs["indices"]) <= 20
            assert (reward, obs["labels"].sum()) == (info["labels_used"], 0)
            np.testing.assert_array_equal(obs["ids"], obs["indices"])
    inner = env.current if maker is sampler else env.unwrapped
    assert (type(inner), type(inner.learner).__name__) == (apl_gym.ActivePromptEnv, "Means")
    assert env.unwrapped.settings.wrappers == ("parts:Marked",)
    assert not inner.task.reward_has_indicator


@pytest.mark.parametrize("maker", [make, sampler])
@pytest.mark.parametrize("copy", [lambda env: env.get_wrapper_attr("clone")(), lambda e: pickle.loads(pickle.dumps(e))])
def test_a_copy_keeps_its_plugins_and_goes_on_apart(maker, copy):
    env = maker(**BY_NAME)
    env.reset(seed=0)
    twin, action = copy(env), np.ones(env.action_space.shape)
    assert data_equivalence(twin.step(action), step := env.step(action), exact=True)
    assert step[0]["seen"] == 2


def test_the_spec_makes_it_again_with_each_wrapper_once():
    env = Shortlist(make(**BY_NAME))
    again = gym.make(env.spec)
    assert str(again).replace("<TimeLimit", "").rstrip(">") == str(env).rstrip(">")
    assert data_equivalence(*(play(each, act=lambda _: np.arange(64)) for each in (env, again)), exact=True)


def test_make_vec_takes_names_and_a_loaded_wrapper():
    keywords = BY_NAME | {"wrappers": [load_wrapper("parts:Marked")]}
    with contextlib.closing(gym.make_vec("APL-Custom-v0", 2, "sync", data=BANK, **keywords)) as envs:
        envs.reset(seed=0)
        obs, rewards, *_ = envs.step(np.ones((2, 120), np.float32))
    assert (rewards.tolist(), obs["seen"].tolist()) == ([4, 4], [2, 2])


class Reader(apl_agents.Agent):
    def weights(self, state):
        self.state = state
        return np.ones(len(state.indices))


@pytest.mark.parametrize("pack", [lambda env: env, apl_agents.for_tianshou], ids=["dict", "for_tianshou"])
@pytest.mark.parametrize("balance", [lambda agent: agent, apl_agents.PCB], ids=["alone", "in PCB"])
def test_a_wrappers_keys_reach_the_agents_state(pack, balance):
    env = pack(make(wrappers="parts:Marked", initial_labels=4))
    reader = Reader(env)
    obs, _ = env.reset(seed=0)
    balance(reader).compute_action(obs)
    assert obs in env.observation_space
    assert reader.state.extras.keys() == {"ids", "halves", "seen"}
    np.testing.assert_array_equal(reader.state.extras["ids"], reader.state.indices)


def test_a_subset_of_a_state_cuts_the_extras_that_have_a_row_for_each_candidate():
    obs, _ = make(wrappers="parts:Marked", initial_labels=60).reset(seed=0)
    whole = {"labelled_weights": np.arange(60), "counts": np.arange(4)}
    state = apl_gym.State.from_observation(obs | whole).subset(np.array([1, 5]))
    np.testing.assert_array_equal(state.extras["ids"], obs["indices"][[1, 5]])
    np.testing.assert_array_equal(state.extras["halves"], state.zero_shot / 2)
    assert all(state.extras[key] is value for key, value in whole.items())
    assert (len(state.labels), state.extras["seen"]) == (60, 1)
    assert state.to_observation().keys() == (obs | whole).keys()


def wrapper(change, space=dict):
    class Mine(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = gym.spaces.Dict(space(dict(env.observation_space)))

        def observation(self, observation):
            return change(observation)

    return Mine


def without_labels(mapping):
    return {key: value for key, value in mapping.items() if key != "labels"}


def reward(score):
    return type("Mine", (apl_gym.Reward,), {"score": lambda self, outcome: score(outcome)})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({kind: "absent:Mine"}, "no module 'absent'") for kind in BY_NAME),
        ({"learner": "parts:Labels"}, "must be a subclass of apl_gym.Learner"),
        ({"reward": "parts:Means"}, "must be a subclass of apl_gym.Reward"),
        ({"reward": lambda outcome: 0}, "must be a subclass of apl_gym.Reward"),
        ({"reward": "parts:Label"}, "Did you mean 'Labels'"),
        ({"reward": apl_gym.Reward}, "must define score"),
        ({"oracle": "parts:Means"}, "must be a subclass of apl_gym.Annotator"),
        ({"wrappers": ["parts:Means"]}, "must be a subclass of gymnasium.Wrapper"),
        ({"wrappers": [gym.wrappers.TimeLimit]}, "made with 1 argument.*max_episode_steps"),
        ({"wrappers": [Shortlist]}, r"Apply it yourself instead: Shortlist\(env\)"),
        ({"wrappers": [wrapper(without_labels, without_labels)]}, "Mine drops 'labels'"),
        ({"wrappers": [wrapper(without_labels)]}, "Mine returned an observation without 'labels'"),
        ({"wrappers": [wrapper(lambda obs: obs | {"new": 1})]}, "adds 'new', which its observation_space lacks"),
        ({"wrappers": [wrapper(lambda obs: None)]}, "must return a dict, not NoneType"),
        (
            {"reward": reward(lambda _: float("nan"))},
            "Mine.score must return one finite number, but gave nan in round 1",
        ),
        ({"reward": reward(lambda _: -np.inf)}, "one finite number"),
        ({"reward": reward(lambda _: None)}, "one finite number"),
        ({"reward": reward(lambda _: np.ones(2))}, "one finite number"),
        ({"reward": reward(lambda outcome: outcome.validation.accuracy)}, "uses_validation = True"),
    ],
)
@pytest.mark.parametrize("maker", [make, sampler])
def test_a_wrong_plugin_is_explained(maker, keywords, message):
    with pytest.raises(InputError, match=message):
        play(maker(**keywords))


def test_wrappers_are_never_dropped_silently():
    with pytest.raises(InputError, match="cannot wrap itself"):
        made_up_env(wrappers=["parts:Marked"])
    with pytest.raises(InputError, match="not an object"):
        make(wrappers=[Shortlist(made_up_env())])


@pytest.mark.parametrize("value", [2, np.float32(2), np.array(2.0), torch.tensor(2.0)], ids=repr)
def test_any_kind_of_number_is_a_reward(value):
    found = play(made_up_env(reward=reward(lambda _: value), rounds=1))[1][1]
    assert (type(found), found) == (float, 2)


class Recorder(apl_gym.Reward):
    uses_validation = True

    def reset(self, start, rng):
        super().reset(start, rng)
        self.outcomes = [start]

    def score(self, outcome):
        self.outcomes.append(outcome)
        self.state = outcome.state
        return self.rng.random()


def test_a_reward_is_shown_the_round_and_the_validation_scores_that_it_asks_for():
    bank = made_up_bank(noise=0.5)
    bank = dataclasses.replace(bank, val=bank.val[:90], val_labels=bank.val_labels[:90])
    env = made_up_env(bank, reward=Recorder, evaluate_on="val", initial_labels=3)
    steps, outcomes = play(env), env.reward.outcomes
    assert [each.validation.accuracy for each in outcomes] == [info["accuracy"] for _, _, info in steps]
    assert [each.validation_before for each in outcomes[1:]] == [each.validation for each in outcomes[:-1]]
    assert [len(each.answers) for each in outcomes] == [0, 4, 4, 4]
    assert data_equivalence(env.reward.state.to_observation(), steps[-1][0], exact=True)
    is_right = env.learner.logits(torch.tensor(bank.val)).argmax(dim=1).numpy() == bank.val_labels
    np.testing.assert_allclose(outcomes[-1].validation.class_accuracies, [*is_right.reshape(3, 30).mean(1), np.nan])
    assert data_equivalence(play(env), steps, exact=True)  # its generator follows the seed


def test_a_reward_that_uses_validation_needs_it_and_one_that_does_not_can_do_without():
    bank = dataclasses.replace(BANK, val=None, val_labels=None)
    with pytest.raises(InputError, match="Recorder reward needs `val`"):
        made_up_env(bank, reward=Recorder)
    with pytest.raises(InputError, match="needs `val`"):
        TaskSampler(bank, reward=Recorder, evaluate_on="test")
    assert play(TaskSampler(bank, reward="parts:Labels", evaluate_on="test"))[1][1] > 0


def test_a_subclass_of_the_papers_reward_gets_its_settings():
    class Doubled(apl_gym.HybridReward):
        def score(self, outcome):
            return 2 * super().score(outcome)

    keywords = {"bank": made_up_bank(noise=0.8), "hybrid": {"beta": 3, "indicator": "drop"}}
    plain, doubled = ([step[1] for step in play(made_up_env(reward=each, **keywords))] for each in ("hybrid", Doubled))
    assert any(plain)
    assert doubled == [2 * value for value in plain]
