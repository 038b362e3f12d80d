"""Checkpoints as NumPy archives. They hold no pickles, so loading one executes no stored code."""

import dataclasses
import io
import json
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskdep_storage.paths import StoragePath

_CONTAINER_TYPES = {"tuple": tuple, "list": list}
_DECODING_ERRORS = zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError, AttributeError


class Checkpoints:
    """The checkpoints of one job spec on one version of its inputs, by key."""

    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self._initial_files = set(directory.list_names())

    def save(self, key: str, state: object) -> None:
        arrays: dict[str, Any] = {}
        structure = np.frombuffer(json.dumps(_encode_value(state, arrays)).encode(), np.uint8)
        content = io.BytesIO()
        np.savez(content, structure=structure, allow_pickle=False, **arrays)
        self._directory.write(f"{key}npz", content.getvalue())

    def load(self, key: str) -> Any:
        """Return the state that an earlier attempt saved; None if it is absent or corrupt."""
        name = f"{key}npz"
        content = self._directory.read(name) if name in self._initial_files else None
        if content is None:
            return None
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return _decode_value(json.loads(arrays["structure"].tobytes()), arrays)
        except _DECODING_ERRORS:
            return None


def _encode_value(value: object, arrays: dict[str, Any]) -> object:
    """Return `value` as JSON, and move its arrays into `arrays`."""
    if isinstance(value, np.ndarray | np.generic):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.random.Generator):
        return ["generator", value.bit_generator.state]
    if isinstance(value, dict):
        return ["dict", [_encode_value(item, arrays) for item in value.items()]]
    record_type = type(value)
    if isinstance(value, tuple | list) and record_type in _CONTAINER_TYPES.values():
        return [record_type.__name__, [_encode_value(item, arrays) for item in value]]
    names = _get_field_names(record_type)
    fields = {name: _encode_value(getattr(value, name), arrays) for name in names}
    return ["record", record_type.__module__, record_type.__name__, fields]


def _get_field_names(record_type: Any) -> list[str]:
    if record_type.__module__.startswith("daskdep"):
        if dataclasses.is_dataclass(record_type):
            return [field.name for field in dataclasses.fields(record_type)]
        if hasattr(record_type, "_fields"):
            return list(record_type._fields)
    raise TypeError(f"A checkpoint cannot hold a {record_type.__module__}.{record_type.__name__}.")


def _decode_value(encoded: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match encoded:
        case ["array", name]:
            return arrays[name]
        case ["scalar", name]:
            return arrays[name][()]
        case ["generator", state]:
            generator = np.random.default_rng(0)
            generator.bit_generator.state = state
            return generator
        case ["dict", items]:
            return dict(_decode_value(item, arrays) for item in items)
        case ["record", module, name, fields]:
            record_type = getattr(sys.modules[module], name)
            values = {f: _decode_value(fields[f], arrays) for f in _get_field_names(record_type)}
            if issubclass(record_type, tuple):
                return tuple.__new__(record_type, values.values())
            record = object.__new__(record_type)
            for field, value in values.items():
                object.__setattr__(record, field, value)
            return record
        case [container, items]:
            return _CONTAINER_TYPES[container](_decode_value(item, arrays) for item in items)
    return encoded
