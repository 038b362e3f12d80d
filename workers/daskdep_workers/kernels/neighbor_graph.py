"""The k-nearest-neighbor graph of distinct points, its geodesics and its Laplacian spectrum."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskdep_workers.kernels.expansion import compute_leading_eigenpairs, iter_row_slices
from daskdep_workers.kernels.gram import compute_squared_norms

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

MAX_NEIGHBORS = 8
"""The limit when the number of neighbors is selected automatically."""
SOURCE_NODE_COUNT = 32
MIN_SHORT_CIRCUIT_RATIO = 8
"""The geodesic distance between the endpoints of a short-circuit edge, divided by its length."""
MAX_DISTANCE_BATCH_VALUES = 2**21
MAX_DENSE_NODES = 600
MAX_LEVEL_SIZE_FACTOR = 12
"""Sparse LU fills in if a breadth-first level has more nodes than this times √(node count)."""


class NeighborGraph(NamedTuple):
    """An undirected graph on `node_count` points, weighted by Euclidean distance."""

    node_count: int
    edges: np.ndarray
    """Pairs of node indices, the smaller first."""
    lengths: np.ndarray

    @classmethod
    def from_pairs(cls, points: np.ndarray, pairs: np.ndarray) -> NeighborGraph:
        """Build the graph from pairs of node indices, in any order and with duplicates."""
        node_count = len(points)
        edge_keys = np.unique(np.sort(pairs) @ [node_count, 1])
        edges = np.column_stack(np.divmod(edge_keys, node_count))
        return cls(node_count, edges, _compute_edge_lengths(points, edges))

    @classmethod
    def from_neighbors(cls, points: np.ndarray, neighbors: np.ndarray) -> NeighborGraph:
        """Build the graph that connects point i to the points in `neighbors[i]`."""
        return cls.from_pairs(points, _list_neighbor_pairs(neighbors))

    def build_incidence(self) -> csr_array:
        """Return the edges × nodes incidence matrix, which maps coordinates to edge vectors."""
        from scipy.sparse import csr_array

        edge_count = len(self.edges)
        signs, row_offsets = np.tile([1.0, -1.0], edge_count), 2 * np.arange(edge_count + 1)
        return csr_array(
            (signs, self.edges.ravel(), row_offsets), shape=(edge_count, self.node_count)
        )

    def build_laplacian(self) -> csc_array:
        """Return the unweighted graph Laplacian."""
        incidence = self.build_incidence()
        return (incidence.T @ incidence).tocsc()

    def build_adjacency(self) -> csr_array:
        """Return the upper triangle of the matrix of edge lengths."""
        from scipy.sparse import csr_array

        return csr_array(
            (self.lengths, tuple(self.edges.T)), shape=(self.node_count, self.node_count)
        )

    def compute_geodesics(self, max_sources: int) -> tuple[np.ndarray, np.ndarray]:
        """Return evenly spaced source nodes, and their shortest-path distances to all nodes."""
        from scipy.sparse.csgraph import dijkstra

        sources = np.arange(0, self.node_count, self.node_count // max_sources + 1)
        return sources, dijkstra(self.build_adjacency(), directed=False, indices=sources)

    def find_components(self) -> tuple[int, np.ndarray]:
        """Return the number of connected components, and each node's component."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self.build_adjacency(), directed=False)


