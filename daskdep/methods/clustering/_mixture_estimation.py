"""EM and variational Bayes for the multi-view Gaussian mixture.

The priors apply to whitened data in d dimensions. A precision matrix is Wishart with d + 2 degrees
of freedom, so that the expected covariance is that of the data. A mean is normal around 0, with
`MEAN_PRIOR_STRENGTH` times that precision. The mixture weights are Dirichlet.
"""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import digamma, gammaln

from daskdep.methods.clustering._preparation import AugmentedBlocks, sum_over_batches
from daskdep_workers.kernels.clustering.view_mixture import (
    MixtureStatistics,
    ViewComponents,
    ViewMixture,
    ViewStatistics,
)

Algorithm = Literal["variational", "em", "co-em"]
CovarianceType = Literal["shared", "per_cluster"]

MEAN_PRIOR_STRENGTH = 0.1
WEIGHT_CONCENTRATION = 1.0
SUBCLUSTER_CONCENTRATION = 0.2
MIN_VARIANCE = 1e-6
MIN_COUNT = 1e-100
"""Added to maximum-likelihood counts, to prevent division by zero in an empty cluster."""


class EmState(NamedTuple):
    """The statistics and the objective of the latest E step."""

    statistics: MixtureStatistics
    objective: float = -np.inf
    """The evidence lower bound (ELBO) for variational Bayes, otherwise the log-likelihood."""
    change_per_sample: float = np.inf

    def advance_to(self, statistics: MixtureStatistics, kl_divergence: float) -> EmState:
        objective = statistics.log_likelihood - kl_divergence
        change = abs(objective - self.objective) / statistics.counts.sum()
        return EmState(statistics, objective, change)


def take_em_step(blocks: AugmentedBlocks, algorithm: Algorithm, state: EmState) -> EmState:
    """Run an M step and then an E step, which makes one pass."""
    mixture, kl_divergence = run_m_step(state.statistics, algorithm)
    run_e_step = partial(mixture.run_e_step, is_co_em=algorithm == "co-em")
    return state.advance_to(sum_over_batches(blocks, run_e_step), kl_divergence)


def has_converged(tol: float, state: EmState) -> bool:
    return state.change_per_sample < tol


def run_m_step(
    statistics: MixtureStatistics, algorithm: Algorithm = "variational"
) -> tuple[ViewMixture, float]:
    """Return the mixture for the next E step, and KL(posterior ‖ prior), which is 0 for EM."""
    if algorithm != "variational":
        views = tuple(map(_maximize_likelihood, statistics.views))
        return ViewMixture(np.log(_normalize_counts(statistics.counts, MIN_COUNT)), views), 0.0
    log_weights, weight_divergence = _update_dirichlet(statistics.counts, WEIGHT_CONCENTRATION)
    views, view_divergences = zip(*map(_update_normal_wishart, statistics.views), strict=True)
    return ViewMixture(log_weights, views), weight_divergence + sum(view_divergences)


def compute_point_estimate(statistics: MixtureStatistics, algorithm: Algorithm) -> ViewMixture:
    """Return a normalized density: for variational Bayes, that of the posterior means."""
    mixture, _ = run_m_step(statistics, algorithm)
    if algorithm != "variational":
        return mixture
    views = tuple(
        ViewComponents.from_parameters(
            view.means,
            view.covariances,
            _estimate_subcluster_weights(view_statistics, SUBCLUSTER_CONCENTRATION),
        )
        for view, view_statistics in zip(mixture.views, statistics.views, strict=True)
    )
    return ViewMixture(np.log(_normalize_counts(statistics.counts, WEIGHT_CONCENTRATION)), views)


def _normalize_counts(counts: np.ndarray, pseudocount: float) -> np.ndarray:
    return (counts + pseudocount) / (counts + pseudocount).sum(axis=-1, keepdims=True)


def _estimate_subcluster_weights(view: ViewStatistics, pseudocount: float) -> np.ndarray | None:
    return _normalize_counts(view.joint_counts, pseudocount) if view.joint_counts.size else None


def _compute_means_and_scatter(
    view: ViewStatistics, prior_strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means, shrunk toward 0 by `prior_strength` pseudo-samples, and their scatter."""
    sums = view.sums[:, 1:]
    means = sums / (view.sums[:, :1] + prior_strength)
    explained = means.T @ sums if view.shares_covariance else means[:, :, None] * sums[:, None]
    return means, view.products[:, 1:, 1:] - explained


def _maximize_likelihood(view: ViewStatistics) -> ViewComponents:
    """Clipping the eigenvalues gives the exact constrained maximum, so EM remains monotonic."""
    means, scatter = _compute_means_and_scatter(view, MIN_COUNT)
    variances, axes = np.linalg.eigh(scatter / (view.products[:, :1, :1] + MIN_COUNT))
    covariances = axes * np.maximum(variances, MIN_VARIANCE)[:, None] @ axes.mT
    return ViewComponents.from_parameters(
        means, covariances, _estimate_subcluster_weights(view, MIN_COUNT)
    )


def _update_normal_wishart(view: ViewStatistics) -> tuple[ViewComponents, float]:
    """Return components whose log densities are posterior expectations, and the KL divergence."""
    means, scatter = _compute_means_and_scatter(view, MEAN_PRIOR_STRENGTH)
    d, strengths = means.shape[1], view.sums[:, 0] + MEAN_PRIOR_STRENGTH
    inverse_scales, prior_dof = scatter + np.eye(d), d + 2
    dof, scales = prior_dof + view.products[:, 0, 0], np.linalg.inv(inverse_scales)
    shapes, prior_shapes = (dof[:, None] - np.arange(d)) / 2, (prior_dof - np.arange(d)) / 2
    digammas = digamma(shapes).sum(axis=1)
    precision_divergences = (
        prior_dof / 2 * np.linalg.slogdet(inverse_scales)[1]
        + dof / 2 * (scales.trace(axis1=1, axis2=2) - d)
        + (gammaln(prior_shapes) - gammaln(shapes)).sum(axis=1)
        + (dof - prior_dof) / 2 * digammas
    )
    ratios = MEAN_PRIOR_STRENGTH / strengths
    distances = dof * ((means[:, None] @ scales)[:, 0] * means).sum(axis=1)
    mean_divergences = d / 2 * (ratios - 1 - np.log(ratios)) + MEAN_PRIOR_STRENGTH / 2 * distances
    log_offsets = (digammas - d * np.log(dof / 2)) / 2 - d / (2 * strengths)
    subcluster_weights, subcluster_divergence = None, 0.0
    if view.joint_counts.size:
        log_subcluster_weights, subcluster_divergence = _update_dirichlet(
            view.joint_counts, SUBCLUSTER_CONCENTRATION
        )
        subcluster_weights = np.exp(log_subcluster_weights)
    covariances = inverse_scales / dof[:, None, None]
    components = ViewComponents.from_parameters(means, covariances, subcluster_weights, log_offsets)
    return components, precision_divergences.sum() + mean_divergences.sum() + subcluster_divergence


def _update_dirichlet(counts: np.ndarray, concentration: float) -> tuple[np.ndarray, float]:
    """Return the expected log probabilities along the last axis, and the KL divergence."""
    posterior = counts + concentration
    totals = posterior.sum(axis=-1, keepdims=True)
    expected_logs = digamma(posterior) - digamma(totals)
    total_terms = gammaln(totals) - gammaln(concentration * counts.shape[-1])
    cell_terms = counts * expected_logs - gammaln(posterior) + gammaln(concentration)
    return expected_logs, total_terms.sum() + cell_terms.sum()
