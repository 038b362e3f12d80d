"""Parameters with one value per feature, as JSON that keeps their labels."""

from collections.abc import Mapping
from typing import Any, TypeIs

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.dates import has_dates
from daskdep.views.features import FeatureAxes
from daskdep.views.label_matching import match_labels
from daskdep.views.labels import format_labels, is_default_index, normalize_index

type LabeledValues = Mapping[str, Any]
"""`dims`, the labels of those that have any in `coords`, and nested lists in `data`."""


def encode_labeled_values(value: object) -> Any:
    """Convert the xarray and pandas objects in `value` to `LabeledValues`."""
    if isinstance(value, Mapping):
        return {key: encode_labeled_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(encode_labeled_values, value))
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
        value = value.iloc[:, 0]
    if isinstance(value, xr.DataArray) and value.ndim:
        dims = list(map(str, value.dims))
        indexes = {dim: value.indexes[dim] for dim in dims if dim in value.indexes}
    elif isinstance(value, pd.Series | pd.DataFrame) and not all(map(is_default_index, value.axes)):
        dims = [str(index.name or f"dim_{axis}") for axis, index in enumerate(value.axes)]
        indexes = dict(zip(dims, value.axes, strict=True))
    else:
        return value
    coords = {dim: _make_json_labels(index).tolist() for dim, index in indexes.items()}
    return {"dims": dims, "coords": coords, "data": np.asarray(value).tolist()}


def _make_json_labels(index: pd.Index) -> pd.Index:
    index = normalize_index(index)
    return index.map(str).astype(object) if has_dates(index) or index.dtype.kind == "m" else index


def is_labeled(value: object) -> TypeIs[LabeledValues]:
    return isinstance(value, Mapping) and value.keys() == {"dims", "coords", "data"}


def align_to_features(
    name: str, value: LabeledValues, features: FeatureAxes, used_indices: np.ndarray
) -> np.ndarray:
    """Return the values of the features in use. `name` is the parameter and its view."""
    try:
        data = xr.DataArray(np.array(value["data"], float), value["coords"], value["dims"])
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}.") from None
    positions = np.unravel_index(used_indices, features.shape) if features.dims else ()
    indexers = []
    for dim, axis in zip(data.dims, _match_dims(name, data, features), strict=True):
        indices = _find_indices(name, data[dim], features, axis)[positions[axis]]
        if (indices < 0).any():
            missing = features.format_labels(used_indices[indices < 0])
            raise InputError(f"{name} has no value for the features {missing}.")
        indexers.append(indices)
    return np.broadcast_to(data.to_numpy()[tuple(indexers)], len(used_indices))


def _match_dims(name: str, data: xr.DataArray, features: FeatureAxes) -> list[int]:
    """A dimension with another name belongs to the only free axis, or the only one it can label."""
    free_axes = [axis for axis, dim in enumerate(features.dims) if dim not in data.dims]
    axes = []
    for dim in data.dims:
        candidates = [features.dims.index(dim)] if dim in features.dims else free_axes
        if len(candidates) > 1:
            candidates = [axis for axis in candidates if _can_label(data[dim], features, axis)]
        if len(candidates) != 1:
            raise InputError(
                f"{name} has the dimension {dim!r}, but the features have "
                f"{dict(zip(features.dims, features.shape, strict=True))}. Rename it, or pass one "
                "array per view."
            )
        axes.append(candidates[0])
        free_axes = [axis for axis in free_axes if axis not in axes]
    return axes


def _can_label(coordinate: xr.DataArray, features: FeatureAxes, axis: int) -> bool:
    try:
        return bool((_find_indices("", coordinate, features, axis) >= 0).all())
    except InputError:
        return False


def _find_indices(
    name: str, coordinate: xr.DataArray, features: FeatureAxes, axis: int
) -> np.ndarray:
    """Return for each entry of a feature axis its index along `coordinate`, or -1."""
    expected, size = features.get_index(features.dims[axis]), features.shape[axis]
    labels, has_labels = (
        normalize_index(coordinate.to_numpy()),
        coordinate.name in coordinate.coords,
    )
    if expected is None or not has_labels:
        if len(labels) == size:
            return np.arange(size)
        raise InputError(
            f"{name} has {len(labels)} values along {coordinate.name!r}, but the features have "
            f"{size}, and they cannot be matched by label."
        )
    if labels.equals(expected := _make_json_labels(expected)):
        return np.arange(size)
    if not labels.is_unique:
        raise InputError(
            f"{name} has duplicate labels: {format_labels(labels[labels.duplicated()])}."
        )
    return match_labels(labels, expected)
