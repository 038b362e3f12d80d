"""Extends an embedding of landmarks to other rows, by locally linear reconstruction."""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.memberships import iter_row_batches
from daskdep_workers.kernels.neighbors import find_nearest_neighbors

RIDGE_FRACTION = 0.05
"""Of the squared distance to each landmark."""
MAX_DUPLICATE_SQUARED_ERROR = 1e-13
"""The squared relative error of single precision, within which a row equals a landmark."""


class LandmarkInterpolator(NamedTuple):
    landmarks: np.ndarray
    coordinates: np.ndarray
    n_neighbors: int

    def __call__(self, points: np.ndarray) -> np.ndarray:
        n_neighbors = min(self.n_neighbors, len(self.landmarks))
        neighbors = find_nearest_neighbors(self.landmarks, n_neighbors, points)
        embedded = np.empty((len(points), self.coordinates.shape[1]))
        for rows in iter_row_batches(len(points), n_neighbors * points.shape[1]):
            weights = _compute_barycentric_weights(points[rows], self.landmarks[neighbors[rows]])
            embedded[rows] = np.einsum("nk,nka->na", weights, self.coordinates[neighbors[rows]])
        return embedded


def _compute_barycentric_weights(points: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return reconstruction weights that sum to 1, as in locally linear embedding."""
    differences = neighbors - points[:, None]
    grams, identity = differences @ differences.mT, np.eye(differences.shape[1])
    squared_distances = grams.diagonal(axis1=1, axis2=2)
    weights = identity[squared_distances.argmin(axis=1)]
    tolerances = MAX_DUPLICATE_SQUARED_ERROR * compute_squared_norms(points)
    is_distinct = squared_distances.min(axis=1) > tolerances
    regularized = grams[is_distinct] * (1 + RIDGE_FRACTION * identity)
    solutions = np.linalg.solve(regularized, np.ones(len(identity)))
    weights[is_distinct] = solutions / solutions.sum(axis=1, keepdims=True)
    return weights
