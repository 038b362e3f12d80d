"""Partitions the samples into row blocks that are aligned with the inputs' chunks."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from daskdep.views.alignment import RowSelection
from daskdep.views.rechunking import allocate_scratch_directory, rechunk_to_scratch
from daskdep.views.rows import RawBlock
from daskdep.views.sources import ArraySource, LazyRawBlock
from daskdep.views.subarrays import locate_rows
from daskdep_workers.context import get_resources
from daskdep_workers.execution import Deferred, persist_blocks
from daskdep_workers.settings import get_setting

BLOCK_BYTES = 32 * 2**20
"""The target size of a block of all views together, as float64."""
MAX_BLOCK_BYTES = 320 * 2**20
"""A block grows to this size to avoid splitting a chunk. It holds two of Dask's default chunks."""
MIN_ROWS_PER_FEATURE = 256
"""A block with this many rows is much larger than its summary, so it may be halved for memory."""
MIN_BLOCK_COUNT = 4
"""Large chunks are split if they would give fewer blocks, which would leave cores idle."""
MAX_CACHED_SPARSE_BLOCKS = 4
MAX_READ_AMPLIFICATION = 2.5
"""The mean number of reads of a chunk per pass above which a view is copied."""


@dataclass(frozen=True)
class Partition:
    """The block boundaries, and each view's raw blocks."""

    block_offsets: list[int]
    raw_blocks: Mapping[str, Sequence[LazyRawBlock]]

    def zip_views(self, function: Callable[..., object], views: Collection[str]) -> list[Deferred]:
        """Return the call `function(start, *raw_blocks)` for each block, with those of `views`."""
        blocks = (self.raw_blocks[name] for name in views)
        calls = zip(self.block_offsets[:-1], *blocks, strict=True)
        return [Deferred(function, *arguments) for arguments in calls]

    def map_view(self, view: str, function: Callable[[RawBlock], RawBlock]) -> Partition:
        """Apply `function` lazily to each raw block of `view`."""
        blocks = [Deferred(function, block) for block in self.raw_blocks[view]]
        return Partition(self.block_offsets, {**self.raw_blocks, view: blocks})

    def drop_samples(self, indices: np.ndarray) -> Partition:
        """Remove the samples with the sorted `indices`, and any block that becomes empty."""
        sizes: list[int] = []
        raw_blocks: dict[str, list[LazyRawBlock]] = {name: [] for name in self.raw_blocks}
        indices_by_block = np.split(indices, np.searchsorted(indices, self.block_offsets[1:-1]))
        for block_index, (start, stop) in enumerate(pairwise(self.block_offsets)):
            rows = indices_by_block[block_index] - start
            if len(rows) == stop - start:
                continue
            sizes.append(int(stop - start - len(rows)))
            for name, blocks in self.raw_blocks.items():
                block = blocks[block_index]
                raw_blocks[name].append(Deferred(_delete_rows, block, rows) if len(rows) else block)
        return Partition([0, *accumulate(sizes)], raw_blocks)


def _delete_rows(block: RawBlock, rows: np.ndarray) -> RawBlock:
    kept = np.delete(np.arange(block.values.shape[0]), rows)
    return RawBlock(block.values[kept], block.absent_chunks)


