"""Finds the columns of one table that identify its rows, from that table alone."""

import itertools
import math
from collections.abc import Sequence

import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells, id_values
from daskdep_storage.readers.tables.column_names import (
    has_id_suffix,
    is_id_name,
    is_quantity_name,
    is_time_name,
    normalize_name,
)
from daskdep_storage.readers.tables.dates import PLAUSIBLE_YEARS
from daskdep_storage.readers.tables.label_values import find_date_columns, holds_dates, make_labels
from daskdep_storage.readers.tables.layout import MAX_HEAD_ROWS
from daskdep_storage.readers.tables.rows import limit_columns
from daskdep_storage.readers.tables.table import Table

MIN_DISTINCT_FRACTION = 0.9
"""Labels with a few duplicates are still labels, so that the duplicates are reported."""
MIN_EVIDENCE_ROWS = 20
"""In fewer rows, the values of a measurement are often distinct."""
MAX_LEVELS = 3


def list_inspected_columns(table: Table) -> list[int]:
    """Return the columns that may be labels: the outer ones, and those of text."""
    columns = {*limit_columns(table.columns), *limit_columns(table.text_columns)}
    nested = {column for column in table.text_columns if cells.is_nested(table.values[column])}
    return sorted(columns - nested - set(table.reserved)) if len(table.columns) > 1 else []


def is_distinct(values: pd.Series | pd.Index) -> bool:
    """Return whether nearly all values are present and distinct."""
    parts = [values.take(range(MAX_HEAD_ROWS)), values] if len(values) > MAX_HEAD_ROWS else [values]
    return all(len(part.dropna().unique()) > MIN_DISTINCT_FRACTION * len(part) for part in parts)


def list_distinct_columns(table: Table) -> list[int]:
    """Return the columns of distinct text, dates or integers, and those of sorted numbers."""
    columns = list_inspected_columns(table)
    head = table.values.iloc[:MAX_HEAD_ROWS][columns]
    return [
        column
        for column, values in head.items()
        if (values.dtype.kind != "f" or cells.holds_integers(values) or id_values.is_sorted(values))
        and is_distinct(table.get_cells(column))
    ]


def infer_label_columns(table: Table, *, allows_levels: bool = True) -> tuple[int, ...]:
    """Return the default label columns.

    Among the columns that identify the rows, the first wins, but row numbers come last.
    """
    if table.index_columns is not None:
        return table.index_columns
    columns = list_inspected_columns(table)
    keys: list[tuple[int, ...]] = [
        (column,) for column in list_distinct_columns(table) if _is_label(table, column)
    ]
    parts = find_date_columns(table, columns) if _may_need_date_parts(table, keys) else None
    if parts and is_distinct(parts.dates) and len(parts.columns) < len(table.columns):
        keys = sorted([key for key in keys if key[0] not in parts.columns] + [parts.columns])

    def rank(key: tuple[int, ...]) -> tuple[bool, bool]:
        is_counter = len(key) == 1 and id_values.is_counter(table.values[key[0]])
        yields_to_dates = is_counter and any(_is_timeline(table, k) for k in keys if k != key)
        has_duplicates = len(keys) > len(key) == 1 and not table.get_cells(key[0]).is_unique
        return is_row_number(table, key) or yields_to_dates, has_duplicates

    unnamed = tuple(itertools.takewhile(lambda column: table.names[column] == "", columns))
    if 1 < len(unnamed) < len(table.columns) and not any(key[0] == unnamed[0] for key in keys):
        return unnamed  # A multi-level index without names, as pandas writes it.
    best = min(keys, key=rank, default=())
    if best and not is_row_number(table, best):
        return best
    columns = [column for column in columns if column not in best]
    levels = _find_levels(table, columns, parts.columns if parts else ()) if allows_levels else ()
    return levels or best or _find_repeated_labels(table, columns)


def _may_need_date_parts(table: Table, keys: list[tuple[int, ...]]) -> bool:
    """Distinct text in the first column is the labels, whatever follows, unless it is a date."""
    first = table.columns[0]
    return (first,) not in keys or first not in table.text_columns or holds_dates(table, first)


