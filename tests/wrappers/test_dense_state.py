import tracemalloc

import numpy as np
import pytest
from support import made_up_bank, made_up_env, play

from apl_gym.errors import InputError
from apl_gym.wrappers import DenseState, TaskSampler


def by_hand(obs):
    errors = np.eye(obs["probabilities"].shape[1])[obs["probabilities"].argmax(axis=1)] - obs["probabilities"]
    return np.array([np.outer(error, feature) for error, feature in zip(errors, obs["features"], strict=True)])


@pytest.mark.parametrize("padded", [False, True])
def test_rows_are_the_gradient_embeddings(padded):
    bare = play(made_up_env(max_candidates=50))
    dense = play(DenseState(made_up_env(max_candidates=50), padded), act=lambda _: np.ones(120))
    for (obs, reward, _), (state, same_reward, _) in zip(bare, dense, strict=True):
        expected = by_hand(obs).reshape(50, 64)
        if padded:
            rows, expected = expected, np.zeros((120, 64))
            expected[obs["indices"]] = rows
        np.testing.assert_allclose(state, expected, atol=1e-6)
        assert reward == same_reward


def test_a_smaller_task_is_filled_up_with_zeros():
    banks = [made_up_bank(), made_up_bank(n_classes=7, dim=24)]
    obs, _ = TaskSampler(banks).reset(seed=0, options={"bank": 0})
    state, _ = DenseState(TaskSampler(banks)).reset(seed=0, options={"bank": 0})
    np.testing.assert_allclose(state.reshape(-1, 7, 24), np.pad(by_hand(obs), ((0, 0), (0, 3), (0, 8))), atol=1e-6)


def test_the_limit_counts_the_rows_that_can_be_shown():
    size = 4 * 30 * 4 * 16
    assert DenseState(made_up_env(max_candidates=30), max_bytes=size).reset()[0].nbytes == size
    with pytest.raises(InputError, match=r"31 × 4 × 16 .* `max_candidates`"):
        DenseState(made_up_env(max_candidates=31), max_bytes=size)
    with pytest.raises(InputError, match=r"120 × 4 × 16 .* `pool_size`"):
        DenseState(made_up_env(max_candidates=30), padded=True, max_bytes=size)


def test_a_huge_state_is_refused_before_any_of_it_is_made():
    env = made_up_env(made_up_bank(n_classes=1000, per_class=1, dim=256, views=0))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"takes 1,024\.0 MB, and the limit is 1,000\.0 MB"):
        DenseState(env, padded=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize("keywords", [{"max_bytes": "1GB"}, {"max_bytes": float("nan")}, {"padded": "maybe"}], ids=str)
def test_bad_settings_are_refused(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        DenseState(made_up_env(), **keywords)
