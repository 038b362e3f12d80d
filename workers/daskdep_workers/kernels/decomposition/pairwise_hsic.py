"""Low-rank HSIC between all pairs of sources, and its derivatives under rotation.

With centered features φ of each source, C_ij = E[φ(y_i) φ(y_j)ᵀ] and HSIC_ij = |C_ij|². A pass
sums the kernel values k at the landmarks, and the Nyström whitening is applied to the sums.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.nystrom import NystromMap

MIN_LAPLACE_DISTANCE = 1e-3
"""The Laplace kernel is not differentiable at a landmark, so it is smoothed within this radius."""

type FeatureMaps = Sequence[NystromMap]
"""The terms of a sum of kernels. Each uses as many lags as its landmarks have columns."""


class KernelTile(NamedTuple):
    sources: np.ndarray
    """Shape (lags, windows, sources)."""
    kernels: np.ndarray
    """Shape (windows, sources, landmarks)."""


class KernelSums(NamedTuple):
    """Sums over windows. `derivatives` and `products` have shape (lags, sources, landmarks)."""

    n_windows: int
    kernels: np.ndarray
    gram: np.ndarray
    sources: np.ndarray
    derivatives: np.ndarray
    """Σ ∂k/∂y."""
    products: np.ndarray
    """Σ y k."""


class GradientWeights(NamedTuple):
    """The derivative of the total HSIC with respect to a window's k is `k @ matrix - offset`."""

    matrix: np.ndarray
    offset: np.ndarray


def make_grid_map(kernel: Kernel, radius: float, spacing: float) -> NystromMap:
    """Return the map of a scalar, with equally spaced landmarks on about [-radius, radius]."""
    half_count = max(round(radius / spacing), 2)
    landmarks = spacing * np.arange(-half_count, half_count + 1.0)[:, None]
    cholesky = np.linalg.cholesky(kernel(landmarks, landmarks))
    return NystromMap(kernel, landmarks, np.linalg.inv(cholesky).T, np.nan)


def count_landmarks(maps: FeatureMaps) -> int:
    return sum(feature_map.rank for feature_map in maps)


def compute_kernel_tile(maps: FeatureMaps, sources: np.ndarray) -> KernelTile:
    points = sources.reshape(len(sources), -1).T
    terms = [
        feature_map.make_gram(points[:, : feature_map.landmarks.shape[1]]).compute_tile()
        for feature_map in maps
    ]
    kernels = terms[0] if len(terms) == 1 else np.hstack(terms)
    return KernelTile(sources, kernels.reshape(*sources.shape[1:], count_landmarks(maps)))


def _iter_map_columns(maps: Iterable[NystromMap]) -> Iterator[tuple[slice, NystromMap]]:
    start = 0
    for feature_map in maps:
        yield slice(start, start := start + feature_map.rank), feature_map


def _iter_derivative_factors(
    maps: FeatureMaps, tile: KernelTile
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, float]]:
    """Yield each map's columns and landmarks, and f and σ² in ∂k/∂y = f (landmark - y) / σ²."""
    for columns, feature_map in _iter_map_columns(maps):
        factors = tile.kernels[..., columns]
        if feature_map.kernel.name == "laplace":
            factors = factors / np.maximum(-np.log(factors + 1e-300), MIN_LAPLACE_DISTANCE)
        yield columns, feature_map.landmarks, factors, feature_map.kernel.bandwidth**2


def compute_kernel_sums(maps: FeatureMaps, tile: KernelTile) -> KernelSums:
    sources, kernels = tile
    n_lags, n_windows, n_sources = sources.shape
    flat_kernels = kernels.reshape(n_windows, n_sources * count_landmarks(maps))
    # The appended ones give the plain sums in the same matrix product.
    augmented = np.concatenate([sources, np.ones_like(sources[:1])]).transpose(2, 0, 1).copy()
    products = (augmented @ kernels.swapaxes(0, 1)).swapaxes(0, 1)
    derivatives = np.zeros_like(products[:n_lags])
    for columns, landmarks, factors, variance in _iter_derivative_factors(maps, tile):
        sums, lags = (augmented @ factors.swapaxes(0, 1)).swapaxes(0, 1), slice(landmarks.shape[1])
        derivatives[lags, :, columns] = (landmarks.T[:, None] * sums[-1] - sums[lags]) / variance
    gram, source_sums = flat_kernels.T @ flat_kernels, np.ones(n_windows) @ sources
    return KernelSums(n_windows, products[-1], gram, source_sums, derivatives, products[:n_lags])


