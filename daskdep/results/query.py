"""Selects and formats parts of a result, loading only the values that are requested."""

import difflib
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.labels import format_labels

MAX_FORMATTED_ITEMS = 10


def list_arrays(result: xr.DataTree) -> dict[str, xr.DataArray]:
    """Return every array of a result, by path."""
    return {
        f"{node.path}/{name}".lstrip("/"): array
        for node in result.subtree
        for name, array in sorted(node.dataset.data_vars.items(), key=lambda item: str(item[0]))
    }


def find_array(result: xr.DataTree, path: str) -> xr.DataArray:
    """Return the array at `path`, which may be spelled with dashes for underscores."""
    arrays, normalized_path = list_arrays(result), path.strip("/").replace("-", "_")
    for spelling in (path.strip("/"), normalized_path):
        if spelling in arrays:
            return arrays[spelling]
    same_name = [name for name in arrays if name.endswith(f"/{normalized_path}")]
    candidates = same_name or difflib.get_close_matches(normalized_path, arrays) or arrays
    raise InputError(f"The result has no array {path!r}. Try {', '.join(candidates)}.")


def load_scalars(result: xr.DataTree) -> dict[str, object]:
    """Return the zero-dimensional outputs by path, except those of the preprocessing."""
    return {
        path: array.to_numpy().item()
        for path, array in list_arrays(result).items()
        if not array.ndim and path.rpartition("/")[2] not in ("mean", "scale", "used")
    }


def load_component_table(result: xr.DataTree) -> pd.DataFrame:
    """Return the root group's per-component outputs, with one row for each component."""
    columns = {
        path: array.to_numpy()
        for path, array in list_arrays(result).items()
        if array.dims == ("component",) and "/" not in path
    }
    return pd.DataFrame(columns).rename_axis(columns="component")


def to_table(array: xr.DataArray, max_columns: int) -> pd.DataFrame:
    """Convert to a table whose columns are the last dimension, or to long format if it is long."""
    series = array.to_series()
    if array.ndim == 1 or not 0 < array.shape[-1] <= max_columns:
        return series.to_frame()
    column_dim, column_count = array.dims[-1], array.shape[-1]
    return pd.DataFrame(
        series.to_numpy().reshape(-1, column_count),
        index=series.index[::column_count].droplevel(-1),
        columns=array.get_index(column_dim).rename(column_dim),
    )


def select_labels(array: xr.DataArray, labels: Mapping[str, str]) -> xr.DataArray:
    """Select one label per dimension, given as text. An unlabeled dimension is numbered from 0."""
    for dim, text in labels.items():
        if dim not in array.dims:
            raise InputError(f"{array.name} has no dimension {dim!r}; it has {array.dims}.")
        index = array.get_index(dim)
        try:
            label = index.dtype.type(text) if index.dtype.kind in "iuf" else text
            position = index.get_loc(label)
        except KeyError, ValueError, OverflowError:
            raise InputError(
                f"{dim} has no label {text!r}; it has {format_labels(index)}."
            ) from None
        array = array.isel({dim: position})
    return array


def select_largest(array: xr.DataArray, count: int) -> xr.DataArray:
    """Return the `count` entries of largest magnitude and their labels, along `entry`."""
    import dask.array as da

    if not array.ndim or array.dtype.kind not in "biuf":
        raise InputError(f"{array.name} is not a numeric array, so it has no largest entries.")
    magnitudes = da.fmax(abs(array.chunk("auto").data.astype(float)), -1).ravel()  # NaN sorts last.
    flat_indices = np.asarray(da.argtopk(magnitudes, min(count, array.size)))
    indexers = {
        dim: xr.Variable("entry", indices)
        for dim, indices in zip(
            array.dims, np.unravel_index(flat_indices, array.shape), strict=True
        )
    }
    unlabeled = {dim: indices for dim, indices in indexers.items() if dim not in array.coords}
    return array.isel(indexers).assign_coords(unlabeled)


def format_value(value: object) -> str:
    """Format a JSON value on one line, with four significant digits and truncated lists."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        items = ", ".join(map(format_value, value[:MAX_FORMATTED_ITEMS]))
        return f"{items}, ..." if len(value) > MAX_FORMATTED_ITEMS else items
    return f"{value:.4g}" if isinstance(value, float) else str(value)
