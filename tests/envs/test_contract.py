import hashlib
import itertools
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from support import made_up_bank, made_up_env, play

import apl_gym
from apl_gym.errors import InputError

VARIANTS = {
    "default": {},
    "no self-training": {"self_training": False},
    "accuracy reward": {"reward": "accuracy"},
    "candidates": {"max_candidates": 30, "initial_labels": 5},
    "paper": {"preset": "paper"},
    "top-k": {"sampling": "top_k"},
    "coop": {"learner": "coop", "prompt": {"steps": 2}},
    "coop, paper": {"learner": "coop", "preset": "paper", "descriptions": None, "prompt": {"epochs": 2}},
}


@pytest.fixture(params=VARIANTS)
def env(request, tiny_clip):
    keywords = {"learner": "residual", "rounds": 3, "backbone": tiny_clip, **VARIANTS[request.param]}
    return gym.make("APL-Custom-v0", data=made_up_bank(), **keywords)


def same(left, right):
    return data_equivalence(tuple(left), tuple(right), exact=True)


def uniform(obs):
    return np.ones(len(obs["indices"]))


def test_gymnasiums_checker_has_nothing_to_say(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env.unwrapped)


def test_observations_stay_in_their_space_and_info_keeps_its_keys(env):
    steps = play(env)
    assert len(steps) == 4
    for obs, reward, info in steps:
        assert obs in env.observation_space
        assert type(reward) is float
        assert {key: type(value) for key, value in info.items()} == {k: type(v) for k, v in steps[0][2].items()}


def test_a_seed_decides_everything_whatever_the_global_generators_hold(env):
    first = play(env, seed=3)
    play(env, seed=4)
    torch.manual_seed(99)
    before = torch.get_rng_state()
    assert same(first, play(env, seed=3))
    assert torch.equal(before, torch.get_rng_state())
    assert not same(first, play(env, seed=4))


@pytest.mark.parametrize("copy", [lambda env: pickle.loads(pickle.dumps(env)), lambda env: env.unwrapped.clone()])
def test_a_copy_made_midway_goes_on_alike_and_apart(env, copy):
    expected = play(env)[2]
    obs, *_ = env.step(uniform(env.reset(seed=0)[0]))
    twin, wanderer = copy(env), copy(env)
    wanderer.step(np.arange(len(obs["indices"])) < 4)
    for each in (twin, env):
        following, reward, _, _, info = each.step(uniform(obs))
        assert same((following, reward, info), expected)


def test_a_clone_shares_the_bank():
    env = made_up_env()
    env.reset(seed=0)
    assert env.clone().bank is env.bank


def episode_digest(backbone):
    digest = hashlib.sha256()
    for learner in ("residual", "coop"):
        env = made_up_env(learner=learner, backbone=backbone, max_candidates=50, prompt={"start": "random", "steps": 2})
        for obs, reward, info in play(env, seed=7):
            for value in (*obs.values(), reward, *info.values()):
                digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()


def test_another_process_repeats_the_episode(tiny_clip):
    here = Path(__file__).parent
    program = (
        f"import sys; sys.path[:0] = {[str(here), str(here.parent)]}; "
        f"import test_contract; print(test_contract.episode_digest({tiny_clip!r}))"
    )
    other = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert other.stdout.strip() == episode_digest(tiny_clip)


def test_rows_shrink_and_the_oracle_answers_for_the_rows_that_info_names():
    bank = made_up_bank()
    steps = play(made_up_env(bank))
    rows = np.concatenate([info["queried"] for _, _, info in steps[1:]])
    assert (steps[0][2]["queried"] == -1).all()
    for number, (obs, _, info) in enumerate(steps):
        assert (obs["round"], info["labels_used"]) == (number, 4 * number)
        assert sorted([*obs["indices"], *obs["labelled_indices"]]) == list(range(120))
        assert (np.diff(obs["indices"]) > 0).all()
        np.testing.assert_array_equal(obs["labels"], bank.pool_labels[rows[: 4 * number]])
        np.testing.assert_allclose(obs["labelled_features"], bank.pool[rows[: 4 * number]], atol=1e-6)


def test_round_zero_is_the_zero_shot_classifier():
    bank = made_up_bank()
    obs, info = made_up_env(bank).reset(seed=0)
    scores = np.exp(bank.logit_scale * obs["features"] @ bank.text.T)
    np.testing.assert_allclose(obs["probabilities"], scores / scores.sum(axis=1, keepdims=True), atol=1e-5)
    assert info["accuracy"] == ((bank.test @ bank.text.T).argmax(axis=1) == bank.test_labels).mean()


@pytest.mark.parametrize("by_id", [False, True])
def test_positions_in_the_shrinking_pool_are_not_mistaken_for_ids(by_id):
    env = made_up_env()
    first, _ = env.reset(seed=0)
    obs, *_ = env.step(first["indices"] < 4)
    wanted = [10, 11, 50, 119]
    action = np.isin(np.arange(120) if by_id else obs["indices"], wanted).astype(float)
    if by_id:
        action[:4] = 100  # labelled already, so ignored
    obs, *_ = env.step(action)
    assert sorted(obs["labelled_indices"][4:]) == wanted
    np.testing.assert_array_equal(obs["labelled_features"], first["features"][obs["labelled_indices"]])


