"""Keeps long text labels in storage if they agree in all views, so that rows pair by position."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.views.features import COORDINATE_ATTRS
from daskdep.views.labels import get_sample_times
from daskdep.views.options import InputOptions
from daskdep_storage.arrays import LabeledArray, StoredCoordinate
from daskdep_workers.execution import Deferred, build_dask_array
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.settings import get_setting

DATE_PROBE_LENGTH = 1000


def load_short_coords(arrays: Mapping[str, LabeledArray]) -> dict[str, LabeledArray]:
    """Load all stored coordinates except those along a dimension with long stored labels."""
    loaded = {}
    for name, array in arrays.items():
        long_dims = {
            dim
            for dim, own in array.stored_coords.items()
            if dim == own.dim and own.values.shape[0] > get_setting("max-loaded-labels")
        }
        loaded[name] = array.load_coords(skipped_dims=long_dims)
    return loaded


def can_pair_by_position(
    arrays: Mapping[str, LabeledArray], axes: Mapping[str, int], options: InputOptions
) -> bool:
    """Return whether only sample labels are stored, and joining them would keep the row order."""
    labels = []
    for name, array in arrays.items():
        dim = array.dims[axes[name]]
        if any(own.dim != dim for own in array.stored_coords.values()) or _has_dates(array, dim):
            return False
        if dim in array.coords:
            return False
        labels += [own for key, own in array.stored_coords.items() if key == dim]
    if not labels or len({own.array.shape[axes[name]] for name, own in arrays.items()}) > 1:
        return False
    if options.join == "position" or len(labels) == 1:
        return True
    return _are_equal_and_unique(labels)


def _has_dates(array: LabeledArray, dim: str | None) -> bool:
    heads = {
        name: xr.Variable(own.dim, own.read(slice(0, min(DATE_PROBE_LENGTH, own.values.shape[0]))))
        for name, own in array.stored_coords.items()
    }
    probes = (array, replace(array, coords=heads))
    return any(get_sample_times(probe, dim) is not None for probe in probes)


def _list_batches(coordinate: StoredCoordinate) -> list[slice]:
    """A batch has whole chunks, unless one chunk is many times as long as the limit."""
    (length,), (chunk_length,) = coordinate.values.shape, coordinate.values.chunks
    limit = get_setting("max-loaded-labels")
    step = min(chunk_length * max(limit // chunk_length, 1), 8 * limit)
    return list(iter_slices(length, step))


def _are_equal_and_unique(labels: list[StoredCoordinate]) -> bool:
    """Keep only a hash of each label. A collision merely causes the labels to be loaded."""
    hashes = np.empty(labels[0].values.shape[0], np.uint64)
    for rows in _list_batches(labels[0]):
        batch = labels[0].read(rows)
        if not all(np.array_equal(batch, other.read(rows)) for other in labels[1:]):
            return False
        hashes[rows] = pd.util.hash_array(batch, categorize=False)
    hashes.sort()
    return bool((hashes[1:] != hashes[:-1]).all())


def make_lazy_sample_coords(arrays: Collection[LabeledArray]) -> dict[str, xr.Variable]:
    """Return the first view's stored coordinates as Dask arrays, with the labels as `sample`."""
    stored = next(iter(arrays)).stored_coords
    labels = next(own for a in arrays for name, own in a.stored_coords.items() if name == own.dim)
    coords = {
        "sample_in" if name == "sample" else name: own
        for name, own in stored.items()
        if name != own.dim
    }
    lazy = {name: _convert_to_dask(own) for name, own in coords.items()}
    return lazy | {"sample": _convert_to_dask(replace(labels, attrs={}))}


def _convert_to_dask(coordinate: StoredCoordinate) -> xr.Variable:
    batches = _list_batches(coordinate)
    blocks: dict[tuple[int, ...], object] = {
        (index,): Deferred(_read_strings, coordinate, rows) for index, rows in enumerate(batches)
    }
    sizes = [rows.stop - rows.start for rows in batches]
    values = build_dask_array(blocks, [sizes], np.dtypes.StringDType(), "labels")
    attrs = {key: str(item) for key, item in coordinate.attrs.items() if key in COORDINATE_ATTRS}
    return xr.Variable("sample", values, attrs)


def _read_strings(coordinate: StoredCoordinate, rows: slice) -> np.ndarray:
    return coordinate.read(rows).astype(np.dtypes.StringDType())
