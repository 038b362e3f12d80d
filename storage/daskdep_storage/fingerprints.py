"""Detects changed inputs from the metadata of their files."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
import zarr

from daskdep_storage.backends import FileInfo
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath
from daskdep_storage.readers.locations import find_input_storage
from daskdep_storage.readers.zarr_nodes import METADATA_FILES, open_node

_VERSION_FIELDS = ("ETag", "mtime", "etag", "generation", "Last-Modified", "last_modified")
"""What s3fs, the local file system, adlfs, gcsfs and HTTP call the version of a file."""


def compute_digest(value: object) -> str:
    """Return a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def compute_fingerprint(locations: Iterable[str]) -> str:
    """Hash the name, size and version of every file that the inputs are read from."""
    return compute_digest(
        [
            (path.url, name, info["size"], _get_version(path, name, info))
            for location in locations
            for path in find_input_storage(location)
            for name, info in _list_input_files(path).items()
            if not name.startswith(JOB_DIRECTORY)
        ]
    )


def _get_version(path: StoragePath, name: str, info: FileInfo) -> object:
    """If the store gives no version, the content is hashed."""
    versions = (info[field] for field in _VERSION_FIELDS if info.get(field) is not None)
    version = next(versions, None)
    return hashlib.sha256(path.read(name) or b"").hexdigest() if version is None else version


def _list_input_files(path: StoragePath) -> dict[str, FileInfo]:
    """Without a listing, the names of a Zarr node's files follow from its metadata."""
    if path.supports_listing:
        return path.list_files()
    node = open_node(path, use_consolidated=None)
    names = [""] if node is None else _list_zarr_keys(node)
    infos = path.map_concurrently(lambda name: (path / name).get_info(), names)
    return {name: info for name, info in zip(names, infos, strict=True) if info is not None}


def _list_zarr_keys(node: zarr.Array | zarr.Group) -> list[str]:
    keys = [*METADATA_FILES, ".zattrs"]
    if isinstance(node, zarr.Group):
        for name, child in sorted(node.members()):
            keys += [f"{name}/{key}" for key in _list_zarr_keys(child)]
        return keys
    grid_shape = tuple(map(len, node.write_chunk_sizes))
    return [*keys, *map(node.metadata.encode_chunk_key, np.ndindex(grid_shape))]
