"""Randomized PCA of a subsample, for initialization and preconditioning.

`benchmarks/libraries.py` compares it with scikit-learn's.
"""

from typing import NamedTuple

import numpy as np

OVERSAMPLE_COUNT = 10
POWER_ITERATION_COUNT = 4


class PrincipalAxes(NamedTuple):
    directions: np.ndarray
    """Orthonormal columns, by decreasing variance."""
    variances: np.ndarray

    def precondition(self, vectors: np.ndarray, max_variance: float) -> np.ndarray:
        """Scale each row by max_variance / variance along the axes whose variance is larger."""
        shrinkage = 1 - max_variance / np.maximum(self.variances, max_variance)
        return vectors - (vectors @ self.directions * shrinkage) @ self.directions.T


def compute_principal_axes(
    x: np.ndarray, n_components: int, rng: np.random.Generator
) -> PrincipalAxes:
    """Return up to `n_components` axes. Wide data use subspace iteration, without a covariance."""
    centered = x - x.mean(axis=0)
    n_features, subspace_size = x.shape[1], n_components + OVERSAMPLE_COUNT
    if n_features <= 4 * subspace_size:
        basis = np.eye(n_features)
    else:
        basis = rng.standard_normal((n_features, subspace_size))
        for _ in range(POWER_ITERATION_COUNT):
            basis = np.linalg.qr(centered.T @ (centered @ basis))[0]
    scores = centered @ basis
    variances, rotation = np.linalg.eigh(scores.T @ scores / len(x))
    directions = basis @ rotation[:, ::-1][:, :n_components]
    return PrincipalAxes(directions, np.maximum(variances[::-1][:n_components], 0))
