"""Converts the row batches of a table to the variables that `ingest` stores."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.features import make_storable_coordinate
from daskdep.views.labels import make_coordinate, make_sample_coords, normalize_index
from daskdep.views.table_conversion import require_numeric_table
from daskdep_storage.ingestion import Batch
from daskdep_storage.readers.tables import LabeledTable, Table, cells
from daskdep_storage.readers.tables.column_names import is_time_name, normalize_name
from daskdep_storage.readers.tables.reading import report_read_errors
from daskdep_storage.readers.tables.table import expand_nested_columns


def make_unique_name(name: str, reserved_names: Container[str]) -> str:
    return f"{name}_values" if name in reserved_names else name


def _make_array_name(column: object) -> str:
    name = re.sub(r"\W+", "_", str(column)).strip("_") or "column"
    return make_unique_name(name, ("sample", "feature"))


def iter_table_batches(
    tables: Iterator[Table], source: str, name: str, class_names: list[str]
) -> Iterator[Batch]:
    """The first batch determines the roles of the columns. The labels are parsed after the last."""
    first = next(tables)
    with report_read_errors(source):
        roles = LabeledTable.infer(first)
        dim, coords = _make_coords(roles)
        features, class_columns = _split_columns(roles, class_names, {dim, *coords})
    attrs = {"coordinates": " ".join([*class_columns, *(key for key in coords if key != dim)])}
    array_name = make_unique_name(name, ["sample", "feature", dim, *coords, *class_columns])
    label_batches = []
    for table in chain([first], tables):
        labeled = replace(roles, table=table)
        values = expand_nested_columns(labeled.get_columns(features))
        if table is first:
            yield {"feature": make_coordinate("feature", normalize_index(values.columns))}
        label_batches.append(_get_label_cells(labeled))
        _require_numbers(source, values, label_batches[-1])
        batch = {
            key: xr.Variable(dim, _convert_to_strings(labeled.get_columns([column]).iloc[:, 0]))
            for key, column in class_columns.items()
        }
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        yield batch | {array_name: xr.Variable((dim, "feature"), numbers, attrs)}
    with report_read_errors(source):
        _, coords = _make_coords(replace(roles, table=_join_labels(first, label_batches)), dim)
    yield coords


def _make_coords(table: LabeledTable, dim: str | None = None) -> tuple[str, dict[str, xr.Variable]]:
    """Return the sample dimension and its coordinates."""
    if (index := table.make_index()) is None:
        return "sample", {}
    dim = dim or ("time" if index.name == "time" else "sample")
    if index.nlevels > 1:
        index = index.set_names([name and _make_array_name(name) for name in index.names])
    elif index.dtype == object:
        index = index.fillna("")
    coords = make_sample_coords(dim, index)
    return dim, {key: make_storable_coordinate(key, values) for key, values in coords.items()}


def _split_columns(
    roles: LabeledTable, class_names: list[str], reserved_names: set[str]
) -> tuple[list[int], dict[str, int]]:
    """Return the features, and by array name the columns that are stored as separate inputs."""
    table = roles.table
    names = table.get_names(
        [*roles.feature_columns, *([] if table.selected else roles.other_columns)]
    )
    if unknown := set(class_names) - set(names.values()):
        raise InputError(f"it has no column {min(unknown)!r}.")
    text = {column for column in table.text_columns if not cells.is_nested(table.values[column])}
    features = [c for c in roles.feature_columns if c not in text and names[c] not in class_names]
    if not features:
        raise InputError("it has no numeric column; use it as an input without ingesting.")
    separate = [
        column
        for column in sorted(names.keys() - set(features))
        if normalize_name(names[column]) and not cells.is_nested(table.values[column])
    ]
    columns = {make_unique_name(_make_array_name(names[c]), reserved_names): c for c in separate}
    if len(columns) < len(separate):
        raise InputError("two of its text columns have the same name.")
    return features, columns


def _get_label_cells(labeled: LabeledTable) -> pd.DataFrame:
    table = labeled.table

    def get_cells(column: int) -> pd.Series:
        values = table.values[column]
        has_fractions = values.dtype.kind == "f" and not cells.holds_integers(values)
        return (
            values
            if has_fractions and is_time_name(table.names[column])
            else table.get_cells(column)
        )

    return pd.DataFrame({column: get_cells(column) for column in labeled.label_columns})


def _join_labels(first: Table, batches: list[pd.DataFrame]) -> Table:
    """Return the label columns of the whole table."""
    if batches[0].empty:
        return first
    frame = pd.concat(batches)
    unparsed = set(frame.columns[frame.dtypes == "O"]) - set(first.text_columns)
    text = {column: frame[column] for column in unparsed}
    for column, texts in text.items():
        frame[column] = cells.parse_column(texts, ".")
    return replace(first, values=frame, text=text, is_partial=False)


def _require_numbers(source: str, values: pd.DataFrame, labels: pd.DataFrame) -> None:
    """The error names the sample by its label."""
    require_numeric_table(source, values.set_axis(labels.iloc[:, 0]) if labels.size else values)


def _convert_to_strings(column: pd.Series) -> np.ndarray:
    """Missing values become "". An integer gives the same string if its batch has dtype float."""
    if column.dtype.kind == "f":
        column = column.map("{:.15g}".format, na_action="ignore")
    return column.astype(object).map(str, na_action="ignore").fillna("").to_numpy(object)
