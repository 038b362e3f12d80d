"""Landmark selection by randomly pivoted Cholesky, and the Nyström feature map."""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import GramMatrix, Kernel

PROPOSAL_BATCH_SIZE = 48
MIN_RELATIVE_PIVOT = 1e-9
"""A residual below this fraction of the point's diagonal entry is rounding error."""
MAX_TRACE_ESTIMATE_COLUMNS = 128


class NystromMap(NamedTuple):
    """The features φ(a) = k(a, landmarks) W, for which φ(a)·φ(b) approximates k(a, b).

    A pass can sum products of k(a, landmarks), from `make_gram`, and apply W to the sums.
    """

    kernel: Kernel
    landmarks: np.ndarray
    whitening: np.ndarray
    """W, upper triangular, with WᵀKW = I for the Gram matrix K of the landmarks."""
    error: float
    """The residual trace on the candidates, relative to the trace of the centered Gram matrix."""

    @property
    def rank(self) -> int:
        return len(self.landmarks)

    def make_gram(self, points: np.ndarray) -> GramMatrix:
        return GramMatrix(self.kernel, points, self.landmarks)

    def compute_features(self, points: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the uncentered features φ, or `φ @ weights` without forming φ."""
        matrix = self.whitening if weights is None else self.whitening @ weights
        return self.make_gram(points).multiply(matrix)


def select_landmarks(
    kernel: Kernel,
    candidates: np.ndarray,
    rng: np.random.Generator,
    *,
    tol: float,
    max_landmarks: int,
) -> NystromMap:
    """Select up to `max_landmarks` landmarks, stopping when the error is at most `tol`.

    Each pivot is drawn in proportion to the diagonal of the residual Gram matrix. Proposing a batch
    and applying rejection sampling gives the same distribution with matrix products.
    """
    diagonal = kernel.compute_diagonal(candidates)
    centered_trace = estimate_centered_trace(kernel, candidates)
    max_rank, max_residual_trace = min(max_landmarks, len(candidates)), tol * centered_trace
    factor, residual = np.empty((max_rank, len(candidates))), diagonal.copy()
    gram = GramMatrix(kernel, candidates, candidates)
    pivots: list[int] = []
    while (rank := len(pivots)) < max_rank and residual.sum() > max_residual_trace:
        partial_factor, cumulative = factor[:rank], residual.cumsum()
        uniforms = rng.random(PROPOSAL_BATCH_SIZE)
        proposals = np.searchsorted(cumulative, uniforms * cumulative[-1], side="right")
        residual_gram = kernel(candidates[proposals], candidates[proposals])
        residual_gram = (
            residual_gram - partial_factor[:, proposals].T @ partial_factor[:, proposals]
        )
        thresholds = np.maximum(
            rng.random(PROPOSAL_BATCH_SIZE) * residual[proposals],
            MIN_RELATIVE_PIVOT * diagonal[proposals],
        )
        accepted, cholesky = _accept_proposals(residual_gram, thresholds, max_rank - rank)
        new_pivots = proposals[accepted]
        explained = partial_factor[:, new_pivots].T @ partial_factor
        new_rows = np.linalg.inv(cholesky) @ (gram.compute_tile(new_pivots) - explained)
        residual_traces = residual.sum() - np.einsum("ij,ij->i", new_rows, new_rows).cumsum()
        new_rows = new_rows[: np.count_nonzero(residual_traces > max_residual_trace) + 1]
        factor[rank : rank + len(new_rows)] = new_rows
        pivots += new_pivots[: len(new_rows)].tolist()
        residual -= np.einsum("ij,ij->j", new_rows, new_rows)
        residual[residual <= MIN_RELATIVE_PIVOT * diagonal] = 0
        if not accepted:  # The residuals of all proposals were rounding error.
            residual[proposals] = 0
    whitening = np.triu(np.linalg.inv(np.triu(factor[: len(pivots), pivots])))
    error = float(residual.sum() / centered_trace) if centered_trace > 0 else 0.0
    return NystromMap(kernel, candidates[pivots], whitening, error)


def _accept_proposals(
    residual_gram: np.ndarray, thresholds: np.ndarray, max_count: int
) -> tuple[list[int], np.ndarray]:
    """Return the accepted proposals, and the Cholesky factor of their residual Gram matrix.

    A proposal is accepted if its residual, given those accepted before it, exceeds its threshold.
    """
    accepted: list[int] = []
    factor = np.zeros_like(residual_gram)
    for proposal, threshold in enumerate(thresholds):
        column = residual_gram[proposal] - factor @ factor[proposal]
        if column[proposal] > threshold and len(accepted) < max_count:
            factor[proposal:, len(accepted)] = column[proposal:] / np.sqrt(column[proposal])
            accepted.append(proposal)
    return accepted, factor[accepted, : len(accepted)]


def estimate_centered_trace(kernel: Kernel, points: np.ndarray) -> float:
    """Estimate the trace of the centered Gram matrix from a subset of its columns."""
    subset = points[:: len(points) // MAX_TRACE_ESTIMATE_COLUMNS + 1]
    row_means = GramMatrix(kernel, points, subset).multiply(np.full(len(subset), 1 / len(subset)))
    diagonal_means = kernel.compute_diagonal(points).mean(), kernel.compute_diagonal(subset).mean()
    return len(points) * max(float(sum(diagonal_means) / 2 - row_means.mean()), 0.0)
