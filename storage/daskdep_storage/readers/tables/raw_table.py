"""What the reader of each file format returns."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from daskdep_storage.readers.tables.layout import TableLayout

MAX_BATCH_CELLS = 2**21
MIN_BATCH_ROWS = 100

type ProgressCallback = Callable[[float], None]
"""Receives the fraction of the file that has been read."""


class RawTable(NamedTuple):
    layout: TableLayout
    batches: Iterator[pd.DataFrame]
    """Their columns are numbered. Those of dtype object are still to be parsed."""
    column_selection: str
    """The selection without any sheet name."""
    decimal: str | None = None
    """None if the batches must decide it."""
    prefers_point: bool = True
    """Whether 1.234 has a decimal point, unless another cell contradicts it."""
    index_columns: tuple[int, ...] | None = None
    """The sample labels, if the format declares them."""
    has_notes: bool = True
    """Whether the format allows rows that are no data, such as footnotes."""


def choose_batch_rows(column_count: int) -> int:
    return max(MAX_BATCH_CELLS // column_count, MIN_BATCH_ROWS)
