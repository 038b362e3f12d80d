"""Parameter types, and validation against the annotations of a method's function."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
)

from daskdep.errors import InputError
from daskdep.views import InputOptions
from daskdep.views.labeled_values import encode_labeled_values


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
type PerView[T] = T | list[T] | dict[str, T]
"""One value for all views, or one per view, in order or by name; see `expand_per_view`."""

MAX_PARAMETER_VALUES = {
    **dict.fromkeys(("n_restarts", "n_chains", "n_steps"), 10**4),
    **dict.fromkeys(("n_components", "n_pcs", "n_bootstrap", "n_subsamples"), 10**5),
    **dict.fromkeys(("n_permutations", "n_draws", "n_warmup"), 10**7),
}
"""Upper bounds that apply in every method that has one of these parameters."""
LABELED_PARAMETERS = ("feature_weights",)
"""Their xarray and pandas values keep their labels."""


def expand_per_view[T](name: str, value: PerView[T], views: Collection[str]) -> dict[str, T]:
    """Return the value of the `PerView` parameter `name` for each view."""
    if isinstance(value, dict) and set(value) == set(views):
        return {view: value[view] for view in views}
    if isinstance(value, list) and len(value) == len(views):
        return dict(zip(views, value, strict=True))
    if isinstance(value, dict | list):
        raise InputError(
            f"{name} needs one value, or one for each of {', '.join(views)}; got {value}."
        )
    return dict.fromkeys(views, value)


def make_parameter_model(
    function: Callable[..., object], input_options: Collection[str], defaults: Mapping[str, object]
) -> type[BaseModel]:
    """Return a model of the keyword-only parameters of `function`, then of `input_options`."""
    fields: dict[str, Any] = {
        name: (
            parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for name in input_options:
        field = InputOptions.model_fields[name]
        annotation: Any = Annotated[field.annotation, field]
        fields.setdefault(name, (annotation, defaults.get(name, field.default)))
    validators: dict[str, Any] = {
        "maximum": field_validator(*MAX_PARAMETER_VALUES, check_fields=False)(_check_maximum)
    }
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    return create_model(function.__name__, __config__=config, __validators__=validators, **fields)


def _check_maximum(value: Any, field: ValidationInfo) -> object:
    maximum = MAX_PARAMETER_VALUES[str(field.field_name)]
    items = list(value.values()) if isinstance(value, dict) else np.ravel(value).tolist()
    if any(isinstance(item, int | float) and item > maximum for item in items):
        raise ValueError(f"the limit is {maximum:,}")
    return value


def validate_parameters[Model: BaseModel](model: type[Model], given: Mapping[str, object]) -> Model:
    """Return `given` as a `model`, or raise an `InputError` that names each invalid parameter."""
    values = {
        name: to_json_value(encode_labeled_values(value) if name in LABELED_PARAMETERS else value)
        for name, value in given.items()
    }
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(_format_validation_error(model, given, error)) from None


def to_json_value(value: object) -> Any:
    """Convert NumPy scalars to Python's, and arrays, tuples and ranges to lists, recursively."""
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def _format_validation_error(
    model: type[BaseModel], arguments: Mapping[str, object], error: ValidationError
) -> str:
    reasons_by_name: dict[str, list[str]] = {}
    for detail in error.errors():
        reasons = reasons_by_name.setdefault(str(detail["loc"][0]), [])
        # The list and dict members of a union reject every scalar, which is not informative.
        if detail["type"] not in ("list_type", "dict_type") or len(detail["loc"]) == 1:
            reasons.append(detail["msg"].removeprefix("Value error, ").removeprefix("Input "))
    messages = []
    for name, reasons in reasons_by_name.items():
        if name not in model.model_fields:
            candidates = difflib.get_close_matches(name, model.model_fields) or model.model_fields
            messages.append(f"there is no parameter {name!r}; try {', '.join(candidates)}")
        elif name not in arguments:
            messages.append(f"{name} is required")
        else:
            explanation = ", or ".join(dict.fromkeys(reasons or ["should be a list"]))
            messages.append(f"{name}={arguments[name]!r:.80} is not valid: {explanation}")
    return f"{model.model_config.get('title', model.__name__)}: {'; '.join(messages)}."
