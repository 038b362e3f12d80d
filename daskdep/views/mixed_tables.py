"""Tables that mix numbers and classes. Each class becomes an indicator named `column=class`."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.classes import encode_labels, encode_one_hot, find_classes
from daskdep.views.dataset import ViewMetadata
from daskdep.views.labels import format_label, normalize_index
from daskdep.views.options import InputOptions, ViewSpec
from daskdep_storage.arrays import TEXT_COLUMNS

NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "boolean", "empty")


def encode_class_columns(
    name: str, table: pd.DataFrame, fitted: ViewMetadata | None
) -> pd.DataFrame:
    """Replace the class columns by indicators, which with `fitted` are those of an earlier fit.

    A file's text columns that hold no classes, such as names or dates, are excluded.
    """
    parts, excluded, is_encoded = [], [], False
    for label, column in table.items():
        classes = _get_fitted_classes(label, fitted) if fitted else None
        is_optional = label in table.attrs.get(TEXT_COLUMNS, ())
        if fitted is None and _holds_classes(column):
            try:
                classes = _find_column_classes(name, column)
            except InputError:
                if not is_optional or 2 * column.nunique() <= len(column):
                    raise
        if classes is not None:
            parts.append(_make_indicators(name, column, classes))
            is_encoded = True
        elif is_optional:
            excluded.append(label)
        else:
            parts.append(column)
    if not (is_encoded or excluded):
        return table
    is_single_column = len(parts) == 1 and fitted is None
    encoded = table.drop(columns=excluded) if is_single_column else pd.concat(parts, axis=1)
    encoded.attrs = dict(table.attrs) | {TEXT_COLUMNS: tuple(excluded)}
    return encoded


def _holds_classes(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    return column.dtype.kind == "O" and pd.api.types.infer_dtype(column) not in NUMERIC_KINDS


def _convert_to_strings(column: pd.Series) -> np.ndarray:
    return column.astype(object).map(str, na_action="ignore").to_numpy(object)


def _format_column(name: str, column: pd.Series) -> str:
    return f"Column {format_label(column.name)} of {name}"


def _find_column_classes(name: str, column: pd.Series) -> pd.Index | None:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return normalize_index(_convert_to_strings(column.dropna().drop_duplicates())).sort_values()
    spec = ViewSpec(_format_column(name, column))
    return find_classes(_convert_to_strings(column), spec, InputOptions.model_construct())


def _get_fitted_classes(label: Hashable, fitted: ViewMetadata) -> pd.Index | None:
    """Return the classes of a column that occurred in the fit, or None if it held no classes."""
    features, prefix = fitted.features, f"{label}="
    names = features.get_index(features.dims[0]) if len(features.dims) == 1 else None
    if names is None or label in names:
        return None
    present = map(str, names[fitted.input_means > 0])
    classes = [name.removeprefix(prefix) for name in present if name.startswith(prefix)]
    return normalize_index(classes) if classes else None


def _make_indicators(name: str, column: pd.Series, classes: pd.Index) -> pd.DataFrame:
    codes = encode_labels(_format_column(name, column), _convert_to_strings(column), classes)
    labels = [f"{column.name}={label}" for label in classes]
    return pd.DataFrame(encode_one_hot(codes, len(classes)), column.index, labels)
