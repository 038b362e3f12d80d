"""Applies a fitted result to new data."""

import os
from collections.abc import Mapping

import xarray as xr

from daskdep.contract import FittedResult, MemoryEstimate
from daskdep.contract.parameters import validate_parameters
from daskdep.contract.provenance import log_notes, make_result_attributes
from daskdep.contract.result_tree import build_result_tree
from daskdep.contract.time_order import restore_input_order, sort_by_time
from daskdep.contract.view_names import (
    VIEW_NAMES,
    apply_view_names,
    convert_to_input_names,
    rename_in_errors,
    rename_keys,
    restore_input_names,
)
from daskdep.errors import InputError
from daskdep.registry import load_method
from daskdep.views import AlignedViews, InputOptions, open_views
from daskdep_storage.format import check_format
from daskdep_storage.paths import resolve_location
from daskdep_workers.blas import select_blas_threads

type ResultLike = xr.DataTree | str | os.PathLike[str]

TABLE_OPTIONS = ("index", "transpose", "decimal", "encoding", "delimiter")
TRANSFORM_OPTIONS = ("sample_dim", "join", "lag", "missing", "absent_chunks", *TABLE_OPTIONS)
"""The input options that may differ for new data. All but `sample_dim` default to the fit's."""


def transform(result: ResultLike, /, **views: object) -> xr.DataTree:
    """Apply the fitted preprocessing and mapping to new samples of any of the views.

    Parameters
    ----------
    result
        A method's result, or the location of a stored one.
    **views
        New data by view name, such as ``x=new_x``. Features are matched by label. The input
        options `sample_dim`, `join`, `lag`, `missing`, `absent_chunks`, `index`, `transpose`,
        `decimal`, `encoding` and `delimiter` are accepted too.

    Returns
    -------
    xarray.DataTree
        One row for each new sample, lazy if the input is. A sample that a fit would exclude gets
        NaN, or -1 in an integer output.
    """
    transformed = TransformCall("transform", result, views).run()
    log_notes(transformed)
    return transformed


def predict(result: ResultLike, /, **views: object) -> xr.DataTree:
    """Predict the other view, in its original units. The arguments are those of `transform`."""
    predicted = TransformCall("predict", result, views).run()
    log_notes(predicted)
    return predicted


def resolve_result(result: ResultLike) -> xr.DataTree:
    """Open `result` if it is a location, and check its format version."""
    if isinstance(result, str | os.PathLike):
        from daskdep_storage.results import open_result

        return open_result(resolve_location(result), chunked=False)
    if not isinstance(result, xr.DataTree):
        raise InputError(f"Expected a result or its location, not a {type(result).__name__}.")
    check_format(result, "The tree")
    return result


class TransformCall:
    """A call of `transform` or `predict`, with the same interface as `MethodCall`."""

    def __init__(self, operation: str, result: ResultLike, arguments: Mapping[str, object]) -> None:
        tree = restore_input_names(resolve_result(result))
        self.view_names: dict[str, str] = tree.attrs.get(VIEW_NAMES, {})
        input_names = {name: input_name for input_name, name in self.view_names.items()}
        arguments = convert_to_input_names(rename_keys(arguments, input_names), self.view_names)
        self.operation, self.method = operation, load_method(tree.attrs["method"])
        if getattr(self.method, operation) is None or "applied" in tree.attrs:
            producer = tree.attrs.get("applied", self.method.name)
            raise InputError(f"A result of {producer} has no {operation}.")
        specs = {name: self.method.get_view_spec(name) for name in tree.attrs["inputs"]}
        view_names = arguments.keys() - TRANSFORM_OPTIONS
        if not view_names or view_names - specs.keys():
            raise InputError(
                f"{operation} takes new data under the names of the result's views, "
                f"{', '.join(rename_keys(specs, self.view_names))}; got "
                f"{', '.join(sorted(view_names)) or 'none'}."
            )
        self.views = {spec: arguments[name] for name, spec in specs.items() if name in view_names}
        self.fitted = FittedResult(tree, self.method.outputs, specs)
        self.fitted_views = self.fitted.views
        self.options = _merge_input_options(self.fitted.parameters, arguments)

    def open(self, *, keeps_labels_stored: bool = False) -> AlignedViews:
        with rename_in_errors(self.view_names):
            return open_views(
                self.views, self.options, self.fitted_views, keeps_labels_stored=keeps_labels_stored
            )

    def estimate_memory(self, inputs: AlignedViews) -> MemoryEstimate:
        return MemoryEstimate()

    def run(self, inputs: AlignedViews | None = None) -> xr.DataTree:
        inputs = inputs or self.open()
        with rename_in_errors(self.view_names):
            return apply_view_names(self._run_with_input_names(inputs), self.view_names)

    def _run_with_input_names(self, inputs: AlignedViews) -> xr.DataTree:
        fitted, sorted_inputs = self.fitted, sort_by_time(inputs)
        with select_blas_threads(sorted_inputs.max_rank):
            preprocessed = sorted_inputs.run_steps(is_fit=False)
            preprocessed = (
                preprocessed.keep_sparse() if self.method.transforms_sparse_rows else preprocessed
            )
            data = preprocessed.preprocess_like_fit(fitted.views)
            fit = getattr(self.method, self.operation)(fitted, data)
        parameters = fitted.parameters | self.options.model_dump(include=set(TRANSFORM_OPTIONS))
        attrs = make_result_attributes(self.method.name, parameters, sorted_inputs, fit)
        attrs["applied"] = self.operation
        result = build_result_tree(fit, self.method.outputs, fitted.views, attrs)
        if sorted_inputs is inputs:
            return result
        return restore_input_order(result, fit.data.labels, inputs.labels, {})


def _merge_input_options(
    fit_parameters: Mapping[str, object], arguments: Mapping[str, object]
) -> InputOptions:
    inherited = {
        name: value
        for name, value in fit_parameters.items()
        if name in InputOptions.model_fields and name != "sample_dim"
    }
    overrides = {name: value for name, value in arguments.items() if name in TRANSFORM_OPTIONS}
    return validate_parameters(InputOptions, inherited | overrides)
