"""Converts each supported type of input to a `LabeledArray`."""

import os
import sys
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, TypeIs

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.labels import make_coordinate, normalize_index
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.sparse import is_sparse, open_sparse
from daskdep.views.table_conversion import (
    convert_label_table,
    convert_pandas,
    make_table_options,
    prepare_table,
)
from daskdep.views.xarray_conversion import convert_data_array, convert_dataset
from daskdep_storage.arrays import AnnotatedTable, LabeledArray
from daskdep_storage.paths import resolve_location


def open_view(
    name: str,
    view: object,
    options: InputOptions,
    *,
    spec: ViewSpec | None = None,
    fitted: ViewMetadata | None = None,
    keeps_labels_stored: bool = False,
) -> LabeledArray:
    """Open a NumPy, Dask, Zarr, xarray, pandas, SciPy sparse or AnnData object, or a location.

    A table that has all the features that `fitted` uses is restricted to them.
    With `keeps_labels_stored`, the caller must handle `LabeledArray.stored_coords`.
    """
    spec = spec or ViewSpec(name)
    if is_location(view):
        view = _open_location(spec.name, resolve_location(view), options)
    read_annotations = None
    if isinstance(view, AnnotatedTable):
        view, read_annotations = view
    if isinstance(view, pd.DataFrame) and view.shape[1] > 1 and spec.kind == "labels":
        opened = convert_label_table(name, view, options)
    else:
        if isinstance(view, pd.DataFrame):
            view = prepare_table(spec, view, fitted)
        opened = _convert_to_labeled_array(name, view, options)
    if read_annotations is not None:
        opened = replace(opened, annotations={str(opened.dims[0]): read_annotations})
    shape = opened.array.shape
    if np.isnan(shape).any():
        raise InputError(f"{name} has chunks of unknown size; call compute_chunk_sizes() on it.")
    if not shape or 0 in shape:
        raise InputError(f"{name} has shape {shape}; it needs samples and features.")
    return opened if keeps_labels_stored else opened.load_coords()


def is_location(view: object) -> TypeIs[str | os.PathLike[str]]:
    return isinstance(view, str | os.PathLike)


def _open_location(name: str, location: str, options: InputOptions) -> object:
    from daskdep_storage.readers.locations import open_location

    table_options = make_table_options(name, options)
    return open_location(location, table_options, accept_absent=options.absent_chunks == "fill")


def _convert_to_labeled_array(name: str, view: Any, options: InputOptions) -> LabeledArray:
    if hasattr(view, "obs_names"):
        return _convert_anndata(name, view, options)
    if (zarr := sys.modules.get("zarr")) and isinstance(view, zarr.Array | zarr.Group):
        from daskdep_storage.readers.locations import open_zarr_object

        view = open_zarr_object(view, accept_absent=options.absent_chunks == "fill")
    if isinstance(view, LabeledArray):
        return view
    if isinstance(view, xr.Dataset):
        return convert_dataset(name, view)
    if isinstance(view, xr.DataArray):
        return convert_data_array(view)
    if (netcdf4 := sys.modules.get("netCDF4")) and isinstance(
        view, netcdf4.Variable | netcdf4.Dataset
    ):
        from daskdep_storage.readers.netcdf import open_netcdf_object

        return open_netcdf_object(name, view)
    if isinstance(view, pd.Categorical | pd.Index):
        view = np.asarray(view, dtype=object if view.dtype == "category" else None)
    if isinstance(view, pd.DataFrame | pd.Series):
        return convert_pandas(name, view, options)
    if is_sparse(view):
        view = open_sparse(view)
    elif not (hasattr(view, "__dask_graph__") and hasattr(view, "chunks")):
        view = _convert_array_like(name, view)
    elif is_sparse(sys.modules["dask.array"].utils.meta_from_array(view)):
        view = view.map_blocks(methodcaller("toarray"), meta=np.empty((0,) * view.ndim, view.dtype))
    return LabeledArray(view, (None,) * len(view.shape))


def _convert_anndata(name: str, view: Any, options: InputOptions) -> LabeledArray:
    """Convert AnnData, its `raw`, or MuData with one modality. A backed matrix stays on disk."""
    from daskdep_storage.readers.anndata_matrices import open_backed_matrix

    if modalities := getattr(view, "mod", None):
        if len(modalities) > 1:
            raise InputError(f"{name} holds several modalities. Pass one of: {list(modalities)}.")
        (view,) = modalities.values()
    if (matrix := view.X) is None:
        raise InputError(f"{name} has no X. Pass one of its layers with to_df(layer=...).")
    values = open_backed_matrix(matrix, accept_absent=options.absent_chunks == "fill")
    if values is None:
        matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
        values = _convert_to_labeled_array(name, matrix, options).array
    tables = {"sample": "obs", "feature": "var"}
    coords = {
        dim: make_coordinate(dim, normalize_index(getattr(view, f"{key}_names")))
        for dim, key in tables.items()
    }
    readers = {
        dim: partial(_load_table, getattr(view, key))
        for dim, key in tables.items()
        if hasattr(view, key)
    }
    return LabeledArray(values, tuple(tables), coords, annotations=readers)


def _load_table(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def _convert_array_like(name: str, view: object) -> np.ndarray:
    if type(view).__module__.startswith("netCDF4"):  # A variable of an MFDataset.
        view = view[:]  # type: ignore[index]
    if isinstance(view, np.ma.MaskedArray):
        return np.ma.filled(view.astype(np.result_type(view.dtype, np.float32)), np.nan)
    if not isinstance(view, list | tuple | range) and not hasattr(view, "__array__"):
        raise InputError(
            f"{name} is a {type(view).__name__}. A view must be a NumPy, Dask, xarray or pandas "
            "object, a sparse matrix, or a location such as study.zarr/genes."
        )
    try:
        return np.asarray(view)
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from error
