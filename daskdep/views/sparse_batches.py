"""Reads a sparse view as CSR row batches of bounded size, whichever axis it is compressed along."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse

from daskdep.views.sparse import SparseArray
from daskdep_storage.arrays import StoredArray

INITIAL_BATCH_LENGTH = 64
_CSR_FIELDS = ("data", "indices", "indptr")


def iter_sparse_rows(
    array: StoredArray, sample_axis: int, batch_nonzeros: int
) -> Iterator[scipy.sparse.csr_array]:
    """Yield consecutive samples, with about `batch_nonzeros` stored values in each batch."""
    if isinstance(array, SparseArray) or array.chunks[sample_axis] < array.shape[sample_axis]:
        yield from _iter_slabs(array, sample_axis, batch_nonzeros)
        return
    # Each feature is stored whole, so slabs of features are transposed into temporary files.
    with TemporaryDirectory(prefix="daskdep-") as directory:
        slabs: list[tuple[Path, int]] = []
        offsets = np.zeros(array.shape[sample_axis] + 1, np.int64)
        for slab in _iter_slabs(array, 1 - sample_axis, batch_nonzeros):
            rows, prefix = slab.T.tocsr(), Path(directory, str(len(slabs)))
            for field in _CSR_FIELDS:
                np.save(f"{prefix}_{field}.npy", getattr(rows, field))
            slabs.append((prefix, rows.shape[1]))
            offsets += rows.indptr
        batch_starts = np.unique(offsets[:-1] // batch_nonzeros, return_index=True)[1]
        for start, stop in zip(batch_starts, [*batch_starts[1:], len(offsets) - 1], strict=True):
            pieces = [_load_rows(prefix, width, start, stop) for prefix, width in slabs]
            yield scipy.sparse.hstack(pieces, format="csr")


def _iter_slabs(
    array: StoredArray, axis: int, batch_nonzeros: int
) -> Iterator[scipy.sparse.csr_array]:
    """Yield ranges of `axis` as the rows of CSR matrices. Each is sized by the one before it."""
    if isinstance(array, SparseArray):
        array, axis = SparseArray(array.to_csr(axis)), 0
    start, length, region = 0, INITIAL_BATCH_LENGTH, [slice(0, size) for size in array.shape]
    while start < array.shape[axis]:
        region[axis] = slice(start, min(start + length, array.shape[axis]))
        if isinstance(array, SparseArray):
            slab = array.matrix[region[0]]
        else:
            slab = scipy.sparse.csr_array(array.read_native(tuple(region))[0])
        yield slab.T.tocsr() if axis else slab
        start += length
        length = int(np.clip(length * batch_nonzeros / max(slab.nnz, 1), 1, 2 * length))


def _load_rows(prefix: Path, width: int, start: int, stop: int) -> scipy.sparse.csr_array:
    data, indices, indptr = (np.load(f"{prefix}_{key}.npy", mmap_mode="r") for key in _CSR_FIELDS)
    nonzeros, offsets = slice(indptr[start], indptr[stop]), indptr[start : stop + 1] - indptr[start]
    fields = np.array(data[nonzeros]), np.array(indices[nonzeros]), np.array(offsets)
    return scipy.sparse.csr_array(fields, shape=(stop - start, width))
