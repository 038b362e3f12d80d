"""Converts a labeled result back to the plain arrays that its method returned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from daskdep.contract.outputs import FEATURES, STEP_OUTPUTS, Output, get_declaration
from daskdep.views import ViewMetadata, ViewSpec
from daskdep.views.features import FeatureAxes, make_storable_coordinate
from daskdep.views.labels import normalize_index
from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.steps.arguments import parse_steps
from daskdep.views.steps.fitted import FittedSteps


class FittedResult:
    """A result as a method's `transform` and `predict` receive it.

    `fitted["x/weights"]` is the array that the method returned, with one axis for the features in
    use.
    """

    def __init__(
        self, result: xr.DataTree, outputs: Mapping[str, Output], inputs: Mapping[str, ViewSpec]
    ) -> None:
        self.result, self._outputs = result, outputs
        self.parameters: dict[str, Any] = result.attrs["parameters"]
        self.chosen: dict[str, Any] = result.attrs["chosen"]
        self.views = {
            name: _load_view_metadata(
                result.children[name], spec, self.parameters, result.attrs["inputs"][name]
            )
            for name, spec in inputs.items()
        }

    def __getitem__(self, path: str) -> np.ndarray:
        dims = get_declaration(self._outputs, path, self.views).dims
        values = np.asarray(self.result[path])
        if FEATURES not in dims:
            return values
        axis, view = dims.index(FEATURES), self.views[path.rpartition("/")[0]]
        trailing_shape = values.shape[axis + len(view.features.dims) :]
        flattened = values.reshape(*values.shape[:axis], view.features.size, *trailing_shape)
        return flattened.take(view.used_indices, axis)


def _load_view_metadata(
    group: xr.DataTree, spec: ViewSpec, parameters: Mapping[str, Any], provenance: Mapping[str, Any]
) -> ViewMetadata:
    mean = group.dataset["mean"]
    classes = normalize_index(np.asarray(group["classes"])) if "classes" in group else None
    holds_class_codes = classes is not None and spec.kind != "numbers"
    outlier_bounds = None
    if "fence_lower" in group:
        lower, upper = (np.asarray(group[f"fence_{side}"]).ravel() for side in ("lower", "upper"))
        fill_values = np.full(len(lower), np.nan)
        if "fence_fill" in group:
            fill_values = np.asarray(group["fence_fill"]).ravel()
        is_masked = parameters.get("outliers") == "missing"
        outlier_bounds = OutlierBounds(lower, upper, fill_values, is_masked)
    steps = FittedSteps(
        provenance.get("sel", {}),
        tuple(parse_steps(provenance.get("steps", []))),
        tuple(provenance.get("source_shape", (0, 0))),
        {
            name: np.asarray(group[name]).reshape(-1, mean.size)
            for name in STEP_OUTPUTS
            if name in group
        },
    )
    if steps.combines_samples:
        steps, outlier_bounds = replace(steps, outlier_bounds=outlier_bounds), None
    return ViewMetadata(
        _load_feature_axes(mean, group.attrs["renamed"]),
        np.flatnonzero(np.asarray(group["used"])),
        mean.to_numpy().ravel(),
        np.asarray(group["scale"]).ravel(),
        classes,
        group.attrs["sample_axis"],
        holds_class_codes,
        spec.is_standardized and not holds_class_codes,
        outlier_bounds=outlier_bounds,
        steps=steps,
        attrs={key: group.attrs[key] for key in ("units", "long_name") if key in group.attrs},
    )


def _load_feature_axes(array: xr.DataArray, original_names: Mapping[str, str]) -> FeatureAxes:
    """Return the axes of a per-feature `array`, under the names that they had in the input."""
    names = {
        name: original_names.get(str(name), str(name)) for name in [*array.dims, *array.coords]
    }
    coords = {
        names[name]: make_storable_coordinate(
            names[name],
            xr.Variable([names[dim] for dim in values.dims], values.to_numpy(), values.attrs),
        )
        for name, values in array.coords.variables.items()
        if values.ndim
    }
    return FeatureAxes(tuple(names[dim] for dim in array.dims), array.shape, coords)
