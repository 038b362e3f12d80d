"""A view's feature dimensions: flattened for fitting, matched by label, restored in results."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.label_matching import match_labels
from daskdep.views.labels import (
    LEVELS,
    format_label,
    format_truncated,
    get_coordinate_index,
    get_dimension_index,
    make_coordinate,
    normalize_index,
)
from daskdep_storage.arrays import LabeledArray
from daskdep_storage.cf_times import IS_SAMPLE_TIME

COORDINATE_ATTRS = ("units", "long_name", "standard_name", LEVELS, IS_SAMPLE_TIME)


@dataclass(frozen=True)
class FeatureAxes:
    """The dimensions whose product, in C order, is the features. A 1-D view has none."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coords: dict[str, xr.Variable]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_index(self, dim: str) -> pd.Index | None:
        return get_coordinate_index(self.coords[dim]) if dim in self.coords else None

    def format_label(self, feature: int) -> str:
        """Format the coordinates of the feature with this flat index, for a message."""
        labels = []
        for dim, position in zip(self.dims, np.unravel_index(feature, self.shape), strict=True):
            index = self.get_index(dim)
            labels.append((dim, format_label(position if index is None else index[position])))
        if len(labels) > 1:
            return "(" + ", ".join(f"{dim}={label}" for dim, label in labels) + ")"
        return labels[0][1] if labels else "0"

    def format_labels(self, features: np.ndarray) -> str:
        return format_truncated(map(self.format_label, features[:5]), len(features))


def get_feature_axes(view: LabeledArray, sample_axis: int) -> FeatureAxes:
    """Return all dimensions of `view` except `sample_axis`, with their coordinates."""
    axes = [axis for axis in range(len(view.dims)) if axis != sample_axis]
    dims = tuple(
        view.dims[axis] or ("feature" if len(axes) == 1 else f"feature_{index}")
        for index, axis in enumerate(axes)
    )
    coords = {
        name: make_storable_coordinate(name, coordinate)
        for name, coordinate in view.coords.items()
        if set(coordinate.dims) <= set(dims)
    }
    return FeatureAxes(dims, tuple(view.array.shape[axis] for axis in axes), coords)


def make_storable_coordinate(name: str, coordinate: xr.Variable) -> xr.Variable:
    """Return an in-memory copy without encoding, whose values and attributes Zarr can store."""
    attrs = {key: str(value) for key, value in coordinate.attrs.items() if key in COORDINATE_ATTRS}
    if coordinate.dims == (name,):
        labeled = LabeledArray(None, (name,), {name: coordinate})
        return make_coordinate(name, get_dimension_index(labeled, name), attrs)
    values = normalize_index(coordinate.to_numpy().ravel())
    if values.dtype == object:
        values = values.fillna("")
    return xr.Variable(coordinate.dims, values.to_numpy().reshape(coordinate.shape), attrs)


def match_features(
    name: str, new: FeatureAxes, fitted: FeatureAxes, used_indices: np.ndarray
) -> np.ndarray:
    """Return the flat index in `new` of each of the `fitted` features in `used_indices`."""
    if new.size == fitted.size == 1 and not (new.dims and fitted.dims):
        return np.zeros(1, np.int64)
    dims = new.dims
    if set(dims) == set(fitted.dims):
        dims = fitted.dims
    elif len(dims) != len(fitted.dims) or set(dims) & set(fitted.dims):
        raise _make_shape_error(name, new, fitted)
    indices_by_dim = {}
    for axis, indices in enumerate(np.unravel_index(used_indices, fitted.shape) if dims else ()):
        old_labels, new_labels = fitted.get_index(fitted.dims[axis]), new.get_index(dims[axis])
        if old_labels is not None and new_labels is not None and not new_labels.equals(old_labels):
            indices = _match_labels(name, new_labels, old_labels)[indices]
        elif new.shape[new.dims.index(dims[axis])] != fitted.shape[axis]:
            raise _make_shape_error(name, new, fitted)
        indices_by_dim[dims[axis]] = indices
    is_missing = np.logical_or.reduce([indices < 0 for indices in indices_by_dim.values()])
    if is_missing.any():
        missing = fitted.format_labels(used_indices[is_missing])
        raise InputError(f"{name} lacks features of the fit: {missing}.")
    return np.ravel_multi_index([indices_by_dim[dim] for dim in new.dims], new.shape)


def _match_labels(name: str, new: pd.Index, fitted: pd.Index) -> np.ndarray:
    if not (new.is_unique and fitted.is_unique):
        raise InputError(
            f"{name} has duplicate feature labels, so they must be in the fit's order."
        )
    return match_labels(new, fitted)


def _make_shape_error(name: str, new: FeatureAxes, fitted: FeatureAxes) -> InputError:
    actual, expected = (
        dict(zip(axes.dims, axes.shape, strict=True)) or "one feature" for axes in (new, fitted)
    )
    return InputError(f"Each sample of {name} has {actual}, but it was fitted with {expected}.")
