"""Reads and submits the jobs of a TOML file."""

import itertools
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from daskdep.contract.parameters import validate_parameters
from daskdep.errors import InputError
from daskdep.jobs.job import Job, Location, SchedulerLike, make_request
from daskdep.jobs.output_lock import JobRequest
from daskdep.jobs.spec import TRANSFORM_METHODS, JobSpec
from daskdep.registry import load_method
from daskdep.results.transform import TRANSFORM_OPTIONS
from daskdep.views import View

MAX_JOBS = 10_000
_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


class _JobTable(BaseModel, extra="forbid", title="[[job]]"):
    method: str
    inputs: list[str | dict[str, Any]] | dict[str, str | dict[str, Any]]
    out: str
    result: str | None = None
    name: str | None = None
    parameters: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any] | dict[str, Any], Field(min_length=1)]] = {}
    """A table instead of a list gives each value the label that `out` and `name` show."""


class _GridValue(NamedTuple):
    label: str
    value: Any


def submit_file(
    file: Location, *, scheduler: SchedulerLike | None = None, overwrite: bool = False
) -> list[Job]:
    """Submit the jobs of a TOML file: all of them, or none if one is rejected.

    A job that reads the output of an earlier one waits for it. Paths are relative to the file.
    """
    from daskdep.jobs.submission import enqueue_jobs

    requests = read_requests(file, overwrite=overwrite)
    enqueue_jobs(requests, scheduler)
    return [Job(request.out) for request in requests]


def read_requests(file: Location, *, overwrite: bool) -> list[JobRequest]:
    requests = list(itertools.islice(_iter_requests(Path(file), overwrite), MAX_JOBS + 1))
    if len(requests) > MAX_JOBS:
        raise InputError(f"{file} defines more than {MAX_JOBS:,} jobs.")
    out, count = Counter(request.out for request in requests).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} jobs of {file} write to {out}. In a grid, put each of its keys in "
            'the output, as in out = "ridge-{ridge}.zarr".'
        )
    return requests


def _iter_requests(file: Path, overwrite: bool) -> Iterator[JobRequest]:
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    tables = content.get("job")
    if content.keys() != {"job"} or not isinstance(tables, list) or not tables:
        raise InputError(f"{file} must hold [[job]] tables and nothing else.")
    for number, fields in enumerate(tables, 1):
        try:
            table = validate_parameters(_JobTable, fields if isinstance(fields, dict) else {})
            for values in itertools.product(*map(_label_values, table.grid.values())):
                grid_point = dict(zip(table.grid, values, strict=True))
                yield _make_grid_request(table, _Template(grid_point, file.parent), overwrite)
        except InputError as error:
            raise InputError(f"Job {number} of {file}: {error}") from None


def _label_values(values: list[Any] | dict[str, Any]) -> list[_GridValue]:
    if isinstance(values, dict):
        return list(itertools.starmap(_GridValue, values.items()))
    return [_GridValue(_format_value(value), value) for value in values]


def _format_value(value: object) -> str:
    items = list(value.values()) if isinstance(value, dict) else value
    return "_".join(map(_format_value, items)) if isinstance(items, list) else str(value)


@dataclass
class _Template:
    """Replaces each {KEY} by one point of the grid, and records the keys that the inputs use."""

    grid_point: dict[str, _GridValue]
    base_directory: Path
    used_keys: set[str] = field(default_factory=set)

    def expand_labels(self, text: str) -> str:
        labels = {key: value.label for key, value in self.grid_point.items()}
        return _PLACEHOLDER.sub(lambda match: labels.get(match[1], match[0]), text)

    def expand_values(self, value: Any) -> Any:
        """A string that is only a placeholder becomes the value, of whatever type."""
        if isinstance(value, dict):
            return {key: self.expand_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.expand_values, value))
        if not isinstance(value, str):
            return value
        values = {
            key: self.grid_point[key].value
            for key in _PLACEHOLDER.findall(value)
            if key in self.grid_point
        }
        self.used_keys |= values.keys()
        if value[1:-1] in values:
            return values[value[1:-1]]
        return _PLACEHOLDER.sub(lambda match: _format_value(values.get(match[1], match[0])), value)

    def resolve_path(self, location: object) -> str:
        text = str(location)
        return text if "://" in text else str(self.base_directory / Path(text).expanduser())

    def expand_view(self, value: object) -> View:
        expanded = self.expand_values(value)
        view = View.from_json(expanded) if isinstance(expanded, dict) else View(expanded)
        return View(self.resolve_path(view.source), view.sel, view.steps)


def _make_grid_request(table: _JobTable, template: _Template, overwrite: bool) -> JobRequest:
    is_fit = table.method not in TRANSFORM_METHODS
    positional: list[object] = [template.expand_view(table.result).source] if table.result else []
    views: dict[str, object] = {}
    if isinstance(table.inputs, list):
        positional += map(template.expand_view, table.inputs)
    else:
        views = {name: template.expand_view(view) for name, view in table.inputs.items()}
        views = load_method(table.method).group_by_input(views) if is_fit else views
    parameters = template.expand_values(table.parameters)
    accepted = load_method(table.method).model.model_fields if is_fit else TRANSFORM_OPTIONS
    for key, (_, value) in template.grid_point.items():
        if key.replace("-", "_") in accepted or key not in template.used_keys:
            parameters[key] = value
    parameters = {key.replace("-", "_"): value for key, value in parameters.items()}
    spec = JobSpec.from_call(table.method, *positional, **parameters | views)
    name = table.name and template.expand_labels(table.name)
    out = template.resolve_path(template.expand_labels(table.out))
    return make_request(spec, out, name, overwrite=overwrite)
