"""The Fisher information matrix J(x) of a `ClassMixture`'s p(y | x).

Rows are given by their logits, from `ClassMixture.compute_logits`.
"""

import numpy as np

from daskdep_workers.kernels.memberships import MIN_LOGIT, iter_row_batches


def exponentiate_logits(logits: np.ndarray) -> np.ndarray:
    """Return exp(logits), bounded below so that nothing underflows."""
    return np.exp(np.maximum(logits, MIN_LOGIT))


def compute_class_probabilities(logits: np.ndarray, class_proportions: np.ndarray) -> np.ndarray:
    """Return p(y | x), rows by classes."""
    unnormalized = exponentiate_logits(logits) @ class_proportions
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)


def compute_hellinger_embedding(
    logits: np.ndarray, class_proportions: np.ndarray, membership_weight: float
) -> np.ndarray:
    """Return points whose Euclidean distances approximate those of the Fisher metric.

    The first coordinates are √p(y | x). Twice the distance between these is a lower bound on the
    length of any path, and is tight for short paths. The rest are √p(kernel | x) times
    `membership_weight`, which separate distant regions that have the same class distribution.
    """
    memberships = _compute_memberships(logits)
    return np.sqrt(np.hstack([memberships @ class_proportions, membership_weight**2 * memberships]))


def compute_fisher_factors(logits: np.ndarray, class_proportions: np.ndarray) -> np.ndarray:
    """Return F, classes by rows by kernels, such that a row has J = Σ_c (F_c B)ᵀ(F_c B).

    B is the coefficients, and F_c is √p(c | x) times the gradient of log p(c | x) in the logits.
    """
    memberships = _compute_memberships(logits)
    sqrt_probabilities = np.sqrt(memberships @ class_proportions).T[:, :, None]
    return memberships * (class_proportions.T[:, None, :] / sqrt_probabilities - sqrt_probabilities)


def compute_fisher_diagonals(
    logits: np.ndarray, class_proportions: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return the diagonal of J at each row."""
    diagonals = np.empty((len(logits), coefficients.shape[1]))
    for batch in iter_row_batches(
        len(logits), class_proportions.shape[1] * max(coefficients.shape)
    ):
        gradients = compute_fisher_factors(logits[batch], class_proportions) @ coefficients
        diagonals[batch] = np.einsum("cnp,cnp->np", gradients, gradients)
    return diagonals


def sum_fisher_information(logits: np.ndarray, class_proportions: np.ndarray) -> np.ndarray:
    """Return M, kernels by kernels, such that the sum of J is BᵀMB for the coefficients B."""
    kernel_count = len(class_proportions)
    total = np.zeros((kernel_count, kernel_count))
    for batch in iter_row_batches(len(logits), class_proportions.size):
        factors = compute_fisher_factors(logits[batch], class_proportions).reshape(-1, kernel_count)
        total += factors.T @ factors
    return total


def _compute_memberships(logits: np.ndarray) -> np.ndarray:
    memberships = exponentiate_logits(logits)
    memberships /= memberships.sum(axis=1, keepdims=True)
    return memberships
