"""Reads NetCDF variables. netCDF4 unpacks their values, and whatever it masks is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from daskdep_storage.arrays import (
    AbsentChunk,
    Region,
    StoredArray,
)
from daskdep_storage.errors import InputError

type Group = Any
"""A `Dataset` or `Group` of netCDF4."""
type Variable = Any


@contextmanager
def open_root(path: str) -> Iterator[Group]:
    """Use xarray's handles and its lock, because the NetCDF library is not thread-safe."""
    try:
        with xr.backends.NetCDF4DataStore.open(path) as store, store.lock:
            yield store.ds
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


class NetcdfArray(StoredArray):
    """A numeric variable. Each read opens the file, so this pickles as its path."""

    def __init__(self, path: str, variable: Variable) -> None:
        self.path, self.shape, self.dtype = path, variable.shape, get_float_dtype(variable)
        self.name = f"{variable.group().path}/{variable.name}".lstrip("/")
        chunks = variable.chunking()
        self.chunks = tuple(chunks) if isinstance(chunks, list) else (1,) * variable.ndim

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        with open_root(self.path) as root:
            return fill_missing(read_masked(root[self.name], region), self.dtype), []


def get_attrs(node: Variable | Group) -> dict[str, Any]:
    return {key: node.getncattr(key) for key in node.ncattrs()}


def get_float_dtype(variable: Variable) -> np.dtype:
    attrs = get_attrs(variable)
    packing = [np.asarray(attrs[key]) for key in ("scale_factor", "add_offset") if key in attrs]
    dtypes = [value.dtype for value in packing if value.dtype.kind == "f"]
    return np.result_type(variable.dtype, np.float32, *dtypes)


def read_values(variable: Variable, region: Any, *, is_decoded: bool) -> np.ndarray:
    """Leave the variable's settings as they were, because its handle may be shared."""
    mask, scale, joins_characters = variable.mask, variable.scale, variable.chartostring
    variable.set_auto_maskandscale(is_decoded)
    variable.set_auto_chartostring(False)
    try:
        return np.asanyarray(variable[region])
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_auto_chartostring(joins_characters)


def read_masked(variable: Variable, region: Any) -> np.ndarray:
    """netCDF4 ignores a `missing_value` that has more precision than the variable."""
    values, attrs = read_values(variable, region, is_decoded=True), get_attrs(variable)
    codes = np.asarray(attrs.get("missing_value", ""))
    if variable.dtype == np.float32 and codes.dtype == np.float64 and "scale_factor" not in attrs:
        return np.ma.masked_where(np.isin(values, codes.astype(np.float32)), values, copy=False)
    return values


def fill_missing(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    filled = np.ma.getdata(values).astype(dtype, copy=False)
    if np.ma.is_masked(values):
        filled[np.ma.getmaskarray(values)] = np.nan
    return filled


def is_text(variable: Variable) -> bool:
    return variable.dtype is str or variable.dtype.kind in "SU"
