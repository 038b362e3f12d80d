"""Local search on the HSIC clustering objective: row moves, cluster order, and merge-split."""

import numpy as np

from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums, LabelStructure
from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.kmeans import fit_kmeans
from daskdep_workers.kernels.memberships import compute_center_scores, find_nearest_centers
from daskdep_workers.kernels.ranking import find_first_maximum

MAX_STEPS = 300
MAX_ORDERING_VALUES = 2**20
"""The number of array elements that one step of the search for a cluster order evaluates."""
MIN_RELATIVE_GAIN = 1e-10
"""Smaller gains are ties."""


def initialize_labels(
    features: np.ndarray, n_clusters: int, rng: np.random.Generator, n_columns: int | None = None
) -> np.ndarray:
    """Run k-means on the first `n_columns` features, by default all, and leave no cluster empty.

    An empty cluster receives the row that is farthest from the mean of its cluster.
    """
    points = features if n_columns is None else np.ascontiguousarray(features[:, :n_columns])
    labels = find_nearest_centers(points, fit_kmeans(points, n_clusters, rng))
    for empty_cluster in np.setdiff1d(np.arange(n_clusters), labels):
        sums, sizes = ClusterSums.from_labels(features, labels, n_clusters)
        distances = compute_squared_norms(features - sums[labels] / sizes[labels, None])
        labels[np.where(sizes[labels] > 1, distances, -1).argmax()] = empty_cluster
    return labels


