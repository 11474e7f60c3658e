import dataclasses
import sys

import gymnasium as gym
import matplotlib
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from matplotlib.axes import Axes
from scipy.spatial.distance import cdist
from support import bank_with_junk, made_up_bank, made_up_env, play, unit

from apl_gym.envs import rendering


@pytest.fixture(scope="module")
def env():
    return made_up_env(render_mode="rgb_array")


def last_frame(env, seed=0):
    play(env, seed)
    return env.render()


def test_it_passes_the_checker_and_collects_frames():
    env = gym.make("APL-Custom-v0", data=made_up_bank(), learner="residual", rounds=2, render_mode="rgb_array_list")
    play(env)
    frames = env.render()
    assert [(frame.shape, frame.dtype) for frame in frames] == [((720, 960, 3), np.uint8)] * 3
    assert len({frame.tobytes() for frame in frames}) == 3
    check_env(env.unwrapped)


def test_drawing_disturbs_neither_the_episode_nor_pyplot(env, monkeypatch):
    def draw_and_act(obs):
        env.render()
        return np.ones(120)

    monkeypatch.delitem(sys.modules, "matplotlib.pyplot", raising=False)
    assert data_equivalence(play(env, act=draw_and_act), play(made_up_env()), exact=True)
    assert "matplotlib.pyplot" not in sys.modules


def test_only_paid_labels_change_the_picture(env):
    frame, bank = last_frame(env), env.bank
    labels = (bank.pool_labels + 1) % 4
    labels[env.labelled_rows] = bank.pool_labels[env.labelled_rows]
    secrets = dataclasses.replace(bank, pool_labels=labels, test=-bank.test, val=-bank.val)
    np.testing.assert_array_equal(last_frame(made_up_env(secrets, render_mode="rgb_array")), frame)
    labels[env.labelled_rows[-1]] ^= 1
    assert not np.array_equal(last_frame(made_up_env(secrets, render_mode="rgb_array")), frame)


def test_each_kind_of_mark_is_at_its_rows_place_in_its_classs_colour(env, monkeypatch):
    calls, scatter = [], Axes.scatter

    def spy(axes, x, y, c, **style):
        calls.append((np.column_stack([x, y]), c))
        return scatter(axes, x, y, c=c, **style)

    monkeypatch.setattr(Axes, "scatter", spy)
    frame, episode = last_frame(env), env.episode
    (backdrop, _), pseudo, labelled, query = calls[:4]
    assert len(backdrop) == 120
    colours = rendering.class_colours(4)
    for (places, drawn), some in ((pseudo, episode.pseudo_labelled), (labelled, episode.labelled)):
        np.testing.assert_array_equal(drawn, colours[some.labels])
        assert cdist(places, backdrop).min(axis=1).max() < 0.01
    np.testing.assert_allclose(query[0], labelled[0][-4:], atol=0.01)
    x, y = query[0][-1].round().astype(int)
    np.testing.assert_allclose(frame[720 - y, x], 255 * colours[episode.labelled.labels[-1]], atol=1)


def test_the_map_is_the_same_in_every_round_and_episode(env):
    play(env, seed=1)
    env.render()
    other = made_up_env()
    other.reset(seed=2)
    np.testing.assert_array_equal(*(rendering.projection_of(e.episode.pool).backdrop for e in (env, other)))


def test_rows_beyond_the_sample_land_in_their_own_cluster(monkeypatch):
    monkeypatch.setattr(rendering, "ANCHORS", 150)
    monkeypatch.setattr(rendering, "BACKDROP", 300)
    env = made_up_env(bank := made_up_bank(n_classes=12, per_class=50, noise=0.1, views=0))
    env.reset(seed=0)
    made = rendering.projection_of(env.episode.pool)
    places = made.place(bank.pool)
    centres = np.median(places.reshape(12, 50, 2), axis=1)
    assert (cdist(places, centres).argmin(axis=1) == bank.pool_labels).mean() > 0.97
    assert len(made.backdrop) == 300
    assert np.abs(places - 0.5).max() <= 0.5 + 1e-6


@pytest.mark.parametrize("count", [4, 24])
def test_class_names_stay_text(count, monkeypatch):
    names = tuple(rf"$\nope{{{number}$ 5%" for number in range(count))
    env = made_up_env(made_up_bank(count, 2, class_names=names), render_mode="rgb_array", rounds=1)
    texts, write = [], Axes.text
    monkeypatch.setattr(Axes, "text", lambda *args, **style: texts.append(args[3]) or write(*args, **style))
    with matplotlib.rc_context({"text.usetex": True}):
        last_frame(env)
    assert {names[label] for label in env.episode.labelled.labels} <= set(texts)


@pytest.mark.parametrize(
    "changes",
    [
        {"pool": unit(np.ones((1, 16))), "pool_labels": np.array([1])},
        {"pool": unit(np.ones((12, 16)))},
        {"dim": 1},
    ],
    ids=["one row", "equal rows", "one dimension"],
)
@pytest.mark.filterwarnings("ignore:These rows of the", "error::RuntimeWarning")
def test_a_pool_with_nothing_to_lay_out_is_drawn(changes):
    env = made_up_env(made_up_bank(per_class=3, views=0, **changes), render_mode="rgb_array")
    assert last_frame(env).std() > 0
    assert np.isfinite(rendering.projection_of(env.episode.pool).backdrop).all()


@pytest.mark.parametrize("count", [2, 20, 21, 200])
def test_no_two_classes_share_a_colour(count):
    assert len(np.unique((255 * rendering.class_colours(count)).round(), axis=0)) == count


def test_known_junk_is_drawn_in_ink_and_counted(monkeypatch):
    env = made_up_env(bank_with_junk(), query_size=12, rounds=1, render_mode="rgb_array")
    marks, texts, scatter, text = [], [], Axes.scatter, Axes.text
    monkeypatch.setattr(Axes, "scatter", lambda axes, x, y, **style: marks.append((x, style)) or scatter(axes, x, y))
    monkeypatch.setattr(Axes, "text", lambda axes, x, y, words, **_: texts.append(words) or text(axes, x, y, words))
    last_frame(env)
    count = len(env.episode.junk)
    places, style = next(mark for mark in marks if mark[1].get("marker") == "s")
    assert len(places) == count > 0
    assert style["c"].max() < 0.2
    assert {f"{count} junk", f"{12 - count} labels", "108 unlabelled"} <= set(texts)
