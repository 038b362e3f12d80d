"""Opens all inputs of a call, and applies the rules for table files that compare views."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from daskdep.views.dataset import FittedViews
from daskdep.views.opening import is_location, open_view
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.table_views import load_table_view, open_table_views
from daskdep_storage.arrays import LabeledArray


def open_arrays(
    inputs: Mapping[ViewSpec, object],
    options: InputOptions,
    fitted: FittedViews | None,
    *,
    keeps_labels_stored: bool = False,
) -> dict[str, LabeledArray]:
    """Labels can stay stored only if no table needs them, and the views have equal lengths."""
    tables, arrays = {}, {}
    for spec, value in inputs.items():
        own_fit = fitted[spec.name] if fitted else None
        if isinstance(value, pd.DataFrame) or is_location(value):
            tables[spec.name] = load_table_view(spec, inputs, options, own_fit)
        if tables.get(spec.name) is None:
            arrays[spec.name] = open_view(
                spec.name, value, options, spec=spec, fitted=own_fit, keeps_labels_stored=True
            )
    if keeps_labels_stored and len(arrays) == len(inputs) and _have_equal_lengths(arrays):
        return arrays
    arrays = {name: array.load_coords() for name, array in arrays.items()}
    if views := {name: view for name, view in tables.items() if view is not None}:
        arrays |= open_table_views(views, arrays, options, fitted)
    arrays = {spec.name: arrays[spec.name] for spec in inputs}
    return _drop_separator_rows(arrays, inputs)


def _drop_separator_rows(
    arrays: dict[str, LabeledArray], inputs: Mapping[ViewSpec, object]
) -> dict[str, LabeledArray]:
    """Drop the blank rows of unlabeled table files, if that makes the row counts equal.

    Otherwise a blank row is a sample whose values are all missing.
    """
    if _have_equal_lengths(arrays):
        return arrays
    filtered = dict(arrays)
    for spec, value in inputs.items():
        table = arrays[spec.name]
        is_unlabeled = table.dims[0] not in table.coords
        if is_location(value) and isinstance(table.array, np.ndarray) and is_unlabeled:
            is_blank = pd.isna(table.array).reshape(len(table.array), -1).all(axis=1)
            filtered[spec.name] = _select_rows(table, ~is_blank)
    return filtered if _have_equal_lengths(filtered) else arrays


def _select_rows(table: LabeledArray, is_kept: np.ndarray) -> LabeledArray:
    annotations, dim = dict(table.annotations), str(table.dims[0])
    if (read := annotations.get(dim)) is not None:
        annotations[dim] = lambda: read()[is_kept]
    return replace(table, array=table.array[is_kept], annotations=annotations)


def _have_equal_lengths(arrays: Mapping[str, LabeledArray]) -> bool:
    return len({array.array.shape[0] for array in arrays.values()}) == 1