def _list_neighbor_pairs(neighbors: np.ndarray) -> np.ndarray:
    return np.column_stack([np.arange(neighbors.size) // neighbors.shape[1], neighbors.ravel()])


def _compute_edge_lengths(points: np.ndarray, edges: np.ndarray) -> np.ndarray:
    squared_lengths = [
        compute_squared_norms(points[edges[rows, 0]] - points[edges[rows, 1]])
        for rows in iter_row_slices(len(edges))
    ]
    return np.sqrt(np.concatenate(squared_lengths))


def sort_neighbors(points: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Sort each point's `neighbors` by distance, and remove the first, which is the point."""
    neighbors = np.sort(neighbors)
    lengths = _compute_edge_lengths(points, _list_neighbor_pairs(neighbors))
    order = np.argsort(lengths.reshape(neighbors.shape).astype(np.float32), kind="stable")
    return np.take_along_axis(neighbors, order, 1)[:, 1:]


def choose_neighbor_count(points: np.ndarray, neighbors: np.ndarray) -> int:
    """Return how many of the sorted `neighbors` can be connected without a short-circuit edge."""
    for count in range(2, neighbors.shape[1]):
        graph = NeighborGraph.from_neighbors(points, neighbors[:, :count])
        if graph.find_components()[0] == 1 and _has_short_circuit(
            graph, points, neighbors[:, count]
        ):
            return count
    return neighbors.shape[1]


def _has_short_circuit(graph: NeighborGraph, points: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether a new edge from some node i to `targets[i]` joins geodesically distant nodes.

    An edge between the two ends of the graph closes a loop, and does not count.
    """
    geodesics = graph.compute_geodesics(SOURCE_NODE_COUNT // 2)[1]
    # By the triangle inequality, these are lower bounds of the endpoints' geodesic distances.
    separations = np.abs(geodesics - geodesics[:, targets]).max(axis=0)
    lengths = _compute_edge_lengths(points, _list_neighbor_pairs(targets[:, None]))
    lengths = np.maximum(lengths, 1.5 * np.median(graph.lengths))
    is_distant = separations > np.maximum(MIN_SHORT_CIRCUIT_RATIO * lengths, geodesics.mean())
    eccentricities = geodesics.max(axis=1)
    diameter, radius = eccentricities.max(), eccentricities.min()
    closes_loop = (separations > 0.85 * diameter) & (diameter > 1.5 * radius)
    return bool((is_distant & ~closes_loop).any())


def compute_geodesic_embedding(graph: NeighborGraph, n_components: int) -> np.ndarray:
    """Run landmark Isomap: classical scaling of a few source nodes, extended to all nodes."""
    sources, geodesics = graph.compute_geodesics(SOURCE_NODE_COUNT + 2 * n_components)
    centered = np.square(geodesics, out=geodesics)
    centered -= centered[:, sources].mean(axis=1, keepdims=True)
    centered -= centered.mean(axis=0)
    values, vectors = compute_leading_eigenpairs(-centered[:, sources] / 2, n_components)
    embedding = centered.T @ (vectors / -2 / np.sqrt(values))
    return np.pad(embedding, ((0, 0), (0, n_components - len(values))))


def connect_components(graph: NeighborGraph, points: np.ndarray) -> NeighborGraph:
    """Add the shortest outgoing edge of each component but the largest, until one is left."""
    half_norms = compute_squared_norms(points) / 2
    batch_size = max(MAX_DISTANCE_BATCH_VALUES // graph.node_count, 1)
    while (components := graph.find_components())[0] > 1:
        labels = components[1]
        nodes = np.flatnonzero(labels != np.bincount(labels).argmax())
        nearest_nodes = []
        for batch in np.array_split(nodes, -(-len(nodes) // batch_size)):
            # Half the squared distance, without the term that is constant in each row.
            distances = half_norms - points[batch] @ points.T
            distances[labels[batch, None] == labels] = np.inf
            nearest_nodes.append(distances.argmin(axis=1))
        candidates = np.column_stack([nodes, np.concatenate(nearest_nodes)])
        candidates = candidates[
            np.argsort(_compute_edge_lengths(points, candidates), kind="stable")
        ]
        shortest = candidates[np.unique(labels[candidates[:, 0]], return_index=True)[1]]
        graph = NeighborGraph.from_pairs(points, np.vstack([graph.edges, shortest]))
    return graph


def compute_laplacian_eigenpairs(graph: NeighborGraph, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` smallest nonzero eigenpairs of a connected graph's Laplacian."""
    from scipy.linalg import eigh
    from scipy.sparse import eye_array
    from scipy.sparse.csgraph import dijkstra
    from scipy.sparse.linalg import LinearOperator, eigsh, splu

    node_count, laplacian = graph.node_count, graph.build_laplacian()
    if node_count <= max(MAX_DENSE_NODES, 4 * count):
        return eigh(laplacian.toarray(), subset_by_index=(1, min(count, node_count - 1)))
    initial = np.random.default_rng(0).standard_normal(node_count)
    levels = dijkstra(graph.build_adjacency(), directed=False, indices=0, unweighted=True)
    if np.bincount(levels.astype(np.int64)).max() > MAX_LEVEL_SIZE_FACTOR * np.sqrt(node_count):
        values, vectors = eigsh(
            laplacian, count + 1, which="SA", v0=initial, ncv=4 * count + 20, tol=1e-4
        )
    else:
        shift = 1 / node_count**2
        shifted = (laplacian + shift * eye_array(node_count)).tocsc()
        factorization = splu(shifted, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        inverse = LinearOperator(laplacian.shape, factorization.solve, dtype=float)
        values, vectors = eigsh(
            laplacian, count + 1, sigma=-shift, OPinv=inverse, v0=initial, tol=1e-8
        )
    order = np.argsort(values)[1:]
    return values[order], vectors[:, order]
