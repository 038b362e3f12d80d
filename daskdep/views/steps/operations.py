"""Applies a fitted step to an array: at once in memory, and otherwise whenever a region is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from daskdep.views.alignment import RowSelection
from daskdep.views.rechunking import list_tiles
from daskdep.views.sources import ArraySource, make_raw_block
from daskdep.views.sparse import SparseArray, is_sparse
from daskdep.views.subarrays import DerivedArray, Values
from daskdep_storage.arrays import AbsentChunk, Region, StoredArray, make_absent_chunk_error
from daskdep_workers.kernels.sparse_rows import replace_data, to_dense
from daskdep_workers.patterns import map_tasks

type FeatureIndexer = slice | np.ndarray


class Operation(ABC):
    """A function of a matrix of samples by features, which can be applied to any part of it."""

    needs_all_features = False
    keeps_sparsity = False
    row_offsets: np.ndarray | None = None
    """If it merges rows, the first input row of each output row, and then the input's row count."""

    @abstractmethod
    def apply(self, values: Any, rows: slice, features: FeatureIndexer) -> Any:
        """Return new values for the output's `rows` and `features`, in the dtype of `values`."""


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if dtype == np.float32 else np.float64)


def apply_operation(array: Any, axis: int, operation: Operation) -> Any:
    """Return the result for a NumPy, sparse, stored or Dask array with samples along `axis`."""
    if isinstance(array, SparseArray) and operation.keeps_sparsity:
        return SparseArray(_apply_to_region(operation, array.matrix, axis, array.shape, None))
    if isinstance(array, StoredArray):
        return TransformedArray(array, axis, operation)
    shape = _get_output_shape(array.shape, axis, operation)
    if isinstance(array, np.ndarray):
        return _apply_to_region(operation, array, axis, shape, None)
    return _apply_to_dask_array(array, axis, operation, shape)


def _get_output_shape(shape: tuple[int, ...], axis: int, operation: Operation) -> tuple[int, ...]:
    row_count = shape[axis] if operation.row_offsets is None else len(operation.row_offsets) - 1
    return (*shape[:axis], row_count, *shape[axis + 1 :])


def _apply_to_region(
    operation: Operation, values: Any, axis: int, shape: tuple[int, ...], region: Region | None
) -> Any:
    """`region` is the part of the output, which has `shape`, that `values` are the input of."""
    region = region or tuple(slice(0, size) for size in shape)
    feature_shape = values.shape[:axis] + values.shape[axis + 1 :]
    features: FeatureIndexer = slice(None)
    if math.prod(feature_shape) * shape[axis] < math.prod(shape):
        features = ArraySource(np.broadcast_to(0, shape), axis).get_feature_indices(region)
    dtype = get_float_dtype(values.dtype)
    if is_sparse(values) and operation.keeps_sparsity:
        matrix = (values.T if axis else values).tocsr()
        matrix = replace_data(matrix, matrix.data.astype(dtype, copy=False))
        result = operation.apply(matrix, region[axis], features)
        return result.T.tocsr() if axis else result
    matrix = make_raw_block(to_dense(values), axis).values.astype(dtype, copy=False)
    result = operation.apply(matrix, region[axis], features)
    return np.moveaxis(result.reshape(-1, *feature_shape), 0, axis)


def _apply_to_dask_array(
    array: Any, axis: int, operation: Operation, shape: tuple[int, ...]
) -> Any:
    if operation.needs_all_features:
        array = array.rechunk({a: "auto" if a == axis else -1 for a in range(array.ndim)})
    chunks = list(array.chunks)
    if (offsets := operation.row_offsets) is not None:
        starts = np.unique(np.searchsorted(offsets, np.cumsum([0, *chunks[axis]])))
        array = array.rechunk({axis: tuple(np.diff(offsets[starts]).tolist())})
        chunks[axis] = tuple(np.diff(starts).tolist())
    spans = [[slice(*span) for span in pairwise(np.cumsum([0, *each]))] for each in chunks]
    meta = np.empty((0,) * array.ndim, get_float_dtype(array.dtype))
    function = partial(_apply_to_chunk, operation, axis, shape, spans)
    return array.map_blocks(function, chunks=tuple(chunks), meta=meta, token="step")


def _apply_to_chunk(
    operation: Operation,
    axis: int,
    shape: tuple[int, ...],
    spans: list[list[slice]],
    values: np.ndarray,
    block_id: tuple[int, ...] = (),
) -> np.ndarray:
    region = tuple(each[index] for each, index in zip(spans, block_id, strict=True))
    return _apply_to_region(operation, values, axis, shape, region)


class TransformedArray(DerivedArray):
    """The result of an operation on a stored array."""

    def __init__(self, base: StoredArray, axis: int, operation: Operation) -> None:
        super().__init__(base, axis)
        self.operation, self.dtype = operation, get_float_dtype(base.dtype)
        self.shape = _get_output_shape(base.shape, axis, operation)
        if not operation.keeps_sparsity:
            self.is_sparse, self.density = False, 1.0
        chunks = list(base.shape if operation.needs_all_features else base.chunks)
        chunks[axis] = math.ceil(base.chunks[axis] * self.shape[axis] / base.shape[axis])
        self.chunks = tuple(chunks)

    def locate_rows(self, rows: RowSelection) -> RowSelection:
        return super().locate_rows(rows) if self.operation.row_offsets is None else rows

    def read_native(self, region: Region) -> tuple[Values, list[AbsentChunk]]:
        if self.operation.row_offsets is not None:
            return self._read_merged_rows(region, self.operation.row_offsets)
        if not self.operation.needs_all_features:
            return self._compute_region(region, region)
        full_rows = self._set_rows(tuple(slice(0, size) for size in self.shape), region[self.axis])
        values, absent_chunks = self._compute_region(full_rows, full_rows)
        if absent_chunks:
            raise make_absent_chunk_error(absent_chunks[0].name)
        return values if region == full_rows else values[self._set_rows(region, slice(None))], []

    def _compute_region(
        self, region: Region, base_region: Region
    ) -> tuple[Values, list[AbsentChunk]]:
        values, absent_chunks = self.base.read_native(base_region)
        return _apply_to_region(
            self.operation, values, self.axis, self.shape, region
        ), absent_chunks

    def _read_merged_rows(
        self, region: Region, offsets: np.ndarray
    ) -> tuple[Values, list[AbsentChunk]]:
        """The input of a region is many times its size, so it is read in batches."""
        rows, source = region[self.axis], ArraySource(self.base, self.axis)
        batch_rows = source.choose_read_rows(8 * len(source.get_feature_indices(region)))
        batch_indices = (offsets[rows] - offsets[rows.start]) // batch_rows
        starts = rows.start + np.flatnonzero(np.diff(batch_indices, prepend=-1))
        parts = [
            self._compute_region(
                self._set_rows(region, slice(start, stop)),
                self._set_rows(region, slice(int(offsets[start]), int(offsets[stop]))),
            )
            for start, stop in pairwise([*starts.tolist(), rows.stop])
        ]
        absent_chunks = [chunk for _, chunks in parts for chunk in chunks]
        return np.concatenate([values for values, _ in parts], self.axis), absent_chunks

    def _set_rows(self, region: Region, rows: slice) -> Region:
        return (*region[: self.axis], rows, *region[self.axis + 1 :])


def map_tiles[Value](
    source: ArraySource, function: Callable[[Region], Value], name: str
) -> list[tuple[Region, Value]]:
    """Apply `function` in tasks to regions of whole chunks that cover a stored array."""
    regions = list_tiles(source)
    return list(zip(regions, map_tasks(function, regions, name=name), strict=True))
