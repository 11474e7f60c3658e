import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score
from support import made_up_bank, made_up_env, play, unit

import apl_gym.envs.active_prompt
from apl_gym.config.learner_settings import RobustSettings, ScheduleSettings
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import DivergenceError, InputError
from apl_gym.learners.gradient import GradientLearner
from apl_gym.learners.residual import Residual
from apl_gym.training import joapr, warm_up
from apl_gym.training.losses import GCE, TrainingSet
from apl_gym.training.partition import Split

ROBUST = ["gce", "joapr", "joapr_star"]
P = np.array([[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]])  # the model's answers for three images, all labelled 0
IMAGES, ALL = torch.eye(3), torch.arange(3)
WEAK_NAMES = made_up_bank(n_classes=8, per_class=40, dim=128, noise=0.15)
BANK = replace(WEAK_NAMES, text=unit(WEAK_NAMES.text + 0.3 * WEAK_NAMES.val.reshape(8, 40, -1).mean(axis=1)))


def model(features):
    return features @ torch.tensor(np.log(P)).float()


def training_set(**changes):
    parts = {"targets": torch.eye(2)[[0, 0, 0]], "weights": torch.tensor([1, 1, 0.5]), "pool_mean": torch.zeros(3)}
    return replace(
        TrainingSet(features=IMAGES, inputs=IMAGES, views=None, zero_shot=model, epochs=10, **parts), **changes
    )


def objective(kind, views=None, **settings):
    return kind(training_set(views=views), RobustSettings(**settings), np.random.default_rng(0))


def test_gce_and_the_warm_up_losses_by_hand():
    gce = np.average((1 - P[:, 0] ** 0.5) / 0.5, weights=[2, 2, 1])
    penalised = np.average(-np.log(P[:, 0]) - 0.3 * entropy(P, axis=1), weights=[2, 2, 1])
    for built, expected in (
        (objective(GCE, q=0.5), gce),
        (objective(joapr.JoAPR, q=0.5), gce),
        (objective(joapr.JoAPR, warm_up_loss="penalised", entropy_weight=0.3), penalised),
    ):
        assert float(built.loss(model, IMAGES, ALL)) == pytest.approx(expected, rel=1e-5)


def test_only_joapr_adds_the_entropy_to_its_scores():
    log_p, plain = model(IMAGES), -np.log(P[:, 0])
    np.testing.assert_allclose(objective(joapr.JoAPR).score(log_p), plain + entropy(P, axis=1), rtol=1e-5)
    np.testing.assert_allclose(objective(joapr.JoAPRStar).score(log_p), plain, rtol=1e-5)


@pytest.mark.parametrize(("equal_parts", "weights"), [(False, [0.4, 0.4, 0.2]), (True, [0.25, 0.25, 0.5])])
@pytest.mark.parametrize("with_views", [False, True])
def test_two_epochs_of_retraining_by_hand(equal_parts, weights, with_views, monkeypatch):
    split = Split(np.array([1, 0.5, 0.2]), np.array([True, True, False]))
    monkeypatch.setattr(joapr.Partition, "split", lambda *_: split)
    views = IMAGES[torch.tensor([[0, 1], [1, 2], [2, 2]])] if with_views else None
    guesses = np.array([0.6, 0.25, 0.1]) if with_views else P[:, 0]
    built = objective(joapr.JoAPR, views, warm_up=0, mixup=0, prior_weight=2, equal_parts=equal_parts)
    for epoch, trust in enumerate([np.array([1, 0.5, 0]), np.array([0.8, 0.2, 0])]):  # ω = w, and then w·p(y|x)
        built.begin_epoch(epoch, model)
        blend = trust + (1 - trust) * guesses
        target = blend**2 / (blend**2 + (1 - blend) ** 2)
        fit = -(target * np.log(P[:, 0]) + (1 - target) * np.log(P[:, 1])) @ weights
        expected = fit + 2 * entropy([0.5, 0.5], weights @ P)
        assert float(built.loss(model, IMAGES, ALL)) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(built.clean_probabilities(), [1, 0.7, 0.28], rtol=1e-5)


def test_on_food101n_the_entropy_takes_the_priors_place():
    def loss(**settings):
        (built := objective(joapr.JoAPR, warm_up=0, mixup=0, **settings)).begin_epoch(0, model)
        return float(built.loss(model, IMAGES, ALL))

    added = loss(regulariser="entropy", prior_weight=2) - loss(prior_weight=0)
    assert added == pytest.approx(-2 * entropy(P, axis=1) @ [0.4, 0.4, 0.2], rel=1e-5)


@pytest.mark.parametrize("clean", [0.0, 1.0])
def test_an_empty_part_leaves_all_the_weight_to_the_other(clean):
    assert joapr.equal_parts(torch.tensor([1.0, 3.0]), torch.full((2,), clean)).tolist() == [0.25, 0.75]


