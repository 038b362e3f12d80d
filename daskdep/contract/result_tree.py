"""Builds the labeled `xarray.DataTree` of a result from a method's plain arrays."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from daskdep.contract.outputs import FEATURES, Fit, Output, get_declaration
from daskdep.views import ViewMetadata
from daskdep.views.labels import is_default_index, make_coordinate

ROOT_GROUP = ""


def build_result_tree(
    fit: Fit,
    outputs: Mapping[str, Output],
    views: Mapping[str, ViewMetadata],
    attrs: dict[str, object],
) -> xr.DataTree:
    """Label the arrays of `fit`, and restore the original feature dimensions of each view."""
    reserved_names = {dim for output in outputs.values() for dim in output.dims} - {"class"}
    reserved_names |= {"sample", "other", *(path.rpartition("/")[2] for path in outputs)}
    renames = {
        name: _make_renames([*view.features.dims, *view.features.coords], reserved_names)
        for name, view in views.items()
    }
    groups: dict[str, dict[str, xr.Variable]] = {ROOT_GROUP: {}}
    for path, values in fit.values.items():
        if values is not None:
            group, _, name = path.rpartition("/")
            output = get_declaration(outputs, path, views)
            variable = _make_variable(values, output, views.get(group), renames.get(group, {}))
            groups.setdefault(group, {})[name] = variable

    reserved_names |= {*groups, *(name for view in views.values() for name in view.features.coords)}
    coords = _make_group_coords(fit, groups, _make_renames(fit.data.sample_coords, reserved_names))
    dropped_counts = {
        name: count for dataset in fit.datasets for name, count in dataset.dropped_counts.items()
    }
    group_attrs = {ROOT_GROUP: attrs}
    for name in views.keys() & groups.keys():
        coords[name] |= _make_feature_coords(views[name], renames[name])
        group_attrs[name] = {
            **views[name].attrs,
            "dropped_samples": dropped_counts.get(name, 0),
            "renamed": {new: old for old, new in renames[name].items() if new != old},
            "sample_axis": views[name].sample_axis,
        }
    return xr.DataTree.from_dict(
        {
            f"/{group}": _make_dataset(variables, coords[group], group_attrs.get(group))
            for group, variables in groups.items()
        }
    )


def _make_dataset(
    variables: Mapping[str, xr.Variable], coords: Mapping[str, Any], attrs: Mapping[str, Any] | None
) -> xr.Dataset:
    """A lazy coordinate gets no index, because that would load it."""
    lazy = {name: own for name, own in coords.items() if getattr(own, "chunks", None) is not None}
    loaded = {name: own for name, own in coords.items() if name not in lazy}
    dataset = xr.Dataset(variables, loaded, attrs)
    return dataset.assign_coords(xr.Coordinates(lazy, indexes={})) if lazy else dataset


def _make_renames(names: Collection[str], reserved_names: Collection[str]) -> dict[str, str]:
    """Map the name of each input dimension or coordinate to a name that is valid in the result."""
    return {
        name: f"{name}_in" if name in reserved_names else name.replace("/", "_") for name in names
    }


def _make_variable(
    values: Any, output: Output, view: ViewMetadata | None, renames: Mapping[str, str]
) -> xr.Variable:
    attrs = {"long_name": output.description}
    if output.has_input_units and view is not None:
        attrs = view.attrs | {
            "long_name": ": ".join(filter(None, [view.attrs.get("long_name"), output.description]))
        }
    if isinstance(values, xr.Variable):
        return xr.Variable(values.dims, values.data, attrs)
    if view is None or FEATURES not in output.dims:
        return xr.Variable(output.dims, values, attrs)
    axis = output.dims.index(FEATURES)
    if values.shape[axis] < view.features.size:
        values = _insert_excluded_features(values, axis, view, output)
    shape = (*values.shape[:axis], *view.features.shape, *values.shape[axis + 1 :])
    dims = (*output.dims[:axis], *map(renames.get, view.features.dims), *output.dims[axis + 1 :])
    return xr.Variable(dims, values.reshape(shape), attrs)


def _insert_excluded_features(values: Any, axis: int, view: ViewMetadata, output: Output) -> Any:
    """Expand `axis` of a NumPy or Dask array from the features in use to all features."""
    constant = view.input_means if output.constant == "mean" else output.constant
    fill_values = np.where(np.isnan(view.input_means), output.missing, constant).astype(
        values.dtype
    )
    expand = partial(_expand_axis, axis=axis, indices=view.used_indices, fill_values=fill_values)
    if isinstance(values, np.ndarray):
        return expand(values)
    chunks = (*values.chunks[:axis], (len(fill_values),), *values.chunks[axis + 1 :])
    return values.map_blocks(expand, chunks=chunks, meta=np.empty((0,) * values.ndim, values.dtype))


def _expand_axis(
    values: np.ndarray, axis: int, indices: np.ndarray, fill_values: np.ndarray
) -> np.ndarray:
    """Return an array with `values` at `indices` along `axis`, and `fill_values` elsewhere."""
    values = np.moveaxis(values, axis, -1)
    expanded = np.tile(fill_values, (*values.shape[:-1], 1))
    expanded[..., indices] = values
    return np.moveaxis(expanded, -1, axis)


def _make_group_coords(
    fit: Fit, groups: Mapping[str, Mapping[str, xr.Variable]], renames: Mapping[str, str]
) -> dict[str, dict[str, object]]:
    """Assign each dimension's labels to the only group that uses it, or else to the root.

    A key of `fit.coords` such as "y/class" labels the dimension in that group only.
    """
    sizes_by_group = {
        group: {
            dim: size for variable in variables.values() for dim, size in variable.sizes.items()
        }
        for group, variables in groups.items()
    }
    n_components = max(sizes.get("component", 0) for sizes in sizes_by_group.values())
    labels = _make_dimension_labels(fit, n_components)
    group_counts = Counter(dim for sizes in sizes_by_group.values() for dim in sizes)
    coords: dict[str, dict[str, object]] = {group: {} for group in groups}
    for group, sizes in sizes_by_group.items():
        for dim in sizes.keys() & labels.keys():
            coords[group if group_counts[dim] == 1 else ROOT_GROUP][str(dim)] = labels[dim]
        coords[group] |= {
            str(dim): labels[key] for dim in sizes if (key := f"{group}/{dim}") in labels
        }
        if "sample" in sizes:
            for name, values in fit.data.sample_coords.items():
                if name != "sample" or values.chunks is None:
                    coords[group][renames[name]] = xr.Variable("sample", values.data, values.attrs)
    return coords


def _make_dimension_labels(fit: Fit, n_components: int) -> dict[Hashable, object]:
    """A default index gets no coordinate, which would use memory and hold no information."""
    labels: dict[Hashable, object] = {"component": np.arange(n_components)}
    for dim, dataset in zip(("sample", "other"), fit.datasets, strict=False):
        stored_labels = dataset.sample_coords.get("sample")
        if stored_labels is not None and stored_labels.chunks is not None:
            labels[dim] = xr.Variable(dim, stored_labels.data)
        elif not is_default_index(dataset.labels):
            labels[dim] = make_coordinate(dim, dataset.labels)
    labels.update(fit.coords.items())
    if len(fit.datasets) == 1 and getattr(labels.get("sample"), "chunks", None) is not None:
        labels["other"] = xr.Variable("other", fit.data.sample_coords["sample"].data)
    return labels


def _make_feature_coords(view: ViewMetadata, renames: Mapping[str, str]) -> dict[str, xr.Variable]:
    return {
        renames[name]: xr.Variable(
            [renames[str(dim)] for dim in values.dims], values.data, values.attrs
        )
        for name, values in view.features.coords.items()
    }
