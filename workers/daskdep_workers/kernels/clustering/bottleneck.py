"""Sequential and soft updates of the information bottleneck on a sparse count matrix.

A clustering is summarized by its table of counts, clusters by columns. Both criteria have the form
Σ f(cell) - Σ f(cluster total): f(c) = c log c gives the mutual information, and
f(c) = log Γ(c + prior) the Bayes factor. `prior=0` selects the mutual information.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.memberships import apply_softmax, iter_row_batches

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MIN_LOG_ARGUMENT = 1e-300
"""Near the smallest normal float64, so that 0 log 0 evaluates to 0."""
MIN_PROBABILITY = 1e-30
"""The floor of a conditional probability, and of a count that is a divisor."""
ANNEALING_BETAS = np.geomspace(1.5, 4, 20)


def encode_one_hot(labels: np.ndarray, n_clusters: int) -> csr_array:
    """Return the sparse indicator matrix, rows by clusters."""
    from scipy.sparse import csr_array

    row_count = len(labels)
    arrays = np.ones(row_count), labels, np.arange(row_count + 1)
    return csr_array(arrays, shape=(row_count, n_clusters))


def compute_cluster_table(counts: csr_array, labels: np.ndarray, n_clusters: int) -> np.ndarray:
    """Sum the rows of each cluster."""
    entry_labels = np.repeat(labels, np.diff(counts.indptr))
    cells = counts.indices.astype(np.int64) * n_clusters + entry_labels
    sums = np.bincount(cells, counts.data, n_clusters * counts.shape[1])
    return sums.astype(np.float64, copy=False).reshape(-1, n_clusters).T


def _compute_terms(counts: np.ndarray, prior: float) -> np.ndarray:
    """Return f(counts)."""
    from scipy.special import gammaln

    if prior:
        return gammaln(counts + prior)
    return counts * np.log(np.maximum(counts, MIN_LOG_ARGUMENT))


def score_clusters(table: np.ndarray, prior: float) -> np.ndarray:
    """Return each cluster's contribution to the criterion."""
    total_terms = _compute_terms(table.sum(axis=-1), prior * table.shape[-1])
    return _compute_terms(table, prior).sum(axis=-1) - total_terms


