"""The likelihoods of group factor analysis, as functions of the linear predictor η.

The Bernoulli and the negative binomial likelihood are both proportional to exp(yη) / (1 + exp η)^b,
with b = 1 and b = y + r trials (Polson, Scott and Windle 2013). The bound of Jaakkola and Jordan
(2000) on its logarithm is κη - ωη²/2 + c, so each is fitted like a weighted Gaussian.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

type Likelihood = Literal["gaussian", "log1p_gaussian", "bernoulli", "negative_binomial"]

LOGISTIC_LIKELIHOODS = ("bernoulli", "negative_binomial")
MIN_SQUARED_PREDICTOR = 1e-12
MAX_LOG_MEAN = 50.0
"""Keeps the square of a predicted count finite."""


class ViewParameters(NamedTuple):
    """A view's posterior, as a pass needs it. The rows are the factors, then the design's terms."""

    likelihood: Likelihood
    mean: np.ndarray
    variance: np.ndarray
    noise_precision: np.ndarray
    """Of each feature; 1 under a logistic likelihood."""
    dispersion: np.ndarray
    """The negative binomial's r of each feature; unused otherwise."""
    weight: float = 1.0
    """The multiplier of the view's part of the bound: its effective fraction of the features."""

    @property
    def is_logistic(self) -> bool:
        return self.likelihood in LOGISTIC_LIKELIHOODS


def compute_logistic_terms(
    view: ViewParameters, values: np.ndarray, is_observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of trials b and κ = y - b/2. Both are 0 for a missing value."""
    trials = is_observed * (1.0 if view.likelihood == "bernoulli" else values + view.dispersion)
    return trials, values - trials / 2


def compute_logistic_weights(squared_predictor: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return ω = b tanh(ξ/2) / 2ξ at the optimal ξ² = E[η²]."""
    half_xi = np.maximum(squared_predictor, MIN_SQUARED_PREDICTOR)
    np.sqrt(half_xi, out=half_xi)
    half_xi *= 0.5
    weights = np.tanh(half_xi)
    weights /= half_xi
    weights *= trials
    weights *= 0.25
    return weights


def compute_logistic_constant(
    squared_predictor: np.ndarray, trials: np.ndarray, weights: np.ndarray
) -> float:
    """Return the sum of c = ωξ²/2 - b log(2 cosh(ξ/2))."""
    xi = np.sqrt(np.maximum(squared_predictor, MIN_SQUARED_PREDICTOR))
    log_cosh = xi / 2 + np.log1p(np.exp(-xi))
    return float(np.vdot(weights, squared_predictor) / 2 - np.vdot(trials, log_cosh))


def summarize_dispersion(
    view: ViewParameters,
    values: np.ndarray,
    is_observed: np.ndarray,
    predictor: np.ndarray,
    predictor_variance: np.ndarray,
) -> np.ndarray:
    """Return two sums whose ratio estimates 1/r from Var y = μ + μ²/r, then Σy and the count."""
    mean = view.dispersion * np.exp(np.minimum(predictor, MAX_LOG_MEAN))
    weights = is_observed / (1 + mean / view.dispersion) ** 2
    excess = (values - mean) ** 2 + predictor_variance * mean**2 - mean
    return np.sum([weights * excess, weights * mean**2, values, is_observed], axis=1)


def compute_predictions(
    view: ViewParameters, predictor: np.ndarray, predictor_variance: np.ndarray, interval: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and the central `interval` of a value whose predictor is Gaussian."""
    tail = (1 - interval) / 2
    if view.likelihood == "bernoulli":
        # The probit approximation of the logistic-normal integral (MacKay 1992).
        mean = expit(predictor / np.sqrt(1 + np.pi / 8 * predictor_variance))
        return mean, (mean > 1 - tail).astype(float), (mean > tail).astype(float)
    if view.likelihood == "negative_binomial":
        return _predict_counts(view.dispersion, predictor, predictor_variance, tail)
    variance = predictor_variance + 1 / view.noise_precision
    half_width = -ndtri(tail) * np.sqrt(variance)
    if view.likelihood == "gaussian":
        return predictor, predictor - half_width, predictor + half_width
    logs = predictor + variance / 2, predictor - half_width, predictor + half_width
    mean, lower, upper = (np.expm1(np.clip(values, 0, MAX_LOG_MEAN)) for values in logs)
    return mean, lower, upper


def _predict_counts(
    dispersion: np.ndarray, predictor: np.ndarray, predictor_variance: np.ndarray, tail: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The interval is that of the negative binomial with the predictive mean and variance.

    Each end is the count whose tail probability is nearest to `tail`.
    """
    from scipy.stats import nbinom

    variance = np.minimum(predictor_variance, MAX_LOG_MEAN)
    mean = dispersion * np.exp(np.minimum(predictor + variance / 2, MAX_LOG_MEAN))
    size = 1 / ((1 + 1 / dispersion) * np.exp(variance) - 1)
    distribution = nbinom(size, size / (size + mean))
    lower, upper = distribution.ppf(tail), distribution.isf(tail)
    lower += distribution.cdf(lower) - distribution.pmf(lower) / 2 < tail
    upper -= distribution.sf(upper) + distribution.pmf(upper) / 2 < tail
    return mean, np.minimum(lower, upper), upper


def compute_pearson_residuals(
    view: ViewParameters, values: np.ndarray, predictor: np.ndarray
) -> np.ndarray:
    """Return the residuals, divided by the standard deviation of the noise."""
    if not view.is_logistic:
        return (values - predictor) * np.sqrt(view.noise_precision)
    odds = np.exp(np.clip(predictor, -MAX_LOG_MEAN, MAX_LOG_MEAN))
    if view.likelihood == "bernoulli":
        return (values * (1 + odds) - odds) / np.sqrt(odds)
    return (values - view.dispersion * odds) / np.sqrt(view.dispersion * odds * (1 + odds))
