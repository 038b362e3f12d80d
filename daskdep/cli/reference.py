"""Generates docs/reference.md from the methods' signatures, docstrings and declared outputs."""

from collections.abc import Iterable, Mapping, Sequence

import docstring_parser
from pydantic.fields import FieldInfo

from daskdep.contract import Method, Output
from daskdep.contract.outputs import VIEW_OUTPUTS
from daskdep.contract.parameters import MAX_PARAMETER_VALUES
from daskdep.contract.signatures import format_annotation, simplify_annotation
from daskdep.registry import load_all_methods
from daskdep.views import InputOptions, ViewSpec

INTRODUCTION = """\
# Reference

`daskdep methods --reference` generates this page from the methods' signatures. A view is an array,
a table or the location of either; see [Inputs](inputs.md). Where a type has `list`, a tuple or a
NumPy array is accepted too. In an output's dimensions, `...` stands for the view's own feature
dimensions."""

PARAMETER_HEADER = ("parameter", "type", "default", "description")


def render_reference() -> str:
    option_rows = (
        _make_parameter_row(name, field, field.description)
        for name, field in InputOptions.model_fields.items()
    )
    maximum_rows = ((f"`{name}`", f"{value:,}") for name, value in MAX_PARAMETER_VALUES.items())
    sections = [
        INTRODUCTION,
        "## Every method",
        _render_table(PARAMETER_HEADER, option_rows),
        _render_output_table(VIEW_OUTPUTS),
        _render_table(("parameter", "maximum"), maximum_rows),
        *map(render_method_section, load_all_methods().values()),
    ]
    return "\n\n".join(sections)


def render_method_section(method: Method) -> str:
    docstring = docstring_parser.parse(method.__doc__ or "")
    descriptions = {item.arg_name: item.description for item in docstring.params}
    inputs = ", ".join(
        f"{name}=None" if spec.is_optional else name for name, spec in method.inputs.items()
    )
    summary = docstring.short_description or ""
    if operations := [name for name in ("transform", "predict") if getattr(method, name)]:
        summary += f"\nIts result works with `{'` and `'.join(operations)}`."
    rows = [
        _make_input_row(spec, descriptions[name])
        for name, spec in method.inputs.items()
        if name in descriptions
    ]
    rows += [
        _make_parameter_row(name, field, descriptions.get(name) or field.description)
        for name, field in method.model.model_fields.items()
        if name in method.own_parameters or name in descriptions
    ]
    outputs = {path: output for path, output in method.outputs.items() if path not in VIEW_OUTPUTS}
    parameter_tables = [_render_table(PARAMETER_HEADER, rows)] if rows else []
    return "\n\n".join(
        [f"## {method.name}({inputs})", summary, *parameter_tables, _render_output_table(outputs)]
    )


def _make_input_row(spec: ViewSpec, description: str | None) -> tuple[str, ...]:
    kind = "list or mapping of views" if spec.is_variadic else "view"
    return f"`{spec.name}`", kind, "`None`" if spec.is_optional else "required", description or ""


def _make_parameter_row(name: str, field: FieldInfo, description: str | None) -> tuple[str, ...]:
    annotation = format_annotation(simplify_annotation(field.annotation))
    default = "required" if field.is_required() else f"`{field.default!r}`"
    return f"`{name}`", f"`{annotation}`", default, description or ""


def _render_output_table(outputs: Mapping[str, Output]) -> str:
    rows = (
        (f"`{path}`", ", ".join(output.dims), output.description + " (optional)" * output.optional)
        for path, output in outputs.items()
    )
    return _render_table(("output", "dimensions", "description"), rows)


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_render_row(header), "|---" * len(header) + "|", *map(_render_row, rows)])


def _render_row(cells: Sequence[str]) -> str:
    escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"
