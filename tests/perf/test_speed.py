"""The speed benchmark's baselines do the same job as ours, and its measures are right."""

import numpy as np
import pytest
import torch
from data.trees import picture
from support import made_up_bank, made_up_env

import apl_agents
from apl_agents.psp.soft_dtw import soft_dtw_path
from apl_gym.backbones.loading import load_backbone
from apl_gym.core.state import State
from apl_perf.episodes import play_episode
from apl_perf.speed import embedding
from apl_perf.speed.agents import working_memory
from apl_perf.speed.baselines import plain_soft_dtw_path, skactiveml_queries


@pytest.mark.parametrize(("name", "size"), [("entropy", 20), ("coreset", 20), ("badge", 1)])
def test_scikit_activeml_picks_the_same_rows(name, size):
    pytest.importorskip("skactiveml")
    # Only BADGE's first pick is certain.
    env = made_up_env(made_up_bank(per_class=100), query_size=size, initial_labels=3, self_training=False)
    state = State.from_observation(env.reset(seed=0)[0])
    assert set(skactiveml_queries(state)[name]()) == set(np.flatnonzero(apl_agents.make(name, env).weights(state)))


def test_the_plain_soft_dtw_finds_the_same_path():
    first, second = np.split(np.random.default_rng(0).normal(size=110), [60])
    ours = soft_dtw_path(first, second, 1.0, banded=False)
    np.testing.assert_array_equal(plain_soft_dtw_path.py_func(first, second), ours)


def test_an_episode_gives_an_accuracy_for_each_round():
    env = made_up_env()
    accuracies = play_episode(env, "herding", seed=1)
    assert (len(accuracies), accuracies[0]) == (4, env.reset(seed=1)[1]["accuracy"])


def test_working_memory_is_the_peak_of_both_libraries():
    def work():
        for _ in range(3):
            np.ones(1_000_000, np.float32)
            torch.ones(2_000_000)

    assert working_memory(work) == pytest.approx(12e6, rel=0.02)


def test_the_embedding_benchmark_gives_both_sides_the_same_number_of_vectors(tmp_path, tiny_clip, monkeypatch):
    (tiles := tmp_path / "eurosat/2750/Forest").mkdir(parents=True)
    for number in range(200):
        picture(number, (64, 64)).save(tiles / f"{number}.jpg")
    backbone, counts = load_backbone(tiny_clip), []
    encode = backbone.encode_images

    def counted(batch):
        counts[-1] += len(batch)
        return encode(batch)

    def a_second_a_vector(work, **_):
        counts.append(0)
        work()
        return counts[-1]

    monkeypatch.setattr(backbone, "encode_images", counted)
    monkeypatch.setattr(embedding, "best_time", a_second_a_vector)
    monkeypatch.setattr(embedding, "save_random_clip", lambda _: tiny_clip)
    assert [row.figure for row in embedding.embedding(tmp_path)] == [100, 100]
    assert len(set(counts[1:])) == 1
