"""What the learners make of class names that are not plain words, or mean nothing."""

import dataclasses

import numpy as np
import pytest
import torch
from support import distinct_agents, made_up_bank, made_up_env, play, unit

from apl_gym.backbones.loading import load_backbone
from apl_gym.bank.npz import load_bank
from apl_gym.core.alignment import alignment
from apl_gym.core.trust import trust_in_names
from apl_gym.data.formats import DEMO_FILES
from apl_perf.episodes import play_episode
from apl_perf.synthetic import keep_rows

DIGITS = tuple("0123456789")
quiet = pytest.mark.filterwarnings("ignore:The class names carry no meaning")


@pytest.fixture(scope="module")
def demo():
    bank = load_bank(DEMO_FILES["demo-clip"])
    return keep_rows(bank, "pool", np.arange(0, len(bank.pool), 5))


def random_text(bank, seed=0):
    """Class embeddings with the true ones' mean and spread, which say nothing of the images."""
    text = bank.text.astype(np.float32)
    return unit(text.mean(axis=0) + text.std(axis=0).mean() * np.random.default_rng(seed).normal(size=text.shape))


def last_probabilities(bank, **keywords):
    return play(made_up_env(bank, rounds=2, **keywords))[-1][0]["probabilities"]


@pytest.mark.parametrize("descriptions", [None, {"brown fox": "is quick", "lazy dog": [], "thing": [], "dog": []}])
def test_prompts_say_the_plain_words_and_keep_the_names(tiny_clip, descriptions):
    def env_of(names):
        bank = made_up_bank(dim=load_backbone(tiny_clip).dim, class_names=names)
        return made_up_env(bank, learner="coop", backbone=tiny_clip, descriptions=descriptions)

    names = ("BrownFox", "02.LazyDog", "n02085620-Thing", "dog")
    spelt, plain = env_of(names), env_of(("brown fox", "lazy dog", "thing", "dog"))
    assert spelt.learner.layout.symbols == plain.learner.layout.symbols
    assert tuple(spelt.learner.layout.class_names) == names
    weights = [env.reset(seed=0)[0]["zero_shot"] for env in (spelt, plain)]
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize("learner", ["residual", "transductive"])
def test_the_embeddings_of_digits_play_no_part(demo, learner):
    with pytest.warns(UserWarning, match="carry no meaning.*rename the classes"):
        found = [
            last_probabilities(dataclasses.replace(demo, class_names=DIGITS, text=text), learner=learner)
            for text in (demo.text, random_text(demo))
        ]
    np.testing.assert_array_equal(*found)
    assert found[0].max(axis=1).mean() > 0.3


@pytest.mark.parametrize("change", [{"template": "the digit {}."}, {"backbone": None}, {"template": None}])
def test_digits_count_if_the_template_says_so_or_the_embeddings_are_the_users_own(demo, change):
    found = last_probabilities(dataclasses.replace(demo, class_names=DIGITS, **change))
    np.testing.assert_array_equal(found, last_probabilities(demo))


@quiet
def test_a_teacher_that_knows_nothing_makes_no_pseudo_labels(demo):
    steps = play(made_up_env(dataclasses.replace(demo, class_names=DIGITS), rounds=2, ust={"check_names": False}))
    assert [info["pseudo_labels"] > 0 for _, _, info in steps] == [False, False, True]


@quiet
def test_every_agent_can_begin_without_a_zero_shot_guess():
    bank = made_up_bank(class_names=DIGITS[:4], backbone="a model", per_class=10, noise=0.1)
    for agent in distinct_agents():
        assert play_episode(made_up_env(bank, rounds=1), agent)[-1] > 0.2, agent


def test_alignment_tells_true_names_from_any_others(demo):
    assert alignment(demo.pool, demo.text) == 1
    assert alignment(demo.pool, random_text(demo)) == 0


def test_unaligned_names_must_earn_their_weight(demo):
    def after(count, text, **known):
        env = made_up_env(dataclasses.replace(demo, text=text, **known), initial_labels=count)
        env.reset(seed=0)
        labelled = env.episode.labelled
        return trust_in_names(env.episode.pool, labelled.ids, torch.eye(10)[labelled.labels.copy()]), env.learner.prior

    doubted, credited = (after(4, random_text(demo), **known) for known in ({}, {"alignment": 1.0}))
    assert all(low < high / 5 for low, high in zip(doubted, credited, strict=True))
    assert after(30, demo.text, alignment=0.0) == pytest.approx(after(30, demo.text), rel=1e-3)


def test_a_pool_that_one_class_fills_casts_no_doubt_on_the_names(demo):
    def trust(known):
        env = made_up_env(dataclasses.replace(demo, alignment=known))
        env.reset(seed=0)
        return trust_in_names(env.episode.pool, np.arange(4), torch.eye(10)[[0] * 4])

    assert trust(0.0) == trust(1.0)


@quiet
def test_coop_is_trained_as_distilled_is_where_the_names_mean_nothing(tiny_clip):
    backbone = load_backbone(tiny_clip)
    text = backbone.encode_text([f"a photo of a {name}." for name in DIGITS[:4]]).numpy()
    bank = made_up_bank(dim=backbone.dim, class_names=DIGITS[:4], text=text, backbone=backbone.name, views=0)
    coop, distilled, published = (
        last_probabilities(bank, distilled={"steps": 2}, **keywords)
        for keywords in ({"learner": "coop"}, {"learner": "distilled"}, {"learner": "coop", "prompt": {"anchor": 0}})
    )
    np.testing.assert_array_equal(coop, distilled)
    assert not np.allclose(coop, published, atol=1e-3)
