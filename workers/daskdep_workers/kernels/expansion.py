"""Kernel expansions (weighted sums of kernels at landmarks), and exact kernel PCA."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from daskdep_workers.kernels.gram import GramMatrix, Kernel
from daskdep_workers.kernels.moments import Moments, compute_moments, pool_moments
from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.kernels.slicing import iter_slices

ROW_BATCH_SIZE = 2048
"""The default number of rows in a batch."""
MAX_LANCZOS_FRACTION = 0.03
"""The Lanczos method is faster than a dense solver below this fraction of the eigenvectors."""
MIN_RELATIVE_EIGENVALUE = 1e-10


def iter_row_slices(row_count: int) -> Iterator[slice]:
    """Yield row batches of the default size, which avoids copying a whole block."""
    return iter_slices(row_count, ROW_BATCH_SIZE)


class KernelExpansion(NamedTuple):
    """The vector-valued function f(a) = k(a, landmarks) @ coefficients + offset."""

    kernel: Kernel
    landmarks: np.ndarray
    coefficients: np.ndarray
    offset: np.ndarray

    @classmethod
    def from_nystrom(
        cls,
        feature_map: NystromMap,
        mean: np.ndarray,
        weights: np.ndarray,
        offset: np.ndarray | float = 0,
    ) -> KernelExpansion:
        """Return f(a) = (φ(a) - mean) @ weights + offset, for the Nyström features φ."""
        coefficients = feature_map.whitening @ weights
        return cls(feature_map.kernel, feature_map.landmarks, coefficients, offset - mean @ weights)

    def __call__(self, points: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        values = np.empty((len(points), len(self.offset)), dtype)
        for rows in iter_row_slices(len(points)):
            gram = GramMatrix(self.kernel, points[rows], self.landmarks)
            values[rows] = gram.multiply(self.coefficients) + self.offset
        return values

    def rescale(self, factors: np.ndarray) -> KernelExpansion:
        """Multiply each output by its entry of `factors`."""
        return self._replace(coefficients=self.coefficients * factors, offset=self.offset * factors)


def compute_kernel_moments(
    maps: Sequence[NystromMap | None], points: Sequence[np.ndarray]
) -> Moments:
    """Return the joint moments of k(points, landmarks) of all views.

    A view whose map is None contributes its points instead.
    """

    def compute_batch_moments(rows: slice) -> Moments:
        arrays = [
            values[rows]
            if feature_map is None
            else feature_map.make_gram(values[rows]).compute_tile()
            for feature_map, values in zip(maps, points, strict=True)
        ]
        return compute_moments(arrays)

    return pool_moments(map(compute_batch_moments, iter_row_slices(len(points[0]))))


def compute_leading_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` nonzero eigenpairs of a positive semidefinite matrix, largest first."""
    from scipy.linalg import eigh
    from scipy.sparse.linalg import eigsh

    order = len(matrix)
    if count < MAX_LANCZOS_FRACTION * order and matrix.any():
        initial_vector = np.random.default_rng(0).standard_normal(order)
        values, vectors = eigsh(matrix, count, which="LA", v0=initial_vector, tol=1e-12)
    elif 4 * count < order:
        index_range = (order - count, order - 1)
        values, vectors = eigh(matrix, subset_by_index=index_range, check_finite=False)
    else:
        values, vectors = np.linalg.eigh(matrix)
    is_nonzero = values > MIN_RELATIVE_EIGENVALUE * np.abs(values).max(initial=0)
    count = min(count, int(is_nonzero.sum()))
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def fit_exact_kernel_pca(
    kernel: Kernel, points: np.ndarray, n_components: int
) -> tuple[KernelExpansion, np.ndarray]:
    """Return the kernel principal components, and their eigenvalues of the centered Gram matrix.

    Every point is a landmark.
    """
    gram = kernel(points, points)
    means = gram.mean(axis=0)
    gram -= means
    gram -= (means - means.mean())[:, None]
    values, vectors = compute_leading_eigenpairs(gram, n_components)
    coefficients = (vectors - vectors.mean(axis=0)) / np.sqrt(values)
    return KernelExpansion(kernel, points, coefficients, -means @ coefficients), values
