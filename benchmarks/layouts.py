"""Writes the synthetic problems to Zarr, in common chunk layouts."""

from typing import NamedTuple

import numpy as np
import zarr

from tests.problems import PROBLEMS, make_values


class StorageLayout(NamedTuple):
    """A chunk size of None spans the whole dimension."""

    chunk_rows: int | None = 30_000
    chunk_columns: int | None = None
    dtype: str = "float32"
    chunks_per_shard: int | None = None
    is_shuffled: bool = False
    """Whether the samples have labels, in a different order in each array."""
    width_factor: int = 1
    """The multiplier of the number of features."""


LAYOUTS = {
    "rows": StorageLayout(),
    "float64": StorageLayout(dtype="float64"),
    "tiny": StorageLayout(chunk_rows=200),
    "huge": StorageLayout(chunk_rows=None),
    "columns": StorageLayout(chunk_rows=None, chunk_columns=1),
    "shards": StorageLayout(chunk_rows=2_000, chunks_per_shard=100),
    "shuffled": StorageLayout(is_shuffled=True),
}
WIDE_LAYOUT = StorageLayout(chunk_rows=1_000, width_factor=40)


def store_inputs(directory, method_name, row_count, layout=LAYOUTS["rows"]):
    """Return the locations of a method's inputs, writing those that do not exist."""
    locations = []
    for name in PROBLEMS[method_name].views:
        store = directory / f"{name}-{row_count}-{'-'.join(map(str, layout))}.zarr"
        if not store.exists():
            _write_array(str(store), name, row_count, layout)
        locations.append(f"{store}/{name}")
    return locations


def _write_array(store, name, row_count, layout):
    values = make_values(name, row_count, layout.dtype, layout.width_factor)
    options = {"config": {"write_empty_chunks": True}}
    if layout.is_shuffled:
        order = np.random.default_rng(list(name.encode())).permutation(row_count)
        values = values[order]
        zarr.create_array(store, name="sample", data=7 * order + 1, dimension_names=["sample"])
        options["dimension_names"] = ("sample", f"{name}_feature")[: values.ndim]
    chunk_rows = min(layout.chunk_rows or row_count, row_count)
    chunks = (chunk_rows, layout.chunk_columns or values.shape[-1])[: values.ndim]
    if layout.chunks_per_shard:
        options["shards"] = (layout.chunks_per_shard * chunk_rows, *chunks[1:])
    zarr.create_array(store, name=name, data=values, chunks=chunks, **options)
