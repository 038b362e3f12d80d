"""Shortest paths: in a complete graph, in a sparse graph, and to the nearest nodes only."""

import heapq
from typing import TYPE_CHECKING

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily

if TYPE_CHECKING:
    from scipy.sparse import csr_array

LENGTH_RESOLUTION = 2.0**-36
"""Sums of multiples of this are exact, so a path has the same length in both directions."""


def compute_all_shortest_paths(edge_lengths: np.ndarray) -> np.ndarray:
    """Return the shortest path lengths in the complete graph with symmetric `edge_lengths`.

    `scipy.sparse.csgraph.floyd_warshall` makes a whole `learning_metric` call over 10% slower;
    see the benchmark `metric.shortest_paths`.
    """
    paths = _run_floyd_warshall(edge_lengths.astype(np.float64))
    return np.minimum(paths, paths.T)


@compile_lazily
def _run_floyd_warshall(paths: np.ndarray) -> np.ndarray:
    """Update `paths` in place. A row stays in the cache for a block of 32 intermediate nodes."""
    node_count = len(paths)
    for first in range(0, node_count, 32):
        last = min(first + 32, node_count)
        # The rows of the block's own nodes must be updated before the other rows use them.
        for k in range(first, last):
            from_k = paths[k].copy()
            for i in range(first, last):
                row, to_k = paths[i], paths[i, k]
                for j in range(node_count):
                    row[j] = min(row[j], to_k + from_k[j])
        block = paths[first:last].copy()
        for i in range(node_count):
            row = paths[i]
            for k in range(first, last):
                from_k, to_k = block[k - first], row[k]
                for j in range(node_count):
                    row[j] = min(row[j], to_k + from_k[j])
    return paths


@compile_lazily
def compute_min_plus_product(
    nodes: np.ndarray, edge_lengths: np.ndarray, paths: np.ndarray
) -> np.ndarray:
    """Return, for each source i, the minimum over e of edge_lengths[i, e] + paths[nodes[i, e]]."""
    product = np.full((len(nodes), paths.shape[1]), np.inf)
    for i in range(len(nodes)):
        row = product[i]
        for edge in range(nodes.shape[1]):
            from_node, to_node = paths[nodes[i, edge]], edge_lengths[i, edge]
            for j in range(len(row)):
                row[j] = min(row[j], to_node + from_node[j])
    return product


def build_sparse_graph(
    starts: np.ndarray, ends: np.ndarray, lengths: np.ndarray, node_count: int
) -> csr_array:
    """Return the undirected graph with these edges, which may contain duplicates."""
    from scipy.sparse import csr_array

    flat_indices = np.minimum(starts, ends) * node_count + np.maximum(starts, ends)
    flat_indices, first = np.unique(flat_indices, return_index=True)
    steps = np.floor(lengths[first].astype(np.float64) / LENGTH_RESOLUTION) + 1
    coordinates = np.array(np.divmod(flat_indices, node_count), np.int32)
    upper = csr_array((steps * LENGTH_RESOLUTION, coordinates), shape=(node_count, node_count))
    return upper + upper.T


def compute_sparse_shortest_paths(graph: csr_array, sources: range) -> np.ndarray:
    """Return the shortest path length from each of `sources` to every node."""
    from scipy.sparse import csgraph

    return csgraph.dijkstra(graph, indices=np.asarray(sources))


@compile_lazily
def find_nearest_by_path(
    first_nodes: np.ndarray, first_lengths: np.ndarray, neighbors: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each source's k nearest nodes and their distances, given its k first edges.

    This is Dijkstra's algorithm, stopped after k nodes. `csgraph.dijkstra` returns a distance for
    every node, which would make the total cost quadratic. The result is exact for the complete
    graph if `neighbors` lists each node's k shortest edges: a path with any other edge is longer
    than the paths to k other nodes.
    """
    source_count, count = first_nodes.shape
    nearest, distances = np.empty_like(first_nodes), np.empty(first_nodes.shape)
    last_source = np.full(len(neighbors), -1)
    for i in range(source_count):
        heap = [(np.float64(first_lengths[i, edge]), first_nodes[i, edge]) for edge in range(count)]
        heapq.heapify(heap)
        rank, max_distance = 0, first_lengths[i].max()
        while rank < count:
            distance, node = heapq.heappop(heap)
            if last_source[node] != i:
                last_source[node], nearest[i, rank], distances[i, rank] = i, node, distance
                rank += 1
                for edge in range(neighbors.shape[1]):
                    extended = distance + lengths[node, edge]
                    if extended < max_distance:
                        heapq.heappush(heap, (extended, neighbors[node, edge]))
    return nearest, distances
