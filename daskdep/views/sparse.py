"""SciPy sparse matrices as views."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from daskdep_storage.arrays import AbsentChunk, Region, StoredArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray, spmatrix


def is_sparse(view: object) -> bool:
    """Test for a sparse matrix without importing SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(view)


class SparseArray(StoredArray):
    """An in-memory sparse matrix with the interface of a stored array."""

    is_sparse = True

    def __init__(self, matrix: sparray | spmatrix) -> None:
        from scipy.sparse import csr_array

        self.matrix = csr_array(matrix)
        if not (matrix if matrix.format == "csr" else self.matrix).has_canonical_format:
            self.matrix = self.matrix.copy()
            self.matrix.sum_duplicates()
        self.density = self.matrix.nnz / max(matrix.shape[0] * matrix.shape[1], 1)
        self.shape, self.dtype, self.chunks = matrix.shape, matrix.dtype, (1, 1)

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return self.matrix[region].toarray(), []

    def read_native(self, region: Region) -> tuple[csr_array, list[AbsentChunk]]:
        return self.matrix[region], []

    def to_csr(self, sample_axis: int) -> csr_array:
        """Return the matrix in CSR format, with one row per sample."""
        return self.matrix.T.tocsr() if sample_axis else self.matrix


def open_sparse(matrix: sparray | spmatrix) -> SparseArray | np.ndarray:
    """Wrap a sparse matrix. A 1-D one is a single feature, which is small enough to densify."""
    if matrix.ndim == 1:
        return matrix.toarray()
    return SparseArray(matrix.reshape(matrix.shape[0], -1) if matrix.ndim > 2 else matrix)
