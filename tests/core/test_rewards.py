import dataclasses

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_bank, made_up_env, play

from apl_gym import HybridSettings, Learner, Reward
from apl_gym.core.rewards import hybrid_reward, mean_gap
from apl_gym.errors import InputError


class Contrary(Learner):
    """The opposite of zero-shot, so that the student is wrong on real labels and on the teacher's."""

    def fit(self, ids, targets, weights):
        self.features, self.labels = self.pool.features(ids).numpy(), targets.argmax(dim=1).numpy()

    def logits(self, features):
        return -self.pool.classes.zero_shot.logits(features)


def test_the_gap_by_hand():
    scores = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]])
    assert mean_gap(scores, torch.tensor([0, 2])) == pytest.approx((0 + 0.3) / 2)
    assert mean_gap(scores[:0], torch.tensor([], dtype=torch.int64)) == 0


@pytest.mark.parametrize(("indicator", "expected"), [("keep", -3.4), ("negate", 3.4), ("drop", 0.34)])
def test_the_hybrid_reward_by_hand(indicator, expected):
    assert hybrid_reward(-10, 0.2, 0.2, HybridSettings(indicator=indicator)) == pytest.approx(expected)


@pytest.mark.parametrize("gaps", ["probabilities", "cosines"])
def test_a_steps_reward_is_eq_4_on_the_query_and_the_pseudo_labels(gaps):
    bank = made_up_bank()
    env = made_up_env(bank, learner=Contrary, rounds=1, hybrid={"gaps": gaps})
    _, reward, info = play(env)[-1]
    cosines = -env.learner.features @ bank.text.T
    scores = cosines if gaps == "cosines" else softmax(bank.logit_scale * cosines, axis=1)
    shortfall = scores.max(axis=1) - scores[np.arange(len(scores)), env.learner.labels]
    real, pseudo = shortfall[:4].mean(), shortfall[4:].mean()
    assert (info["real_gap"], info["pseudo_gap"]) == pytest.approx((real, pseudo), abs=1e-5)
    assert reward == pytest.approx(info["ms_indicator"] * (real + 0.7 * pseudo), rel=1e-4)
    assert reward < -1


def test_a_one_hot_action_earns_zero_whatever_gets_labelled():
    steps = play(made_up_env(learner=Contrary), act=lambda obs: np.arange(len(obs["indices"])) == 0)
    assert steps[1][2]["real_gap"] > 0
    assert [reward for _, reward, _ in steps] == [0, 0, 0, 0]


def test_the_accuracy_reward_is_the_gain_on_validation_data():
    bank = made_up_bank(noise=0.5)
    rewards = [reward for _, reward, _ in play(made_up_env(bank, reward="accuracy"))]
    on_validation = [info["accuracy"] for _, _, info in play(made_up_env(bank, evaluate_on="val"))]
    assert any(rewards)
    assert rewards[1:] == pytest.approx(np.diff(on_validation))


def test_the_likelihood_reward_is_the_gain_in_mean_log_probability():
    bank = made_up_bank()
    logits = bank.logit_scale * bank.val @ bank.text.T
    before, after = (np.log(softmax(z, axis=1)[np.arange(120), bank.val_labels]).mean() for z in (logits, -logits))
    reward = play(made_up_env(bank, learner=Contrary, reward="likelihood"))[1][1]
    assert reward == pytest.approx(after - before, rel=1e-4)


def test_a_validation_reward_never_falls_back_on_the_test_set():
    with pytest.raises(InputError, match="accuracy reward needs `val`"):
        made_up_env(dataclasses.replace(made_up_bank(), val=None, val_labels=None), reward="accuracy")


@pytest.mark.parametrize("copy", [lambda env: env, lambda env: env.clone()])
def test_a_reward_cannot_change_the_episodes_labels_or_candidates(copy):
    class Sorts(Reward):
        def score(self, outcome):
            episode = outcome.episode
            for labelled in (outcome.answers, episode.labelled, episode.pseudo_labelled):
                for array in (labelled.ids, labelled.labels):
                    with pytest.raises(ValueError, match="read-only"):
                        array.sort()
            episode.candidates.fill(0)
            return 0

    env = made_up_env(reward=Sorts, initial_labels=4)
    env.reset(seed=0)
    env = copy(env)
    assert not env.episode.labelled.labels.flags.writeable
    obs, *_ = env.step(np.ones(120))
    assert len(set(obs["indices"])) == 112
