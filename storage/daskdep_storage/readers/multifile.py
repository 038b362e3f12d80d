"""Joins the parts of one variable that are in several files, by their coordinates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from daskdep_storage.arrays import GRID_TOLERANCE, LabeledArray
from daskdep_storage.cf_times import holds_dates
from daskdep_storage.composite_arrays import ConcatenatedArray
from daskdep_storage.errors import InputError


class FileArray(NamedTuple):
    """A stored array, and the first of its files."""

    path: str
    array: LabeledArray

    def get_size(self, dim: str) -> int:
        return self.array.array.shape[self.array.dims.index(dim)]


def combine_files(parts: list[FileArray]) -> LabeledArray:
    """Return one series in order of date. Files may also hold members, levels or tiles."""
    parts = [part for part in parts if 0 not in part.array.array.shape] or parts[:1]
    return _combine_parts([_conform_part(part, parts[0]) for part in parts]).array


def _make_mismatch_error(first: FileArray, second: FileArray, problem: str) -> InputError:
    return InputError(
        f"{first.path} and {second.path} are not parts of one array: {problem}. Use a pattern that "
        "matches only the files of one data set."
    )


def _list_date_coords(array: LabeledArray, dim: str | None) -> list[str]:
    """The coordinate of the dimension comes first."""
    names = [key for key, own in array.coords.items() if own.dims == (dim,) and holds_dates(own)]
    return sorted(names, key=lambda name: name != dim)


def _conform_part(part: FileArray, first: FileArray) -> FileArray:
    """Give `part` the time dimension's name and the order of labels that `first` has."""
    array, units = part.array, [own.array.attrs.get("units") for own in (first, part)]
    if None not in units and len({"".join(filter(str.isalnum, str(u).lower())) for u in units}) > 1:
        raise _make_mismatch_error(first, part, f"their units are {units[0]!r} and {units[1]!r}")
    renames = {
        old: str(new)
        for old, new in zip(array.dims, first.array.dims, strict=False)
        if old != new and _list_date_coords(array, old) and _list_date_coords(first.array, new)
    }
    dims = tuple(renames.get(dim, dim) for dim in array.dims)
    if dims != first.array.dims:
        problem = f"their dimensions are {first.array.dims} and {array.dims}"
        raise _make_mismatch_error(first, part, problem)
    if renames:
        coords = {
            renames.get(key, key): xr.Variable(
                [renames.get(str(dim), dim) for dim in own.dims], own.data, own.attrs
            )
            for key, own in array.coords.items()
        }
        array = replace(array, dims=dims, coords=coords)
    for dim in sorted(array.coords.keys() & first.array.coords.keys() & set(dims)):
        array = _match_order(array, dim, first.array.coords[dim])
    return FileArray(part.path, array)


def _match_order(array: LabeledArray, dim: str, expected: xr.Variable) -> LabeledArray:
    labels = array.coords[dim]
    is_comparable = labels.shape == expected.shape and labels.dims == (dim,)
    if not is_comparable or holds_dates(labels) or _agree_to_rounding(labels, expected):
        return array
    order = np.argsort(labels.to_numpy())[np.argsort(np.argsort(expected.to_numpy()))]
    if not _agree_to_rounding(labels[order], expected):
        return array
    coords = {
        key: own.isel({dim: order}, missing_dims="ignore") for key, own in array.coords.items()
    }
    values = ConcatenatedArray([array.array], array.dims.index(dim), order)
    return replace(array, array=values, coords=coords)


def _agree_to_rounding(first: xr.Variable | None, second: xr.Variable | None) -> bool:
    if first is None or second is None or first is second:
        return True
    if first.shape != second.shape:
        return False
    kinds = {first.dtype.kind, second.dtype.kind}
    if "f" not in kinds or not kinds <= set("iuf"):
        are_comparable = not holds_dates(first) or _describe_coordinate(
            first
        ) == _describe_coordinate(second)
        return are_comparable and first.equals(second)
    values = first.to_numpy().astype(float)
    steps = [np.abs(np.diff(values, axis=axis)) for axis in range(values.ndim)]
    spacing = max((np.median(own[own > 0]) for own in steps if (own > 0).any()), default=0)
    rounding = np.finfo(np.float32).eps * np.abs(np.nan_to_num(values)).max()
    tolerance = GRID_TOLERANCE * spacing if spacing else rounding
    return np.allclose(values, second.to_numpy(), rtol=0, atol=tolerance, equal_nan=True)


def _have_equal_labels(first: FileArray, second: FileArray, dim: str) -> bool:
    names = _list_date_coords(first.array, dim)[:1] or [dim]
    return first.get_size(dim) == second.get_size(dim) and _agree_to_rounding(
        first.array.coords.get(names[0]), second.array.coords.get(names[0])
    )


def _combine_parts(parts: list[FileArray]) -> FileArray:
    """Join the files with the same labels in time, and then those groups along each other axis."""
    first = parts[0]
    if len(parts) == 1:
        return first
    dims = list(map(str, first.array.dims))
    time_dim = next((dim for dim in dims if _list_date_coords(first.array, dim)), None)
    for dim in (dim for dim in dims if dim != time_dim):
        groups: list[list[FileArray]] = []
        for part in parts:
            group = next((own for own in groups if _have_equal_labels(own[0], part, dim)), None)
            if group is None:
                groups.append(group := [])
            group.append(part)
        if len(groups) > 1:
            return _concatenate_parts(list(map(_combine_parts, groups)), dim)
    if time_dim is None:
        raise _make_mismatch_error(first, parts[1], "no coordinate gives their order")
    return _concatenate_parts(parts, time_dim)


