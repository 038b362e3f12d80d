"""The decorator that turns a typed function into a public method."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, update_wrapper
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict, Unpack

import numpy as np
import xarray as xr
from pydantic import BaseModel

from daskdep.contract.fitted import FittedResult
from daskdep.contract.memory import MemoryEstimate, MemoryRequirement
from daskdep.contract.outputs import VIEW, VIEW_OUTPUTS, Fit, Output, make_view_outputs
from daskdep.contract.parameters import make_parameter_model, validate_parameters
from daskdep.contract.provenance import log_notes, make_result_attributes
from daskdep.contract.result_tree import build_result_tree
from daskdep.contract.signatures import make_signature
from daskdep.contract.time_order import restore_input_order, sort_by_time
from daskdep.contract.view_names import apply_view_names, convert_to_input_names, rename_in_errors
from daskdep.errors import InputError
from daskdep.progress import show_progress
from daskdep.views import AlignedViews, BlockDataset, InputOptions, View, ViewSpec, open_views
from daskdep.views.opening import is_location
from daskdep_storage.paths import StoragePath, resolve_location
from daskdep_workers.blas import select_blas_threads

type TransformFunction = Callable[[FittedResult, BlockDataset], Fit]

DEFAULT_INPUTS = (ViewSpec("x"), ViewSpec("y"))


class Example(NamedTuple):
    """A small input, as NumPy arrays by view name, on which a method runs in under a second."""

    views: dict[str, np.ndarray]
    parameters: Mapping[str, Any] = {}
    transform_tolerance: float = 1e-8
    """The maximum difference between `transform` of these views and the fit, relative to the
    largest magnitude in each output."""


class MethodDeclaration(TypedDict):
    """The arguments of the `method` decorator."""

    inputs: NotRequired[Sequence[ViewSpec]]
    """By default `x` and `y`."""
    outputs: Mapping[str, Output]
    example: Callable[[np.random.Generator], Example]
    memory: Callable[[AlignedViews, Any], MemoryEstimate]
    """Receives the inputs and an instance of `Method.model`."""
    transform: NotRequired[TransformFunction]
    predict: NotRequired[TransformFunction]
    keeps_order: NotRequired[bool]
    """Disables sorting by time, for a method whose parameters refer to rows by index."""
    transforms_sparse_rows: NotRequired[bool]
    """Whether `transform` and `predict` accept `SparseRows`; see `AlignedViews.keep_sparse`."""
    option_defaults: NotRequired[Mapping[str, object]]
    """The input options whose default differs from that in `InputOptions`."""


def method(**declaration: Unpack[MethodDeclaration]) -> Callable[[Callable[..., Fit]], Method]:
    """Decorate `function(inputs, *, parameters...) -> Fit` to make it a public method.

    The annotations validate the parameters and the NumPy-style docstring describes them, for
    Python, the command line and job specs alike.
    """
    return partial(Method, **declaration)


class Method:
    """A callable that takes views and parameters, and returns an `xarray.DataTree`."""

    def __init__(
        self, function: Callable[..., Fit], **declaration: Unpack[MethodDeclaration]
    ) -> None:
        update_wrapper(self, function)
        inputs = declaration.get("inputs", DEFAULT_INPUTS)
        self.function, self.name = function, function.__name__
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {**declaration["outputs"], **VIEW_OUTPUTS}
        self.example, self.memory = declaration["example"], declaration["memory"]
        self.transform, self.predict = declaration.get("transform"), declaration.get("predict")
        has_unpaired_input = not all(spec.is_paired for spec in inputs)
        self.keeps_order = declaration.get("keeps_order", False) or has_unpaired_input
        self.transforms_sparse_rows = declaration.get("transforms_sparse_rows", False)
        self.option_defaults = declaration.get("option_defaults", {})
        self.variadic_input = next((spec for spec in inputs if spec.is_variadic), None)
        self.own_parameters = list(inspect.signature(function).parameters)[1:]

    def __call__(self, /, *views: object, **parameters: object) -> xr.DataTree:
        with show_progress():
            result = self.bind(*views, **parameters).run()
        log_notes(result)
        return result

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<daskdep method {self.name}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return make_signature(self.inputs.values(), self.model.model_fields)

    @cached_property
    def model(self) -> type[BaseModel]:
        """The method's own parameters, followed by the input options that apply to it."""
        specs = [spec for spec in self.inputs.values() if spec.is_paired]
        is_applicable = {
            "target": any(spec.kind == "target" for spec in specs),
            "lag": any(spec.is_variadic or spec.name == "y" for spec in specs),
            "join": len(specs) > 1 or any(spec.is_variadic for spec in specs),
        }
        options = [name for name in InputOptions.model_fields if is_applicable.get(name, True)]
        return make_parameter_model(self.function, options, self.option_defaults)

    def bind(self, /, *views: object, **parameters: object) -> MethodCall:
        """Assign the views to the inputs and validate the parameters, without opening any view."""
        views, parameters, view_names = self._extract_named_views(views, parameters)
        arguments = self._name_positional_views(views, parameters)
        bound_views: dict[ViewSpec, object] = {}
        for name, spec in self.inputs.items():
            view = arguments.pop(name, None)
            if view is None and not spec.is_optional:
                raise InputError(f"{self.name} needs the input {name}.")
            if view is not None:
                bound_views |= self._bind_variadic(spec, view) if spec.is_variadic else {spec: view}
        validated = validate_parameters(self.model, arguments)
        is_pairwise = getattr(validated, "missing", None) == "pairwise"
        if is_pairwise and not any(spec.allows_missing_values for spec in bound_views):
            raise InputError(f'{self.name} does not support missing="pairwise".')
        return MethodCall(self, bound_views, validated).with_view_names(view_names)

    def group_by_input(self, views: Mapping[str, Any]) -> dict[str, Any]:
        """Convert named views to keyword arguments. Undeclared names form the variadic input."""
        undeclared = {name: view for name, view in views.items() if name not in self.inputs}
        if self.variadic_input is None or not undeclared:
            return dict(views)
        declared = {name: view for name, view in views.items() if name in self.inputs}
        return declared | {self.variadic_input.name: undeclared}

    def get_view_spec(self, view: str) -> ViewSpec:
        """Return the input that the view with this name in a result was bound to."""
        spec = self.inputs.get(view, self.variadic_input)
        if spec is None:
            raise InputError(f"{self.name} has no input {view!r}.")
        return replace(spec, name=view)

    def accepts_view_name(self, name: object) -> bool:
        """Return whether `name` is valid for a variadic view, which becomes a result's group."""
        reserved_names = {path.partition("/")[0] for path in self.outputs} - {VIEW, "x", "y"}
        reserved_names |= {dim for output in self.outputs.values() for dim in output.dims}
        return (
            isinstance(name, str)
            and bool(re.fullmatch(r"[^\W_][\w -]*", name))
            and name not in reserved_names | set(self.inputs)
        )

    def _extract_named_views(
        self, views: tuple[object, ...], keywords: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object], dict[str, str]]:
        """Take views that are named by keywords, a mapping or MuData; return x's and y's names."""
        takes_several = any(
            not spec.is_optional and (spec.is_variadic or spec.name == "y")
            for spec in self.inputs.values()
        )
        is_container = (
            len(views) == 1 and "y" not in keywords and (takes_several or not is_location(views[0]))
        )
        named = _get_view_mapping(views[0]) if is_container else None
        if not views and not keywords.keys() & {"x", "y"}:
            known = {*self.inputs, *self.model.model_fields}
            named = {
                key: view for key, view in keywords.items() if key not in known and _is_view(view)
            }
            if len(named) < 2:
                return views, keywords, {}
            keywords = {key: value for key, value in keywords.items() if key not in named}
        if named is None or next(iter(self.inputs.values())).is_variadic:
            return (views if named is None else (named,)), keywords, {}
        if len(named) != 2 or not {"x", "y"} <= self.inputs.keys():
            inputs = [name for name, spec in self.inputs.items() if not spec.is_keyword_only]
            raise InputError(
                f"{self.name} takes {' and '.join(inputs)}; got the views "
                f"{', '.join(map(str, named))}."
            )
        if named.keys() == {"x", "y"}:
            return (named["x"], named["y"]), keywords, {}
        names = dict(zip(("x", "y"), named, strict=True))
        return tuple(named.values()), convert_to_input_names(keywords, names), names

    def require_view_names(self, names: Iterable[object]) -> None:
        for name in names:
            if not self.accepts_view_name(name):
                raise InputError(
                    f"A view cannot be named {name!r}. Use letters, digits, _ and -, and not the "
                    "name of an input or output."
                )

    def _name_positional_views(
        self, views: tuple[object, ...], keywords: Mapping[str, object]
    ) -> dict[str, object]:
        """Return all arguments by name. Extra positional views belong to the variadic input."""
        arguments = dict(keywords)
        specs = [spec for spec in self.inputs.values() if not spec.is_keyword_only]
        if specs[0].is_variadic and not views and {"x", "y"} <= arguments.keys():
            views = arguments.pop("x"), arguments.pop("y")
        if specs[-1].is_variadic and len(views) > len(specs):
            variadic_start = len(specs) - 1
            views = (*views[:variadic_start], list(views[variadic_start:]))
        names = [spec.name for spec in specs]
        if len(views) > len(names) or arguments.keys() & names[: len(views)]:
            raise InputError(f"{self.name} takes {' and '.join(names)}, then parameters by name.")
        return arguments | dict(zip(names, views, strict=False))

    def _bind_variadic(self, spec: ViewSpec, views: object) -> dict[ViewSpec, object]:
        if isinstance(views, list | tuple):
            views = dict(zip(_make_default_view_names(len(views)), views, strict=True))
        named = _get_view_mapping(views)
        if named is None or len(named) < (1 if spec.is_optional else 2):
            raise InputError(
                f"{self.name} needs {spec.name} as a mapping or list of several views."
            )
        self.require_view_names(named)
        return {replace(spec, name=name): view for name, view in named.items()}


