"""Converts xarray objects to a `LabeledArray`, as their files would be read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.labels import get_coordinate_index, make_local_dates
from daskdep.views.table_conversion import get_column_values
from daskdep_storage.arrays import AbsentChunk, LabeledArray, LazyVariable, Region, get_value_attrs
from daskdep_storage.cf_times import IS_SAMPLE_TIME, decode_times, holds_dates, make_period_centers
from daskdep_storage.cf_values import ValidValues, list_data_variables, unpack_variable

_PACKING_ATTRIBUTES = {"_FillValue", "missing_value", "scale_factor", "add_offset"}


class _MaskedVariable(LazyVariable):
    def __init__(self, variable: xr.Variable, valid: ValidValues) -> None:
        super().__init__(variable)
        self.valid, self.dtype = valid, np.result_type(variable.dtype, np.float32)

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return self.valid.mask_values(super().read(region)[0]), []


def convert_dataset(name: str, dataset: xr.Dataset) -> LabeledArray:
    """Stack the data variables, without the bounds and grid mappings, along a last dimension."""
    described = {str(key): (own.dims, own.attrs) for key, own in dataset.variables.items()}
    data_names = list_data_variables(described, dataset.attrs)
    arrays = {key: own for key, own in dataset.data_vars.items() if str(key) in data_names}
    if len({frozenset(array.dims) for array in arrays.values()}) != 1:
        names = ", ".join(map(str, dataset.data_vars))
        raise InputError(f"The variables of {name} differ in dimensions. Pass one of: {names}.")
    first = next(iter(arrays.values()))
    if len(arrays) > 1:
        valid = {
            key: (own.dims, _load_lazy(_convert_values(own.variable)))
            for key, own in arrays.items()
        }
        stacked = xr.Dataset(valid, first.coords).to_dataarray("variable")
        first = stacked.transpose(*first.dims, "variable").assign_attrs(
            cell_methods=first.attrs.get("cell_methods", "")
        )
    opened = convert_data_array(first)
    for key, times in opened.coords.items():
        if (
            bounds := dataset.variables.get(_get_bounds_name(dataset.variables.get(key)))
        ) is not None:
            centers = make_period_centers(times, bounds, str(first.attrs.get("cell_methods")))
            opened = replace(opened, coords=opened.coords | centers)
    return opened


def _load_lazy(values: Any) -> Any:
    if not isinstance(values, LazyVariable):
        return values
    return values.read(tuple(slice(0, size) for size in values.shape))[0]


def convert_data_array(view: xr.DataArray) -> LabeledArray:
    coords = {str(key): decode_times(own) for key, own in view.coords.variables.items() if own.ndim}
    for dim in map(str, view.dims):
        if dim in view.indexes:
            coords |= make_local_dates(dim, view.indexes[dim])
            coords |= _find_period_centers(view, dim, coords[dim])
    dims, attrs = tuple(map(str, view.dims)), get_value_attrs(view.attrs)
    return LabeledArray(_convert_values(view.variable), dims, coords, attrs=attrs)


def _convert_values(variable: xr.Variable) -> Any:
    """Return a NumPy, Dask or stored array, with NaN wherever netCDF4 would mask the file."""
    is_file_backed = _is_file_backed(variable)
    if _PACKING_ATTRIBUTES & variable.attrs.keys() and variable.dtype.kind in "iuf":
        variable = unpack_variable(variable)  # It was opened with mask_and_scale=False.
    valid = ValidValues.from_variable(variable)
    if valid is not None and variable.ndim == 1 and variable.dtype.kind != "f":
        # A column of integers may hold class labels, and stays integer if it can.
        values = variable.copy(deep=False).to_numpy()
        return valid.mask_values(values) if valid.find_invalid(values).any() else values
    if is_file_backed:
        return LazyVariable(variable) if valid is None else _MaskedVariable(variable, valid)
    values = variable.data
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return get_column_values(pd.Series(values))
    if valid is None:
        return values
    if variable.chunks is not None:
        return values.map_blocks(valid.mask_values, dtype=np.result_type(values.dtype, np.float32))
    return valid.mask_values(values) if valid.find_invalid(values).any() else values


def _is_file_backed(variable: xr.Variable) -> bool:
    """Two empty slices of loaded values are views of one array, and those of a file are not."""
    if variable.chunks is not None or not variable.ndim or isinstance(variable, xr.IndexVariable):
        return False
    first, second = (variable[(slice(0, 0),) * variable.ndim].data for _ in range(2))
    return isinstance(first, np.ndarray) and (first.base is None or first.base is not second.base)


def _get_bounds_name(times: xr.Variable | None) -> str | None:
    return None if times is None else times.attrs.get("bounds", times.encoding.get("bounds"))


def _find_period_centers(
    view: xr.DataArray, dim: str, times: xr.Variable
) -> dict[str, xr.Variable]:
    """A `DataArray` has no bounds, but its file tells whether the stamps end their periods."""
    stored = view.coords.variables[dim]
    path = stored.encoding.get("source")
    if not (_get_bounds_name(stored) and holds_dates(times) and path and Path(path).is_file()):
        return {}
    from daskdep_storage.readers.netcdf_coords import find_stamp_offset

    if (found := find_stamp_offset(path, dim, str(view.attrs.get("cell_methods")))) is None:
        return {}
    (ends, offset), dates = found, get_coordinate_index(times)
    fields = ("day", "hour") if offset >= pd.Timedelta(days=14) else ("hour",)
    if not all(np.isin(getattr(dates, field), getattr(ends, field)).all() for field in fields):
        return {}
    centers = np.asarray(dates - offset.to_pytimedelta())
    return {f"{dim}_center": xr.Variable(dim, centers, {IS_SAMPLE_TIME: "true"})}
