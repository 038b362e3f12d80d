"""K-means, to initialize other methods.

Importing scikit-learn's would slow down short calls, and SciPy's `kmeans2` resolves tied distances
differently and allocates a rows × centers matrix. `benchmarks/libraries.py` compares them.
"""

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.memberships import (
    compute_center_scores,
    find_nearest_centers,
    sum_by_label,
)

MAX_LLOYD_ITERATIONS = 10


def initialize_centers(x: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Run greedy k-means++: each center is the best of a few rows drawn by squared distance."""
    squared_norms = compute_squared_norms(x)
    center_indices, squared_distances = [], np.full(len(x), 4 * squared_norms.max())
    for cluster in range(n_clusters):
        candidate_count = 2 + int(np.log(n_clusters)) if cluster else 1
        cumulative = np.cumsum(squared_distances)
        candidates = np.searchsorted(cumulative, rng.random(candidate_count) * cumulative[-1])
        scores = compute_center_scores(x, x[candidates])
        candidate_distances = np.clip(squared_norms - 2 * scores, 0, squared_distances)
        best = candidate_distances.sum(axis=1).argmin()
        center_indices.append(candidates[best])
        squared_distances = candidate_distances[best]
    return x[center_indices]


def refine_centers(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Run a few iterations of Lloyd's algorithm. An empty cluster keeps its center."""
    for _ in range(MAX_LLOYD_ITERATIONS):
        labels = find_nearest_centers(x, centers)
        counts = np.bincount(labels, minlength=len(centers))[:, None]
        sums = sum_by_label(x, labels, len(centers))
        new_centers = np.divide(sums, counts, out=centers.copy(), where=counts > 0)
        if np.array_equal(new_centers, centers):
            break
        centers = new_centers
    return centers


def fit_kmeans(x: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cluster centers. They repeat if `x` has fewer distinct rows than `n_clusters`."""
    return refine_centers(x, initialize_centers(x, n_clusters, rng))


def fit_kmeans_by_class(
    x: np.ndarray, codes: np.ndarray, n_clusters: int, rng: np.random.Generator
) -> np.ndarray:
    """Run k-means within each class, or on all rows if there are more classes than `n_clusters`.

    Each class gets at least one center, and about in proportion to the square root of its size.
    """
    classes, class_sizes = np.unique(codes, return_counts=True)
    if n_clusters < len(classes):
        return fit_kmeans(x, n_clusters, rng)
    center_counts = np.ones(len(classes), int)
    for _ in range(n_clusters - len(classes)):
        center_counts[np.argmax(np.sqrt(class_sizes) / (center_counts + 0.5))] += 1
    allocation = zip(classes, center_counts, strict=True)
    return np.vstack([fit_kmeans(x[codes == code], count, rng) for code, count in allocation])


def compute_residual_variance(x: np.ndarray, centers: np.ndarray) -> float:
    """Return the mean squared deviation from the nearest center, per feature."""
    return float(np.mean((x - centers[find_nearest_centers(x, centers)]) ** 2))
