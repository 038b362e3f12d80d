"""Kernel functions, Gram matrices computed by tiles, and the median heuristic."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.kernels.slicing import CACHE_VALUE_COUNT, iter_slices

type Index = slice | np.ndarray

ALL_INDICES = slice(None)
KERNELS_WITH_BANDWIDTH = ("gaussian", "laplace", "polynomial")
MIN_BATCH_ROWS = 128
MAX_SQUARED_NORM = {np.float64: 1e6, np.float32: 1e4}
"""In squared bandwidths. Above it, |a|² + |b|² - 2a·b loses too many digits to cancellation."""
MAX_EXACT_MEDIAN_ROWS = 1000
MEDIAN_GROUP_ROWS = 64
MAX_PDIST_FEATURES = 64
"""With more features, distances are computed by a matrix product."""


class Kernel(NamedTuple):
    """A kernel between points, which are rows of features. With d = |a - b| and σ the bandwidth:

    - gaussian: exp(-d² / 2σ²)
    - laplace: exp(-d / σ)
    - linear: a·b
    - polynomial: (1 + a·b / σ²)^degree
    - distance: (|a| + |b| - d) / 2
    - delta: 1 if a equals b, else 0
    - precomputed: see `make_points`
    """

    name: str = "gaussian"
    bandwidth: float = 1.0
    degree: int = 2

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the full Gram matrix of two sets of points."""
        return GramMatrix(self, a, b).compute_tile()

    def make_points(self, values: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
        """Convert a block of a view to points.

        Class codes become one column. A row of a precomputed matrix gets its sample index as a
        last column, which selects its entry in the other rows.
        """
        if self.name == "precomputed":
            return np.column_stack([values, sample_indices])
        return values if values.ndim == 2 else values[:, None].astype(np.float64)

    def compute_diagonal(self, points: np.ndarray) -> np.ndarray:
        """Return k(a, a) for each point a."""
        match self.name:
            case "linear":
                return compute_squared_norms(points)
            case "polynomial":
                return (1 + compute_squared_norms(points) / self.bandwidth**2) ** self.degree
            case "distance":
                return np.sqrt(compute_squared_norms(points))
            case "precomputed":
                return points[np.arange(len(points)), points[:, -1].astype(np.intp)]
        return np.ones(len(points))


def compute_squared_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points)


def get_kernel_dtype(a: np.ndarray, b: np.ndarray) -> type[np.floating]:
    """Return float32 if both sets of points are float32, and float64 otherwise."""
    return np.float32 if a.dtype == b.dtype == np.float32 else np.float64


