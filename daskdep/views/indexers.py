"""Converts the `sel` of a `View` to the indices to keep along each axis."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.labels import (
    format_labels,
    get_coordinate_index,
    get_sample_times,
    has_dates,
    normalize_index,
)
from daskdep.views.view import Selection
from daskdep_storage.arrays import LabeledArray

CYCLIC_DATE_PARTS = ("month", "season", "quarter", "day", "dayofyear", "dayofweek", "hour")
DATE_PARTS = ("year", *CYCLIC_DATE_PARTS)
FULL_CIRCLE_DEGREES = 360
LONGITUDE_TOLERANCE = 1e-4
"""In degrees; above the rounding error of float32."""
YEAR_DIGITS = 4
MAX_LISTED_KEYS = 20


class Column(NamedTuple):
    """The values that a key of `sel` refers to, flattened over `axes`."""

    axes: tuple[int, ...]
    values: pd.Index | None
    """None for a dimension without labels, which is selected by position."""
    is_dimension: bool = False
    is_longitude: bool = False
    is_cyclic: bool = False
    """Whether it is a part of the date that recurs every year."""


class Indexers(NamedTuple):
    indices: dict[int, np.ndarray]
    """By axis, for the axes that are restricted."""
    feature_mask: np.ndarray | None
    """With a coordinate on several dimensions, the selected features among those in `indices`."""
    scalar_axes: frozenset[int]
    """The axes from which one label is selected."""


@dataclass(frozen=True)
class Selector:
    """Resolves the keys and values of `sel` on the array of the view `name`."""

    name: str
    array: LabeledArray
    sample_axis: int

    @cached_property
    def dims(self) -> list[str]:
        """The dimensions, with the unnamed ones named as in a result."""
        axes = [axis for axis in range(len(self.array.dims)) if axis != self.sample_axis]
        defaults = {axis: f"feature_{index}" for index, axis in enumerate(axes) if len(axes) > 1}
        defaults[self.sample_axis] = "sample"
        return [dim or defaults.get(axis, "feature") for axis, dim in enumerate(self.array.dims)]

    @cached_property
    def _annotations(self) -> dict[int, pd.DataFrame]:
        readers = self.array.annotations.items()
        return {self.dims.index(dim): read() for dim, read in readers if dim in self.dims}

    def find_column(self, key: str) -> Column | None:
        if key in self.array.coords:
            return self._convert_coordinate(key, self.array.coords[key])
        if key in self.dims:
            return Column((self.dims.index(key),), None, is_dimension=True)
        return self._find_date_part(key) or self._find_annotation(key)

    def _convert_coordinate(self, key: str, coordinate: xr.Variable) -> Column:
        coordinate = coordinate.transpose(*(dim for dim in self.dims if dim in coordinate.dims))
        axes = tuple(self.dims.index(str(dim)) for dim in coordinate.dims)
        is_flat = coordinate.ndim == 1
        values = get_coordinate_index(coordinate) if is_flat else coordinate.to_numpy().ravel()
        is_east = str(coordinate.attrs.get("units")).lower().endswith(("_east", "_e"))
        is_longitude = is_east or key.lower() in ("lon", "longitude")
        return Column(axes, normalize_index(values), key in self.dims, is_longitude)

    def _find_date_part(self, key: str) -> Column | None:
        prefix, _, part = key.rpartition(".")
        if part not in DATE_PARTS or not prefix:
            return None
        column = self.find_column(prefix)
        if (column is None or not has_dates(column.values)) and prefix in ("time", *self.dims):
            times = get_sample_times(self.array, self.array.dims[self.sample_axis])
            column = Column((self.sample_axis,), times)
        if column is None or not has_dates(column.values):
            return None
        parts = getattr(xr.DataArray(column.values, dims="time").dt, part).to_numpy()
        return Column(column.axes, pd.Index(parts), is_cyclic=part in CYCLIC_DATE_PARTS)

    def _find_annotation(self, key: str) -> Column | None:
        columns = [
            Column((axis,), normalize_index(table[label].to_numpy()))
            for axis, table in self._annotations.items()
            for label in table.columns
            if key in (label, f"{'obs' if axis == self.sample_axis else 'var'}.{label}")
        ]
        if len(columns) > 1:
            raise InputError(
                f"{self.name} has both obs.{key} and var.{key}; select by one of them."
            )
        return columns[0] if columns else None

    def add_annotation_coordinates(self, sel: Selection) -> Selector:
        """Make coordinates of the columns of `obs`, `var` or a table that `sel` refers to."""
        if not sel:
            return self
        keys = {key for full in sel for key in (full, full.rpartition(".")[0])}
        columns = {
            key: self._find_annotation(key) for key in keys - {*self.array.coords, *self.dims}
        }
        coords = {
            key: xr.Variable(self.dims[column.axes[0]], np.asarray(column.values))
            for key, column in sorted(columns.items())
            if column is not None
        }
        return replace(self, array=replace(self.array, coords=self.array.coords | coords))

    def make_indexers(self, sel: Selection) -> Indexers:
        """Return the entries that match all keys. A list of a dimension's labels orders them."""
        indices: dict[int, np.ndarray] = {}
        scalar_axes, mask = set(), np.ones((1,) * len(self.dims), bool)
        for key, value in sel.items():
            column = self.find_column(key) or self._raise_unknown_key(key)
            matches = self._match_column(key, column, value)
            shape = [n if a in column.axes else 1 for a, n in enumerate(self.array.array.shape)]
            if len(column.axes) > 1:
                if self.sample_axis in column.axes:
                    raise InputError(f"{key} of {self.name} varies by both sample and feature.")
                mask = mask & np.isin(np.arange(np.prod(shape)), matches).reshape(shape)
                continue
            _intersect_indices(indices, column.axes[0], matches, is_ordered=column.is_dimension)
            if column.is_dimension and len(matches) == 1 and not isinstance(value, list | dict):
                scalar_axes.add(column.axes[0])
        for axis in np.flatnonzero(np.array(mask.shape) > 1).tolist():
            other_axes = tuple(other for other in range(mask.ndim) if other != axis)
            _intersect_indices(indices, axis, np.flatnonzero(mask.any(other_axes)))
        if not (mask.any() and all(map(len, indices.values()))):
            raise InputError(f"Nothing in {self.name} matches all of {', '.join(sel)} in sel.")
        return Indexers(indices, self._flatten_mask(mask, indices), frozenset(scalar_axes))

    def _flatten_mask(
        self, mask: np.ndarray, indices: Mapping[int, np.ndarray]
    ) -> np.ndarray | None:
        if mask.all():
            return None
        shape = list(self.array.array.shape)
        shape[self.sample_axis] = 1
        mask = np.broadcast_to(mask, shape)
        for axis in indices.keys() - {self.sample_axis}:
            mask = mask.take(indices[axis], axis)
        return mask.ravel()

    def _match_column(self, key: str, column: Column, value: Any) -> np.ndarray:
        size = int(np.prod([self.array.array.shape[axis] for axis in column.axes]))
        labels = pd.RangeIndex(size) if column.values is None else column.values
        try:
            matches = match_values(column, labels, value)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"cannot be applied ({error.args[0]})"
        else:
            if len(matches):
                return matches
            problem = "matches nothing"
        raise InputError(
            f"The selection {key!r}: {value!r:.80} of {self.name} {problem}. {key!r} holds "
            f"{format_labels(labels.unique(), 5)}."
        )

    def _raise_unknown_key(self, key: str) -> Column:
        columns = (str(label) for table in self._annotations.values() for label in table.columns)
        keys = list(dict.fromkeys([*self.dims, *self.array.coords, *columns]))
        raise InputError(
            f"{self.name} has no dimension, coordinate, date part or column {key!r}. Try "
            f"{format_labels(difflib.get_close_matches(key, keys) or keys, MAX_LISTED_KEYS)}."
        )


