"""Mergeable sums over weighted rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskdep_workers.kernels.moments import Moments, merge_moments
from daskdep_workers.kernels.sparse_moments import compute_joint_products
from daskdep_workers.kernels.sparse_rows import SparseRows


class FoldMoments(NamedTuple):
    moments: list[Moments]
    """Each fold's joint moments, whose `n_samples` is the sum of the sample weights."""
    sizes: np.ndarray
    """Each fold's number of rows with a positive weight."""


class ProjectionSums(NamedTuple):
    products: list[np.ndarray]
    """For each array, the weighted products of its features with the projections of all arrays."""
    total_weight: float
    row_count: int


def compute_fold_moments(
    arrays: Sequence[np.ndarray], weights: np.ndarray, fold_indices: np.ndarray, n_folds: int
) -> FoldMoments:
    """Return each fold's weighted joint moments of the horizontally concatenated `arrays`."""
    moments = [
        _compute_weighted_moments(arrays, weights * (fold_indices == fold))
        for fold in range(n_folds)
    ]
    return FoldMoments(moments, np.bincount(fold_indices[weights > 0], minlength=n_folds))


def merge_fold_moments(first: FoldMoments, second: FoldMoments) -> FoldMoments:
    moments = list(map(merge_moments, first.moments, second.moments))
    return FoldMoments(moments, first.sizes + second.sizes)


def _compute_weighted_moments(arrays: Sequence[np.ndarray], weights: np.ndarray) -> Moments:
    is_used = weights > 0
    arrays, weights = [array[is_used] for array in arrays], weights[is_used]
    if any(isinstance(array, SparseRows) for array in arrays):
        return _compute_sparse_weighted_moments(arrays, weights)
    values = np.hstack(arrays)
    total_weight = weights.sum()
    mean = weights @ values / (total_weight or 1)
    values -= mean
    values *= np.sqrt(weights)[:, None]
    return Moments(total_weight, np.zeros(len(mean)), mean, values.T @ values)


def _compute_sparse_weighted_moments(arrays: Sequence[Any], weights: np.ndarray) -> Moments:
    """The arrays are centered already, so subtracting the fold's mean loses no accuracy."""
    total_weight = weights.sum()
    mean = np.concatenate([weights @ array for array in arrays]) / (total_weight or 1)
    scatter = compute_joint_products(arrays, weights) - total_weight * np.outer(mean, mean)
    return Moments(total_weight, np.zeros(len(mean)), mean, scatter)


def compute_power_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each feature's weighted sum and weighted sum of squares, as two columns."""
    if isinstance(values, SparseRows):
        return np.column_stack(values.compute_column_powers(weights))
    return np.column_stack([weights @ values, np.einsum("i,ij,ij->j", weights, values, values)])


def compute_projection_sums(
    arrays: Sequence[np.ndarray], directions: Sequence[np.ndarray], weights: np.ndarray
) -> tuple[ProjectionSums, list[np.ndarray]]:
    """Project each array on its directions; return the sums of products and the projections."""
    projections = [(basis.T @ array.T).T for array, basis in zip(arrays, directions, strict=True)]
    weighted = np.hstack(projections) * weights[:, None]
    products = [(weighted.T @ array).T for array in arrays]
    sums = ProjectionSums(products, float(weights.sum()), int(np.count_nonzero(weights)))
    return sums, projections
