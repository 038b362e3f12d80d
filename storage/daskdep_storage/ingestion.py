"""Writes a stream of row batches as a Zarr group with one array and its coordinates."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
import zarr

from daskdep_storage.errors import InputError
from daskdep_storage.format import COMPRESSOR, METADATA_FILE
from daskdep_storage.paths import StoragePath
from daskdep_storage.results import consolidate_metadata

MIN_CHUNK_ROWS = 64
LABEL_CHUNK_ROWS = 2**16
SPARSE_CHUNK_ENTRIES = 2**19
NONZERO_DIM = "nonzero"
INCOMPLETE_MARKER = ".ingesting"

_GROUP_METADATA = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}}).encode()
_TIME_ENCODING = {"units": "microseconds since 1970-01-01", "dtype": "int64"}


class Subgroup(NamedTuple):
    """The attributes of a group, whose arrays are named NAME/ARRAY in the batches."""

    attrs: Mapping[str, object]


type Batch = Mapping[str, xr.Variable | Subgroup]


def choose_chunk_shape(shape: tuple[int, ...], itemsize: int, chunk_bytes: int) -> tuple[int, ...]:
    """Chunk by whole rows. Very wide rows are split too, so that reads by column stay efficient."""
    feature_shape = list(shape[1:])
    row_count = chunk_bytes // (itemsize * math.prod(feature_shape))
    while math.prod(feature_shape) * itemsize * MIN_CHUNK_ROWS > chunk_bytes:
        axis = int(np.argmax(feature_shape))
        feature_shape[axis] = -(-feature_shape[axis] // 2)
    return (max(row_count, MIN_CHUNK_ROWS) if feature_shape else LABEL_CHUNK_ROWS, *feature_shape)


class _ArrayAppender:
    """Appends whole chunks to an array along its first dimension."""

    def __init__(self, path: StoragePath, chunk_bytes: int) -> None:
        self.path, self.chunk_bytes = path, chunk_bytes
        self.array: zarr.Array | None = None
        self.buffer: list[np.ndarray] = []

    def append(self, variable: xr.Variable) -> None:
        if variable.dtype.kind == "M":
            variable = xr.Variable(variable.dims, variable.data, variable.attrs, _TIME_ENCODING)
        for coder in xr.coders.CFDatetimeCoder(), xr.coders.CFTimedeltaCoder():
            variable = coder.encode(variable)
        self.variable = variable
        self.buffer.append(variable.to_numpy())
        chunk_rows = self._choose_chunks(self.buffer[-1])[0]
        if sum(map(len, self.buffer)) >= chunk_rows:
            values = np.concatenate(self.buffer)
            row_count = len(values) // chunk_rows * chunk_rows
            self._write_rows(values[:row_count])
            self.buffer = [values[row_count:].copy()]

    def flush(self) -> None:
        if len(values := np.concatenate(self.buffer)) or self.array is None:
            self._write_rows(values)

    def _choose_chunks(self, values: np.ndarray) -> tuple[int, ...]:
        if self.variable.dims == (NONZERO_DIM,):
            return (SPARSE_CHUNK_ENTRIES,)
        return choose_chunk_shape(values.shape, values.dtype.itemsize, self.chunk_bytes)

    def _write_rows(self, values: np.ndarray) -> None:
        if self.array is None:
            chunk_rows, *feature_chunks = self._choose_chunks(values)
            compressors: Any = [COMPRESSOR]
            self.array = zarr.create_array(
                self.path.open_zarr_store(read_only=False),
                shape=(0, *values.shape[1:]),
                chunks=(min(chunk_rows, max(len(values), 1)), *feature_chunks),
                dtype=str if values.dtype.kind in "OU" else values.dtype,
                fill_value=np.nan if values.dtype.kind == "f" else None,
                dimension_names=list(map(str, self.variable.dims)),
                attributes=self.variable.attrs,
                compressors=compressors,
                config={"write_empty_chunks": True},
            )
        elif (values.dtype.kind in "OU") != (self.array.dtype.kind in "OT"):
            raise InputError(f"The column {self.path.name!r} turns from numbers to text or back.")
        self.array.append(values)


def write_group(target: StoragePath, batches: Iterable[Batch], chunk_bytes: int) -> None:
    """Append the variables of each batch to the arrays with their names."""
    appenders: dict[str, _ArrayAppender] = {}
    with _create_group(target):
        for batch in batches:
            for name, variable in batch.items():
                if isinstance(variable, Subgroup):
                    metadata = json.loads(_GROUP_METADATA) | {"attributes": dict(variable.attrs)}
                    (target / name).write(METADATA_FILE, json.dumps(metadata).encode())
                else:
                    appenders.setdefault(name, _ArrayAppender(target / name, chunk_bytes))
                    appenders[name].append(variable)
        for appender in appenders.values():
            appender.flush()


@contextmanager
def _create_group(target: StoragePath) -> Iterator[None]:
    """The metadata is written last, so a partial group never opens. A failure removes the group."""
    if not target.parents:
        raise InputError(f"Give the target as STORE/NAME, not {target.url}.")
    store = target.parents[0]
    root = json.loads(store.read(METADATA_FILE) or "{}")
    members = [
        name for name in store.list_names() if not (store / name).has_file(INCOMPLETE_MARKER)
    ]
    if store.is_file() or (members and root.get("node_type") != "group"):
        raise InputError(
            f"{store.url} exists and is not a Zarr format 3 group. The target is STORE/NAME."
        )
    if target.name in members:
        raise InputError(f"{target.url} exists. Choose another name, or remove it.")
    if "format_version" in root.get("attributes", {}):
        raise InputError(f"{store.url} is a result. Choose another store.")
    store.remove([target.name])
    target.write(INCOMPLETE_MARKER, b"")
    try:
        yield
    except BaseException:
        store.remove([target.name])
        store.remove_if_empty()
        raise
    target.write(METADATA_FILE, _GROUP_METADATA)
    target.remove([INCOMPLETE_MARKER])
    if not root:
        store.write(METADATA_FILE, _GROUP_METADATA)
    if not root or root.get("consolidated_metadata"):
        consolidate_metadata(store.open_zarr_store(read_only=False))
