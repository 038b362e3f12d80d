"""A scratch copy of a stored view whose chunks span many blocks, or are slow to read.

With column chunks, one very large chunk or permuted rows, every block would read most of the array.
Instead each chunk is read once and written uncompressed, with its rows in sample order. A block
then reads one byte range from each file.
"""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from daskdep.views.alignment import RowSelection
from daskdep.views.rows import AbsentChunks, RawBlock
from daskdep.views.sources import ArraySource, group_indices
from daskdep_storage.arrays import Region
from daskdep_storage.paths import StoragePath
from daskdep_storage.scratch import make_temporary_directory
from daskdep_workers.context import get_context, has_only_local_workers
from daskdep_workers.execution import Deferred, identity
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.patterns import map_tasks


class _RowBatch(NamedTuple):
    """The selected rows of one range of stored rows, and their increasing sample indices."""

    rows: RowSelection
    sample_indices: RowSelection


@dataclass(frozen=True)
class _ScratchCopy:
    """One file per row batch and feature region, and one with each batch's sample indices."""

    directory: StoragePath
    source: ArraySource
    regions: list[Region]

    def write_tile(self, batch_index: int, region_index: int, batch: _RowBatch) -> AbsentChunks:
        block = self.source.read_region_rows(self.regions[region_index], batch.rows)
        content = np.ascontiguousarray(block.values).data.cast("B")
        self.directory.write(f"{batch_index}.{region_index}", content)
        if region_index == 0:
            indices = _convert_to_array(batch.sample_indices)
            self.directory.write(f"{batch_index}.indices", indices.tobytes())
        return block.absent_chunks

    def read_block(self, start: int, spans: np.ndarray, absent_chunks: AbsentChunks) -> RawBlock:
        """Read the block whose first sample is `start`. `spans` holds its rows in each batch."""
        dtype, index_dtype = self.source.array.dtype, np.dtype(np.int64)
        values = np.empty((np.diff(spans).sum(), self.source.feature_count), dtype)
        region_columns = [self.source.get_feature_indices(region) for region in self.regions]
        for batch_index in np.flatnonzero(np.diff(spans)):
            span, name = slice(*spans[batch_index].tolist()), f"{batch_index}.indices"
            rows = read_scratch_rows(self.directory, name, span, 1, index_dtype) - start
            for region_index, columns in enumerate(region_columns):
                name = f"{batch_index}.{region_index}"
                tile = read_scratch_rows(self.directory, name, span, len(columns), dtype)
                if columns[-1] - columns[0] == len(columns) - 1:
                    values[rows[:, 0], columns[0] : columns[-1] + 1] = tile
                else:
                    values[rows, columns] = tile
        return RawBlock(values, absent_chunks)


class _SparseScratchCopy(_ScratchCopy):
    """Each tile has a file of (column, value) entries, and one of its rows' ranges of entries."""

    @property
    def _entry_dtype(self) -> np.dtype:
        return np.dtype([("column", np.int32), ("value", self.source.array.dtype)])

    def write_tile(self, batch_index: int, region_index: int, batch: _RowBatch) -> AbsentChunks:
        source = replace(self.source, keeps_sparsity=True)
        matrix = source.read_region_rows(self.regions[region_index], batch.rows).values
        entries = np.empty(matrix.nnz, self._entry_dtype)
        first_column = self.regions[region_index][1 - source.axis].start
        entries["column"], entries["value"] = first_column + matrix.indices, matrix.data
        name = f"{batch_index}.{region_index}"
        self.directory.write(name, entries.tobytes())
        pointers = np.column_stack(
            [_convert_to_array(batch.sample_indices), matrix.indptr[:-1], matrix.indptr[1:]]
        )
        self.directory.write(f"{name}.rows", pointers.tobytes())
        return {}

    def read_block(self, start: int, spans: np.ndarray, absent_chunks: AbsentChunks) -> RawBlock:
        from scipy.sparse import coo_array

        rows, entries = [], []
        for batch_index, region_index in product(
            np.flatnonzero(np.diff(spans)), range(len(self.regions))
        ):
            name, span = f"{batch_index}.{region_index}", slice(*spans[batch_index].tolist())
            samples, starts, stops = read_scratch_rows(
                self.directory, f"{name}.rows", span, 3, np.dtype(np.int64)
            ).T
            rows.append((samples - start).astype(np.int32).repeat(stops - starts))
            span = slice(int(starts[0]), int(stops[-1]))
            is_empty = span.start == span.stop
            entries.append(
                np.empty(0, self._entry_dtype)
                if is_empty
                else read_scratch_rows(self.directory, name, span, 1, self._entry_dtype)[:, 0]
            )
        joined, shape = np.concatenate(entries), (np.diff(spans).sum(), self.source.feature_count)
        matrix = coo_array(
            (joined["value"], (np.concatenate(rows), joined["column"])), shape
        ).tocsr()
        return RawBlock(matrix if self.source.keeps_sparsity else matrix.toarray(), {})


