"""Converts the label columns of a table to an index of integers, dates or text."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells, dates
from daskdep_storage.readers.tables.column_names import is_time_name, normalize_name
from daskdep_storage.readers.tables.table import Table

INTEGER_LABEL = re.compile(r"-?(0|[1-9]\d{0,17})(\.0+)?")
MAX_DATE_PART_VALUES = {"month": 12, "day": 31, "hour": 24, "minute": 59}
MAX_YEAR_COLUMN = 3
"""A column of years that has another name is recognized among this many first columns."""


class DateColumns(NamedTuple):
    """Several columns that together give a date."""

    columns: tuple[int, ...]
    dates: pd.DatetimeIndex


def make_labels(table: Table, columns: tuple[int, ...]) -> pd.Index:
    """Return one level for each column, and a single one for the parts of a date."""
    if columns not in table.label_cache:
        parts = find_date_columns(table, columns) if len(columns) > 1 else None
        levels = {
            column: _parse_label_column(table, column)
            for column in columns
            if parts is None or column not in parts.columns
        }
        if parts is not None:
            levels[parts.columns[0]] = parts.dates.rename("date")
        ordered = [levels[column] for column in columns if column in levels]
        labels = pd.MultiIndex.from_arrays(ordered) if len(ordered) > 1 else ordered[0]
        table.label_cache[columns] = labels
    return table.label_cache[columns]


def _parse_label_column(table: Table, column: int) -> pd.Index:
    name, values = table.names[column], table.values[column]
    is_measured = values.dtype.kind == "f" and is_time_name(name)
    source = values if is_measured else table.get_cells(column)
    labels = parse_labels(source, name, is_partial=table.is_partial)
    return labels.rename(str(name).lstrip("# ") if normalize_name(name) else None)


def parse_labels(column: pd.Series, name: Hashable, *, is_partial: bool = False) -> pd.Index:
    """Labels are text unless all are plain integers, dates or increasing times of day."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).infer_objects()
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return pd.Index(column)
    if column.dtype.kind == "O":
        if pd.api.types.infer_dtype(column) != "string":
            column = column.map(str, na_action="ignore")
        column = column.astype(object)
        if all(isinstance(text, str) and INTEGER_LABEL.fullmatch(text) for text in column):
            column = column.str.replace(r"\.0+$", "", regex=True).astype("int64")
    elif cells.holds_integers(column) and not column.hasnans:
        column = column.astype("int64")
    if (parsed := dates.parse_dates(column, name, is_partial=is_partial)) is not None:
        return parsed
    if _holds_clocks(column) and (clocks := dates.parse_clocks(column)).is_monotonic_increasing:
        return clocks
    return pd.Index(column.to_numpy(), dtype=object if column.dtype.kind == "O" else None)


def holds_dates(table: Table, column: int) -> bool:
    """Dates that are ambiguous or partly invalid count too."""
    with suppress(InputError):
        return isinstance(make_labels(table, (column,)), pd.DatetimeIndex | pd.PeriodIndex)
    return True


def _holds_clocks(column: pd.Series) -> bool:
    return column.dtype.kind == "O" and all(
        dates.CLOCK.fullmatch(str(cell)) for cell in column.iloc[: cells.MAX_SAMPLED_CELLS]
    )


def find_date_columns(table: Table, columns: Sequence[int]) -> DateColumns | None:
    """Return those of `columns` that hold a year and its subdivisions, or a date and a time."""
    parts = dates.find_date_parts(table.get_names(columns))
    if len(parts) > 1 and (found := _assemble_parts(table, parts)):
        return found
    return _find_date_and_time(table, columns) or _find_unnamed_parts(table, columns)


def _assemble_parts(table: Table, parts: dict[str, int]) -> DateColumns | None:
    assembled = dates.assemble_dates({unit: table.values[column] for unit, column in parts.items()})
    return None if assembled is None else DateColumns(tuple(parts.values()), assembled)


def _find_unnamed_parts(table: Table, columns: Sequence[int]) -> DateColumns | None:
    """Return a column of years and those after it, if they give a regular series of dates."""

    def is_in_range(column: int, minimum: int, maximum: int) -> bool:
        values = table.values[column]
        return values.dtype.kind in "iuf" and minimum <= values.min() <= values.max() <= maximum

    for start, year in enumerate(columns[:MAX_YEAR_COLUMN]):
        if not is_in_range(year, dates.PLAUSIBLE_YEARS[0], dates.PLAUSIBLE_YEARS[-1]):
            continue
        parts = {"year": year}
        units = zip(MAX_DATE_PART_VALUES.items(), columns[start + 1 :], strict=False)
        for (unit, maximum), column in units:
            if not is_in_range(column, 0, maximum) or table.values[year].is_unique:
                break
            parts[unit] = column
            found = _assemble_parts(table, parts)
            if found and found.dates.is_unique and dates.is_regular(found.dates):
                return found
    return None


def _find_date_and_time(table: Table, columns: Sequence[int]) -> DateColumns | None:
    for position, column in enumerate(columns):
        name = normalize_name(table.names[column])
        is_hour = re.fullmatch(f"time|{dates.DATE_PART_NAMES['hour']}", name)
        if not (is_hour or (column in table.text_columns and _holds_clocks(table.values[column]))):
            continue
        neighbors = [*columns[max(position - 1, 0) : position], *columns[position + 1 :][:1]]
        for neighbor in neighbors:
            if holds_dates(table, neighbor):
                return _add_clocks(table, neighbor, column)
    return None


def _add_clocks(table: Table, date_column: int, time_column: int) -> DateColumns | None:
    """Integers are hours, HHMM or HHMMSS. Beside distinct dates they are a measurement."""
    try:
        days, times = make_labels(table, (date_column,)), table.values[time_column]
    except InputError:
        if not _holds_clocks(table.values[time_column]):
            return None
        raise
    if cells.holds_integers(times) and not (days.is_unique or times.hasnans):
        digits = times.astype("int64") * (
            10**4 if times.max() <= 24 else 100 ** (times.max() <= 2400)
        )
        times = digits.map(
            lambda value: f"{value // 10**4}:{value // 100 % 100:02}:{value % 100:02}"
        )
    if not _holds_clocks(times) or (clocks := dates.parse_clocks(times)).hasnans:
        return None
    is_day = isinstance(days, pd.DatetimeIndex) and days.is_normalized
    return DateColumns((date_column, time_column), days + clocks) if is_day else None
