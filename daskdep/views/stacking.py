"""Stacks several sample dimensions, such as ensemble member and time, into one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.dates import get_date_part, has_dates
from daskdep.views.labels import get_dimension_index, get_levels, make_sample_coords
from daskdep.views.sample_labels import get_sample_labels
from daskdep_storage.arrays import LabeledArray, StoredArray
from daskdep_storage.composite_arrays import StackedArray

STACKED_DIM = "sample"


def stack_dimensions(name: str, array: LabeledArray, dims: Sequence[str]) -> LabeledArray:
    """Return `array` with the product of `dims` as its first dimension, in C order."""
    if len(set(dims)) < len(dims) or not set(dims) <= set(array.dims):
        raise InputError(
            f"sample_dim={list(dims)} must be distinct dimensions of {name}, which has "
            f"{list(array.dims)}."
        )
    axes, values = [array.dims.index(dim) for dim in dims], array.array
    sizes = {dim: values.shape[axis] for dim, axis in zip(dims, axes, strict=True)}
    feature_dims = [dim for dim in array.dims if dim not in dims]
    stacked_dim = "_".join(dims) if STACKED_DIM in feature_dims else STACKED_DIM
    if isinstance(values, StoredArray):
        values = StackedArray(values, axes)
    else:
        values = np.moveaxis(values, axes, range(len(axes)))
        values = values.reshape(-1, *values.shape[len(axes) :])
    coords = {}
    for key, coordinate in array.coords.items():
        if set(coordinate.dims).isdisjoint(sizes):
            coords[key] = coordinate
        elif key not in sizes and set(coordinate.dims) <= sizes.keys():
            expanded = coordinate.to_base_variable().set_dims(sizes).to_numpy()
            coords[key] = xr.Variable(stacked_dim, expanded.ravel(), coordinate.attrs)
    coords |= make_sample_coords(stacked_dim, _make_product_index(array, sizes))
    for dim in sizes.keys() & coords.keys() & array.coords.keys():
        coords[dim].attrs = array.coords[dim].attrs
    annotations = {dim: read for dim, read in array.annotations.items() if dim not in sizes}
    return replace(
        array,
        array=values,
        dims=(stacked_dim, *feature_dims),
        coords=coords,
        annotations=annotations,
    )


def _make_product_index(array: LabeledArray, sizes: dict[str, int]) -> pd.MultiIndex:
    """A dimension without labels is labeled by its dates, or else by position."""
    levels: dict[str, pd.Index] = {}
    positions = np.indices(list(sizes.values())).reshape(len(sizes), -1)
    for (dim, size), indices in zip(sizes.items(), positions, strict=True):
        index, labels = get_dimension_index(array, dim), get_sample_labels(array, dim)
        if labels is not None and labels.dates is not None and not has_dates(index):
            is_years = get_date_part(dim) == "year"
            index = index if is_years or labels.has_identifiers else labels.dates
        index = pd.RangeIndex(size) if index is None else index
        own = get_levels(index) if isinstance(index, pd.MultiIndex) else {dim: index}
        levels |= {level: values[indices] for level, values in own.items()}
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))
