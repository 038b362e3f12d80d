"""Finds NetCDF files, and reads NumPy files."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from daskdep_storage.arrays import AbsentChunk, LabeledArray, Region, StoredArray
from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath

NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")
_PARQUET_PART_NAME = re.compile(r"(part[-.]|data_)\d.*\.parquet|\w+=.*")
"""A part file, or a Hive partition."""


def select_array_name(location: str, names: list[str], selection: str) -> str:
    """Return `selection`, or the only one of `names` if it is empty."""
    if selection in names or (not selection and len(names) == 1):
        return selection or names[0]
    problem = f"has no array {selection!r}" if selection else "is not a single array"
    raise InputError(f"{location} {problem}. Add one of these to its path: {', '.join(names)}.")


def find_netcdf_files(pattern: StoragePath) -> list[StoragePath]:
    """Return the local files that match a glob `pattern`, if they are NetCDF by name or content.

    WRF, for example, writes files without a suffix.
    """
    if not pattern.is_local:
        return []
    paths = [pattern.url] if pattern.is_file() else sorted(glob.glob(pattern.url, recursive=True))  # noqa: PTH207
    files = [file for file in map(StoragePath, paths) if file.is_file()]
    if pattern.name.lower().endswith(NETCDF_SUFFIXES):
        return files
    return [file for file in files if _has_netcdf_signature(file.url)]


def is_parquet_directory(directory: StoragePath) -> bool:
    """Return whether a local directory holds the parts of one table, as Spark or Arrow write it."""
    if not directory.is_local:
        return False
    with suppress(OSError), os.scandir(directory.url) as entries:
        names = (entry.name for entry in entries if entry.name[0] not in "._")
        if all(map(_PARQUET_PART_NAME.fullmatch, names)):
            return any(Path(directory.url).glob("[!._]*.parquet")) or any(
                Path(directory.url).glob("*=*/**/*.parquet")
            )
    return False


def _has_netcdf_signature(path: str) -> bool:
    with Path(path).open("rb") as stream:
        return stream.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")


class _MappedArray(StoredArray):
    """A `.npy` file, memory-mapped for each read so that its pages are released."""

    def __init__(self, path: str) -> None:
        self.path, mapped = path, np.load(path, mmap_mode="r")
        self.shape, self.dtype, self.chunks = mapped.shape, mapped.dtype, (1,) * mapped.ndim

    def read(self, region: Region) -> tuple[np.ndarray, list[AbsentChunk]]:
        return np.array(np.load(self.path, mmap_mode="r")[region]), []


def open_npy(file: StoragePath) -> LabeledArray:
    try:
        array = _MappedArray(require_local_path(file))
    except (ValueError, EOFError) as error:
        raise InputError(f"Cannot read {file.url}: {error}") from error
    return LabeledArray(array, (None,) * len(array.shape))


def require_local_path(file: StoragePath) -> str:
    if not file.is_local:
        raise InputError(
            f"{file.url} must be on a local or mounted file system; copy it, or store it as Zarr."
        )
    return file.url
