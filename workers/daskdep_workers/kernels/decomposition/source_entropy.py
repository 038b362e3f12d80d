"""Entropy estimates of sources, with their derivatives.

Among rotations of whitened data, the mutual information of the sources is the sum of their
entropies minus a constant.
"""

import operator
from functools import cache
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.decomposition.linear_prediction import (
    NOISE_FLOOR,
    compute_innovations,
    fit_prediction_filters,
    sum_filtered_products,
)
from daskdep_workers.kernels.gram import Kernel

GRID = np.linspace(-6, 6, 161)
"""The nodes of the binned density estimate, in standard deviations."""
GRID_SPACING = GRID[1] - GRID[0]


class EntropySum(NamedTuple):
    """A sum over sources. Entry (i, j) of a derivative is for adding y_j to y_i, and rescaling."""

    value: float
    gradient: np.ndarray
    curvature: np.ndarray


class SplineBinning(NamedTuple):
    counts: np.ndarray
    """Shape (sources, nodes)."""
    first_nodes: np.ndarray
    """The first of each value's three nodes, as an index into the flattened `counts`."""
    fractions: np.ndarray
    """Each value's position within its spline segment, in [0, 1)."""


def bin_with_splines(positions: np.ndarray, n_nodes: int) -> SplineBinning:
    """Distribute each position in [1, n_nodes - 2] over three nodes by a quadratic B-spline.

    `positions` has shape (windows, sources). The counts have a continuous derivative, without
    which the optimizer would amplify rounding errors.
    """
    fractions, size = positions - 0.5, n_nodes * positions.shape[1]
    first_nodes = fractions.astype(np.intp)
    fractions -= first_nodes
    first_nodes += np.arange(0, size, n_nodes)
    totals, sums, squares = (
        np.bincount(first_nodes.ravel(), weights, size)
        for weights in (None, fractions.ravel(), (fractions * fractions).ravel())
    )
    counts = totals / 2 - sums + squares / 2
    counts[1:] += (totals / 2 + sums - squares)[:-1]
    counts[2:] += squares[:-2] / 2
    return SplineBinning(np.maximum(counts, 0).reshape(-1, n_nodes), first_nodes, fractions)


def estimate_entropy(sources: np.ndarray, bandwidth: float) -> EntropySum:
    """Sum the entropies of sources with variance about 1, conditional on their past if lagged.

    `sources` has shape (lags, windows, sources).
    """
    marginal = _estimate_marginal_entropy(sources[0], bandwidth)
    if len(sources) == 1:
        return marginal
    return EntropySum._make(map(operator.add, marginal, _estimate_prediction_term(sources)))


@cache
def _make_smoothing_matrix(bandwidth: float) -> np.ndarray:
    matrix = Kernel("gaussian", bandwidth)(GRID[:, None], GRID[:, None])
    return matrix / matrix.sum(axis=1, keepdims=True)


def _estimate_marginal_entropy(sources: np.ndarray, bandwidth: float) -> EntropySum:
    """Sum the entropies of binned kernel density estimates of the columns of `sources`."""
    positions = sources * (1 / GRID_SPACING)
    positions -= GRID[0] / GRID_SPACING
    positions.clip(1, len(GRID) - 2, out=positions)
    counts, first_nodes, scores = bin_with_splines(positions, len(GRID))
    frequencies, smoother = counts / len(sources), _make_smoothing_matrix(bandwidth)
    # The first-order contribution to the entropy of a value at each node.
    influence = -np.log(frequencies @ smoother + 1e-12) @ smoother.T
    node_scores = np.diff(influence, append=influence[:, -1:]) / GRID_SPACING
    node_scores[:, :2] = node_scores[:, -3:] = 0  # Clipped values have zero derivative.
    increments = np.diff(node_scores, append=0)
    # Linear interpolation turns the spline fractions into scores, in place.
    scores *= increments.take(first_nodes)
    scores += node_scores.take(first_nodes)
    gradient = scores.T @ sources / len(sources)
    mean_slope = (frequencies[:, 1:] * increments[:, :-1])[:, 2:-4].sum(axis=1) / GRID_SPACING
    curvature = np.tile((mean_slope - gradient.diagonal())[:, None], len(gradient))
    return EntropySum(float(np.vdot(frequencies, influence)), gradient, curvature)


def _estimate_prediction_term(sources: np.ndarray) -> EntropySum:
    """Conditioning on its past adds log(innovation SD) to the entropy of a Gaussian source."""
    filters, gains = fit_prediction_filters(sources)
    innovations, innovation_variances = compute_innovations(filters, sources), gains.diagonal()
    scatter = sources[0].T @ sources[0]
    noise_term = NOISE_FLOOR * (filters**2).sum(axis=0)[:, None] * scatter
    products = sum_filtered_products(filters, innovations, sources) + noise_term
    gradient = (products / innovation_variances[:, None] - scatter) / scatter.diagonal()[:, None]
    curvature = gains / innovation_variances[:, None] - 1
    return EntropySum(float(np.log(innovation_variances).sum() / 2), gradient, curvature)
