"""A table with typed columns, before it is split into labels, features and annotations."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells


@dataclass(frozen=True)
class Table:
    """Columns are identified by their numbers, because names may be missing or repeated."""

    values: pd.DataFrame
    """Its index holds the numbers of the rows that are not blank."""
    names: pd.Index
    rows: range
    """The numbers of all rows. In a table without labels, a blank row is a sample."""
    text: dict[int, pd.Series] = field(default_factory=dict)
    """The original cells of the columns that were parsed. As labels, 007 and NA are text."""
    index: pd.Index | None = None
    """Labels that are in no column: those of a DataFrame, or the header of a transposed file."""
    index_columns: tuple[int, ...] | None = None
    """The label columns, if an option or the file format declares them."""
    selected: Sequence[int] = ()
    """The features, if a selection names them."""
    excluded: Collection[int] = ()
    """The columns that other views select."""
    reserved: Collection[int] = ()
    """The features of an earlier fit, which cannot be labels."""
    feature_annotations: pd.DataFrame | None = None
    """The columns of a transposed file that describe its features, by column number."""
    has_header: bool = True
    is_typed: bool = False
    """Whether the source declares the dtypes, so that whole floats are measurements."""
    is_partial: bool = False
    """Whether it is a batch, whose ambiguous dates later rows may resolve."""
    notes: tuple[str, ...] = ()
    label_cache: dict[tuple[int, ...], pd.Index] = field(default_factory=dict, init=False)

    @cached_property
    def columns(self) -> list[int]:
        return self.values.columns.tolist()

    @cached_property
    def text_columns(self) -> list[int]:
        return [
            column
            for column, dtype in zip(self.columns, self.values.dtypes, strict=True)
            if dtype.kind not in "biuf" and cells.is_text_column(self.values[column])
        ]

    def get_names(self, columns: Collection[int]) -> dict[int, Hashable]:
        return dict(zip(columns, self.names[list(columns)], strict=True))

    def get_cells(self, column: int) -> pd.Series:
        """Return a column as it is written, if parsing may have changed its spelling."""
        if column not in self.text:
            return self.values[column]
        original, parsed = self.text[column], self.values[column]
        is_changed = parsed.isna() | (column not in self.text_columns)
        if not is_changed.any():
            return parsed
        is_changed &= original.notna()
        texts = original[is_changed].map(cells.normalize_cell).astype(object)
        return parsed.astype(object).mask(is_changed, texts.mask(texts == ""))

    def get_frame(self, columns: Sequence[int]) -> pd.DataFrame:
        """Return the columns under their names."""
        frame = self.values if columns == self.columns else self.values[list(columns)]
        return frame.set_axis(self.names[list(columns)], axis=1)

    def find_features(self, non_features: Collection[int], *, keeps_text: bool) -> list[int]:
        """Return the columns of the view. Text is excluded, unless nothing else remains."""
        if self.selected:
            return list(self.selected)
        unused, text_columns = {*non_features, *self.excluded}, set(self.text_columns)
        columns = [column for column in self.columns if column not in unused]
        columns = columns or [column for column in self.columns if column not in self.excluded]
        if not columns:
            raise InputError("no column remains for this view.")
        nested = {column for column in text_columns if cells.is_nested(self.values[column])}
        skipped = nested if keeps_text else text_columns
        remaining = [column for column in columns if column not in skipped]
        return remaining or [column for column in columns if column in nested] or columns


def expand_nested_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each column of lists or structs by one column for each element."""
    is_nested = [
        dtype.kind == "O" and cells.is_nested(frame.iloc[:, index])
        for index, dtype in enumerate(frame.dtypes)
    ]
    if not any(is_nested):
        return frame
    columns = zip(frame.items(), is_nested, strict=True)
    return pd.concat([_expand(column) if flag else column for (_, column), flag in columns], axis=1)


def _expand(column: pd.Series) -> pd.DataFrame:
    present = column.dropna()
    if len(set(map(len, present))) > 1:
        raise InputError(f"the lists in the column {column.name!r} differ in length.")
    elements = present.tolist() if isinstance(present.iloc[0], dict) else np.stack(present.tolist())
    expanded = pd.DataFrame(elements, present.index).reindex(column.index)
    return expanded.add_prefix(f"{column.name}.")
