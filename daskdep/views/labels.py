"""Normalization and formatting of sample and feature labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.views.dates import (
    choose_time_coordinate,
    combine_date_parts,
    get_date_part,
    has_dates,
    parse_text_dates,
)
from daskdep_storage.arrays import LabeledArray
from daskdep_storage.cf_times import IS_SAMPLE_TIME, holds_dates, parse_iso_dates

LEVELS = "index_levels"
"""A key in the `attrs` of a flattened multi-level index: its levels' coordinates, in JSON."""
AUXILIARY_TIME = "auxiliary_time"
"""The name of a level that dates the samples, but is not part of their labels in the result."""

type Labels = pd.Index | np.ndarray | Sequence[object]


def normalize_index(labels: Labels) -> pd.Index:
    """Convert labels to numbers, naive datetimes or strings, which can be compared and stored."""
    index = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    if isinstance(index, pd.MultiIndex):
        return _flatten_levels(index)
    if isinstance(index, pd.CategoricalIndex):
        return normalize_index(np.asarray(index))
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_convert(None) if index.tz else index
    if isinstance(index, xr.CFTimeIndex | pd.RangeIndex):
        return index
    if index.dtype.kind in "biufm":
        return index if isinstance(index.dtype, np.dtype) else pd.Index(index.to_numpy())
    return _normalize_object_index(index)


def _flatten_levels(index: pd.MultiIndex) -> pd.Index:
    if index.names[-1] == AUXILIARY_TIME:
        return normalize_index(index.get_level_values(0))
    texts = [
        np.array([*map(str, level), "nan"], object)[codes]
        for level, codes in zip(index.levels, index.codes, strict=True)
    ]
    return pd.Index(reduce(lambda left, right: left + "/" + right, texts), dtype=object)


def get_levels(index: pd.MultiIndex) -> dict[str, pd.Index]:
    """Return the normalized values of each level, by its name or else `level_0`, `level_1`..."""
    return {
        f"level_{level}" if name is None else str(name): normalize_index(
            index.get_level_values(level)
        )
        for level, name in enumerate(index.names)
    }


def _normalize_object_index(index: pd.Index) -> pd.Index:
    kind = index.inferred_type
    if kind in ("date", "datetime"):
        return normalize_index(pd.DatetimeIndex(index))
    if kind in ("integer", "floating", "mixed-integer-float"):
        return pd.Index(pd.to_numeric(index))
    if len(index) and hasattr(index[0], "calendar") and not index.hasnans:
        return xr.CFTimeIndex(index)
    if kind == "bytes":
        index = index.map(bytes.decode)
    return pd.Index(index if kind == "string" else index.map(str, na_action="ignore"), dtype=object)


def get_coordinate_index(coordinate: xr.Variable) -> pd.Index:
    """Return the normalized labels of a 1-D coordinate."""
    is_index = isinstance(coordinate, xr.IndexVariable)
    return normalize_index(coordinate.to_index() if is_index else coordinate.to_numpy())


def make_coordinate(
    dim: str, index: pd.Index, attrs: Mapping[str, object] | None = None
) -> xr.Variable:
    """Return a normalized index as the coordinate of `dim`."""
    if isinstance(index, pd.MultiIndex):
        if index.names[-1] != AUXILIARY_TIME:
            attrs = {**(attrs or {}), LEVELS: json.dumps(list(get_levels(index)))}
        index = normalize_index(index)
    return xr.IndexVariable(dim, index.rename(None), attrs)


def make_sample_coords(dim: str, index: pd.Index) -> dict[str, xr.Variable]:
    """Return the coordinates of the index of a pandas object, with its levels and its dates."""
    coords: dict[str, xr.Variable]
    if isinstance(index, pd.MultiIndex):
        levels = {
            f"{name}_in" if name in (dim, "feature") else name: values
            for name, values in get_levels(index).items()
        }
        coords = {name: xr.Variable(dim, values.to_numpy()) for name, values in levels.items()}
        stacked = pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))
        coords[dim] = xr.IndexVariable(dim, stacked)
    else:
        dates = parse_text_dates(labels := normalize_index(index), index.name)
        coords = {dim: make_coordinate(dim, labels if dates is None else dates)}
        if get_date_part(index.name) == "year" and index.name != dim:
            coords[str(index.name)] = coords[dim].to_base_variable()
    for level in range(index.nlevels):
        coords |= make_local_dates(dim, index.get_level_values(level))
    return coords


