"""Infers the header and the first data row from the first rows of a sheet or text file."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import is_id_name, is_time_name, normalize_name
from daskdep_storage.readers.tables.numeric_headers import AMBIGUOUS_WEIGHT, weigh_numeric_header
from daskdep_storage.readers.tables.options import LEVEL_SEPARATOR
from daskdep_storage.readers.tables.rows import (
    COMMENT_MARK,
    Row,
    RowProfile,
    get_cell,
    is_comment,
    limit_columns,
)

NO_DATA_MESSAGE = "it has no rows of data."
MAX_HEAD_ROWS = 1000
"""The head is the first rows of a table, from which its layout is inferred."""
REFERENCE_ROW_COUNT = 30
"""The last rows of the head show what a data row looks like."""
MIN_FILL_FRACTION = 0.6
"""A row with a smaller fraction of the typical number of non-empty cells is a title or a note."""


class TableLayout(NamedTuple):
    first_data_row: int
    column_names: list[str]
    has_header: bool
    notes: tuple[str, ...] = ()


def infer_layout(rows: list[Row], *, is_transposed: bool) -> TableLayout:
    """Infer the layout of a table whose first rows are `rows`."""
    body = _find_filled_rows(rows)
    profile = RowProfile.from_rows(
        [rows[index] for index in body[len(body) // 2 :]][-REFERENCE_ROW_COUNT:]
    )
    if profile.numeric_columns:
        start = _find_data_start(rows, body, profile)
        header = _find_header(rows, start, profile, is_transposed)
    else:
        start = body[0]
        header = None if _is_text_data([rows[index] for index in body], profile) else start
    if header is None:
        start = _find_first_data_row(rows, start, profile)
        header = _find_commented_header(rows, start, profile)
        if header is None:
            return TableLayout(start, list(map(str, range(profile.width))), has_header=False)
        return TableLayout(start, _align_header(rows[header], profile), has_header=True)
    names, start = _align_header(rows[header], profile), header + 1
    while not is_transposed and start < len(rows) - 1 and _is_subheader(rows[start], profile):
        start += 1
    return _merge_subheaders(TableLayout(start, names, True), rows[header + 1 : start], profile)


def _find_filled_rows(rows: list[Row]) -> list[int]:
    """Return the rows that are no comments and have enough cells to be a header or data."""
    counts = {index: sum(map(bool, row)) for index, row in enumerate(rows) if any(row)}
    uncommented = [index for index in counts if not is_comment(rows[index][0])]
    candidates = uncommented if len(uncommented) > 1 else list(counts)
    if len(candidates) < 2:
        raise InputError(NO_DATA_MESSAGE)
    last_counts = [counts[index] for index in candidates[-REFERENCE_ROW_COUNT:]]
    typical_count = np.quantile(last_counts, 0.75, method="nearest")
    min_count = max(min(2, typical_count), MIN_FILL_FRACTION * typical_count)
    return [index for index in candidates if counts[index] >= min_count]


def _find_data_start(rows: list[Row], body: list[int], profile: RowProfile) -> int:
    """Return the first data row that is not in a short block of metadata above a blank line."""
    start = next((index for index in body if profile.is_data(rows[index])), body[-1])
    early_rows = range(start, min(body[len(body) // 2], start + REFERENCE_ROW_COUNT))
    blank = next((index for index in early_rows if not any(rows[index])), None)
    if blank is None or profile.has_data_label(rows[start]):
        return start
    following = next(row for row in rows[blank:] if any(row))
    is_new_header = (
        following not in rows[:start]
        and not profile.count_numbers(following)
        and profile.has_text(["", *following] if len(following) < profile.width else following)
        and profile.has_unique_names(following)
    )
    is_unlike_data = profile.has_data_label(following) and start == blank - 1
    if is_new_header or is_unlike_data:
        return _find_data_start(rows, [index for index in body if index > blank], profile)
    return start


def _has_numbers_above(rows: list[Row], blank: int, profile: RowProfile) -> bool:
    """Return whether the block above a blank line is metadata, and not a detached header."""
    above = itertools.dropwhile(lambda row: not any(row), reversed(rows[:blank]))
    return any(map(profile.count_numbers, itertools.takewhile(any, above)))


def _is_text_data(rows: list[Row], profile: RowProfile) -> bool:
    """Return whether the first row of a table without numbers is data."""
    first, *others = rows
    return profile.has_data_label(first) or any(
        text and text == get_cell(row, column)
        for row in others
        for column, text in enumerate(first)
    )


def _find_header(
    rows: list[Row], start: int, profile: RowProfile, is_transposed: bool
) -> int | None:
    """Return the best row of names among the rows directly above the row `start`, or `start`."""
    candidates: list[int] = []
    for index in reversed(range(start)):
        row = rows[index]
        if not any(row) and (candidates or _has_numbers_above(rows, index, profile)):
            break
        is_filled = 2 * sum(map(bool, row)) >= profile.width and len(row) >= profile.width - 1
        is_short = len(row) == profile.width - 1
        is_attached = any(following := rows[index + 1]) and not is_comment(following[0])
        is_title = profile.width > 1 and not (any(row[1:]) or (is_short and is_attached))
        has_names = profile.has_text(row) or (is_short and profile.has_text(["", *row]))
        if is_filled and has_names and not (is_title or is_comment(row[0])):
            candidates.insert(0, index)

    def rank(index: int) -> tuple[bool, ...]:
        row = rows[index]
        has_label_name = is_id_name(row[0]) or is_time_name(row[0])
        is_full_width = len(row) == profile.width
        has_numbers = bool(profile.count_numbers(row))
        return profile.has_unique_names(row), is_full_width, has_label_name, not has_numbers

    best = max(candidates, key=rank, default=None)
    if best is not None and all(rank(best)[:2]):
        return best
    first = _find_first_data_row(rows, start, profile)
    weight = weigh_numeric_header(rows[first:], profile, is_transposed=is_transposed)
    if weight == AMBIGUOUS_WEIGHT and best is None:
        raise InputError(
            f"its first row, {', '.join(rows[first][:4])}, could be column names or data. Add a "
            "row of names, or begin the names with a letter."
        )
    return first if weight > AMBIGUOUS_WEIGHT else best


def _find_first_data_row(rows: list[Row], start: int, profile: RowProfile) -> int:
    """Include the rows with missing values that precede the first complete one."""
    while start:
        row = rows[start - 1]
        has_values = profile.count_numbers(row) or profile.has_data_label(row)
        is_missing = any(row) and all(map(cells.is_missing, row))
        if len(row) != profile.width or is_comment(row[0]) or profile.has_text(row):
            break
        if not (has_values or is_missing):
            break
        start -= 1
    return start


def _find_commented_header(rows: list[Row], start: int, profile: RowProfile) -> int | None:
    """Return the first of the comment lines directly above the data that have a name per column."""
    header = None
    for index in reversed(range(start)):
        row = _strip_comment_mark(rows[index], profile)
        if any(row) and is_comment(rows[index][0]) and len(row) == profile.width and row[-1]:
            header = index if header is None or profile.has_unique_names(row) else header
        elif header is not None or any(map(str.isalnum, "".join(row))):
            break
    return header


def _strip_comment_mark(row: Row, profile: RowProfile) -> Row:
    if row and re.fullmatch(rf"({COMMENT_MARK})+", row[0]) and len(row) != profile.width:
        return row[1:]
    return [re.sub(rf"^({COMMENT_MARK})+ +", "", text) for text in row[:1]] + row[1:]


def _is_subheader(row: Row, profile: RowProfile) -> bool:
    """Return whether a row below the header holds units or another level of names."""
    text_count = sum(map(cells.is_text, profile.get_numeric_cells(row)))
    if text_count <= profile.count_numbers(row) or profile.has_data_label(row):
        return False
    if profile.count_numbers(row):  # The unit of a ratio is 1.
        return bool(profile.patterns) and {*filter(cells.is_number, row)} == {"1"}
    text_columns = set(limit_columns(range(profile.width))) - set(profile.numeric_columns)
    if profile.patterns or text_columns:
        first_column = min(profile.patterns or text_columns)
        return bool(profile.patterns) or not get_cell(row, first_column)
    return text_count > 1


def _merge_subheaders(layout: TableLayout, rows: list[Row], profile: RowProfile) -> TableLayout:
    """The subheaders complete names that are not unique, and are otherwise skipped."""
    if not rows:
        return layout
    if profile.has_unique_names(layout.column_names):
        skipped = "; ".join(", ".join([text for text in row if text][:4]) for row in rows)
        return layout._replace(notes=(f"skipped the rows below the header ({skipped}).",))
    names = [
        "/".join(filter(None, [name, *(get_cell(row, column) for row in rows)]))
        for column, name in enumerate(layout.column_names)
    ]
    return layout._replace(column_names=names)


def _align_header(header: Row, profile: RowProfile) -> Row:
    """Pad `header` to the length of the data rows."""
    header, rows = _strip_comment_mark(header, profile), profile.reference_rows
    missing_count = profile.width - len(header)
    if not any(text for row in rows for text in row[len(header) : profile.width]):
        return header + [""] * missing_count
    first_cells = [row[0] for row in rows if row != header]
    has_row_names = 0 not in profile.numeric_columns or (
        all(map(str.isdigit, first_cells)) and len(set(first_cells)) == len(first_cells)
    )
    if missing_count == 1 and has_row_names:
        return ["", *header]  # R writes no name above its row names.
    raise InputError(
        f"its rows have {profile.width} cells, but its header has {len(header)} names."
    )


def find_label_like_columns(layout: TableLayout, index: str | None) -> set[int]:
    """Return the columns that may be labels by their names, so that 1.10 must not become 1.1."""
    requested = set(map(normalize_name, [index, *index.split(LEVEL_SEPARATOR)])) if index else set()
    return {
        column
        for column, name in limit_columns(list(enumerate(layout.column_names)))
        if is_id_name(name) or normalize_name(name) in requested or not (column or name)
    }
