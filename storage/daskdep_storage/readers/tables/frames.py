"""Assigns a role to each column of a table, and builds the DataFrame of a view."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from daskdep_storage.arrays import HAS_DEFAULT_INDEX, TEXT_COLUMNS
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import is_time_name, normalize_name
from daskdep_storage.readers.tables.label_columns import (
    find_identifier_columns,
    infer_label_columns,
    require_no_possible_labels,
)
from daskdep_storage.readers.tables.label_values import make_labels
from daskdep_storage.readers.tables.options import TableOptions
from daskdep_storage.readers.tables.reading import load_table, report_read_errors
from daskdep_storage.readers.tables.table import Table, expand_nested_columns


@dataclass(frozen=True)
class LabeledTable:
    """A table whose label columns are known."""

    table: Table
    label_columns: tuple[int, ...]
    identifier_columns: Collection[int]
    """Other columns that identify the rows, and are therefore no features."""
    keeps_text: bool = False

    @classmethod
    def infer(cls, table: Table, *, keeps_text: bool = False) -> LabeledTable:
        """Find the labels without comparing the table with another view."""
        columns = infer_label_columns(table, allows_levels=not keeps_text)
        if not columns and table.index is None:
            require_no_possible_labels(table)
        return cls(table, columns, find_identifier_columns(table, columns), keeps_text)

    @cached_property
    def feature_columns(self) -> list[int]:
        non_features = {*self.label_columns, *self.identifier_columns}
        return self.table.find_features(non_features, keeps_text=self.keeps_text)

    @cached_property
    def other_columns(self) -> list[int]:
        """The columns that are neither labels nor features."""
        used = {*self.feature_columns, *self.label_columns}
        return [column for column in self.table.columns if column not in used]

    @property
    def has_labels(self) -> bool:
        return bool(self.label_columns) or self.table.index is not None

    def make_index(self) -> pd.Index | None:
        """Numbers under a name such as `time (s)` are named time, which makes a time series."""
        if not self.label_columns:
            return self.table.index
        labels = make_labels(self.table, self.label_columns)
        if normalize_name(labels.name) == "year":
            return labels.rename("year")
        is_time = labels.dtype.kind == "m" or (
            labels.dtype.kind in "iuf" and is_time_name(labels.name)
        )
        return labels.rename("time") if is_time else labels

    def get_columns(self, columns: list[int]) -> pd.DataFrame:
        """Return one row per sample."""
        frame = self.table.get_frame(columns)
        is_complete = self.has_labels or len(frame) == len(self.table.rows)
        return frame if is_complete else frame.reindex(self.table.rows)

    def make_annotations(self) -> pd.DataFrame:
        """Return the columns that are no features, for selecting samples by them."""
        columns = [*self.label_columns, *self.other_columns]
        flat = [column for column in columns if not cells.is_nested(self.table.values[column])]
        frame = self.get_columns(flat).reset_index(drop=True)
        if len(self.label_columns) == 1:
            frame.isetitem(0, make_labels(self.table, self.label_columns))
        return frame.loc[:, ~frame.columns.duplicated()]

    def make_frame(self) -> pd.DataFrame:
        """Return the features, indexed by the labels."""
        table, index = self.table, self.make_index()
        frame = expand_nested_columns(self.get_columns(self.feature_columns))
        frame = frame.reset_index(drop=True) if index is None else frame.set_axis(index)
        text = set(table.text_columns) - {*self.label_columns, *table.excluded}
        if not self.keeps_text or text.issuperset(self.feature_columns):
            text -= set(self.feature_columns)
        text_names = () if table.selected else tuple(table.names[sorted(text)])
        frame.attrs = {HAS_DEFAULT_INDEX: index is None, TEXT_COLUMNS: text_names}
        return frame


def convert_integer_column(frame: pd.DataFrame) -> pd.DataFrame:
    """A file's only column may hold class labels, even if they are written as 1.0 or missing."""
    is_float = frame.shape[1] == 1 and frame.dtypes.iloc[0].kind == "f"
    return frame.astype("Int64") if is_float and cells.holds_integers(frame.iloc[:, 0]) else frame


def read_table(file: StoragePath, selection: str, options: TableOptions) -> pd.DataFrame:
    """Return the features of a table, or the columns that the comma-separated `selection` names."""
    table = load_table(file, selection, options)
    with report_read_errors(file.url):
        labeled = LabeledTable.infer(table, keeps_text=options.keeps_text)
        return convert_integer_column(labeled.make_frame())
