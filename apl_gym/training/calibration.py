"""Bayesian logistic regression on a few features, which turns scores into probabilities that come true."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, log_expit


class Posterior(NamedTuple):
    """Laplace's approximation to the posterior of `p` coefficients."""

    mean: np.ndarray  # (p,)
    covariance: np.ndarray  # (p, p)


def fit_logistic(features: np.ndarray, outcomes: np.ndarray, *, mean: ArrayLike, spread: ArrayLike) -> Posterior:
    """Fit `features` `(m, p)` to boolean `outcomes` `(m,)`, under independent normal priors on the coefficients."""
    prior, precision, signs = np.asarray(mean, float), np.asarray(spread, float) ** -2, np.where(outcomes, 1.0, -1.0)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        margins, change = signs * (features @ coefficients), coefficients - prior
        gradient = precision * change - features.T @ (signs * expit(-margins))
        return precision @ change**2 / 2 - log_expit(margins).sum(), gradient

    def curvature(coefficients: np.ndarray) -> np.ndarray:
        chances = expit(features @ coefficients)
        return (features.T * chances * (1 - chances)) @ features + np.diag(precision)

    best = minimize(loss, prior, jac=True, hess=curvature, method="trust-exact").x
    return Posterior(best, np.linalg.inv(curvature(best)))
