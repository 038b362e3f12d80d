"""Sorts a time series by time for the fit, and restores the input order in the result.

Contiguous folds, time-series tests and lags all assume that adjacent rows are adjacent in time.
Several series, such as ensemble members, follow each other in order of first appearance.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.contract.outputs import Output
from daskdep.views import AlignedViews
from daskdep.views.sample_labels import split_series


def sort_by_time(inputs: AlignedViews) -> AlignedViews:
    """Return `inputs` sorted by time, or the same object if it is sorted or has no time order."""
    series, times = split_series(inputs.labels) if inputs.is_time_series else (None, None)
    if times is None or times.hasnans or not inputs.labels.is_unique:
        return inputs
    if series is None and times.is_monotonic_increasing:
        return inputs
    order = times.argsort(kind="stable")
    if series is not None:
        order = order[np.argsort(series[order], kind="stable")]
    if (np.diff(order) == 1).all():
        return inputs
    return replace(
        inputs,
        views={
            name: replace(view, row_indices=np.asarray(view.row_indices)[order])
            for name, view in inputs.views.items()
        },
        labels=inputs.labels[order],
        sample_coords={name: values[order] for name, values in inputs.sample_coords.items()},
    )


def restore_input_order(
    result: xr.DataTree,
    result_labels: pd.Index,
    input_labels: pd.Index,
    outputs: Mapping[str, Output],
) -> xr.DataTree:
    """Reorder the samples of `result`, which are `result_labels`, to follow `input_labels`.

    If `outputs` is not empty, the second sample dimension `other` is reordered too, and outputs
    that hold sample indices are renumbered.
    """
    order = np.argsort(input_labels.get_indexer(result_labels))
    sample_dims = {"sample", "other"} if outputs else {"sample"}
    present_dims = sample_dims & {dim for node in result.subtree for dim in node.dims}
    result, new_indices = result.isel(dict.fromkeys(present_dims, order)), np.argsort(order)
    for path, output in outputs.items():
        if output.holds_indices and path in result:
            result[path] = result.dataset[path].copy(data=new_indices[np.asarray(result[path])])
    return result
