"""The search for HSIC clusters among the centered kernel features of a subsample."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.clustering._label_structures import MAX_AUTO_CLUSTERS, make_tree_structure
from daskdep.stats.neighbors import find_sorted_neighbors, find_unique_rows
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums, LabelStructure
from daskdep_workers.kernels.clustering.local_search import (
    compute_boundary_fraction,
    initialize_labels,
    merge_and_split,
    optimize_labels,
    reorder_clusters,
)
from daskdep_workers.kernels.clustering.trees import ClusterTree
from daskdep_workers.kernels.kmeans import fit_kmeans
from daskdep_workers.kernels.memberships import find_nearest_centers
from daskdep_workers.kernels.neighbor_graph import (
    MAX_NEIGHBORS,
    NeighborGraph,
    choose_neighbor_count,
    compute_laplacian_eigenpairs,
    connect_components,
)
from daskdep_workers.kernels.pca import compute_principal_axes
from daskdep_workers.kernels.ranking import find_first_maximum
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_parallel_iterations

EXTRA_SEARCH_COMPONENTS = 48
"""Restarts use this many principal components, plus one per cluster."""
RESTART_TOL = 1e-4
MAX_ITER_NO_IMPROVEMENT = 2
REFINED_RESTART_COUNT = 3
"""This many of the best restarts are optimized on all features."""
MIN_SILHOUETTE_CLUSTERS = 16
"""Every number of clusters up to this is evaluated."""
MAX_SILHOUETTE_ROWS = 1024
MAX_TREE_ITER = 10
MIN_ROWS_PER_CLUSTER = 4
"""With fewer, neither cluster separation nor the neighbor graph is examined."""
MAX_BOUNDARY_FRACTION = 0.03
"""Clusters are well separated if at most this fraction of the rows is near a boundary."""
MAX_CUT_RATIO = 0.25
"""Graph-initialized labels must cut less than this fraction of the edges that the optimum cuts."""

SEPARATED_CLUSTERS_NOTE = (
    "The flat clusters are well separated, so they were kept and structure only orders them."
)
NEIGHBOR_GRAPH_NOTE = (
    "The labels with the largest objective assign nearest neighbors to unrelated clusters, so a "
    "local optimum that preserves the neighbor graph was returned."
)


class SubsampleClustering(NamedTuple):
    labels: np.ndarray
    structure: LabelStructure
    """The structure under which `labels` are a local optimum."""
    notes: list[str]


class _RestartState(NamedTuple):
    rng: np.random.Generator
    n_components: int
    """The number of principal components for the initial k-means."""
    labels: np.ndarray | None = None
    objective: float = -np.inf
    rejection_count: int = 0


def select_cluster_count(features: np.ndarray, seed: int) -> int:
    """Maximize the mean silhouette of k-means, trying larger numbers while the best one grows."""
    from scipy.spatial.distance import pdist, squareform
    from sklearn.metrics import silhouette_score

    rng = make_generator(seed, "count")
    points = _project_features(rng.permutation(features)[:MAX_SILHOUETTE_ROWS], 0, seed)
    distances = squareform(pdist(points))
    scores: list[float] = []
    for count in range(2, min(MAX_AUTO_CLUSTERS, len(points) - 1) + 1):
        if count > MIN_SILHOUETTE_CLUSTERS and count > 1.3 * (2 + np.argmax(scores)):
            break
        labels = find_nearest_centers(points, fit_kmeans(points, count, rng))
        if len(np.unique(labels)) == count:
            scores.append(silhouette_score(distances, labels, metric="precomputed"))
        else:
            scores.append(-1)
    return 2 + find_first_maximum(np.array(scores))


def cluster_subsample(
    structure: LabelStructure, features: np.ndarray, n_restarts: int, seed: int
) -> SubsampleClustering:
    """Maximize the objective, unless that splits separated clusters or cuts the neighbor graph."""
    separated = _find_separated_clusters(structure, features, n_restarts, seed)
    if separated is not None:
        flat = LabelStructure.make_flat(structure.n_clusters)
        return SubsampleClustering(separated, flat, [SEPARATED_CLUSTERS_NOTE])
    labels = search_labels(structure, features, n_restarts, seed)
    if np.array_equal(structure.similarity, np.eye(structure.n_clusters)):
        labels = renumber_by_first_occurrence(labels)
    graph_labels = _find_graph_preserving_labels(structure, features, labels, seed)
    if graph_labels is not None:
        return SubsampleClustering(graph_labels, structure, [NEIGHBOR_GRAPH_NOTE])
    return SubsampleClustering(labels, structure, [])


def search_labels(
    structure: LabelStructure, features: np.ndarray, n_restarts: int, seed: int
) -> np.ndarray:
    """Return the best labels of `n_restarts` iterated local searches."""
    n_clusters = structure.n_clusters
    points = _project_features(features, n_clusters, seed)
    component_counts = [points.shape[1], n_clusters, points.shape[1], 2]
    starts = [
        _RestartState(make_generator(seed, "restart", index), component_counts[index % 4])
        for index in range(n_restarts)
    ]
    runs = run_parallel_iterations(
        partial(_take_search_step, structure, points),
        starts,
        name="restarts",
        max_iter=4 * n_clusters,
        until=_has_stopped_improving,
    )
    ranked = sorted((run.state for run in runs), key=lambda state: -np.float32(state.objective))
    refined = [
        optimize_labels(structure, features, state.labels)
        for state in ranked[:REFINED_RESTART_COUNT]
        if state.labels is not None
    ]
    return refined[find_first_maximum(np.array([objective for _, objective in refined]))][0]


def renumber_by_first_occurrence(labels: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(np.unique(labels, return_index=True)[1]))[labels]


def fit_cluster_tree(clusters: ClusterSums) -> ClusterTree:
    """Approximate the optimal label kernel, the Gram matrix of the cluster means, by a tree."""
    from scipy.spatial.distance import pdist, squareform

    return ClusterTree.from_distances(squareform(pdist(clusters.means, "sqeuclidean")))


def learn_hierarchy(features: np.ndarray, start: SubsampleClustering) -> SubsampleClustering:
    """Alternate between fitting a tree to the clusters and the clusters to the tree."""
    labels, n_clusters = start.labels, start.structure.n_clusters
    for _ in range(MAX_TREE_ITER):
        tree = fit_cluster_tree(ClusterSums.from_labels(features, labels, n_clusters))
        structure, previous_labels = make_tree_structure(tree), labels
        labels, _ = optimize_labels(structure, features, labels)
        if np.array_equal(labels, previous_labels):
            break
    return SubsampleClustering(labels, structure, start.notes)


def _project_features(features: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """Return the scores on the leading principal components."""
    n_components = EXTRA_SEARCH_COMPONENTS + n_clusters
    axes = compute_principal_axes(features, n_components, make_generator(seed, "axes"))
    return features @ axes.directions[:, axes.variances > 1e-12 * axes.variances[0]]


def _take_search_step(
    structure: LabelStructure, points: np.ndarray, state: _RestartState
) -> _RestartState:
    """Optimize from k-means in the first step, and later from a merge-split of the best labels."""
    if state.labels is None:
        labels = initialize_labels(points, structure.n_clusters, state.rng, state.n_components)
    else:
        labels = merge_and_split(points, state.labels, structure.n_clusters, state.rng)
    labels = reorder_clusters(structure, points, labels, state.rng)
    labels, objective = optimize_labels(structure, points, labels, RESTART_TOL)
    if objective > state.objective + RESTART_TOL * abs(objective):
        return state._replace(labels=labels, objective=objective, rejection_count=0)
    return state._replace(rejection_count=state.rejection_count + 1)


def _has_stopped_improving(state: _RestartState) -> bool:
    return state.rejection_count >= MAX_ITER_NO_IMPROVEMENT


def _find_separated_clusters(
    structure: LabelStructure, features: np.ndarray, n_restarts: int, seed: int
) -> np.ndarray | None:
    """Return the flat clusters, ordered for `structure`, if they are well separated.

    A label kernel with off-diagonal entries favors particular cluster sizes, and would split
    clusters of other sizes.
    """
    n_clusters, is_diagonal = structure.n_clusters, not np.triu(structure.similarity, 1).any()
    if is_diagonal or len(features) < MIN_ROWS_PER_CLUSTER * n_clusters:
        return None
    labels = search_labels(LabelStructure.make_flat(n_clusters), features, n_restarts, seed)
    if compute_boundary_fraction(features, labels, n_clusters) > MAX_BOUNDARY_FRACTION:
        return None
    return reorder_clusters(structure, features, labels, make_generator(seed, "natural"))


def _find_graph_preserving_labels(
    structure: LabelStructure, features: np.ndarray, labels: np.ndarray, seed: int
) -> np.ndarray | None:
    """Return labels from a Laplacian eigenmap, if they cut far fewer edges than `labels`.

    An edge of the neighbor graph is cut if its clusters have no positive similarity. For a curve
    that passes close to itself, the maximum of the objective takes a shortcut that cuts edges.
    """
    n_clusters, is_related = structure.n_clusters, structure.similarity > 0
    if structure.is_nested or is_related.sum() in (n_clusters, n_clusters**2):
        return None
    unique_rows, nodes = find_unique_rows(features)
    if len(unique_rows) < MIN_ROWS_PER_CLUSTER * n_clusters:
        return None
    neighbors = find_sorted_neighbors(unique_rows, MAX_NEIGHBORS)
    neighbors = neighbors[:, : choose_neighbor_count(unique_rows, neighbors)]
    graph = connect_components(NeighborGraph.from_neighbors(unique_rows, neighbors), unique_rows)
    sources, targets = np.unique(nodes, return_index=True)[1][graph.edges].T

    def count_cut_edges(labels: np.ndarray) -> int:
        return int(np.count_nonzero(~is_related[labels[sources], labels[targets]]))

    if not (cut_count := count_cut_edges(labels)):
        return None
    eigenvalues, eigenvectors = compute_laplacian_eigenpairs(graph, 2)
    embedding, rng = (eigenvectors / np.sqrt(eigenvalues))[nodes], make_generator(seed, "untorn")
    start = initialize_labels(embedding, n_clusters, rng)
    start = reorder_clusters(structure, embedding, start, rng)
    graph_labels, _ = optimize_labels(structure, features, start)
    return graph_labels if count_cut_edges(graph_labels) < MAX_CUT_RATIO * cut_count else None
