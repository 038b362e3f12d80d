"""Posterior summaries: convergence diagnostics, aligned weights and credible intervals."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from daskdep.methods.bayesian._draws import ChainDraws
from daskdep.methods.bayesian._gaussian import JointGaussian
from daskdep.methods.bayesian._statistics import PrincipalAxes
from daskdep.stats.bootstrap import compute_fisher_z
from daskdep_workers.kernels.bayesian.latent_products import BOTH_VIEWS
from daskdep_workers.kernels.gaussian_mixture import extract_cluster_moments
from daskdep_workers.kernels.wishart import compute_qr_factor

DrawCount = Annotated[int, Field(ge=10)]

MAX_SHARED_R_HAT = 1.01
MIN_SHARED_ESS = 400
MAX_UNSHARED_R_HAT = 1.05
"""For a correlation below the threshold."""


class ChainDiagnostics(NamedTuple):
    """The rank-normalized split R-hat and the bulk effective sample size of each quantity."""

    r_hat: np.ndarray
    ess: np.ndarray

    def is_converged(self, is_shared: np.ndarray) -> bool:
        is_precise = (self.r_hat <= MAX_SHARED_R_HAT) & (self.ess >= MIN_SHARED_ESS)
        return bool(np.where(is_shared, is_precise, self.r_hat <= MAX_UNSHARED_R_HAT).all())


def compute_diagnostics(draws: np.ndarray) -> ChainDiagnostics:
    """Diagnose `draws` of shape (chains, draws, quantities). A single chain is split in two."""
    from arviz_stats.base import array_stats

    if len(draws) == 1:
        draws = draws[0, draws.shape[1] % 2 :].reshape(2, -1, draws.shape[2])
    draws = np.moveaxis(draws, 2, 0)
    return ChainDiagnostics(array_stats.rhat(draws), array_stats.ess(draws))


def compute_predictive_gaussian(
    axes: Sequence[PrincipalAxes], chains: Sequence[ChainDraws]
) -> JointGaussian:
    """Return the Gaussian with the mean and covariance of the posterior predictive distribution."""
    product_sums = np.sum([draws.product_sums for draws in chains], axis=0)
    draw_count, mean, scatter = extract_cluster_moments(product_sums)
    variance_sums = np.sum([draws.complement_variance_sums for draws in chains], axis=0)
    return JointGaussian(axes, mean, scatter / draw_count, variance_sums / draw_count)


def align_weight_draws(
    model: JointGaussian, chains: Sequence[ChainDraws], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each view's weights, with shape (chains, draws, features, components).

    The components of each draw get the order and signs that maximize the covariance of their scores
    with the scores of `model`.
    """
    weights = [np.concatenate([draws.weights[view] for draws in chains]) for view in BOTH_VIEWS]
    permutations = _find_signed_permutations(model, weights)
    aligned = []
    for view, axes in enumerate(model.axes):
        feature_weights = axes.basis @ (weights[view] @ permutations)
        if axes.n_features > axes.rank:
            gram_sqrts = np.concatenate([draws.complement_weights[view] for draws in chains])
            for draw, gram_sqrt in zip(feature_weights, gram_sqrts @ permutations, strict=True):
                draw += _draw_complement_weights(axes, gram_sqrt, rng)
        aligned.append(feature_weights.reshape(len(chains), -1, *feature_weights.shape[1:]))
    return aligned


def _find_signed_permutations(model: JointGaussian, weights: list[np.ndarray]) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    _, reference = model.compute_canonical_pairs(weights[0].shape[2])
    x_covariances, y_covariances = (
        weights[view].mT @ (model.get_view_covariance(view) @ reference[view])
        for view in BOTH_VIEWS
    )
    permutations = np.zeros_like(x_covariances)
    for permutation, covariance in zip(permutations, x_covariances + y_covariances, strict=True):
        pairs = linear_sum_assignment(np.abs(covariance), maximize=True)
        permutation[pairs] = np.where(covariance[pairs] < 0, -1, 1)
    return permutations


def _draw_complement_weights(
    axes: PrincipalAxes, gram_sqrt: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw weights outside the span of the samples, with the same Gram matrix as `gram_sqrt`.

    Their orientation is uniformly random, as it is in the posterior.
    """
    qr_factor = compute_qr_factor(gram_sqrt)
    normals = rng.standard_normal((len(axes.basis), len(qr_factor)))
    normals -= axes.basis @ (axes.dual_basis.T @ normals)
    return normals @ np.linalg.solve(np.linalg.cholesky(normals.T @ normals).T, qr_factor)


def compute_interval_outputs(
    path: str, draws: np.ndarray, probability: float, variance_inflation: float
) -> dict[str, np.ndarray]:
    """Return the equal-tailed interval along axis 0, as `{path}_lower` and `{path}_upper`.

    It is widened about the mean by √`variance_inflation`; for a correlation, on Fisher's z scale.
    """
    bounds = np.quantile(draws, [(1 - probability) / 2, (1 + probability) / 2], axis=0)
    if variance_inflation > 1:
        factor, mean = np.sqrt(variance_inflation), draws.mean(axis=0)
        if path == "correlation":
            z_bounds = factor * compute_fisher_z(bounds) + (1 - factor) * compute_fisher_z(mean)
            bounds = np.tanh(np.maximum(z_bounds, 0))
        else:
            bounds = factor * bounds + (1 - factor) * mean
    return {f"{path}_lower": bounds[0], f"{path}_upper": bounds[1]}


def compute_count_probabilities(counts: np.ndarray, max_count: int) -> np.ndarray:
    """Return the fraction of the draws with each count from 0 to `max_count`."""
    return np.bincount(counts.ravel(), minlength=max_count + 1) / counts.size
