"""Distinguishes true clusters from mixture components that model one cluster's tails or skew."""

from itertools import combinations, starmap

import numpy as np
from scipy.special import ndtr

from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.wishart import compute_whitener

BIN_EDGES = np.linspace(-2 / 3, 5 / 3, 15)
"""On the line where the two cluster means are at 0 and 1."""
MIN_HISTOGRAM_DIP = 1.5
"""In standard errors."""
MIN_GAUSSIAN_DIP = 0.7
"""The same for the expected counts under two fitted Gaussians."""
MIN_GAUSSIAN_FIT_ROWS = 10
COVARIANCE_RIDGE = 1e-6


def are_clusters_separated(whitened: np.ndarray, labels: np.ndarray, is_exempt: np.ndarray) -> bool:
    """Return whether no cluster is empty and each pair is bimodal along its linear discriminant.

    Pairs that are marked in the matrix `is_exempt`, clusters by clusters, are not tested.
    """
    n_clusters = len(is_exempt)
    sizes = np.bincount(labels, minlength=n_clusters)
    if not sizes.all():
        return False
    means = sum_by_label(whitened, labels, n_clusters) / sizes[:, None]
    residuals = whitened - means[labels]
    covariance = residuals.T @ residuals / len(whitened)
    whitener = compute_whitener(covariance + COVARIANCE_RIDGE * np.eye(len(covariance))).T
    clusters = [whitened[labels == label] @ whitener for label in range(n_clusters)]

    def is_pair_separated(first: int, second: int) -> bool:
        direction = (means[second] - means[first]) @ whitener
        direction /= np.linalg.norm(direction) or 1
        return is_exempt[first, second] or _is_bimodal(
            clusters[first] @ direction, clusters[second] @ direction
        )

    return all(starmap(is_pair_separated, combinations(range(n_clusters), 2)))


def _is_bimodal(first: np.ndarray, second: np.ndarray) -> bool:
    """Test the histogram of two clusters' scores and, as small counts are noisy, a Gaussian fit."""
    edges = first.mean() + (second.mean() - first.mean()) * BIN_EDGES
    if _compute_dip(np.histogram(np.r_[first, second], np.sort(edges))[0]) > MIN_HISTOGRAM_DIP:
        return True
    if min(len(first), len(second)) < MIN_GAUSSIAN_FIT_ROWS:
        return False
    cumulative_counts = sum(
        len(scores) * ndtr((edges - scores.mean()) / max(scores.std(), 1))
        for scores in (first, second)
    )
    return _compute_dip(np.abs(np.diff(cumulative_counts))) > MIN_GAUSSIAN_DIP


def _compute_dip(bin_counts: np.ndarray) -> float:
    """Return the largest depth of a two-bin window below the peaks on both sides, as a z-score."""
    counts = np.convolve(bin_counts, [1, 1], "valid")
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    return float(np.max((peaks - counts) / np.sqrt(np.maximum(peaks + counts, 1))))
