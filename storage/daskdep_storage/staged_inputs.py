"""The copy of an in-memory or lazy input that a job keeps in its directory until it is done.

A copy has `coordinates.zarr`, its values in `values.zarr` or in one `.npz` file for each chunk of a
sparse matrix, and `input.json`, which is written last.
"""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from pydantic import BaseModel

from daskdep_storage.arrays import AbsentChunk, LabeledArray, Region, StoredArray
from daskdep_storage.errors import InputError
from daskdep_storage.format import COMPRESSOR
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.zarr_arrays import ZarrArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

METADATA_NAME = "input.json"
TEXT_VALUES_NAME = "_values"


class _Metadata(BaseModel):
    source_type: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    density: float | None
    """None for a dense array."""
    dims: tuple[str | None, ...]
    coordinate_names: list[str]
    text_columns: tuple[str, ...]
    notes: tuple[str, ...]
    attrs: dict[str, str]


@dataclass(frozen=True)
class StagedArray(LabeledArray):
    source_type: str = ""
    """The name of the type that was submitted."""


@dataclass(frozen=True)
class StagedInput:
    directory: StoragePath

    @property
    def is_complete(self) -> bool:
        return self.directory.has_file(METADATA_NAME)

    def create_values(
        self, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: np.dtype
    ) -> None:
        """The fill value is no NaN, so that reading a chunk that was not copied is an error."""
        compressors: Any = [COMPRESSOR]
        store = (self.directory / "values.zarr").open_zarr_store(read_only=False)
        zarr.create_array(
            store,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            fill_value=0,
            compressors=compressors,
            overwrite=True,
        )

    def write_chunk(self, index: tuple[int, ...], values: np.ndarray | csr_array) -> None:
        if isinstance(values, np.ndarray):
            store = (self.directory / "values.zarr").open_zarr_store(read_only=False)
            array = zarr.open_array(store, zarr_format=3, mode="r+")
            array.with_config({"write_empty_chunks": True}).blocks[index] = values
            return
        from scipy.sparse import save_npz

        save_npz(content := io.BytesIO(), values, compressed=False)
        self.directory.write(_format_sparse_name(index), content.getvalue())

    def write_metadata(
        self, view: StagedArray, chunks: tuple[int, ...], density: float | None
    ) -> None:
        """Write the coordinates, and values that are not numbers, and mark the copy as complete."""
        # The coordinates are numbered, because Zarr restricts names.
        variables = {
            str(index): _make_storable(
                values.to_numpy(), str(index), {"dims": values.dims, "attrs": values.attrs}
            )
            for index, values in enumerate(view.coords.values())
        }
        if view.array.dtype.kind not in "biuf":
            variables[TEXT_VALUES_NAME] = _make_storable(
                np.asarray(view.array), TEXT_VALUES_NAME, {}
            )
        store: Any = (self.directory / "coordinates.zarr").open_zarr_store(read_only=False)
        xr.Dataset(variables).to_zarr(
            store, mode="w", zarr_format=3, consolidated=False, write_empty_chunks=True
        )
        metadata = _Metadata(
            source_type=view.source_type,
            shape=view.array.shape,
            chunks=chunks,
            dtype=view.array.dtype.name,
            density=density,
            dims=view.dims,
            coordinate_names=list(view.coords),
            notes=view.notes,
            text_columns=tuple(map(str, view.text_columns)),
            attrs=dict(view.attrs),
        )
        self.directory.write(METADATA_NAME, metadata.model_dump_json().encode())

    def open(self) -> StagedArray:
        if (content := self.directory.read(METADATA_NAME)) is None:
            raise InputError(
                f"The job's copy of an input, {self.directory.url}, is absent. It is removed when "
                "the job is done; submit the data again."
            )
        metadata = _Metadata.model_validate_json(content)
        store: Any = (self.directory / "coordinates.zarr").open_zarr_store()
        variables = xr.open_zarr(store, chunks=None, consolidated=False).load().variables
        if TEXT_VALUES_NAME in variables:
            values: object = _restore_values(variables[TEXT_VALUES_NAME])
        elif metadata.density is not None:
            values = _SparseChunks(self.directory, metadata)
        else:
            path = self.directory / "values.zarr"
            array = zarr.open_array(path.open_zarr_store(), zarr_format=3, mode="r")
            values = ZarrArray(array, path.url, accept_absent=False)
        coords = {
            name: xr.Variable(
                data=_restore_values(variables[str(index)]), **variables[str(index)].attrs
            )
            for index, name in enumerate(metadata.coordinate_names)
        }
        return StagedArray(
            values,
            metadata.dims,
            coords,
            metadata.text_columns,
            metadata.attrs,
            notes=metadata.notes,
            source_type=metadata.source_type,
        )


def _make_storable(values: np.ndarray, key: str, attrs: dict[str, object]) -> xr.Variable:
    """Objects are stored as numbers if they all are, and otherwise as text."""
    if values.dtype == object and not hasattr(values.flat[0], "calendar"):
        column = pd.Series(values.ravel()).infer_objects()
        if column.dtype.kind not in "biufM":
            column = column.astype(object).map(str, na_action="ignore").fillna("").astype(object)
        values = column.to_numpy().reshape(values.shape)
    values = values.astype(object) if values.dtype.kind == "U" else values
    return xr.Variable([f"{key}_{axis}" for axis in range(values.ndim)], values, attrs)


def _restore_values(variable: xr.Variable) -> np.ndarray:
    values = variable.to_numpy()
    if values.dtype.kind not in "OTU":
        return values
    values = values.astype(object)
    return np.where(values == "", None, values)  # type: ignore[call-overload]


def _format_sparse_name(index: tuple[int, ...]) -> str:
    return f"values/{'.'.join(map(str, index))}.npz"


class _SparseChunks(StoredArray):
    is_sparse = True

    def __init__(self, directory: StoragePath, metadata: _Metadata) -> None:
        self.directory, self.dtype = directory, np.dtype(metadata.dtype)
        self.shape, self.chunks = metadata.shape, metadata.chunks
        self.density = metadata.density or 0

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return self.read_native(region)[0].toarray(), []

    def read_native(self, region: Region) -> tuple[csr_array, list[AbsentChunk]]:
        from scipy.sparse import block_array

        spans = list(zip(region, self.chunks, strict=True))
        rows, columns = (range(span.start // size, -(-span.stop // size)) for span, size in spans)
        blocks = [[self._read_chunk((row, column)) for column in columns] for row in rows]
        offsets = (
            slice(span.start % size, span.stop - span.start // size * size) for span, size in spans
        )
        return block_array(blocks, format="csr")[tuple(offsets)], []

    def _read_chunk(self, index: tuple[int, ...]) -> csr_array:
        from scipy.sparse import load_npz

        name = _format_sparse_name(index)
        if (content := self.directory.read(name)) is None:
            raise InputError(f"The chunk {self.directory.url}/{name} is absent.")
        matrix = load_npz(io.BytesIO(content))
        matrix.check_format()
        return matrix
