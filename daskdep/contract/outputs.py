"""The outputs that a method declares, and the plain arrays that it returns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from daskdep.views import BlockDataset, ViewMetadata

FEATURES = "..."
"""In an output's `dims`: the feature dimensions of the view whose group holds the output."""
VIEW = "{view}"
"""In an output's path: the name of any view."""


@dataclass(frozen=True)
class Output:
    """The declaration of one array. The method returns it with one axis for the features in use."""

    dims: tuple[str, ...]
    description: str
    optional: bool = False
    """Whether the output is present only for some parameters."""
    constant: float | Literal["mean"] = 0
    """The fill value for a feature that was excluded because it is constant."""
    missing: float = np.nan
    """The fill value for a feature that was excluded because all its values are missing."""
    holds_indices: bool = False
    """Whether the values are indices into the samples of the fit."""
    has_input_units: bool = False
    """Whether the values are in the units of the view whose group holds the output."""


STEP_OUTPUTS = {
    "climatology": Output(
        ("calendar_period", FEATURES),
        "Mean that the step anomalies subtracts",
        optional=True,
        has_input_units=True,
    ),
    "trend": Output(
        ("trend_term", FEATURES),
        "Intercept and slope that the step detrend subtracts",
        optional=True,
    ),
    "rank_reference": Output(
        ("reference_rank", FEATURES), "Sorted values in which the step rank ranks", optional=True
    ),
}
_declare_in_units = partial(Output, (FEATURES,), has_input_units=True)
VIEW_OUTPUTS = {
    f"{VIEW}/mean": _declare_in_units("Mean of the feature", constant="mean"),
    f"{VIEW}/scale": Output((FEATURES,), "Divisor that scaled the feature", constant=1),
    f"{VIEW}/used": Output((FEATURES,), "Whether the feature was used in the fit", missing=0),
    f"{VIEW}/classes": Output(("class",), "Class labels, in the order of the codes", optional=True),
    f"{VIEW}/fence_lower": _declare_in_units(
        "Values below this bound are outliers", optional=True, constant=-np.inf
    ),
    f"{VIEW}/fence_upper": _declare_in_units(
        "Values above this bound are outliers", optional=True, constant=np.inf
    ),
    f"{VIEW}/fence_fill": _declare_in_units(
        "Replacement for outliers; NaN: the bound", optional=True, constant=np.nan
    ),
    **{f"{VIEW}/{name}": output for name, output in STEP_OUTPUTS.items()},
}
"""The outputs of every method, from which `transform` rebuilds the preprocessing."""


@dataclass(frozen=True)
class Fit:
    """The return value of a method's function."""

    data: BlockDataset
    values: Mapping[str, Any]
    """Plain arrays by path, such as "x/weights". An output whose value is None is omitted."""
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were selected automatically, as JSON-serializable values."""
    notes: list[str] = field(default_factory=list)
    coords: Mapping[str, Any] = field(default_factory=dict)
    """Labels for the method's own dimensions. `component` is numbered by default."""
    unpaired: BlockDataset | None = None
    """The dataset of `AlignedViews.unpaired`, whose sample dimension is `other`."""

    @property
    def datasets(self) -> list[BlockDataset]:
        return [self.data] if self.unpaired is None else [self.data, self.unpaired]


def get_declaration(outputs: Mapping[str, Output], path: str, views: Collection[str]) -> Output:
    """Return the declaration of the array at `path`, resolving a view's name to `VIEW`."""
    group, _, name = path.rpartition("/")
    return outputs[f"{VIEW}/{name}" if path not in outputs and group in views else path]


def make_view_outputs(views: Mapping[str, ViewMetadata]) -> dict[str, np.ndarray | None]:
    """Return the values of `VIEW_OUTPUTS` for each view."""
    values: dict[str, np.ndarray | None] = {}
    for name, view in views.items():
        values[f"{name}/mean"] = view.mean
        values[f"{name}/scale"] = view.scale
        values[f"{name}/used"] = np.ones(view.feature_count, bool)
        values[f"{name}/classes"] = None if view.classes is None else view.classes.to_numpy()
        values |= {f"{name}/{key}": array for key, array in view.steps.parameters.items()}
        if bounds := view.outlier_bounds or view.steps.outlier_bounds:
            bounds = bounds.select_features(view.used_indices)
            values |= {f"{name}/fence_lower": bounds.lower, f"{name}/fence_upper": bounds.upper}
            if not np.isnan(bounds.fill_values).all():
                values[f"{name}/fence_fill"] = bounds.fill_values
    return values
