"""The names and arguments of the steps."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, ValidationError

from daskdep.errors import InputError

type CalendarPeriod = Literal["month", "dayofyear", "season", "hour", "month_hour"]


class StepArguments(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """The arguments of one step. A value that is not a mapping is the first argument."""


class Anomalies(StepArguments, frozen=True):
    by: CalendarPeriod | None = None
    base: tuple[str, str] | None = None


class Detrend(StepArguments, frozen=True):
    along: Literal["dates", "numbers"] | None = None


class Resample(StepArguments, frozen=True):
    freq: str
    how: Literal["mean", "sum"] = "mean"


class NormalizeTotal(StepArguments, frozen=True):
    target_sum: PositiveFloat = 10_000


class Log1p(StepArguments, frozen=True):
    pass


class Clr(StepArguments, frozen=True):
    pseudocount: PositiveFloat = 1


class Rank(StepArguments, frozen=True):
    pass


STEP_TYPES: dict[str, type[StepArguments]] = {
    "anomalies": Anomalies,
    "detrend": Detrend,
    "resample": Resample,
    "normalize_total": NormalizeTotal,
    "log1p": Log1p,
    "clr": Clr,
    "rank": Rank,
}
STEP_NAMES = {step_type: name for name, step_type in STEP_TYPES.items()}


def normalize_steps(steps: object) -> list[Any]:
    """Validate `steps`, and return them as JSON, without their default arguments."""
    return format_steps(parse_steps(steps))


def format_steps(steps: Sequence[StepArguments]) -> list[Any]:
    arguments = (step.model_dump(mode="json", exclude_defaults=True) for step in steps)
    return [
        {STEP_NAMES[type(step)]: given} if given else STEP_NAMES[type(step)]
        for step, given in zip(steps, arguments, strict=True)
    ]


def parse_steps(steps: object) -> list[StepArguments]:
    items = list(steps) if isinstance(steps, list | tuple) else [steps]
    parsed = [_parse_step(item) for item in items]
    types = [type(step) for step in parsed]
    for index, step_type in enumerate(types):
        if step_type in types[:index]:
            raise InputError(f"steps has {STEP_NAMES[step_type]} twice.")
    if NormalizeTotal in types[1:]:
        raise InputError("normalize_total must be the first step: it needs all raw counts.")
    return parsed


def _parse_step(step: object) -> StepArguments:
    items: list[tuple[Any, Any]] = (
        list(step.items()) if isinstance(step, Mapping) else [(step, None)]
    )
    if len(items) != 1 or not isinstance(items[0][0], str) or items[0][0] not in STEP_TYPES:
        raise InputError(
            f"A step is one of {', '.join(STEP_TYPES)}, or a mapping from one of them to its "
            f"arguments; got {step!r}."
        )
    name, arguments = items[0]
    parameter_names = list(STEP_TYPES[name].model_fields)
    if not isinstance(arguments, Mapping | None):
        arguments = {next(iter(parameter_names), "value"): arguments}
    try:
        return STEP_TYPES[name].model_validate(arguments or {})
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(
            f"The step {name} takes {' and '.join(parameter_names) or 'no arguments'}. "
            f"{detail['loc'][0]}: {detail['msg']}."
        ) from None
