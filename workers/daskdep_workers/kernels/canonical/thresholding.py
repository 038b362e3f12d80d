"""Hard and soft thresholding to sparse unit vectors, for many columns at once."""

from typing import NamedTuple

import numpy as np


class SparsityConstraint(NamedTuple):
    levels: np.ndarray
    """For each column, its number of non-zero entries if `is_count`, else its maximum L1 norm."""
    is_count: bool
    nonnegative: bool

    def select_levels(self, indices: np.ndarray | list[int]) -> SparsityConstraint:
        return self._replace(levels=self.levels[indices])

    def project(self, targets: np.ndarray) -> np.ndarray:
        """Return the feasible unit vector u that maximizes uᵀt, for each column t of `targets`."""
        magnitudes = np.ascontiguousarray((targets if self.nonnegative else np.abs(targets)).T)
        largest_indices = magnitudes.argmax(axis=1)
        np.maximum(magnitudes, 0, out=magnitudes)
        descending = np.sort(magnitudes, axis=1)[:, ::-1]
        if self.is_count:
            vectors = _keep_largest(magnitudes, descending, self.levels.astype(int))
        else:
            thresholds = _find_soft_thresholds(descending, self.levels)
            vectors = np.maximum(magnitudes - thresholds[:, None], 0)
        zero_rows = np.flatnonzero(~vectors.any(axis=1))
        vectors[zero_rows, largest_indices[zero_rows]] = 1
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors.T if self.nonnegative else np.copysign(vectors.T, targets)


def _keep_largest(magnitudes: np.ndarray, descending: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Zero all but `counts` entries per row. Ties, as of duplicate features, go to the first."""
    is_kept = magnitudes >= descending[np.arange(len(counts)), counts - 1, None]
    for row in np.flatnonzero(is_kept.sum(axis=1) > counts):
        is_kept[row, np.argsort(-magnitudes[row], kind="stable")[counts[row] :]] = False
    return magnitudes * is_kept


def _find_soft_thresholds(descending: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return for each row a the smallest δ for which (a - δ)₊ has ‖·‖₁ ≤ bound ‖·‖₂.

    With m entries above δ, of mean μ and variance s², the ratio of the norms equals the bound c
    where (μ - δ)² (m - c²) = c² s².
    """
    counts, maxima = np.arange(1, descending.shape[1] + 1), descending[:, :1]
    shifted = descending - maxima
    means = shifted.cumsum(axis=1) / counts
    variances = np.maximum((shifted**2).cumsum(axis=1) / counts - means**2, 0)
    next_entries = np.hstack([shifted[:, 1:], -maxima])
    squared_bounds = bounds[:, None] ** 2
    exceeds = (means - next_entries) ** 2 * (counts - squared_bounds) > squared_bounds * variances
    index = np.arange(len(descending)), exceeds.argmax(axis=1)
    denominators = np.maximum(counts[index[1]] - squared_bounds[:, 0], 1e-300)
    thresholds = maxima[:, 0] + means[index] - bounds * np.sqrt(variances[index] / denominators)
    return np.where(exceeds.any(axis=1), thresholds, 0)
