import runpy

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from apl_agents.psp.alignment import align
from apl_agents.psp.soft_dtw import soft_dtw_path, soft_minimum
from apl_agents.settings import PSPSettings


def brute_force_path(first, second, smoothing=1.0, banded=False):
    """Eq. 19–21 with the whole table, whose row and column 0 are the border."""
    n, m = len(first), len(second)
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if not banded or min(0, n - m) <= i - j <= max(0, n - m):
                before = -np.array([table[i - 1, j - 1], table[i - 1, j], table[i, j - 1]]) / smoothing
                table[i, j] = (first[i - 1] - second[j - 1]) ** 2 - smoothing * np.logaddexp.reduce(before)
    path, cell = [], (n, m)
    while cell != (0, 0):
        i, j = cell
        path.append([i - 1, j - 1])
        cell = min([(i - 1, j - 1), (i - 1, j), (i, j - 1)], key=table.__getitem__)
    return path[::-1]


def test_the_soft_minimum_agrees_with_scipy():
    rng = np.random.default_rng(0)
    triples = rng.normal(size=(5000, 3)) * 10 ** rng.uniform(-3, 3, (5000, 1))
    triples[:100, 0] = triples[50:150, 2] = np.inf
    triples[-1] = 0
    found = [soft_minimum(*triple) for triple in triples]
    np.testing.assert_allclose(found, -logsumexp(-triples, axis=1), rtol=0, atol=1e-11)


@pytest.mark.parametrize("banded", [False, True])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (7, 1), (1, 7), (9, 9), (10, 9), (9, 14), (70, 61), (80, 30)])
@pytest.mark.parametrize(("spread", "smoothing"), [(0.05, 1.0), (1, 1.0), (100, 1.0), (1, 0.1)])
def test_the_path_agrees_with_brute_force(n, m, banded, spread, smoothing):
    rng = np.random.default_rng(n * m)
    first, second = spread * rng.normal(size=n), spread * rng.normal(size=m)
    assert soft_dtw_path(first, second, smoothing, banded).tolist() == brute_force_path(
        first, second, smoothing, banded
    )


@pytest.mark.parametrize("banded", [False, True])
def test_a_worked_case_skips_the_row_that_left_the_pool(banded):
    path = soft_dtw_path(np.array([0.0, 10, 11, 20]), np.array([0.0, 10, 20]), 1.0, banded)
    assert path.tolist() == [[0, 0], [1, 1], [2, 1], [3, 2]]


@pytest.mark.parametrize(("full_table_rows", "banded"), [(None, False), (30, False), (29, True)])
def test_align_agrees_with_brute_force_in_values_and_gradients(full_table_rows, banded):
    first, second = np.random.default_rng(0).normal(size=30), np.random.default_rng(1).normal(size=26)
    assert brute_force_path(first, second) != brute_force_path(first, second, banded=True)
    i, j = np.transpose(brute_force_path(first, second, banded=banded))
    values = torch.tensor(first, requires_grad=True)
    aligned = align(values, torch.tensor(second), PSPSettings(full_table_rows=full_table_rows))
    np.testing.assert_array_equal([side.detach() for side in aligned], [first[i], second[j]])
    (0.5 * (aligned[0] - aligned[1]).square().sum()).backward()
    np.testing.assert_allclose(values.grad, np.bincount(i, weights=first[i] - second[j]))


@pytest.mark.parametrize("banded", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite_raise_instead_of_walking_off_the_table(banded, bad):
    with pytest.raises(ArithmeticError, match="learning_rate"):
        soft_dtw_path(np.array([0, bad, 1, 2]), np.zeros(3), 1.0, banded)


def test_it_compiles_where_no_cache_can_be_written(monkeypatch):
    def read_only(_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", read_only)
    module = runpy.run_path(soft_minimum.py_func.__code__.co_filename)
    assert module["_log_of_1_to_3"](2.0) == pytest.approx(np.log(2))
