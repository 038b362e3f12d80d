"""The leave-one-out Parzen estimate of the mutual information of one score from each view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.canonical.parzen import ParzenGrid

MAX_JOINT_DIMENSIONS = 3
MIN_DENSITY = 0.05
"""In kernel peaks; added in quadrature to a joint density, to bound an outlier's influence."""

type Histograms = list[np.ndarray]
"""One grid for each `DensityTerm`."""


class DensityTerm(NamedTuple):
    """One log density in the estimate."""

    views: slice
    """The columns of the scores. Any two views, or all, are evenly spaced."""
    coefficient: float
    min_density: float


@dataclass(frozen=True)
class ParzenInformation:
    """Mutual information for two views and multi-information for three (Klami 2008, 3.2.2).

    For more views it is the sum over pairs, because their joint density cannot be estimated.
    """

    view_names: Sequence[str]
    n_samples: int
    bandwidth: float | None = None
    """By default Scott's rule, for scores of unit variance."""

    @property
    def joint_dimensions(self) -> int:
        return len(self.view_names) if len(self.view_names) <= MAX_JOINT_DIMENSIONS else 2

    @cached_property
    def grid(self) -> ParzenGrid:
        return ParzenGrid(self.bandwidth or self.n_samples ** (-1 / (self.joint_dimensions + 4)))

    @cached_property
    def terms(self) -> list[DensityTerm]:
        """The marginal minima multiply to the joint one, so an isolated row adds no information."""
        views, dimensions = range(len(self.view_names)), self.joint_dimensions
        joints = [
            DensityTerm(slice(subset[0], subset[-1] + 1, subset[1] - subset[0]), 1.0, MIN_DENSITY)
            for subset in combinations(views, dimensions)
        ]
        joints_per_view, other_rows = len(joints) * dimensions / len(views), self.n_samples - 1
        min_density = other_rows * (MIN_DENSITY / other_rows) ** (1 / dimensions)
        return joints + [
            DensityTerm(slice(view, view + 1), -joints_per_view, min_density) for view in views
        ]

    def compute_with_gradient(
        self, blocks: BlockCollection[RowBlock], weights: Sequence[np.ndarray]
    ) -> tuple[float, list[np.ndarray]]:
        """Return the estimate in nats, and its gradient in each view's weights.

        A row affects its own density as the query point, and the others' as a kernel center. This
        takes three passes, which are fused for rows in memory.
        """
        if blocks.is_in_memory:
            return self._compute_in_memory(blocks[0], weights)
        counts = blocks.reduce(partial(self._bin_block, weights), name="information")
        query_pass = partial(self._query_block, weights, self._smooth_histograms(counts))
        value, query_gradients, derivatives = blocks.reduce(query_pass, name="information")
        center_pass = partial(
            self._differentiate_block, weights, self._smooth_histograms(derivatives)
        )
        gradients = map(np.add, query_gradients, blocks.reduce(center_pass, name="information"))
        return value / self.n_samples, [gradient / self.n_samples for gradient in gradients]

    def _compute_in_memory(
        self, rows: RowBlock, weights: Sequence[np.ndarray]
    ) -> tuple[float, list[np.ndarray]]:
        scores = self._compute_scores(weights, rows)
        densities = self._smooth_histograms(self._bin_scores(scores))
        value, gradient, derivatives = self._query_densities(densities, scores)
        gradient += self._differentiate_centers(self._smooth_histograms(derivatives), scores)
        return value / self.n_samples, self._backpropagate_gradient(gradient / self.n_samples, rows)

    def _bin_block(self, weights: Sequence[np.ndarray], rows: RowBlock) -> Histograms:
        return self._bin_scores(self._compute_scores(weights, rows))

    def _query_block(
        self, weights: Sequence[np.ndarray], densities: Histograms, rows: RowBlock
    ) -> tuple[float, list[np.ndarray], Histograms]:
        scores = self._compute_scores(weights, rows)
        value, gradient, derivatives = self._query_densities(densities, scores)
        return value, self._backpropagate_gradient(gradient, rows), derivatives

    def _differentiate_block(
        self, weights: Sequence[np.ndarray], derivatives: Histograms, rows: RowBlock
    ) -> list[np.ndarray]:
        gradient = self._differentiate_centers(derivatives, self._compute_scores(weights, rows))
        return self._backpropagate_gradient(gradient, rows)

    def _compute_scores(self, weights: Sequence[np.ndarray], rows: RowBlock) -> np.ndarray:
        views = zip(self.view_names, weights, strict=True)
        return np.column_stack([rows[name] @ vector for name, vector in views])

    def _bin_scores(self, scores: np.ndarray) -> Histograms:
        ones = np.ones(len(scores))
        return [self.grid.bin_scores(scores[:, term.views], ones) for term in self.terms]

    def _smooth_histograms(self, histograms: Histograms) -> Histograms:
        return list(map(self.grid.smooth_histogram, histograms))

    def _query_densities(
        self, densities: Histograms, scores: np.ndarray
    ) -> tuple[float, np.ndarray, Histograms]:
        """Return the sum over rows, its gradient in the query points, and ∂sum/∂density binned."""
        value, gradient, derivatives = 0.0, np.zeros_like(scores), []
        for (views, coefficient, min_density), smoothed in zip(self.terms, densities, strict=True):
            kernel_sums, slopes = self.grid.interpolate_sums(scores[:, views], smoothed)
            leave_one_out = kernel_sums - 1
            squares = leave_one_out**2 + min_density**2
            value += coefficient / 2 * np.log(squares / (self.n_samples - 1) ** 2).sum()
            derivative = coefficient * leave_one_out / squares
            gradient[:, views] += slopes * derivative[:, None]
            derivatives.append(self.grid.bin_scores(scores[:, views], derivative))
        return value, gradient, derivatives

    def _differentiate_centers(self, derivatives: Histograms, scores: np.ndarray) -> np.ndarray:
        gradient = np.zeros_like(scores)
        for term, smoothed in zip(self.terms, derivatives, strict=True):
            _, slopes = self.grid.interpolate_sums(scores[:, term.views], smoothed)
            gradient[:, term.views] += slopes
        return gradient

    def _backpropagate_gradient(self, gradient: np.ndarray, rows: RowBlock) -> list[np.ndarray]:
        """Convert a gradient in the scores to one in each view's weights."""
        columns = np.ascontiguousarray(gradient.T)
        return [column @ rows[name] for name, column in zip(self.view_names, columns, strict=True)]
