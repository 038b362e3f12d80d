"""The user's names for the views x and y. Methods see only x and y; results and messages do not."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import xarray as xr

from daskdep.errors import InputError

VIEW_NAMES = "view_names"
"""The key in a result's `attrs` of the mapping from x and y to their names."""

_INPUT_NAME_OR_LITERAL = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|\([^()]*[:=][^()]*\)|(?<![\w./-])([xy])(?![\w=-]|\.\w)"""
)
"""x or y as a word. Quoted labels, paths and lists of dimensions such as (y=3, x=4) are not."""


def rename_in_message(message: str, names: Mapping[str, str]) -> str:
    return _INPUT_NAME_OR_LITERAL.sub(lambda match: names.get(match[1], match[0]), message)


@contextmanager
def rename_in_errors(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (rename_in_message(str(error), names),)
        raise


def apply_view_names(result: xr.DataTree, names: Mapping[str, str]) -> xr.DataTree:
    """Rename the groups x and y of a result, and their entries in its attributes."""
    if not names:
        return result
    notes = [rename_in_message(note, names) for note in result.attrs["notes"]]
    return _rename_groups(result, names, {"notes": notes, VIEW_NAMES: dict(names)})


def restore_input_names(result: xr.DataTree) -> xr.DataTree:
    """Return a result whose groups are x and y, as its method's `transform` expects."""
    input_names = {
        name: input_name for input_name, name in result.attrs.get(VIEW_NAMES, {}).items()
    }
    return _rename_groups(result, input_names, {}) if input_names else result


def rename_keys[Value](mapping: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    return {names.get(key, key): value for key, value in mapping.items()}


def _rename_groups(
    result: xr.DataTree, names: Mapping[str, str], attrs: dict[str, Any]
) -> xr.DataTree:
    root = result.to_dataset().assign_attrs(
        attrs, inputs=rename_keys(result.attrs["inputs"], names)
    )
    groups = {str(name): group.to_dataset(inherit=False) for name, group in result.children.items()}
    return xr.DataTree.from_dict({"/": root, **rename_keys(groups, names)})


def convert_to_input_names(
    parameters: Mapping[str, Any], names: Mapping[str, str]
) -> dict[str, Any]:
    """Replace the views' names in parameters that are given by view, such as `ridge`."""
    input_names = {name: input_name for input_name, name in names.items()}

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() <= {
            *input_names,
            *names,
            "covariates",
            "groups",
        }:
            return rename_keys(value, input_names)
        is_view_list = key == "transpose" and isinstance(value, list | tuple)
        return [input_names.get(item, item) for item in value] if is_view_list else value

    return {key: convert(key, value) for key, value in parameters.items()}