class GaussianLogKernel:
    """Tiles of -|a - b|² / 2σ², each one matrix product of points augmented by their norms.

    With `exact_zeros`, equal points give at least 0 despite rounding, so that their distance is
    exactly 0 after the square root.
    """

    def __init__(
        self, a: np.ndarray, b: np.ndarray, bandwidth: float, *, exact_zeros: bool
    ) -> None:
        # The origin is a median because an outlier would move the mean far from the other points.
        subsample = b[:: len(b) // 8 + 1]
        origin = np.sort(subsample, axis=0)[len(subsample) // 2] if len(b) else 0
        dtype = get_kernel_dtype(a, b)
        norm_factor = dtype(-0.5 + (8 + np.sqrt(a.shape[1])) * np.finfo(dtype).eps * exact_zeros)

        def augment_points(points: np.ndarray, norm_column: int, ones_column: int) -> np.ndarray:
            augmented = np.empty((len(points), points.shape[1] + 2), dtype)
            scaled = np.subtract(points, origin, out=augmented[:, :-2])
            scaled *= 1 / bandwidth
            augmented[:, norm_column] = norm_factor * compute_squared_norms(scaled)
            augmented[:, ones_column] = 1
            return augmented

        self.left, self.right = augment_points(a, -1, -2), augment_points(b, -2, -1)
        # Cancellation occurs only between two points that both have a large norm.
        self.is_outlier_row = self.left[:, -1] < -MAX_SQUARED_NORM[dtype] / 2
        self.is_outlier_column = self.right[:, -2] < -MAX_SQUARED_NORM[dtype] / 4
        self.has_outlier_pairs = self.is_outlier_row.any() and self.is_outlier_column.any()

    def compute_tile(
        self, rows: Index, columns: Index, out: np.ndarray | None = None
    ) -> np.ndarray:
        left, right = self.left[rows], self.right[columns]
        tile = np.matmul(left, right.T, out=out)
        if self.has_outlier_pairs:
            from scipy.spatial.distance import cdist

            row_mask, column_mask = self.is_outlier_row[rows], self.is_outlier_column[columns]
            squared_distances = cdist(left[row_mask, :-2], right[column_mask, :-2], "sqeuclidean")
            tile[np.ix_(row_mask, column_mask)] = -0.5 * squared_distances
        return tile

    def compute_distances(
        self, rows: Index, columns: Index, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a tile of |a - b| / σ."""
        tile = self.compute_tile(rows, columns, out)
        tile *= -2
        return np.sqrt(np.maximum(tile, 0, out=tile), out=tile)


class GramMatrix:
    """The kernel matrix of two sets of points, whose tiles are computed on demand."""

    def __init__(self, kernel: Kernel, a: np.ndarray, b: np.ndarray) -> None:
        self.kernel, self.shape = kernel, (len(a), len(b))
        match kernel.name:
            case "gaussian" | "laplace":
                needs_sqrt = kernel.name == "laplace"
                self._log_kernel = GaussianLogKernel(a, b, kernel.bandwidth, exact_zeros=needs_sqrt)
            case "distance":
                self._left, self._right = kernel.compute_diagonal(a), kernel.compute_diagonal(b)
                self._length_scale = float(np.median(self._right)) or 1.0
                self._log_kernel = GaussianLogKernel(a, b, self._length_scale, exact_zeros=True)
            case "delta":
                self._left, self._right = _hash_points(a), _hash_points(b)
            case "precomputed":
                self._left, self._right = a, b[:, -1].astype(np.intp)
            case _:
                self._left, self._right = a, b

    def compute_tile(
        self, rows: Index = ALL_INDICES, columns: Index = ALL_INDICES, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the submatrix of `rows` and `columns`, in `out` if that is given."""
        match self.kernel.name:
            case "gaussian":
                tile = self._log_kernel.compute_tile(rows, columns, out)
                return np.exp(tile, out=tile)
            case "laplace":
                tile = self._log_kernel.compute_distances(rows, columns, out)
                return np.exp(np.negative(tile, out=tile), out=tile)
            case "distance":
                tile = self._log_kernel.compute_distances(rows, columns, out)
                tile *= -self._length_scale / 2
                tile += self._left[rows, None] / 2
                tile += self._right[columns] / 2
                return tile
            case "delta":
                return np.multiply(self._left[rows, None] == self._right[columns], 1.0, out=out)
            case "precomputed":
                return self._left[rows].take(self._right[columns], axis=1, out=out)
        tile = np.matmul(self._left[rows], self._right[columns].T, out=out)
        if self.kernel.name == "polynomial":
            tile *= self.kernel.bandwidth**-2
            tile += 1
            tile **= self.kernel.degree
        return tile

    def iter_row_batches(self, batch_size: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield cache-sized batches of full rows. Each batch overwrites the previous one."""
        row_count, column_count = self.shape
        size = batch_size or max(CACHE_VALUE_COUNT // 2 // max(column_count, 1), MIN_BATCH_ROWS)
        buffer = np.empty((min(size, row_count), column_count))
        for rows in iter_slices(row_count, size):
            yield rows, self.compute_tile(rows, out=buffer[: rows.stop - rows.start])

    def multiply(self, matrix: np.ndarray) -> np.ndarray:
        """Return the product of the Gram matrix and a matrix or vector."""
        product = np.empty((self.shape[0], *matrix.shape[1:]))
        for rows, tile in self.iter_row_batches():
            np.matmul(tile, matrix, out=product[rows])
        return product


def _hash_points(points: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each point, so that equality takes one comparison."""
    bits = np.add(points, 0.0, dtype=np.float64).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
    rng = make_generator(0, "fingerprints")
    odd_multipliers = rng.integers(2**64, size=points.shape[1], dtype=np.uint64) | 1
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * odd_multipliers
    return bits.sum(axis=1)


def compute_median_distance(points: np.ndarray) -> float:
    """Return the median of the nonzero pairwise distances, or 0 if there are none.

    Above `MAX_EXACT_MEDIAN_ROWS` points it uses the pairs within random groups, so that every point
    contributes and the cost is linear.
    """
    groups = [points]
    if len(points) > MAX_EXACT_MEDIAN_ROWS:
        shuffled = points[make_generator(0, "median").permutation(len(points))]
        groups = [shuffled[rows] for rows in iter_slices(len(points), MEDIAN_GROUP_ROWS)]
    distances = np.concatenate([_compute_pairwise_distances(group) for group in groups])
    distances = distances[distances > 0]
    if not len(distances):
        return 0.0
    # One partition is several times as fast as the two or three of np.median.
    middle = len(distances) // 2
    distances.partition(middle)
    return float(distances[middle] + distances[: (len(distances) + 1) // 2].max()) / 2


def _compute_pairwise_distances(points: np.ndarray) -> np.ndarray:
    if points.shape[1] <= MAX_PDIST_FEATURES:
        from scipy.spatial.distance import pdist

        return pdist(points)
    length_scale = float(np.sqrt(np.median(compute_squared_norms(points)))) or 1.0
    log_kernel = GaussianLogKernel(points, points, length_scale, exact_zeros=True)
    distances = log_kernel.compute_distances(ALL_INDICES, ALL_INDICES)
    return length_scale * distances[np.tri(len(points), k=-1, dtype=bool)]
