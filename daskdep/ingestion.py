"""Copies an input to a well-chunked Zarr group, one batch of rows at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.contract.parameters import validate_parameters
from daskdep.errors import InputError
from daskdep.progress import show_progress
from daskdep.views import InputOptions, ViewSpec
from daskdep.views.features import get_feature_axes, make_storable_coordinate
from daskdep.views.opening import is_location, open_view
from daskdep.views.partitioning import build_partition, compute_block_offsets
from daskdep.views.preprocessing import require_stored_chunks
from daskdep.views.rows import AbsentChunks
from daskdep.views.sample_axes import resolve_sample_dims
from daskdep.views.sources import ArraySource
from daskdep.views.table_batches import iter_table_batches, make_unique_name
from daskdep.views.table_conversion import make_table_options
from daskdep.views.table_options import PER_VIEW_OPTIONS, resolve_table_options
from daskdep.views.table_views import load_table_view
from daskdep_storage.ingestion import NONZERO_DIM, Batch, Subgroup, write_group
from daskdep_storage.paths import StoragePath, resolve_location
from daskdep_storage.readers.locations import is_table, split_location
from daskdep_storage.readers.tables import LabeledTable, Table, iter_tables
from daskdep_workers.execution import persist_blocks
from daskdep_workers.monitor import Stage, open_stage
from daskdep_workers.settings import get_setting

INGEST_OPTIONS = ("sample_dim", "absent_chunks", "transpose", *PER_VIEW_OPTIONS)
PROGRESS_STEP_COUNT = 1000
VIEW_NAME = "the source"
"""The name of the input in error messages."""
SOURCE_SPEC = ViewSpec("x")


def ingest(
    source: object,
    target: str | os.PathLike[str],
    *,
    classes: Sequence[str] = (),
    **options: object,
) -> str:
    """Store a view as Zarr, in bounded memory, and return the location to use as an input.

    Parameters
    ----------
    source
        Any view or location.
    target
        STORE/NAME, which must not exist. The store is created if necessary.
    classes
        Numeric columns of a table file that hold class labels. Like its text columns, they are
        excluded from the features and stored as separate inputs at STORE/NAME/COLUMN.
    **options
        `sample_dim`, `absent_chunks`, and for tables `index`, `transpose`, `decimal`, `encoding`
        and `delimiter`.
    """
    if unknown := options.keys() - INGEST_OPTIONS:
        raise InputError(
            f"ingest has no parameter {min(unknown)!r}; it has {', '.join(INGEST_OPTIONS)}."
        )
    input_options = validate_parameters(InputOptions, options)
    input_options = resolve_table_options(input_options, [SOURCE_SPEC], None)
    group = StoragePath(resolve_location(target))
    with show_progress(), open_stage("ingest", PROGRESS_STEP_COUNT) as stage:
        if (tables := _open_tables(source, input_options, stage)) is not None:
            class_columns = [classes] if isinstance(classes, str) else list(classes)
            name = resolve_location(source) if is_location(source) else VIEW_NAME
            batches = iter_table_batches(tables, name, group.name, class_columns)
        elif classes:
            raise InputError(
                "classes names columns of a table file, but source is not a table file."
            )
        else:
            batches = _iter_array_batches(source, group.name, input_options, stage)
        write_group(group, batches, get_setting("ingest-chunk-bytes"))
    return group.url


def _open_tables(source: object, options: InputOptions, stage: Stage) -> Iterator[Table] | None:
    """Return the row batches of a table file, or of a DataFrame that has more than features."""
    if isinstance(source, pd.DataFrame):
        view = load_table_view(SOURCE_SPEC, {SOURCE_SPEC: source}, options, None)
        if view is None or LabeledTable.infer(view.table).feature_columns == view.table.columns:
            return None
        return iter([view.table])
    if not is_location(source):
        return None
    file, selection = split_location(resolve_location(source))

    def report_progress(fraction: float) -> None:
        stage.advance_to(int(fraction * PROGRESS_STEP_COUNT))

    table_options = make_table_options(SOURCE_SPEC.name, options)
    return iter_tables(file, selection, table_options, report_progress) if is_table(file) else None


def _iter_array_batches(
    view: object, name: str, options: InputOptions, stage: Stage
) -> Iterator[Batch]:
    """The first batch holds the coordinates, and each later one a block of rows."""
    opened = open_view(VIEW_NAME, view, options)
    views, axes = resolve_sample_dims({VIEW_NAME: opened}, options)
    opened, axis = views[VIEW_NAME], axes[VIEW_NAME]
    source, features = ArraySource(opened.array, axis), get_feature_axes(opened, axis)
    if source.array.dtype.kind not in "biuf":
        raise InputError(f"The source must hold real numbers; got dtype {source.array.dtype}.")
    dims = (opened.dims[axis] or "sample", *features.dims)
    coords = {key: make_storable_coordinate(key, values) for key, values in opened.coords.items()}
    yield coords
    array_name = make_unique_name(name, [*coords, *dims])
    attrs = {"coordinates": " ".join(key for key in coords if key not in dims), **opened.attrs}
    if source.is_sparse or getattr(source.array, "is_sparse", False):
        yield from _iter_sparse_batches(
            source, array_name, attrs | {"dimension_names": dims}, stage
        )
        return
    sources, rows = {name: source}, {name: range(source.row_count)}
    block_offsets = compute_block_offsets(sources, rows, source.feature_count)
    lazy_blocks = build_partition(sources, rows, block_offsets).raw_blocks[name]
    absent_chunks: AbsentChunks = {}
    has_values = np.zeros(source.feature_count, bool)
    for stop, lazy_block in zip(block_offsets[1:], lazy_blocks, strict=True):
        (block,) = persist_blocks([lazy_block], "read")
        absent_chunks |= block.absent_chunks
        has_values |= ~np.isnan(block.values).all(axis=0)
        yield {array_name: xr.Variable(dims, block.values.reshape(-1, *features.shape), attrs)}
        stage.advance_to(PROGRESS_STEP_COUNT * stop // source.row_count)
    require_stored_chunks(absent_chunks, np.flatnonzero(has_values))


def _iter_sparse_batches(
    source: ArraySource, name: str, attrs: Mapping[str, object], stage: Stage
) -> Iterator[Batch]:
    """Write a CSR matrix in the encoding of AnnData."""
    from daskdep.views.sparse_batches import iter_sparse_rows

    shape = [source.row_count, source.feature_count]
    encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
    yield {name: Subgroup({**attrs, **encoding}), f"{name}/indptr": xr.Variable("offset", [0])}
    index_dtype = np.int32 if source.feature_count < 2**31 else np.int64
    nonzero_count = row_count = 0
    for rows in iter_sparse_rows(source.array, source.axis, get_setting("ingest-chunk-bytes") // 8):
        yield {
            f"{name}/data": xr.Variable(NONZERO_DIM, rows.data),
            f"{name}/indices": xr.Variable(NONZERO_DIM, rows.indices.astype(index_dtype)),
            f"{name}/indptr": xr.Variable(
                "offset", nonzero_count + rows.indptr[1:].astype(np.int64)
            ),
        }
        nonzero_count, row_count = nonzero_count + rows.nnz, row_count + rows.shape[0]
        stage.advance_to(PROGRESS_STEP_COUNT * row_count // source.row_count)
