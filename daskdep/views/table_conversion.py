"""Converts pandas objects, which include table files, to a `LabeledArray`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.labels import (
    format_label,
    has_dates,
    make_coordinate,
    make_sample_coords,
    normalize_index,
)
from daskdep.views.mixed_tables import NUMERIC_KINDS, encode_class_columns
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.table_options import PER_VIEW_OPTIONS, get_view_option
from daskdep_storage.arrays import HAS_DEFAULT_INDEX, TEXT_COLUMNS, LabeledArray

if TYPE_CHECKING:
    from daskdep_storage.readers.tables import TableOptions


def make_table_options(name: str, options: InputOptions) -> TableOptions:
    """Return the options for reading the view `name` from a table file."""
    from daskdep_storage.readers.tables import TableOptions

    transpose = options.transpose
    is_transposed = name in transpose if isinstance(transpose, list) else transpose
    given = {option: get_view_option(options, option, name) for option in PER_VIEW_OPTIONS}
    return TableOptions(
        given["index"],
        is_transposed,
        given["decimal"],
        given["encoding"] or "utf-8",
        given["delimiter"],
    )


def convert_label_table(name: str, table: pd.DataFrame, options: InputOptions) -> LabeledArray:
    first = convert_pandas(name, table.iloc[:, :1], options)
    coords = {dim: values for dim, values in first.coords.items() if dim == first.dims[0]}
    return LabeledArray(table.to_numpy(object), first.dims, coords)


def prepare_table(spec: ViewSpec, table: pd.DataFrame, fitted: ViewMetadata | None) -> pd.DataFrame:
    if fitted is not None and fitted.classes is not None:
        return table
    if spec.allows_class_columns and (table.shape[1] > 1 or fitted is not None):
        table = encode_class_columns(spec.name, table, fitted)
    if fitted is None or fitted.steps.steps:  # Steps such as clr need all columns.
        return table
    columns = _get_used_feature_labels(fitted)
    return table if columns is None else _select_columns(table, columns)


def _get_used_feature_labels(fitted: ViewMetadata) -> pd.Index | None:
    """Return the labels of the features in use, if they are unique and on one dimension."""
    if len(fitted.features.dims) != 1:
        return None
    labels = fitted.features.get_index(fitted.features.dims[0])
    return None if labels is None or not labels.is_unique else labels[fitted.used_indices]


def _select_columns(table: pd.DataFrame, columns: pd.Index) -> pd.DataFrame:
    return table.loc[:, table.columns.isin(columns)] if columns.isin(table.columns).all() else table


def convert_pandas(
    name: str, view: pd.DataFrame | pd.Series, options: InputOptions
) -> LabeledArray:
    """The rows are the samples, unless the columns hold dates or are named sample or time."""
    sample_dim = options.sample_dim
    sample_dims = ["time", *(sample_dim if isinstance(sample_dim, list) else [sample_dim])]
    is_named = view.index.name is not None and view.index.name in sample_dims
    row_dim = str(view.index.name) if is_named else "sample"
    if isinstance(view, pd.Series):
        coords = make_sample_coords(row_dim, view.index)
        return LabeledArray(get_column_values(view), (row_dim,), coords)
    columns, column_dim = normalize_index(view.columns), str(view.columns.name or "feature")
    if has_sample_columns(view):
        row_dim = str(view.index.name or "row")
    if column_dim == row_dim:
        column_dim += "_in"
    coords = {
        **make_sample_coords(row_dim, view.index),
        column_dim: make_coordinate(column_dim, columns),
    }
    if view.attrs.get(HAS_DEFAULT_INDEX):
        del coords[row_dim]
    text_columns = view.attrs.get(TEXT_COLUMNS, ())
    return LabeledArray(_get_table_values(name, view), (row_dim, column_dim), coords, text_columns)


def has_sample_columns(table: pd.DataFrame) -> bool:
    is_marked = has_dates(normalize_index(table.columns)) or table.columns.name in (
        "sample",
        "time",
    )
    return is_marked and not has_dates(normalize_index(table.index))


def get_column_values(column: pd.Series) -> np.ndarray:
    """Categories become strings, so that numeric categories are still read as class labels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.astype(object).map(str, na_action="ignore").to_numpy(object)
    if column.dtype.kind in "iuf" and not isinstance(column.dtype, np.dtype):
        return column.to_numpy(np.float64 if column.dtype.kind == "f" else object, na_value=np.nan)
    return column.to_numpy()


def _get_table_values(name: str, table: pd.DataFrame) -> np.ndarray:
    if table.shape[1] == 1:
        return get_column_values(table.iloc[:, 0])[:, None]
    dtypes = set(table.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biuf":
        return table.to_numpy()
    require_numeric_table(name, table)
    return table.to_numpy(np.float64, na_value=np.nan)


def require_numeric_table(name: str, table: pd.DataFrame) -> None:
    """Raise an `InputError` that names the first non-numeric cell, if there is one."""
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biuf":
            _require_numeric_column(name, table.iloc[:, index])


def _require_numeric_column(name: str, column: pd.Series) -> None:
    values = column.dropna()
    kind = pd.api.types.infer_dtype(values)
    if len(values) and kind not in NUMERIC_KINDS:
        non_numeric = values[pd.to_numeric(values.astype(str), errors="coerce").isna()]
        examples = non_numeric if len(non_numeric) else values
        raise InputError(
            f"Column {format_label(column.name)} of {name} is not numeric: it holds "
            f"{format_label(examples.iloc[0])} for sample {format_label(examples.index[0])}. "
            "Correct or remove the column, or pass it as a separate view if it holds class labels."
        )