def _intersect_indices(
    indices: dict[int, np.ndarray], axis: int, matches: np.ndarray, *, is_ordered: bool = False
) -> None:
    earlier = indices.get(axis, matches)
    ordered, other = (matches, earlier) if is_ordered else (earlier, matches)
    indices[axis] = ordered[np.isin(ordered, other)]


def match_values(column: Column, labels: pd.Index, value: Any) -> np.ndarray:
    """Return the indices of the `labels` that a value of `sel` selects."""
    if isinstance(value, dict):
        start, stop = value.get("start"), value.get("stop")
        if column.values is None:
            return np.arange(len(labels))[start : stop : value.get("step")]
        return _match_range(column, labels, start, stop)[:: value.get("step")]
    requested = value if isinstance(value, list) else [value]
    is_mask = len(requested) == len(labels) and all(isinstance(item, bool) for item in requested)
    if is_mask and column.is_dimension:
        return np.flatnonzero(requested)
    if has_dates(labels):
        ranges = [match_dates(labels, date, date) for date in requested]
        if absent := [date for date, rows in zip(requested, ranges, strict=True) if not len(rows)]:
            raise KeyError(f"it has no {format_labels(absent)}")
        return np.unique(np.concatenate([np.arange(0), *ranges]))
    if column.values is None:
        requested = [
            index + len(labels) if index < 0 else index for index in pd.to_numeric(requested)
        ]
    elif column.is_longitude:
        ranges = [_match_longitudes(labels, float(each), float(each)) for each in requested]
        requested = [
            labels[rows[0]] if len(rows) else each
            for each, rows in zip(requested, ranges, strict=True)
        ]
    return _match_labels(column, labels, requested)


