"""Places arrays of features by features on the feature dimensions of x and y."""

from collections.abc import Collection, Mapping

import numpy as np
import xarray as xr

from daskdep.views import ViewMetadata
from daskdep.views.features import FeatureAxes

RESERVED_NAMES = {"x", "y", "sample", "other", "mean", "scale", "used", "classes", "component"}


def label_pair_arrays(
    arrays: Mapping[str, np.ndarray],
    views: Mapping[str, ViewMetadata],
    categorical_views: Collection[str],
) -> tuple[dict[str, xr.Variable], dict[str, xr.Variable]]:
    """Return `arrays` on all features, with NaN for those not in use, and their coordinates.

    Each of `categorical_views` is a single feature, and has no dimension. The names of the side
    inputs in `views`, and of their dimensions, are reserved.
    """
    side_inputs = {name: views[name].features for name in views.keys() - {"x", "y"}}
    side_names = {name for axes in side_inputs.values() for name in (*axes.dims, *axes.coords)}
    side_names |= {"class", *side_inputs} if side_inputs else set()
    views = {name: views[name] for name in "xy"}
    axes = {
        name: FeatureAxes((), (), {}) if name in categorical_views else view.features
        for name, view in views.items()
    }
    used_indices = np.ix_(
        *([0] if name in categorical_views else view.used_indices for name, view in views.items())
    )
    dims, coords = _make_dimensions(axes, {*RESERVED_NAMES, *side_names, *arrays})
    variables = {}
    for name, array in arrays.items():
        expanded = np.full([view.size for view in axes.values()], np.nan)
        expanded[used_indices] = array
        variables[name] = xr.Variable(dims, expanded.reshape(axes["x"].shape + axes["y"].shape))
    return variables, coords


def _make_dimensions(
    axes: Mapping[str, FeatureAxes], reserved_names: set[str]
) -> tuple[list[str], dict[str, xr.Variable]]:
    """Return the views' dimensions and coordinates. A conflicting name gets its view as prefix."""
    dims: list[str] = []
    coords: dict[str, xr.Variable] = {}
    for view, other in ("x", "y"), ("y", "x"):
        conflicts = {*reserved_names, *axes[other].dims, *axes[other].coords}
        for dim in axes[view].dims:
            dims.append(f"{view}_{dim}" if dim in conflicts else dim.replace("/", "_"))
            if (labels := axes[view].coords.get(dim)) is not None:
                coords[dims[-1]] = xr.Variable(dims[-1], labels.data, labels.attrs)
    return dims, coords
