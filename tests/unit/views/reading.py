"""Reads a view as a method would receive it, and stores a field in each kind of array."""

import numpy as np
import pandas as pd

from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep.views.column_blocks import partition_columns
from daskdep_workers.execution import persist_blocks

BACKENDS = ["numpy", "dask", "row_chunks", "column_chunks"]


def convert_to_backend(field, backend, directory):
    if backend == "numpy":
        return field
    if backend == "dask":
        return field.transpose("lat", "time", "lon").chunk(time=10, lon=2)
    chunks = {"time": 7} if backend == "row_chunks" else {"lat": 3, "lon": 2}
    field.chunk(chunks).to_zarr(directory / "field.zarr", consolidated=False)
    return directory / "field.zarr" / field.name


def read_view(view, **options):
    """Return the values before standardization, which row and column blocks must agree on."""
    inputs = open_views({ViewSpec("x"): view}, InputOptions(**options)).run_steps()
    blocks = persist_blocks(inputs.make_partition().raw_blocks["x"], "read")
    values = np.concatenate([block.values for block in blocks])
    opened = inputs.views["x"]
    for features, lazy_block in partition_columns(opened.source, opened.row_indices):
        (block,) = persist_blocks([lazy_block], "read")
        np.testing.assert_allclose(block.values, values[:, features], atol=1e-12)
    return pd.DataFrame(values, inputs.labels)
