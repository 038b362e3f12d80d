"""Applies the selection of a `View` to an opened array, and plans its steps."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.alignment import RowSelection
from daskdep.views.dataset import ViewMetadata
from daskdep.views.features import FeatureAxes, get_feature_axes
from daskdep.views.indexers import Indexers, Selector
from daskdep.views.labels import (
    get_coordinate_index,
    get_sample_times,
    is_default_index,
    make_coordinate,
)
from daskdep.views.opened_view import OpenedView
from daskdep.views.opening import is_location
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.sample_labels import get_series_codes
from daskdep.views.sources import ArraySource
from daskdep.views.steps import reuse
from daskdep.views.steps.arguments import Anomalies, Detrend, Resample, format_steps, parse_steps
from daskdep.views.steps.fitted import FittedSteps
from daskdep.views.steps.pending import PendingArray, resolve_steps
from daskdep.views.steps.temporal import require_dates
from daskdep.views.subarrays import select_entries
from daskdep.views.view import as_view
from daskdep_storage.arrays import LabeledArray
from daskdep_storage.paths import resolve_location


@dataclass(frozen=True)
class SelectedView:
    """One view before it is aligned with the others."""

    array: LabeledArray
    axis: int
    features: FeatureAxes
    has_named_dims: bool
    steps: FittedSteps
    provenance: dict[str, object]
    is_lazy: bool

    @property
    def rows(self) -> range:
        return range(self.array.array.shape[self.axis])

    def to_opened_view(self, spec: ViewSpec, aligned_rows: RowSelection) -> OpenedView:
        if self.steps.steps and spec.kind == "labels":
            raise InputError(f"{spec.name} holds class labels, to which steps do not apply.")
        keeps_units = all(
            isinstance(step, Anomalies | Detrend)
            or (isinstance(step, Resample) and step.how == "mean")
            for step in self.steps.steps
        )
        attrs = {
            key: text for key, text in self.array.attrs.items() if keeps_units or key != "units"
        }
        source = ArraySource(self.array.array, self.axis)
        opened = OpenedView(
            spec, source, aligned_rows, self.features, self.has_named_dims, self.provenance
        )
        return replace(opened, steps=self.steps, attrs=attrs)


def select_view(
    name: str,
    value: object,
    array: LabeledArray,
    axis: int,
    options: InputOptions,
    fitted: ViewMetadata | None,
) -> SelectedView:
    """`array` is the opened source of `value`. With `fitted`, it is new data for an earlier fit."""
    view, source = as_view(value), ArraySource(array.array, axis)
    selector = Selector(name, array, axis).add_annotation_coordinates(view.sel)
    sel = view.sel if fitted is None else reuse.inherit_selection(selector, view.sel, fitted)
    indexers = selector.make_indexers(sel)
    if options.absent_chunks == "error" and source.is_lazy:
        from daskdep_storage.readers.missing_chunks import require_written

        require_written(array.array, axis)
    source_shape = source.row_count, source.feature_count
    steps = FittedSteps(sel, tuple(parse_steps(view.steps or [])), source_shape)
    if fitted is not None and (fitted.steps.sel or fitted.steps.steps) and fitted.classes is None:
        features = _select_features(selector, indexers)
        indexers = reuse.restrict_to_fitted(selector, indexers, features, fitted)
        if reuse.uses_fitted_steps(name, view, fitted):
            steps = reuse.reorder_parameters(selector, _select_features(selector, indexers), fitted)
    selected = _select_coordinates(selector, indexers)
    if steps.steps or indexers.feature_mask is not None:
        selected, steps = _plan_steps(selector, selected, indexers, steps)
    else:
        selected = replace(selected, array=select_entries(array.array, axis, indexers.indices))
    provenance: dict[str, object] = {
        "source": _describe_source(view.source),
        "shape": list(map(int, array.array.shape)),
        "dtype": str(array.array.dtype),
    }
    if sel or steps.steps:
        provenance |= {
            "sel": sel,
            "steps": format_steps(steps.steps),
            "source_shape": list(map(int, source_shape)),
        }
    features = _select_features(selector, indexers)
    return SelectedView(
        selected, axis, features, any(array.dims), steps, provenance, source.is_lazy
    )


def _describe_source(source: object) -> str:
    """Return the location or the type of a source, or that of which it is a job's copy."""
    if is_location(source):
        return resolve_location(source)
    return (
        getattr(source, "source_type", type(source).__name__)
        if isinstance(source, LabeledArray)
        else type(source).__name__
    )


