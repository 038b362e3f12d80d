"""Lists of nearest neighbors, and an approximate search for them by line distance."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.metric.fisher import compute_hellinger_embedding
from daskdep_workers.kernels.metric.line_metric import LineMetric

MEMBERSHIP_WEIGHT = 0.02
"""See `compute_hellinger_embedding`."""
MAX_INDEX_DIMENSIONS = 16
MAX_EMBEDDING_ROWS = 20_000
"""The number of rows that are embedded at once, and that the index's basis is estimated from."""


class NeighborLists(NamedTuple):
    """The indices of each row's neighbors and the distances to them, the nearest first."""

    indices: np.ndarray
    distances: np.ndarray


def select_nearest(
    distances: np.ndarray, n_neighbors: int, indices: np.ndarray | None = None
) -> NeighborLists:
    """Return each row's smallest distances with their `indices`, by default the column indices."""
    count = min(n_neighbors, distances.shape[1])
    columns = np.sort(np.argpartition(distances, count - 1, axis=1)[:, :count], axis=1)
    order = np.argsort(np.take_along_axis(distances, columns, 1), axis=1, kind="stable")
    columns = np.take_along_axis(columns, order, 1)
    selected = columns if indices is None else np.take_along_axis(indices, columns, 1)
    return NeighborLists(selected, np.take_along_axis(distances, columns, 1))


def merge_lists(n_neighbors: int, first: NeighborLists, second: NeighborLists) -> NeighborLists:
    """Return the nearest neighbors in two sets of lists for the same rows."""
    indices, distances = map(np.hstack, zip(first, second, strict=True))
    return select_nearest(distances, n_neighbors, indices)


def concatenate_lists(batches: Sequence[NeighborLists]) -> NeighborLists:
    """Join the lists of consecutive row batches."""
    return NeighborLists(*map(np.vstack, zip(*batches, strict=True)))


def remove_self_matches(lists: NeighborLists, first_row: int) -> NeighborLists:
    """Drop each row from its own list, or the farthest entry if its duplicates displaced it."""
    is_self = lists.indices == first_row + np.arange(len(lists.indices))[:, None]
    is_self[~is_self.any(axis=1), -1] = True
    return NeighborLists(*(values[~is_self].reshape(len(values), -1) for values in lists))


def build_search_index(metric: LineMetric, logits: np.ndarray) -> dict[str, np.ndarray]:
    """Return `logits` with the leading principal components of their Hellinger embedding."""
    batch_count = math.ceil(len(logits) / MAX_EMBEDDING_ROWS)
    subsample = _embed_logits(metric, logits[::batch_count])
    subsample -= subsample.mean(axis=0)
    basis = np.linalg.eigh(subsample.T @ subsample)[1][:, -MAX_INDEX_DIMENSIONS:]
    batches = np.array_split(logits, batch_count)
    points = np.vstack([_embed_logits(metric, batch) @ basis for batch in batches])
    return {"logits": logits, "basis": basis, "points": points}


def query_search_index(
    metric: LineMetric,
    queries: np.ndarray,
    index: Mapping[str, np.ndarray],
    n_neighbors: int,
    candidate_count: int,
) -> NeighborLists:
    """Select `candidate_count` rows per query with a k-d tree, and rank them by line distance.

    Building the tree takes less time than the queries, so it is not stored in the index.
    """
    from scipy.spatial import KDTree

    count = min(candidate_count, len(index["logits"]))
    tree = KDTree(index["points"], leafsize=32, balanced_tree=False)
    _, candidates = tree.query(_embed_logits(metric, queries) @ index["basis"], count, eps=0.5)
    candidates = np.sort(candidates.reshape(len(queries), count), axis=1)
    distances = metric.compute_candidate_distances(queries, index["logits"], candidates)
    return select_nearest(distances, n_neighbors, candidates)


def _embed_logits(metric: LineMetric, logits: np.ndarray) -> np.ndarray:
    return compute_hellinger_embedding(logits, metric.class_proportions, MEMBERSHIP_WEIGHT)
