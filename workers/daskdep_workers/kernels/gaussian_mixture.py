"""Gaussian mixtures on a block of rows: densities, responsibilities and sufficient statistics.

Each row v is augmented to [1, v] by `add_intercept`. The sum of the outer products of a cluster's
rows then holds its count, sums and sums of products in one matrix, which merges by addition. The
sums are not taken about a shift, so the rows must be standardized, as blocks are.

Arrays are clusters × rows, which makes sums over the clusters fast.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.slicing import iter_row_batches

MIN_LOG_RESPONSIBILITY = -100
"""Keeps `exp` and later products out of the subnormal range, where arithmetic is slow."""


def add_intercept(*views: np.ndarray) -> np.ndarray:
    """Concatenate a column of ones and the columns of `views`."""
    return np.concatenate([np.ones((len(views[0]), 1)), *views], axis=1)


class GaussianMixture(NamedTuple):
    """A mixture with one full-covariance Gaussian per cluster."""

    whiteners: np.ndarray
    """Each cluster's affine map from rows to whitened residuals."""
    log_densities_at_means: np.ndarray
    """Each cluster's log(weight × density) at its mean."""

    @classmethod
    def from_covariances(
        cls, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
    ) -> GaussianMixture:
        return cls.from_whiteners(weights, means, np.linalg.inv(np.linalg.cholesky(covariances)))

    @classmethod
    def from_whiteners(
        cls, weights: np.ndarray, means: np.ndarray, whiteners: np.ndarray
    ) -> GaussianMixture:
        """Build the mixture from the inverse Cholesky factors of the covariances."""
        log_normalizers = np.log(whiteners.diagonal(0, 1, 2) / np.sqrt(2 * np.pi)).sum(axis=1)
        affine_maps = np.concatenate([-whiteners @ means[..., None], whiteners], axis=2)
        return cls(affine_maps, log_normalizers + np.log(np.maximum(weights, np.finfo(float).tiny)))

    def take(self, clusters: np.ndarray | list[int]) -> GaussianMixture:
        return GaussianMixture(self.whiteners[clusters], self.log_densities_at_means[clusters])

    def compute_log_densities(self, augmented: np.ndarray) -> np.ndarray:
        """Return log(weight × density), clusters × rows."""
        n_clusters, feature_count, _ = self.whiteners.shape
        stacked = self.whiteners.reshape(n_clusters * feature_count, -1)
        log_densities = np.empty((n_clusters, len(augmented)))
        for rows in iter_row_batches(len(augmented), len(stacked), min_rows=64):
            residuals = (stacked @ augmented[rows].T).reshape(n_clusters, feature_count, -1)
            np.einsum("kdn,kdn->kn", residuals, residuals, out=log_densities[:, rows])
        log_densities *= -0.5
        log_densities += self.log_densities_at_means[:, None]
        return log_densities

    def compute_responsibilities(self, augmented: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior cluster probabilities, and each row's log density."""
        logits = self.compute_log_densities(augmented)
        max_logits = logits.max(axis=0)
        logits -= max_logits
        np.maximum(logits, MIN_LOG_RESPONSIBILITY, out=logits)
        responsibilities = np.exp(logits, out=logits)
        totals = responsibilities.sum(axis=0)
        responsibilities /= totals
        return responsibilities, max_logits + np.log(totals)


def draw_labels(responsibilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Draw each row's cluster by inverse transform sampling from its entry of `uniforms`."""
    labels, cumulative = np.zeros(len(uniforms), np.int64), np.zeros(len(uniforms))
    for probabilities in responsibilities[:-1]:
        cumulative += probabilities
        labels += cumulative <= uniforms
    return labels


def compute_cluster_products(
    augmented: np.ndarray, labels: np.ndarray, n_clusters: int
) -> np.ndarray:
    """Return each cluster's sum of outer products. Labels outside 0..n_clusters-1 are ignored."""
    clusters = (augmented.compress(labels == cluster, axis=0) for cluster in range(n_clusters))
    return np.array([members.T @ members for members in clusters])


def compute_weighted_products(augmented: np.ndarray, responsibilities: np.ndarray) -> np.ndarray:
    """Return each cluster's sum of outer products, weighted by `responsibilities`."""
    return np.array([(augmented.T * weights) @ augmented for weights in responsibilities])


def extract_cluster_moments(products: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the counts, means and centered scatter matrices; zeros for an empty cluster."""
    counts, sums = products[..., 0, 0], products[..., 0, 1:]
    means = sums / np.maximum(counts, np.finfo(float).tiny)[..., None]
    return counts, means, products[..., 1:, 1:] - means[..., None] * sums[..., None, :]
