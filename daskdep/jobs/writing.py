"""Writes a result, with its lazy arrays computed and written by the workers."""

from collections import defaultdict

import numpy as np
import xarray as xr
import zarr

from daskdep_storage.paths import StoragePath
from daskdep_storage.results import write_chunk, write_staged_result
from daskdep_workers.execution import Deferred, TaskRef, fuse_chunk_groups, get_chunk_refs, identity
from daskdep_workers.patterns import map_tasks

type ChunkIndex = tuple[int, ...]
type ChunkTarget = tuple[zarr.Array, ChunkIndex]


def write_result(result: xr.DataTree, directory: StoragePath) -> None:
    """Write `result`. One task writes all chunks with one index, as they often share work."""
    targets: dict[ChunkIndex, list[ChunkTarget]] = defaultdict(list)
    chunks: dict[ChunkIndex, list[TaskRef]] = defaultdict(list)
    for output in write_staged_result(result, directory):
        for index, chunk in get_chunk_refs(output.source).items():
            group = (*index, 0)[:2]
            targets[group].append((output.target, index))
            chunks[group].append(chunk)
    # Chunks (i, j) and (j, i) of a symmetric matrix share a task, so they are adjacent too.
    groups = sorted(targets, key=lambda index: sorted(index, reverse=True))
    values = fuse_chunk_groups([chunks[group] for group in groups])
    calls = [
        Deferred(_write_chunks, targets[group], group_values)
        for group, group_values in zip(groups, values, strict=True)
    ]
    map_tasks(identity, calls, name="write", checkpoint=False)


def _write_chunks(targets: list[ChunkTarget], chunks: list[np.ndarray]) -> None:
    for (array, index), values in zip(targets, chunks, strict=True):
        write_chunk(array, index, values)