def make_local_dates(dim: str, index: pd.Index) -> dict[str, xr.Variable]:
    """Return a coordinate for stamps at one local time of day, which in UTC may be another day."""
    if not isinstance(index, pd.DatetimeIndex) or index.tz is None:
        return {}
    local = index.tz_localize(None)
    if (local - local.normalize()).nunique() > 1 or local.equals(index.tz_convert(None)):
        return {}
    return {"local_time": xr.Variable(dim, local.to_numpy(), {IS_SAMPLE_TIME: "true"})}


def is_default_index(index: pd.Index) -> bool:
    """Return whether the labels are 0..n-1, which do not identify the samples."""
    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def format_label(label: object) -> str:
    """Format a label for a message. Strings are quoted, to distinguish "1" from 1."""
    if isinstance(label, tuple):
        return f"({', '.join(map(format_label, label))})"
    return repr(str(label)) if isinstance(label, str) else str(label).removesuffix(" 00:00:00")


def format_truncated(first_items: Iterable[str], total: int) -> str:
    """Join the first of `total` items, followed by the number of omitted ones."""
    items = list(first_items)
    return ", ".join(items) + (f" and {total - len(items):,} more" if total > len(items) else "")


def format_labels(labels: Labels, limit: int = 3) -> str:
    return format_truncated(map(format_label, labels[:limit]), len(labels))


def get_dimension_coords(array: LabeledArray, dim: str | None) -> dict[str, xr.Variable]:
    """Return the coordinates that have only the dimension `dim`."""
    return {name: values for name, values in array.coords.items() if values.dims == (dim,)}


def get_dimension_index(array: LabeledArray, dim: str | None) -> pd.Index | None:
    """Return the normalized labels of `dim`. Several levels give a `MultiIndex`."""
    if dim not in (coords := get_dimension_coords(array, dim)):
        return None
    coordinate, names = coords[dim], json.loads(coords[dim].attrs.get(LEVELS, "[]"))
    if isinstance(coordinate, xr.IndexVariable) and coordinate.to_index().nlevels > 1:
        levels = get_levels(coordinate.to_index())
    elif len(names) > 1 and coords.keys() >= set(names):
        levels = {name: get_coordinate_index(coords[name]) for name in names}
    else:
        return get_coordinate_index(coordinate)
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


class SampleTimes(NamedTuple):
    """The date of each entry of a dimension, and the coordinates or levels that hold them."""

    dates: pd.Index
    names: list[str]


def get_sample_times(array: LabeledArray, dim: str | None) -> pd.Index | None:
    """Return the date of each entry of the sample dimension `dim`, or None if it has no dates."""
    times = find_sample_times(array, dim)
    return None if times is None else times.dates


def find_sample_times(array: LabeledArray, dim: str | None) -> SampleTimes | None:
    """Search a marked coordinate, the index or its levels, and then the other coordinates."""
    coords, index = get_dimension_coords(array, dim), get_dimension_index(array, dim)
    own = {} if index is None else get_levels(index) if index.nlevels > 1 else {str(dim): index}
    own_times = _find_times(str(dim), own, coords)
    for name, coordinate in reversed(coords.items()):
        if coordinate.attrs.get(IS_SAMPLE_TIME) and (
            marked := _find_times(name, {name: get_coordinate_index(coordinate)}, coords)
        ):
            return SampleTimes(marked.dates, [name, *(own_times.names if own_times else ())])
    others = {
        name: get_coordinate_index(coordinate)
        for name, coordinate in coords.items()
        if name not in (dim, *own) and own_times is None and _may_hold_times(name, coordinate)
    }
    return own_times or _find_times(str(dim), others, coords)


def _may_hold_times(name: str, coordinate: xr.Variable) -> bool:
    return coordinate.dtype.kind in "OSTU" or holds_dates(coordinate) or bool(get_date_part(name))


def _parse_text(labels: pd.Index, name: str) -> pd.Index | None:
    is_wrf_time = len(labels) > 0 and isinstance(labels[0], str) and labels[0][10:11] == "_"
    return parse_iso_dates(labels.to_numpy()) if is_wrf_time else parse_text_dates(labels, name)


def _find_times(
    dim: str, columns: Mapping[str, pd.Index], coords: Mapping[str, xr.Variable]
) -> SampleTimes | None:
    candidates = {}
    for name, index in columns.items():
        # A table's index is named sample, and `make_sample_coords` has judged it by its own name.
        if has_dates(
            dates := index if has_dates(index) or name == "sample" else _parse_text(index, name)
        ):
            candidates[name] = dates
    attrs = {name: coords[name].attrs if name in coords else {} for name in candidates}
    if (chosen := choose_time_coordinate(dim, candidates, attrs)) is not None:
        return SampleTimes(candidates[chosen], [chosen])
    combined = combine_date_parts(columns)
    return None if combined is None else SampleTimes(*combined)