def _is_label(table: Table, column: int) -> bool:
    """Return whether a column of distinct values is labels rather than a measurement."""
    name, values, is_first = table.names[column], table.values[column], column == table.columns[0]
    if is_id_name(name) or (is_first and not normalize_name(name)):
        return True
    if column in table.text_columns:
        return is_first or not table.get_cells(column).hasnans
    if values.dtype.kind not in "iuf":  # Labels such as 12A are neither 1.5 kg nor a stray cell.
        texts = cells.sample_cells(values)
        is_measured = cells.holds_numbers(texts) or "." in "".join(texts)
        return is_first and (cells.holds_long_ids(texts) or not is_measured)
    if is_time_name(name) and (id_values.is_sorted(values) or holds_dates(table, column)):
        return True
    if _is_named_like_feature(table, column) and not _is_zero_padded(table, column):
        return False
    if _is_integer_column(table, column):
        return _is_zero_padded(table, column) or _is_integer_label(table, column)
    is_axis = is_first and not table.is_typed and len(table.columns) > 2
    return is_axis and len(values) >= MIN_EVIDENCE_ROWS and id_values.is_evenly_spaced(values)


def _is_named_like_feature(table: Table, column: int) -> bool:
    """Return whether a column is named like a quantity, or like the next one, as x1 before x2."""
    name, following = table.names[column], table.names[column + 1 : column + 2]
    patterns = {cells.mask_digits(str(each)) for each in (name, *following)}
    is_numbered = table.has_header and len(patterns) == len(following) == 1
    return (is_numbered and not has_id_suffix(name)) or is_quantity_name(name)


def _is_integer_label(table: Table, column: int) -> bool:
    name, values = normalize_name(table.names[column]), table.values[column]
    if values.min() < 0:
        return False
    if column == table.columns[0]:
        has_only_text = len(table.text_columns) == len(table.columns) - 1
        if has_only_text or table.reserved or name == "year" or holds_dates(table, column):
            return True
        if (
            len(values) >= MIN_EVIDENCE_ROWS
            and id_values.is_sorted(values)
            and id_values.has_common_prefix(values)
        ):
            return True
    if table.reserved and set(table.columns) == {column, *table.reserved, *table.text_columns}:
        return True
    is_id = has_id_suffix(table.names[column]) or id_values.has_id_values(values)
    return is_id and _is_leading(table, column)


def _is_integer_column(table: Table, column: int) -> bool:
    values = table.values[column]
    return values.dtype.kind in "iu" if table.is_typed else cells.holds_integers(values)


def _is_leading(table: Table, column: int) -> bool:
    """Return whether only text, row numbers or sorted group numbers precede a column."""
    preceding = table.columns[: table.columns.index(column)]
    return len(preceding) < MAX_LEVELS and all(
        other in table.text_columns
        or (cells.holds_integers(table.values[other]) and _is_grouped(table, other))
        for other in preceding
    )


def _is_grouped(table: Table, column: int) -> bool:
    name = table.names[column]
    is_sorted = table.values[column].is_monotonic_increasing
    return is_sorted or has_id_suffix(name) or not normalize_name(name)


def describes_design(table: Table, column: int) -> bool:
    """Return whether a column's type, name or order suggests a unit or a time."""
    name = table.names[column]
    is_named = is_id_name(name) or is_time_name(name)
    return is_named or column in table.text_columns or _is_grouped(table, column)


def _is_zero_padded(table: Table, column: int) -> bool:
    texts = cells.sample_cells(table.text[column]) if column in table.text else []
    return all(map(str.isdigit, texts)) and any(text != "0" and text[0] == "0" for text in texts)


def is_row_number(table: Table, key: tuple[int, ...]) -> bool:
    """Return whether `key` is an unnamed column of integers, as pandas and R write by default."""
    is_unnamed = len(key) == 1 and not normalize_name(table.names[key[0]])
    return is_unnamed and cells.holds_integers(table.values[key[0]])


def _is_timeline(table: Table, key: tuple[int, ...]) -> bool:
    if len(key) == 1 and not holds_dates(table, key[0]):
        return False
    try:
        labels = make_labels(table, key)
    except InputError:
        return True
    return labels.is_monotonic_increasing or labels.is_monotonic_decreasing


