"""The public signature of a method, with plain types instead of aliases and constraints."""

import operator
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from inspect import Parameter, Signature
from types import GenericAlias, NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    Protocol,
    TypeAliasType,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import xarray as xr
from numpy.typing import ArrayLike
from pydantic.fields import FieldInfo

from daskdep.views import View, ViewSpec

type Annotation = Any
"""A type expression. Python 3.14 has no static type for one."""


class SupportsShape(Protocol):
    """An array that NumPy may not convert, such as a sparse matrix or an AnnData object."""

    @property
    def shape(self) -> object: ...


type ViewLike = ArrayLike | SupportsShape | xr.Dataset | View | str | os.PathLike[str]
"""An array, a table, or the location of either."""


def make_signature(inputs: Collection[ViewSpec], fields: Mapping[str, FieldInfo]) -> Signature:
    """Return the signature of a method with these inputs and validated parameters."""
    parameters = [parameter for spec in inputs for parameter in _make_input_parameters(spec)]
    parameters += [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.is_required() else field.default,
            annotation=simplify_annotation(field.annotation),
        )
        for name, field in fields.items()
    ]
    return Signature(parameters, return_annotation=xr.DataTree)


def _make_input_parameters(spec: ViewSpec) -> Iterator[Parameter]:
    """A variadic input takes a list, a mapping, several positional views, or `x` and `y`."""
    optional_view: Annotation = ViewLike | None
    kind = Parameter.KEYWORD_ONLY if spec.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD
    if spec.is_variadic:
        views: Annotation = ViewLike | Sequence[ViewLike] | Mapping[str, ViewLike] | None
        yield Parameter(spec.name, kind, default=None, annotation=views)
        yield Parameter(f"more_{spec.name}", Parameter.VAR_POSITIONAL, annotation=ViewLike)
        for name in ("x", "y"):
            yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=optional_view)
    elif spec.is_optional:
        yield Parameter(spec.name, kind, default=None, annotation=optional_view)
    else:
        yield Parameter(spec.name, kind, annotation=ViewLike)


def simplify_annotation(
    annotation: Annotation, type_arguments: Mapping[object, Annotation] | None = None
) -> Annotation:
    """Expand `type` aliases and remove `Annotated` metadata, at every depth.

    `type_arguments` holds the values of the type parameters of the alias being expanded.
    """
    if isinstance(annotation, TypeAliasType):
        return simplify_annotation(annotation.__value__)
    if isinstance(annotation, TypeVar):
        return (type_arguments or {}).get(annotation, Any)
    origin: Annotation = get_origin(annotation)
    if origin is None:
        return NoneType if annotation is None else annotation
    if origin is Literal:
        return origin[tuple(map(_expand_literal_alias, get_args(annotation)))]
    if origin is Annotated:
        return simplify_annotation(get_args(annotation)[0], type_arguments)
    arguments = tuple(simplify_annotation(item, type_arguments) for item in get_args(annotation))
    if isinstance(origin, TypeAliasType):
        bindings: dict[object, Annotation] = dict(
            zip(origin.__type_params__, arguments, strict=True)
        )
        return simplify_annotation(origin.__value__, bindings)
    return reduce(operator.or_, arguments) if origin is Union else GenericAlias(origin, arguments)


def _expand_literal_alias(value: object) -> object:
    """An argument of `Literal` may be an alias of another `Literal`."""
    return simplify_annotation(value) if isinstance(value, TypeAliasType) else value


def list_union_members(annotation: Annotation) -> tuple[Annotation, ...]:
    """Return the members of a union, or any other annotation as the only member."""
    return get_args(annotation) if get_origin(annotation) is Union else (annotation,)


def format_annotation(annotation: Annotation, *, abstract_containers: bool = False) -> str:
    """Return a simplified annotation as source code, with `None` last.

    With `abstract_containers`, lists and tuples become `Sequence` and dicts become `Mapping`.
    Validation converts them all, and a type checker would otherwise reject a `list[float]` for a
    `list[float | None]`.
    """
    members = sorted(list_union_members(annotation), key=lambda member: member is NoneType)
    names = (_format_member(member, abstract_containers) for member in members)
    return " | ".join(dict.fromkeys(names))


def _format_member(annotation: Annotation, abstract_containers: bool) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return {NoneType: "None", Ellipsis: "..."}.get(annotation) or annotation.__name__
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    names = [format_annotation(item, abstract_containers=abstract_containers) for item in arguments]
    if abstract_containers and origin is dict:
        return f"Mapping[{', '.join(names)}]"
    if abstract_containers and origin in (list, tuple):
        sequence = f"Sequence[{' | '.join(dict.fromkeys(n for n in names if n != '...'))}]"
        may_be_matrix = arguments[0] is Any or get_origin(arguments[0]) in (list, tuple)
        return f"{sequence} | SupportsShape" if may_be_matrix else sequence
    return f"{origin.__name__}[{', '.join(names)}]"
