"""Reads delimited text. The head decides the dialect, and pandas parses the data rows."""

import codecs
import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import fsspec
import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.delimiters import (
    DELIMITER_NAMES,
    WHITESPACE,
    infer_delimiter,
    iter_rows,
)
from daskdep_storage.readers.tables.layout import (
    MAX_HEAD_ROWS,
    TableLayout,
    find_label_like_columns,
    infer_layout,
)
from daskdep_storage.readers.tables.options import TableOptions
from daskdep_storage.readers.tables.raw_table import ProgressCallback, RawTable, choose_batch_rows
from daskdep_storage.readers.tables.rows import (
    COMMENT_MARK,
    Row,
    get_cell,
    is_comment,
    limit_columns,
)

MIN_HEAD_ROWS = 20
MAX_HEAD_CHARACTERS = 2**17
MAX_TYPED_ROWS = 50
ENCODINGS_BY_BYTE_ORDER_MARK = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNKNOWN_DECIMAL_MARK = "\x1e"
"""With a mark that never occurs, pandas leaves every cell that has a point or a comma as text."""
INEXACT_INTEGER = re.compile(r"0\d+|\d{16,}")
"""Digits that a number does not reproduce."""


def read_delimited(
    file: StoragePath, selection: str, options: TableOptions, report_progress: ProgressCallback
) -> RawTable:
    with _open_text(file, options.encoding) as (stream, _):
        lines = _read_head_lines(stream)
    delimiter = options.delimiter or infer_delimiter(lines, options.decimal)
    delimiter = DELIMITER_NAMES.get(delimiter, delimiter)
    try:
        head = [
            (list(map(cells.normalize_cell, row)), end) for row, end in iter_rows(lines, delimiter)
        ]
    except csv.Error as error:
        raise InputError(f"{error}. Check its quotes, or pass --delimiter.") from error
    layout = infer_layout([row for row, _ in head], is_transposed=options.transpose)
    skipped_line_count = head[layout.first_data_row - 1][1] if layout.first_data_row else 0
    data_rows = [row for row, _ in head[layout.first_data_row :] if any(row)]
    data_rows = [row for row in data_rows if not is_comment(row[0])] or data_rows
    text_columns, numbers = _inspect_columns(data_rows, layout, options)
    prefers_point = delimiter != ";"
    decimal = options.decimal or cells.choose_decimal_mark(
        cells.find_decimal_evidence(numbers, prefer_point=prefers_point)
    )

    def iter_batches() -> Iterator[pd.DataFrame]:
        file_size, column_count = file.fs.size(file.url), len(layout.column_names)
        with _open_text(file, options.encoding) as (stream, binary):
            for _ in range(skipped_line_count):
                stream.readline()
            data = _DataStream(stream, delimiter, column_count)
            for batch in _parse_rows(data, text_columns, decimal):
                report_progress(binary.tell() / file_size)
                yield batch

    return RawTable(layout, iter_batches(), selection, decimal, prefers_point)


@contextmanager
def _open_text(file: StoragePath, encoding: str) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """Yield the decompressed text, and the underlying file. A byte-order mark sets the encoding."""
    decompress = fsspec.compression.compr[fsspec.utils.infer_compression(file.url.lower())]
    with file.fs.open(file.url, "rb") as binary:
        content = io.BufferedReader(decompress(binary, mode="rb"))
        start, marks = content.peek(4), ENCODINGS_BY_BYTE_ORDER_MARK
        encoding = next((marks[mark] for mark in marks if start.startswith(mark)), encoding)
        with io.TextIOWrapper(content, encoding) as stream:
            yield stream, binary


def _read_head_lines(stream: IO[str]) -> list[str]:
    """Comment lines do not count toward the size of the head."""
    lines, row_count, character_count = [], 0, 0
    for line in itertools.islice(stream, 100 * MAX_HEAD_ROWS):
        lines.append(line)
        if not is_comment(line):
            row_count, character_count = row_count + 1, character_count + len(line)
        is_large = character_count > MAX_HEAD_CHARACTERS and row_count > MIN_HEAD_ROWS
        if is_large or row_count == MAX_HEAD_ROWS:
            break
    if any(2 * line.count("\0") >= len(line) - 1 > 1 for line in lines[:2]):
        raise UnicodeError("every second byte is zero, as in UTF-16")
    return lines