def _find_levels(table: Table, columns: list[int], date_parts: Sequence[int]) -> tuple[int, ...]:
    """Return the first columns, if they are a unit with its dates or its numbered repeats."""
    if not columns or not (columns[0] in table.text_columns or _is_unit(table, columns[0])):
        return ()
    keys = [tuple(columns[:count]) for count in range(2, min(MAX_LEVELS, len(columns)) + 1)]
    date_keys = [date_parts] if date_parts else []
    date_keys += [[c] for c in columns[1:] if c in table.text_columns and holds_dates(table, c)]
    for key in [(columns[0], *parts) for parts in date_keys[:1] if columns[0] not in parts]:
        if len(key) < len(table.columns) and not table.values[list(key)].duplicated().any():
            return key
    for key in keys:
        if len(key) == len(table.columns) or not _is_level(table, key[-1]):
            break
        frame = table.values[list(key)]
        counts, distinct_count = frame.nunique(), len(frame) - frame.duplicated().sum()
        if distinct_count == len(frame):
            is_key = id_values.is_implausibly_distinct(
                len(frame), distinct_count, math.prod(counts.tolist())
            )
            return key if is_key else ()
    return ()


def _is_unit(table: Table, column: int) -> bool:
    return is_id_name(table.names[column]) and table.values[column].dtype.kind in "iuO"


def _is_level(table: Table, column: int) -> bool:
    values = table.values[column]
    if column in table.text_columns or not cells.holds_integers(values):
        return column in table.text_columns
    return is_time_name(table.names[column]) or values.max() <= values.nunique()


def _find_repeated_labels(table: Table, columns: list[int]) -> tuple[int, ...]:
    """Return a first column that is labels by its name, so that its duplicates are reported."""
    for column in columns[:1] if table.has_header else ():
        name, is_text = table.names[column], column in table.text_columns
        is_dated = is_text and is_time_name(name) and holds_dates(table, column)
        if column == table.columns[0] and (is_id_name(name) or is_dated or not str(name)):
            return (column,)
    return ()


def find_identifier_columns(table: Table, label_columns: tuple[int, ...]) -> list[int]:
    """Return the numeric columns besides the labels that identify rows, and are no features."""
    if table.index_columns == () and table.index is None:
        return []
    columns = set(list_inspected_columns(table)) - {*label_columns, *table.text_columns}
    return [column for column in sorted(columns) if _is_identifier(table, column, label_columns)]


def _is_identifier(table: Table, column: int, label_columns: tuple[int, ...]) -> bool:
    """Such as row numbers, a second ID, a family ID before the labels, or a decimal year."""
    name, first = table.names[column], table.columns[0]
    is_adjacent = bool(label_columns) and min(label_columns) - 1 <= column <= max(label_columns) + 1
    if not (column == first or is_adjacent or is_id_name(name) or is_time_name(name)):
        return False
    values = table.values[column]
    if is_adjacent and values.equals(table.values[label_columns[0]]):
        return True
    is_year = (
        values.dtype.kind == "f" and values.between(PLAUSIBLE_YEARS[0], PLAUSIBLE_YEARS[-1]).all()
    )
    if (is_time_name(name) or is_year) and label_columns and id_values.is_sorted(values):
        return is_distinct(values) and _is_timeline(table, label_columns)
    if not cells.holds_integers(values):
        return False
    if column == first and (not normalize_name(name) or label_columns == (first + 1,)):
        return _is_grouped(table, column)
    return (is_id_name(name) and is_distinct(values)) or (
        is_adjacent and id_values.is_counter(values)
    )


def may_begin_with_labels(table: Table) -> bool:
    """Return whether the first column is the only one of distinct integers, as IDs would be."""
    first, values = table.columns[0], table.values[table.columns[0]]
    if table.index_columns is not None or table.selected or first in table.excluded:
        return False
    if len(values) < MIN_EVIDENCE_ROWS or not (
        _is_integer_column(table, first) and values.is_unique
    ):
        return False
    distinct = list_distinct_columns(table)
    return [column for column in distinct if cells.holds_integers(table.values[column])] == [first]


def require_no_possible_labels(table: Table, *, affects_pairing: bool = True) -> None:
    """Raise `InputError` if a table without labels begins with integers that resemble IDs.

    Without `affects_pairing`, no other view has labels to match, so weak evidence is no error.
    """
    name, values = table.names[table.columns[0]], table.values[table.columns[0]]
    if not may_begin_with_labels(table):
        return
    has_weak_evidence = values.is_monotonic_increasing or id_values.is_fixed_width(values)
    is_doubtful = id_values.has_common_prefix(values) or (affects_pairing and has_weak_evidence)
    if is_doubtful and not _is_named_like_feature(table, table.columns[0]):
        raise InputError(
            f"its first column, {name!r}, could be the sample labels or a feature. Pass "
            f'index="{name}" or index="none".'
        )
