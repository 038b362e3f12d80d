"""Splits lines of text into cells, and infers the delimiter."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.rows import Row, is_comment, limit_columns

WHITESPACE = " "
"""Any run of spaces and tabs."""
NO_DELIMITER = "\x1f"
"""The delimiter of a single column: the ASCII unit separator, which no cell contains."""
DELIMITERS = ("\t", ";", ",", "|")
"""In order of preference. The comma follows the semicolon because it may be a decimal mark."""
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE}
SINGLE_CELL = re.compile(r"[^,]*|[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?\s*")
"""A line whose only comma, if any, may be a decimal mark."""
TEST_ROW_COUNT = 20
"""The number of rows from each end of the head on which the delimiters are compared."""


class SplitScore(NamedTuple):
    digit_count: int
    """The digits in the cells that are numbers. A wrong delimiter leaves numbers joined."""
    row_count: int
    """The rows that have the most common number of cells."""


def iter_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[Row, int]]:
    """Yield each row and the number of lines up to its end. A quoted cell may span lines."""
    lines = (_close_quotes(line, delimiter) if is_comment(line) else line for line in lines)
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip(" \n") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        yield row, reader.line_num


def _close_quotes(comment: str, delimiter: str) -> str:
    """A stray quote in a comment must not join it to the following lines."""
    try:
        next(csv.reader([comment], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return comment.replace('"', "")
    return comment


def infer_delimiter(head_lines: list[str], decimal: str | None) -> str:
    """Return the delimiter that isolates the most numbers, and then gives the most even rows."""
    lines = [line for line in head_lines if line.strip()]
    uncommented = [line for line in lines if not is_comment(line)]
    lines = uncommented if len(uncommented) > 1 else lines
    rows = {delimiter: _split_lines(lines, delimiter) for delimiter in (*DELIMITERS, WHITESPACE)}
    scores = {key: _score_rows(rows[key]) for key in DELIMITERS if _get_width(rows[key]) > 1}
    best = max(scores, key=scores.__getitem__, default=NO_DELIMITER)
    if _is_table(rows[WHITESPACE]):
        spaced, other = _score_rows(rows[WHITESPACE]), scores.get(best, SplitScore(-1, 0))
        # Spaces also split labels such as Sample 12, but then the header has fewer cells.
        is_better = spaced.digit_count > other.digit_count and spaced.row_count >= other.row_count
        if is_better and not (best == "\t" and other.digit_count):
            return WHITESPACE
    if best == "," and decimal != "." and all(map(SINGLE_CELL.fullmatch, lines)):
        is_one_column = any("," not in line or re.search(r",0\d", line) for line in lines)
        return NO_DELIMITER if is_one_column or decimal == "," else best
    return best


def _split_lines(lines: list[str], delimiter: str) -> list[Row]:
    """Return the first and the last rows."""
    try:
        rows = [row for row, _ in iter_rows(lines, delimiter)]
    except csv.Error:  # A cell exceeds the size limit, so this delimiter does not occur.
        return []
    return rows[:TEST_ROW_COUNT] + rows[TEST_ROW_COUNT:][-TEST_ROW_COUNT:]


def _get_width(rows: list[Row]) -> int:
    """Return the most common number of cells in the second half, which follows any preamble."""
    return statistics.mode(map(len, reversed(rows[len(rows) // 2 :]))) if rows else 0


def _score_rows(rows: list[Row]) -> SplitScore:
    width = _get_width(rows)
    even_rows = [row for row in rows if len(row) == width]
    texts = (text.strip() for row in even_rows for text in limit_columns(row))
    numbers = (text for text in texts if cells.is_number(text) and not text.endswith(","))
    return SplitScore(sum(map(str.isdigit, "".join(numbers))), len(even_rows))


def _is_table(rows: list[Row]) -> bool:
    """Return whether rows that were split at spaces are columns, not labels such as Stage 2."""
    width, last_rows = _get_width(rows), rows[len(rows) // 2 :]
    data_rows = [row for row in last_rows if len(row) == width]
    if width < 2 or 4 * len(data_rows) < 3 * len(last_rows) - 4:
        return False
    if statistics.median(sum(map(cells.is_number, row[:10])) for row in data_rows) > 1:
        return True
    return any(2 * len({row[column] for row in data_rows}) > len(data_rows) for column in (0, 1))