def compute_block_offsets(
    sources: Mapping[str, ArraySource], rows: Mapping[str, RowSelection], feature_count: int
) -> list[int]:
    """Return block boundaries that lie on chunk boundaries, for `feature_count` total features."""
    n_samples = len(next(iter(rows.values())))
    target_rows, max_rows = _choose_block_rows(n_samples, feature_count)
    if n_samples <= 1.5 * target_rows:
        return [0, n_samples]
    rows = {name: locate_rows(source.array, rows[name]) for name, source in sources.items()}
    chunk_rows = {
        name: source.chunk_rows
        for name, source in sources.items()
        if source.chunk_rows <= max_rows and _is_increasing(rows[name])
    }
    if not chunk_rows:
        return [*range(0, n_samples, target_rows), n_samples]
    # Align with the chunks of all views if possible, and otherwise with the largest chunks.
    reference = max(chunk_rows, key=chunk_rows.__getitem__)
    alignment = math.lcm(*chunk_rows.values())
    if alignment > min(2 * max(target_rows, chunk_rows[reference]), max_rows):
        alignment = chunk_rows[reference]
    size, reference_rows = alignment * max(round(target_rows / alignment), 1), rows[reference]
    if isinstance(reference_rows, range):
        return [0, *range(size - reference_rows.start % size, n_samples, size), n_samples]
    return [0, *(np.flatnonzero(np.diff(reference_rows // size)) + 1).tolist(), n_samples]


def _choose_block_rows(n_samples: int, feature_count: int) -> tuple[int, int]:
    """Return the target number of rows of a block, and the maximum for keeping a chunk whole."""
    row_bytes = 8 * feature_count
    default_rows = max(BLOCK_BYTES // row_bytes, 1)
    reduced_rows = max(MIN_ROWS_PER_FEATURE * feature_count, default_rows // 2)
    target_rows = min(reduced_rows, default_rows, get_setting("max-block-rows"))
    max_parallel_rows = max(n_samples // MIN_BLOCK_COUNT, int(MAX_READ_AMPLIFICATION * target_rows))
    return target_rows, min(max(MAX_BLOCK_BYTES // row_bytes, 1), max_parallel_rows)


def _is_increasing(rows: RowSelection) -> bool:
    return isinstance(rows, range) or bool(rows[0] >= 0 and (np.diff(rows) > 0).all())


def build_partition(
    sources: Mapping[str, ArraySource], rows: Mapping[str, RowSelection], block_offsets: list[int]
) -> Partition:
    """Return the lazy raw blocks of the views. A single block is read now, for all passes.

    So are a few sparse blocks, whose decompression takes longer than most passes over them.
    """
    raw_blocks = {
        name: _make_raw_blocks(source, rows[name], block_offsets)
        for name, source in sources.items()
    }
    if len(block_offsets) == 2:
        raw_blocks = {name: persist_blocks(blocks, "read") for name, blocks in raw_blocks.items()}
    elif len(block_offsets) <= MAX_CACHED_SPARSE_BLOCKS + 1:
        raw_blocks |= {
            name: persist_blocks(raw_blocks[name], "read")
            for name, source in sources.items()
            if source.keeps_sparsity and source.is_lazy
        }
    return Partition(block_offsets, raw_blocks)


def _make_raw_blocks(
    source: ArraySource, rows: RowSelection, block_offsets: Sequence[int]
) -> list[Deferred]:
    if not isinstance(rows, range) and (rows < 0).any():
        return _make_padded_blocks(source, rows, block_offsets)
    if _needs_copy(source, rows, block_offsets) and (directory := allocate_scratch_directory()):
        return rechunk_to_scratch(source, rows, block_offsets, directory)
    return source.make_blocks(rows, block_offsets)


def _needs_copy(source: ArraySource, rows: RowSelection, block_offsets: Sequence[int]) -> bool:
    if not (source.is_stored and source.is_lazy) or len(block_offsets) == 2:
        return False
    amplification = _compute_read_amplification(
        source.chunk_rows, locate_rows(source.array, rows), block_offsets
    )
    is_shuffled = source.density is not None and not _is_increasing(rows)
    if amplification > MAX_READ_AMPLIFICATION or is_shuffled:
        return True
    # A copy that only saves time must not fill the disk, so the workers' memory bounds its size.
    nbytes = len(rows) * source.feature_count * source.bytes_per_value
    return source.array.is_slow_to_read and nbytes <= get_resources().total_memory


def _make_padded_blocks(
    source: ArraySource, rows: np.ndarray, block_offsets: Sequence[int]
) -> list[Deferred]:
    """Return blocks with rows of NaN for the samples that are missing from the view."""
    masks = [rows[start:stop] >= 0 for start, stop in pairwise(block_offsets)]
    sizes = [int(mask.sum()) for mask in masks if mask.any()]
    blocks = iter(_make_raw_blocks(source, rows[rows >= 0], [0, *accumulate(sizes)]))
    empty = RawBlock(np.empty((0, source.feature_count)), {})
    return [Deferred(_pad_block, next(blocks) if mask.any() else empty, mask) for mask in masks]


def _pad_block(block: RawBlock, is_present: np.ndarray) -> RawBlock:
    values = np.full((len(is_present), block.values.shape[1]), np.nan)
    values[is_present] = block.values
    return RawBlock(values, block.absent_chunks)


def _compute_read_amplification(
    chunk_rows: int, rows: RowSelection, block_offsets: Sequence[int]
) -> float:
    """Return the mean number of reads of a chunk in one pass."""

    def count_chunks(selection: RowSelection) -> int:
        if isinstance(selection, range):
            return selection[-1] // chunk_rows - selection[0] // chunk_rows + 1
        return len(np.unique(selection // chunk_rows))

    read_count = sum(count_chunks(rows[start:stop]) for start, stop in pairwise(block_offsets))
    return read_count / count_chunks(rows)
