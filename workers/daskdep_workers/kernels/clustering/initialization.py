"""Initial labels from k-means on canonical variates, which ignore view-specific structure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.kmeans import compute_residual_variance, fit_kmeans
from daskdep_workers.kernels.memberships import compute_soft_memberships, find_nearest_centers

MAX_CORRELATION = 0.98
"""Bounds the signal-to-noise weight of a variate."""
MAX_RBF_CENTERS = 40
ROWS_PER_RBF_CENTER = 25
KMEANS_RESTARTS = 3


class CanonicalVariates(NamedTuple):
    """Generalized canonical variates, each scaled by its signal-to-noise ratio."""

    scores: np.ndarray
    bias_corrected_information: float
    """The mutual information of the first variate above chance, in nats summed over the rows."""

    def assign_labels(self, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
        """Run k-means on the `n_clusters - 1` leading variates, as many as the centers span."""
        return fit_kmeans_labels(self.scores[:, : max(n_clusters - 1, 1)], n_clusters, rng)


def fit_kmeans_labels(x: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return the labels of the k-means restart with the lowest inertia; of ties, the first."""
    x = np.ascontiguousarray(x)
    restarts = [fit_kmeans(x, n_clusters, rng) for _ in range(KMEANS_RESTARTS)]
    variances = np.array([compute_residual_variance(x, centers) for centers in restarts])
    is_lowest = variances <= variances.min() * (1 + 1e-9) + 1e-20
    return find_nearest_centers(x, restarts[np.argmax(is_lowest)])


def compute_canonical_variates(
    views: Sequence[np.ndarray], ridge: float = 1e-6
) -> CanonicalVariates:
    """Solve generalized CCA for views whose features have approximately unit variance."""
    n_samples, whitened = len(views[0]), []
    for view in views:
        centered = view - view.mean(axis=0)
        covariance = centered.T @ centered / n_samples + ridge * np.eye(view.shape[1])
        whitened.append(centered @ np.linalg.inv(np.linalg.cholesky(covariance)).T)
    joint, feature_counts = np.hstack(whitened), np.array([view.shape[1] for view in views])
    eigenvalues, eigenvectors = np.linalg.eigh(joint.T @ joint / n_samples)
    leading = slice(-1, -1 - (feature_counts.sum() - feature_counts.max()), -1)
    eigenvalues = np.maximum(eigenvalues[leading], 1)
    correlations = np.minimum((eigenvalues - 1) / (len(views) - 1), MAX_CORRELATION)
    null_correlation = min(
        np.sqrt(feature_counts / n_samples).sum() / (len(views) - 1), MAX_CORRELATION
    )
    signal = np.sqrt(np.maximum(correlations**2 - null_correlation**2, 0)) + 0.01 * correlations
    information = n_samples / 2 * np.log((1 - null_correlation**2) / (1 - correlations[0] ** 2))
    weights = eigenvectors[:, leading] * np.sqrt(signal / (1 - correlations))
    return CanonicalVariates(joint @ weights, information)


def compute_rbf_features(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return soft memberships of k-means centers, with which CCA detects nonlinear dependence."""
    n_centers = min(max(len(x) // ROWS_PER_RBF_CENTER, 2), MAX_RBF_CENTERS)
    centers = fit_kmeans(x, n_centers, rng)
    variance = compute_residual_variance(x, centers) + 1e-6 * (x.var(axis=0).mean() or 1)
    return np.sqrt(n_centers) * compute_soft_memberships(x, centers, np.sqrt(variance)).T


class _KMeansFit(NamedTuple):
    inertia: float
    centers: np.ndarray


def split_into_subclusters(
    x: np.ndarray, labels: np.ndarray, n_subclusters: int, rng: np.random.Generator
) -> np.ndarray:
    """Return labels of `n_subclusters` k-means subclusters that are nested in the clusters.

    Each additional center goes to the cluster whose inertia it decreases most.
    """
    clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]

    def fit_cluster(rows: np.ndarray, n_centers: int) -> _KMeansFit:
        centers = fit_kmeans(x[rows], n_centers, rng)
        return _KMeansFit(len(rows) * compute_residual_variance(x[rows], centers), centers)

    current = [fit_cluster(rows, 1) for rows in clusters]
    finer = [fit_cluster(rows, 2) for rows in clusters]
    for _ in range(n_subclusters - len(clusters)):
        best = np.argmax([a.inertia - b.inertia for a, b in zip(current, finer, strict=True)])
        current[best] = finer[best]
        finer[best] = fit_cluster(clusters[best], len(current[best].centers) + 1)
    subcluster_labels, offset = np.empty(len(x), np.int64), 0
    for rows, fit in zip(clusters, current, strict=True):
        subcluster_labels[rows] = offset + find_nearest_centers(x[rows], fit.centers)
        offset += len(fit.centers)
    return subcluster_labels
