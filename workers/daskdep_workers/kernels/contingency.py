"""Contingency tables and their measures of dependence."""

import numpy as np


def count_pairs(
    row_labels: np.ndarray, column_labels: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return the contingency table of two labelings, excluding samples with column label -1."""
    cells = (row_labels * shape[1] + column_labels)[column_labels >= 0]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def compute_soft_counts(memberships: np.ndarray, codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the clusters × classes table of `memberships`, which are clusters × samples."""
    return memberships @ np.eye(n_classes).take(codes, axis=0)


def compute_row_distributions(table: np.ndarray, prior: float) -> np.ndarray:
    """Normalize each row after adding `prior` pseudocounts in proportion to the column totals."""
    column_totals = table.sum(axis=0) + 1 / table.shape[1]
    counts = table + prior * column_totals / column_totals.sum()
    return counts / counts.sum(axis=1, keepdims=True)


def compute_log_evidence(
    table: np.ndarray, prior: float, row_weight: float = 1.0
) -> tuple[float, np.ndarray]:
    """Return Σ log Γ(n⁰ + n_ij) - row_weight Σ log Γ(N⁰ + N_i), and its gradient in the counts.

    With `row_weight=1` this is, up to a constant, the log marginal likelihood of the column labels
    given the row labels, under a Dirichlet prior with n⁰ = `prior` in each cell.
    """
    from scipy.special import digamma, gammaln

    counts = table + prior
    row_totals = counts.sum(axis=1, keepdims=True)
    log_evidence = gammaln(counts).sum() - row_weight * gammaln(row_totals).sum()
    return float(log_evidence), digamma(counts) - row_weight * digamma(row_totals)


def compute_mutual_information(table: np.ndarray) -> float:
    """Return the plug-in estimate of the mutual information, in nats."""
    joint = table / table.sum()
    independent, is_nonzero = np.outer(joint.sum(axis=1), joint.sum(axis=0)), joint > 0
    return max(float(joint[is_nonzero] @ np.log(joint[is_nonzero] / independent[is_nonzero])), 0.0)