def _concatenate_parts(parts: list[FileArray], dim: str) -> FileArray:
    first, coords = parts[0], _select_shared_coords(parts, dim)
    names = [key for key, own in first.array.coords.items() if own.dims == (dim,)]
    joined = {
        name: _concatenate_coordinate(parts, name)
        for name in names
        if all(name in part.array.coords for part in parts)
    }
    date_names = [name for name in _list_date_coords(first.array, dim) if name in joined]
    if not (date_names or dim in joined):
        raise _make_mismatch_error(first, parts[1], f"no coordinate of {dim!r} gives their order")
    key = max(date_names or [dim], key=lambda name: joined[name].to_index().nunique())
    values = ConcatenatedArray(
        [part.array.array for part in parts],
        first.array.dims.index(dim),
        np.arange(joined[key].size),
    )
    order = _find_order(parts, values, joined[key])
    coords |= {name: own[order] for name, own in joined.items()}
    if key != dim and dim in coords and not coords[dim].to_index().is_unique:
        del coords[dim]  # Each file counts its own records.
    values = ConcatenatedArray(values.parts, values.axis, order)
    return FileArray(first.path, replace(first.array, array=values, coords=coords))


def _select_shared_coords(parts: list[FileArray], dim: str) -> dict[str, xr.Variable]:
    """Return the coordinates of the other dimensions. Those that locate the cells must agree."""
    first, coords = parts[0], {}
    for other in (str(other) for other in first.array.dims if other != dim):
        for part in parts[1:]:
            if not _have_equal_labels(first, part, other):
                raise _make_mismatch_error(first, part, f"they differ in {dim!r} and in {other!r}")
    for name, values in first.array.coords.items():
        if dim in values.dims:
            continue
        differing = [
            own for own in parts if not _agree_to_rounding(values, own.array.coords.get(name))
        ]
        if not differing:
            coords[name] = values
        elif not set(values.dims) <= first.array.coords.keys():
            raise _make_mismatch_error(first, differing[0], f"their coordinates {name!r} differ")
    return coords


def _concatenate_coordinate(parts: list[FileArray], name: str) -> xr.Variable:
    pieces = [part.array.coords[name] for part in parts]
    kinds = [_describe_coordinate(piece) for piece in pieces]
    for part, kind in zip(parts, kinds, strict=True):
        if kind != kinds[0] and (name in part.array.dims or holds_dates(pieces[0])):
            problem = f"{name!r} has {kinds[0]} in one and {kind} in the other"
            raise _make_mismatch_error(parts[0], part, problem)
    arrays = [piece.to_numpy() for piece in pieces]
    if len({array.dtype.kind for array in arrays}) > 1 and holds_dates(pieces[0]):
        # NumPy's dates are the standard calendar's only after 1582.
        date_type = type(next(array for array in arrays if array.dtype == object)[0])
        arrays = [_convert_to_cftime(array, date_type) for array in arrays]
    return xr.Variable(pieces[0].dims, np.concatenate(arrays), pieces[0].attrs)


def _describe_coordinate(values: xr.Variable) -> str:
    if not holds_dates(values):
        return f"the units {values.attrs.get('units', '')!r}"
    calendar = getattr(values.to_numpy()[0], "calendar", "standard")
    return f"the {'standard' if calendar == 'proleptic_gregorian' else calendar} calendar"


def _convert_to_cftime(dates: np.ndarray, date_type: type) -> np.ndarray:
    if dates.dtype == object:
        return dates
    return np.array([date_type(*date.timetuple()[:6]) for date in pd.DatetimeIndex(dates)])


def _find_order(parts: list[FileArray], values: ConcatenatedArray, key: xr.Variable) -> np.ndarray:
    """Sort dates and numbers. A date that two files have with the same values is kept once."""
    labels, dim = pd.Index(key.to_numpy()), str(key.dims[0])
    if not holds_dates(key) and labels.dtype.kind not in "iufm":
        order = np.arange(len(labels))
    else:
        order = np.flatnonzero(labels.notna())
        order = order[labels[order].argsort(kind="stable")]
    numbers = np.repeat(np.arange(len(parts)), [part.get_size(dim) for part in parts])
    codes = pd.factorize(labels[order])[0]
    originals = order[np.unique(codes, return_index=True)[1]][codes]
    is_repeated = numbers[originals] != numbers[order]
    for row, original in zip(order[is_repeated], originals[is_repeated], strict=True):
        if not (holds_dates(key) and _have_equal_records(values, row, original)):
            problem = f"both have {dim}={labels[row]}, with different values or grids"
            raise _make_mismatch_error(parts[numbers[original]], parts[numbers[row]], problem)
    order = order[~is_repeated]
    first = labels[numbers == 0]
    is_descending = len(first) > 1 and first.is_monotonic_decreasing and labels.dtype.kind in "iuf"
    return order[::-1] if is_descending else order


def _have_equal_records(values: ConcatenatedArray, *rows: int) -> bool:
    region = [slice(0, size) for size in values.shape]
    records = []
    for row in rows:
        region[values.axis] = slice(row, row + 1)
        records.append(values.read(tuple(region))[0])
    if values.dtype.kind != "f":
        return np.array_equal(records[0], records[1])
    # Each file may be packed into 16 bits with its own scale.
    tolerance = np.abs(np.nan_to_num(records[0])).max() * 2.0**-14
    return np.allclose(records[0], records[1], rtol=0, atol=tolerance, equal_nan=True)
