"""A view's variational posterior, its coordinate updates, and its part of the bound.

A loading is 0 with probability 1 - θ and N(0, v) otherwise (Titsias and Lázaro-Gredilla 2011), with
θ and v fitted for each view and factor. A factor is active in a view only if its log Bayes factor
against all loadings being 0 exceeds log n, the BIC penalty of those two parameters. All priors are
relative to the variance of the feature.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.bayesian.gfa_factors import ViewStatistics
from daskdep_workers.kernels.bayesian.gfa_likelihoods import ViewParameters

MIN_NOISE_FRACTION = 1e-6
"""Of a feature's variance. Duplicated features would otherwise have no noise."""
MAX_SLAB_PROBABILITY = 0.99
"""EM cannot leave θ = 1, which stands for the Gaussian prior of the first stage."""
MIN_SLAB_COUNT = 0.5
SLAB_PROBABILITY_STEPS = 3
MAX_EXPONENT = 100.0


class ViewConstants(NamedTuple):
    """What the updates need of a view's values. Variances are on the scale of the predictor."""

    counts: np.ndarray
    """The number of observed values of each feature."""
    squares: np.ndarray
    """Their sums of squares."""
    variances: np.ndarray
    coefficient_means: np.ndarray
    """The prior mean of the design's coefficients, as (terms, features)."""
    coefficient_variances: np.ndarray
    """Their prior variance, for each feature."""


class SlabPrior(NamedTuple):
    """θ and v of each factor. They are fitted while it is inactive too, so it can become active."""

    probability: np.ndarray
    variance: np.ndarray
    is_allowed: np.ndarray


class ViewPosterior(NamedTuple):
    parameters: ViewParameters
    prior: SlabPrior
    inclusion: np.ndarray
    """The posterior probability that a loading is not 0, as (factors, features)."""
    divergences: np.ndarray
    """Each regressor's Kullback-Leibler divergence from its prior, plus its penalty."""
    noise_rate: float
    """The rate of the exponential prior of the noise precisions."""

    @property
    def is_active(self) -> np.ndarray:
        return self.inclusion.any(axis=1)


class ViewUpdate(NamedTuple):
    view: ViewPosterior
    bound: float
    slope: np.ndarray
    """The derivative of a loading's negative log evidence by its least-squares estimate."""
    curvature: np.ndarray
    """An upper bound on the second derivative, which holds the inclusion probability fixed."""


class _Column(NamedTuple):
    """One factor's loadings, as the posterior of a normal means problem."""

    inclusion: np.ndarray
    slab_mean: np.ndarray
    slab_variance: np.ndarray
    probability: float
    log_evidence: float


def _fit_column(
    linear: np.ndarray, precision: np.ndarray, probability: float, variance: np.ndarray
) -> _Column:
    """Update θ and the posterior, for the log-likelihood `linear` w - `precision` w²/2."""
    slab_variance = 1 / (1 / variance + precision)
    slab_mean = slab_variance * linear
    exponents = slab_mean * linear / 2
    if probability == 1:
        log_evidence = exponents.sum() + np.log(slab_variance / variance).sum() / 2
        return _Column(np.ones(len(linear)), slab_mean, slab_variance, probability, log_evidence)
    # A loading's Bayes factor is `slab` / `spike`, which are scaled so that neither overflows.
    slab, spike = np.sqrt(slab_variance / variance), np.exp(-np.minimum(exponents, MAX_EXPONENT))
    inverse_ratios = spike / slab
    for _ in range(SLAB_PROBABILITY_STEPS):
        odds = probability / (1 - probability)
        expected_count = (odds / (odds + inverse_ratios)).sum()
        probability = min(max(expected_count, MIN_SLAB_COUNT) / len(linear), MAX_SLAB_PROBABILITY)
    slab *= probability
    marginals = slab + (1 - probability) * spike
    log_evidence = exponents.sum() + np.log(marginals).sum()
    return _Column(slab / marginals, slab_mean, slab_variance, probability, log_evidence)


def _multiply_gram(gram_row: np.ndarray, mean: np.ndarray) -> np.ndarray:
    if gram_row.shape[1] == 1:
        return gram_row[:, 0] @ mean
    return np.einsum("jd,jd->d", gram_row, mean)


