"""Opens a location such as `study.zarr/genes`, `fields.nc/sst` or `table.csv/age,dose`."""

from contextlib import suppress

import zarr

from daskdep_storage.arrays import LabeledArray, StoredArray
from daskdep_storage.cf_values import list_data_variables
from daskdep_storage.errors import InputError
from daskdep_storage.format import METADATA_FILE
from daskdep_storage.paths import JOB_DIRECTORY, StoragePath
from daskdep_storage.publishing import find_result
from daskdep_storage.readers import sound, tables
from daskdep_storage.readers.files import (
    NETCDF_SUFFIXES,
    find_netcdf_files,
    is_parquet_directory,
    open_npy,
    require_local_path,
    select_array_name,
)
from daskdep_storage.readers.netcdf import open_netcdf
from daskdep_storage.readers.zarr_arrays import (
    ZarrArray,
    attach_coordinates,
    get_coordinate_names,
    get_dimension_names,
)
from daskdep_storage.readers.zarr_nodes import (
    format_array_path,
    is_anndata_group,
    is_sparse_group,
    open_enclosing_groups,
    open_node,
    open_zip_root,
)

MAX_RESULT_DEPTH = 3
"""The path OUT/VIEW/ARRAY of an array in a result has this many components."""
MAX_ELEMENT_DEPTH = 4
"""The longest path inside MuData is MODALITY/obsm/NAME/COLUMNS."""

_ANNDATA_SUFFIXES = (".h5ad", ".h5mu")
_FILE_SUFFIXES = (*tables.SUFFIXES, *NETCDF_SUFFIXES, *_ANNDATA_SUFFIXES, ".npy", ".zip")


def open_location(location: str, options: tables.TableOptions, *, accept_absent: bool) -> object:
    """Open an input as an array or table. Tables and coordinates are read now, arrays lazily."""
    try:
        if sound.is_sound(location):
            return sound.open_sound(location)
        file, selection = split_location(location)
        name = file.name.lower()
        if is_table(file):
            return tables.read_table(file, selection, options)
        if name.endswith(".npy"):
            return open_npy(file)
        if name.endswith(".zip") and file.is_file():
            return _open_zipped_zarr(file, selection, accept_absent)
        if name.endswith(_ANNDATA_SUFFIXES) and file.is_file():
            return _open_anndata(file, file.url, selection, accept_absent)
        if files := _match_files(file):
            return open_netcdf(list(map(require_local_path, files)), selection)
        node, groups = open_node(file), open_enclosing_groups(file)
        if (root := _find_anndata_root(file, node, groups)) is None:
            return _open_zarr_node(file, node, groups, accept_absent)
        group = zarr.open_group(root.open_zarr_store(), mode="r", use_consolidated=False)
        return _open_anndata(group, root.url, location.removeprefix(root.url), accept_absent)
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error}") from error


def _open_anndata(
    root: StoragePath | zarr.Group, name: str, selection: str, accept_absent: bool
) -> object:
    from daskdep_storage.readers.anndata import open_anndata

    return open_anndata(root, name, selection, accept_absent=accept_absent)


def _open_zipped_zarr(file: StoragePath, selection: str, accept_absent: bool) -> object:
    node, keys = open_zip_root(file), [key for key in selection.split("/") if key]
    name = file.url
    while isinstance(node, zarr.Group) and not is_sparse_group(node):
        if is_anndata_group(node):
            return _open_anndata(node, name, "/".join(keys), accept_absent)
        key = keys.pop(0) if keys else ""
        if not key or key not in node:
            key = select_array_name(name, _list_data_arrays(node), key)
        node, name = node[key], f"{name}/{key}"
    if keys:
        raise InputError(f"{name} is an array, and has no member {keys[0]!r}.")
    return open_zarr_object(node, accept_absent=accept_absent)


def is_table(file: StoragePath) -> bool:
    return file.name.lower().endswith(tables.SUFFIXES) or is_parquet_directory(file)


def open_zarr_object(array: zarr.Array | zarr.Group, *, accept_absent: bool) -> LabeledArray:
    """Attach to an open array the coordinates in its store."""
    if isinstance(array, zarr.Group) and not is_sparse_group(array):
        raise InputError(f"A Zarr group is no view. Pass one of: {_list_data_arrays(array)}.")
    components = array.path.split("/") if array.path else []
    groups = []
    for depth in reversed(range(len(components))):
        with suppress(FileNotFoundError):
            path = "/".join(components[:depth])
            groups.append(zarr.open_group(array.store, path=path, mode="r", use_consolidated=False))
    return _open_array(array, format_array_path(array), groups, accept_absent)


def _is_array(node: zarr.Array | zarr.Group | None) -> bool:
    return isinstance(node, zarr.Array) or is_sparse_group(node)


