"""Selects the noise model, and builds its sampler with weakly informative priors.

ARD is automatic relevance determination: a prior variance for each column of the loadings W.
"""

from collections.abc import Sequence

import numpy as np

from daskdep.methods.bayesian import _spectrum as spectrum
from daskdep.methods.bayesian._statistics import MIN_SAMPLES_PER_FEATURE, JointStatistics
from daskdep.stats.linear import compute_signs
from daskdep_workers.kernels.bayesian.full_noise import FullNoisePrior, FullNoiseSampler
from daskdep_workers.kernels.bayesian.latent_products import SufficientStatistics
from daskdep_workers.kernels.bayesian.low_rank_noise import LowRankNoisePrior, LowRankNoiseSampler
from daskdep_workers.kernels.wishart import add_diagonal, compute_whitener

FULL_NOISE_ARD_SHAPE = 1.0
FULL_NOISE_ARD_SCALE = 0.3
"""The size of an inactive component, relative to the smallest detectable one."""
LOW_RANK_ARD_SHAPE = 0.5
LOW_RANK_ARD_SCALE = 0.1
"""The variance of an inactive factor's loadings, relative to the smallest detectable one."""
MEAN_PRIOR_VARIANCE = 1e6
MIN_NOISE_VARIANCE = 1e-9
"""Keeps Ψ positive definite if one view is a linear function of the other."""
MAX_PRIOR_SAMPLES_PER_FEATURE = 0.3
"""The weight of the noise prior, in samples, as the sample size tends to 0."""
EXTRA_FACTORS = 2
"""Added to the number of factors that the eigenvalues of the views indicate."""


def prefers_low_rank_noise(statistics: JointStatistics) -> bool:
    """Return whether a few factors are expected to fit better than full covariances.

    They must predict each view better. The dependency must also be at least as significant between
    the leading principal components, where the factors lie, as between the whole views.
    """
    if not statistics.has_few_samples:
        return False
    if not statistics.has_full_covariance:
        return True
    n_paired, view_axes = statistics.n_paired, statistics.axes
    full_deviance = sum(spectrum.estimate_full_deviance(axes, n_paired) for axes in view_axes)
    factor_deviance = sum(spectrum.estimate_factor_deviance(axes, n_paired) for axes in view_axes)
    predicts_better = factor_deviance < full_deviance and max(statistics.ranks) > 2
    x_count, y_count = (max(spectrum.count_factors(axes, n_paired), 1) for axes in view_axes)
    leading_excess = _compute_excess_information(statistics, x_count, y_count)
    total_excess = _compute_excess_information(statistics, *statistics.ranks)
    return bool(predicts_better and leading_excess.sum() >= total_excess.sum())


def _compute_excess_information(
    statistics: JointStatistics, x_count: int, y_count: int
) -> np.ndarray:
    """Return max(0, log((1 - r₀²) / (1 - r²))) for each canonical correlation r.

    The correlations are between the first `x_count` and `y_count` principal components, and r₀ is
    the largest one that independent views would have.
    """
    indices = np.r_[:x_count, statistics.ranks[0] + np.arange(y_count)]
    covariance = statistics.paired_covariance[np.ix_(indices, indices)]
    covariance = add_diagonal(covariance, MIN_NOISE_VARIANCE)
    x, y = slice(x_count), slice(x_count, None)
    x_whitener, y_whitener = compute_whitener(covariance[x, x]), compute_whitener(covariance[y, y])
    correlations = np.linalg.svd(x_whitener @ covariance[x, y] @ y_whitener.T, compute_uv=False)
    null_correlation = np.sin(spectrum.compute_null_angle(x_count, y_count, statistics.n_paired))
    ratios = (1 - null_correlation**2) / np.maximum(1 - correlations**2, MIN_NOISE_VARIANCE)
    return np.log(np.maximum(ratios, 1))


def compute_noise_ridges(statistics: JointStatistics) -> list[np.ndarray]:
    """Return the diagonal of each view's inverse-Wishart scale matrix S₀, which acts as a ridge.

    With few samples it shrinks the loadings along directions of low variance. It is a multiple of I
    in feature space, and so diagonal in whitened coordinates. It is proportional to the harmonic
    mean of the variances, so that it dominates no direction, and it vanishes as the sample size or
    the significance of the dependency grows.
    """
    sufficient_count = MIN_SAMPLES_PER_FEATURE * sum(statistics.ranks)
    strength = max(1 - statistics.n_paired / sufficient_count, 0)
    if strength:
        strength *= np.exp(-_compute_excess_information(statistics, *statistics.ranks)[0] / 2)
    view_precisions = [1 / axes.variances for axes in statistics.axes]
    weight = MAX_PRIOR_SAMPLES_PER_FEATURE * strength**2
    return [weight * len(values) * values / values.mean() for values in view_precisions]


