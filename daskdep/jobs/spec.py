"""The JSON specification of a job."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from daskdep.contract import MethodCall
from daskdep.contract.parameters import to_json_value, validate_parameters
from daskdep.errors import InputError
from daskdep.registry import load_method
from daskdep.results.transform import TRANSFORM_OPTIONS, TransformCall
from daskdep.views import View
from daskdep.views.opening import is_location
from daskdep.views.view import as_view
from daskdep_storage.paths import resolve_location
from daskdep_storage.records import JobRecords

if TYPE_CHECKING:
    from daskdep.jobs.staging import InputCopy

TRANSFORM_METHODS = ("transform", "predict")


class InputSpec(BaseModel, frozen=True, extra="forbid"):
    """An input that is more than a location."""

    source: str | None = None
    copy_id: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")
    """Identifies the copy in the job's directory of a source that is not a location."""
    sel: dict[str, Any] = {}
    steps: list[Any] | None = None
    name: str | None = None
    """The user's name for the input x or y."""

    def simplify(self) -> str | InputSpec:
        return self.source if self.source and self == InputSpec(source=self.source) else self

    def open_view(self, records: JobRecords) -> View:
        from daskdep_storage.staged_inputs import StagedInput

        source: object = self.source
        if self.copy_id is not None:
            source = StagedInput(records.get_input_directory(self.copy_id)).open()
        return View(source, self.sel, self.steps)


class JobSpec(BaseModel, frozen=True, extra="forbid"):
    """Locations are absolute and parameters complete, so equal jobs have equal specs."""

    version: Literal[1] = 1
    method: str
    """A method's name, or one of `TRANSFORM_METHODS`."""
    inputs: dict[str, str | InputSpec]
    parameters: dict[str, Any]
    result: str | None = None
    """The location of the result that `transform` or `predict` applies."""

    @classmethod
    def from_call(cls, method: str, /, *inputs: Any, **parameters: Any) -> JobSpec:
        """Validate the arguments of a call whose sources are locations, without opening any."""
        return plan_job(method, *inputs, **parameters)[0]

    @classmethod
    def from_record(cls, fields: Mapping[str, Any]) -> JobSpec:
        return validate_parameters(cls, fields)

    @property
    def input_specs(self) -> dict[str, InputSpec]:
        return {
            name: InputSpec(source=value) if isinstance(value, str) else value
            for name, value in self.inputs.items()
        }

    @property
    def locations(self) -> list[str]:
        sources = (spec.source for spec in self.input_specs.values())
        return list(filter(None, [self.result, *sources]))

    @property
    def copy_ids(self) -> list[str]:
        return [spec.copy_id for spec in self.input_specs.values() if spec.copy_id]

    def bind_call(self, records: JobRecords) -> MethodCall | TransformCall:
        specs = self.input_specs
        views = {name: spec.open_view(records) for name, spec in specs.items()}
        if self.method in TRANSFORM_METHODS:
            return TransformCall(self.method, self.result or "", views | self.parameters)
        method = load_method(self.method)
        if duplicates := sorted(self.parameters.keys() & {*method.inputs, *self.inputs}):
            raise InputError(f"The spec has the input {duplicates[0]} among its parameters.")
        call = method.bind(**method.group_by_input(views) | self.parameters)
        return call.with_view_names(
            {input_name: spec.name for input_name, spec in specs.items() if spec.name}
        )


def plan_job(method: str, /, *inputs: Any, **parameters: Any) -> tuple[JobSpec, list[InputCopy]]:
    """Return the spec of a call, and the copies to make of its sources that are not locations."""
    if method not in TRANSFORM_METHODS:
        call = load_method(method).bind(*inputs, **parameters)
        views = {spec.name: as_view(view) for spec, view in call.views.items()}
        copies = _plan_copies(call) if _needs_copies(views) else {}
        return JobSpec(
            method=call.method.name,
            inputs=_make_input_specs(views, copies, call.view_names),
            parameters=call.parameters.model_dump(mode="json"),
        ), list(copies.values())
    if len(inputs) != 1 or not is_location(inputs[0]):
        raise InputError(
            f"A {method} job takes the location of a result, then new data by the views' names."
        )
    options = {name: parameters[name] for name in TRANSFORM_OPTIONS if name in parameters}
    views = {name: as_view(view) for name, view in parameters.items() if name not in options}
    copies = {}
    if _needs_copies(views):
        transform = TransformCall(method, inputs[0], parameters)
        views = {spec.name: as_view(view) for spec, view in transform.views.items()}
        copies = _plan_copies(transform)
    return JobSpec(
        method=method,
        inputs=_make_input_specs(views, copies, {}),
        parameters=to_json_value(options),
        result=resolve_location(inputs[0]),
    ), list(copies.values())


def _needs_copies(views: Mapping[str, View]) -> bool:
    return not all(is_location(view.source) for view in views.values())


def _plan_copies(call: MethodCall | TransformCall) -> dict[str, InputCopy]:
    from daskdep.jobs.staging import plan_copies

    return plan_copies(call)


def _make_input_specs(
    views: Mapping[str, View], copies: Mapping[str, InputCopy], view_names: Mapping[str, str]
) -> dict[str, str | InputSpec]:
    return {
        name: InputSpec(
            source=None if name in copies else resolve_location(view.source),
            copy_id=copies[name].identifier if name in copies else None,
            sel=view.sel,
            steps=view.steps,
            name=view_names.get(name),
        ).simplify()
        for name, view in views.items()
    }
