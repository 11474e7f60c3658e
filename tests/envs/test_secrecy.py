"""Nothing that an agent, a learner, a reward or a wrapper is shown depends on a label that was not paid for."""

import contextlib
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from scipy.stats import kruskal
from support import made_up_bank, made_up_env, play

import apl_agents
import apl_gym
from apl_gym.errors import InputError

OUTCOME = {
    "junk",
    "episode",
    "answers",
    "ms_indicator",
    "real_gap",
    "pseudo_gap",
    "state",
    "validation",
    "validation_before",
}


def seen_by(name, bank, **keywords):
    """Every observation, action and reward of an episode; and the infos."""
    env = made_up_env(bank, **keywords)
    agent = apl_agents.make(name, env, seed=0)
    obs, info = env.reset(seed=0)
    seen, infos, terminated = [obs], [], False
    while not terminated:
        action = agent.compute_action(obs)
        following, reward, terminated, _, info = env.step(action)
        agent.observe(obs, action, reward, following, terminated)
        seen += [action, reward, obs := following]
        infos.append(info)
    return tuple(seen), infos


def with_other_secrets(bank, infos, parts):
    rng = np.random.default_rng(1)
    paid = np.concatenate([info["queried"] for info in infos])
    labels = (bank.pool_labels + rng.integers(1, 4, len(bank.pool))) % 4
    labels[paid] = bank.pool_labels[paid]
    changes = {"pool_labels": labels}
    for part in parts:
        changes |= {part: -getattr(bank, part), f"{part}_labels": rng.permutation(getattr(bank, f"{part}_labels"))}
    return dataclasses.replace(bank, **changes)


@pytest.mark.parametrize(
    ("name", "learner"),
    [(name, "residual") for name in ("psp", "psp_pcb", "random", "entropy", "margin", "coreset", "badge_pcb")]
    + [(name, "transductive") for name in ("herding", "learned", "alfa_mix", "gcnal")]
    + [("psp", "coop"), ("herding", "distilled")],
)
def test_test_data_validation_data_and_unpaid_labels_change_nothing(name, learner, tiny_clip):
    bank, keywords = made_up_bank(noise=0.5), {"learner": learner, "backbone": tiny_clip}
    seen, infos = seen_by(name, bank, **keywords)
    again, other_infos = seen_by(name, with_other_secrets(bank, infos, ["val", "test"]), **keywords)
    assert data_equivalence(seen, again, exact=True)
    for key in ("accuracy", "pseudo_accuracy")[: 1 + (infos[0]["pseudo_labels"] > 0)]:  # the secrets did change
        assert [info[key] for info in infos] != [info[key] for info in other_infos]


def test_a_paid_label_does_change_what_is_seen():
    bank = made_up_bank()
    seen, infos = seen_by("entropy", bank)
    labels = bank.pool_labels.copy()
    labels[infos[0]["queried"][0]] ^= 1
    again, _ = seen_by("entropy", dataclasses.replace(bank, pool_labels=labels))
    assert not np.array_equal(seen[3]["probabilities"], again[3]["probabilities"])


@pytest.mark.parametrize("reward", ["accuracy", "likelihood"])
def test_the_validation_rewards_read_validation_data_and_no_other_secret(reward):
    bank = made_up_bank(noise=0.5)
    seen, infos = seen_by("psp", bank, reward=reward)
    assert data_equivalence(seen, seen_by("psp", with_other_secrets(bank, infos, ["test"]), reward=reward)[0], True)
    assert seen[2] != seen_by("psp", with_other_secrets(bank, infos, ["val"]), reward=reward)[0][2]


def shown_to_plugins(bank, uses_validation):
    """All that a user's learner, reward, wrapper and rule are given in an episode, or can read; and the infos."""
    shown = []

    class Learner(apl_gym.Learner):
        def fit(self, ids, targets, weights):
            everything = np.arange(self.pool.size)
            shown.extend([ids, targets, weights, self.pool.features(everything), self.pool.views(everything)])
            self.means = targets.T @ self.pool.features(ids)

        def logits(self, features):
            return features @ self.means.T

    class Reward(apl_gym.Reward):
        def reset(self, start, rng):
            shown.append(rng.random())
            self.score(start)

        def score(self, outcome):
            assert {name for name in dir(outcome) if not name.startswith("_")} == OUTCOME  # so all of it is read here
            episode = outcome.episode
            for labelled in (outcome.answers, episode.labelled, episode.pseudo_labelled):
                shown.extend(vars(labelled).values())
            shown.extend([outcome.ms_indicator, outcome.real_gap, outcome.pseudo_gap, outcome.junk])
            shown.extend([*outcome.state.to_observation().values(), episode.logits(episode.pool.samples(np.arange(9)))])
            with contextlib.suppress(InputError):
                shown.extend([*vars(outcome.validation).values(), *vars(outcome.validation_before).values()])
            return 0

    class Wrapper(gym.ObservationWrapper):
        def observation(self, observation):
            shown.extend(observation.values())
            return observation

    class Rule(apl_gym.Rule):
        def rank(self, candidates):
            shown.extend([*candidates.state.to_observation().values(), candidates.table()])
            return range(len(candidates))

    Reward.uses_validation = uses_validation
    steps = play(apl_gym.make_env(data=bank, rounds=3, learner=Learner, reward=Reward, wrappers=[Wrapper], rules=Rule))
    return [np.asarray(each).tobytes() for each in shown], [info for _, _, info in steps[1:]]


@pytest.mark.parametrize("uses_validation", [False, True])
def test_plugins_are_shown_no_secret_but_the_validation_scores_that_a_reward_declares(uses_validation):
    bank = made_up_bank(noise=0.5)
    shown, infos = shown_to_plugins(bank, uses_validation)
    assert shown == shown_to_plugins(with_other_secrets(bank, infos, ["test"]), uses_validation)[0]
    assert (shown != shown_to_plugins(with_other_secrets(bank, infos, ["val"]), uses_validation)[0]) == uses_validation


def test_on_a_bank_sorted_by_class_ids_say_nothing_about_labels():
    env = made_up_env(query_size=120, rounds=1, self_training=False)
    labels_by_id = []
    for seed in range(60):
        obs = play(env, seed)[-1][0]
        labels_by_id.append(obs["labels"][np.argsort(obs["labelled_indices"])])
    labels = np.array(labels_by_id)
    ids = np.broadcast_to(np.arange(120), labels.shape)
    assert kruskal(*(ids[labels == label] for label in range(4))).pvalue > 0.01
    assert all(len(set(column)) == 4 for column in labels.T)