def update_view(
    view: ViewPosterior, statistics: ViewStatistics, constants: ViewConstants, *, activates: bool
) -> ViewUpdate:
    """Maximize the bound over each regressor's weights in turn, and then over the noise.

    Inactive factors are skipped unless it `activates`.
    """
    noise_precision, factor_count = view.parameters.noise_precision, len(view.inclusion)
    mean, variance = view.parameters.mean.copy(), np.zeros_like(view.parameters.mean)
    prior = SlabPrior._make(map(np.copy, view.prior))
    inclusion, slope = np.zeros((2, *view.inclusion.shape))
    precisions = noise_precision * statistics.gram.diagonal().T
    curvature, divergences = precisions[:factor_count].copy(), np.zeros(len(mean))
    penalty = np.log(constants.counts.max()) / view.parameters.weight
    is_fitted = prior.is_allowed & (activates | view.is_active)
    for index in [*range(factor_count, len(mean)), *range(factor_count)]:
        precision, mean[index] = precisions[index], 0
        linear = statistics.cross[index] - _multiply_gram(statistics.gram[index], mean)
        linear *= noise_precision
        if index >= factor_count:
            mean[index], variance[index], divergences[index] = _fit_coefficients(
                linear, precision, constants, index - factor_count
            )
            continue
        slope[index] = linear
        if not is_fitted[index]:
            continue
        slab_variance = prior.variance[index] * constants.variances
        column = _fit_column(linear, precision, prior.probability[index], slab_variance)
        squares = column.inclusion * (column.slab_mean**2 + column.slab_variance)
        # A slab that is narrower than the standard error cannot be told from the spike.
        min_variance = len(precision) / (precision @ constants.variances)
        if column.log_evidence > penalty:
            inclusion[index], mean[index] = column.inclusion, column.inclusion * column.slab_mean
            variance[index] = squares - mean[index] ** 2
            expected_log_likelihood = linear @ mean[index] - precision @ squares / 2
            divergences[index] = expected_log_likelihood - column.log_evidence + penalty
            slope[index] -= precision * mean[index]
            curvature[index] *= 1 - precision * column.inclusion * column.slab_variance
            min_variance = min(min_variance, prior.variance[index])
        prior.probability[index] = column.probability
        relative_squares = (squares / constants.variances).sum()
        prior.variance[index] = max(relative_squares / column.inclusion.sum(), min_variance)
    parameters = view.parameters._replace(mean=mean, variance=np.maximum(variance, 0))
    view = ViewPosterior(parameters, prior, inclusion, divergences, view.noise_rate)
    explained_squares = _compute_explained_squares(parameters, statistics)
    view = _update_noise(view, explained_squares, constants)
    bound = _compute_bound(view, explained_squares, statistics, constants)
    return ViewUpdate(view, bound, slope, curvature)


def _fit_coefficients(
    linear: np.ndarray, precision: np.ndarray, constants: ViewConstants, term: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the posterior means and variances of one term's coefficients, and the divergence."""
    prior_mean, prior_variance = constants.coefficient_means[term], constants.coefficient_variances
    variance = 1 / (precision + 1 / prior_variance)
    mean, ratio = variance * (linear + prior_mean / prior_variance), variance / prior_variance
    divergences = (mean - prior_mean) ** 2 / prior_variance + ratio - 1 - np.log(ratio)
    return mean, variance, divergences.sum() / 2


def _compute_explained_squares(
    parameters: ViewParameters, statistics: ViewStatistics
) -> np.ndarray:
    """Return 2 E[w]·b - E[w·Aw] of each feature."""
    mean, gram = parameters.mean, statistics.gram
    fitted = gram[..., 0] @ mean if gram.shape[2] == 1 else np.einsum("ijd,jd->id", gram, mean)
    terms = mean * (2 * statistics.cross - fitted) - gram.diagonal().T * parameters.variance
    return terms.sum(axis=0)


def _update_noise(
    view: ViewPosterior, explained_squares: np.ndarray, constants: ViewConstants
) -> ViewPosterior:
    if view.parameters.is_logistic:
        return view
    residual_squares = constants.squares - explained_squares
    variance = (residual_squares + 2 * view.noise_rate * constants.variances) / (
        constants.counts + 2
    )
    precision = 1 / np.maximum(variance, MIN_NOISE_FRACTION * constants.variances)
    parameters = view.parameters._replace(noise_precision=precision)
    return view._replace(
        parameters=parameters, noise_rate=1 / np.mean(precision * constants.variances)
    )


def compute_view_bound(
    view: ViewPosterior, statistics: ViewStatistics, constants: ViewConstants
) -> float:
    """Return the expected log-likelihood, less the divergences, plus the log prior of log τ."""
    explained_squares = _compute_explained_squares(view.parameters, statistics)
    return _compute_bound(view, explained_squares, statistics, constants)


def _compute_bound(
    view: ViewPosterior,
    explained_squares: np.ndarray,
    statistics: ViewStatistics,
    constants: ViewConstants,
) -> float:
    if view.parameters.is_logistic:
        log_likelihood = statistics.constant + explained_squares.sum() / 2
        return view.parameters.weight * float(log_likelihood - view.divergences.sum())
    precision = view.parameters.noise_precision
    log_likelihood = constants.counts @ np.log(precision / (2 * np.pi)) / 2
    log_likelihood -= precision @ (constants.squares - explained_squares) / 2
    scaled = view.noise_rate * precision * constants.variances
    log_prior = np.sum(np.log(scaled) - scaled)
    return view.parameters.weight * float(log_likelihood + log_prior - view.divergences.sum())