def optimize_labels(
    structure: LabelStructure,
    features: np.ndarray,
    labels: np.ndarray,
    tol: float = MIN_RELATIVE_GAIN,
) -> tuple[np.ndarray, float]:
    """Move rows until the relative gain is below `tol`, and return the labels and the objective.

    All rows with a positive gain move at once. If that does not increase the objective, the half
    with the largest gains is tried, and so on.
    """
    labels, norms, n_clusters = labels.copy(), compute_squared_norms(features), structure.n_clusters
    clusters = ClusterSums.from_labels(features, labels, n_clusters)
    objective = structure.compute_objective(clusters)
    for _ in range(MAX_STEPS):
        gains = structure.compute_move_gains(features, norms, labels, clusters)
        targets, best_gains = gains.argmax(axis=1), gains.max(axis=1)
        min_gain = MIN_RELATIVE_GAIN * abs(objective)
        rows = np.flatnonzero(best_gains > min_gain)
        rows = rows[np.argsort(-best_gains[rows], kind="stable")]
        while len(rows):
            updated = _move_rows(clusters, features[rows], labels[rows], targets[rows])
            if (gain := structure.compute_objective(updated) - objective) > min_gain:
                break
            rows = rows[: len(rows) // 2]
        if not len(rows):
            break
        labels[rows], clusters, objective = targets[rows], updated, objective + gain
        if gain < tol * abs(objective):
            break
    return labels, objective


def _move_rows(
    clusters: ClusterSums, features: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> ClusterSums:
    removed = ClusterSums.from_labels(features, sources, len(clusters.sizes))
    added = ClusterSums.from_labels(features, targets, len(clusters.sizes))
    return ClusterSums(
        clusters.sums - removed.sums + added.sums, clusters.sizes - removed.sizes + added.sizes
    )


def compute_boundary_fraction(features: np.ndarray, labels: np.ndarray, n_clusters: int) -> float:
    """Return the fraction of rows whose margin to a boundary is at most 1/4 of their mean's."""
    means = ClusterSums.from_labels(features, labels, n_clusters).means
    mean_scores = compute_center_scores(means, means).T
    row_scores = compute_center_scores(features, means).T
    margins = np.take_along_axis(row_scores, labels[:, None], 1) - row_scores
    mean_margins = (mean_scores.diagonal()[:, None] - mean_scores)[labels]
    is_other_cluster = labels[:, None] != np.arange(n_clusters)
    return float(((margins <= mean_margins / 4) & is_other_cluster).any(axis=1).mean())


def reorder_clusters(
    structure: LabelStructure, features: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Renumber the clusters to maximize the objective, by swaps and reversals of their order."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    n_clusters = structure.n_clusters
    label_kernel = np.triu(structure.compute_label_kernel(np.ones(n_clusters)), 1)
    first, second = np.nonzero(label_kernel)
    if not len(first):
        return labels
    clusters = ClusterSums.from_labels(features, labels, n_clusters)
    points = clusters.means
    if not structure.is_nested:
        points = points * np.sqrt(clusters.sizes)[:, None]
    gram, weights = points @ points.T, label_kernel[first, second]
    starts = [np.arange(n_clusters), leaves_list(linkage(points, "average", optimal_ordering=True))]
    starts += [rng.permutation(n_clusters) for _ in range(min(64 // n_clusters, 6))]
    max_moves = max(MAX_ORDERING_VALUES // (len(first) + n_clusters), n_clusters)
    moves = _draw_order_moves(n_clusters, max_moves, rng)
    final_orders, final_scores = [], []
    for order in starts:
        for _ in range(MAX_STEPS):
            orders = order[moves]
            scores = gram[orders[:, first], orders[:, second]] @ weights
            if (best := find_first_maximum(scores)) == 0:
                break
            order = orders[best]
        final_orders.append(order)
        final_scores.append(scores[best])
    return np.argsort(final_orders[find_first_maximum(np.array(final_scores))])[labels]


def _draw_order_moves(n_clusters: int, max_moves: int, rng: np.random.Generator) -> np.ndarray:
    """Return permutations: the identity, swaps of two indices, and reversals of a range."""
    pairs = rng.permutation(np.column_stack(np.triu_indices(n_clusters, 1)))[: max_moves // 2]
    indices, low, high = np.arange(n_clusters), pairs[:, :1], pairs[:, 1:]
    mirrored = low + high - indices
    swaps = np.where((indices == low) | (indices == high), mirrored, indices)
    reversals = np.where((low <= indices) & (indices <= high), mirrored, indices)
    return np.vstack([indices, swaps, reversals])


def merge_and_split(
    features: np.ndarray, labels: np.ndarray, n_clusters: int, rng: np.random.Generator
) -> np.ndarray:
    """Merge two close clusters and split a dispersed one, which single-row moves cannot do."""
    clusters, labels = ClusterSums.from_labels(features, labels, n_clusters), labels.copy()
    means, sizes = clusters.means, clusters.sizes
    splits = [_bisect(features[labels == label] - means[label], rng) for label in range(n_clusters)]
    split_gains = np.array([gain for gain, _ in splits])
    split = int(np.argmax(split_gains * rng.uniform(0.4, 1, n_clusters)))
    norms = compute_squared_norms(means)
    ward_costs = (norms + norms[:, None] - 2 * means @ means.T) / (1 / sizes + 1 / sizes[:, None])
    ward_costs *= rng.uniform(0.4, 1, (n_clusters, n_clusters))
    ward_costs[np.diag_indices(n_clusters)] = ward_costs[split] = ward_costs[:, split] = np.inf
    if n_clusters > 2 and split_gains[split] > 0:
        kept, freed = np.unravel_index(ward_costs.argmin(), ward_costs.shape)
        labels[labels == freed] = kept
        labels[np.flatnonzero(labels == split)[splits[split][1]]] = freed
    return labels


def _bisect(centered: np.ndarray, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """Return the scatter that a split of one cluster explains, and the mask of one half."""
    direction = centered[rng.integers(len(centered))]
    for _ in range(4):
        mask = centered @ direction > 0
        direction = mask @ centered
    size = np.count_nonzero(mask)
    if size in (0, len(mask)):
        return 0.0, mask
    return float(direction @ direction * len(mask) / (size * (len(mask) - size))), mask
