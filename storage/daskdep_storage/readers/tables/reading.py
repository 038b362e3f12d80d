"""Reads a table in any supported format, as a whole or in batches of rows."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import find_columns
from daskdep_storage.readers.tables.delimited import read_delimited
from daskdep_storage.readers.tables.excel import read_excel
from daskdep_storage.readers.tables.layout import NO_DATA_MESSAGE, find_label_like_columns
from daskdep_storage.readers.tables.options import LEVEL_SEPARATOR, NO_INDEX, TableOptions
from daskdep_storage.readers.tables.parquet import read_parquet
from daskdep_storage.readers.tables.raw_table import ProgressCallback, RawTable
from daskdep_storage.readers.tables.row_filters import TotalsCheck, drop_non_data_rows
from daskdep_storage.readers.tables.table import Table
from daskdep_storage.readers.tables.transposition import transpose_table

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".gct", ".raw", ".traw", ".eigenvec")
READERS_BY_SUFFIX = {
    **{
        suffix + compression: read_delimited
        for suffix in TEXT_SUFFIXES
        for compression in ("", ".gz", ".bz2", ".xz", ".zip")
    },
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_excel),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
}
SUFFIXES = tuple(READERS_BY_SUFFIX)
MAX_IN_MEMORY_CELLS = 2**28
"""2 GiB of float64."""
MAX_UNSELECTED_COLUMNS = 32
"""With a selection, this many first columns and all text columns are kept as possible labels."""
MAX_UNDECIDED_BATCHES = 8
"""The number of batches that are buffered until a cell decides the decimal mark."""


def load_table(file: StoragePath, selection: str, options: TableOptions) -> Table:
    """Return the whole table. `selection` names its features, separated by commas."""
    with report_read_errors(file.url):
        raw = _open_raw_table(file, selection, options, lambda fraction: None)
        columns, batches, cell_count, decimal = None, [], 0, "."
        for batch, decimal in _iter_raw_batches(raw, options):  # noqa: B007
            columns = columns or _find_needed_columns(raw, batch, options)
            batches.append(batch if len(columns) == batch.shape[1] else batch[columns])
            cell_count += batches[-1].size
            if cell_count > MAX_IN_MEMORY_CELLS:
                raise InputError(
                    f"it exceeds the limit of {MAX_IN_MEMORY_CELLS:,} cells for a table in "
                    "memory. Convert it to Zarr with `daskdep ingest`."
                )
        table = _parse_batch(raw, _concatenate(batches), decimal, options)
        if table.values.empty:
            raise InputError(NO_DATA_MESSAGE)
        table = _drop_columns(table, _find_empty_columns(table))
        totals = TotalsCheck()
        totals.add(table)
        totals.require_no_summary_row()
        return transpose_table(table, decimal) if options.transpose else table


def _concatenate(batches: list[pd.DataFrame]) -> pd.DataFrame:
    """A categorical column stays one, even if its categories differ between the batches."""
    if len(batches) == 1:
        return batches[0]
    frame, categorical = pd.concat(batches), batches[0].dtypes == "category"
    return frame.astype(dict.fromkeys(frame.columns[categorical], "category"))


def iter_tables(
    file: StoragePath, selection: str, options: TableOptions, report_progress: ProgressCallback
) -> Iterator[Table]:
    """Yield the table in batches of rows, or at once if it is transposed."""
    if options.transpose:
        yield load_table(file, selection, options)
        return
    with report_read_errors(file.url):
        raw, totals = _open_raw_table(file, selection, options, report_progress), TotalsCheck()
        empty_columns = None
        for batch, decimal in _iter_raw_batches(raw, options):
            table = replace(_parse_batch(raw, batch, decimal, options), is_partial=True)
            empty_columns = _find_empty_columns(table) if empty_columns is None else empty_columns
            if table.values[empty_columns].notna().any(axis=None):
                raise InputError("a column without a name has values only in later rows. Name it.")
            totals.add(table := _drop_columns(table, empty_columns))
            yield table
        totals.require_no_summary_row()


@contextmanager
def report_read_errors(source: str) -> Iterator[None]:
    """Convert parsing errors to an `InputError` that names `source`."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {source}: decoding failed ({error}). Save it as UTF-8, or pass "
            "--encoding, such as cp1252 or utf-16-le."
        ) from None
    except (
        *(ValueError, LookupError, EOFError, OSError),
        *(zlib.error, zipfile.BadZipFile, pd.errors.ParserWarning),
    ) as error:
        raise InputError(f"Cannot read {source}: {str(error).strip()}") from error


