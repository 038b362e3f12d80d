"""Opens Zarr arrays and groups, and the groups that enclose them."""

import socket
import threading
import zipfile
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import zarr
from zarr.storage import LocalStore, ZipStore

from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.zarr_store import PathStore

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")

_FUSED_PIPELINE = {"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}
_settings_lock = threading.Lock()

# This only permits arrays with chunks of varying size; workers need it to unpickle them too.
zarr.config.set({"array.rectilinear_chunks": True})


def open_node(
    path: StoragePath, *, use_consolidated: bool | None = False
) -> zarr.Array | zarr.Group | None:
    """Open the node at `path`, if any. Consolidated metadata goes stale on an append."""
    metadata_file = next(filter(path.has_file, METADATA_FILES), None)
    if metadata_file is None:
        return None
    try:
        return zarr.open(
            path.open_zarr_store(),
            mode="r",
            zarr_format=3 if metadata_file == "zarr.json" else 2,
            use_consolidated=use_consolidated,
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the Zarr metadata of {path.url}: {error}") from error


def open_enclosing_groups(path: StoragePath) -> list[zarr.Group]:
    """Open the groups above `path`, nearest first, up to the root of its store or result."""
    groups: list[zarr.Group] = []
    for parent in path.parents:
        try:
            node = open_node(parent)
        except PermissionError:
            # Credentials may cover the store alone. Inside it, the group may hold the labels.
            is_inside_store = any(p.name.endswith(".zarr") for p in [parent, *parent.parents])
            if is_inside_store or not (groups or path.name.endswith(".zarr")):
                raise
            break
        if not isinstance(node, zarr.Group):
            break
        groups.append(node)
        if "format_version" in node.attrs:
            break
    return groups


def open_zip_root(file: StoragePath) -> zarr.Array | zarr.Group:
    """Open the store in a ZIP file, which may hold its directory or only the content of that."""
    if not file.is_local:
        raise InputError(f"{file.url} must be on a local or mounted file system; copy or unzip it.")
    try:
        with zipfile.ZipFile(file.url) as archive:
            paths = [PurePosixPath(name) for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise InputError(f"Cannot read {file.url}: {error}") from error
    nodes = {path.parent for path in paths if path.name in METADATA_FILES}
    roots = sorted("/".join(node.parts) for node in nodes if nodes.isdisjoint(node.parents))
    if len(roots) != 1:
        raise InputError(f"{file.url} must hold one Zarr store; found {roots or 'none'}.")
    return zarr.open(ZipStore(file.url), path=roots[0], mode="r", use_consolidated=False)


def is_anndata_group(group: zarr.Group) -> bool:
    """Versions before 0.8 marked only the tables, and those before 0.7 stored them as records."""
    if "encoding-type" in group.attrs:
        return str(group.attrs["encoding-type"]).lower() in ("anndata", "mudata")
    obs = None if group.attrs else group.get("obs")
    if isinstance(obs, zarr.Array):
        return obs.dtype.names is not None and "var" in group
    return obs is not None and obs.attrs.get("encoding-type") == "dataframe"


def is_sparse_group(node: object) -> bool:
    """Return whether `node` is a Zarr group with a CSR or CSC matrix in the encoding of AnnData."""
    encodings = ("csr_matrix", "csc_matrix")
    return isinstance(node, zarr.Group) and node.attrs.get("encoding-type") in encodings


def is_local(array: zarr.Array) -> bool:
    store = array.store
    return store.root.is_local if isinstance(store, PathStore) else isinstance(store, LocalStore)


def configure_array(array: zarr.Array, **config: Any) -> zarr.Array:
    """Return `array` with `config`, and with zarr's synchronous codec pipeline if it is local.

    That pipeline has less overhead per chunk, but makes fewer concurrent requests.
    """
    with _settings_lock, zarr.config.set(_FUSED_PIPELINE if is_local(array) else {}):
        return array.with_config(replace(array.config, **config))


def format_array_path(array: zarr.Array | zarr.Group) -> str:
    store = array.store
    if isinstance(store, PathStore):
        return (store.root / array.path).url
    return f"{getattr(store, 'root', None) or getattr(store, 'path', '')}/{array.path}".rstrip("/")


def check_store_accessible(array: zarr.Array) -> None:
    """zarr reads fill values, and writes to a new directory, in a process that lacks the mount."""
    store, metadata_file = array.store, METADATA_FILES[array.metadata.zarr_format == 2]
    if isinstance(store, PathStore):
        is_accessible = (store.root / array.path).has_file(metadata_file)
    else:
        try:
            zarr.open_array(array.store_path, mode="r", zarr_format=array.metadata.zarr_format)
            is_accessible = True
        except FileNotFoundError:
            is_accessible = False
    if not is_accessible:
        raise InputError(
            f"A process on {socket.gethostname()} cannot access {format_array_path(array)}. Every "
            "worker must reach the inputs and the output under the same paths."
        )