def match_dates(dates: pd.Index, start: object, stop: object) -> np.ndarray:
    """Return the indices of the dates in a range. An end such as 1990 or "1990-03" is a period."""
    present = np.flatnonzero(~pd.isna(np.asarray(dates)))
    order = present[dates[present].argsort()]
    ends = [None if end is None else str(end).zfill(YEAR_DIGITS) for end in (start, stop)]
    matches = order[dates[order].slice_indexer(*ends)]
    if not len(matches) and None not in ends:
        matches = order[dates[order].slice_indexer(*ends[::-1])]
    return np.sort(matches)


def _match_range(column: Column, labels: pd.Index, start: Any, stop: Any) -> np.ndarray:
    if has_dates(labels):
        return match_dates(labels, start, stop)
    if labels.dtype.kind not in "iuf":
        return np.arange(len(labels))[labels.slice_indexer(start, stop)]
    is_descending = column.is_dimension and labels.is_monotonic_decreasing and len(labels) > 1
    if is_descending:
        start, stop = stop, start
    values = labels.to_numpy()
    lower, upper = (
        -np.inf if start is None else float(start),
        np.inf if stop is None else float(stop),
    )
    if column.is_longitude and abs(upper - lower) < FULL_CIRCLE_DEGREES:
        return _match_longitudes(
            labels, *(sorted([lower, upper]) if is_descending else (lower, upper))
        )
    if column.is_cyclic and lower > upper:
        return np.flatnonzero((values >= lower) | (values <= upper))
    return np.flatnonzero((values >= min(lower, upper)) & (values <= max(lower, upper)))


def _match_longitudes(labels: pd.Index, west: float, east: float) -> np.ndarray:
    offsets = (labels.to_numpy(np.float64) - west + LONGITUDE_TOLERANCE) % FULL_CIRCLE_DEGREES
    return np.flatnonzero(offsets <= (east - west) % FULL_CIRCLE_DEGREES + 2 * LONGITUDE_TOLERANCE)


def _match_labels(column: Column, labels: pd.Index, requested: list[Any]) -> np.ndarray:
    """Labels are compared in the column's type, so 1 selects "1", and 0.1 a float32 0.1."""
    if labels.dtype.kind == "f":
        keys = pd.Index(np.asarray(requested, labels.dtype))
    elif labels.dtype.kind in "iu":
        keys = pd.Index(pd.to_numeric(requested))
    else:
        keys, labels = pd.Index(list(map(str, requested))), labels.astype(str)
        if column.is_dimension and not keys.isin(labels).all():
            # A class column of covariates has become indicators, named COLUMN=CLASS.
            labels = labels.where(labels.isin(keys), labels.str.partition("=").get_level_values(0))
    keys = keys.unique()
    # A period may lack some of the requested months or hours.
    may_be_absent = column.is_cyclic and labels.dtype.kind in "iu"
    if not may_be_absent and len(absent := keys[~keys.isin(labels)]):
        raise KeyError(f"it has no {format_labels(absent)}")
    positions = keys.get_indexer(labels)
    matches = np.flatnonzero(positions >= 0)
    return (
        matches[np.argsort(positions[matches], kind="stable")] if column.is_dimension else matches
    )