def make_full_noise_sampler(
    statistics: SufficientStatistics,
    n_components: int,
    ridges: Sequence[np.ndarray | float] = (0, 0),
) -> FullNoiseSampler:
    """Return the sampler for full noise covariances, given `statistics` in whitened coordinates.

    Without `ridges` the noise has the Jeffreys prior, the limit of the inverse Wishart, so that the
    result is invariant to linear maps of a view. Positive degrees of freedom would favor a small Ψ
    and hence a large W, and would find shared components in ill-conditioned independent views.
    """
    n_paired, ranks = statistics.patterns[0].n_samples, np.array(statistics.ranks)
    prior = FullNoisePrior(
        FULL_NOISE_ARD_SHAPE,
        # For ranks p and q, a correlation is detectable from about (pq)^¼ / √n, and a small one is
        # about β√(pq).
        ard_scale=FULL_NOISE_ARD_SCALE / np.sqrt(n_paired * np.sqrt(ranks.prod())),
        mean_variance=MEAN_PRIOR_VARIANCE,
        # The prior of the mean is scaled by Ψ, which adds one degree of freedom; -1 cancels it.
        noise_dof=-1,
        noise_scales=tuple(
            np.ones(rank) * (MIN_NOISE_VARIANCE * n_paired + ridge)
            for rank, ridge in zip(ranks, ridges, strict=True)
        ),
    )
    return FullNoiseSampler(statistics, prior, n_components)


def rescale_for_isotropic_noise(statistics: JointStatistics) -> JointStatistics:
    """Return the statistics in the coordinates of the low-rank noise model."""
    return statistics.rescale_axes(
        [spectrum.clip_excess_variances(axes, statistics.n_paired) for axes in statistics.axes]
    )


def make_low_rank_sampler(statistics: JointStatistics, n_factors: int) -> LowRankNoiseSampler:
    """Return the sampler for low-rank noise, given the result of `rescale_for_isotropic_noise`."""
    n_paired, view_axes = statistics.n_paired, statistics.axes
    noise_variances = np.array(
        [spectrum.estimate_noise_variance(axes, n_paired) for axes in view_axes]
    )
    feature_counts = tuple(axes.n_features for axes in view_axes)
    # Given z, a column of p loadings is detectable from a variance of about σ² / (n√p). For large
    # p, inactive columns of that size would sum to a large correlation, so p / 10 replaces √p.
    divisors = [max(count**0.5, count / 10) for count in feature_counts]
    prior = LowRankNoisePrior(
        LOW_RANK_ARD_SHAPE,
        ard_rates=tuple(LOW_RANK_ARD_SCALE * noise_variances / n_paired / divisors),
        noise_shape=1.0,
        noise_rates=tuple(noise_variances),
        mean_variances=tuple(axes.mean_variance for axes in view_axes),
    )
    initial_weights = _compute_initial_weights(statistics, noise_variances, n_factors)
    return LowRankNoiseSampler(
        statistics.make_sufficient_statistics(), prior, feature_counts, initial_weights
    )


def _compute_initial_weights(
    statistics: JointStatistics, noise_variances: np.ndarray, n_factors: int
) -> np.ndarray:
    """Return the joint principal components, rotated so that each is shared or view-specific."""
    scale = 1 / np.sqrt(np.repeat(noise_variances, statistics.ranks))
    eigenvalues, eigenvectors = (
        array[..., ::-1][..., :n_factors]
        for array in np.linalg.eigh(statistics.paired_covariance * np.outer(scale, scale))
    )
    standard_deviations = np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues[0]))
    x_latent_covariance, y_latent_covariance = (
        np.linalg.inv(np.eye(len(eigenvalues)) + loadings.T @ loadings)
        for loadings in np.split(eigenvectors * standard_deviations, [statistics.ranks[0]])
    )
    _, rotation = np.linalg.eigh(x_latent_covariance - y_latent_covariance)
    regression_weights = eigenvectors * scale[:, None] / standard_deviations @ rotation
    return np.pad(
        regression_weights * compute_signs(regression_weights),
        [(1, 0), (0, n_factors - len(eigenvalues))],
    )
