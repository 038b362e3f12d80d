"""The result format: its version, metadata file and compression."""

import xarray as xr

from daskdep_storage.errors import InputError

FORMAT_VERSION = 1
METADATA_FILE = "zarr.json"
COMPRESSOR = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
"""The codec of every chunk that daskdep writes."""


def check_format(result: xr.DataTree, name: str) -> None:
    """Raise `InputError` unless `result` is a daskdep result in a supported format version."""
    version = result.attrs.get("format_version")
    if version is None or "method" not in result.attrs:
        raise InputError(f"{name} is not a daskdep result.")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this daskdep reads version "
            f"{FORMAT_VERSION}. Upgrade daskdep."
        )
