"""An opened input: an array that can be read by region, and its coordinates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from daskdep_storage.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Region = tuple[slice, ...]

MIN_DENSITY = 1e-4
"""Sizes are estimated with at least this density, which bounds the rows of a read."""
HAS_DEFAULT_INDEX = "has_default_index"
"""A key in the `attrs` of a table from a file: whether its index is a default `RangeIndex`."""
TEXT_COLUMNS = "text_columns"
"""A key in the `attrs` of a table from a file: the columns that were excluded as text."""
GRID_TOLERANCE = 0.01
"""Coordinates that differ by less than this fraction of their spacing are the same, but rounded."""


class AbsentChunk(NamedTuple):
    """A chunk that is not in the store, and that reads as missing values."""

    name: str
    region: Region


def make_absent_chunk_error(name: str) -> InputError:
    return InputError(
        f"Chunk {name} is absent. The array may be partly written, or not accessible from this "
        "process. If its writer omitted chunks that hold only the fill value, pass "
        'absent_chunks="fill".'
    )


class StoredArray(ABC):
    """An array outside memory. It is pickled to the workers, which read their own regions."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    """The shape of the smallest region that can be read on its own."""
    is_slow_to_read = False
    """Whether a pass over it takes several times as long as a pass over an uncompressed copy."""
    is_sparse = False
    """Whether `read_native` returns a CSR matrix."""
    density = 1.0
    """The fraction of the values that a sparse matrix stores."""
    min_skipped_bytes = 2**20
    """Reading through fewer unselected bytes is faster than starting another read."""

    @property
    def bytes_per_value(self) -> float:
        """The mean memory of one value in what `read_native` returns."""
        return max(self.density, MIN_DENSITY) * (self.dtype.itemsize + 4 * self.is_sparse)

    @abstractmethod
    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        """Return the decoded values of `region`, and the absent chunks that it overlaps."""

    def read_native(self, region: Region) -> tuple[np.ndarray | csr_array, list[AbsentChunk]]:
        """Like `read`, but a sparse matrix returns a CSR matrix."""
        return self.read(region)


class LazyVariable(StoredArray):
    """An xarray variable that its backend reads on demand."""

    def __init__(self, variable: xr.Variable) -> None:
        self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        preferred = variable.encoding.get("preferred_chunks", {})
        self.chunks = tuple(
            min(int(np.max(preferred.get(dim, 1))), size) for dim, size in variable.sizes.items()
        )

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return self.variable[region].to_numpy(), []


@dataclass(frozen=True)
class StoredCoordinate:
    """A one-dimensional coordinate of text that has not been read."""

    dim: str
    values: StoredArray
    attrs: Mapping[str, object] = field(default_factory=dict)

    def read(self, rows: slice) -> np.ndarray:
        texts = self.values.read((rows,))[0].astype(object)
        if len(texts) and isinstance(texts[0], bytes):
            return np.array([text.decode() for text in texts], object)
        return texts

    def load(self) -> xr.Variable:
        return xr.Variable(self.dim, self.read(slice(0, self.values.shape[0])), self.attrs)


@dataclass(frozen=True)
class LabeledArray:
    """A NumPy, Dask or stored array, with a name or None for each dimension."""

    array: Any
    dims: tuple[str | None, ...]
    coords: dict[str, xr.Variable] = field(default_factory=dict)
    text_columns: tuple[str, ...] = ()
    """The columns of a table file that were excluded as text."""
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    """Sentences for the result on how the input was read."""
    attrs: Mapping[str, str] = field(default_factory=dict)
    """The `units` and `long_name` of the values, if known."""
    annotations: Mapping[str, Callable[[], pd.DataFrame]] = field(default_factory=dict)
    """By dimension, a reader of the columns that a selection can use, such as `obs` and `var`."""
    stored_coords: Mapping[str, StoredCoordinate] = field(default_factory=dict, kw_only=True)
    """The coordinates that `load_coords` has yet to move to `coords`."""

    def load_coords(self, skipped_dims: Container[str] = ()) -> LabeledArray:
        stored = self.stored_coords
        kept = {name: own for name, own in stored.items() if own.dim in skipped_dims}
        loaded = {name: own.load() for name, own in stored.items() if name not in kept}
        return replace(self, coords=loaded | self.coords, stored_coords=kept) if loaded else self


class AnnotatedTable(NamedTuple):
    """A table of AnnData, and a reader of the annotations of its rows."""

    table: pd.DataFrame | pd.Series
    read_annotations: Callable[[], pd.DataFrame]


def get_value_attrs(attrs: Mapping[Any, object]) -> dict[str, str]:
    """Return the attributes that `LabeledArray.attrs` keeps."""
    return {key: str(attrs[key]) for key in ("units", "long_name") if key in attrs}
