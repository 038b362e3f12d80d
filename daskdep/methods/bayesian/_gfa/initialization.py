"""Starts the fit from the views' principal components, rotated by varimax."""

from collections.abc import Sequence

import numpy as np

from daskdep.methods.bayesian._gfa.loadings import SlabPrior, ViewConstants, ViewPosterior
from daskdep.methods.bayesian._gfa.subspaces import (
    PrincipalComponents,
    ViewRegression,
    decompose_symmetric,
)
from daskdep.stats.rotation import compute_varimax_rotation
from daskdep_workers.kernels.bayesian.gfa_likelihoods import LOGISTIC_LIKELIHOODS, ViewParameters

MIN_DEFAULT_COMPONENTS = 15
MAX_DEFAULT_COMPONENTS = 50
MIN_EIGENVALUE_RATIO = 1.25
"""Consecutive eigenvalues beyond the 15th of a continuous spectrum differ by less."""
SURPLUS_COMPONENTS = 3
MIN_INITIAL_NOISE_FRACTION = 0.1
INITIAL_DISPERSION = 2.0
GAUSSIAN_PRIOR_VARIANCE = 100.0
"""Of a coefficient of the design, relative to the feature's variance: nearly flat."""
LOGISTIC_PRIOR_VARIANCE = 2.5**2
"""Keeps a coefficient finite under separation (Gelman et al. 2008)."""


def compute_joint_loadings(
    components: PrincipalComponents, regressions: Sequence[ViewRegression], max_count: int | None
) -> list[np.ndarray]:
    """Return each view's standardized loadings on the leading components of all views' scores.

    Each view is divided by the largest singular value of noise of its shape, so that the factors of
    a small view are not lost in a large view's noise.
    """
    score_views, row_counts = components.score_views, components.overlaps.diagonal()
    noise_levels = np.sqrt(row_counts) + np.sqrt([len(item.counts) for item in regressions])
    levels = noise_levels[score_views]
    values, vectors = decompose_symmetric(components.scatter / np.outer(levels, levels))
    count = max_count or _choose_max_count(values)
    scales = (noise_levels / np.sqrt(row_counts))[score_views, None]
    weights = scales * vectors[:, :count] * np.sqrt(values[:count])
    loadings = [
        projection.axes @ weights[score_views == index]
        for index, projection in enumerate(components.projections)
    ]
    rotation = compute_varimax_rotation(np.vstack(loadings))
    return [(view_loadings @ rotation).T for view_loadings in loadings]


def _choose_max_count(eigenvalues: np.ndarray) -> int:
    """Include the last gap of the spectrum, found by ratios as in Ahn and Horenstein (2013)."""
    leading = eigenvalues[: MAX_DEFAULT_COMPONENTS + 1]
    gaps = np.flatnonzero(leading[:-1] > MIN_EIGENVALUE_RATIO * leading[1:]) + 1
    count = gaps.max(initial=0) + SURPLUS_COMPONENTS
    return int(np.clip(count, MIN_DEFAULT_COMPONENTS, MAX_DEFAULT_COMPONENTS))


def make_constants(regression: ViewRegression, group_count: int) -> ViewConstants:
    variances, prior_variance = regression.variances, GAUSSIAN_PRIOR_VARIANCE
    if regression.likelihood in LOGISTIC_LIKELIHOODS:
        variances, prior_variance = np.ones(len(variances)), LOGISTIC_PRIOR_VARIANCE
    prior_means = np.zeros_like(regression.coefficients)
    prior_means[:group_count] = _linearize_link(regression)[0]
    return ViewConstants(
        regression.counts, regression.squares, variances, prior_means, prior_variance * variances
    )


def initialize_view(
    regression: ViewRegression, loadings: np.ndarray, group_count: int
) -> ViewPosterior:
    """Convert the standardized `loadings` to the scale of the predictor."""
    variances, (count, feature_count) = regression.variances, loadings.shape
    intercepts, slope = _linearize_link(regression)
    loadings = loadings * regression.row_count / regression.counts
    mean = slope * np.vstack([loadings * np.sqrt(variances), regression.coefficients])
    mean[count : count + group_count] += intercepts - slope * regression.means
    noise_fractions = np.maximum(1 - np.sum(loadings**2, axis=0), MIN_INITIAL_NOISE_FRACTION)
    if regression.likelihood in LOGISTIC_LIKELIHOODS:
        variances = noise_fractions = np.ones(feature_count)
    precision, dispersion = (
        1 / (noise_fractions * variances),
        np.full(feature_count, INITIAL_DISPERSION),
    )
    parameters = ViewParameters(regression.likelihood, mean, 0 * mean, precision, dispersion)
    slab_variances = np.mean(mean[:count] ** 2 / variances, axis=1) + 1 / regression.row_count
    prior = SlabPrior(np.ones(count), slab_variances, np.ones(count, bool))
    # A point mass has an infinite divergence, so the first iteration increases the bound.
    divergences, noise_rate = np.full(len(mean), np.inf), 1 / np.mean(1 / noise_fractions)
    return ViewPosterior(parameters, prior, np.ones_like(loadings), divergences, noise_rate)


def _linearize_link(regression: ViewRegression) -> tuple[np.ndarray, float]:
    """Return the predictor at each feature's mean, and its slope in the stabilized values."""
    means = (regression.raw_sums + 0.5) / (regression.counts + 1)
    if regression.likelihood == "bernoulli":
        return np.log(means / (1 - means)), 4.0
    if regression.likelihood == "negative_binomial":
        return np.log(means / INITIAL_DISPERSION), 1.0
    return regression.means, 1.0
