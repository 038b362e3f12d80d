"""Whitening, and the eigenproblem A w = λ B w of Klami (2008), equations 3.4 and 3.5.

B is block diagonal, with each view's covariance plus its ridge; A holds the cross-covariances.
Each view is whitened in a basis where the ridge is diagonal, so one decomposition serves every
ridge. With two views the problem is a singular value decomposition.
"""

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np
import scipy.linalg

from daskdep.stats.linear import (
    MAX_FULL_DECOMPOSITION_ORDER,
    MIN_DIVISOR,
    RANK_TOLERANCE,
    Whitening,
    compute_leading_eigh,
    compute_leading_svd,
    compute_whitening,
)
from daskdep.views.precision import exceeds_rounding

MIN_RELATIVE_VARIANCE = 1e-13
"""A feature with a smaller fraction of its overall variance is constant on the training rows."""
MAX_VARIANCE_RATIO = 1e5
"""Within this ratio a covariance is decomposed directly, without scaling to correlations."""
TIE_BREAKING_RIDGE = 1e-4
"""Orders correlations that all equal 1; relative to a view's median principal variance."""

type CrossCovariances = dict[tuple[int, int], np.ndarray]
"""The covariance of whitened views i and j, for i < j."""


class WhiteningOptions(NamedTuple):
    """The scaling and PCA reduction of one view before it is whitened."""

    feature_weights: np.ndarray | None = None
    n_pcs: int | None = None
    rounding_variances: np.ndarray | None = None
    """Of the unweighted features."""


class WhitenedViews(NamedTuple):
    """The statistics of the training rows, with the covariates regressed out."""

    n_samples: int
    """The number of rows minus the rank of the covariates."""
    whitenings: list[Whitening]
    cross_covariances: CrossCovariances
    means: list[np.ndarray]
    """The mean of each view, and last of the covariates."""
    covariate_slopes: list[np.ndarray]
    """For each view, covariates by features."""

    @property
    def ranks(self) -> list[int]:
        return [whitening.rank for whitening in self.whitenings]


class EigenSolution(NamedTuple):
    """The solutions for several ridges. The first axis is the ridge, and the last the component."""

    eigenvalues: np.ndarray
    weights: list[np.ndarray]
    """Scaled so that the score variances average 1 over the views; with two views both are 1."""
    eigenvector_scales: list[np.ndarray]
    """The factors that turn `weights` into the eigenvectors."""
    variance_explained: np.ndarray
    """The mean over the views; valid only if they were whitened with `for_ridge`."""


def solve_eigenproblem(
    views: WhitenedViews, ridges: np.ndarray, n_components: int
) -> EigenSolution:
    """Return the leading components for each row of `ridges`. Those beyond the ranks are zero."""
    shrinkages = compute_shrinkages(views, ridges)
    rank = min(n_components, count_max_components(views.ranks))
    eigenvalues = np.zeros((len(ridges), n_components))
    vectors = [np.zeros((*shrinkage.shape, n_components)) for shrinkage in shrinkages]
    # Small matrices are decomposed as a stack, and large ones one at a time to bound the memory.
    batch_size = len(ridges) if max(views.ranks) <= MAX_FULL_DECOMPOSITION_ORDER else 1
    for start in range(0, len(ridges), batch_size) if rank else ():
        batch = slice(start, start + batch_size)
        eigenvalues[batch, :rank], parts = compute_leading_eigenpairs(
            views.cross_covariances, [shrinkage[batch] for shrinkage in shrinkages], rank
        )
        for vector, part in zip(vectors, parts, strict=True):
            vector[batch, :, :rank] = part
    weights, scales, explained, view_count = [], [], np.zeros_like(eigenvalues), len(vectors)
    for vector, shrinkage, whitening in zip(vectors, shrinkages, views.whitenings, strict=True):
        directions, variances = vector * shrinkage[..., None], 1 / whitening.squared_norms
        score_std = np.sqrt(view_count) * np.linalg.norm(vector, axis=1, keepdims=True)
        scale = np.linalg.norm(directions, axis=1, keepdims=True) / np.maximum(
            score_std, MIN_DIVISOR
        )
        directions /= np.maximum(scale, MIN_DIVISOR)
        weights.append(whitening.basis @ directions)
        explained += variances @ directions**2 / max(variances.sum() * view_count, MIN_DIVISOR)
        scales.append(scale)
    return EigenSolution(eigenvalues, weights, scales, explained)


