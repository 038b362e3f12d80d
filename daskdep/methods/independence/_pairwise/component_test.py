"""HSIC of each pair of features from their explicit components φ, with the spectral null."""

from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._pairwise.measure import PairwiseResult, divide_or_zero
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep.stats.null_distributions import (
    KernelTraces,
    compute_permutation_moments,
    compute_spectral_tail,
)

MAX_EIGENVALUES = 7
"""Per feature, for the spectral null."""
MIN_ROWS = 4
"""The permutation variance divides by n - 3."""


class _FeatureSums(NamedTuple):
    """The leading axes are those of the pairs, as in `PairRows`."""

    totals: np.ndarray
    outer_products: np.ndarray
    diagonal_squares: np.ndarray
    """Σ ‖φ‖⁴, the squared norm of the kernel matrix's diagonal."""


class ComponentSums(NamedTuple):
    counts: np.ndarray
    products: np.ndarray
    x: _FeatureSums
    y: _FeatureSums

    @classmethod
    def from_components(cls, x: np.ndarray, y: np.ndarray, rows: PairRows) -> ComponentSums:
        """`x` and `y` are features by components by rows, and approximately centered."""
        x, y = rows.fill_missing(x, y)
        products = x.reshape(-1, rows.row_count) @ y.reshape(-1, rows.row_count).T
        products = products.reshape(*x.shape[:2], *y.shape[:2]).swapaxes(1, 2)
        y_sums = _FeatureSums(*(sums.swapaxes(0, 1) for sums in _sum_components(y, rows.x)))
        return cls(rows.count_rows(), products, _sum_components(x, rows.y), y_sums)

    def compute_result(self, deflation: float | np.ndarray = 1) -> PairwiseResult:
        """The statistic is multiplied by `deflation` for the test."""
        n = np.maximum(self.counts, MIN_ROWS)
        x_means = self.x.totals / n[..., None]
        centered = self.products - x_means[..., None] * self.y.totals[:, :, None]
        statistic = np.einsum("ijrs,ijrs->ij", centered, centered) / n**2
        x_traces, x_spectra = _compute_spectra(self.x, n)
        y_traces, y_spectra = _compute_spectra(self.y, n)
        mean, variance = compute_permutation_moments(x_traces, y_traces, n)
        z_scores = divide_or_zero(statistic * deflation - mean, np.sqrt(np.maximum(variance, 0)))
        weights = (x_spectra[..., None] * y_spectra[:, :, None]).reshape(*z_scores.shape, -1)
        result = PairwiseResult(statistic, compute_spectral_tail(z_scores, weights))
        return result.mask_pairs(self.counts < MIN_ROWS)


def _sum_components(components: np.ndarray, other_mask: np.ndarray | None) -> _FeatureSums:
    """Return the sums by this view's features, and then by the other's."""
    rows = PairRows(components.shape[2], y=other_mask)
    if other_mask is None:
        outer_products = (components @ components.mT)[:, None]
    else:
        by_component = [rows.sum_x(components * own[:, None]) for own in components.swapaxes(0, 1)]
        outer_products = np.array(by_component).transpose(1, 3, 0, 2)
    diagonal = np.einsum("frs,frs->fs", components, components)
    return _FeatureSums(rows.sum_x(components).mT, outer_products, rows.sum_x(diagonal**2))


def _compute_spectra(sums: _FeatureSums, counts: np.ndarray) -> tuple[KernelTraces, np.ndarray]:
    """Return the traces, and the largest normalized eigenvalues."""
    means = sums.totals / counts[..., None]
    scatters = sums.outer_products - means[..., None] * sums.totals[:, :, None]
    eigenvalues = np.maximum(np.linalg.eigvalsh(scatters), 0)
    squared_norms = np.vecdot(eigenvalues, eigenvalues)
    spectra = divide_or_zero(eigenvalues[..., -MAX_EIGENVALUES:], np.sqrt(squared_norms)[..., None])
    return KernelTraces(eigenvalues.sum(axis=2), squared_norms, sums.diagonal_squares), spectra
