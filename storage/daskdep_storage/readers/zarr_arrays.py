"""Zarr arrays as inputs: CF decoding, coordinates and absent chunks.

They are opened with zarr and decoded with xarray, because xarray alone cannot open an array
without dimension names, turns the zeros of a format 2 array into NaN, and hides absent chunks.
"""

import base64
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from daskdep_storage.arrays import (
    AbsentChunk,
    LabeledArray,
    Region,
    StoredArray,
    StoredCoordinate,
    get_value_attrs,
    make_absent_chunk_error,
)
from daskdep_storage.cf_times import holds_dates, make_period_centers
from daskdep_storage.cf_values import decode_variable
from daskdep_storage.errors import InputError
from daskdep_storage.readers.zarr_nodes import (
    check_store_accessible,
    configure_array,
    format_array_path,
    is_local,
)

MIN_EFFICIENT_LOCAL_BYTES = 2**15
MIN_EFFICIENT_REMOTE_BYTES = 2**18
"""For a smaller chunk, the overhead of a request is several times the time to decode it."""

_PACKING_ATTRIBUTES = {
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
    "dtype",
}


def get_dimension_names(array: zarr.Array | zarr.Group) -> tuple[str | None, ...]:
    """A group is a sparse matrix."""
    if isinstance(array, zarr.Group):
        return tuple(array.attrs.get("dimension_names") or (None, None))  # type: ignore[arg-type]
    names: Any = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.attrs.get("_ARRAY_DIMENSIONS") or [None] * array.ndim)  # type: ignore[arg-type]


def get_coordinate_names(array: zarr.Array | zarr.Group) -> list[str]:
    auxiliary_names = str(array.attrs.get("coordinates", "")).split()
    return [*filter(None, get_dimension_names(array)), *auxiliary_names]


def _get_cf_attributes(array: zarr.Array) -> dict[str, Any]:
    """Return the array's attributes, with `_FillValue` decoded as xarray's writer encodes it."""
    attributes: dict[str, Any] = dict(array.attrs)
    attributes.pop("_ARRAY_DIMENSIONS", None)
    missing_marker = attributes.get("_FillValue")
    if isinstance(missing_marker, str) and array.dtype.kind == "f":
        try:
            attributes["_FillValue"] = float(missing_marker)
        except ValueError:
            attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(missing_marker))[0]
    # Format 2 has one field for both the marker of a missing value and the content of an absent
    # chunk. Zero is zarr's default for the latter, so it is a marker only for packed values.
    if array.metadata.zarr_format == 2 and missing_marker is None and array.dtype.kind in "iuf":
        fill_value = array.metadata.fill_value
        is_marker = fill_value is not None and (fill_value != 0 or "scale_factor" in attributes)
        if is_marker and "_ARRAY_DIMENSIONS" in array.attrs:
            attributes["_FillValue"] = fill_value
    return attributes


