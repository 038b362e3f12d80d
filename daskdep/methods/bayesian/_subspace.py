"""Finds the subspace of each view in which the clusters differ, by projection pursuit.

If the clusters are identical outside a subspace, the data are Gaussian there, so the non-Gaussian
directions span it. Within the subspace a cluster has far fewer parameters, and so a smaller
complexity penalty in the evidence.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from daskdep.methods.bayesian._assignment import AssignmentPass
from daskdep.methods.bayesian._dirichlet_process import DirichletProcessSampler, MixtureState
from daskdep.methods.bayesian._statistics import MIN_SAMPLES_PER_FEATURE
from daskdep.stats.linear import compute_signs
from daskdep_workers.kernels.bayesian.split_merge import ClusterAssignment
from daskdep_workers.kernels.gaussian_mixture import GaussianMixture

PURSUIT_RESTARTS = 160
PURSUIT_ITERATIONS = 30
PURSUIT_DAMPING = 0.015
NULL_CONTRAST_MEAN = 0.5**0.5
NULL_CONTRAST_STD = (3**-0.5 - 9 / 16) ** 0.5
"""For the contrast exp(-s² / 2), where s is normal and standardized by its sample moments."""
MIN_RESIDUAL_NORM = 0.6
"""A unit direction is new if its component orthogonal to the stronger ones exceeds this norm."""
MIN_SINGULAR_VALUE = 0.35
"""For a singular vector of the directions' components in a view to be in that view's subspace."""
MAX_DIMENSION_FRACTION = 0.8
"""A larger subspace would remove too few parameters."""


class ClusterSubspace(NamedTuple):
    """The subspace in which the clusters are counted. It may be the full space."""

    sampler: DirichletProcessSampler
    basis: np.ndarray
    """The map from whitened rows to the rows of `sampler`."""
    description_length: float
    """The complexity penalty for specifying the subspace, in nats."""

    @property
    def dimension(self) -> int:
        return self.basis.shape[1] - 1

    def compute_full_products(
        self, state: MixtureState, run_pass: AssignmentPass, seed: int
    ) -> np.ndarray:
        """Return the clusters' cross products in the full space; a proper subspace takes a pass."""
        if self.basis.shape[0] == self.basis.shape[1]:
            return state.products
        clusters = self.sampler.make_prior(state.scale).estimate_clusters(state.products)
        mixture = GaussianMixture.from_covariances(*clusters)
        full_mixture = mixture._replace(whiteners=mixture.whiteners @ self.basis.T)
        return run_pass(ClusterAssignment(full_mixture, seed)).products


def find_non_gaussian_subspace(
    sampler: DirichletProcessSampler, rng: np.random.Generator
) -> ClusterSubspace | None:
    """Return the span of the x and y components of the significantly non-Gaussian directions."""
    n_samples, column_count = sampler.augmented.shape
    if n_samples < MIN_SAMPLES_PER_FEATURE * column_count:
        return None
    directions = _find_non_gaussian_directions(sampler.augmented[:, 1:], rng)
    if not len(directions):
        return None

    components = np.linalg.lstsq(np.hstack(sampler.view_projections)[1:], directions.T)[0]
    components = components / np.linalg.norm(components, axis=0)
    x_rank = sampler.view_projections[0].shape[1]
    view_spans = list(map(_compute_dominant_span, np.split(components, [x_rank])))
    projections = list(map(np.matmul, sampler.view_projections, view_spans))
    span, triangular = np.linalg.qr(np.hstack(projections)[1:])
    if span.shape[1] > MAX_DIMENSION_FRACTION * (column_count - 1):
        return None

    basis = scipy.linalg.block_diag(1, span * np.where(triangular.diagonal() < 0, -1, 1))
    x_projection, y_projection = (basis.T @ projection for projection in projections)
    description_length = sum(
        dimension * (rank - dimension) * np.log(n_samples / rank) / 2
        for rank, dimension in map(np.shape, view_spans)
    )
    subspace_sampler = replace(
        sampler, augmented=sampler.augmented @ basis, view_projections=(x_projection, y_projection)
    )
    return ClusterSubspace(subspace_sampler, basis, description_length)


def _find_non_gaussian_directions(whitened: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return distinct directions, as rows, whose z-scores exceed the maximum for Gaussian data."""
    n_samples, dimension = whitened.shape
    initial_directions = rng.standard_normal((PURSUIT_RESTARTS, dimension))
    directions, z_scores = _run_projection_pursuit(whitened, initial_directions)
    # The coefficients were fitted to simulations.
    null_maximum = 1.75 * np.sqrt(dimension) * (1 + 0.3 * np.sqrt(dimension / n_samples)) + 0.6
    significant_count = np.count_nonzero(z_scores > null_maximum)
    selected = np.empty((0, dimension))
    for direction in directions[np.argsort(-z_scores, kind="stable")[:significant_count]]:
        if np.linalg.norm(direction @ scipy.linalg.null_space(selected)) > MIN_RESIDUAL_NORM:
            selected = np.vstack([selected, direction])
    return selected


def _run_projection_pursuit(
    whitened: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize the absolute z-score of the mean of exp(-s² / 2), for the projection s.

    Return the best direction found from each row of `directions`, and its z-score.
    """
    n_samples = len(whitened)
    best_directions, best_scores = np.empty(directions.shape), np.zeros(len(directions))
    for _ in range(PURSUIT_ITERATIONS):
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        s = directions @ whitened.T
        contrast = np.exp(-0.5 * s * s)
        excess = contrast.mean(axis=1) - NULL_CONTRAST_MEAN
        z_scores = np.abs(excess) * np.sqrt(n_samples) / NULL_CONTRAST_STD
        is_improved = z_scores >= best_scores
        best_directions[is_improved] = directions[is_improved]
        best_scores = np.maximum(z_scores, best_scores)
        gradients = (s * contrast) @ whitened / -n_samples
        gradients -= np.sum(gradients * directions, axis=1, keepdims=True) * directions
        step_sizes = np.sign(excess) / (4 * np.abs(excess) + PURSUIT_DAMPING)
        directions = directions + gradients * step_sizes[:, None]
    return best_directions, best_scores


def _compute_dominant_span(components: np.ndarray) -> np.ndarray:
    vectors, singular_values, _ = np.linalg.svd(components, full_matrices=False)
    vectors = vectors[:, : max(np.count_nonzero(singular_values > MIN_SINGULAR_VALUE), 1)]
    return vectors * compute_signs(vectors)