def assign_hard_labels(counts: csr_array, table: np.ndarray, prior: float) -> np.ndarray:
    """Return, for each row, the cluster whose score increases most if the row is added."""
    cells, totals, total_prior = table.T.copy(), table.sum(axis=1), prior * table.shape[1]
    cell_terms, total_terms = _compute_terms(cells, prior), _compute_terms(totals, total_prior)
    labels = np.zeros(counts.shape[0], np.int64)
    values_per_row = len(table) * (counts.nnz // max(len(labels), 1) // 4 + 1)
    for rows in iter_row_batches(len(labels), values_per_row):
        batch = counts[rows]
        new_terms = _compute_terms(cells[batch.indices] + batch.data[:, None], prior)
        entry_gains = new_terms - cell_terms[batch.indices]
        entry_rows = np.repeat(np.arange(batch.shape[0]), np.diff(batch.indptr))
        gains = encode_one_hot(entry_rows, batch.shape[0]).T @ entry_gains
        gains -= _compute_terms(totals + batch.sum(axis=1)[:, None], total_prior) - total_terms
        labels[rows] = gains.argmax(axis=1)
    return labels


def compute_cluster_probabilities(
    counts: csr_array | np.ndarray, table: np.ndarray, beta: float
) -> np.ndarray:
    """Return p(t | x) ∝ p(t) exp(-β KL(p(y | x) ‖ p(y | t))), rows by clusters."""
    totals = np.maximum(table.sum(axis=1), MIN_LOG_ARGUMENT)
    log_conditionals = np.log(np.maximum(table.T / totals, MIN_PROBABILITY))
    logits = np.ascontiguousarray((counts @ log_conditionals).T)
    logits *= beta / np.maximum(counts @ np.ones(counts.shape[1]), MIN_PROBABILITY)
    logits += np.log(totals)[:, None]
    apply_softmax(logits)
    return logits.T


def anneal_labels(counts: csr_array, table: np.ndarray) -> np.ndarray:
    """Return labels from soft updates with increasing β, in which similar rows move together."""
    for beta in ANNEALING_BETAS:
        probabilities = compute_cluster_probabilities(counts, table, beta)
        table = (counts.T @ probabilities).T
    return (probabilities / probabilities.sum(axis=0)).argmax(axis=1)


def sweep_rows(
    counts: csr_array, labels: np.ndarray, n_clusters: int, prior: float, order: np.ndarray
) -> np.ndarray:
    """Move each row, in `order`, to the cluster with the largest gain (Slonim et al. 2002)."""
    labels, cells = labels.copy(), compute_cluster_table(counts, labels, n_clusters).T
    nonzero_counts = np.bincount(counts.indices, None, len(cells))
    mean_entries = cells.sum(axis=1) / np.maximum(nonzero_counts, 1)
    tangent_offsets = np.maximum(mean_entries / 2, MIN_PROBABILITY)
    arrays = counts.indptr.astype(np.int64), counts.indices.astype(np.uint32), counts.data
    state = labels, cells, _compute_terms(cells, prior)
    _sweep_in_place(*arrays, order, *state, tangent_offsets, float(prior))
    return labels


@compile_lazily
def _sweep_in_place(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    order: np.ndarray,
    labels: np.ndarray,
    cells: np.ndarray,
    terms: np.ndarray,
    tangent_offsets: np.ndarray,
    prior: float,
) -> None:
    """Evaluate the exact gain only for clusters that a logarithm-free upper bound does not exclude.

    f' is concave, so f(c + v) - f(c) ≤ v f'(c + v/2). Also f'(c) is at most 1 + log c, or
    log(c + prior), which is at most its tangent at c + `tangent_offsets[column]`.
    """
    column_count, n_clusters = cells.shape
    constant, total_prior = 0.0 if prior else 1.0, column_count * prior
    tangent_points = cells + (tangent_offsets + prior).reshape(column_count, 1)
    tangent_values, tangent_slopes = np.log(tangent_points) + constant, 1 / tangent_points

    def compute_term(count: float, pseudocount: float) -> float:
        if pseudocount:
            return math.lgamma(count + pseudocount)
        return count * math.log(max(count, MIN_LOG_ARGUMENT))

    totals, sizes = cells.sum(axis=0), np.bincount(labels, None, n_clusters)
    total_terms, bounds, costs = np.empty(n_clusters), np.empty(n_clusters), np.empty(n_clusters)
    for cluster in range(n_clusters):
        total_terms[cluster] = compute_term(totals[cluster], total_prior)
    for row in order:
        current, start, stop = labels[row], indptr[row], indptr[row + 1]
        if start == stop or sizes[current] == 1:
            continue
        row_total, best_gain, best = 0.0, 0.0, current
        bounds[:] = 0
        for entry in range(start, stop):
            column, value = indices[entry], values[entry]
            row_total += value
            remainder = max(cells[column, current] - value, 0.0)
            best_gain += terms[column, current] - compute_term(remainder, prior)
            shift = value * (value / 2 - tangent_offsets[column])
            for cluster in range(n_clusters):
                bounds[cluster] += (
                    value * tangent_values[column, cluster]
                    + shift * tangent_slopes[column, cluster]
                )
        remainder = max(totals[current] - row_total, 0.0)
        best_gain -= total_terms[current] - compute_term(remainder, total_prior)
        # This margin prevents moves that are due to rounding error.
        best_gain += 1e-9 * row_total + 1e-14 * abs(total_terms[current])
        for cluster in range(n_clusters):
            new_term = compute_term(totals[cluster] + row_total, total_prior)
            costs[cluster] = new_term - total_terms[cluster]
            bounds[cluster] -= costs[cluster]
        bounds[current] = -np.inf
        for _ in range(n_clusters - 1):
            candidate = bounds.argmax()
            if bounds[candidate] <= best_gain:
                break
            gain, bounds[candidate] = -costs[candidate], -np.inf
            for entry in range(start, stop):
                column = indices[entry]
                new_term = compute_term(cells[column, candidate] + values[entry], prior)
                gain += new_term - terms[column, candidate]
            if gain > best_gain:
                best, best_gain = candidate, gain
        if best == current:
            continue
        labels[row] = best
        for cluster, sign in ((current, -1), (best, 1)):
            for entry in range(start, stop):
                column = indices[entry]
                count = max(cells[column, cluster] + sign * values[entry], 0.0)
                cells[column, cluster], terms[column, cluster] = count, compute_term(count, prior)
                point = count + prior + tangent_offsets[column]
                tangent_values[column, cluster] = math.log(point) + constant
                tangent_slopes[column, cluster] = 1 / point
            totals[cluster] = max(totals[cluster] + sign * row_total, 0.0)
            total_terms[cluster] = compute_term(totals[cluster], total_prior)
            sizes[cluster] += sign
