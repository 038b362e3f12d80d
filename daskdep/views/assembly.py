"""Opens a method's inputs and assembles them into `AlignedViews`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.aligned import AlignedViews
from daskdep.views.alignment import Alignment, RowSelection, align_samples
from daskdep.views.dataset import FittedViews
from daskdep.views.features import make_storable_coordinate
from daskdep.views.input_arrays import open_arrays
from daskdep.views.labels import AUXILIARY_TIME, format_labels, get_levels
from daskdep.views.opened_view import OpenedView
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.sample_axes import resolve_sample_dims
from daskdep.views.sample_labels import SampleLabels, get_sample_labels
from daskdep.views.selection import select_view
from daskdep.views.stored_labels import (
    can_pair_by_position,
    load_short_coords,
    make_lazy_sample_coords,
)
from daskdep.views.table_options import resolve_table_options
from daskdep.views.view import as_view, get_source
from daskdep_storage.arrays import LabeledArray


def open_views(
    inputs: Mapping[ViewSpec, object],
    options: InputOptions,
    fitted: FittedViews | None = None,
    *,
    keeps_labels_stored: bool = False,
) -> AlignedViews:
    """Open and align the inputs. With `fitted`, they are new data for an earlier fit.

    With `keeps_labels_stored`, long labels that agree are not loaded. The samples are then labeled
    by position, and `sample_coords["sample"]` is a Dask array of their labels.
    """
    options = resolve_table_options(options, list(inputs), fitted)
    paired = {spec: value for spec, value in inputs.items() if spec.is_paired}
    unpaired = {spec: value for spec, value in inputs.items() if not spec.is_paired}
    if not (paired and unpaired):
        return _open_and_align(inputs, options, fitted, keeps_labels_stored and not unpaired)
    paired_options = unpaired_options = options
    if isinstance(dims := options.sample_dim, list):
        paired_options = options.model_copy(update={"sample_dim": dims[: len(paired)]})
        unpaired_options = options.model_copy(update={"sample_dim": dims[len(paired) :]})
    return replace(
        _open_and_align(paired, paired_options, fitted),
        unpaired=_open_and_align(unpaired, unpaired_options, fitted),
    )


def _open_with_axes(
    inputs: Mapping[ViewSpec, object],
    options: InputOptions,
    fitted: FittedViews | None,
    keeps_labels_stored: bool,
) -> tuple[dict[str, LabeledArray], dict[str, int], dict[str, xr.Variable]]:
    """Return the arrays, their sample axes, and the sample coordinates that stay in storage."""
    has_selection = any(as_view(value).sel for value in inputs.values()) or any(
        view.steps.sel for view in (fitted or {}).values()
    )
    is_plain = not (has_selection or options.lag or isinstance(options.sample_dim, list))
    sources = {spec: get_source(value) for spec, value in inputs.items()}
    opened = load_short_coords(
        open_arrays(sources, options, fitted, keeps_labels_stored=keeps_labels_stored and is_plain)
    )
    side_views = [spec.name for spec in inputs if spec.is_keyword_only]
    if any(array.stored_coords for array in opened.values()):
        with suppress(InputError):  # The error may be due to a coordinate that is not loaded.
            resolved, axes = resolve_sample_dims(opened, options, fitted, side_views)
            is_unchanged = all(resolved[name] is array for name, array in opened.items())
            if is_unchanged and can_pair_by_position(opened, axes, options):
                arrays = {name: replace(own, stored_coords={}) for name, own in opened.items()}
                return arrays, axes, make_lazy_sample_coords(opened.values())
    opened = {name: array.load_coords() for name, array in opened.items()}
    return *resolve_sample_dims(opened, options, fitted, side_views), {}


def _open_and_align(
    inputs: Mapping[ViewSpec, object],
    options: InputOptions,
    fitted: FittedViews | None,
    keeps_labels_stored: bool = False,
) -> AlignedViews:
    opened, axes, lazy_coords = _open_with_axes(inputs, options, fitted, keeps_labels_stored)
    side_views = [spec.name for spec in inputs if spec.is_keyword_only]
    selected = {
        name: select_view(name, value, opened[name], axes[name], options, (fitted or {}).get(name))
        for name, value in zip(opened, inputs.values(), strict=True)
    }
    arrays = {name: view.array for name, view in selected.items()}
    dims = {name: array.dims[axes[name]] for name, array in arrays.items()}
    row_counts = {name: len(view.rows) for name, view in selected.items()}
    labels = {
        name: own for name, dim in dims.items() if (own := get_sample_labels(arrays[name], dim))
    }
    has_time_axis = any(str(dim).lower() == "time" for dim in dims.values()) or any(
        own.is_time_series for own in labels.values()
    )
    is_time_series = has_time_axis if options.time_series is None else options.time_series
    optional_views = [spec.name for spec in inputs if spec.allows_missing_samples]
    alignment = align_samples(
        row_counts,
        labels,
        options,
        is_time_series=is_time_series,
        optional_views=optional_views,
        side_views=side_views,
    )
    views = {
        spec.name: _convert_values(
            selected[spec.name].to_opened_view(spec, alignment.rows[spec.name]), options, fitted
        )
        for spec in inputs
    }
    dropped_counts, notes = _count_unmatched_samples(row_counts, labels, alignment)
    notes += alignment.notes
    if fitted is None:
        notes += _make_type_notes(arrays, views)
    first = next(iter(arrays))
    coords = _select_sample_coords(arrays[first], dims[first], alignment.rows[first])
    coords = _make_level_coords(alignment.labels) | coords | lazy_coords
    is_lazy = any(view.is_lazy for view in selected.values())
    return AlignedViews(
        views, alignment.labels, coords, options, is_time_series, is_lazy, dropped_counts, notes
    )


def _convert_values(
    view: OpenedView, options: InputOptions, fitted: FittedViews | None
) -> OpenedView:
    """Convert a view to numbers or class codes, as in the fit if there is one."""
    if view.spec.kind == "labels" and view.source.feature_count > 1:
        view = view.join_levels()
    if fitted is None:
        return view.infer_type(options)
    classes = fitted[view.spec.name].classes
    return view.convert_to_numbers() if classes is None else view.encode_classes(classes)


def _make_type_notes(
    arrays: Mapping[str, LabeledArray], views: Mapping[str, OpenedView]
) -> list[str]:
    notes: list[str] = []
    for name, view in views.items():
        notes += arrays[name].notes
        if columns := arrays[name].text_columns:
            notes.append(f"Excluded the text columns of {name}: {format_labels(columns, 5)}.")
        classes = view.classes
        if classes is not None and classes.dtype.kind in "iu" and view.spec.kind == "target":
            notes.append(f"{name} is read as {len(classes)} classes: {format_labels(classes, 5)}.")
    return notes


def _select_sample_coords(
    array: LabeledArray, dim: str | None, rows: RowSelection
) -> dict[str, xr.Variable]:
    """Return the non-index coordinates along `dim`, if the view has a row for every sample."""
    coords = {
        name: coordinate
        for name, coordinate in array.coords.items()
        if coordinate.dims == (dim,) and name != dim
    }
    if not coords or np.min(rows) < 0:
        return {}
    return {
        name: make_storable_coordinate(name, coordinate)[np.asarray(rows)]
        for name, coordinate in coords.items()
    }


def _make_level_coords(labels: pd.Index) -> dict[str, xr.Variable]:
    if not isinstance(labels, pd.MultiIndex) or labels.names[-1] == AUXILIARY_TIME:
        return {}
    return {
        name: make_storable_coordinate(name, xr.Variable("sample", values.to_numpy()))
        for name, values in get_levels(labels).items()
    }


def _count_unmatched_samples(
    row_counts: Mapping[str, int], labels: Mapping[str, SampleLabels], alignment: Alignment
) -> tuple[dict[str, int], list[str]]:
    """Return the number of rows of each view that the join excluded, and notes with examples."""
    counts, notes = {}, []
    for name, rows in alignment.rows.items():
        matched_rows = rows if isinstance(rows, range) else rows[rows >= 0]
        counts[name] = row_counts[name] - len(matched_rows)
        if counts[name]:
            is_unmatched = np.ones(row_counts[name], bool)
            is_unmatched[np.asarray(matched_rows)] = False
            unmatched = (
                labels[name].index[is_unmatched] if name in labels else np.flatnonzero(is_unmatched)
            )
            notes.append(
                f"Excluded {counts[name]:,} of the {row_counts[name]:,} samples of {name}, which "
                f"have no match in another view: {format_labels(unmatched)}."
            )
    return counts, notes