def rechunk_to_scratch(
    source: ArraySource, rows: RowSelection, block_offsets: Sequence[int], directory: StoragePath
) -> list[Deferred]:
    """Copy `rows` to `directory`, and return the deferred raw blocks that read the copy."""
    tile_shape = choose_tile_shape(source)
    axis_slices = [
        [slice(0, 0)] if axis == source.axis else iter_slices(length, tile_shape[axis])
        for axis, length in enumerate(source.array.shape)
    ]
    copy_type = _ScratchCopy if source.density is None else _SparseScratchCopy
    copy = copy_type(directory, source, list(product(*axis_slices)))
    batches = _split_into_batches(rows, tile_shape[source.axis])
    writes = [
        Deferred(copy.write_tile, batch_index, region_index, batch)
        for batch_index, batch in enumerate(batches)
        for region_index in range(len(copy.regions))
    ]
    absent_chunks = run_copy_tasks(writes)
    batch_offsets = np.array(
        [_convert_to_array(batch.sample_indices).searchsorted(block_offsets) for batch in batches]
    )
    return [
        Deferred(copy.read_block, start, batch_offsets[:, index : index + 2], absent_chunks)
        for index, start in enumerate(block_offsets[:-1])
    ]


def list_tiles(source: ArraySource) -> list[Region]:
    """Return regions of whole chunks that cover a stored array, and each fit in one read."""
    return list(product(*map(iter_slices, source.array.shape, choose_tile_shape(source))))


def choose_tile_shape(source: ArraySource) -> list[int]:
    """Return a multiple of the chunk shape that fits in one read, extending the features first."""
    shape, tile_shape = source.array.shape, list(source.chunk_shape)
    for axis in [*reversed(source.feature_axes), source.axis]:
        tile_count = int(source.max_read_bytes / (math.prod(tile_shape) * source.bytes_per_value))
        tile_shape[axis] = min(tile_shape[axis] * max(tile_count, 1), shape[axis])
    return tile_shape


def _split_into_batches(rows: RowSelection, size: int) -> list[_RowBatch]:
    """Group the selected `rows` by ranges of `size` stored rows."""
    if not isinstance(rows, range):
        return [_RowBatch(rows[indices], indices) for indices in group_indices(rows // size)]
    offsets = [0, *range(size - rows.start % size, len(rows), size), len(rows)]
    return [_RowBatch(rows[start:stop], range(start, stop)) for start, stop in pairwise(offsets)]


def _convert_to_array(indices: RowSelection) -> np.ndarray:
    """`np.asarray` would iterate over a range in Python."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, dtype=np.int64)
    return np.asarray(indices, np.int64)


def allocate_scratch_directory() -> StoragePath | None:
    """Return an empty directory that all workers can access, or None if there is none."""
    if shared_directory := get_context().scratch_directory:
        return StoragePath(shared_directory) / uuid.uuid4().hex
    return make_temporary_directory() if has_only_local_workers() else None


def run_copy_tasks(writes: Sequence[Deferred]) -> AbsentChunks:
    """Run the calls that write a scratch copy, and merge the absent chunks that they return."""
    results = map_tasks(identity, writes, name="rechunk", checkpoint=False)
    return {key: chunk for chunks in reversed(results) for key, chunk in chunks.items()}


def read_scratch_rows(
    directory: StoragePath, name: str, rows: slice, column_count: int, dtype: np.dtype
) -> np.ndarray:
    """Read `rows` of the row-major matrix in the file `name`."""
    row_bytes = column_count * dtype.itemsize
    content = directory.read(name, rows.start * row_bytes, rows.stop * row_bytes)
    if content is None:
        raise FileNotFoundError(
            f"The scratch copy {directory.url} was deleted or is not accessible from this process."
        )
    return np.frombuffer(content, dtype).reshape(-1, column_count)
