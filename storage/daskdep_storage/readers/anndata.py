"""The elements of AnnData and MuData, in HDF5 or Zarr. anndata decodes all but the matrices."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from daskdep_storage.arrays import AnnotatedTable, LabeledArray, StoredArray, StoredCoordinate
from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.anndata_matrices import (
    Node,
    import_anndata,
    is_matrix,
    open_hdf5,
    open_matrix,
)

_AXIS_TABLES = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "obs": ("obs",),
    "obsm": ("obs",),
    "obsp": ("obs", "obs"),
    "var": ("var",),
    "varm": ("var",),
    "varp": ("var", "var"),
    "uns": (),
}
"""For each kind of element, the tables that label its leading axes."""


@dataclass(frozen=True)
class _Container:
    """An HDF5 file or a Zarr group that holds AnnData or MuData."""

    root: StoragePath | zarr.Group
    name: str

    @property
    def file(self) -> StoragePath | None:
        return self.root if isinstance(self.root, StoragePath) else None

    @contextmanager
    def open(self) -> Iterator[Node]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", import_anndata().OldFormatWarning)
            if isinstance(self.root, zarr.Group):
                yield self.root
            else:
                with open_hdf5(self.root) as root:
                    yield root

    def read_table(self, path: str) -> pd.DataFrame:
        with self.open() as root:
            return _read_table(root, path)

    def read_annotations(self, path: str) -> pd.DataFrame:
        """Read `obs` or `var`. Those of a modality also get the columns of the whole MuData."""
        table = self.read_table(path)
        if not path.startswith("mod/") or path.count("/") != 2:
            return table
        key = path.rpartition("/")[2]
        with self.open() as root:
            shared = _read_table(root, key) if key in root else None
        if shared is None or not shared.index.is_unique:
            return table
        shared = shared.drop(columns=table.columns, errors="ignore").reindex(table.index)
        return table.assign(**{str(name): column.array for name, column in shared.items()})


def open_anndata(
    root: StoragePath | zarr.Group, name: str, selection: str, *, accept_absent: bool
) -> object:
    """Open an element such as `X`, `raw`, `layers/counts`, `obsm/X_pca` or `obs/batch,age`.

    In MuData, `selection` starts with the modality, unless the element belongs to the whole.
    """
    container = _Container(root, name)
    with container.open() as group:
        prefix, keys = _split_modality(name, group, [key for key in selection.split("/") if key])
        obs_path = f"{prefix}obs"
        if keys[:1] == ["raw"]:
            prefix += "raw." if f"{prefix}raw.X" in group else "raw/"
            keys = keys[1:]
        kind, *keys = keys or ["X"]
        if kind not in _AXIS_TABLES or f"{prefix}{kind}" not in group:
            raise InputError(
                f"{name} has no element {prefix + kind!r}. Choose one of: "
                f"{', '.join(_list_elements(group, obs_path.removesuffix('obs')))}."
            )
        paths = [obs_path if table == "obs" else prefix + table for table in _AXIS_TABLES[kind]]
        values = _open_element(container, group, prefix + kind, keys, accept_absent)
        indexes = [_open_index(container, group, path) for path in paths]
    readers = [partial(container.read_annotations, path) for path in paths]
    return _attach_labels(f"{name}/{selection}", values, indexes, readers)


def list_modalities(file: StoragePath) -> list[str]:
    """Return the modalities of a MuData file, in their stored order."""
    try:
        with open_hdf5(file, "mod") as group:
            return list(map(str, group.attrs.get("mod-order", sorted(group))))
    except (OSError, KeyError) as error:
        raise InputError(f"Cannot read the modalities of {file.url}: {error}") from error


def _split_modality(name: str, root: Node, keys: list[str]) -> tuple[str, list[str]]:
    """Return the path prefix of the AnnData that `keys` address, and the keys inside it."""
    if "mod" not in root:
        return "", keys
    modalities = sorted(root["mod"].keys())
    keys = keys[1:] if keys[:1] == ["mod"] else keys
    if keys and keys[0] in modalities:
        return f"mod/{keys[0]}/", keys[1:]
    if keys and keys[0] in _AXIS_TABLES and keys[0] in root:
        return "", keys
    if len(modalities) == 1 and (not keys or keys[0] in ("X", "layers", "raw")):
        return f"mod/{modalities[0]}/", keys
    raise InputError(f"{name} holds several modalities. Choose one of: {', '.join(modalities)}.")


def _list_elements(root: Node, prefix: str) -> list[str]:
    names = [key for key in ("X", "obs", "var") if prefix + key in root]
    names += ["raw"] * any(f"{prefix}raw{separator}X" in root for separator in "/.")
    for kind in ("layers", "obsm"):
        children = _list_children(root[prefix + kind]) if prefix + kind in root else None
        names += [f"{kind}/{key}" for key in children or ()]
    return names


def _open_element(
    container: _Container, root: Node, path: str, keys: list[str], accept_absent: bool
) -> Any:
    """Descend from `path` by `keys`: in the file to keep a matrix there, and then in memory."""
    if path.endswith(("obs", "var")):
        if (classes := _read_classes(root[path], "/".join(keys))) is not None:
            return classes
        return _select_member(f"{container.name}/{path}", _read_table(root, path), keys)
    node = root[path]
    while (children := _list_children(node)) is not None:
        # A key may contain slashes.
        count = next((n for n in range(len(keys), 0, -1) if "/".join(keys[:n]) in children), 0)
        key = "/".join(keys[: count or None])
        if not count:
            raise _make_member_error(f"{container.name}/{path}", key, list(children))
        node, path, keys = node[children[key]], f"{path}/{key}", keys[count:]
    name = f"{container.name}/{path}"
    if not is_matrix(node):
        return _select_member(name, import_anndata().io.read_elem(node), keys)
    if keys:
        raise InputError(f"{name} is a matrix. Select its columns with View(sel=...).")
    return open_matrix(container.file, node, accept_absent=accept_absent)


def _read_classes(table: Node, key: str) -> np.ndarray | None:
    """Read one categorical column without the rest of its table. Equal labels share one string."""
    has_column = key and "_index" in table.attrs and key in table
    if not has_column or str(table[key].attrs.get("encoding-type")) != "categorical":
        return None
    column = import_anndata().io.read_elem(table[key])
    return np.array([*map(str, column.categories), None], object)[column.codes]


def _list_children(node: Node) -> dict[str, str] | None:
    """Return the key in the file of each item of a mapping, or None for another element."""
    encoding = str(np.asarray(node.attrs.get("encoding-type", "dict"), str).item())
    if not hasattr(node, "keys") or is_matrix(node) or encoding != "dict":
        return None
    if node.attrs.get("encoding-version") != "0.2.0":
        return {key: key for key in sorted(node.keys())}
    names = node.attrs.get("dict:keys")
    names = import_anndata().io.read_elem(node["keys"]) if names is None else names
    return {str(name): f"item_{index}" for index, name in enumerate(names)}


def _select_member(name: str, element: Any, keys: list[str]) -> Any:
    selection = "/".join(keys)
    if isinstance(element, pd.DataFrame):
        if not keys or selection in element:
            return element[selection] if keys else element
        for column in (columns := selection.split(",")):
            if column not in element:
                raise _make_member_error(name, column, list(element.columns))
        return element[columns]
    fields = element.dtype.names if isinstance(element, np.ndarray) else None
    if fields and selection in fields:  # Before version 0.7, `obsm` was an array of records.
        return element[selection]
    if keys or fields:
        raise _make_member_error(name, selection, list(fields or ()))
    return element


def _make_member_error(name: str, key: str, members: list[Any]) -> InputError:
    problem = f"has no {key!r}" if key else "is not a single array"
    hint = f"Choose one of: {', '.join(map(str, members))}." if members else "It is empty."
    return InputError(f"{name} {problem}. {hint}")


def _read_table(root: Node, path: str) -> pd.DataFrame:
    read_element = import_anndata().io.read_elem
    element = read_element(root[path])
    if not isinstance(element, np.ndarray):
        return pd.DataFrame(element)
    # Before version 0.7, a table was an array of records, and `uns` held its categories.
    table = pd.DataFrame(element).set_index(element.dtype.names[0])
    for column in table.columns:
        if (key := f"uns/{column}_categories") in root:
            categories = np.atleast_1d(read_element(root[key]))
            if table[column].dtype.kind in "iu" and table[column].max() < len(categories):
                table[column] = pd.Categorical.from_codes(table[column], categories)
    return table


def _open_index(container: _Container, root: Node, path: str) -> StoredArray | pd.Index | None:
    """Open the labels of a table. Text stays in the file, if the layout names the index."""
    if path not in root:
        return None
    key = root[path].attrs.get("_index")
    node = root[path][key] if isinstance(key, str) else None
    encoding = None if node is None else str(node.attrs.get("encoding-type"))
    if node is not None and encoding == "nullable-string-array" and not node["mask"][...].any():
        node, encoding = node["values"], "string-array"
    if node is not None and encoding == "string-array" and node.size:
        return open_matrix(container.file, node, accept_absent=True)
    return _read_table(root, path).index


def _attach_labels(
    name: str,
    values: Any,
    indexes: list[StoredArray | pd.Index | None],
    readers: Sequence[Callable[[], pd.DataFrame]],
) -> object:
    if not indexes:
        is_stored = isinstance(values, StoredArray)
        return LabeledArray(values, (None,) * len(values.shape)) if is_stored else values
    if not hasattr(values, "shape"):
        raise InputError(f"{name} is a {type(values).__name__}, not a matrix or a table.")
    lengths = tuple(None if index is None else index.shape[0] for index in indexes)
    if any(length not in (None, size) for length, size in zip(lengths, values.shape, strict=False)):
        raise InputError(f"{name} has shape {values.shape}, but its labels have lengths {lengths}.")
    if isinstance(values, pd.DataFrame | pd.Series):
        labels = values.index if indexes[0] is None else indexes[0]
        if isinstance(labels, StoredArray):
            labels = StoredCoordinate("sample", labels).load().to_index()
        return AnnotatedTable(values.set_axis(labels.rename(None)), readers[0])
    extra_dims = (f"feature_{axis}" for axis in range(1, len(values.shape) - 1))
    dims = ("sample", "feature", *extra_dims)[: len(values.shape)]
    coords: dict[str, xr.Variable] = {}
    stored_coords, annotations = {}, {}
    for dim, index, reader in zip(dims, indexes, readers, strict=False):
        if isinstance(index, StoredArray):
            stored_coords[dim], annotations[dim] = StoredCoordinate(dim, index), reader
        elif index is not None:
            coords[dim], annotations[dim] = xr.Variable(dim, np.asarray(index)), reader
    return LabeledArray(values, dims, coords, annotations=annotations, stored_coords=stored_coords)
