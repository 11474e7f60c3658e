import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare, multinomial

from apl_gym.core.query import draw_query, ms_indicator


def test_the_ms_indicator_is_scipys_multinomial_log_probability():
    rng = np.random.default_rng(0)
    for _ in range(20):
        probabilities = rng.dirichlet(np.ones(12))
        counts = rng.multinomial(7, probabilities)
        assert ms_indicator(counts, probabilities) == pytest.approx(multinomial.logpmf(counts, 7, probabilities))


def test_a_uniform_action_on_a_pool_like_dtds_scores_about_minus_237():
    assert draw_query(np.ones(2820), 47, np.random.default_rng(0)).ms_indicator == pytest.approx(-237, abs=1.5)


def test_single_draws_follow_the_weights():
    rng, weights = np.random.default_rng(0), np.array([1.0, 0, 3, 6])
    counts = np.bincount([draw_query(weights, 1, rng).positions[0] for _ in range(2000)], minlength=4)
    assert counts[1] == 0
    assert chisquare(counts[[0, 2, 3]], [200, 600, 1200]).pvalue > 0.01


def test_duplicates_are_replaced_by_the_most_probable_but_the_indicator_sees_the_raw_counts():
    query = draw_query(np.array([1e-12, 1, 3e-12, 0, 2e-12]), 3, np.random.default_rng(0))
    assert list(query.positions) == [1, 2, 4]
    assert query.ms_indicator == pytest.approx(0, abs=1e-9)  # three draws of a certain row


def test_too_few_positive_weights_are_filled_up_uniformly():
    rng = np.random.default_rng(0)
    queries = np.array([draw_query(np.array([0.0, 0, 1, 0, 0]), 2, rng).positions for _ in range(800)])
    assert (queries[:, 0] == 2).all()
    assert chisquare(np.bincount(queries[:, 1])[[0, 1, 3, 4]]).pvalue > 0.01


def test_top_k_takes_the_heaviest():
    assert list(draw_query(np.array([1.0, 5, 2, 4]), 2, np.random.default_rng(0), "top_k").positions) == [1, 3]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.just(0.0) | st.floats(0, 1e308), min_size=1, max_size=12), st.data())
def test_any_weights_spend_exactly_the_budget_and_prefer_positive_rows(weights, data):
    weights, size = np.array(weights), data.draw(st.integers(1, len(weights)))
    query = draw_query(weights, size, np.random.default_rng(0), data.draw(st.sampled_from(["multinomial", "top_k"])))
    assert len(set(query.positions)) == len(query.positions) == size
    assert (weights[query.positions] > 0).sum() == min(size, (weights > 0).sum())
    assert -np.inf < query.ms_indicator <= 0
