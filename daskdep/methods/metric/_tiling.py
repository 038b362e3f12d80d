"""Splits arrays into row batches, and assembles matrices from tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from daskdep.views import BlockDataset
from daskdep.views.partitioning import Partition
from daskdep.views.rows import RawBlock
from daskdep_workers.execution import (
    Deferred,
    TaskRef,
    build_dask_array,
    get_chunk_refs,
    identity,
    share_blocks,
)
from daskdep_workers.patterns import map_tasks

if TYPE_CHECKING:
    import dask.array as da

type Array = np.ndarray | da.Array
type Lazy[T] = T | Deferred | TaskRef
"""A value, or a call or reference that gives it in a task."""
type Tiles = Mapping[tuple[int, ...], Lazy[np.ndarray]]
"""The tiles of a matrix, by their row and column in the grid."""


def compute_batch_sizes(row_count: int, batch_size: int) -> list[int]:
    return [min(batch_size, row_count - start) for start in range(0, row_count, batch_size)]


def split_rows(array: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [array[start : start + batch_size] for start in range(0, len(array), batch_size)]


def split_rows_lazily(array: Array, batch_size: int) -> Sequence[Lazy[np.ndarray]]:
    """Split a NumPy or Dask matrix into row batches that do not depend on its chunks."""
    if isinstance(array, np.ndarray):
        return split_rows(array, batch_size)
    return list(get_chunk_refs(array.rechunk((batch_size, -1))).values())


def subdivide_blocks(data: BlockDataset, target_rows: int) -> BlockDataset:
    """Repartition into blocks of about `target_rows`, for an expensive `map_rows`.

    A subdivided block stays in memory until all its tasks finish. So if there are already enough
    blocks to run in parallel, they are subdivided only if they are much larger than the target.
    """
    sizes = np.diff(data.partition.block_offsets)
    if sizes.max() <= target_rows * (1 if len(sizes) < 4 else 6):
        return data
    offsets = [0]
    originals = {view: share_blocks(data.partition.raw_blocks[view], "read") for view in data.views}
    raw_blocks: dict[str, list[Lazy[RawBlock]]] = {view: [] for view in data.views}
    for index, (start, stop) in enumerate(pairwise(data.partition.block_offsets)):
        for first in range(0, stop - start, target_rows):
            offsets.append(min(start + first + target_rows, stop))
            rows = slice(first, first + target_rows)
            for view, blocks in raw_blocks.items():
                blocks.append(Deferred(_slice_raw_block, originals[view][index], rows))
    return replace(data, partition=Partition(offsets, raw_blocks))


def _slice_raw_block(block: RawBlock, rows: slice) -> RawBlock:
    return block._replace(values=block.values[rows])


def assemble_tiles(
    tiles: Tiles, chunks: Sequence[Sequence[int]], dtype: DTypeLike, *, name: str, lazy: bool
) -> Array:
    """Return the matrix that consists of `tiles`: a Dask array if `lazy`, otherwise computed."""
    if lazy:
        return build_dask_array(tiles, chunks, dtype, name)
    row_offsets, column_offsets = ([0, *accumulate(sizes)] for sizes in chunks)
    matrix = np.empty((row_offsets[-1], column_offsets[-1]), dtype)
    values = map_tasks(identity, list(tiles.values()), name=name, checkpoint=False)
    for (i, j), tile in zip(tiles, values, strict=True):
        matrix[slice(*row_offsets[i : i + 2]), slice(*column_offsets[j : j + 2])] = tile
    return matrix
