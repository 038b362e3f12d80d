"""The objective of kernelized sorting.

Each set is given by its centered kernel features, so that K = xxᵀ and L = yyᵀ. x has at most as
many rows as y, and `match[i]` is the row of y that is assigned to row i of x. With the cross
scatter M = xᵀy[match], the objective tr(KπLπᵀ) is |M|², and its linearization gives the pair (i, j)
the score x_i M y_j.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from daskdep_workers.kernels.expansion import iter_row_slices


@dataclass(frozen=True)
class MatchingProblem:
    """The sets may be large and in single precision, so no method copies a whole one."""

    x: np.ndarray
    y: np.ndarray
    anchors: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """The known pairs, each an index into x and an index into y."""
    forbidden: np.ndarray | None = None
    """For each row of x, a row of y that it must not be matched with."""

    @property
    def is_rectangular(self) -> bool:
        return len(self.x) < len(self.y)

    @cached_property
    def x_scatter(self) -> np.ndarray:
        return _compute_scatter(self.x, np.arange(len(self.x)))

    @cached_property
    def y_scatter(self) -> np.ndarray:
        return _compute_scatter(self.y, np.arange(len(self.y)))

    def find_free_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of x and the rows of y that are not anchored."""
        return (
            np.delete(np.arange(len(self.x)), self.anchors[:, 0]),
            np.delete(np.arange(len(self.y)), self.anchors[:, 1]),
        )

    def make_anchor_match(self) -> np.ndarray:
        """Return the partial match of the anchors, with -1 for all other rows."""
        match = np.full(len(self.x), -1)
        match[self.anchors[:, 0]] = self.anchors[:, 1]
        return match

    def compute_moments(self, match: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M, and the scatter of the matched rows of y."""
        cross_scatter = np.zeros((self.x.shape[1], self.y.shape[1]))
        for rows in iter_row_slices(len(match)):
            cross_scatter += self.x[rows].T @ self.y[match[rows]].astype(np.float64, copy=False)
        scatter = _compute_scatter(self.y, match) if self.is_rectangular else self.y_scatter
        return cross_scatter, scatter

    def compute_alignment(self, match: np.ndarray) -> float:
        """Return the centered kernel alignment |M|² / (|K| |L|) of the matched rows."""
        cross_scatter, scatter = self.compute_moments(match)
        norm_product = np.linalg.norm(self.x_scatter) * np.linalg.norm(scatter)
        return float((cross_scatter**2).sum() / (norm_product or 1))

    def linearize_alignment(self, match: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M and the penalties such that the alignment's gradient is x_i M y_j - penalty_j.

        Without the penalties, the rows of y with the largest norms would displace true matches.
        """
        cross_scatter, scatter = self.compute_moments(match)
        if not self.is_rectangular:
            return cross_scatter, np.zeros(len(self.y))
        batches = (self.y[rows] for rows in iter_row_slices(len(self.y)))
        penalties = np.concatenate([np.einsum("ij,ij->i", y @ scatter, y) for y in batches])
        return cross_scatter, penalties * ((cross_scatter**2).sum() / (2 * (scatter**2).sum() or 1))

    def mask_forbidden_pairs(self, scores: np.ndarray) -> np.ndarray:
        """Set the scores of the forbidden pairs to -inf, in place, and return `scores`."""
        if self.forbidden is not None:
            scores[np.arange(len(scores)), self.forbidden] = -np.inf
        return scores


def invert_match(match: np.ndarray, y_row_count: int) -> np.ndarray:
    """Return the row of x that each row of y is matched with, or -1."""
    inverse = np.full(y_row_count, -1)
    inverse[match] = np.arange(len(match))
    return inverse


def _compute_scatter(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    sums, products = np.zeros(points.shape[1]), np.zeros((points.shape[1],) * 2)
    for rows in iter_row_slices(len(indices)):
        batch = points[indices[rows]].astype(np.float64, copy=False)
        sums += batch.sum(axis=0)
        products += batch.T @ batch
    return products - np.outer(sums, sums) / len(indices)