class ZarrArray(StoredArray):
    """With `accept_absent`, absent chunks read as the fill value and are not reported."""

    min_skipped_bytes = 0

    def __init__(self, array: zarr.Array, name: str, *, accept_absent: bool) -> None:
        self.array = configure_array(array, read_missing_chunks=True)
        self.name, self.accept_absent, self.shape = name, accept_absent, array.shape
        # A rectilinear grid has no single chunk shape, so the largest chunk stands for it.
        self.chunks = tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)
        grid = zip(array.read_chunk_sizes, self.chunks, strict=True)
        self._is_regular = all(set(sizes[:-1]) <= {size} for sizes, size in grid)
        min_bytes = MIN_EFFICIENT_LOCAL_BYTES if is_local(array) else MIN_EFFICIENT_REMOTE_BYTES
        self.is_slow_to_read = math.prod(self.chunks) * array.dtype.itemsize < min_bytes
        self._packing = {
            key: value
            for key, value in _get_cf_attributes(array).items()
            if key in _PACKING_ATTRIBUTES and not (isinstance(value, float) and math.isnan(value))
        }
        self._fill_value = np.zeros(1, array.dtype)
        if array.metadata.fill_value is not None:
            self._fill_value[0] = array.metadata.fill_value
        self.dtype = self._decode_values(self._fill_value).dtype

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        values = self._read_encoded(region)
        absent_chunks = self._find_absent_chunks(region, values)
        if absent_chunks and not pd.isna(self._decode_values(self._fill_value)[0]):
            raise make_absent_chunk_error(absent_chunks[0].name)
        return self._decode_values(values), absent_chunks

    def _decode_values(self, values: np.ndarray) -> np.ndarray:
        if not self._packing:
            return values
        packed = xr.Variable([f"axis_{axis}" for axis in range(values.ndim)], values, self._packing)
        return xr.decode_cf(xr.Dataset({"values": packed}))["values"].to_numpy()

    def _read_encoded(self, region: Region) -> np.ndarray:
        try:
            return np.asarray(self.array[region])
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own errors, and none names the chunk.
            if type(error) in (OSError, PermissionError):
                raise
            for chunk_region in self._iter_chunk_regions(region):
                try:
                    self.array[chunk_region]
                except Exception:
                    name = self._format_chunk(chunk_region)
                    raise InputError(f"Chunk {name} is corrupt: {error}") from error
            raise

    def _iter_chunk_regions(self, region: Region) -> Iterator[Region]:
        """Yield the overlap of `region` with each chunk."""
        spans_by_axis = []
        for axis, span in enumerate(region):
            if self._is_regular:  # Listing all chunk sizes would take time linear in their number.
                size = self.chunks[axis]
                ends = list(range((span.start // size + 1) * size, span.stop, size))
            else:
                all_ends = itertools.accumulate(self.array.read_chunk_sizes[axis])
                ends = [end for end in all_ends if span.start < end < span.stop]
            bounds = itertools.pairwise([span.start, *ends, span.stop])
            spans_by_axis.append(list(itertools.starmap(slice, bounds)))
        return itertools.product(*spans_by_axis)

    def _is_fill_value(self, values: np.ndarray) -> np.ndarray:
        return pd.isna(values) if pd.isna(self._fill_value[0]) else values == self._fill_value[0]

    def _find_absent_chunks(self, region: Region, values: np.ndarray) -> list[AbsentChunk]:
        """Only a chunk that holds nothing but the fill value costs another request."""
        candidates = []
        for chunk_region in self._iter_chunk_regions(region):
            offsets = (
                slice(inner.start - outer.start, inner.stop - outer.start)
                for inner, outer in zip(chunk_region, region, strict=True)
            )
            chunk = values[tuple(offsets)]
            if self._is_fill_value(chunk.flat[:8]).all() and self._is_fill_value(chunk).all():
                candidates.append(chunk_region)
        if not candidates:
            return []
        check_store_accessible(self.array)
        if self.accept_absent:
            return []
        # An absent chunk reads as whatever the fill value is. This also covers the inner chunks
        # of a shard, which zarr's `read_missing_chunks` does not.
        other_fill = np.asarray(not self._fill_value[0], self.array.dtype)[()]
        metadata: Any = self.array.metadata
        probe = zarr.Array(
            zarr.AsyncArray(replace(metadata, fill_value=other_fill), self.array.store_path)
        )
        return [
            AbsentChunk(self._format_chunk(chunk_region), chunk_region)
            for chunk_region in candidates
            if probe[tuple(span.start for span in chunk_region)] == other_fill
        ]

    def _format_chunk(self, chunk_region: Region) -> str:
        file_index, chunk_index = (
            tuple(
                int(np.searchsorted(np.cumsum(sizes), span.start, side="right"))
                for span, sizes in zip(chunk_region, grid, strict=True)
            )
            for grid in (self.array.write_chunk_sizes, self.array.read_chunk_sizes)
        )
        name = f"{self.name}/{self.array.metadata.encode_chunk_key(file_index)}"
        is_sharded = self.array.write_chunk_sizes != self.array.read_chunk_sizes
        return f"{name} (chunk {chunk_index} of the array)" if is_sharded else name


def attach_coordinates(
    stored: StoredArray, array: zarr.Array | zarr.Group, name: str, groups: Sequence[zarr.Group]
) -> LabeledArray:
    """Label `stored`, which reads `array`, from the nearest of `groups` with each coordinate."""
    dims = get_dimension_names(array)
    sizes = dict(zip(dims, stored.shape, strict=True))
    coords, stored_coords = {}, {}
    for key in get_coordinate_names(array):
        labels = _find_array(groups, key)
        if labels is None or not labels.ndim:
            continue
        label_dims = (key,) if key in dims and labels.ndim == 1 else get_dimension_names(labels)
        if not set(label_dims) <= set(filter(None, dims)):
            continue
        if labels.shape != tuple(sizes[dim] for dim in label_dims):
            raise InputError(
                f"{name} has shape {stored.shape}, but its coordinate {key!r} has {labels.shape}. "
                "An append may have been interrupted."
            )
        attrs = _get_cf_attributes(labels)
        if labels.ndim == 1 and labels.size and labels.dtype.kind in "TU":
            texts = ZarrArray(labels, format_array_path(labels), accept_absent=True)
            stored_coords[key] = StoredCoordinate(str(label_dims[0]), texts, attrs)
            continue
        coords[key] = decode_variable(xr.Variable(label_dims, labels[...], attrs))
        if (
            holds_dates(coords[key])
            and (bounds := _find_array(groups, attrs.get("bounds"))) is not None
        ):
            methods = str(array.attrs.get("cell_methods"))
            coords |= make_period_centers(coords[key], _read_bounds(bounds, attrs), methods)
    return LabeledArray(
        stored, dims, coords, attrs=get_value_attrs(array.attrs), stored_coords=stored_coords
    )


def _find_array(groups: Sequence[zarr.Group], key: str | None) -> zarr.Array | None:
    nodes = (group.get(key) for group in groups if key)
    return next((node for node in nodes if isinstance(node, zarr.Array)), None)


def _read_bounds(bounds: zarr.Array, time_attrs: dict[str, Any]) -> xr.Variable:
    inherited = {key: time_attrs[key] for key in ("units", "calendar") if key in time_attrs}
    dims = [dim or f"axis_{axis}" for axis, dim in enumerate(get_dimension_names(bounds))]
    return decode_variable(xr.Variable(dims, bounds[...], inherited | _get_cf_attributes(bounds)))
