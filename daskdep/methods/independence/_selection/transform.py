"""Extracts the selected columns from new samples."""

from dataclasses import replace
from functools import partial

import numpy as np

from daskdep.contract import Fit, FittedResult
from daskdep.errors import InputError
from daskdep.methods.independence._unscaled import disable_standardization
from daskdep.views import BlockDataset, RowBlock, RowOutput, ViewMetadata


def extract_selected_columns(fitted: FittedResult, data: BlockDataset) -> Fit:
    """Return the selected columns in their original order and units.

    A feature that was constant in the fit keeps that value.
    """
    if "x" not in data.views:
        raise InputError("select_features selects features of x, so transform requires x.")
    indices = np.flatnonzero(np.asarray(fitted.result["x/selected"]))
    if not len(indices):
        raise InputError("The fit selected no feature, as none was significant. Pass n_features.")
    view, original = data.views["x"], data.preprocessors["x"]
    preprocessor = disable_standardization(view).make_preprocessor(
        original.columns, imputes=original.fill_values is not None
    )
    values = replace(data.select_views("x"), preprocessors={"x": preprocessor}).map_rows(
        partial(_take_columns, indices, view.used_indices, view.input_means[indices]),
        {"x/columns": RowOutput(indices.shape)},
        name="columns",
    )
    return Fit(data, values | {"x/position": indices}, coords=make_selection_coords(view, indices))


def make_selection_coords(view: ViewMetadata, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the features' labels if they have one labeled dimension, and else their `indices`."""
    dims, coords = view.features.dims, view.features.coords
    is_labeled = len(dims) == 1 and dims[0] in coords
    return {"selection": coords[dims[0]].values[indices] if is_labeled else indices}


def _take_columns(
    indices: np.ndarray, used_indices: np.ndarray, constants: np.ndarray, rows: RowBlock
) -> dict[str, np.ndarray]:
    columns = np.minimum(np.searchsorted(used_indices, indices), len(used_indices) - 1)
    is_used = used_indices[columns] == indices
    return {"x/columns": np.where(is_used, rows["x"][:, columns], constants)}
