"""Opens a NetCDF variable, from one file or from several."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from daskdep_storage.arrays import (
    LabeledArray,
    LazyVariable,
    StoredArray,
    get_value_attrs,
)
from daskdep_storage.cf_times import holds_dates
from daskdep_storage.cf_values import list_data_variables
from daskdep_storage.composite_arrays import ConcatenatedArray, StackedArray
from daskdep_storage.errors import InputError
from daskdep_storage.readers.files import select_array_name
from daskdep_storage.readers.multifile import FileArray, combine_files
from daskdep_storage.readers.netcdf_coords import (
    read_coordinate,
    read_coords,
    read_file_date,
    read_scalar_coords,
)
from daskdep_storage.readers.netcdf_values import (
    Group,
    NetcdfArray,
    Variable,
    fill_missing,
    get_attrs,
    get_float_dtype,
    is_text,
    open_root,
    read_masked,
)

MAX_LOADED_VALUES = 2**24
"""A column of integers up to this length is read at once, to find if it can stay integer."""


def open_netcdf(paths: list[str], selection: str) -> LabeledArray:
    """Open a variable of one file, or of all files that have it, joined by their coordinates."""
    group_path, _, name = selection.rpartition("/")
    parts: list[FileArray] = []
    names: dict[str, None] = {}
    dates: list[np.ndarray | None] = []
    scalars: list[dict[str, np.ndarray]] = []
    for path in paths:
        with open_root(path) as root:
            group = _find_group(path, root, group_path)
            if name in group.groups:
                group_path, name, group = selection, "", group.groups[name]
            available = _list_data_variables(group)
            names |= dict.fromkeys(available)
            key = name or (available[0] if len(available) == 1 else "")
            if key in group.variables:
                array = open_variable(group[key], path)
                dates.append(read_file_date(group, array) if len(paths) > 1 else None)
                scalars.append(read_scalar_coords(group[key]) if len(paths) > 1 else {})
                parts.append(FileArray(path, _share_coords(array, parts)))
    if not parts or (not name and len(names) > 1):
        select_array_name(paths[0], list(names), name)
        raise InputError(f"{paths[0]} has no array. Add {min(names)} and a variable to its path.")
    if len(set(map(str, dates))) > 1:
        parts = [
            _add_dimension(part, "time", date) for part, date in zip(parts, dates, strict=True)
        ]
    for dim in _find_distinguishing_scalars(parts, scalars):
        parts = [
            _add_dimension(part, dim, own[dim]) for part, own in zip(parts, scalars, strict=True)
        ]
    return combine_files(parts)


def _find_distinguishing_scalars(
    parts: list[FileArray], scalars: list[dict[str, np.ndarray]]
) -> list[str]:
    """Return the scalar coordinates that tell apart files whose other coordinates are equal.

    One that merely changes from period to period, such as a version, is no dimension.
    """
    keys = [
        str([(own.size, *own.to_numpy().ravel()[:1]) for own in part.array.coords.values()])
        for part in parts
    ]
    names = []
    for name in (name for name in scalars[0] if all(name in own for own in scalars)):
        refined = [f"{key}{own[name].tolist()}" for key, own in zip(keys, scalars, strict=True)]
        if len(set(refined)) > len(set(keys)):
            names.append(name)
            keys = refined
    return names


def _add_dimension(part: FileArray, dim: str, labels: np.ndarray | None) -> FileArray:
    if labels is None:
        return part
    array, coords = part.array, part.array.coords | {dim: xr.Variable(dim, labels)}
    values, dims = StackedArray(array.array, []), (dim, *array.dims)
    return part._replace(array=replace(array, array=values, dims=dims, coords=coords))


def _find_group(path: str, root: Group, group_path: str) -> Group:
    for name in filter(None, group_path.split("/")):
        if name not in root.groups:
            raise InputError(f"{path} has no group {name!r}. Its groups are {list(root.groups)}.")
        root = root.groups[name]
    return root


def _list_data_variables(group: Group) -> list[str]:
    variables = {key: (own.dimensions, get_attrs(own)) for key, own in group.variables.items()}
    names = list_data_variables(variables, get_attrs(group))
    arrays = [name for name in names if not is_text(group[name])] or names
    return [*arrays, *group.groups]


def open_netcdf_object(name: str, node: Variable | Group) -> LabeledArray:
    """Read an open variable of netCDF4, or the only data variable of an open file."""
    if not hasattr(node, "get_dims"):
        node = node[select_array_name(name, _list_data_variables(node), "")]
    return open_variable(node, None)


def _share_coords(array: LabeledArray, earlier: list[FileArray]) -> LabeledArray:
    """Keep one copy of a grid that many files repeat."""
    known = earlier[0].array.coords if earlier else {}
    coords = {
        key: known[key] if key in known and values.identical(known[key]) else values
        for key, values in array.coords.items()
    }
    return replace(array, coords=coords)


def open_variable(variable: Variable, path: str | None) -> LabeledArray:
    """Without a `path`, the values are read now, because the open file may be a temporary one."""
    dims, attrs = tuple(variable.dimensions), get_attrs(variable)
    is_short_column = variable.size == max(variable.shape, default=1) <= MAX_LOADED_VALUES
    values: Any
    if is_text(variable):
        text = read_coordinate(variable)
        dims, values = text.dims, text.to_numpy()
    elif path is None or (is_short_column and variable.dtype.kind != "f"):
        values = read_masked(variable, ...)
        if np.ma.is_masked(values):
            values = fill_missing(values, get_float_dtype(variable))
        elif str(attrs.get("dtype")) == "bool":  # Written by xarray.
            values = values.astype(bool)
        values = np.ma.getdata(values)
    else:
        values = NetcdfArray(path, variable)
    if path is not None and isinstance(values, np.ndarray):
        values = LazyVariable(xr.Variable([f"axis_{axis}" for axis in range(len(dims))], values))
    coords = read_coords(variable, dims)
    return _drop_undated_records(LabeledArray(values, dims, coords, attrs=get_value_attrs(attrs)))


def _drop_undated_records(array: LabeledArray) -> LabeledArray:
    """Drop unwritten records whose dates cannot be NaT, because NumPy lacks their calendar."""
    for values in array.coords.values():
        if values.ndim == 1 and values.dtype == object and holds_dates(values):
            rows, dim = np.flatnonzero(values.notnull()), values.dims[0]
            if len(rows) < len(values):
                axis, source = array.dims.index(str(dim)), array.array
                is_stored = isinstance(source, StoredArray)
                return replace(
                    array,
                    array=ConcatenatedArray([source], axis, rows)
                    if is_stored
                    else source.take(rows, axis),
                    coords={
                        key: own.isel({dim: rows}, missing_dims="ignore")
                        for key, own in array.coords.items()
                    },
                )
    return array
