"""Rows of text cells, and the profile that tells data rows from headers and metadata."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from daskdep_storage.readers.tables import cells

type Row = list[str]
"""Cells after `normalize_cell`."""

COMMENT_MARK = r"#(?![A-Z/0]+[!?]|N/A)|!|%|//|```"
"""The start of a comment or metadata line. Spreadsheet errors such as #N/A are values."""
INSPECTED_COLUMN_COUNTS = (100, 20)
"""Only this many of the first and the last columns are inspected for headers and labels."""


def limit_columns[T](columns: Sequence[T]) -> list[T]:
    """Return the columns to inspect."""
    first_count, last_count = INSPECTED_COLUMN_COUNTS
    return [*columns[:first_count], *columns[first_count:][-last_count:]]


def is_comment(text: str) -> bool:
    return bool(re.match(f'"?({COMMENT_MARK})', text))


def get_cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


@dataclass(frozen=True)
class RowProfile:
    """What the data rows have in common."""

    reference_rows: list[Row]
    width: int
    numeric_columns: list[int]
    patterns: dict[int, set[str]]
    """The `mask_digits` patterns of each text column whose cells have digits, as IDs and dates."""

    @classmethod
    def from_rows(cls, rows: list[Row]) -> RowProfile:
        width, numeric_columns, patterns = statistics.mode(map(len, reversed(rows))), [], {}
        for column in limit_columns(range(width)):
            texts = [text for row in rows if not cells.is_missing(text := get_cell(row, column))]
            if texts and cells.holds_numbers(texts):
                numeric_columns.append(column)
            elif 2 * sum(bool(re.search(r"\d", text)) for text in texts) > len(texts):
                patterns[column] = {cells.mask_digits(t) for t in texts if re.search(r"\d", t)}
        return cls(rows, width, numeric_columns, patterns)

    def get_numeric_cells(self, row: Row) -> Row:
        return [get_cell(row, column) for column in self.numeric_columns]

    def count_numbers(self, row: Row) -> int:
        return sum(map(cells.is_number, self.get_numeric_cells(row)))

    def has_text(self, row: Row) -> bool:
        return any(map(cells.is_text, self.get_numeric_cells(row)))

    def has_data_label(self, row: Row) -> bool:
        """Return whether the first column of IDs or dates has such a cell in `row`."""
        column = min(self.patterns, default=None)
        return (
            column is not None and cells.mask_digits(get_cell(row, column)) in self.patterns[column]
        )

    def is_data(self, row: Row) -> bool:
        """Return whether `row` is no line of a preamble. It may still be a header of numbers."""
        if self.has_data_label(row) and self.count_numbers(row) and len(row) >= self.width:
            return True
        min_count = min(map(self.count_numbers, self.reference_rows[-5:]))
        is_full = len(row) >= self.width - 1 and self.count_numbers(row) >= max(min_count, 1)
        is_key_and_value = len(row) == 2 < self.width and cells.is_text(row[0])
        return is_full and not (self.has_text(row) or is_key_and_value)

    def has_unique_names(self, row: Row) -> bool:
        """Return whether `row` names each numeric column, unlike a title or a row of groups."""
        padded = [""] * (len(row) == self.width - 1) + row
        names = [get_cell(padded, column) for column in self.numeric_columns if column]
        return all(names) and len(set(names)) == len(names)