def _inspect_columns(
    rows: list[Row], layout: TableLayout, options: TableOptions
) -> tuple[set[int], list[str]]:
    """Return the columns that pandas must leave as text, and sample cells of the numeric ones."""
    text_columns, numbers = find_label_like_columns(layout, options.index), []
    for column in set(limit_columns(range(len(layout.column_names)))) - text_columns:
        texts = [get_cell(row, column) for row in rows]
        sample = texts[:: len(texts) // MAX_TYPED_ROWS + 1]
        if not cells.holds_numbers(sample) or any(map(INEXACT_INTEGER.fullmatch, texts)):
            text_columns.add(column)
        else:
            numbers += sample
    return text_columns, numbers


class _DataStream(io.TextIOBase):
    """The data rows of a text stream, without comment lines and trailing rows of delimiters."""

    def __init__(self, stream: IO[str], delimiter: str, column_count: int) -> None:
        self.stream, self.delimiter, self.column_count = stream, delimiter, column_count
        self.trailing_text = ""

    def read(self, size: int | None = -1) -> str:
        while lines := self.stream.read(size or -1) + self.stream.readline():
            text = re.sub(rf"\n({COMMENT_MARK}).*", self._replace_comment, f"\n{lines}")[1:]
            text = self.trailing_text + text
            content = text.rstrip(f"{self.delimiter} \n\x1a")
            self.trailing_text = text[len(content) :]
            if content:
                return content
        return ""

    def _replace_comment(self, match: re.Match[str]) -> str:
        """A full row with a label such as #12 is data."""
        row, _ = next(iter_rows([match[0][1:]], self.delimiter))
        has_label = len(row) == self.column_count and not re.fullmatch(r"\W+( .*)?", row[0])
        is_data = has_label and (re.fullmatch(r"#\d+", row[0]) or any(map(cells.is_number, row)))
        return match[0] if is_data else "\n"


def _parse_rows(
    stream: _DataStream, text_columns: set[int], decimal: str | None
) -> Iterator[pd.DataFrame]:
    columns, is_aligned = range(stream.column_count), stream.delimiter == WHITESPACE
    text_columns = text_columns | {columns[-1]} if is_aligned else text_columns
    markers = set(cells.MISSING_MARKERS)
    with pd.read_csv(
        stream,
        sep=r"\s+" if is_aligned else stream.delimiter,
        header=None,
        names=columns,
        index_col=False,
        dtype=dict.fromkeys(text_columns, object),
        na_values={column: {""} if column in text_columns else markers for column in columns},
        keep_default_na=False,
        decimal=decimal or UNKNOWN_DECIMAL_MARK,
        skipinitialspace=True,
        low_memory=False,
        chunksize=choose_batch_rows(len(columns)),
    ) as reader:
        while (batch := _read_next_batch(reader)) is not None:
            if is_aligned:
                _require_full_rows(batch)
            # A copy merges the columns into one block per dtype, which speeds up wide tables.
            yield batch.copy() if len(columns) > len(batch) else batch


def _read_next_batch(batches: Iterator[pd.DataFrame]) -> pd.DataFrame | None:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop extra cells.
        return next(batches, None)


def _require_full_rows(batch: pd.DataFrame) -> None:
    """Between spaces an empty cell is invisible, and would shift the cells that follow it."""
    for _, row in batch[batch.iloc[:, -1].isna()].iterrows():
        if any(map(cells.is_number, texts := list(map(str, row.dropna())))):
            raise InputError(
                f"the row {' '.join(texts[:5])!r} has {len(texts)} of {len(row)} cells. Between "
                "spaces, write a missing value as NA."
            )
