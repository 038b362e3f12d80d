"""Stored arrays that are made of others, and read only the regions that they need of those."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from daskdep_storage.arrays import AbsentChunk, Region, StoredArray


class ConcatenatedArray(StoredArray):
    """The entries `indices` of the concatenation of `parts` along `axis`."""

    def __init__(self, parts: Sequence[StoredArray], axis: int, indices: np.ndarray) -> None:
        self.parts, self.axis = list(parts), axis
        self.shape = (*parts[0].shape[:axis], len(indices), *parts[0].shape[axis + 1 :])
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self.chunks = tuple(map(max, zip(*(part.chunks for part in parts), strict=True)))
        self._part_offsets = np.cumsum([0, *(part.shape[axis] for part in parts)])
        # Runs of consecutive indices keep the pickle small.
        self._run_starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        self._run_shifts = indices[self._run_starts] - self._run_starts

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        axis, span = self.axis, region[self.axis]
        positions = np.arange(span.start, span.stop)
        runs = np.searchsorted(self._run_starts, positions, side="right") - 1
        indices = positions + self._run_shifts[runs]
        part_numbers = np.searchsorted(self._part_offsets, indices, side="right") - 1
        values = np.empty([own.stop - own.start for own in region], self.dtype)
        for number in np.unique(part_numbers):
            targets = np.flatnonzero(part_numbers == number)
            sources = indices[targets] - self._part_offsets[number]
            own_span = slice(int(sources.min()), int(sources.max()) + 1)
            block, _ = self.parts[number].read((*region[:axis], own_span, *region[axis + 1 :]))
            if (np.diff(sources) != 1).any():
                block = block.take(sources - own_span.start, axis)
            if len(targets) == len(positions):
                return block.astype(self.dtype, copy=False), []
            values[(slice(None),) * axis + (targets,)] = block
        return values, []


class StackedArray(StoredArray):
    """An array whose first axis is the product of the `axes` of `source`, in C order.

    Without `axes`, that is a new axis of length 1.
    """

    def __init__(self, source: StoredArray, axes: Sequence[int]) -> None:
        self.source, self.axes, self.dtype = source, list(axes), source.dtype
        self.other_axes = [axis for axis in range(len(source.shape)) if axis not in axes]
        self.sizes = [source.shape[axis] for axis in axes]
        self.shape = (math.prod(self.sizes), *(source.shape[axis] for axis in self.other_axes))
        chunk_rows = 1
        for axis in reversed(axes):
            chunk_rows *= min(source.chunks[axis], source.shape[axis])
            if source.chunks[axis] < source.shape[axis]:
                break
        self.chunks = (chunk_rows, *(source.chunks[axis] for axis in self.other_axes))
        self.is_slow_to_read = source.is_slow_to_read

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        blocks, absent_chunks = [], []
        for box in _iter_boxes(region[0].start, region[0].stop, self.sizes):
            spans = dict(zip([*self.axes, *self.other_axes], [*box, *region[1:]], strict=True))
            values, absent = self.source.read(tuple(spans[axis] for axis in sorted(spans)))
            values = np.moveaxis(values, self.axes, range(len(self.axes)))
            blocks.append(values.reshape(-1, *values.shape[len(self.axes) :]))
            absent_chunks += [
                AbsentChunk(chunk.name, (region[0], *(chunk.region[a] for a in self.other_axes)))
                for chunk in absent
            ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), absent_chunks


def _iter_boxes(start: int, stop: int, sizes: Sequence[int]) -> Iterator[Region]:
    """Cover a range of flat indices, in order, with as few rectangular regions as possible."""
    if len(sizes) <= 1:
        yield (slice(start, stop),) * len(sizes)
        return
    stride = math.prod(sizes[1:])
    inner_bounds = (-(-start // stride) * stride, stop // stride * stride)
    bounds = sorted({start, stop, *(bound for bound in inner_bounds if start <= bound <= stop)})
    for first, last in pairwise(bounds):
        outer, offset = divmod(first, stride)
        if offset == 0 and last % stride == 0:
            yield (slice(outer, last // stride), *(slice(0, size) for size in sizes[1:]))
        else:
            for box in _iter_boxes(offset, offset + last - first, sizes[1:]):
                yield (slice(outer, outer + 1), *box)
