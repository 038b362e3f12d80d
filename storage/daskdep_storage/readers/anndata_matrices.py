"""The dense and sparse matrices of AnnData files, read by region."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from daskdep_storage.arrays import AbsentChunk, Region, StoredArray
from daskdep_storage.errors import InputError
from daskdep_storage.optional import import_optional
from daskdep_storage.paths import StoragePath, resolve_location
from daskdep_storage.readers.zarr_arrays import ZarrArray
from daskdep_storage.readers.zarr_nodes import format_array_path, is_sparse_group

type Node = Any
"""A group or array of h5py or zarr."""


def import_anndata() -> ModuleType:
    return import_optional("anndata", "anndata", "Reading AnnData and MuData files")


@contextmanager
def open_hdf5(file: StoragePath, path: str = "/") -> Iterator[Node]:
    h5py = import_optional("h5py", "h5py", "Reading AnnData and MuData files")
    with file.fs.open(file.url, "rb") as stream, h5py.File(stream, "r") as root:
        yield root[path]


def is_matrix(node: Node) -> bool:
    if hasattr(node, "dtype"):
        return node.dtype.kind in "biuf" and node.ndim > 0
    return "indptr" in node


def open_matrix(file: StoragePath | None, node: Node, *, accept_absent: bool) -> StoredArray:
    """Return a reader that pickles as the path of `node`. `file` is its HDF5 file, if any."""
    if isinstance(node, zarr.Array):
        return ZarrArray(node, format_array_path(node), accept_absent=accept_absent)
    if hasattr(node, "dtype"):
        assert file is not None
        return _DenseHdf5Matrix(file, node)
    return _SparseMatrix(file, node, accept_absent)


def open_backed_matrix(matrix: Any, *, accept_absent: bool) -> StoredArray | None:
    """Return a reader of an AnnData object's matrix if that is in a file, and otherwise None."""
    types = import_anndata().abc
    node = matrix.group if isinstance(matrix, types.CSRDataset | types.CSCDataset) else matrix
    if isinstance(node, zarr.Array | zarr.Group):
        return open_matrix(None, node, accept_absent=accept_absent)
    if not hasattr(node, "file"):
        return None
    node.file.flush()
    file = StoragePath(resolve_location(node.file.filename))
    return open_matrix(file, node, accept_absent=accept_absent) if file.is_file() else None


class _DenseHdf5Matrix(StoredArray):
    def __init__(self, file: StoragePath, node: Node) -> None:
        self.file, self.path, self.shape, self.dtype = file, node.name, node.shape, node.dtype
        self.chunks = node.chunks or (1, *node.shape[1:])

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        with open_hdf5(self.file, self.path) as node:
            return node[region], []


class _SparseMatrix(StoredArray):
    """A CSR or CSC matrix, in HDF5 or Zarr."""

    is_sparse = True

    def __init__(self, file: StoragePath | None, node: Node, accept_absent: bool) -> None:
        self.file, self.path, self.accept_absent = file, node.name, accept_absent
        self.group = node if isinstance(node, zarr.Group) else None
        if is_sparse_group(node):
            shape, layout = tuple(node.attrs["shape"]), node.attrs["encoding-type"]
        else:
            matrix = import_anndata().io.sparse_dataset(node)
            shape, layout = matrix.shape, matrix.format
        self.shape, self.dtype, self.is_csr = shape, node["data"].dtype, layout.startswith("csr")
        self.density = node["data"].shape[0] / max(self.shape[0] * self.shape[1], 1)
        self.chunks = (1, self.shape[1]) if self.is_csr else (self.shape[0], 1)

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return self.read_native(region)[0].toarray(), []

    def read_native(self, region: Region) -> tuple[scipy.sparse.csr_array, list[AbsentChunk]]:
        if self.group is not None:
            return self._read_group(self.group, region), []
        assert self.file is not None
        with open_hdf5(self.file, self.path) as group:
            return self._read_group(group, region), []

    def _read_group(self, group: Node, region: Region) -> scipy.sparse.csr_array:
        """The indices are validated before SciPy uses them, because it does not check bounds."""
        major, minor = region if self.is_csr else region[::-1]
        indptr = self._read_vector(group["indptr"], slice(major.start, major.stop + 1))
        nonzeros = slice(int(indptr[0]), int(indptr[-1]))
        data, indices = (self._read_vector(group[key], nonzeros) for key in ("data", "indices"))
        shape = (len(indptr) - 1, self.shape[self.is_csr])
        offsets = (indptr - indptr[0]).astype(np.int32 if len(data) < 2**31 else np.int64)
        try:
            matrix = scipy.sparse.csr_array((data, indices, offsets), shape=shape)
            matrix.check_format()
        except ValueError as error:
            raise InputError(f"The sparse matrix {self.path} is corrupt: {error}") from error
        if minor.stop - minor.start < shape[1]:
            matrix = matrix[:, minor]
        matrix = matrix if self.is_csr else matrix.T.tocsr()
        matrix.sum_duplicates()
        return matrix

    def _read_vector(self, node: Node, span: slice) -> np.ndarray:
        if self.group is None or span.start >= span.stop:
            return node[span]
        # zarr omits a chunk of zeros, which is valid in `indptr` and, for one column, in `indices`.
        may_be_zero = node.basename == "indptr" or (
            node.basename == "indices" and self.shape[self.is_csr] == 1
        )
        accept_absent = self.accept_absent or may_be_zero
        return ZarrArray(node, format_array_path(node), accept_absent=accept_absent).read((span,))[
            0
        ]
