"""Finds the sample axis of each view."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.dates import has_dates, is_sorted
from daskdep.views.labels import get_dimension_index, get_sample_times
from daskdep.views.options import InputOptions
from daskdep.views.sample_labels import get_sample_labels
from daskdep.views.sources import ArraySource
from daskdep.views.stacking import stack_dimensions
from daskdep_storage.arrays import LabeledArray
from daskdep_storage.cf_times import IS_SAMPLE_TIME

type SampleDim = int | str | list[str]


def resolve_sample_dims(
    views: Mapping[str, LabeledArray],
    options: InputOptions,
    fitted: Mapping[str, ViewMetadata] | None = None,
    side_views: Collection[str] = (),
) -> tuple[dict[str, LabeledArray], dict[str, int]]:
    """Return the views with one sample dimension each, and its axis.

    It follows from `options.sample_dim`, from an earlier fit, or by default.
    """
    dims = _expand_sample_dim(views, options.sample_dim, side_views)
    if not dims and fitted is not None:
        dims = {name: _infer_dim_from_fit(name, view, fitted[name]) for name, view in views.items()}
    resolved, axes = dict(views), {} if dims else _infer_default_axes(views)
    for name, dim in dims.items():
        if isinstance(dim, list):
            resolved[name], axes[name] = _stack_view(name, views[name], dim, options)
        elif dim not in views[name].dims and dim in views[name].coords:
            resolved[name], axes[name] = _select_time_coordinate(name, views[name], str(dim))
        else:
            axes[name] = _resolve_axis(name, views[name], dim)
    return resolved, axes


def find_sample_axes(
    views: Mapping[str, LabeledArray],
    sample_dim: int | str | None,
    fitted: Mapping[str, ViewMetadata] | None,
) -> dict[str, int]:
    return resolve_sample_dims(
        views, InputOptions.model_validate({"sample_dim": sample_dim}), fitted
    )[1]


def _expand_sample_dim(
    views: Mapping[str, LabeledArray],
    sample_dim: int | str | list[SampleDim] | None,
    side_views: Collection[str],
) -> dict[str, SampleDim]:
    """A side view without a value of its own takes the first, if it has that dimension."""
    if sample_dim is None:
        return {}
    if not isinstance(sample_dim, list):
        names = {name for view in views.values() for name in (*view.dims, *view.coords)}
        if isinstance(sample_dim, str) and sample_dim not in names:
            raise InputError(f"No view has a dimension {sample_dim!r}: {_format_shapes(views)}.")
        return dict.fromkeys(views, sample_dim)
    main_views = [name for name in views if name not in side_views]
    if _names_stacked_dims([views[name] for name in main_views], sample_dim):
        return {name: list(map(str, sample_dim)) for name in views}
    if len(sample_dim) == len(views):
        return dict(zip(views, sample_dim, strict=True))
    if len(sample_dim) == 1 and isinstance(sample_dim[0], list):
        return dict.fromkeys(views, sample_dim[0])
    if len(sample_dim) != len(main_views) or not main_views:
        raise InputError(
            f"sample_dim needs one value, or one for each of {', '.join(views)}; got {sample_dim}. "
            f"To stack these dimensions, pass [{sample_dim}]."
        )
    dims, first = dict(zip(main_views, sample_dim, strict=True)), sample_dim[0]
    for name in side_views:
        is_shared = isinstance(first, list) or (
            isinstance(first, str) and first in views[name].dims
        )
        dims[name] = first if is_shared else _detect_axis(name, views[name]) or 0
    return {name: dims[name] for name in views}


def _names_stacked_dims(views: list[LabeledArray], dims: list[SampleDim]) -> bool:
    """Return whether all views have all `dims`, and one dimension per view could not pair them."""
    names = {dim for dim in dims if isinstance(dim, str)}
    if not views or len(names) < max(len(dims), 2) or not all(names <= {*v.dims} for v in views):
        return False
    sizes = {views[0].array.shape[views[0].dims.index(name)] for name in names}
    return len(dims) != len(views) or len(sizes) > 1


def _stack_view(
    name: str, view: LabeledArray, dims: list[str], options: InputOptions
) -> tuple[LabeledArray, int]:
    """A view with none of `dims`, such as a table, must have one row per combination."""
    if len(dims) == 1:
        return view, _resolve_axis(name, view, dims[0])
    if dims and set(dims).isdisjoint(view.dims):
        stacked_dims = {view.coords[dim].dims for dim in dims if dim in view.coords}
        if len(stacked_dims) == 1 and len(stacked := stacked_dims.pop()) == 1:
            return view, view.dims.index(str(stacked[0]))
        if len(view.dims) == 1 or view.dims[0] in (None, "sample"):
            return view, 0
    stacked_view = stack_dimensions(name, view, dims)
    axis = view.dims.index(dims[-1])
    if options.absent_chunks == "error" and ArraySource(view.array, axis).is_lazy:
        from daskdep_storage.readers.missing_chunks import require_written

        require_written(view.array, axis)  # The stacked array no longer has the store's shape.
    return stacked_view, 0


def _select_time_coordinate(name: str, view: LabeledArray, key: str) -> tuple[LabeledArray, int]:
    """The samples lie along the coordinate `key`, and have its dates if it holds any."""
    coordinate = view.coords[key].to_base_variable()
    if coordinate.ndim != 1:
        raise InputError(
            f"sample_dim={key!r} is a coordinate of {name} with {coordinate.ndim} dimensions."
        )
    dim, coords = str(coordinate.dims[0]), dict(view.coords)
    if get_sample_times(LabeledArray(None, (dim,), {key: coordinate}), dim) is not None:
        coordinate.attrs = coordinate.attrs | {IS_SAMPLE_TIME: "true"}
        del coords[key]
        coords[key] = coordinate  # The last marked coordinate takes precedence.
    return replace(view, coords=coords), view.dims.index(dim)


def _resolve_axis(name: str, view: LabeledArray, dim: int | str) -> int:
    if dim in view.dims:
        return view.dims.index(dim)
    if len(view.dims) == 1 or (isinstance(dim, str) and view.dims[0] in (None, "sample")):
        return 0
    if isinstance(dim, int) and -len(view.dims) <= dim < len(view.dims):
        return dim % len(view.dims)
    raise InputError(f"{name} has no dimension {dim!r}: {_format_shapes({name: view})}.")


def _infer_dim_from_fit(name: str, view: LabeledArray, fitted: ViewMetadata) -> SampleDim:
    """In new data, the sample dimensions are those that are not feature dimensions of the fit."""
    feature_dims = fitted.features.dims
    candidates = [axis for axis, dim in enumerate(view.dims) if dim not in feature_dims]
    if not candidates and len(view.dims) == len(feature_dims):
        raise InputError(f"{name} has no sample dimension: {_format_shapes({name: view})}.")
    if len(candidates) == 1:
        return candidates[0]
    axis = _detect_axis(name, view)
    axis = _detect_time_axis(view) if axis is None else axis
    if axis is None:
        return 0 if any(view.dims) else fitted.sample_axis % len(view.dims)
    has_all_features = bool(feature_dims) and set(feature_dims) <= set(view.dims)
    if has_all_features and axis in candidates:
        # The fit's selection of one label drops a dimension.
        dropped = [
            key for key, item in fitted.steps.sel.items() if not isinstance(item, list | dict)
        ]
        outer_dims = [str(view.dims[own]) for own in candidates if own != axis]
        return [*(dim for dim in outer_dims if dim not in dropped), str(view.dims[axis])]
    return axis


def _infer_default_axes(views: Mapping[str, LabeledArray]) -> dict[str, int]:
    detected = {name: _detect_axis(name, view) for name, view in views.items()}
    undetected = [name for name, axis in detected.items() if axis is None and any(views[name].dims)]
    time_axes = {name: _detect_time_axis(views[name]) for name in undetected}
    # Such evidence is weaker than a first dimension that views without dates also have.
    first_sizes = {view.array.shape[0] for view in views.values()}
    has_undated_view = None in time_axes.values() or not all(any(v.dims) for v in views.values())
    if not (has_undated_view and len(first_sizes) == 1):
        detected |= time_axes
    axes = {name: axis or 0 for name, axis in detected.items()}
    dim_names = {views[name].dims[axis] for name, axis in axes.items()} - {None}
    is_guess = any(axis is None and views[name].dims[0] for name, axis in detected.items())
    if is_guess and len(dim_names) > 1:
        raise InputError(
            f"The sample dimension is ambiguous: {_format_shapes(views)}. "
            "Pass sample_dim: one name, or one for each view."
        )
    return axes


def _detect_axis(name: str, view: LabeledArray) -> int | None:
    """Return the axis that is named sample or time, whose index has dates, or the only one."""
    for dim in ("sample", "time"):
        if dim in view.dims:
            return view.dims.index(dim)
    date_dims = [dim for dim in view.dims if has_dates(get_dimension_index(view, dim))]
    if len(date_dims) > 1:
        raise InputError(f"Several dimensions of {name} hold dates: {date_dims}. Pass sample_dim.")
    if date_dims:
        return view.dims.index(date_dims[0])
    return 0 if len(view.dims) == 1 else None


def _detect_time_axis(view: LabeledArray) -> int | None:
    """Return the only axis with other evidence of time, such as an auxiliary coordinate."""
    axes = [axis for axis, dim in enumerate(view.dims) if _is_time_dimension(view, dim)]
    return axes[0] if len(axes) == 1 else None


def _is_time_dimension(view: LabeledArray, dim: str | None) -> bool:
    if str(dim).lower() == "time":
        return True
    labels = get_sample_labels(view, dim)
    if labels is None or not labels.is_time_series or labels.has_identifiers:
        return False
    return labels.dates is None or bool(labels.series) or is_sorted(labels.dates)


def _format_shapes(views: Mapping[str, LabeledArray]) -> str:
    def format_sizes(view: LabeledArray) -> str:
        sizes = zip(view.dims, view.array.shape, strict=True)
        return ", ".join(f"{dim or 'unnamed'}: {size}" for dim, size in sizes)

    return "; ".join(f"{name} has ({format_sizes(view)})" for name, view in views.items())
