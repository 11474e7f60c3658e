import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

from apl_gym.training.partition import Partition, fit_gaussians


def two_humps(seed=0, widths=(0.3, 1.0)):
    rng = np.random.default_rng(seed)
    scores = np.concatenate([rng.normal(1, widths[0], 120), rng.normal(4, widths[1], 80)])
    return (scores - scores.min()) / np.ptp(scores)


def test_the_weighted_gaussians_are_scikit_learns_on_repeated_values():
    values = two_humps()
    repeats = np.random.default_rng(1).integers(1, 4, len(values))
    library = GaussianMixture(2, reg_covar=5e-4, tol=1e-12, means_init=[[0.1], [0.7]], max_iter=500, random_state=0)
    library.fit(np.repeat(values, repeats)[:, None])
    ours = fit_gaussians(values, repeats / 2, steps=200)
    np.testing.assert_allclose(ours, [library.weights_, library.means_[:, 0], library.covariances_[:, 0, 0]], atol=1e-5)
    np.testing.assert_allclose(ours.posterior(values), library.predict_proba(values[:, None])[:, 0], atol=1e-4)


@pytest.mark.parametrize("theta_2", [0.05, 1.0])  # either threshold is the looser
def test_a_label_is_clean_below_theta_1_or_above_theta_2(theta_2):
    values, weights = two_humps(), np.ones(200)
    shares, means, variances = fit_gaussians(values, weights)
    clean, noisy = (norm(mean, variance**0.5).pdf for mean, variance in zip(means, variances, strict=True))
    theta_1 = brentq(lambda value: clean(value) - 2 * noisy(value), *means)
    w = shares[0] * clean(values) / (shares[0] * clean(values) + shares[1] * noisy(values))
    partition = Partition(weights)
    assert partition.theta_2 == 0.5
    partition.theta_2 = theta_2
    split = partition.split(7 * values + 3)
    assert ((w > theta_2) & (values >= theta_1)).any() == (theta_2 < 1)
    np.testing.assert_array_equal(split.is_clean, (values < theta_1) | (w > theta_2))
    assert partition.theta_2 == pytest.approx((w <= theta_2).mean())


def test_scores_are_averaged_over_the_last_five_epochs():
    epochs, partition = [two_humps(seed) for seed in range(7)], Partition(np.ones(200))
    for number, scores in enumerate(epochs, 1):
        split = partition.split(number * scores)
    mean = np.mean(epochs[2:], axis=0)
    np.testing.assert_allclose(split.posterior, fit_gaussians(mean, np.ones(200)).posterior(mean), atol=1e-3)


@pytest.mark.parametrize("widths", [(0.1, 2.0), (2.0, 0.1)])
def test_a_higher_loss_never_looks_cleaner(widths):
    values = np.sort(two_humps(widths=widths))
    assert (np.diff(fit_gaussians(values, np.ones(200)).posterior(values)) > 1e-3).any()
    assert (np.diff(Partition(np.ones(200)).split(values).posterior) <= 1e-12).all()


@pytest.mark.parametrize("scores", [[0.7], [2.0, 2.0, 2.0 + 1e-9]])
def test_scores_that_do_not_differ_are_all_clean(scores):
    split = Partition(np.ones(len(scores))).split(np.array(scores))
    assert split.is_clean.all()
    assert (split.posterior == 1).all()
