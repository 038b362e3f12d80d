"""Sparse rows that are centered and scaled implicitly, and their products with dense matrices."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class SparseRows:
    """Stands for `(matrix[:, columns] - center) / scale`, without forming it.

    It supports `@` on either side, `.T @`, row selection and `toarray`. A product has the dtype of
    the dense operand.
    """

    matrix: csr_array
    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    ndim = 2
    __array_ufunc__ = None
    """Makes `array @ rows` call `__rmatmul__`, and any elementwise operation raise."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], len(self.columns)

    @property
    def has_all_columns(self) -> bool:
        return np.array_equal(self.columns, np.arange(self.matrix.shape[1]))

    @property
    def T(self) -> _TransposedRows:
        return _TransposedRows(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __sizeof__(self) -> int:
        return self.matrix.data.nbytes + self.matrix.indices.nbytes

    def __getitem__(self, rows: slice | np.ndarray) -> SparseRows:
        return replace(self, matrix=take_rows(self.matrix, rows))

    def toarray(self) -> np.ndarray:
        values = np.subtract(self.matrix[:, self.columns].toarray(), self.center, dtype=np.float64)
        values *= 1 / self.scale
        return values

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        if weights.ndim == 1:
            return (self @ weights[:, None])[:, 0]
        weights = _convert_to_float(weights)
        scaled = weights * (1 / self.scale[:, None]).astype(weights.dtype)
        expanded = np.zeros((self.matrix.shape[1], weights.shape[1]), weights.dtype)
        expanded[self.columns] = scaled
        product = _multiply(self.matrix, expanded, transpose=False)
        product -= self.center.astype(weights.dtype) @ scaled
        return product

    def __rmatmul__(self, left: np.ndarray) -> np.ndarray:
        if left.ndim == 1:
            return (left[None] @ self)[0]
        left = _convert_to_float(left)
        product = _multiply(self.matrix, left.T, transpose=True)[self.columns]
        product -= np.outer(self.center.astype(left.dtype), left.sum(axis=1))
        product *= (1 / self.scale[:, None]).astype(left.dtype)
        return product.T

    def compute_column_powers(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's weighted sum and weighted sum of squares."""
        sums, squares = (weights @ matrix for matrix in (self.matrix, self._square_entries()))
        sums, squares, total = sums[self.columns], squares[self.columns], weights.sum()
        centered_squares = squares - self.center * (2 * sums - total * self.center)
        return (sums - total * self.center) / self.scale, centered_squares / self.scale**2

    def compute_squared_norms(self) -> np.ndarray:
        """Return each row's squared Euclidean norm."""
        weights, shifts = np.zeros((2, self.matrix.shape[1]))
        weights[self.columns] = 1 / self.scale**2
        shifts[self.columns] = self.center / self.scale**2
        constant = shifts[self.columns] @ self.center
        return self._square_entries() @ weights - 2 * (self.matrix @ shifts) + constant

    def _square_entries(self) -> csr_array:
        return replace_data(self.matrix, np.square(self.matrix.data, dtype=np.float64))


@dataclass(frozen=True)
class _TransposedRows:
    rows: SparseRows

    __array_ufunc__ = None

    def __rmatmul__(self, left: np.ndarray) -> np.ndarray:
        return (self.rows @ left.T).T

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        return (right.T @ self.rows).T


def to_dense(values: Any) -> np.ndarray:
    """Return an array as it is, and a sparse matrix or `SparseRows` as an array."""
    return values if isinstance(values, np.ndarray) else values.toarray()


def get_components(matrix: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unsigned indices spare Numba the test for negative ones."""
    return matrix.indptr, matrix.indices.view(f"u{matrix.indices.itemsize}"), matrix.data


def replace_data(matrix: csr_array, data: np.ndarray) -> csr_array:
    return type(matrix)((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def take_rows(matrix: csr_array, rows: slice | np.ndarray) -> csr_array:
    """Consecutive rows share the memory of `matrix`. SciPy's own slicing would copy them."""
    if not isinstance(rows, slice):
        return matrix[rows]
    start, stop, _ = rows.indices(matrix.shape[0])
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    selected = type(matrix)((stop - start, matrix.shape[1]), dtype=matrix.dtype)
    selected.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
    selected.indices, selected.data = matrix.indices[entries], matrix.data[entries]
    return selected


def _convert_to_float(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float32 else values.astype(np.float64, copy=False)


def _multiply(matrix: csr_array, dense: np.ndarray, *, transpose: bool) -> np.ndarray:
    from daskdep_workers.kernels.panel_products import multiply_by_panels

    return multiply_by_panels(matrix, dense, transpose=transpose)
