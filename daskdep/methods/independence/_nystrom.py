"""The Nyström approximation of HSIC, in one pass: tr H(AAᵀ)H(BBᵀ) = ‖AᵀHB‖² for features A and B.

For three or more views, the difference between the embeddings of the joint distribution and of the
product of the marginals is projected on the span of the landmarks' product kernels.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._estimate import (
    HsicEstimate,
    compute_normalized_spectrum,
    make_two_view_estimate,
    require_min_samples,
    require_nonconstant_kernel,
)
from daskdep.methods.independence._joint_null import compute_null_covariance
from daskdep.methods.independence._kernel_matrices import NystromMaps, get_joint_whitening
from daskdep.methods.independence._landmarks import (
    VALIDATION_ROWS,
    estimate_joint_error,
    estimate_two_view_error,
)
from daskdep.stats.kernel_approximation import (
    MAX_SUBSAMPLE_BYTES,
    MAX_SUBSAMPLE_ROWS,
    get_kernel_points,
)
from daskdep.stats.null_distributions import KernelTraces
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.aligned import MAX_LEADING_ROWS
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.kernels.gram import GramMatrix, compute_squared_norms
from daskdep_workers.kernels.independence.kernel_sums import LandmarkSums, compute_landmark_sums
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import add_summaries

MAX_SUBSAMPLE_TRACE_ERROR = 0.2
"""A larger relative error in a kernel's trace shows that the subsample misses rare rows."""

type _PassSummary = tuple[LandmarkSums, RowBlock]
"""The sums, and the rows of a subsample that is collected in the same pass."""


class NystromEstimate(NamedTuple):
    estimate: HsicEstimate
    error: float
    """The exact statistic minus the approximate one, estimated on a subsample."""
    subsample: RowBlock
    leading_rows: RowBlock
    """Both are collected in the pass, because `transform` has no scan that collects them."""