def _select_coordinates(selector: Selector, indexers: Indexers) -> LabeledArray:
    """Return the selection without values. A dimension without labels gets the selected indices."""
    array = selector.array
    if not indexers.indices:
        return array
    indices = {selector.dims[axis]: each for axis, each in indexers.indices.items()}
    dims = tuple(
        name if name in indices else dim
        for name, dim in zip(selector.dims, array.dims, strict=True)
    )
    coords = {
        name: values.isel(indices, missing_dims="ignore") for name, values in array.coords.items()
    }
    has_dates = get_sample_times(array, array.dims[selector.sample_axis]) is not None
    for dim in indices.keys() - coords.keys():
        if dim != selector.dims[selector.sample_axis] or not has_dates:
            coords[dim] = xr.IndexVariable(dim, indices[dim])
    sizes = enumerate(array.array.shape)
    shape = tuple(len(indexers.indices.get(axis, range(size))) for axis, size in sizes)
    return replace(array, array=np.broadcast_to(0, shape), dims=dims, coords=coords, annotations={})


def _select_features(selector: Selector, indexers: Indexers) -> FeatureAxes:
    """A dimension from which one label is selected is dropped, unless no other would remain."""
    axes = get_feature_axes(_select_coordinates(selector, indexers), selector.sample_axis)
    scalar_dims = {selector.dims[axis] for axis in indexers.scalar_axes}.intersection(axes.dims)
    if not scalar_dims or len(scalar_dims) == len(axes.dims):
        return axes
    sizes = {
        dim: size for dim, size in zip(axes.dims, axes.shape, strict=True) if dim not in scalar_dims
    }
    first = dict.fromkeys(scalar_dims, 0)
    coords = {
        name: values.isel(first, missing_dims="ignore") for name, values in axes.coords.items()
    }
    coords = {name: values for name, values in coords.items() if values.ndim}
    return FeatureAxes(tuple(sizes), tuple(sizes.values()), coords)


def _plan_steps(
    selector: Selector, selected: LabeledArray, indexers: Indexers, steps: FittedSteps
) -> tuple[LabeledArray, FittedSteps]:
    """Return the array and coordinates that the steps will give, and their resolved arguments."""
    name, axis, source = selector.name, selector.sample_axis, selector.array.array
    if source.dtype.kind not in "biuf":
        raise InputError(f"steps need real numbers, but {name} has dtype {source.dtype}.")
    dim, times = selector.dims[axis], _get_times(selected, axis)
    is_resampled = steps.has_step(Resample)
    is_positional = isinstance(times, pd.RangeIndex) and is_default_index(times)
    if steps.has_step(Detrend) and is_positional and source.shape[axis] != steps.source_shape[0]:
        raise InputError(
            f"The trend of {name} was fitted along the numbers of its {steps.source_shape[0]:,} "
            "samples. Label the new samples with their times or row numbers."
        )
    if is_resampled:
        require_dates(name, "resample", times)
        if get_series_codes(selected, dim) is not None:
            raise InputError(
                f"The step resample would mix the several series of {name}. Select one with sel, "
                "or resample them beforehand."
            )
        order = times.argsort(kind="stable")
        rows = indexers.indices.get(axis, np.arange(len(times)))[order]
        indexers, times = indexers._replace(indices=indexers.indices | {axis: rows}), times[order]
    resolved, output_times = resolve_steps(name, steps.steps, times)
    shape = (*selected.array.shape[:axis], len(output_times), *selected.array.shape[axis + 1 :])
    selected = replace(
        selected, array=PendingArray(ArraySource(source, axis), indexers, times, shape)
    )
    if is_resampled:
        coords = {key: values for key, values in selected.coords.items() if dim not in values.dims}
        selected = replace(selected, coords=coords | {dim: make_coordinate(dim, output_times)})
    return selected, replace(steps, steps=resolved)


def _get_times(array: LabeledArray, axis: int) -> pd.Index:
    """Return the samples' dates, or else their numeric labels, or else their positions."""
    dim = array.dims[axis]
    if (dates := get_sample_times(array, dim)) is not None:
        return dates
    labels = get_coordinate_index(array.coords[dim]) if dim in array.coords else None
    if labels is not None and labels.dtype.kind == "m":
        return labels / pd.Timedelta(days=1)
    is_numeric = labels is not None and labels.dtype.kind in "iuf"
    return labels if is_numeric else pd.RangeIndex(array.array.shape[axis])
