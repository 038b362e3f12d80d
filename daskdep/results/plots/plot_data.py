"""The input of the panel functions: a result and the user's plot options."""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from daskdep.contract.view_names import restore_input_names
from daskdep.errors import InputError
from daskdep.results.query import list_arrays


class PlotData:
    """The arrays of a result by path, with the arguments of `plot`."""

    def __init__(
        self,
        result: xr.DataTree,
        component: int = 0,
        color: ArrayLike | None = None,
        images: ArrayLike | None = None,
    ) -> None:
        self.result, self.component, self._color, self.images = result, component, color, images
        self._arrays = list_arrays(result)
        # A panel that needs the view x or y finds it under that name too.
        self._aliases = list_arrays(restore_input_names(result)) | self._arrays
        names = result.children if "applied" in result.attrs else result.attrs["inputs"]
        self.views = [str(name) for name in names if name in result.children]
        n_components = max(array.sizes.get("component", 0) for array in self._arrays.values())
        if not 0 <= component < max(n_components, 1):
            raise InputError(f"There is no component {component}; the result has {n_components}.")

    def __contains__(self, path: str) -> bool:
        return path in self._aliases

    def __getitem__(self, path: str) -> xr.DataArray:
        return self._aliases[path]

    def has_component(self, path: str) -> bool:
        """Return whether the array at `path` exists and includes the selected component."""
        return path in self and self[path].sizes["component"] > self.component

    def get_color_values(self, points: xr.DataArray, indices: np.ndarray) -> np.ndarray | None:
        """Return the values that color `points`, which are the result's samples at `indices`."""
        color = self._color
        if color is None:
            return self["labels"][indices].to_numpy() if "labels" in self else None
        if isinstance(color, str):
            if color not in points.coords:
                raise InputError(f"color={color!r} is not a coordinate of the samples.")
            return points[color].to_numpy()
        series = color.to_series() if isinstance(color, xr.DataArray) else color
        if isinstance(series, pd.Series):
            labels = points["sample"].to_numpy() if "sample" in points.coords else indices
            return series.reindex(labels).to_numpy()
        values, n_samples = np.atleast_1d(color), self.result.attrs["n_samples"]
        if len(values) != n_samples:
            raise InputError(
                f"color has {len(values):,} values for {n_samples:,} samples; pass a Series."
            )
        return values[indices]