def compute_gradient_sum(
    maps: FeatureMaps, weights: GradientWeights, tile: KernelTile
) -> np.ndarray:
    """Entry (i, j) is n times the derivative of the total HSIC as y_j is added to y_i."""
    sources, kernels = tile
    _, n_windows, n_sources = sources.shape
    kernel_gradient = kernels.reshape(n_windows, n_sources * count_landmarks(maps)) @ weights.matrix
    kernel_gradient -= weights.offset
    kernel_gradient, total = kernel_gradient.reshape(kernels.shape), np.zeros((n_sources,) * 2)
    for columns, landmarks, factors, variance in _iter_derivative_factors(maps, tile):
        n_landmarks, n_lags = landmarks.shape
        weighted = (kernel_gradient[..., columns] * factors).reshape(-1, n_landmarks)
        sums = np.vstack([landmarks.T, np.ones(n_landmarks)]) @ weighted.T
        sums = sums.reshape(n_lags + 1, n_windows, n_sources)
        source_gradient = (sums[:n_lags] - sources[:n_lags] * sums[-1]).reshape(-1, n_sources)
        total += source_gradient.T @ sources[:n_lags].reshape(-1, n_sources) / variance
    return total


class PairwiseHsic:
    """The HSIC of each pair of sources, and the derivatives of its total, from `KernelSums`."""

    def __init__(self, maps: FeatureMaps, sums: KernelSums) -> None:
        self.n_windows, (self.n_sources, rank) = sums.n_windows, sums.kernels.shape
        self.whitening = np.zeros((rank, rank))
        for columns, feature_map in _iter_map_columns(maps):
            self.whitening[columns, columns] = feature_map.whitening
        self.kernel_mean = sums.kernels.ravel() / self.n_windows
        covariance = sums.gram / self.n_windows - np.outer(self.kernel_mean, self.kernel_mean)
        self.feature_covariance = _transform_blocks(covariance, self.whitening)
        blocks = self.feature_covariance.reshape(self.n_sources, rank, self.n_sources, rank)
        self.matrix = np.einsum("iajb,iajb->ij", blocks, blocks)
        # For independent sources, adding y_j to y_i changes C_ij by the sum over lags of a_i b_jᵀ,
        # where a is the mean derivative of k, and b is the covariance of y and k.
        centered = sums.products - sums.sources[..., None] * sums.kernels / self.n_windows
        self.mean_derivatives = sums.derivatives / self.n_windows
        self.source_covariances = centered / self.n_windows

    @property
    def total(self) -> float:
        return float(np.triu(self.matrix, 1).sum())

    @property
    def null_mean(self) -> float:
        """The expectation of `total` for independent sources."""
        traces = self.feature_covariance.diagonal().reshape(self.n_sources, -1).sum(axis=1)
        return float(np.triu(np.outer(traces, traces), 1).sum() / self.n_windows)

    def compute_gradient_weights(self) -> GradientWeights:
        matrix = 2 * _transform_blocks(self.feature_covariance, self.whitening.T)
        rank = len(self.whitening)
        for start in range(0, len(matrix), rank):
            matrix[start : start + rank, start : start + rank] = 0
        return GradientWeights(matrix, self.kernel_mean @ matrix)

    def approximate_gradient_sum(self, weight_matrix: np.ndarray) -> np.ndarray:
        """Return `compute_gradient_sum` for `weight_matrix`, assuming independent sources."""
        a, b = self.mean_derivatives, self.source_covariances
        blocks = weight_matrix.reshape(*a.shape[1:], *b.shape[1:])
        return self.n_windows * np.einsum("lia,iajb,ljb->ij", a, blocks, b, optimize=True)

    def approximate_curvature(self) -> np.ndarray:
        """Return 2 |Σ a_i b_jᵀ - b_i a_jᵀ|², the second derivative in each pair's rotation angle.

        It also assumes independent sources.
        """
        a = (self.mean_derivatives @ self.whitening).swapaxes(0, 1)
        b = (self.source_covariances @ self.whitening).swapaxes(0, 1)
        aa, bb, ab, ba = (
            (left @ right.swapaxes(1, 2)).reshape(self.n_sources, -1)
            for left, right in ((a, a), (b, b), (a, b), (b, a))
        )
        return 2 * (aa @ bb.T + bb @ aa.T - 2 * ab @ ba.T)


def _transform_blocks(matrix: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Replace each block B of the symmetric `matrix` with factorᵀ B factor."""
    for _ in range(2):
        matrix = (matrix.reshape(-1, len(factor)) @ factor).reshape(matrix.shape).T
    return matrix