def test_mixup_blends_images_and_targets_alike_and_keeps_the_larger_share():
    images, targets = joapr.mix_up((torch.eye(9), 3 * torch.eye(9)), 4.0, np.random.default_rng(0))
    share = np.random.default_rng(0).beta(4, 4)
    torch.testing.assert_close(targets, 3 * images)
    assert float(images.diagonal().min()) == pytest.approx(max(share, 1 - share))
    torch.testing.assert_close(images.sum(dim=0), torch.ones(9))


def test_the_warm_up_ends_when_the_model_fits_as_many_labels_as_look_clean():
    ranks = torch.tensor([[4.0, 3, 2, 1]]).expand(6, 4)  # two of the three wrong classes are in the lower half
    six = {"features": ranks, "weights": torch.ones(6), "pool_mean": torch.zeros(4), "zero_shot": lambda each: each}
    mixed = training_set(targets=torch.eye(4)[[0, 0, 0, 1, 2, 3]], **six)
    assert warm_up.estimate_clean_share(mixed).share == pytest.approx(0.5)
    half_fitted, two_thirds_fitted = ranks, torch.eye(4)[[0, 0, 0, 1, 0, 0]]  # the goal is 1.4 · 0.5 − 0.15
    automatic, fixed = warm_up.WarmUp(mixed, "auto"), warm_up.WarmUp(mixed, 50)
    assert automatic.is_over(0, two_thirds_fitted)
    assert [automatic.is_over(epoch, half_fitted) for epoch in (4, 5)] == [False, True]
    assert [fixed.is_over(epoch, half_fitted) for epoch in (8, 9)] == [False, True]


def few_shot(training, rate, noise="symmetric", shots=12, residual=(), bank=BANK, **keywords):
    """The accuracy, which labels are right, and the learner's view of that."""
    residual = {"by_gradient": True, "learning_rate": 0.02, "steps": 24, **dict(residual)}
    env = made_up_env(
        bank, training=training, noise=noise, noise_rate=rate, shots=shots, rounds=0, residual=residual, **keywords
    )
    accuracy = env.reset(seed=0)[1]["accuracy"]
    return accuracy, BANK.pool_labels[env.labelled_rows] == env.episode.labelled.labels, env.learner.clean_probabilities


def test_the_gradient_trained_residual_takes_adams_first_step_on_the_residual_model():
    env = made_up_env(residual={"by_gradient": True, "steps": 1, "learning_rate": 0.01})
    features, targets = env.reset(seed=0)[0]["features"][:5], np.eye(4)[[0, 1, 2, 3, 0]]
    env.learner.fit(np.arange(5), torch.tensor(targets).float(), torch.ones(5))
    inputs, prior = unit(features - env.bank.pool.mean(axis=0)), 0.3 * softmax(20 * features @ env.bank.text.T, axis=1)
    step = -0.01 * np.sign(inputs.T @ (softmax(15 * prior, axis=1) - targets))
    for classifier in (env.learner, env.learner.head()):
        np.testing.assert_allclose(classifier.logits(torch.tensor(features)), 15 * (prior + inputs @ step), atol=1e-3)


@pytest.mark.parametrize("training", ["joapr", "joapr_star"])
@pytest.mark.parametrize("schedule", [{}, {"schedule": "paper", "epochs": 16}], ids=["fast", "paper"])
def test_joapr_wins_back_half_of_what_wrong_labels_cost_and_finds_them(training, schedule):
    clean, plain = (few_shot("plain", rate, residual=schedule)[0] for rate in (0, 0.5))
    accuracy, is_right, probabilities = few_shot(training, 0.5, residual=schedule)
    assert plain < clean - 0.15
    assert accuracy > (clean + plain) / 2
    assert roc_auc_score(is_right, probabilities) > 0.9


@pytest.mark.filterwarnings("error")
def test_clean_labels_are_kept():
    accuracy, _, probabilities = few_shot("joapr", 0)
    assert accuracy >= few_shot("plain", 0)[0] - 0.01
    assert probabilities.mean() > 0.9


@pytest.mark.parametrize(("noise", "rate"), [("symmetric", 0.75), ("symmetric", 1), ("pair", 0.75)])
def test_where_nearly_all_labels_are_wrong_it_does_not_fall_below_zero_shot(noise, rate):
    zero_shot = ((BANK.test @ BANK.text.T).argmax(axis=1) == BANK.test_labels).mean()
    accuracy, _, probabilities = few_shot("joapr", rate, noise)
    assert few_shot("plain", rate, noise)[0] < zero_shot - 0.1
    assert accuracy > zero_shot - 0.03
    assert probabilities.mean() < 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("training", ["joapr", "joapr_star"])
