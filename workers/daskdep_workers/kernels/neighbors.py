"""Exact Euclidean nearest neighbors.

`benchmarks/libraries.py` compares the brute-force search with those of scikit-learn and SciPy.
"""

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.slicing import iter_slices

MAX_KD_TREE_FEATURES = 10
"""With more features, matrix products are faster than a k-d tree."""
MAX_BATCH_VALUES = 2**19
MIN_BATCH_ROWS = 64
COLUMN_GROUP_SIZE = 16


def find_nearest_neighbors(points: np.ndarray, n_neighbors: int, queries: np.ndarray) -> np.ndarray:
    """Return the indices of the `n_neighbors` nearest points of each query, in arbitrary order."""
    if points.shape[1] > MAX_KD_TREE_FEATURES:
        return search_brute_force(points, n_neighbors, queries)
    from scipy.spatial import KDTree

    return KDTree(points).query(queries, n_neighbors)[1].reshape(len(queries), n_neighbors)


def search_brute_force(points: np.ndarray, n_neighbors: int, queries: np.ndarray) -> np.ndarray:
    """Find the nearest neighbors by matrix products of all points with batches of queries."""
    half_norms = compute_squared_norms(points) / 2
    neighbors = np.empty((len(queries), n_neighbors), np.int64)
    for rows in iter_slices(len(queries), max(MAX_BATCH_VALUES // len(points), MIN_BATCH_ROWS)):
        # Half the squared distance, without the term that is constant in each row.
        distances = queries[rows] @ points.T
        np.subtract(half_norms, distances, out=distances)
        neighbors[rows] = _find_smallest_columns(distances, n_neighbors)
    return neighbors


def _find_smallest_columns(values: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of the `count` smallest values of each row.

    They lie in the `count` column groups with the smallest minima, so only those are partitioned.
    """
    row_count, column_count = values.shape
    group_count = column_count // COLUMN_GROUP_SIZE
    if count == 1:
        return values.argmin(axis=1)[:, None]
    if group_count < 4 * count:
        return np.argpartition(values, count - 1, axis=1)[:, :count]
    grouped_count = COLUMN_GROUP_SIZE * group_count
    minima = values[:, :grouped_count].reshape(row_count, -1, group_count).min(axis=1)
    best_groups = np.argpartition(minima, count - 1, axis=1)[:, :count, None]
    group_columns = best_groups + group_count * np.arange(COLUMN_GROUP_SIZE)
    ungrouped_columns = np.tile(np.arange(grouped_count, column_count), (row_count, 1))
    candidates = np.hstack([group_columns.reshape(row_count, -1), ungrouped_columns])
    best = np.argpartition(np.take_along_axis(values, candidates, 1), count - 1, axis=1)[:, :count]
    return np.take_along_axis(candidates, best, 1)


def find_neighbors_in_cell(
    n_neighbors: int, points: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `n_neighbors` nearest points of each query, and their squared distances.

    The points of a cell are close together, so they are centered to avoid cancellation.
    """
    center = points.mean(axis=0)
    points, queries = points - center, queries - center
    neighbors = find_nearest_neighbors(points, min(n_neighbors, len(points)), queries)
    squared_distances = [compute_squared_norms(points[column] - queries) for column in neighbors.T]
    return neighbors, np.column_stack(squared_distances)
