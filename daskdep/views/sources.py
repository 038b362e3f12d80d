"""Reads selected rows of one view, from memory, from Dask or from storage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from daskdep.views.alignment import RowSelection, make_indexer
from daskdep.views.rows import AbsentChunks, RawBlock
from daskdep.views.sparse import SparseArray
from daskdep.views.subarrays import select_entries
from daskdep_storage.arrays import Region, StoredArray, make_absent_chunk_error
from daskdep_workers.execution import Deferred, TaskGraph, TaskRef, get_chunk_refs, identity
from daskdep_workers.kernels.sparse_rows import take_rows, to_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type LazyRawBlock = RawBlock | Deferred | TaskRef
"""A raw block, or a task argument that evaluates to one."""


@dataclass(frozen=True)
class ArraySource:
    """A NumPy, Dask, sparse or stored array, and its sample axis."""

    array: Any
    axis: int
    max_read_bytes: int = 32 * 2**20
    """The size of the batches of whole chunks in which a large selection is read."""
    keeps_sparsity: bool = False
    """Whether the raw blocks of a sparse array are CSR matrices."""

    @property
    def density(self) -> float | None:
        """The fraction of the values that a sparse array stores, or None for a dense one."""
        return self.array.density if self.is_stored and self.array.is_sparse else None

    @property
    def bytes_per_value(self) -> float:
        return self.array.bytes_per_value if self.is_stored else self.array.dtype.itemsize

    @property
    def is_lazy(self) -> bool:
        return not isinstance(self.array, np.ndarray | SparseArray)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.array, StoredArray)

    @property
    def is_sparse(self) -> bool:
        """Whether the array is a sparse matrix in memory."""
        return isinstance(self.array, SparseArray)

    @property
    def row_count(self) -> int:
        return self.array.shape[self.axis]

    @property
    def feature_count(self) -> int:
        return math.prod(self.array.shape) // self.row_count

    @property
    def feature_axes(self) -> list[int]:
        return [axis for axis in range(len(self.array.shape)) if axis != self.axis]

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """The shape of the smallest region that can be read independently."""
        if not self.is_lazy:
            return (1,) * len(self.array.shape)
        chunks = self.array.chunks if self.is_stored else self.array.chunksize
        return tuple(map(min, chunks, self.array.shape))

    @property
    def chunk_rows(self) -> int:
        return self.chunk_shape[self.axis]

    def choose_read_rows(self, row_bytes: int) -> int:
        """Return the number of rows in one read, a multiple of `chunk_rows`."""
        return self.chunk_rows * max(self.max_read_bytes // (row_bytes * self.chunk_rows), 1)

    def get_feature_indices(self, region: Region) -> np.ndarray:
        """Return the flat indices of the features in `region`."""
        axes = self.feature_axes
        grid = np.ix_(*(np.arange(region[axis].start, region[axis].stop) for axis in axes))
        return np.ravel(np.ravel_multi_index(grid, [self.array.shape[axis] for axis in axes]))

    def read_sparse_rows(self, rows: RowSelection) -> csr_array:
        """Select rows of a sparse array, without densifying them."""
        return self.array.to_csr(self.axis)[make_indexer(rows)]

    def read_region(self, region: Region) -> RawBlock:
        """Read a region of a stored array, as samples × features."""
        if self.keeps_sparsity and self.density is not None:
            matrix = self.array.read_native(region)[0]
            return RawBlock(matrix.T.tocsr() if self.axis else matrix, {})
        values, chunks = self.array.read(region)
        absent_chunks: AbsentChunks = {}
        for chunk in chunks:
            features = self.get_feature_indices(chunk.region)
            if len(features) == self.feature_count:
                raise make_absent_chunk_error(chunk.name)
            absent_chunks.setdefault(int(features[0]), (chunk.name, features))
        return RawBlock(make_raw_block(values, self.axis).values, absent_chunks)

    def read_region_rows(self, region: Region, rows: RowSelection) -> RawBlock:
        """Read the features in `region` for `rows`, in one read of the range that spans them."""
        is_range = isinstance(rows, range)
        first, last = (rows[0], rows[-1]) if is_range else (np.min(rows), np.max(rows))
        span = slice(int(first), int(last) + 1)
        block = self.read_region((*region[: self.axis], span, *region[self.axis + 1 :]))
        if is_range or (np.diff(rows) == 1).all():
            return block
        return RawBlock(block.values[np.subtract(rows, first)], block.absent_chunks)

    def read_rows(self, rows: RowSelection) -> RawBlock:
        """Read all features of a stored array for `rows`, each chunk once and few at a time."""
        region = tuple(slice(0, size) for size in self.array.shape)
        if isinstance(rows, range):
            return self.read_region_rows(region, rows)
        if self.density is not None:
            selected = select_entries(self.array, self.axis, {self.axis: rows})
            return replace(self, array=selected).read_rows(range(len(rows)))
        values = np.empty((len(rows), self.feature_count), self.array.dtype)
        absent_chunks: AbsentChunks = {}
        for indices in group_indices(rows // self.choose_read_rows(8 * self.feature_count)):
            block = self.read_region_rows(region, rows[indices])
            values[indices] = block.values
            absent_chunks |= block.absent_chunks
        return RawBlock(values, absent_chunks)

    def share(self, task_count: int) -> object:
        """Return this source as a task argument. With large fitted steps, it is a task itself."""
        graph = TaskGraph()
        shared = graph.broadcast("source", self, task_count)
        return TaskRef(next(iter(graph.tasks)), graph.tasks) if graph.tasks else shared

    def make_blocks(self, rows: RowSelection, block_offsets: Sequence[int]) -> list[Deferred]:
        """Return the deferred `RawBlock` between each two consecutive `block_offsets`."""
        selections = [rows[start:stop] for start, stop in pairwise(block_offsets)]
        if self.is_sparse:  # Slice on the driver, so that a task receives only its own rows.
            matrix = self.array.to_csr(self.axis)
            blocks = (RawBlock(take_rows(matrix, make_indexer(each)), {}) for each in selections)
            return [Deferred(identity if self.keeps_sparsity else densify_block, b) for b in blocks]
        if self.is_stored:
            source = self.share(len(selections))
            return [Deferred(ArraySource.read_rows, source, each) for each in selections]
        array = np.moveaxis(self.array, self.axis, 0)
        if not self.is_lazy:
            return [Deferred(make_raw_block, array[make_indexer(each)], 0) for each in selections]
        chunks = (tuple(map(len, selections)), *array.shape[1:])
        (array,) = dask.optimize(array[make_indexer(rows)].rechunk(chunks, method="tasks"))
        chunk_refs = sorted(get_chunk_refs(array).items())
        return [Deferred(make_raw_block, chunk, 0) for _, chunk in chunk_refs]


def make_raw_block(values: np.ndarray, sample_axis: int) -> RawBlock:
    """Reshape `values` to samples × features, with NaN for masked values."""
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return RawBlock(np.moveaxis(values, sample_axis, 0).reshape(values.shape[sample_axis], -1), {})


def densify_block(block: RawBlock) -> RawBlock:
    return RawBlock(to_dense(block.values), block.absent_chunks)


def group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct key, in increasing order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
