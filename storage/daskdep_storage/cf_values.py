"""The CF conventions on variables: which are data, how they decode, and which values are valid."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from daskdep_storage.cf_times import decode_times, holds_dates

_REFERENCE_ATTRIBUTES = (
    "coordinates",
    "bounds",
    "climatology",
    "grid_mapping",
    "cell_measures",
    "formula_terms",
)
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
"""What the NetCDF format puts in the unwritten cells of a variable without `_FillValue`."""


def get_default_fill(dtype: np.dtype) -> np.generic | None:
    fill = _DEFAULT_FILLS.get(dtype.str[1:])
    return None if fill is None else dtype.type(fill)


def list_data_variables(
    variables: Mapping[str, tuple[tuple[Any, ...], Mapping[Any, Any]]], attrs: Mapping[Any, Any]
) -> list[str]:
    """Return the `variables`, given as dimensions and attributes, that do not describe others."""
    references = {
        name
        for own in (attrs, *(own for _, own in variables.values()))
        for key in _REFERENCE_ATTRIBUTES
        for name in str(own.get(key, "")).split()
    }
    return [
        name
        for name, (dims, own) in variables.items()
        if dims
        and name not in (*dims, *references)
        and not name.endswith(("_bnds", "_bounds"))
        and " since " not in str(own.get("units"))
    ]


def decode_variable(variable: xr.Variable) -> xr.Variable:
    """Unpack and mask a variable, join its characters into text, and decode its dates."""
    decoded = unpack_variable(variable)
    return decoded if holds_dates(decoded) else decode_times(decoded.load())


def unpack_variable(variable: xr.Variable) -> xr.Variable:
    """Apply the attributes that xarray applies when it opens a file, except those of dates."""
    timedeltas = xr.coders.CFTimedeltaCoder(decode_via_units=False)
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        dataset = xr.decode_cf(
            xr.Dataset({"": variable}),
            decode_times=False,
            decode_coords=False,
            decode_timedelta=timedeltas,
        )
    return dataset.variables[""]


@dataclass(frozen=True)
class ValidValues:
    """What netCDF4 masks and xarray does not: values out of range, and default fill values."""

    lower: float
    upper: float
    fill_value: float
    tolerance: float
    """Half a step of packed integers. All fields are in the units of the unpacked values."""

    @classmethod
    def from_variable(cls, variable: xr.Variable) -> ValidValues | None:
        """Return the rule for a variable that xarray decoded from NetCDF, if it has one.

        Arithmetic keeps the attributes, which then no longer apply, but discards the encoding.
        """
        encoding, attrs = variable.encoding, variable.attrs
        is_netcdf = {"source", "dtype"} <= encoding.keys() and "compressors" not in encoding
        if not is_netcdf or variable.dtype.kind not in "iuf":
            return None
        dtype = np.dtype(encoding["dtype"])
        limits = _cast_attribute(attrs.get("valid_range"), dtype, 2)
        if limits is None:
            keys = ("valid_min", "valid_max")
            sides = (_cast_attribute(attrs.get(key), dtype, 1) for key in keys)
            limits = [None if side is None else side[0] for side in sides]
        stored = [*limits, get_default_fill(dtype) if encoding.get("_FillValue") is None else None]
        if all(value is None for value in stored):
            return None
        if str(encoding.get("_Unsigned")).lower() == "true" and dtype.kind == "i":
            stored[:2] = (None if own is None else own.view(f"u{dtype.itemsize}") for own in limits)
        scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
        lower, upper, fill_value = (
            scale * float(default if value is None else value) + offset
            for value, default in zip(stored, (-np.inf, np.inf, np.nan), strict=True)
        )
        tolerance = abs(scale) / 2 if dtype.kind in "iu" else 0
        return cls(min(lower, upper), max(lower, upper), fill_value, tolerance)

    def find_invalid(self, values: np.ndarray) -> np.ndarray:
        margin = self.tolerance or abs(self.fill_value) * 1e-6
        is_invalid = values >= self.fill_value - margin
        if is_invalid.any():
            is_invalid &= values <= self.fill_value + margin
        if np.isfinite([self.lower, self.upper]).any():
            is_invalid |= (values < self.lower - self.tolerance) | (
                values > self.upper + self.tolerance
            )
        return is_invalid

    def mask_values(self, values: np.ndarray) -> np.ndarray:
        """Return floats, with NaN for the invalid values."""
        floats = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        is_invalid = self.find_invalid(values)
        return np.where(is_invalid, np.nan, floats) if is_invalid.any() else floats


def _cast_attribute(value: object, dtype: np.dtype, size: int) -> Any:
    """Like netCDF4, ignore an attribute that the variable's dtype cannot represent."""
    values = np.ravel(value)  # type: ignore[call-overload]
    if values.dtype.kind not in "iuf" or values.size != size:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
    return cast if np.array_equal(cast, values) else None
