"""Exact HSIC, summed over all pairs of rows one tile at a time."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._estimate import (
    HsicEstimate,
    compute_normalized_spectrum,
    compute_outlier_variance_ratio,
    make_two_view_estimate,
    require_min_samples,
    require_nonconstant_kernel,
)
from daskdep.methods.independence._joint_null import compute_joint_moments, compute_null_kernel
from daskdep.methods.independence._kernel_matrices import (
    Kernels,
    compute_kernel_matrices,
    make_grams,
)
from daskdep.stats.kernel_approximation import get_kernel_points, get_subsample
from daskdep.stats.null_distributions import KernelTraces
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.independence.kernel_sums import (
    PairSums,
    apply_u_centering,
    compute_pair_sums,
)
from daskdep_workers.patterns import add_summaries

TARGET_BLOCK_COUNT = 12
MIN_BLOCK_ROWS = 1280
MAX_BLOCK_ROWS = 8192
SPECTRUM_ROWS = 200
"""The size of the subsample that gives the weights of the spectral null."""
JOINT_SPECTRUM_ROWS = 512


class _BlockSums(NamedTuple):
    pairs: PairSums
    diagonals: np.ndarray
    """By view and row."""
    is_present: np.ndarray
    """0 for the rows that `transform` drops for their missing values."""


def compute_exact_estimate(data: BlockDataset, kernels: Kernels) -> HsicEstimate:
    """Return HSIC of two views, or the joint statistic (dHSIC) of more."""
    sums, diagonals = _sum_kernel_matrices(data, kernels)
    n = diagonals.shape[1]
    require_min_samples(n)

    means = sums.row_sums.mean(axis=1) / n
    row_offsets = sums.row_sums / n - means[:, None]
    centered_diagonals = diagonals - 2 * row_offsets - means[:, None]
    centered_squares = sums.squared_norms - 2 * n * (row_offsets**2).sum(axis=1) - (n * means) ** 2
    for view, centered, raw in zip(kernels, centered_squares, sums.squared_norms, strict=True):
        require_nonconstant_kernel(view, centered, raw)
    traces = [
        KernelTraces(diagonal.sum(), squares, diagonal @ diagonal)
        for diagonal, squares in zip(centered_diagonals, centered_squares, strict=True)
    ]

    if len(kernels) == 2:
        product = sums.product - 2 * n * (row_offsets[0] @ row_offsets[1]) - n**2 * means.prod()
        matrices = compute_kernel_matrices(get_subsample(data, SPECTRUM_ROWS), kernels)
        spectra = list(map(_estimate_spectrum, matrices, centered_squares / n**2))
        diagonal_product = centered_diagonals.prod(axis=0).sum()
        return make_two_view_estimate(n, product, diagonal_product, traces, spectra)

    statistic = sums.product / n**2 - 2 * (sums.row_sums / n).prod(axis=0).mean() + means.prod()
    null_mean, null_variance = compute_joint_moments(diagonals, sums.row_sums, sums.squared_norms)
    matrices = compute_kernel_matrices(get_subsample(data, JOINT_SPECTRUM_ROWS), kernels)
    null_kernel = compute_null_kernel(matrices, data.options.seed)
    weights = _estimate_spectrum(null_kernel, null_variance * n**2 / 2)
    outlier_ratio = compute_outlier_variance_ratio(traces, n)
    return HsicEstimate(n, max(statistic, 0.0), null_mean, null_variance, weights, outlier_ratio)


def _sum_kernel_matrices(data: BlockDataset, kernels: Kernels) -> tuple[PairSums, np.ndarray]:
    """Return the sums and the diagonals of the kernel matrices of the complete rows."""
    block_rows = min(max(data.n_samples // TARGET_BLOCK_COUNT, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    sums, diagonals, is_present = data.persist(block_rows).blocks.reduce_pairs(
        partial(_sum_block_pair, kernels, data.n_samples), add_summaries, name="hsic_tiles"
    )
    return sums._replace(row_sums=sums.row_sums[:, is_present > 0]), diagonals[:, is_present > 0]


def _sum_block_pair(
    kernels: Kernels, n_samples: int, rows: RowBlock, columns: RowBlock
) -> _BlockSums:
    is_diagonal = np.array_equal(rows.indices, columns.indices)
    grams = make_grams(kernels, rows, columns)
    sums, column_sums = compute_pair_sums(grams, is_diagonal=is_diagonal)
    row_sums, diagonals = np.zeros((2, len(kernels), n_samples))
    is_present = np.zeros(n_samples, np.int8)
    row_sums[:, rows.indices] = sums.row_sums
    row_sums[:, columns.indices] += column_sums
    if is_diagonal:
        diagonals[:, rows.indices] = [
            kernel.compute_diagonal(get_kernel_points(rows, view, kernel))
            for view, kernel in kernels.items()
        ]
        is_present[rows.indices] = 1
    return _BlockSums(sums._replace(row_sums=row_sums), diagonals, is_present)


def _estimate_spectrum(subsample_matrix: np.ndarray, mean_square: float) -> np.ndarray:
    """Return the normalized spectrum of a kernel whose centered entries have `mean_square`.

    If the subsample misses the rows that vary, return a single weight, which has the heaviest tail.
    """
    centered = apply_u_centering(subsample_matrix)
    is_representative = (centered**2).mean() > mean_square / 100
    return compute_normalized_spectrum(centered) if is_representative else np.ones(1)
