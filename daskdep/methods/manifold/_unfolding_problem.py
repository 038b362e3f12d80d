"""Builds the constraints and the objective of `unfold` from a set of landmark rows."""

from typing import NamedTuple

import numpy as np

from daskdep.methods.manifold._unfolding_solvers import MAX_EXACT_NODES, CompactnessPenalty
from daskdep.stats.kernel_approximation import fit_nystrom, get_kernel_points
from daskdep.stats.kernel_pca import require_variation
from daskdep.stats.neighbors import find_sorted_neighbors, find_unique_rows
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.gram import Kernel, compute_squared_norms
from daskdep_workers.kernels.manifold.stress import ObjectiveMatrix
from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.neighbor_graph import (
    MAX_NEIGHBORS,
    NeighborGraph,
    choose_neighbor_count,
    connect_components,
)

MAX_INTRINSIC_DIMENSION = 12
MAX_DIMENSION_ROWS = 256
TARGET_NYSTROM_TOL = 1e-6
MAX_TARGET_LANDMARKS = 64
"""Applies only to data that is too large for the exact solver."""


class DistanceConstraints(NamedTuple):
    """The connected neighbor graph of the distinct rows, which are its nodes."""

    graph: NeighborGraph
    points: np.ndarray
    node_indices: np.ndarray
    """The node of each row."""
    neighbors: np.ndarray
    """The candidate neighbors of each node, nearest first. The graph uses `n_neighbors`."""
    n_neighbors: int
    max_safe_neighbors: int
    """The number of neighbors beyond which an edge is a short circuit."""
    n_connected_components: int
    """Before they were joined."""


def build_constraints(x: np.ndarray, n_neighbors: int | None) -> DistanceConstraints:
    points, node_indices = find_unique_rows(x)
    neighbors = find_sorted_neighbors(points, n_neighbors or MAX_NEIGHBORS)
    max_safe = choose_neighbor_count(points, neighbors[:, :MAX_NEIGHBORS])
    n_neighbors = neighbors.shape[1] if n_neighbors else max_safe
    graph = NeighborGraph.from_neighbors(points, neighbors[:, :n_neighbors])
    connected, component_count = connect_components(graph, points), graph.find_components()[0]
    return DistanceConstraints(
        connected, points, node_indices, neighbors, n_neighbors, max_safe, component_count
    )


def collect_graph_notes(constraints: DistanceConstraints) -> list[str]:
    notes = []
    if (count := constraints.n_connected_components) > 1:
        notes.append(
            f"The neighbor graph was disconnected: its {count} components were joined by their "
            "shortest edges, so their relative positions are not meaningful."
        )
    if constraints.max_safe_neighbors < min(constraints.n_neighbors, MAX_NEIGHBORS):
        notes.append(
            f"With n_neighbors above {constraints.max_safe_neighbors}, some edges join distant "
            "parts of the graph. Such short circuits may prevent unfolding."
        )
    return notes


def estimate_intrinsic_dimension(constraints: DistanceConstraints) -> int:
    """Return the maximum-likelihood estimate from the distances to the nearest neighbors."""
    points = constraints.points
    indices = np.arange(0, len(points), len(points) // MAX_DIMENSION_ROWS + 1)
    distances = np.sqrt(
        [
            compute_squared_norms(points[neighbors] - points[indices])
            for neighbors in constraints.neighbors[indices].T
        ]
    )
    mean_log_ratio = np.log(distances[-1] / distances[:-1]).sum() / max(distances[:-1].size, 1)
    return round(1 / max(mean_log_ratio, 1 / MAX_INTRINSIC_DIMENSION))


def build_objective(
    data: BlockDataset, rows: RowBlock, target_kernel: Kernel | None, node_indices: np.ndarray
) -> ObjectiveMatrix:
    """Return HKH over the nodes, where K is the kernel of y, or the identity without y."""
    counts = np.bincount(node_indices).astype(np.float64)
    if target_kernel is None:
        return ObjectiveMatrix.for_variance(counts)
    max_landmarks = data.n_samples if data.n_samples <= MAX_EXACT_NODES else MAX_TARGET_LANDMARKS
    feature_map = fit_nystrom(
        data, "y", target_kernel, tol=TARGET_NYSTROM_TOL, max_landmarks=max_landmarks
    )
    features = feature_map.compute_features(get_kernel_points(rows, "y", target_kernel))
    node_features = sum_by_label(features - features.mean(axis=0), node_indices, len(counts))
    require_variation("y", (np.abs(node_features) > 1e-9 * np.abs(features).max(initial=0)).any())
    return ObjectiveMatrix(counts, node_features, 0.0)


def build_compactness_penalty(
    data: BlockDataset, rows: RowBlock, objective: ObjectiveMatrix, weight: float, n_components: int
) -> CompactnessPenalty | None:
    """Return None unless y holds classes and `weight` is positive."""
    if not (weight and "y" in data.views and data.views["y"].holds_class_codes):
        return None
    class_sizes = np.bincount(rows["y"], minlength=objective.target_features.shape[1])
    class_features = objective.target_features / np.sqrt(np.maximum(class_sizes, 1))
    n_axes = min(n_components, int(np.count_nonzero(class_sizes)) - 1)
    return CompactnessPenalty(weight, class_features, n_axes)
