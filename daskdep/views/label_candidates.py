"""The columns of a view that could be its sample labels, in a form that views can compare."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.labels import format_label, has_dates, is_default_index, normalize_index
from daskdep_storage.readers.tables import Table, cells
from daskdep_storage.readers.tables.column_names import is_id_name, normalize_name
from daskdep_storage.readers.tables.id_values import has_id_values
from daskdep_storage.readers.tables.label_columns import (
    is_distinct,
    list_distinct_columns,
    list_inspected_columns,
)
from daskdep_storage.readers.tables.label_values import make_labels
from daskdep_storage.readers.tables.layout import MAX_HEAD_ROWS

MIN_OVERLAP = 0.5
MAX_INTEGER_CANDIDATES = 5
"""A table with more columns of distinct integers holds counts."""


@dataclass(frozen=True, eq=False)
class LabelCandidate:
    """One or more columns, or with no `columns` the index of an array or DataFrame."""

    columns: tuple[int, ...]
    labels: pd.Index
    is_default: bool
    """Whether these are the labels that the view has on its own."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(normalize_name, self.labels.names))

    @cached_property
    def keys(self) -> pd.Index:
        return make_comparable(self.labels)

    @property
    def has_dates(self) -> bool:
        return has_dates(self.labels)

    @property
    def is_integer(self) -> bool:
        return self.labels.dtype.kind in "iu"

    @property
    def is_counter(self) -> bool:
        """Whether the labels count the rows in order, from 0 or 1."""
        return self.is_integer and any(is_default_index(self.labels - base) for base in (0, 1))

    @property
    def is_row_number(self) -> bool:
        """Such labels may have been assigned when the table was written, or filtered since."""
        return self.is_counter or (self.is_integer and not self.names[0])

    @property
    def has_id_name(self) -> bool:
        return any(not name or is_id_name(name) for name in self.labels.names)

    def describe(self) -> str:
        names = [format_label(name) for name in self.labels.names if name]
        return " + ".join(names) or "its index"


def make_comparable(labels: pd.Index) -> pd.Index:
    """Return labels in which 7, "7" and "007" are equal, with any levels joined."""
    if isinstance(labels, pd.MultiIndex):
        levels = (make_comparable(labels.get_level_values(i)) for i in range(labels.nlevels))
        return normalize_index(pd.MultiIndex.from_arrays(list(levels)))
    labels = normalize_index(labels)
    if labels.dtype.kind == "f" and cells.holds_integers(labels.to_series()):
        return labels.fillna(-1).astype(np.int64)
    if labels.dtype == object and not has_dates(labels) and len(labels):
        with suppress(ValueError, TypeError, OverflowError):
            return labels.astype(np.int64)
    return labels


def find_partner_rows(left: pd.Index, right: pd.Index) -> np.ndarray:
    """Return for each of the comparable labels `left` its first row in `right`, or -1."""
    if {left.dtype.kind, right.dtype.kind} == {"i", "O"}:
        left, right = left.astype(str), right.astype(str)
    first_rows = np.flatnonzero(~right.duplicated())
    return np.append(first_rows, -1)[right[first_rows].get_indexer(left)]


def compute_overlap(left: pd.Index, right: pd.Index) -> float:
    """Return the fraction of the shorter one's distinct labels that the other has too."""
    shorter, longer = sorted([left.unique(), right.unique()], key=len)
    return float(np.mean(find_partner_rows(shorter, longer) >= 0))


@dataclass
class LabelSearch:
    """The candidates of one view. Each comparison with another view narrows them down."""

    name: str
    table: Table | None
    candidates: list[LabelCandidate]
    is_open: bool = False
    """Whether any of the table's columns may still become a candidate."""
    is_matched: bool = False
    identifier_columns: set[int] = field(default_factory=set)

    @classmethod
    def from_table(cls, name: str, table: Table, default_columns: tuple[int, ...]) -> LabelSearch:
        search = cls(name, table, [], is_open=table.index_columns is None)
        if default_columns:
            labels = make_labels(table, default_columns)
            search.candidates.append(LabelCandidate(default_columns, labels, True))
        if table.index is not None:
            search.candidates.append(LabelCandidate((), table.index, not default_columns))
        return search

    @property
    def chosen(self) -> LabelCandidate | None:
        """The best match so far, or else the default."""
        return next((each for each in self.candidates if self.is_matched or each.is_default), None)

    @cached_property
    def columns_by_name(self) -> dict[str, int]:
        """The columns that may be labels, by normalized name."""
        if self.table is None:
            return {}
        names = self.table.get_names(list_inspected_columns(self.table))
        return {key: column for column, name in names.items() if (key := normalize_name(name))}

    def add_distinct_columns(self) -> None:
        if self.table is None or not self.is_open:
            return
        table, columns = self.table, list_distinct_columns(self.table)
        integers = [column for column in columns if cells.holds_integers(table.values[column])]
        counts = integers[1:] if len(integers) > MAX_INTEGER_CANDIDATES else []
        for column in columns:
            values = table.values[column]
            is_measured = (
                values.dtype.kind == "f"
                and column not in integers
                and not values.is_monotonic_increasing
            )
            if not is_measured and (column not in counts or has_id_values(values)):
                self.add_candidate((column,))

    def add_counterparts(self, others: Iterable[LabelCandidate]) -> None:
        """Add the columns that have the names of another view's candidates, or their floats."""
        for other in others:
            if self.table and other.is_default and other.labels.dtype.kind == "f":
                head = self.table.values.iloc[:MAX_HEAD_ROWS][list(self.columns_by_name.values())]
                for column, values in head.select_dtypes("float").items():
                    if values.isin(other.labels).mean() > MIN_OVERLAP:
                        self.add_candidate((column,))
            columns = tuple(self.columns_by_name.get(name, -1) for name in other.names)
            if -1 not in columns:
                self.add_candidate(columns)

    def add_candidate(self, columns: tuple[int, ...]) -> None:
        if self.table and self.is_open and all(c.columns != columns for c in self.candidates):
            with suppress(InputError):  # Ambiguous dates matter only as the default labels.
                if is_distinct(labels := make_labels(self.table, columns)):
                    self.candidates.append(LabelCandidate(columns, labels, False))