def compute_shrinkages(views: WhitenedViews, ridges: np.ndarray) -> list[np.ndarray]:
    """Return each view's diagonal of B^(-1/2), with shape (ridges, whitened coordinates)."""
    is_tied = is_degenerate(ridges, views.ranks, views.n_samples)
    shrinkages = []
    for ridge, (_, squared_norms) in zip(ridges.T, views.whitenings, strict=True):
        if is_tied.any() and len(squared_norms):
            small_ridge = TIE_BREAKING_RIDGE / np.median(squared_norms)
            ridge = np.where(is_tied & (ridge == 0), small_ridge, ridge)
        shrinkages.append(1 / np.sqrt(1 + ridge[:, None] * squared_norms))
    return shrinkages


def compute_leading_eigenpairs(
    cross_covariances: CrossCovariances, shrinkages: Sequence[np.ndarray], count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the leading eigenvalues of B^(-1/2) A B^(-1/2), and the eigenvectors split by view."""
    blocks = {
        (i, j): shrinkages[i][:, :, None] * cross_covariances[i, j] * shrinkages[j][:, None]
        for i, j in combinations(range(len(shrinkages)), 2)
    }
    if len(shrinkages) == 2:
        left, values, right = compute_leading_svd(blocks[0, 1], count)
        return values, [left / np.sqrt(2), right / np.sqrt(2)]
    offsets = [0, *accumulate(shrinkage.shape[1] for shrinkage in shrinkages)]
    slices = [slice(*span) for span in pairwise(offsets)]
    lower_triangle = np.zeros((len(shrinkages[0]), offsets[-1], offsets[-1]))
    for (i, j), block in blocks.items():
        lower_triangle[:, slices[j], slices[i]] = block.mT
    values, vectors = compute_leading_eigh(lower_triangle, count)
    return values, [vectors[:, span] for span in slices]


def count_max_components(ranks: Sequence[int]) -> int:
    """Return the number of components that views of these ranks can share."""
    return min(sum(ranks) - max(ranks), sum(ranks) // 2)


def is_degenerate(ridges: np.ndarray, ranks: Sequence[int], n_samples: int) -> np.ndarray:
    """Return for each row of `ridges` whether the correlation is 1 for any data.

    Centered scores lie in n - 1 dimensions, and a view without a ridge can take any in its span.
    """
    free_ranks = np.sort((ridges == 0) * np.array(ranks), axis=-1)
    largest, second_largest = free_ranks[..., -1], free_ranks[..., -2]
    return (largest > n_samples - 2) | (largest + second_largest > n_samples - 1)


def match_components(similarity: np.ndarray) -> np.ndarray:
    """Assign a distinct column to each row, greedily by decreasing absolute similarity."""
    remaining, columns = np.abs(similarity), np.empty(len(similarity), int)
    for _ in range(len(columns)):
        row, column = np.unravel_index(remaining.argmax(), remaining.shape)
        columns[row], remaining[row], remaining[:, column] = column, -1, -1
    return columns


def whiten_covariance(
    covariance: np.ndarray,
    min_variances: np.ndarray,
    n_samples: int,
    options: WhiteningOptions,
    *,
    for_ridge: bool,
    allow_cholesky: bool,
) -> Whitening:
    """Whiten the features whose variance exceeds `min_variances`.

    `allow_cholesky` is faster without a ridge, but the weights then lack the minimum norm.
    """
    feature_count = len(covariance)
    weights = np.ones(feature_count) if options.feature_weights is None else options.feature_weights
    used = np.flatnonzero((covariance.diagonal() > min_variances) & (weights > 0))
    if not len(used) or n_samples < 2:
        return Whitening(np.zeros((feature_count, 0)), np.zeros(0))
    if options.feature_weights is not None or len(used) < feature_count:
        covariance = covariance[np.ix_(used, used)] * np.outer(weights[used], weights[used])
    variances, rounding = covariance.diagonal(), options.rounding_variances
    rounding = None if rounding is None else (rounding * weights**2)[used]
    if options.n_pcs or (for_ridge and variances.max() < MAX_VARIANCE_RATIO * variances.min()):
        max_rank = min(options.n_pcs or n_samples, n_samples - 1)
        values, vectors = compute_principal_axes(covariance, max_rank)
        whitening = Whitening(vectors / np.sqrt(values), 1 / values)
    elif allow_cholesky and not for_ridge:
        whitening = _whiten_by_cholesky(covariance, n_samples - 1)
    else:
        whitening = compute_whitening(
            covariance, n_samples, for_ridge=for_ridge, rounding_variances=rounding
        )
        rounding = None  # It is applied before the rotation for the ridge.
    whitening = whitening.select_columns(exceeds_rounding(whitening.basis, rounding, n_samples))
    basis = np.zeros((feature_count, whitening.rank))
    basis[used] = whitening.basis * weights[used, None]
    return Whitening(basis, whitening.squared_norms)


def whiten_wide_rows(
    rows: np.ndarray, n_samples: int, options: WhiteningOptions
) -> tuple[Whitening, np.ndarray]:
    """Whiten by the Gram matrix, for more features than rows; also return the whitened rows."""
    weights = np.ones(1) if options.feature_weights is None else options.feature_weights
    rows = rows * weights
    max_rank = min(options.n_pcs or n_samples, n_samples - 1)
    values, whitened = compute_principal_axes(rows @ rows.T, max_rank)
    whitening = Whitening(rows.T @ (whitened / values) * weights[:, None], 1 / values)
    is_signal = exceeds_rounding(whitening.basis, options.rounding_variances, n_samples)
    return whitening.select_columns(is_signal), whitened if is_signal.all() else whitened[
        :, is_signal
    ]


def whiten_covariates(covariance: np.ndarray) -> np.ndarray:
    """Return a basis that whitens the covariates, of which there may be none."""
    if not (count := len(covariance)):
        return covariance
    min_variances = np.full(count, MIN_RELATIVE_VARIANCE**2 * covariance.diagonal().max())
    return whiten_covariance(
        covariance,
        min_variances,
        count + 1,
        WhiteningOptions(),
        for_ridge=False,
        allow_cholesky=True,
    ).basis


def compute_principal_axes(matrix: np.ndarray, max_rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading eigenvalues that exceed rounding error, and their eigenvectors."""
    order = len(matrix)
    if 0 < max_rank < order / 8:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(order - max_rank, order - 1))
    else:
        values, vectors = np.linalg.eigh(matrix)
    rank = max(min(int((values > RANK_TOLERANCE * order * values[-1]).sum()), max_rank), 0)
    return values[::-1][:rank], np.ascontiguousarray(vectors[:, ::-1][:, :rank])


def count_pcs_for_variance(whitening: Whitening, variance: float) -> int:
    """Return the number of principal components that reach `variance`; rank + 1 if none does."""
    cumulative = np.cumsum(np.sort(1 / whitening.squared_norms)[::-1])
    return int(np.searchsorted(cumulative, variance * (1 - 1e-12))) + 1


def _whiten_by_cholesky(covariance: np.ndarray, max_rank: int) -> Whitening:
    """Use a pivoted Cholesky factor, which is several times faster than an eigendecomposition."""
    std = np.sqrt(covariance.diagonal())[:, None]
    tolerance = MIN_RELATIVE_VARIANCE * len(std)
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(covariance / std / std.T, tol=tolerance)
    rank = min(rank, max_rank)
    basis = np.zeros((len(std), rank))
    basis[pivots[:rank] - 1] = np.triu(scipy.linalg.lapack.dtrtri(factor[:rank, :rank])[0])
    basis /= std
    return Whitening(basis, np.einsum("ij,ij->j", basis, basis))
