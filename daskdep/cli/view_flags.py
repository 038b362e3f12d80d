"""The flags --sel and --steps, which turn a job's inputs into views."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from daskdep.cli.parameters import parse_json_or_string

if TYPE_CHECKING:
    from daskdep.jobs.spec import InputSpec, JobSpec

_RANGE_END = r"(\d{4}-\d\d(?:-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?)?|[-+]?[\d.]+(?:e[-+]?\d+)?)"
_RANGE = re.compile(rf"{_RANGE_END}?:{_RANGE_END}?")


def make_view_options() -> list[click.Parameter]:
    return [
        click.Option(
            ["--sel"],
            multiple=True,
            metavar="[VIEW:]KEY=VALUE",
            help="Select samples or features, of one view or all. VALUE is a label, a list "
            "(12,1,2), a range (30:-30), @FILE with one label per line, or JSON. Repeatable.",
        ),
        click.Option(
            ["--steps"],
            multiple=True,
            metavar="[VIEW:]STEP,...",
            help="Preprocess one view or all: anomalies, detrend, resample=FREQ, normalize_total, "
            "log1p, clr, rank; or a JSON list. Repeatable.",
        ),
    ]


def apply_view_flags(
    spec: JobSpec, side_inputs: Sequence[str], sel_flags: Sequence[str], step_flags: Sequence[str]
) -> JobSpec:
    """A flag without VIEW applies to every input but `side_inputs`."""
    from daskdep.views import View

    inputs = spec.input_specs
    sel = {input_name: dict(each.sel) for input_name, each in inputs.items()}
    steps = {input_name: each.steps for input_name, each in inputs.items()}
    for flag in sel_flags:
        input_names, text = _split_view_prefix(flag, inputs, side_inputs)
        selection = _parse_selection(text)
        for input_name in input_names:
            if repeated := sel[input_name].keys() & selection.keys():
                raise click.UsageError(f"--sel has the key {min(repeated)} twice for one view.")
            sel[input_name] |= selection
    for flag in step_flags:
        input_names, text = _split_view_prefix(flag, inputs, side_inputs)
        for input_name in input_names:
            steps[input_name] = [*(steps[input_name] or ()), *_parse_steps(text)]
    updated = {}
    for input_name, each in inputs.items():
        view = View(each.source, sel[input_name], steps[input_name])
        updated[input_name] = each.model_copy(
            update={"sel": view.sel, "steps": view.steps}
        ).simplify()
    return spec.model_copy(update={"inputs": updated})


def _split_view_prefix(
    flag: str, inputs: dict[str, InputSpec], side_inputs: Sequence[str]
) -> tuple[list[str], str]:
    match = re.fullmatch(r"([\w -]+):(.*)", flag, re.DOTALL)
    if match is None:
        return [input_name for input_name in inputs if input_name not in side_inputs], flag
    input_names = [
        input_name for input_name, each in inputs.items() if match[1] in (input_name, each.name)
    ]
    if not input_names:
        names = ", ".join(each.name or input_name for input_name, each in inputs.items())
        raise click.UsageError(f"{flag!r} starts with no view's name; the views are {names}.")
    return input_names, match[2]


def _parse_selection(text: str) -> dict[str, Any]:
    if text.startswith("{"):
        return parse_json(text)
    key, separator, value = text.partition("=")
    if not separator:
        raise click.UsageError(f"--sel takes [VIEW:]KEY=VALUE; got {text!r}.")
    if value.startswith("@"):
        try:
            lines = Path(value[1:]).expanduser().read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise click.UsageError(f"Cannot read the labels for --sel {key}: {error}") from error
        return {key: [line.strip() for line in lines if line.strip()]}
    if value.startswith(("[", "{", '"')):
        return {key: parse_json(value)}
    if not re.fullmatch(_RANGE_END, value) and (match := _RANGE.fullmatch(value)):
        return {key: slice(*(end and parse_json_or_string(end) for end in match.groups()))}
    labels = [_parse_label(label.strip()) for label in value.split(",")]
    return {key: labels if len(labels) > 1 else labels[0]}


def _parse_label(text: str) -> object:
    """Numbers stay text, which matches a numeric column too, and keeps a label such as 1.10."""
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_steps(text: str) -> list[object]:
    if text.startswith("["):
        return parse_json(text)
    items = (item.strip().partition("=") for item in text.split(",") if item.strip())
    return [{name: parse_json_or_string(value)} if value else name for name, _, value in items]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.UsageError(f"{text!r} is not valid JSON: {error}") from error
