"""Selects entries of an array along its axes. Of a stored array, only their chunks are read."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from daskdep.views.alignment import RowSelection, make_indexer
from daskdep.views.sparse import SparseArray, is_sparse
from daskdep_storage.arrays import AbsentChunk, Region, StoredArray
from daskdep_workers.kernels.sparse_rows import to_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Values = np.ndarray | csr_array

MAX_READ_BYTES = 64 * 2**20
"""The size of one read from the underlying array, unless a row of chunks is larger."""


class DerivedArray(StoredArray):
    """A stored array whose values are computed from those of `base`."""

    def __init__(self, base: StoredArray, axis: int) -> None:
        self.base, self.axis = base, axis
        self.shape, self.dtype, self.chunks = base.shape, base.dtype, base.chunks
        self.is_slow_to_read, self.min_skipped_bytes = base.is_slow_to_read, base.min_skipped_bytes
        self.is_sparse, self.density = base.is_sparse, base.density

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        values, absent_chunks = self.read_native(region)
        return to_dense(values), absent_chunks

    def locate_rows(self, rows: RowSelection) -> RowSelection:
        """Return the stored rows from which `rows` are read. They determine the chunks."""
        return locate_rows(self.base, rows)


def locate_rows(array: object, rows: RowSelection) -> RowSelection:
    return array.locate_rows(rows) if isinstance(array, DerivedArray) else rows


def select_entries(array: Any, sample_axis: int, indices: Mapping[int, np.ndarray]) -> Any:
    """Index a NumPy, Dask, sparse or stored array along each axis of `indices`."""
    selections = {
        axis: selection
        for axis in indices
        if not isinstance(selection := _compress_indices(indices[axis]), range)
        or len(selection) < array.shape[axis]
    }
    if not selections:
        return array
    if isinstance(array, SparseArray):
        return SparseArray(_take_entries(array.matrix, selections))
    if isinstance(array, StoredArray):
        return SelectedArray(array, sample_axis, selections)
    return _take_entries(array, selections)


def _compress_indices(indices: np.ndarray) -> RowSelection:
    return range(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def _take_entries(values: Any, selections: Mapping[int, RowSelection]) -> Any:
    for axis in sorted(selections, key=lambda axis: not isinstance(selections[axis], range)):
        values = values[(*[slice(None)] * axis, make_indexer(selections[axis]))]
    return values


class SelectedArray(DerivedArray):
    """The outer product of index selections along some axes of a stored array."""

    def __init__(
        self, base: StoredArray, axis: int, selections: Mapping[int, RowSelection]
    ) -> None:
        super().__init__(base, axis)
        self.selections = [selections.get(a, range(size)) for a, size in enumerate(base.shape)]
        self.shape = tuple(map(len, self.selections))

    def locate_rows(self, rows: RowSelection) -> RowSelection:
        selection = self.selections[self.axis]
        if isinstance(rows, range):
            return super().locate_rows(selection[rows.start : rows.stop])
        stored = rows + selection.start if isinstance(selection, range) else selection[rows]
        return super().locate_rows(np.where(rows < 0, -1, stored))

    def read_native(self, region: Region) -> tuple[Values, list[AbsentChunk]]:
        requested = [
            np.r_[make_indexer(selection[span])]
            for selection, span in zip(self.selections, region, strict=True)
        ]
        runs = self._split_into_runs([np.sort(indices) for indices in requested])
        absent_chunks: list[AbsentChunk] = []
        values = self._read_runs(runs, (), absent_chunks)
        ranks = {
            axis: _compress_indices(np.argsort(np.argsort(indices)))
            for axis, indices in enumerate(requested)
            if (np.diff(indices) < 0).any()
        }
        return _take_entries(values, ranks), self._convert_absent(absent_chunks, requested, region)

    def _split_into_runs(self, indices: list[np.ndarray]) -> list[list[np.ndarray]]:
        """Split each axis's sorted indices where chunks can be skipped, and bound each read."""
        base = self.base
        extents = [
            min(max(each[-1] - each[0] + 1, chunk), size)
            for each, chunk, size in zip(indices, base.chunks, base.shape, strict=True)
        ]
        runs = []
        for axis, (each, chunk) in enumerate(zip(indices, base.chunks, strict=True)):
            chunk_bytes = math.ceil(
                math.prod(extents) // extents[axis] * chunk * base.bytes_per_value
            )
            stored = np.asarray(locate_rows(base, each)) if axis == self.axis else each
            skipped_bytes = (np.abs(np.diff(stored // chunk)) - 1) * chunk_bytes
            is_boundary = skipped_bytes > base.min_skipped_bytes
            if axis == self.axis:
                batch_rows = chunk * max(MAX_READ_BYTES // chunk_bytes, 1)
                is_boundary |= np.diff((stored - stored[0] // chunk * chunk) // batch_rows) != 0
            runs.append(np.split(each, np.flatnonzero(is_boundary) + 1))
        return runs

    def _read_runs(
        self,
        runs: Sequence[Sequence[np.ndarray]],
        chosen: tuple[np.ndarray, ...],
        absent_chunks: list[AbsentChunk],
    ) -> Values:
        """Read each combination of one run per axis that starts with `chosen`, and concatenate."""
        if (axis := len(chosen)) < len(runs):
            parts = [self._read_runs(runs, (*chosen, run), absent_chunks) for run in runs[axis]]
            return parts[0] if len(parts) == 1 else _concatenate_values(parts, axis)
        values, absent = self.base.read_native(
            tuple(slice(int(r[0]), int(r[-1]) + 1) for r in chosen)
        )
        absent_chunks += absent
        offsets = {a: run - run[0] for a, run in enumerate(chosen) if len(run) < values.shape[a]}
        return _take_entries(values, offsets)

    @staticmethod
    def _convert_absent(
        absent_chunks: list[AbsentChunk], requested: list[np.ndarray], region: Region
    ) -> list[AbsentChunk]:
        """Convert each chunk's region to the smallest one that holds its selected entries."""
        converted = []
        for name, chunk_region in absent_chunks:
            overlaps = [
                span.start + np.flatnonzero((indices >= chunk.start) & (indices < chunk.stop))
                for indices, chunk, span in zip(requested, chunk_region, region, strict=True)
            ]
            if all(map(len, overlaps)):
                converted.append(AbsentChunk(name, tuple(slice(o[0], o[-1] + 1) for o in overlaps)))
        return converted


def _concatenate_values(parts: list[Values], axis: int) -> Values:
    if not is_sparse(parts[0]):
        return np.concatenate(parts, axis)
    from scipy.sparse import hstack, vstack

    return (hstack if axis else vstack)(parts, format="csr")
