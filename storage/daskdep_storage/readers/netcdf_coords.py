"""Reads the coordinates of a NetCDF variable, and finds its dates."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdep_storage.arrays import (
    LabeledArray,
)
from daskdep_storage.cf_times import holds_dates, make_period_centers, parse_iso_dates
from daskdep_storage.cf_values import decode_variable, get_default_fill
from daskdep_storage.readers.netcdf_values import (
    Group,
    Variable,
    fill_missing,
    get_attrs,
    is_text,
    open_root,
    read_masked,
    read_values,
)

_DATE_PART_NAMES = ("year", "month", "day", "hour")


def read_coordinate(variable: Variable, region: Any = ...) -> xr.Variable:
    """Valid ranges are not applied: on coordinates they are often wrong, as after a rotation."""
    values, attrs = read_values(variable, region, is_decoded=False), get_attrs(variable)
    dims = variable.dimensions[variable.ndim - values.ndim :]
    default_fill = None if "_FillValue" in attrs else get_default_fill(values.dtype)
    if default_fill is not None and values.itemsize > 1 and (values == default_fill).any():
        attrs["_FillValue"] = default_fill
    return decode_variable(xr.Variable(dims, values, attrs))


def _find_variable(group: Group, name: str) -> Variable | None:
    """Search `group` and then its ancestors."""
    while group is not None and name not in group.variables:
        group = group.parent
    return None if group is None else group.variables[name]


def _get_value_dims(variable: Variable) -> tuple[str, ...]:
    is_characters = variable.dtype is not str and variable.dtype == "S1"
    return variable.dimensions[: -1 if is_characters and variable.ndim > 1 else None]


def _list_coordinate_names(variable: Variable) -> list[str]:
    nodes = (variable, variable.group())
    return " ".join(str(get_attrs(node).get("coordinates", "")) for node in nodes).split()


def read_coords(variable: Variable, dims: tuple[str, ...]) -> dict[str, xr.Variable]:
    group, attrs = variable.group(), get_attrs(variable)
    found = {
        name: own
        for name in [*dims, *_list_coordinate_names(variable)]
        if (own := _find_variable(group, name)) is not None
        and own.ndim
        and set(_get_value_dims(own)) <= set(dims)
    }
    coords = {
        name: read_coordinate(own) for name, own in found.items() if len(_get_value_dims(own)) == 1
    }
    for dim, dimension in zip(dims, variable.get_dims(), strict=False):
        if not _is_dated(coords, dim) and (dim == dims[0] or dimension.isunlimited()):
            coords |= _read_unlisted_dates(group, dim, variable.name)
    for name in sorted(found.keys() - coords.keys()):
        coords |= _read_grid(name, found[name], _is_dated(coords, found[name].dimensions[0]))
    for name in sorted(found.keys() & coords.keys()):
        coords |= _read_period_centers(found[name], coords[name], str(attrs.get("cell_methods")))
    return coords


def _is_dated(coords: dict[str, xr.Variable], dim: str) -> bool:
    return any(values.dims == (dim,) and holds_dates(values) for values in coords.values())


def _read_unlisted_dates(group: Group, dim: str, excluded: str) -> dict[str, xr.Variable]:
    """Read the variables along `dim` that hold dates or their parts, such as WRF's `Times`."""
    dates: dict[str, xr.Variable] = {}
    parts: dict[str, xr.Variable] = {}
    for name, own in group.variables.items():
        if _get_value_dims(own) != (dim,) or name == excluded:
            continue
        if name.lower() in _DATE_PART_NAMES:
            parts[name] = read_coordinate(own)
        elif is_text(own):
            text = read_coordinate(own).to_numpy()
            if (parsed := parse_iso_dates(np.array(list(map(_decode_text, text))))) is not None:
                dates[name] = xr.Variable(dim, parsed.to_numpy())
        elif " " in str(get_attrs(own).get("units")) and holds_dates(own := read_coordinate(own)):
            dates[name] = own
    return dates or parts


def _decode_text(text: bytes | str) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def _read_grid(name: str, variable: Variable, has_time_axis: bool) -> dict[str, xr.Variable]:
    """WRF repeats its grid for every time. A grid that moves is no coordinate of the features."""
    if not has_time_axis or " since " in str(get_attrs(variable).get("units")):
        return {name: read_coordinate(variable)}
    first, last = (read_coordinate(variable, index) for index in (0, -1))
    return {name: first} if first.equals(last) or last.isnull().all() else {}


def _read_period_centers(
    variable: Variable, times: xr.Variable, cell_methods: str
) -> dict[str, xr.Variable]:
    attrs = get_attrs(variable)
    bounds = _find_variable(variable.group(), str(attrs.get("bounds")))
    if bounds is None or not holds_dates(times):
        return {}
    attrs |= get_attrs(bounds)
    inherited = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
    values = fill_missing(read_masked(bounds, ...), np.dtype(float))
    encoded = xr.Variable(bounds.dimensions, values, inherited)
    return make_period_centers(times, decode_variable(encoded), cell_methods)


def find_stamp_offset(
    path: str, name: str, cell_methods: str
) -> tuple[pd.Index, pd.Timedelta] | None:
    """Return a file's times, and the time since their periods' centers, if they are the ends."""
    with open_root(path) as root:
        if name not in root.variables:
            return None
        times = read_coordinate(root[name])
        centers = _read_period_centers(root[name], times, cell_methods)
    if not centers:
        return None
    times = times[times.notnull()]
    (center,) = centers.values()
    offsets = times.to_numpy() - center[center.notnull()].to_numpy()
    return times.to_index(), pd.to_timedelta(offsets).median()


def read_file_date(group: Group, array: LabeledArray) -> np.ndarray | None:
    """Return the one date of a file whose variable has no time dimension, such as a daily map."""
    if any(_is_dated(array.coords, str(dim)) for dim in array.dims) or "time" in array.dims:
        return None
    scalars = {
        name: values.to_numpy().ravel()
        for name, own in group.variables.items()
        if own.size == 1 and not is_text(own) and holds_dates(values := read_coordinate(own))
    }
    if names := [name for name in ("valid_time", "time", *scalars) if name in scalars]:
        return scalars[names[0]]
    start = parse_iso_dates(np.array([str(get_attrs(group).get("time_coverage_start"))]))
    return None if start is None else start.to_numpy()


def read_scalar_coords(variable: Variable) -> dict[str, np.ndarray]:
    """Return the scalar coordinates that are no dates, such as a member or a level."""
    group = variable.group()
    return {
        name: values.to_numpy().ravel()
        for name in _list_coordinate_names(variable)
        if (own := _find_variable(group, name)) is not None
        and not _get_value_dims(own)
        and not holds_dates(values := read_coordinate(own))
    }
