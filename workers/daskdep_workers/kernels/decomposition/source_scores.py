"""Tabulated score functions ψ = -p′/p of the sources, and the likelihood that they define.

A source y is transformed to u = asinh((y - center) / scale), which is linear near the center and
logarithmic in the tails. Kernels with one bandwidth in u are therefore wider in the tails, and the
score decays as 1 / y, which bounds the influence of an outlier. One pass gives a histogram in u,
`score_fitting` fits the scores to it, and later passes interpolate them in a table.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.decomposition.linear_prediction import (
    compute_innovations,
    sum_filtered_products,
)
from daskdep_workers.kernels.decomposition.source_entropy import bin_with_splines

NODE_COUNT = 384
MAX_ABS_COORDINATE = 4.0
"""Beyond this |u|, or sinh(4) = 27 scales from the center, the density is a power law."""
GRID_MARGIN_FRACTION = 0.08
SCALE_ESTIMATORS = ((0.25, 1.35), (0.05, 10), (0.005, 20), (0.001, 300), (0, 1e5))
"""Pairs of a tail fraction and a divisor of the interquantile range; the scale is the largest
ratio. The first is the normalized IQR. The others apply to sparse sources, whose IQR is about 0."""


class AsinhGrid(NamedTuple):
    """For each source, the transform to u and a uniform grid of `NODE_COUNT` nodes in u."""

    center: np.ndarray
    scale: np.ndarray
    start: np.ndarray
    spacing: np.ndarray

    @classmethod
    def from_sample(cls, sources: np.ndarray) -> AsinhGrid:
        """Return grids that cover `sources`, of shape (windows, sources), with a margin."""
        ordered, n_windows = np.sort(sources.T, axis=1), len(sources)
        center, extremes = ordered[:, n_windows // 2], ordered[:, [0, -1]].T
        scales = [
            (ordered[:, -1 - int(tail * n_windows)] - ordered[:, int(tail * n_windows)]) / divisor
            for tail, divisor in SCALE_ESTIMATORS
        ]
        scale = np.max(scales, axis=0) + 1e-12
        low, high = np.arcsinh((extremes - center) / scale).clip(
            -MAX_ABS_COORDINATE, MAX_ABS_COORDINATE
        )
        margin = GRID_MARGIN_FRACTION * (high - low) + 1e-6
        return cls(center, scale, low - margin, (high - low + 2 * margin) / (NODE_COUNT - 1))

    def locate_values(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return sinh(u), and u as a fractional node index."""
        standardized = sources - self.center
        standardized *= 1 / self.scale
        positions = np.arcsinh(standardized)
        positions -= self.start
        positions *= 1 / self.spacing
        return standardized, positions


class ScoreFunctions(NamedTuple):
    """With r(u) = -log p(y), `derivatives` holds the piecewise linear r′ at each source's nodes."""

    grid: AsinhGrid
    derivatives: np.ndarray
    bandwidths: np.ndarray
    """In units of u; infinite for a source whose best fit has no kernels."""
    fisher_information: np.ndarray
    """For location, at unit variance. It is 1 for a Gaussian and larger for any other density."""


class LikelihoodSums(NamedTuple):
    """Sums over windows, for innovations e with scores ψ."""

    n_windows: int
    loss: float
    """Σ -log p(e), up to a constant."""
    gradient: np.ndarray
    """Entry (i, j) is the derivative of the loss as y_j is added to y_i."""
    information: np.ndarray
    """Entry (i, j) is Σ ψ_i² y_j²."""


def compute_histograms(
    grid: AsinhGrid, filters: np.ndarray, source_tiles: Iterable[np.ndarray]
) -> np.ndarray:
    """Bin the innovations, with shape (sources, nodes). Values outside the grid are excluded."""
    padding = 3  # The support of a spline, so that clipped values reach no node of the grid.
    counts = np.zeros((len(grid.center), NODE_COUNT + 2 * padding))
    for sources in source_tiles:
        positions = grid.locate_values(compute_innovations(filters, sources))[1]
        padded_positions = positions.clip(-2, NODE_COUNT + 1) + padding
        counts += bin_with_splines(padded_positions, counts.shape[1]).counts
    return counts[:, padding:-padding]


def compute_likelihood_sums(
    functions: ScoreFunctions, filters: np.ndarray, source_tiles: Iterable[np.ndarray]
) -> LikelihoodSums:
    grid, n_sources = functions.grid, len(functions.derivatives)
    # r is piecewise quadratic. Column c of each coefficient table is for the segment from node
    # c - 1 to node c; the first and the last segment are unbounded.
    linear = (
        np.hstack([functions.derivatives[:, :1], functions.derivatives]) * grid.spacing[:, None]
    )
    quadratic = np.diff(linear, append=linear[:, -1:]) / 2
    constant = np.cumsum(linear + quadratic, axis=1) - (linear + quadratic)
    n_windows, loss = 0, 0.0
    gradient, information = np.zeros((2, n_sources, n_sources))
    for sources in source_tiles:
        standardized, offsets = grid.locate_values(compute_innovations(filters, sources))
        offsets += 1
        segments = offsets.clip(0, NODE_COUNT).astype(np.intp)
        offsets -= segments
        segments += (NODE_COUNT + 1) * np.arange(n_sources)
        quadratic_term = quadratic.take(segments) * offsets
        scores = linear.take(segments) + quadratic_term
        loss += constant.take(segments).sum() + np.vdot(scores, offsets)
        scores += quadratic_term
        # The chain rule divides by cosh(u) = sqrt(1 + sinh(u)²), computed in place.
        standardized *= standardized
        standardized += 1
        scores /= np.sqrt(standardized, out=standardized)
        gradient += sum_filtered_products(filters, scores, sources)
        information += (scores * scores).T @ (sources[0] * sources[0])
        n_windows += len(scores)
    nodes_per_source_unit = 1 / (grid.spacing * grid.scale)[:, None]
    return LikelihoodSums(
        n_windows, loss, gradient * nodes_per_source_unit, information * nodes_per_source_unit**2
    )
