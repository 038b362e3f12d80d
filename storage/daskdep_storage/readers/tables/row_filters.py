"""Finds the rows of a table that are no samples: footnotes, repeated headers and totals."""

import re

import numpy as np
import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.layout import TableLayout
from daskdep_storage.readers.tables.rows import limit_columns
from daskdep_storage.readers.tables.table import Table

MIN_ROWS_FOR_TOTALS_CHECK = 4
SUMMARY_ROW_LABEL = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)


def drop_non_data_rows(batch: pd.DataFrame, layout: TableLayout) -> pd.DataFrame:
    """Drop each repetition of the header, and each note that has only a first cell."""
    if batch.shape[1] < 2 or (first := batch.iloc[:, 0]).dtype.kind != "O":
        return batch
    dropped = [
        row
        for row in batch.index[first.isin(layout.column_names[:1])]
        if list(map(cells.normalize_cell, batch.loc[row].fillna(""))) == layout.column_names
    ]
    if (is_sparse := batch.iloc[:, 1].isna()).any():
        is_sparse &= first.notna()
        lone_cells = first[is_sparse][batch[is_sparse].iloc[:, 1:].isna().all(axis=1)]
        patterns = set(map(cells.mask_digits, cells.sample_cells(first.drop(lone_cells.index))))
        texts = lone_cells.map(cells.normalize_cell)
        dropped += [row for row, text in texts.items() if _is_note(text, patterns)]
    return batch.drop(dropped) if dropped else batch


def _is_note(text: str, label_patterns: set[str]) -> bool:
    """A label like the others, or any word among words, is a sample whose values are missing."""
    if not cells.is_text(text) or cells.mask_digits(text) in label_patterns:
        return False
    has_free_labels = len(label_patterns) > 3
    return not (has_free_labels and re.fullmatch(r"[\w.-]+", text))


class TotalsCheck:
    """Accumulates the column sums of a table's batches, and keeps its last row."""

    def __init__(self) -> None:
        self.sums, self.last_row = pd.Series(dtype=float), pd.Series(dtype=float)
        self.last_texts: list[object] = []
        self.row_count = 0

    def add(self, table: Table) -> None:
        if len(table.values):
            outer = table.values[limit_columns(table.columns)]
            numbers = outer.select_dtypes("number", "timedelta").astype(float)
            self.sums = self.sums.add(numbers.sum(), fill_value=0)
            self.last_row, self.last_texts = numbers.iloc[-1].dropna(), outer.iloc[-1, :2].tolist()
            self.row_count += len(numbers)

    def require_no_summary_row(self) -> None:
        """Raise `InputError` if the last row is named like a total, or is the sum of the others."""
        label = next((str(cell) for cell in self.last_texts if pd.notna(cell)), "")
        if len(self.last_texts) > 1 and SUMMARY_ROW_LABEL.fullmatch(label):
            raise InputError(f"its row {label!r} is a summary row, not a sample. Remove it.")
        totals = self.last_row[self.last_row != 0]
        is_sum = np.allclose(self.sums[totals.index] - totals, totals, rtol=1e-4)
        if len(totals) > 1 and self.row_count >= MIN_ROWS_FOR_TOTALS_CHECK and is_sum:
            raise InputError("its last row holds the column totals, not a sample. Remove it.")
