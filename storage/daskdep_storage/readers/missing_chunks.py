"""Detects absent chunks beneath arrays that the user opened with xarray or Dask.

Those libraries read an absent chunk as the fill value, so the store is checked beforehand. Only a
Zarr array that the view takes whole is checked, because a selection may avoid the absent chunks.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.errors import ChunkNotFoundError

from daskdep_storage.arrays import LazyVariable, make_absent_chunk_error
from daskdep_storage.readers.zarr_nodes import format_array_path


def require_written(view: Any, sample_axis: int) -> None:
    """Raise for an absent chunk, unless it reads as NaN for all samples, as a land mask does."""
    for array in _find_zarr_arrays(view):
        if sorted(array.shape) != sorted(view.shape) or not array.store.supports_listing:
            continue
        is_transposed = array.shape != view.shape
        axis = array.shape.index(view.shape[sample_axis]) if is_transposed else sample_axis
        if (index := _find_unexpected_absence(array, axis)) is not None:
            key = array.metadata.encode_chunk_key(index)
            raise make_absent_chunk_error(f"{format_array_path(array)}/{key}")


def _find_zarr_arrays(view: Any) -> Iterator[zarr.Array]:
    dask_array = view.variable.chunk(-1).data if isinstance(view, LazyVariable) else view
    layers = getattr(getattr(dask_array, "dask", None), "layers", {})
    for name, layer in layers.items():
        if name.startswith("original-"):
            node = getattr(layer[name], "value", layer[name])
            while hasattr(node, "array"):  # xarray's wrappers for indexing and decoding
                node = node.array
            node = node.get_array() if hasattr(node, "get_array") else node
            if isinstance(node, zarr.Array):
                yield node


def _find_unexpected_absence(array: zarr.Array, sample_axis: int) -> tuple[int, ...] | None:
    """Return the index of an absent chunk file. The count of files usually spares the search."""
    starts = [np.cumsum([0, *sizes[:-1]]) for sizes in array.write_chunk_sizes]
    is_absent = np.zeros([len(axis_starts) for axis_starts in starts], bool)
    if array.nchunks_initialized >= array.nchunks:
        return None
    strict_array = array.with_config({"read_missing_chunks": False})
    for index in np.ndindex(is_absent.shape):
        try:
            strict_array[tuple(int(starts[axis][i]) for axis, i in enumerate(index))]
        except ChunkNotFoundError:
            is_absent[index] = True
    if pd.isna(array.fill_value) and not is_absent.all():
        is_absent &= ~is_absent.all(axis=sample_axis, keepdims=True)
    return tuple(np.argwhere(is_absent)[0].tolist()) if is_absent.any() else None
