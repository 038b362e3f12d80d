"""Partitions one view into column blocks, each with all samples and some of the features."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import dask
import numpy as np

from daskdep.views.alignment import RowSelection, make_indexer
from daskdep.views.rechunking import allocate_scratch_directory, read_scratch_rows, run_copy_tasks
from daskdep.views.rows import AbsentChunks, RawBlock
from daskdep.views.sources import ArraySource, LazyRawBlock, make_raw_block
from daskdep_storage.arrays import Region
from daskdep_storage.paths import StoragePath
from daskdep_workers.execution import Deferred, get_chunk_refs
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.settings import get_setting


class RawColumnBlock(NamedTuple):
    """The indices of some features, and their raw values."""

    feature_indices: np.ndarray
    block: LazyRawBlock


def partition_columns(source: ArraySource, rows: RowSelection) -> list[RawColumnBlock]:
    """Return column blocks that are aligned with the chunks.

    For n samples a block has about n / 2 features or more, to amortize its n × n Gram matrix.
    """
    block_size = max(get_setting("column-block-bytes") // (8 * len(rows)), len(rows) // 2, 1)
    if source.is_stored:
        regions = _list_regions(source, block_size)
        return [
            block for region in regions for block in _split_region(source, rows, region, block_size)
        ]
    array = np.moveaxis(source.array, source.axis, 0)[make_indexer(rows)]
    slices = list(iter_slices(source.feature_count, block_size))
    blocks: list[LazyRawBlock]
    if source.is_lazy:
        array = array.reshape(len(rows), -1).rechunk((-1, block_size), method="tasks")
        chunks = sorted(get_chunk_refs(dask.optimize(array)[0]).items())
        blocks = [Deferred(make_raw_block, chunk, 0) for _, chunk in chunks]
    else:
        values = make_raw_block(array, 0).values
        blocks = [RawBlock(values[:, columns], {}) for columns in slices]
    return [
        RawColumnBlock(np.arange(columns.start, columns.stop), block)
        for columns, block in zip(slices, blocks, strict=True)
    ]


def _list_regions(source: ArraySource, block_size: int) -> list[Region]:
    """Return regions of all samples and whole chunks, each with about `block_size` features."""
    shape, region_shape = source.array.shape, list(source.chunk_shape)
    region_shape[source.axis] = 1
    for axis in reversed(source.feature_axes):
        chunk_count = max(block_size // math.prod(region_shape), 1)
        region_shape[axis] = min(region_shape[axis] * chunk_count, shape[axis])
    region_shape[source.axis] = source.row_count
    return list(product(*map(iter_slices, shape, region_shape)))


def _split_region(
    source: ArraySource, rows: RowSelection, region: Region, block_size: int
) -> list[RawColumnBlock]:
    """Return a region as one block, or as several if its chunks hold too many features."""
    features = source.get_feature_indices(region)
    reader = _RegionReader(source, np.asarray(rows), region, len(features))
    if 8 * len(rows) * len(features) <= get_setting("max-column-block-bytes"):
        return [RawColumnBlock(features, Deferred(reader.read_columns, slice(0, len(features))))]
    directory = allocate_scratch_directory()
    if directory is None:
        return [
            RawColumnBlock(features[columns], Deferred(reader.read_columns, columns))
            for columns in iter_slices(
                len(features), get_setting("max-column-block-bytes") // (8 * len(rows)) + 1
            )
        ]
    absent_chunks = run_copy_tasks(
        [Deferred(reader.copy_batch, directory, batch) for batch in reader.list_row_batches()]
    )
    return [
        RawColumnBlock(
            features[columns],
            Deferred(reader.read_copied_columns, directory, columns, absent_chunks),
        )
        for columns in iter_slices(len(features), block_size)
    ]


@dataclass(frozen=True)
class _RegionReader:
    """Reads the selected `rows` of a region of a stored view, in row batches of whole chunks."""

    source: ArraySource
    rows: np.ndarray
    region: Region
    feature_count: int

    def list_row_batches(self) -> list[slice]:
        """Return the ranges of stored rows that hold any selected row."""
        size = self.source.choose_read_rows(self.feature_count * self.source.array.dtype.itemsize)
        starts = (np.unique(self.rows // size) * size).tolist()
        return [slice(start, min(start + size, self.source.row_count)) for start in starts]

    def read_columns(self, columns: slice) -> RawBlock:
        values = self._allocate_values(columns)
        absent_chunks: AbsentChunks = {}
        for batch in self.list_row_batches():
            block = self._read_batch(batch)
            values[self._mask_samples(batch)] = block.values[:, columns]
            absent_chunks |= block.absent_chunks
        return RawBlock(values, absent_chunks)

    def copy_batch(self, directory: StoragePath, batch: slice) -> AbsentChunks:
        """Write a batch in column-major order, so that a column block is one byte range."""
        block = self._read_batch(batch)
        directory.write(str(batch.start), np.ascontiguousarray(block.values.T).data.cast("B"))
        return block.absent_chunks

    def read_copied_columns(
        self, directory: StoragePath, columns: slice, absent_chunks: AbsentChunks
    ) -> RawBlock:
        values = self._allocate_values(columns)
        for batch in self.list_row_batches():
            mask = self._mask_samples(batch)
            name, sample_count = str(batch.start), int(mask.sum())
            values[mask] = read_scratch_rows(directory, name, columns, sample_count, values.dtype).T
        return RawBlock(values, absent_chunks)

    def _allocate_values(self, columns: slice) -> np.ndarray:
        return np.empty((len(self.rows), columns.stop - columns.start), self.source.array.dtype)

    def _mask_samples(self, batch: slice) -> np.ndarray:
        return (self.rows >= batch.start) & (self.rows < batch.stop)

    def _read_batch(self, batch: slice) -> RawBlock:
        return self.source.read_region_rows(self.region, self.rows[self._mask_samples(batch)])