@pytest.mark.parametrize("rate", [0, 0.25])
def test_where_the_names_mean_nothing_it_goes_by_the_labels(training, rate):
    bank = replace(BANK, text=np.roll(BANK.text, 1, axis=0))
    accuracy, is_right, probabilities = few_shot(training, rate, bank=bank)
    assert accuracy >= few_shot("plain", rate, bank=bank)[0] - 0.01
    assert probabilities[is_right].mean() > 0.9


@pytest.mark.filterwarnings("ignore:These rows of the pool")
@pytest.mark.parametrize(
    ("name", "noise", "seeds"), [("eurosat-20pct", "symmetric", range(10)), ("clip/pets", "pair", [0])]
)
def test_with_three_labels_in_four_wrong_no_seed_ends_below_zero_shot(shared_data, name, noise, seeds):
    keywords = {"training": "joapr", "noise": noise, "noise_rate": 0.75, "shots": 16, "rounds": 0}
    env = made_up_env(shared_data / f"{name}.npz", evaluate_on="val", **keywords)
    zero_shot = ((env.bank.val @ env.bank.text.T).argmax(axis=1) == env.bank.val_labels).mean()
    assert min(env.reset(seed=seed)[1]["accuracy"] for seed in seeds) > zero_shot - 0.03


def test_a_fixed_warm_up_is_the_papers_algorithm_without_an_anchor():
    rows = np.arange(0, 320, 4)
    parts = {"features": torch.tensor(BANK.pool[rows]), "weights": torch.ones(80), "pool_mean": torch.zeros(128)}
    targets, text = torch.eye(8)[np.random.default_rng(0).integers(8, size=80)], torch.tensor(BANK.text)
    guessed = training_set(targets=targets, zero_shot=lambda features: 20 * features @ text.T, **parts)
    assert [warm_up.WarmUp(guessed, setting).zero_shot_share for setting in ("auto", 1)] == [0.5, 0]


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("ids", [[0], [0, 0], [0, 1], [0, 1, 2, 3]], ids=str)
def test_the_fewest_examples_give_a_classifier_and_probabilities(preset, ids):
    env = made_up_env(training="joapr", preset=preset, residual={"steps": 6, "epochs": 6})
    features = torch.tensor(env.reset(seed=0)[0]["features"])
    env.learner.fit(np.array(ids), torch.eye(4)[ids], torch.ones(len(ids)))
    probabilities = env.learner.clean_probabilities
    assert env.learner.logits(features).isfinite().all()
    assert probabilities.shape == (len(ids),)
    assert ((probabilities >= 0) & (probabilities <= 1)).all()


def test_in_the_active_loop_real_labels_come_first_and_an_episode_repeats():
    residual = {"learning_rate": 0.02, "steps": 12}
    env = made_up_env(BANK, training="joapr", noise_rate=0.3, query_size=24, rounds=2, residual=residual)
    observation, _, info = play(env)[-1]
    probabilities = env.learner.clean_probabilities
    assert len(probabilities) == 48 + info["pseudo_labels"] > 48
    assert roc_auc_score(BANK.pool_labels[env.labelled_rows] == observation["labels"], probabilities[:48]) > 0.85
    env.reset(seed=1)
    assert not len(env.learner.clean_probabilities)
    np.testing.assert_array_equal(play(env)[-1][0]["probabilities"], observation["probabilities"])


class Probe(GradientLearner):
    settings = ScheduleSettings(steps=24, learning_rate=0.02)

    def fit(self, ids, targets, weights):
        self.weights = self.pool.classes.text.clone()
        self.descend([self.weights], lambda: self.logits, ids, targets, weights)

    def logits(self, features):
        return 20 * features @ self.weights.T


def test_a_users_gradient_learner_is_trained_by_joapr_too():
    _, is_right, probabilities = few_shot("joapr", 0.5, learner=Probe)
    assert roc_auc_score(is_right, probabilities) > 0.85
    assert few_shot("gce", 0.5, learner=Probe)[2] is None


def test_a_model_that_has_run_off_is_reported():
    with pytest.raises(DivergenceError, match="learning rate"):
        objective(joapr.JoAPR).begin_epoch(0, lambda features: math.nan * model(features))


@pytest.mark.parametrize("learner", ["transductive", "distilled", "upl", Residual])
def test_other_learners_refuse_before_anything_is_embedded(learner, monkeypatch):
    monkeypatch.setattr(apl_gym.envs.active_prompt, "embed_data", lambda *_: pytest.fail("images were embedded"))
    with pytest.raises(InputError, match="training='gce' needs a learner that takes gradient steps"):
        made_up_env(learner=learner, training="gce")


def test_joapr_brings_more_steps_and_the_preset_the_published_warm_up():
    assert [resolve_settings(training=training).prompt.steps for training in ("plain", *ROBUST)] == [10, 10, 30, 30]
    assert resolve_settings(training="joapr", prompt={"steps": 3}).prompt.steps == 3
    assert resolve_settings(preset="paper").robust == RobustSettings(
        warm_up=1, warm_up_loss="penalised", equal_parts=True
    )