def compute_nystrom_estimate(data: BlockDataset, maps: NystromMaps) -> NystromEstimate:
    row_bytes = 8 * sum(view.feature_count for view in data.views.values())
    size = min(MAX_SUBSAMPLE_ROWS, max(MAX_SUBSAMPLE_BYTES // row_bytes, VALIDATION_ROWS // 4))
    subsample_indices = draw_subsample(data.n_samples, size, data.options.seed, "check")
    leading_indices = np.arange(min(size, MAX_LEADING_ROWS))
    summarize = partial(_summarize_block, maps, np.union1d(subsample_indices, leading_indices))
    sums, rows = data.reduce(summarize, _merge_summaries, name="hsic_sums")
    subsample = rows.select_samples(subsample_indices)
    require_min_samples(min(sums.row_count, len(subsample)))
    scatters = _compute_scatters(maps, sums)
    validation_rows = subsample.take(
        draw_subsample(len(subsample), VALIDATION_ROWS, data.options.seed, "check")
    )
    if len(maps) == 2:
        estimate = _estimate_two_views(data, maps, sums, scatters, subsample)
        error = estimate_two_view_error(estimate, maps, validation_rows)
    else:
        estimate = _estimate_joint(maps, sums, scatters)
        error = estimate_joint_error(sums.row_count, maps, validation_rows)
    return NystromEstimate(estimate, error, subsample, rows.select_samples(leading_indices))


def _summarize_block(
    maps: NystromMaps, subsample_indices: np.ndarray, rows: RowBlock
) -> _PassSummary:
    grams = [
        GramMatrix(nystrom.kernel, nystrom.landmarks, get_kernel_points(rows, view, nystrom.kernel))
        for view, nystrom in maps.items()
    ]
    return compute_landmark_sums(grams), rows.select_samples(subsample_indices)


def _merge_summaries(first: _PassSummary, second: _PassSummary) -> _PassSummary:
    return add_summaries(first[0], second[0]), concatenate_blocks([first[1], second[1]])


def _compute_scatters(maps: NystromMaps, sums: LandmarkSums) -> list[np.ndarray]:
    """Return each view's centered scatter matrix of the kernel values with its landmarks."""
    scatters = []
    for view, augmented in zip(maps, sums.outer_products, strict=True):
        products, totals = augmented[:-1, :-1], augmented[-1, :-1]
        scatters.append(products - np.outer(totals, totals / sums.row_count))
        require_nonconstant_kernel(view, scatters[-1].trace(), products.trace())
    return scatters


def _estimate_two_views(
    data: BlockDataset,
    maps: NystromMaps,
    sums: LandmarkSums,
    scatters: list[np.ndarray],
    subsample: RowBlock,
) -> HsicEstimate:
    n, means, projections, feature_scatters = sums.row_count, [], [], []
    for nystrom, products, scatter in zip(
        maps.values(), sums.outer_products, scatters, strict=True
    ):
        whitening = nystrom.whitening
        means.append(products[-1, :-1] @ whitening / n)
        projections.append(np.vstack([whitening, -means[-1]]))  # Whitens and centers.
        feature_scatters.append(whitening.T @ scatter @ whitening)
    cross_products = projections[0].T @ sums.cross_products @ projections[1]
    traces = np.array([scatter.trace() for scatter in feature_scatters])
    diagonal_products = _estimate_diagonal_products(data, maps, means, traces, subsample, n)
    kernel_traces = [
        KernelTraces(traces[view], np.vdot(scatter, scatter), diagonal_products[view, view])
        for view, scatter in enumerate(feature_scatters)
    ]
    inner_product = float(np.sum(cross_products**2))
    spectra = list(map(compute_normalized_spectrum, feature_scatters))
    return make_two_view_estimate(n, inner_product, diagonal_products[0, 1], kernel_traces, spectra)


def _estimate_diagonal_products(
    data: BlockDataset,
    maps: NystromMaps,
    means: list[np.ndarray],
    traces: np.ndarray,
    subsample: RowBlock,
    row_count: int,
) -> np.ndarray:
    """Return the 2 × 2 matrix of dot products of the centered kernel matrices' diagonals.

    They enter at order 1/n, so the subsample is sufficient unless it misses rare rows, in which
    case this takes another pass.
    """
    sums = _sum_diagonal_products(maps, means, subsample)
    trace_errors = sums[2, :2] / sums[2, 2] * row_count / traces - 1
    if np.abs(trace_errors).max() > MAX_SUBSAMPLE_TRACE_ERROR:
        sums = data.reduce(partial(_sum_diagonal_products, maps, means), name="hsic_diagonal")
    moments = sums / sums[2, 2]
    covariance = (moments - np.outer(moments[2], moments[2]))[:2, :2]
    return row_count * covariance + np.outer(traces, traces / row_count)


def _sum_diagonal_products(
    maps: NystromMaps, means: list[np.ndarray], rows: RowBlock
) -> np.ndarray:
    """Return Σ vvᵀ over the rows, where v holds each view's centered diagonal entry and a 1."""
    vectors = np.ones((3, len(rows)))
    for diagonal, mean, (view, nystrom) in zip(vectors[:2], means, maps.items(), strict=True):
        gram = nystrom.make_gram(get_kernel_points(rows, view, nystrom.kernel))
        for batch, kernel_values in gram.iter_row_batches():
            diagonal[batch] = compute_squared_norms(kernel_values @ nystrom.whitening - mean)
    return vectors @ vectors.T


def _estimate_joint(
    maps: NystromMaps, sums: LandmarkSums, scatters: list[np.ndarray]
) -> HsicEstimate:
    n, whitening = sums.row_count, get_joint_whitening(maps)
    means = np.array([products[-1, :-1] / n for products in sums.outer_products])
    difference = (sums.cross_products[:-1] / n - means.prod(axis=0)) @ whitening
    covariance = whitening.T @ compute_null_covariance(means, scatters, n) @ whitening
    return HsicEstimate(
        n,
        statistic=float(difference @ difference),
        null_mean=covariance.trace(),
        null_variance=2 * float(np.vdot(covariance, covariance)),
        null_weights=compute_normalized_spectrum(covariance, len(covariance)),
        outlier_variance_ratio=0.0,
    )