def _open_raw_table(
    file: StoragePath, selection: str, options: TableOptions, report_progress: ProgressCallback
) -> RawTable:
    name = file.name.lower()
    readers = (reader for suffix, reader in READERS_BY_SUFFIX.items() if name.endswith(suffix))
    read = next(readers, read_parquet)  # Only a Parquet directory may have no suffix.
    raw = read(file, selection, options, report_progress)
    if options.index is None:
        return raw
    names, index = dict(enumerate(raw.layout.column_names)), options.index
    columns = [] if index == NO_INDEX else find_columns(names, index, LEVEL_SEPARATOR)
    return raw._replace(index_columns=tuple(columns))


def _iter_raw_batches(raw: RawTable, options: TableOptions) -> Iterator[tuple[pd.DataFrame, str]]:
    """Yield batches with consecutive row numbers, each once its decimal mark is known."""
    decimal, row_count = raw.decimal, 0
    label_columns = find_label_like_columns(raw.layout, options.index)
    examples: dict[str | None, str] = {}
    pending: list[pd.DataFrame] = []
    for batch in raw.batches:
        batch = drop_non_data_rows(batch, raw.layout) if raw.has_notes else batch
        if len(batch):
            pending.append(batch.set_axis(range(row_count, row_count := row_count + len(batch))))
        if decimal is None:
            texts = _iter_separated_numbers(batch, label_columns)
            examples |= cells.find_decimal_evidence(texts, prefer_point=raw.prefers_point)
            decimal = cells.choose_decimal_mark(examples)
        if decimal or not examples:
            yield from ((batch, decimal or ".") for batch in pending)
            pending = []
        elif len(pending) > MAX_UNDECIDED_BATCHES:
            break
    if pending:
        raise InputError(
            f"the separator in {examples[None]} may be a decimal mark or a thousands separator. "
            "Pass --decimal . or --decimal ,"
        )
    if not row_count:
        raise InputError(NO_DATA_MESSAGE)


def _iter_separated_numbers(batch: pd.DataFrame, label_columns: set[int]) -> Iterator[str]:
    """Yield cells with a point or a comma from the numeric columns that are still text."""
    for column in set(_list_unparsed_columns(batch)) - label_columns:
        if cells.holds_numbers(cells.sample_cells(batch[column])):
            texts = (cell.strip() for cell in batch[column].unique() if isinstance(cell, str))
            yield from (text for text in texts if re.search("[.,]", text))


def _list_unparsed_columns(batch: pd.DataFrame) -> list[int]:
    return [
        column
        for column, dtype in batch.dtypes.items()
        if (dtype == np.dtype(object) or isinstance(dtype, pd.StringDtype))
        and not cells.is_nested(batch[column])
    ]


def _find_needed_columns(raw: RawTable, batch: pd.DataFrame, options: TableOptions) -> list[int]:
    selected = find_columns(dict(enumerate(raw.layout.column_names)), raw.column_selection, ",")
    if not selected:
        return batch.columns.tolist()
    labels = {*find_label_like_columns(raw.layout, options.index), *(raw.index_columns or ())}
    text_columns = (column for column, dtype in batch.dtypes.items() if dtype.kind not in "biuf")
    return sorted({*selected, *labels, *text_columns, *batch.columns[:MAX_UNSELECTED_COLUMNS]})


def _parse_batch(raw: RawTable, batch: pd.DataFrame, decimal: str, options: TableOptions) -> Table:
    rows, names = range(batch.index[0], batch.index[-1] + 1), raw.layout.column_names
    text = {column: batch[column] for column in _list_unparsed_columns(batch)}
    is_blank, batch = batch.iloc[:, 0].isna(), batch.copy(deep=False)
    for column, texts in text.items():
        batch[column] = cells.parse_column(texts, decimal)
    if is_blank.any():
        blank_rows = batch.index[is_blank][batch[is_blank].isna().all(axis=1)]
        batch, text = batch.drop(blank_rows), {key: text[key].drop(blank_rows) for key in text}
    excluded: set[int] = set()
    for selection in options.excluded_selections:
        # The other view reports an invalid selection itself, or selects from another sheet.
        with suppress(InputError):
            excluded.update(find_columns(dict(enumerate(names)), selection, ","))
    return Table(
        batch,
        pd.Index(names, dtype=object),
        rows,
        text,
        index_columns=raw.index_columns,
        selected=find_columns(dict(enumerate(names)), raw.column_selection, ","),
        excluded=excluded,
        has_header=raw.layout.has_header,
        notes=raw.layout.notes,
    )


def _find_empty_columns(table: Table) -> list[int]:
    """Return the columns that have neither a name nor values."""
    names = table.get_names(table.columns)
    unnamed = [column for column, name in names.items() if not (table.has_header and name)]
    return [column for column, count in table.values[unnamed].count().items() if not count]


def _drop_columns(table: Table, columns: list[int]) -> Table:
    return replace(table, values=table.values.drop(columns=columns)) if columns else table
