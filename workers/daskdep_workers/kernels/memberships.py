"""Hard and soft assignments of rows to cluster centers.

Memberships are centers × rows, so that sums over the centers add contiguous arrays.
"""

from collections.abc import Iterator

import numpy as np

from daskdep_workers.kernels.gram import compute_squared_norms
from daskdep_workers.kernels.slicing import iter_row_batches

MIN_LOGIT = -300.0
"""The product of two values of exp(MIN_LOGIT) is still above the subnormal range."""


def compute_center_scores(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return -|x - m|² / 2 for each center m and row x, without the common term -|x|² / 2."""
    scores = centers @ x.T
    scores -= 0.5 * compute_squared_norms(centers)[:, None]
    return scores


def iter_center_scores(x: np.ndarray, centers: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield `compute_center_scores` by row batch, as rows × centers for a fast `argmax`."""
    augmented_centers = np.vstack([centers.T, -0.5 * compute_squared_norms(centers)])
    for rows in iter_row_batches(len(x), len(centers)):
        augmented_rows = np.ones((rows.stop - rows.start, len(augmented_centers)))
        augmented_rows[:, :-1] = x[rows]
        yield rows, augmented_rows @ augmented_centers


def find_nearest_centers(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the index of each row's nearest center."""
    labels = np.empty(len(x), np.int64)
    for rows, scores in iter_center_scores(x, centers):
        scores.argmax(axis=1, out=labels[rows])
    return labels


def apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Apply the softmax over axis 0 in place, and return the log-sum-exp of the logits."""
    max_logits = logits.max(axis=0)
    logits -= max_logits
    np.exp(np.maximum(logits, MIN_LOGIT, out=logits), out=logits)
    totals = logits.sum(axis=0)
    logits *= 1 / totals
    return max_logits + np.log(totals)


def compute_soft_memberships(x: np.ndarray, centers: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return memberships proportional to exp(-|x - m|² / 2 bandwidth²) for each center m."""
    memberships = compute_center_scores(x, centers)
    memberships *= bandwidth**-2
    apply_softmax(memberships)
    return memberships


def compute_center_gradient(x: np.ndarray, centers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Σ weight (x - m) for each center m: the gradient of the weighted center scores."""
    return weights @ x - weights.sum(axis=1)[:, None] * centers


def compute_membership_gradient(
    x: np.ndarray, centers: np.ndarray, bandwidth: float, weights: np.ndarray
) -> np.ndarray:
    """Return the gradient of Σ weight × soft membership in the centers, for fixed `weights`."""
    memberships = compute_soft_memberships(x, centers, bandwidth)
    memberships *= weights - np.einsum("kn,kn->n", memberships, weights)
    return compute_center_gradient(x, centers, memberships) / bandwidth**2


def compute_mixture_likelihood(
    x: np.ndarray, centers: np.ndarray, variance: float
) -> tuple[float, np.ndarray]:
    """Return the log-likelihood of equally weighted spherical Gaussians, and its gradient.

    Terms that do not depend on the centers are omitted.
    """
    memberships = compute_center_scores(x, centers) / variance
    log_likelihood = apply_softmax(memberships).sum()
    return float(log_likelihood), compute_center_gradient(x, centers, memberships) / variance


def sum_by_label(x: np.ndarray, labels: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the sum of the rows with each label."""
    from scipy.sparse import csc_array

    entries = np.ones(len(x)), labels, np.arange(len(x) + 1)
    return csc_array(entries, shape=(n_labels, len(x))) @ x
