"""Converts a method's parameters to command-line options, and parses their values and inputs."""

import json
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from daskdep.contract import Method


def to_kebab_case(name: str) -> str:
    return name.replace("_", "-")


def make_field_options(
    fields: Mapping[str, FieldInfo], descriptions: Mapping[str, str]
) -> list[click.Parameter]:
    """Return an option for each field. A boolean takes `--name`, `--name false` or `--no-name`."""
    from daskdep.contract.signatures import list_union_members, simplify_annotation

    options: list[click.Parameter] = []
    for name, field in fields.items():
        flag = to_kebab_case(name)
        help_text = " ".join((descriptions.get(name) or field.description or "").split())
        if not field.is_required() and field.default is not None:
            help_text += f"  [default: {field.default}]"
        if bool in list_union_members(simplify_annotation(field.annotation)):
            options += [
                click.Option(
                    [f"--{flag}"],
                    is_flag=False,
                    flag_value="true",
                    metavar="[BOOL]",
                    help=help_text,
                ),
                click.Option([f"--no-{flag}"], is_flag=True, hidden=True),
            ]
        else:
            options.append(click.Option([f"--{flag}"], metavar="VALUE", help=help_text))
    return options


def parse_field_values(
    fields: Mapping[str, FieldInfo], option_values: Mapping[str, Any]
) -> dict[str, object]:
    """Return the value of each field whose option was passed."""
    values: dict[str, object] = {}
    for name, field in fields.items():
        if option_values.get(f"no_{name}"):
            values[name] = False
        elif option_values[name] is not None:
            values[name] = _parse_value(field, option_values[name])
    return values


def _parse_value(field: FieldInfo, text: str) -> object:
    """Return the first valid interpretation of `text`, or else the first, for the error message."""
    from pydantic import TypeAdapter

    adapter: TypeAdapter[object] = TypeAdapter(field.rebuild_annotation())
    candidates = list(_iter_interpretations(text))
    for candidate in candidates:
        with suppress(ValueError):
            adapter.validate_python(candidate)
            return candidate
    return candidates[0]


def _iter_interpretations(text: str) -> Iterator[object]:
    """Yield `text` as a mapping (x=0.1,y=0.2), a list (0.1,0.2), JSON, a string, and None."""
    items = text.split(",")
    if len(items) > 1 and not text.startswith(("[", "{")):
        pairs = [item.partition("=") for item in items]
        if all(separator for _, separator, _ in pairs):
            yield {key: parse_json_or_string(value) for key, _, value in pairs}
        yield [parse_json_or_string(item) for item in items]
    if match := re.fullmatch(r"(\w[\w-]*)=(.+)", text):
        yield {match[1]: parse_json_or_string(match[2])}
    yield from (parse_json_or_string(text), text, [parse_json_or_string(text)])
    if text.lower() == "none":
        yield None


def parse_json_or_string(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


class InputOptionsCommand(click.Command):
    """A command with some fields of `InputOptions`, which its callback gets as `input_options`.

    `option_names` is the "module:attribute" of the field names. It is imported on first use.
    """

    def __init__(self, *arguments: Any, option_names: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._option_names = option_names

    @cached_property
    def _fields(self) -> dict[str, FieldInfo]:
        from daskdep.views import InputOptions

        names = pkgutil.resolve_name(self._option_names)
        return {name: InputOptions.model_fields[name] for name in names}

    @cached_property
    def _options(self) -> list[click.Parameter]:
        return make_field_options(self._fields, {})

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        return [*super().get_params(context), *self._options]

    def invoke(self, context: click.Context) -> object:
        names = [str(option.name) for option in self._options]
        option_values = {name: context.params.pop(name) for name in names}
        context.params["input_options"] = parse_field_values(self._fields, option_values)
        return super().invoke(context)


def split_inputs(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the positional locations, and those passed as NAME=LOCATION."""
    positional, named = [], {}
    for argument in arguments:
        match = re.fullmatch(r"(\w[\w-]*)=(.+)", argument)
        if match is None:
            positional.append(argument)
        elif match[1] in named:
            raise click.UsageError(f"Two inputs have the same name, {match[1]}.")
        else:
            named[match[1]] = match[2]
    return positional, named


def parse_method_inputs(
    method: Method, arguments: Sequence[str]
) -> tuple[list[str], dict[str, object]]:
    """Return the positional and keyword views of a call.

    Variadic views are named after their files or arrays, if those names are valid and distinct.
    """
    positional, named = split_inputs(arguments)
    if method.variadic_input is not None and len(arguments) > 1:
        stems = [PurePath(location).name.partition(".")[0] for location in positional]
        if all(map(method.accepts_view_name, stems)) and len({*stems, *named}) == len(arguments):
            positional, named = [], dict(zip(stems, positional, strict=True)) | named
    return positional, method.group_by_input(named)