def test_an_agent_that_writes_in_its_observation_changes_nothing():
    def vandal(obs):
        action = uniform(obs)
        for value in obs.values():
            if isinstance(value, np.ndarray):
                value[...] = 0
        return action

    expected = play(made_up_env())[-1]
    assert same(play(made_up_env(), act=vandal)[-1], expected)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (np.full(116, np.nan), "116 NaN"),
        (np.r_[np.inf, np.ones(115)], "1 NaN or infinite"),
        (np.r_[np.ones(115), -1], "1 negative"),
        (np.ones(7), "length 116 .* or 120"),
        (np.ones((116, 1)), "shape"),
        (3, "shape"),
        (None, "shape"),
        ("first", "array of numbers"),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(action, message):
    env = made_up_env()
    expected = play(env)[2]
    obs, *_ = env.step(uniform(env.reset(seed=0)[0]))
    with pytest.raises(InputError, match=message):
        env.step(action)
    following, reward, _, _, info = env.step(uniform(obs))
    assert same((following, reward, info), expected)


def test_all_zero_weights_are_uniform():
    env = made_up_env()
    assert same(play(env, act=lambda obs: 0 * uniform(obs)), play(env))


def test_a_step_outside_an_episode_asks_for_a_reset():
    env = made_up_env()
    with pytest.raises(ResetNeeded):
        env.step(np.ones(120))
    first = play(env)
    with pytest.raises(ResetNeeded, match="reset"):
        env.step(np.ones(120))
    assert same(first, play(env))


@pytest.mark.parametrize(("query_size", "used"), [(5, [0, 5, 10, 12]), (50, [0, 12])])
def test_a_budget_beyond_the_pool_ends_when_the_pool_is_empty(query_size, used):
    env = made_up_env(made_up_bank(per_class=3), query_size=query_size, rounds=8)
    steps = play(env)
    assert [info["labels_used"] for _, _, info in steps] == used
    last, _, info = steps[-1]
    assert last in env.observation_space
    assert (len(last["indices"]), last["query_size"]) == (0, 0)
    assert (info["queried"] >= 0).sum() == used[-1] - used[-2]


@pytest.mark.parametrize("learner", ["residual", "coop"])
def test_a_class_missing_from_the_first_labels_is_still_a_class(learner, tiny_clip):
    env = made_up_env(learner=learner, backbone=tiny_clip, initial_labels=[0, 1, 30], self_training=False)
    obs, _ = env.reset(seed=0)
    assert list(obs["labels"]) == [0, 0, 1]
    assert obs["probabilities"].shape == (117, 4)
    assert (obs["probabilities"].max(axis=0) > 0).all()
    assert np.isfinite(env.step(uniform(obs))[1])


def test_initial_labels_at_reset_override_the_keyword_once():
    env = made_up_env(initial_labels=6)
    obs, info = env.reset(seed=0, options={"initial_labels": [119, 0]})
    assert (list(obs["labels"]), info["labels_used"]) == ([3, 0], 2)
    assert env.reset(seed=0)[1]["labels_used"] == 6


@pytest.mark.parametrize("choice", [-1, 120, 1.5, [1, 1], [120], [-1], [[1]], "3", [0.5]])
def test_bad_initial_labels_are_refused(choice):
    with pytest.raises(InputError, match="initial_labels"):
        made_up_env(initial_labels=choice)


def test_max_candidates_shows_a_fresh_subset_and_only_it_can_be_picked():
    steps = play(made_up_env(max_candidates=20), act=lambda obs: np.ones(120))
    for (before, _, _), (after, _, _) in itertools.pairwise(steps):
        assert len(after["indices"]) == 20
        assert set(after["labelled_indices"][-4:]) <= set(before["indices"])
        assert len(set(after["indices"]) & set(before["indices"])) < 12


def test_the_dense_state_is_the_gradient_of_the_loss_at_the_prediction():
    bank = made_up_bank()
    obs, _ = made_up_env(bank).reset(seed=0)
    dense = apl_gym.gradient_embeddings(obs)
    for row in (0, 57):
        weights = torch.tensor(bank.logit_scale * bank.text, requires_grad=True)
        logits = weights @ torch.tensor(obs["features"][row])
        torch.nn.functional.cross_entropy(logits, logits.argmax()).backward()
        np.testing.assert_allclose(dense[row], -weights.grad.flatten(), atol=1e-5)


def test_a_vector_envs_worker_plays_in_a_process_that_has_imported_nothing():
    options = {"shared_memory": False, "context": "spawn"}
    envs = gym.make_vec("apl_gym:APL-Custom-v0", 1, "async", options, data=made_up_bank(), learner="residual")
    envs.reset(seed=0)
    info = envs.step(np.ones((1, 120), np.float32))[-1]
    envs.close()
    assert list(info["labels_used"]) == [4]
