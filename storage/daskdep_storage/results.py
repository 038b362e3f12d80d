"""Writes a result as a Zarr store, and opens a stored one."""

import re
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
import zarr
from numcodecs import Zstd
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import MemoryStore

from daskdep_storage.errors import InputError
from daskdep_storage.format import COMPRESSOR, check_format
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath
from daskdep_storage.publishing import find_result
from daskdep_storage.readers.zarr_nodes import check_store_accessible, configure_array
from daskdep_storage.zarr_store import PathStore

if TYPE_CHECKING:
    import dask.array as da

CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class LazyOutput:
    """A Dask array, and the Zarr array with the same chunks that it is written to."""

    source: da.Array
    target: zarr.Array


def write_chunk(target: zarr.Array, index: tuple[int, ...], values: np.ndarray) -> None:
    """Write one chunk. Two writers never share a chunk, because that would lose values."""
    check_store_accessible(target)
    target.blocks[index] = values


def write_staged_result(result: xr.DataTree, directory: StoragePath) -> list[LazyOutput]:
    """Write all of `result` except the values of its Dask arrays, which are returned.

    Every chunk is written, with a checksum, so that corruption is detected on reading.
    """
    datasets = {
        node.path: _rechunk_uniformly(node.to_dataset(inherit=False)) for node in result.subtree
    }
    encoding = {
        path: {
            name: {"chunks": _choose_chunk_shape(variable), "compressors": [COMPRESSOR]}
            for name, variable in dataset.variables.items()
        }
        for path, dataset in datasets.items()
    }
    files: dict[str, Any] = {}
    store = MemoryStore(files)
    xr.DataTree.from_dict(datasets).to_zarr(
        store,
        encoding=encoding,
        zarr_format=3,
        consolidated=False,
        compute=False,
        write_empty_chunks=True,
    )
    consolidate_metadata(store)
    directory.write_files({name: content.to_bytes() for name, content in files.items()})
    return [
        LazyOutput(variable.data, _open_for_writing(directory / f"{path}/{name}".strip("/")))
        for path, dataset in datasets.items()
        for name, variable in dataset.variables.items()
        if variable.chunks is not None and variable.size
    ]


def _rechunk_uniformly(dataset: xr.Dataset) -> xr.Dataset:
    dataset = dataset.drop_encoding()
    for name, variable in dict(dataset.variables).items():
        if variable.chunks is not None:
            chunk_shape = _choose_chunk_shape(variable)
            chunked = variable.chunk(dict(zip(variable.dims, chunk_shape, strict=True)))
            if name in dataset.coords:
                dataset = dataset.assign_coords(xr.Coordinates({name: chunked}, indexes={}))
            else:
                dataset[name] = chunked
    return dataset


def _choose_chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    if variable.chunks is not None:
        return tuple(max(*sizes, 1) for sizes in variable.chunks)
    shape = [max(size, 1) for size in variable.shape]
    if shape:
        axis = int(np.argmax(shape))
        shape[axis] = -(-shape[axis] // (1 + variable.nbytes // CHUNK_BYTES))
    return tuple(shape)


def consolidate_metadata(store: Store) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        zarr.consolidate_metadata(store)


def _open_for_writing(path: StoragePath) -> zarr.Array:
    array = zarr.open_array(path.open_zarr_store(read_only=False), zarr_format=3, mode="r+")
    return configure_array(array, write_empty_chunks=True)


class _VerifyingStore(PathStore):
    """Raises for an absent or corrupt chunk. Only a job is known to have written every chunk."""

    def get_sync(
        self,
        key: str,
        *,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        content = super().get_sync(key, prototype=prototype, byte_range=byte_range)
        if re.search(r"/c(/\d+)*$", key):
            try:
                Zstd().decode(content.as_numpy_array() if content else b"")
            except RuntimeError:
                problem = "absent" if content is None else "corrupt"
                raise InputError(f"The chunk {self}/{key} of a result is {problem}.") from None
        return content


def open_result(location: str, *, chunked: bool = True) -> xr.DataTree:
    """Open a stored result lazily; as Dask arrays if `chunked`."""
    out = StoragePath(location)
    root = find_result(out) if out.supports_listing else out
    has_job = out.supports_listing and bool((out / JOB_DIRECTORY).list_names())
    if root is None:
        problem = "is the output of a job that has not finished" if has_job else "holds no result"
        raise InputError(f"{location} {problem}.")
    store: Any = _VerifyingStore(root) if has_job else PathStore(root)
    try:
        result = xr.open_datatree(
            store, engine="zarr", chunks={} if chunked else None, consolidated=True, zarr_format=3
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{location} is not a readable daskdep result: {error}") from error
    check_format(result, location)
    return result
