"""Statistics against printed values and cases worked by hand."""

import math

import numpy as np
import pytest
from commands import made_up_results

from apl_bench.analysis import significance, stats
from apl_bench.analysis.significance import unmarked_cautions, verdict
from apl_bench.analysis.stats import group_results

# Student's sleep data. R's t.test(paired = TRUE) prints p = 0.002833, and the interval 0.7001142 to 2.4598858.
FIRST = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
SECOND = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
NOISE = np.array([0.01, -0.01, 0.02, -0.02, 0.0])


def comparison_of(finals, **more):
    [comparison] = group_results(made_up_results(finals, **more))
    return comparison


def test_the_comparison_is_students_paired_test():
    comparison = comparison_of({"random": 0.5 + FIRST / 100, "new": 0.5 + SECOND / 100})
    test = significance.compare_with_baseline(comparison, "a")["new"]
    assert test.p == pytest.approx(0.002833, abs=1e-6)
    assert test.difference == pytest.approx((0.0158, 0.007001142, 0.024598858))
    assert verdict(comparison, "a") == [
        "Better than random: new (+1.6).",
        "The winner is new, which beats every other row.",
    ]


def test_holm_steps_down_and_never_reorders():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.6, 0.7]).tolist() == [1, 1]
    assert stats.holm([]).size == 0


def test_more_rivals_make_a_finding_harder():
    finals = {"random": np.full(5, 0.5), "new": 0.522 + NOISE}  # t = 3.11, so p = 0.036
    assert significance.compare_with_baseline(comparison_of(finals), "a")["new"].sign == 1
    crowded = significance.compare_with_baseline(comparison_of(finals | {"other": 0.5 + NOISE}), "a")["new"]
    assert (crowded.sign, crowded.p) == (0, pytest.approx(2 * 0.0358, abs=1e-3))


def test_agents_that_do_not_differ_are_seldom_told_apart():
    rng, found = np.random.default_rng(0), 0
    for _ in range(100):
        luck = rng.normal(0.6, 0.03, 6)
        found += bool(
            significance.pairwise_wins(comparison_of({name: luck + rng.normal(0, 0.01, 6) for name in "abcd"}), "a")
        )
    assert found <= 9  # 5% are allowed; without the correction, about 20 would be


def test_the_area_is_the_mean_height_over_labels():
    assert stats.area(np.array([0, 10, 40]), np.array([[0.2, 0.6, 0.8]])) == pytest.approx([(4 + 21) / 40])


def test_labels_to_reach_a_goal():
    labels, goals = np.array([0.0, 10, 20]), np.full(2, 0.5)
    curves = np.array([[0.2, 0.59, 0.79], [0.2, 0.61, 0.81]])
    half = 0.127062  # t(1) = 12.7062, times a standard error of 0.01
    expected = (7.5, 10 * 0.3 / (0.4 + half), 10 + 10 * (half - 0.1) / 0.2)
    assert stats.labels_to_reach(labels, curves, goals) == pytest.approx(expected, rel=1e-5)
    assert stats.labels_to_reach(labels, curves, goals + 0.35)[::2] == (math.inf, math.inf)
    assert stats.labels_to_reach(labels, curves, goals - 0.4) == (0, 0, 0)


def test_too_few_seeds_name_no_winner_however_large_the_gap():
    comparison = comparison_of({"random": 0.2 + NOISE[:4], "new": 0.9 - NOISE[:4]})
    assert verdict(comparison, "a") == ["Too few seeds to tell: a test needs 5. No winner is named."]
    assert not significance.pairwise_wins(comparison, "a")


def test_rows_with_other_seeds_are_paired_on_those_they_share():
    luck = np.linspace(0.3, 0.7, 9)
    comparison = comparison_of({"random": luck, "new": luck[:5] + 0.1 + NOISE, "slow": [0.99]})
    test = significance.compare_with_baseline(comparison, "a")["new"]
    assert (test.seeds, test.difference.value) == (5, pytest.approx(0.1))
    assert "Too few seeds to test: slow." in verdict(comparison, "a")
    assert "winner is" not in " ".join(verdict(comparison, "a"))


def test_seeds_that_agree_exactly_are_no_certainty():
    assert stats.paired_p_value(np.zeros(5)) == 1
    assert stats.paired_p_value(np.full(5, 0.3) - 0.1) == 2 / 2**5
    assert stats.interval(np.full(5, 0.5)) == (0.5, 0.5, 0.5)


def test_copies_of_one_run_make_no_winner_however_many():
    comparison = comparison_of({"random": np.full(20, 0.5), "new": np.full(20, 0.501)})
    assert not significance.pairwise_wins(comparison, "a")
    assert verdict(comparison, "a") == [
        "Not tested against random, since neither varies with the seed: new (+0.1).",
        "No winner.",
    ]
    assert significance.pairwise_wins(comparison_of({"random": 0.5 + NOISE, "new": np.full(5, 0.6)}), "a") == {
        ("new", "random")
    }


def test_rows_that_are_scored_on_other_images_are_named():
    [comparison] = group_results(
        made_up_results({"random": [0.5]}) + made_up_results({"new": [0.6]}, evaluated_on="val")
    )
    assert "scored on the validation set (new)" in " ".join(unmarked_cautions(comparison))


def test_a_failed_run_takes_its_row_out_of_every_mean_test_and_rank():
    comparison = comparison_of({"random": 0.5 + NOISE, "fair": 0.6 - NOISE, "lucky": [0.9, 0.91, None, 0.9, 0.92, 0.9]})
    assert set(significance.compare_with_baseline(comparison, "a")) == {"fair"}
    assert significance.mean_ranks(comparison) == {"fair": 1, "random": 2}
    assert "Left out, for failed runs: lucky." in verdict(comparison, "a")


def test_an_episode_that_lacks_rounds_counts_as_failed():
    [comparison] = group_results(made_up_results({"random": [0.5, 0.6]})[:-1])
    assert list(comparison.runs["random", "a"].failures) == [1]


def test_mean_ranks_share_ties():
    first = made_up_results({"x": [0.9], "y": [0.5], "z": [0.5]})
    [comparison] = group_results(first + made_up_results({"x": [0.1], "y": [0.3], "z": [0.2]}, data="b"))
    assert significance.mean_ranks(comparison) == {"x": 2, "y": 1.75, "z": 2.25}
