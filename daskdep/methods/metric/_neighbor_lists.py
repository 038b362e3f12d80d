"""Finds each row's nearest fitted rows in the learning metric, without a distance matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from daskdep.methods.metric._tiling import (
    Array,
    Lazy,
    assemble_tiles,
    compute_batch_sizes,
    split_rows,
    split_rows_lazily,
)
from daskdep_workers.execution import Deferred, identity, share_blocks
from daskdep_workers.kernels.metric.line_metric import LineMetric
from daskdep_workers.kernels.metric.neighbors import (
    NeighborLists,
    build_search_index,
    concatenate_lists,
    merge_lists,
    query_search_index,
    remove_self_matches,
    select_nearest,
)
from daskdep_workers.kernels.metric.shortest_paths import find_nearest_by_path
from daskdep_workers.mmap_cache import MemoryMappedValue
from daskdep_workers.patterns import map_tasks

MAX_INDEX_VALUES = 4_000_000
"""The size of one shard's search index, which is memory-mapped between tasks."""

type NeighborBatches = Sequence[Lazy[NeighborLists]]
"""The neighbor lists of consecutive batches of `NeighborSearch.batch_size` queries."""


@dataclass(frozen=True)
class NeighborSearch:
    """A k-nearest-neighbor search. All rows are given by their logits."""

    metric: LineMetric
    batch_size: int = 2048
    max_exact_rows: int = 8192
    """With more fitted rows than this, only candidates from a search index are evaluated."""
    max_index_values: int = MAX_INDEX_VALUES
    base_candidate_count: int = 200
    """A query has this many candidates in all shards together, and 4 more for each neighbor."""

    def find_by_line(self, queries: Array, fitted: Array, n_neighbors: int) -> NeighborBatches:
        """Return each query's nearest fitted rows by line distance.

        The fitted rows are assigned to shards round-robin, so each shard holds a similar fraction
        of any query's neighbors. A batch of queries searches the shards in a chain of tasks.
        """
        row_count, kernel_count = fitted.shape
        is_exact = row_count <= self.max_exact_rows
        if is_exact:
            shard_count = math.ceil(row_count / self.batch_size)
        else:
            shard_count = math.ceil(row_count * (kernel_count + 20) / self.max_index_values)
        query_batches = split_rows_lazily(queries, self.batch_size)
        batches: NeighborBatches = []
        for shard in range(shard_count):
            (logits,) = split_rows_lazily(fitted[shard::shard_count], row_count)
            index = logits if is_exact else Deferred(_build_mapped_index, self.metric, logits)
            (shared_index,) = share_blocks([index], "index")
            search = partial(self._search_shard, n_neighbors, range(shard, row_count, shard_count))
            pairs = zip_longest(query_batches, batches)  # The first shard has no previous lists.
            calls = [Deferred(search, shared_index, *pair) for pair in pairs]
            batches = share_blocks(calls, "neighbors")
        return batches

    def find_among_fitted(
        self, logits: Array, n_neighbors: int, *, by_path: bool = False
    ) -> NeighborBatches:
        """Return each fitted row's nearest other rows, by line or by shortest path."""
        batches = self.find_by_line(logits, logits, n_neighbors + 1)
        if by_path:
            graph = compute_lists(batches)
            parts = zip(*(split_rows(values, self.batch_size) for values in graph), strict=True)
            batches = refine_by_path([NeighborLists(*part) for part in parts], graph)
        calls = [
            Deferred(remove_self_matches, batch, index * self.batch_size)
            for index, batch in enumerate(batches)
        ]
        return share_blocks(calls, "neighbor_lists")

    def make_outputs(
        self, batches: NeighborBatches, row_count: int, n_neighbors: int, *, lazy: bool
    ) -> dict[str, Array]:
        names = ("neighbors", "neighbor_distance")
        if not lazy:
            return dict(zip(names, compute_lists(batches), strict=True))
        chunks = [compute_batch_sizes(row_count, self.batch_size), [n_neighbors]]
        return {
            name: assemble_tiles(
                {(i, 0): Deferred(getattr, batch, field) for i, batch in enumerate(batches)},
                chunks,
                dtype,
                name=name,
                lazy=True,
            )
            for name, field, dtype in zip(
                names, NeighborLists._fields, (np.int64, np.float64), strict=True
            )
        }

    def _search_shard(
        self,
        n_neighbors: int,
        shard_rows: range,
        index: MemoryMappedValue | np.ndarray,
        queries: np.ndarray,
        previous: NeighborLists | None,
    ) -> NeighborLists:
        """Merge one shard's nearest rows into `previous`. A missing query gets -1 and NaN."""
        finite_queries = np.nan_to_num(queries)
        if isinstance(index, MemoryMappedValue):
            total_count = self.base_candidate_count + 4 * n_neighbors
            count = max(math.ceil(total_count / shard_rows.step), 2 * n_neighbors)
            lists = query_search_index(
                self.metric, finite_queries, index.load(), n_neighbors, count
            )
        else:
            distances = self.metric.compute_cross_distances(finite_queries, index)
            lists = select_nearest(distances, n_neighbors)
        lists = lists._replace(indices=shard_rows.start + shard_rows.step * lists.indices)
        if previous is not None:
            lists = merge_lists(n_neighbors, previous, lists)
        is_missing = np.isnan(queries[:, :1])
        return NeighborLists(
            np.where(is_missing, -1, lists.indices), np.where(is_missing, np.nan, lists.distances)
        )


def compute_lists(batches: NeighborBatches) -> NeighborLists:
    return concatenate_lists(map_tasks(identity, batches, name="neighbors"))


def refine_by_path(batches: NeighborBatches, graph: NeighborLists) -> NeighborBatches:
    """Convert lists by line distance to lists by shortest path through the fitted rows' `graph`."""
    (shared_graph,) = share_blocks([graph], "neighbor_graph")
    calls = [Deferred(_refine_batch, shared_graph, batch) for batch in batches]
    return share_blocks(calls, "nearest_by_path")


def _build_mapped_index(metric: LineMetric, logits: np.ndarray) -> MemoryMappedValue:
    return MemoryMappedValue(build_search_index(metric, logits))


def _refine_batch(graph: NeighborLists, first_edges: NeighborLists) -> NeighborLists:
    indices, distances = map(np.copy, first_edges)
    is_present = indices[:, 0] >= 0
    indices[is_present], distances[is_present] = find_nearest_by_path(
        indices[is_present], distances[is_present], *graph
    )
    return NeighborLists(indices, distances)