def _get_view_mapping(value: object) -> Mapping[str, object] | None:
    """Return the views of a mapping or of MuData. An `xarray.Dataset` is one view."""
    if is_location(value) and os.fspath(value).endswith(".h5mu"):
        from daskdep_storage.readers.anndata import list_modalities

        location = resolve_location(value)
        return {name: f"{location}/{name}" for name in list_modalities(StoragePath(location))}
    modalities = getattr(value, "mod", None) if hasattr(value, "obs_names") else value
    is_mapping = isinstance(modalities, Mapping) and not isinstance(modalities, xr.Dataset)
    return modalities if is_mapping else None  # type: ignore[return-value]


def _is_view(value: object) -> bool:
    return isinstance(value, View | str | os.PathLike | list | xr.Dataset) or bool(
        getattr(value, "shape", ())
    )


def _make_default_view_names(count: int) -> list[str]:
    return ["x", "y"][:count] if count <= 2 else [f"view_{index}" for index in range(count)]


@dataclass(frozen=True)
class MethodCall:
    """A method with its unopened views and its validated parameters."""

    method: Method
    views: dict[ViewSpec, object]
    parameters: BaseModel
    view_names: dict[str, str] = field(default_factory=dict)
    """The user's names for x and y, if any."""
    fitted_views: ClassVar[None] = None

    @property
    def options(self) -> InputOptions:
        fields = InputOptions.model_fields
        return InputOptions(**{name: value for name, value in self.parameters if name in fields})

    def with_view_names(self, names: dict[str, str]) -> MethodCall:
        self.method.require_view_names(names.values())
        return replace(self, view_names=names)

    def open(self, *, keeps_labels_stored: bool = False) -> AlignedViews:
        """Open and align the views, without reading their values; see `open_views`."""
        keeps_labels_stored &= not self.method.keeps_order  # Its parameters may name samples.
        with rename_in_errors(self.view_names):
            return open_views(self.views, self.options, keeps_labels_stored=keeps_labels_stored)

    def estimate_memory(self, inputs: AlignedViews) -> MemoryEstimate:
        return self.method.memory(inputs, self.parameters)

    def run(self, inputs: AlignedViews | None = None) -> xr.DataTree:
        """Check the memory requirement, fit, and label the outputs. `inputs` is from `open`."""
        inputs = inputs or self.open()
        with rename_in_errors(self.view_names):
            return apply_view_names(self._run_with_input_names(inputs), self.view_names)

    def _run_with_input_names(self, inputs: AlignedViews) -> xr.DataTree:
        method = self.method
        sorted_inputs = inputs if method.keeps_order else sort_by_time(inputs)
        estimate = self.estimate_memory(sorted_inputs)
        MemoryRequirement.from_estimate(method.name, sorted_inputs, estimate).require_fit()
        preprocessed = sorted_inputs.run_steps()
        fit = self._fit(preprocessed)
        result = self._build_result(preprocessed, fit)
        if sorted_inputs is inputs:
            return result
        return restore_input_order(result, fit.data.labels, inputs.labels, method.outputs)

    def _fit(self, inputs: AlignedViews) -> Fit:
        parameters = {name: getattr(self.parameters, name) for name in self.method.own_parameters}
        with select_blas_threads(inputs.max_rank):
            return self.method.function(inputs, **parameters)

    def _build_result(self, inputs: AlignedViews, fit: Fit) -> xr.DataTree:
        views = {name: view for dataset in fit.datasets for name, view in dataset.views.items()}
        fit = replace(fit, values=make_view_outputs(views) | dict(fit.values))
        parameters = self.parameters.model_dump(mode="json")
        attrs = make_result_attributes(self.method.name, parameters, inputs, fit)
        return build_result_tree(fit, self.method.outputs, views, attrs)
