"""Adapts the selection and the steps of a fit to new data, for `transform` and `predict`."""

from dataclasses import replace

import numpy as np

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.features import FeatureAxes, get_feature_axes, match_features
from daskdep.views.indexers import Indexers, Selector
from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.steps.arguments import (
    Clr,
    NormalizeTotal,
    StepArguments,
    format_steps,
    parse_steps,
)
from daskdep.views.steps.fitted import FittedSteps
from daskdep.views.view import Selection, View


def uses_fitted_steps(name: str, view: View, fitted: ViewMetadata) -> bool:
    """Return False if `view` asks for no steps, or for steps where the fit had none."""
    if view.steps is None:
        return True
    steps, fitted_steps = parse_steps(view.steps), fitted.steps.steps
    if not (steps and fitted_steps):
        return False
    if len(steps) != len(fitted_steps) or not all(map(_is_same_step, steps, fitted_steps)):
        raise InputError(
            f"{name} was fitted with steps={format_steps(fitted_steps)}; got {view.steps}. Omit "
            "steps to reapply them, or pass steps=[] if the data is already preprocessed."
        )
    return True


def _is_same_step(step: StepArguments, fitted: StepArguments) -> bool:
    """The fit has resolved the automatic arguments."""
    automatic = {
        name: getattr(step, name, None) or value
        for name, value in fitted
        if name in ("by", "along")
    }
    return type(step) is type(fitted) and step.model_copy(update=automatic) == fitted


def inherit_selection(selector: Selector, sel: Selection, fitted: ViewMetadata) -> Selection:
    """Add the keys of the fit that define a population, such as a season or a pressure level.

    Other samples are new by intent, and labeled features are matched by their labels.
    """
    inherited = {}
    for key, value in fitted.steps.sel.items():
        if key in sel or (column := selector.find_column(key)) is None:
            continue
        dims = [selector.dims[axis] for axis in column.axes]
        if selector.sample_axis in column.axes:
            is_inherited = column.is_cyclic
        else:
            is_inherited = not all(_is_matched_by_label(selector, dim, fitted) for dim in dims)
        if is_inherited:
            inherited[key] = value
    return inherited | sel


def _is_matched_by_label(selector: Selector, dim: str, fitted: ViewMetadata) -> bool:
    """Without labels, data that has only as many features as were selected needs no selection."""
    if dim not in fitted.features.dims:
        return False
    features = _get_features(selector)
    labels = (axes.get_index(dim) for axes in (features, fitted.features))
    is_selected = (
        features.shape == fitted.features.shape and features.size < fitted.steps.source_shape[1]
    )
    return is_selected or all(index is not None and index.is_unique for index in labels)


def _get_features(selector: Selector) -> FeatureAxes:
    return get_feature_axes(selector.array, selector.sample_axis)


def restrict_to_fitted(
    selector: Selector, indexers: Indexers, features: FeatureAxes, fitted: ViewMetadata
) -> Indexers:
    """Keep of the selected `features` those that the fit needs, along each labeled dimension."""
    required = fitted.used_indices
    if fitted.steps.has_step(Clr):
        required = np.arange(fitted.features.size)
    columns = match_features(selector.name, features, fitted.features, required)
    indices = dict(indexers.indices)
    positions = np.unravel_index(columns, features.shape) if features.dims else ()
    for dim, kept in zip(features.dims, positions, strict=True):
        if dim in features.coords and dim in fitted.features.coords:
            axis = selector.dims.index(dim)
            indices[axis] = indices.get(axis, np.arange(selector.array.array.shape[axis]))[
                np.unique(kept)
            ]
    return indexers._replace(indices=indices)


def reorder_parameters(
    selector: Selector, features: FeatureAxes, fitted: ViewMetadata
) -> FittedSteps:
    """Return the fit's steps, with their parameters in the order of the new `features`."""
    steps, size = fitted.steps, _get_features(selector).size
    # Gene lists vary between samples, but not to one that is nearer to the selection's size.
    selected_size, source_size = fitted.features.size, steps.source_shape[1]
    is_subset = selected_size < source_size and size**2 < selected_size * source_size
    if steps.has_step(NormalizeTotal) and is_subset:
        raise InputError(
            f"normalize_total was fitted on the {source_size:,} features of "
            f"{selector.name} before sel, but the new data has only {size:,}. Pass all features."
        )
    columns = match_features(selector.name, features, fitted.features, fitted.used_indices)

    def reorder(values: np.ndarray) -> np.ndarray:
        reordered = np.full((*values.shape[:-1], features.size), np.nan, values.dtype)
        reordered[..., columns] = values[..., fitted.used_indices]
        return reordered

    bounds = steps.outlier_bounds
    if bounds is not None:
        limits = reorder(np.stack([bounds.lower, bounds.upper, bounds.fill_values]))
        bounds = OutlierBounds(limits[0], limits[1], limits[2], bounds.is_masked)
    parameters = {name: reorder(values) for name, values in steps.parameters.items()}
    return replace(steps, parameters=parameters, outlier_bounds=bounds)