def _open_array(
    node: zarr.Array | zarr.Group, name: str, groups: list[zarr.Group], accept_absent: bool
) -> LabeledArray:
    if isinstance(node, zarr.Array):
        stored: StoredArray = ZarrArray(node, name, accept_absent=accept_absent)
    else:
        from daskdep_storage.readers.anndata_matrices import open_matrix

        stored = open_matrix(None, node, accept_absent=accept_absent)
    return attach_coordinates(stored, node, name, groups)


def split_location(location: str) -> tuple[StoragePath, str]:
    """Return the file or Zarr node that `location` names, and the selection inside a file."""
    path = StoragePath(location)
    for file in [*reversed(path.parents), path]:
        if file.name.lower().endswith(_FILE_SUFFIXES):
            if _match_files(file):
                return file, location.removeprefix(file.url).lstrip("/")
            if not file.is_directory():
                raise InputError(f"There is no file {file.url}.")
            if file.name.lower().endswith(".parquet") and (file == path or not path.get_info()):
                return file, location.removeprefix(file.url).lstrip("/")
    for file in [path, *path.parents] if path.is_local else ():
        is_directory = file.is_directory()
        if is_parquet_directory(file) if is_directory else find_netcdf_files(file):
            return file, location.removeprefix(file.url).lstrip("/")
        if is_directory:
            break
    return path, ""


def find_input_storage(location: str) -> list[StoragePath]:
    """Return the files or directory of an input, and those that may hold its coordinates."""
    if sound.is_sound(location):
        return sound.find_sound_files(location)
    path, _ = split_location(location)
    if files := _match_files(path):
        return files
    node, groups = open_node(path), open_enclosing_groups(path)
    if root := _find_anndata_root(path, node, groups):
        return [root]
    if node is None or not _is_array(node):
        return [path]
    names = get_coordinate_names(node)
    return [path, *(parent / name for parent in path.parents[: len(groups)] for name in names)]


def _match_files(file: StoragePath) -> list[StoragePath]:
    """Return the file itself if it has a known suffix, or else the NetCDF files that match it."""
    name = file.name.lower()
    if name.endswith(_FILE_SUFFIXES) and file.is_file():
        return [file]
    is_other_format = name.endswith(_FILE_SUFFIXES) and not name.endswith(NETCDF_SUFFIXES)
    return [] if is_other_format else find_netcdf_files(file)


def _find_anndata_root(
    path: StoragePath, node: zarr.Array | zarr.Group | None, groups: list[zarr.Group]
) -> StoragePath | None:
    """Return the outermost AnnData or MuData group that is or encloses `path`.

    A path such as multi.zarr/rna/X omits `mod`, so its parents need not exist.
    """
    if node is None and not groups:
        for parent in path.parents[1:MAX_ELEMENT_DEPTH]:
            with suppress(PermissionError):
                if isinstance(group := open_node(parent), zarr.Group):
                    return _find_anndata_root(parent, group, open_enclosing_groups(parent))
    candidates = list(zip([path, *path.parents], [node, *groups], strict=False))
    for candidate_path, candidate in reversed(candidates):
        if isinstance(candidate, zarr.Group) and is_anndata_group(candidate):
            return candidate_path
    return None


def _list_data_arrays(group: zarr.Group) -> list[str]:
    members = dict(group.members())
    arrays = {key: node for key, node in members.items() if _is_array(node)}
    described = {key: (get_dimension_names(node), node.attrs) for key, node in arrays.items()}
    return sorted({*list_data_variables(described, {}), *members.keys() - arrays.keys()})


def _open_zarr_node(
    path: StoragePath,
    node: zarr.Array | zarr.Group | None,
    groups: list[zarr.Group],
    accept_absent: bool,
) -> LabeledArray:
    def open_other(other: StoragePath) -> LabeledArray:
        return _open_zarr_node(other, open_node(other), open_enclosing_groups(other), accept_absent)

    is_in_result = any(n is not None and "format_version" in n.attrs for n in [node, *groups])
    if not is_in_result and (out := _find_unpublished_output(path)):
        if (directory := find_result(out)) is None:
            raise InputError(f"{out.url} is the output of a job that has not finished.")
        return open_other(StoragePath(directory.url + path.url.removeprefix(out.url)))
    if node is not None and _is_array(node):
        return _open_array(node, path.url, groups, accept_absent)
    if isinstance(node, zarr.Group):
        return open_other(path / select_array_name(path.url, _list_data_arrays(node), ""))
    if groups:
        select_array_name(path.parents[0].url, _list_data_arrays(groups[0]), path.name)
    raise InputError(f"There is no Zarr array at {path.url}, nor a file of a known format.")


def _find_unpublished_output(path: StoragePath) -> StoragePath | None:
    """Return the job output that is or encloses `path`, if it has no root metadata."""
    for directory in [path, *path.parents][:MAX_RESULT_DEPTH] if path.supports_listing else ():
        with suppress(PermissionError):  # Credentials may not cover the enclosing directories.
            if (directory / JOB_DIRECTORY).list_names() and not directory.has_file(METADATA_FILE):
                return directory
        if directory.name.endswith(".zarr"):
            break
    return None
