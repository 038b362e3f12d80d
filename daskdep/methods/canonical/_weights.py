"""Applies the `feature_weights` parameter and the `sample_weights` input."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from daskdep.errors import InputError
from daskdep.stats.folds import GROUPS, SAMPLE_WEIGHTS, get_sample_weights, list_main_views
from daskdep.views import BlockDataset, RowBlock, ViewMetadata
from daskdep.views.labeled_values import align_to_features, is_labeled
from daskdep_workers.kernels.canonical.weighted import compute_power_sums

FeatureWeights = (
    Literal["coslat"] | Annotated[list[Any], Field(min_length=1)] | dict[str, Any] | None
)
LATITUDE_NAMES = ("lat", "latitude", "lats", "nav_lat")
LATITUDE_UNITS = r"degrees?(_north|_?N)"
"""The spellings that the CF conventions allow."""
MIN_WEIGHTED_SAMPLES = 3


def resolve_feature_weights(weights: FeatureWeights, data: BlockDataset) -> list[np.ndarray | None]:
    """Return for each main view the multipliers of its features in use, or None."""
    views = {name: data.views[name] for name in list_main_views(data.views)}
    if weights == "coslat" and any(map(_find_latitude, views.values())):
        weights = {name: weights for name, view in views.items() if _find_latitude(view)}
    if isinstance(weights, list) and _is_list_per_view(weights, views):
        weights = dict(zip(views, weights, strict=True))
    by_view: dict[str, Any] = dict.fromkeys(views, weights)
    if isinstance(weights, dict) and not is_labeled(weights):
        by_view = weights
    if unknown := by_view.keys() - views.keys():
        raise InputError(f"feature_weights has unknown view names: {', '.join(sorted(unknown))}.")
    return [
        None if by_view.get(name) is None else _resolve_view_weights(name, by_view[name], view)
        for name, view in views.items()
    ]


def _is_list_per_view(weights: list[object], views: Mapping[str, ViewMetadata]) -> bool:
    """A list that has the feature shape of every view is instead one array for all views."""
    if len(weights) != len(views) or any(isinstance(item, int | float) for item in weights):
        return False
    shape = _to_float_array(weights).shape
    return any(map(is_labeled, weights)) or not all(
        view.features.shape == shape for view in views.values()
    )


def _to_float_array(value: object) -> np.ndarray:
    try:
        return np.array(value, float)
    except TypeError, ValueError:
        return np.array(np.nan)


def _broadcast_weights(name: str, value: object, view: ViewMetadata) -> np.ndarray:
    shape = view.features.shape
    weights = _compute_latitude_weights(name, view) if value == "coslat" else _to_float_array(value)
    if weights.size == view.features.size and weights.ndim == 1:
        weights = weights.reshape(shape)
    elif weights.ndim == 1 and shape.count(len(weights)) == 1:
        weights = weights.reshape([size if size == len(weights) else 1 for size in shape])
    try:
        return np.broadcast_to(weights, shape).ravel()[view.used_indices]
    except ValueError:
        raise InputError(
            f"feature_weights has shape {weights.shape}, but the features of {name} have shape "
            f'{shape}. Pass one array per view, as in {{"{name}": weights}}.'
        ) from None


def _resolve_view_weights(name: str, value: object, view: ViewMetadata) -> np.ndarray:
    if is_labeled(value):
        label = f"feature_weights for {name}"
        used_weights = align_to_features(label, value, view.features, view.used_indices)
    else:
        used_weights = _broadcast_weights(name, value, view)
    if not (np.isfinite(used_weights).all() and used_weights.min() >= 0 and used_weights.any()):
        raise InputError(
            f'feature_weights for {name} must be "coslat", or finite non-negative numbers that are '
            "not all 0."
        )
    return used_weights


def _find_latitude(view: ViewMetadata) -> str | None:
    for name, coordinate in view.features.coords.items():
        is_north = re.fullmatch(LATITUDE_UNITS, str(coordinate.attrs.get("units")))
        if is_north or {name.lower(), coordinate.attrs.get("standard_name")} & {*LATITUDE_NAMES}:
            return name
    return None


def _compute_latitude_weights(name: str, view: ViewMetadata) -> np.ndarray:
    """Return √cos(latitude), which weights the variance of a grid cell by its area."""
    features, latitude = view.features, _find_latitude(view)
    if latitude is None or not (np.abs(features.coords[latitude]) <= 90).all():
        raise InputError(
            f'feature_weights="coslat" requires a coordinate of {name} named lat or latitude, '
            "in degrees."
        )
    sizes = dict(zip(features.dims, features.shape, strict=True))
    degrees = features.coords[latitude].set_dims(sizes).to_numpy().astype(float)
    return np.sqrt(np.where(np.abs(degrees) < 90, np.cos(np.deg2rad(degrees)), 0))


def sum_weighted_powers(rows: RowBlock) -> dict[str, np.ndarray]:
    """Return each numeric view's power sums, and the count and total of the positive weights."""
    weights, names = get_sample_weights(rows), rows.values.keys() - {SAMPLE_WEIGHTS, GROUPS}
    sums = {name: compute_power_sums(rows[name], weights) for name in names}
    return sums | {SAMPLE_WEIGHTS: np.array([np.count_nonzero(weights), weights.sum()])}


def standardize_with_weights(
    data: BlockDataset, power_sums: Mapping[str, np.ndarray] | None = None
) -> tuple[BlockDataset, dict[str, np.ndarray]]:
    """Standardize by the weighted means and scales; also return the resulting feature variances.

    Sample weights are relative: the positive ones are scaled to a mean of 1. `power_sums` is the
    total of `sum_weighted_powers`, which by default takes one pass.
    """
    power_sums = power_sums or data.reduce(sum_weighted_powers, name="weigh")
    count, total_weight = power_sums[SAMPLE_WEIGHTS]
    if count < MIN_WEIGHTED_SAMPLES:
        raise InputError(
            f"sample_weights must be positive for at least {MIN_WEIGHTED_SAMPLES} samples; "
            f"got {count:.0f}."
        )
    views, variances = dict(data.views), {}
    for name, view in data.views.items():
        means, scales = view.input_means.copy(), view.input_scales.copy()
        if name == SAMPLE_WEIGHTS:
            scales *= total_weight / count
        elif name in power_sums:
            mean, mean_square = power_sums[name].T / total_weight
            variance = np.maximum(mean_square - mean**2, 0) * count / (count - 1)
            std = np.where(data.options.scale & (variance > 1e-12), np.sqrt(variance), 1)
            means[view.used_indices] += mean * view.scale
            scales[view.used_indices] *= std
            variances[name] = variance / std**2
        views[name] = replace(view, input_means=means, input_scales=scales)
    return _replace_views(data, views), variances


def _replace_views(data: BlockDataset, views: dict[str, ViewMetadata]) -> BlockDataset:
    """Rebuild the preprocessors for new means and scales, and convert the subsample to them."""
    preprocessors = {
        name: view.make_preprocessor(
            view.used_indices, imputes=data.preprocessors[name].fill_values is not None
        )
        for name, view in views.items()
    }
    if subsample := data.subsample:
        values = dict(subsample.values)
        for name in values.keys() - {GROUPS}:
            old, new = data.preprocessors[name], preprocessors[name]
            values[name] = (values[name] * old.scale + (old.center - new.center)) / new.scale
        subsample = RowBlock(subsample.indices, values)
    return replace(data, views=views, preprocessors=preprocessors, subsample=subsample)
