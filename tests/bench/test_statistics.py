"""Statistics against printed values, cases worked by hand, other implementations and simulations."""

import math

import numpy as np
import pytest
import scipy.stats

from apl_bench.analysis import stats
from apl_bench.analysis.ranking import Ranking

# Student's sleep data. R's t.test(paired = TRUE) prints p = 0.002833, and the interval 0.7001142 to 2.4598858.
FIRST = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
SECOND = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
NOISE = np.array([0.01, -0.01, 0.02, -0.02, 0.0])


def test_the_comparison_is_students_paired_test():
    test = Ranking({"old": FIRST, "new": SECOND}).test("new", "old")
    assert test.p == pytest.approx(0.002833, abs=1e-6)
    assert test.difference == pytest.approx((1.58, 0.7001142, 2.4598858))


def test_holm_steps_down_and_never_reorders():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.6, 0.7]).tolist() == [1, 1]
    assert stats.holm([]).size == 0


def test_more_rivals_make_a_finding_harder_and_its_interval_wider():
    scores = {"random": np.full(5, 0.5), "new": 0.522 + NOISE}  # t = 3.11, so p = 0.036
    assert Ranking(scores).beats("new", "random")
    crowded = Ranking(scores | {"other": 0.5 - NOISE}).test("new", "random")
    assert (crowded.sign, crowded.p) == (0, pytest.approx(3 * 0.0358, abs=1e-3))
    expected = scipy.stats.ttest_rel(scores["new"], scores["random"]).confidence_interval(1 - 0.05 / 3)
    assert crowded.difference[1:] == pytest.approx(tuple(expected))


def test_agents_that_do_not_differ_are_seldom_told_apart():
    rng, found = np.random.default_rng(0), 0
    for _ in range(400):
        ranking = Ranking(dict(zip("abcd", rng.normal(0.6, 0.03, 6) + rng.normal(0, 0.01, (4, 6)), strict=True)))
        found += any(ranking.beats(one, other) for one in "abcd" for other in "abcd")
    assert 5 <= found <= 28  # 5% are allowed; without the correction, about 80 would be


def test_seeds_that_agree_exactly_are_no_certainty():
    assert stats.paired_p_value(np.zeros(5)) == 1
    assert stats.paired_p_value(np.full(5, 0.3) - 0.1) == scipy.stats.binomtest(0, 5).pvalue
    assert stats.paired_interval(np.full(5, 0.25), 0.05) == (0.25, -math.inf, math.inf)
    assert stats.paired_interval(np.full(6, 0.25), 0.05) == (0.25, 0.25, 0.25)
    assert stats.seeds_needed(np.full(5, 0.25), 0.05) == 6


def test_the_area_is_the_mean_height_over_labels():
    assert stats.area(np.array([0, 10, 40]), np.array([[0.2, 0.6, 0.8]])) == pytest.approx([(4 + 21) / 40])


def test_labels_to_reach_a_goal():
    labels, goals = np.array([0.0, 10, 20]), np.full(2, 0.5)
    curves = np.array([[0.2, 0.59, 0.79], [0.2, 0.61, 0.81]])
    half = 0.127062  # t(1) = 12.7062, times a standard error of 0.01
    assert stats.labels_to_reach(labels, curves, goals, 0.05)[::2] == pytest.approx(
        (7.5, 10 + 10 * (half - 0.1) / 0.2), rel=1e-5
    )
    assert stats.labels_to_reach(labels, curves, goals + 0.35, 0.05)[::2] == (math.inf, math.inf)
    assert stats.labels_to_reach(labels, curves, goals - 0.4, None)[0] == 0
    assert stats.labels_to_reach(labels, np.array([[0.6, 0.4, 0.6]]), goals[:1], None)[0] == pytest.approx(15)


def test_mean_ranks_share_ties():
    assert stats.mean_ranks(np.array([[0.9, 0.1], [0.5, 0.3], [0.5, 0.2]])).tolist() == [2, 1.75, 2.25]


def test_the_seeds_needed_are_those_of_the_textbook_and_do_find_the_gap():
    unit = NOISE / NOISE.std(ddof=1)
    # R's power.t.test(delta, power = 0.8, type = "paired") gives 33.4 for 0.5, and 198.2 for 0.2.
    assert [stats.seeds_needed(unit + gap, 0.05) for gap in (0.5, -0.2, 0.05, 0)] == [34, 199, math.inf, math.inf]
    ranking = Ranking({"a": unit + 0.8, "b": np.zeros(5), "c": -unit})
    seeds = 5 + ranking.seeds_to_settle("a", "b")
    p = scipy.stats.ttest_1samp(np.random.default_rng(0).normal(0.8, 1, (4000, seeds)), 0, axis=1).pvalue
    assert (p < 0.05 / 3).mean() == pytest.approx(0.81, abs=0.03)


def test_the_aggregates_by_hand():
    one, other = np.array([[1.0, 2, 3, 40], [5, 6, 7, -9]]), np.array([[0.0, 2, 2, 9], [9, 9, 9, 9]])
    assert stats.interquartile_mean(one).value == (2 + 3 + 5 + 6) / 4
    assert stats.probability_of_improvement(one, other).value == ((1 + 2 + 3 + 4) / 16 + 0) / 2
    assert math.isnan(stats.interquartile_mean(one).low)  # four seeds


def test_the_bootstrap_agrees_with_scipys():
    rng = np.random.default_rng(0)
    one = rng.normal([[0.6], [0.62], [0.66]], 0.03, (3, 12))
    other = 0.5 * one + rng.normal(0.3, 0.02, (3, 12))
    level = 1 - 2 * scipy.stats.norm.cdf(math.sqrt(12 / 11) * scipy.stats.t.ppf(0.025, 11))

    def interval(statistic):  # scipy resamples each set's seeds by themselves
        found = scipy.stats.bootstrap(
            [np.arange(12)] * 3, statistic, n_resamples=4000, confidence_level=level, method="percentile", rng=rng
        )
        return tuple(found.confidence_interval)

    def middle(*seeds, axis):
        return np.sort(np.concatenate([one[n][each] for n, each in enumerate(seeds)], -1))[..., 9:27].mean(-1)

    def chance(*seeds, axis):
        tests = (scipy.stats.mannwhitneyu(one[n][each], other[n][each], axis=-1) for n, each in enumerate(seeds))
        return np.mean([test.statistic / 144 for test in tests], axis=0)

    assert stats.interquartile_mean(one)[1:] == pytest.approx(interval(middle), abs=0.001)
    assert stats.probability_of_improvement(one, other)[1:] == pytest.approx(interval(chance), abs=0.012)
