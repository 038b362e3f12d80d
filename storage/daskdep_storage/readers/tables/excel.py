"""Reads one sheet of a workbook."""

import datetime
from typing import TYPE_CHECKING

import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.optional import import_optional
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.layout import MAX_HEAD_ROWS, infer_layout
from daskdep_storage.readers.tables.options import TableOptions
from daskdep_storage.readers.tables.raw_table import ProgressCallback, RawTable

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

MAX_NOTE_LINES = 10


def read_excel(
    file: StoragePath, selection: str, options: TableOptions, report_progress: ProgressCallback
) -> RawTable:
    """Read one sheet, whose name may be the first part of `selection`."""
    sheet, column_selection = _load_sheet(file, selection)
    rows = [list(map(_convert_cell, row)) for row in sheet]
    while rows and all(cell is None for cell in rows[-1]):
        rows.pop()
    head = [list(map(cells.normalize_cell, row)) for row in rows[:MAX_HEAD_ROWS]]
    layout = infer_layout(head, is_transposed=options.transpose)
    batch = pd.DataFrame(rows[layout.first_data_row :], dtype=object).infer_objects()
    return RawTable(layout, iter([batch]), column_selection, options.decimal)


def _load_sheet(file: StoragePath, selection: str) -> tuple[list[list[object]], str]:
    """Return the rows of the selected sheet or the only table, and the rest of `selection`."""
    calamine = import_optional("python_calamine", "python-calamine", "Reading Excel files")
    try:
        with file.fs.open(file.url, "rb") as binary:
            workbook = calamine.CalamineWorkbook.from_filelike(binary)
        sheet_names = workbook.sheet_names
        prefix, _, remainder = selection.partition("/")
        if prefix in sheet_names:
            sheet_names, selection = [prefix], remainder
        has_merged_cells = not file.name.lower().endswith(".ods")
        sheets = {
            name: rows
            for name in sheet_names
            if (rows := _read_rows(workbook, name, has_merged_cells))
        }
    except calamine.CalamineError as error:
        raise InputError(f"it is not a readable workbook: {error}") from error
    sheets = {name: rows for name, rows in sheets.items() if not _holds_notes(rows)} or sheets
    if len(sheets) != 1:
        raise InputError(
            f"it has {len(sheets)} non-empty sheets. Append one to the path: {', '.join(sheets)}."
        )
    return next(iter(sheets.values())), selection


def _holds_notes(rows: list[list[object]]) -> bool:
    """Return whether a sheet is a few lines of text."""
    is_short = len(rows) <= MAX_NOTE_LINES and len(rows[0]) == 1
    return is_short and all(isinstance(row[0], str) for row in rows)


def _read_rows(workbook: CalamineWorkbook, name: str, has_merged_cells: bool) -> list[list[object]]:
    """A cell that is merged downward, as in a multi-level index, belongs to each of its rows."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    rows: list[list[object]] = [list(row) for row in sheet.to_python()]
    top, left = sheet.start or (0, 0)
    ranges = sheet.merged_cell_ranges if has_merged_cells else None
    for (first_row, column), (last_row, _) in ranges or ():
        merged = rows[first_row - top : last_row - top + 1] if first_row >= top else []
        for row in merged if merged and 0 <= column - left < len(merged[0]) else ():
            row[column - left] = merged[0][column - left]
    return rows


def _convert_cell(cell: object) -> object:
    """Excel stores integers as floats. Dates and times become text in ISO 8601."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < cells.MAX_EXACT_INTEGER:
        return int(cell)
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return None if cell == "" else cell
