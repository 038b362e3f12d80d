"""Distance matrices in the learning metric, computed by tiles. Rows are given by their logits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from daskdep.methods.metric._neighbor_lists import NeighborSearch, compute_lists
from daskdep.methods.metric._tiling import (
    Array,
    Lazy,
    Tiles,
    assemble_tiles,
    compute_batch_sizes,
    split_rows_lazily,
)
from daskdep_workers.execution import Deferred, share_blocks
from daskdep_workers.kernels.metric.line_metric import LineMetric
from daskdep_workers.kernels.metric.neighbors import NeighborLists
from daskdep_workers.kernels.metric.shortest_paths import (
    build_sparse_graph,
    compute_all_shortest_paths,
    compute_min_plus_product,
    compute_sparse_shortest_paths,
)
from daskdep_workers.kernels.seeding import draw_subsample

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_EAGER_VALUES = 8192**2
"""A larger matrix is a Dask array even if the input is in memory."""
MAX_COMPLETE_GRAPH_ROWS = 2500
NEIGHBORS_PER_ROW = 8
HUBS_PER_ROW = 12
EDGES_PER_NEW_ROW = 256
"""A new row is connected to this many of its nearest rows in a sparse graph."""


@dataclass(frozen=True)
class LineDistances:
    """The lengths of the straight lines between rows."""

    metric: LineMetric

    def build_fitted_matrix(self, logits: Array, *, lazy: bool) -> Array:
        """Compute the tiles on and above the diagonal, and transpose them for the rest."""
        tile_size = self._choose_tile_size(len(logits))
        batches = split_rows_lazily(logits, tile_size)
        upper = [(i, j) for j in range(len(batches)) for i in range(j + 1)]
        calls = [
            Deferred(self._compute_tile, batches[i], batches[j] if i < j else None)
            for i, j in upper
        ]
        tiles: dict[tuple[int, ...], Lazy[np.ndarray]] = {}
        for (i, j), tile in zip(upper, share_blocks(calls, "line_tile"), strict=True):
            tiles[i, j] = tile
            tiles.setdefault((j, i), Deferred(np.transpose, tile))
        chunks = [compute_batch_sizes(len(logits), tile_size)] * 2
        return _assemble_matrix(self.metric, tiles, chunks, lazy)

    def build_cross_matrix(self, new: Array, fitted: Array, *, lazy: bool) -> Array:
        tile_size = self._choose_tile_size(max(len(new), len(fitted)))
        column_batches = split_rows_lazily(fitted, tile_size)
        tiles: Tiles = {
            (i, j): Deferred(self._compute_tile, rows, columns)
            for i, rows in enumerate(split_rows_lazily(new, tile_size))
            for j, columns in enumerate(column_batches)
        }
        chunks = [compute_batch_sizes(len(logits), tile_size) for logits in (new, fitted)]
        return _assemble_matrix(self.metric, tiles, chunks, lazy)

    def _choose_tile_size(self, row_count: int) -> int:
        """A tile takes a few seconds at most, and a large matrix has fewer, larger chunks."""
        affordable_size = 2e5 / np.sqrt(self.metric.class_proportions.size * self.metric.n_steps)
        max_size = 1024 if row_count <= 16_384 else 2048
        return min(max_size, 2 ** max(int(np.log2(affordable_size)), 7))

    def _compute_tile(self, rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
        """`columns` is None for a tile on the diagonal. A missing row gets NaN."""
        if columns is None:
            tile = self.metric.compute_pairwise_distances(rows)
        else:
            tile = self.metric.compute_cross_distances(np.nan_to_num(rows), columns)
        tile[np.isnan(rows[:, 0])] = np.nan
        return tile.astype(self.metric.dtype, copy=False)


@dataclass(frozen=True)
class GraphDistances:
    """The lengths of shortest paths whose edges are straight lines between fitted rows."""

    metric: LineMetric
    max_complete_graph_rows: int = MAX_COMPLETE_GRAPH_ROWS
    """With more fitted rows than this, the graph is sparse."""
    hub_count: int = 1024
    max_tile_values: int = 2**22

    def build_fitted_matrix(self, logits: Array, seed: int, *, lazy: bool) -> Array:
        """Run Floyd-Warshall on the complete graph, or Dijkstra's algorithm on a sparse one."""
        row_count = len(logits)
        if row_count <= self.max_complete_graph_rows:
            lengths = LineDistances(self.metric).build_fitted_matrix(logits, lazy=False)
            paths = compute_all_shortest_paths(np.asarray(lengths)).astype(self.metric.dtype)
            return _assemble_matrix(self.metric, {(0, 0): paths}, [[row_count]] * 2, lazy)
        (graph,) = share_blocks([self._build_graph(logits, seed)], "neighbor_graph")
        tile_rows, rows = self.max_tile_values // row_count, range(row_count)
        tiles: Tiles = {
            (i, 0): Deferred(self._compute_fitted_tile, graph, rows[start : start + tile_rows])
            for i, start in enumerate(rows[::tile_rows])
        }
        chunks = [compute_batch_sizes(row_count, tile_rows), [row_count]]
        return _assemble_matrix(self.metric, tiles, chunks, lazy)

    def build_cross_matrix(
        self, new: Array, fitted: Array, fitted_matrix: Array, *, lazy: bool
    ) -> Array:
        """Minimize the line from a new row to a fitted row plus that row's shortest path."""
        row_count, search = len(fitted), NeighborSearch(self.metric)
        edge_count = row_count if row_count <= self.max_complete_graph_rows else EDGES_PER_NEW_ROW
        first_edges = search.find_by_line(new, fitted, edge_count)
        tile_columns = min(self.max_tile_values // row_count, 512)
        tiles: Tiles = {
            (i, j): Deferred(self._compute_cross_tile, edges, paths)
            for j, paths in enumerate(split_rows_lazily(fitted_matrix, tile_columns))
            for i, edges in enumerate(first_edges)
        }
        chunks = [
            compute_batch_sizes(len(new), search.batch_size),
            compute_batch_sizes(row_count, tile_columns),
        ]
        return _assemble_matrix(self.metric, tiles, chunks, lazy)

    def _build_graph(self, logits: Array, seed: int) -> csr_array:
        """Connect each row to its nearest neighbors and nearest hubs, and the hubs to each other.

        With neighbors alone, each single-class region would be a separate connected component.
        The hubs, a seeded subsample of the rows, connect these and provide long straight edges.
        """
        row_count, search = len(logits), NeighborSearch(self.metric)
        hubs = draw_subsample(row_count, self.hub_count, seed, "hubs")
        hub_logits = np.asarray(logits[hubs])
        to_neighbors = compute_lists(search.find_among_fitted(logits, NEIGHBORS_PER_ROW))
        to_hubs = compute_lists(search.find_by_line(logits, hub_logits, HUBS_PER_ROW))
        ends = np.hstack([to_neighbors.indices, hubs[to_hubs.indices]])
        lengths = np.hstack([to_neighbors.distances, to_hubs.distances])

        hub_lengths = self.metric.compute_pairwise_distances(hub_logits)
        is_shortest = hub_lengths <= compute_all_shortest_paths(hub_lengths)
        first, second = np.nonzero(np.triu(is_shortest, 1))
        return build_sparse_graph(
            np.r_[np.arange(row_count).repeat(ends.shape[1]), hubs[first]],
            np.r_[ends.ravel(), hubs[second]],
            np.r_[lengths.ravel(), hub_lengths[first, second]],
            row_count,
        )

    def _compute_fitted_tile(self, graph: csr_array, sources: range) -> np.ndarray:
        return compute_sparse_shortest_paths(graph, sources).astype(self.metric.dtype)

    def _compute_cross_tile(self, first_edges: NeighborLists, paths: np.ndarray) -> np.ndarray:
        """`paths` holds rows of the symmetric fitted matrix, which are also its columns."""
        tile = compute_min_plus_product(*first_edges, np.ascontiguousarray(paths.T))
        tile[first_edges.indices[:, 0] < 0] = np.nan
        return tile.astype(self.metric.dtype, copy=False)


def _assemble_matrix(
    metric: LineMetric, tiles: Tiles, chunks: list[list[int]], lazy: bool
) -> Array:
    lazy = lazy or sum(chunks[0]) * sum(chunks[1]) > MAX_EAGER_VALUES
    return assemble_tiles(tiles, chunks, metric.dtype, name="distance", lazy=lazy)
