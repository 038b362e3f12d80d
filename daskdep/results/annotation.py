"""Stores a result in AnnData, where scanpy expects embeddings, loadings and statistics."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.contract.outputs import VIEW_OUTPUTS
from daskdep.errors import InputError
from daskdep.results.query import list_arrays
from daskdep.results.transform import ResultLike, resolve_result
from daskdep.views.labels import format_labels, is_default_index
from daskdep_storage.optional import import_optional

JOINT_EMBEDDINGS = ("factors", "fused", "sources", "embedding", "scores")
"""The outputs that become `X_KEY`, in order of preference. Otherwise a view's scores do."""
ZERO_FILLED_OUTPUTS = ("loadings", "weights")
"""As in scanpy, these are 0 for the features outside the fit. Other outputs are NaN there."""
UNLABELED_TYPES = re.compile(r"ndarray|memmap|Array|\w+_(array|matrix)|.*\.npy")
"""The sources whose integer labels in a result are positions."""
PREPROCESSING_OUTPUTS = {path.rpartition("/")[2] for path in VIEW_OUTPUTS}


def annotate(
    adata: Any, result: ResultLike, key: str | None = None, *, view: str | None = None
) -> None:
    """Add a result to an AnnData or MuData object, matching samples and features by label.

    Parameters
    ----------
    adata
        The object to modify. Of MuData, each modality that is named like a view is annotated too.
    result
        A result, or the location of a stored one.
    key
        The prefix of the new entries, such as `obsm["X_KEY"]`. By default the method's name.
    view
        The view that holds the variables of `adata`. By default the one with the most of them.
    """
    tree = resolve_result(result)
    key, arrays = key or str(tree.attrs["method"]), list_arrays(tree)
    modalities = getattr(adata, "mod", None)
    if view is not None and view not in tree.children:
        raise InputError(f"view={view!r} is none of {', '.join(map(str, tree.children))}.")
    view = view or _find_view(tree, adata.var_names)
    _add_sample_arrays(adata, arrays, key, view, next(iter(tree.attrs["inputs"].values())))
    if modalities is None:
        _add_feature_arrays(adata, tree, key, view)
    adata.uns[key] = _collect_statistics(tree, arrays)
    for name in tree.children.keys() & (modalities or {}).keys():
        annotate(adata.mod[name], tree, key, view=name)


def convert_to_anndata(result: xr.DataTree) -> Any:
    """Return a result as AnnData without `X`. Its variables are the first view's features."""
    anndata = import_optional("anndata", "anndata", "Writing AnnData")
    by_sample = [array for array in list_arrays(result).values() if "sample" in array.dims]
    view = next((str(name) for name in result.attrs["inputs"] if name in result.children), None)
    samples = by_sample[0].get_index("sample") if by_sample else pd.Index([])
    features = _get_feature_labels(result, view)
    obs, var = (pd.DataFrame(index=_convert_to_text(labels)) for labels in (samples, features))
    adata = anndata.AnnData(obs=obs, var=var)
    annotate(adata, result, view=view)
    return adata


def _convert_to_text(labels: pd.Index | None) -> pd.Index:
    return pd.Index([] if labels is None else labels.astype(str), dtype=object).rename(None)


def _get_feature_labels(result: xr.DataTree, view: str | None) -> pd.Index | None:
    """Return the labels or positions of a view's features, if they lie on one dimension."""
    if view is None or "mean" not in (group := result[view]) or group["mean"].ndim != 1:
        return None
    return group["mean"].get_index(group["mean"].dims[0])


def _find_view(result: xr.DataTree, variable_names: pd.Index) -> str | None:
    def count_matches(view: str) -> int:
        indices = _match_features(result, view, variable_names)
        return 0 if indices is None else int((indices >= 0).sum())

    views = [str(name) for name in result.attrs["inputs"] if name in result.children]
    return max(views, key=count_matches, default=None)


def _match_features(result: xr.DataTree, view: str, names: pd.Index) -> np.ndarray | None:
    labels = _get_feature_labels(result, view)
    return None if labels is None else _match_labels(labels, names, result.attrs["inputs"][view])


def _match_labels(
    labels: pd.Index, names: pd.Index, provenance: Mapping[str, Any]
) -> np.ndarray | None:
    """Return the index in `labels` of each of `names`, or -1; None if they do not correspond.

    An array without labels gives positions, which apply if `names` are as many as it had.
    """
    text = _convert_to_text(labels)
    if len(text) == len(names) and (text == names).all():
        return np.arange(len(names))
    if not text.is_unique:
        raise InputError(
            f"The result has duplicate labels: {format_labels(text[text.duplicated()])}."
        )
    if labels.dtype.kind in "iu" and UNLABELED_TYPES.fullmatch(provenance["source"]):
        is_same_size = len(names) in provenance["shape"] and labels.max() < len(names)
        return labels.get_indexer(np.arange(len(names))) if is_same_size else None
    indices = text.get_indexer(names)
    if (indices >= 0).any():
        return indices
    return np.arange(len(names)) if len(labels) == len(names) and is_default_index(labels) else None


def _take_rows(array: xr.DataArray, indices: np.ndarray) -> np.ndarray:
    values = array.to_numpy()[indices]
    if (indices < 0).any():
        values = values.astype(np.result_type(values.dtype, np.float32))
        values[indices < 0] = np.nan
    return values


def _add_sample_arrays(
    adata: Any,
    arrays: Mapping[str, xr.DataArray],
    key: str,
    view: str | None,
    provenance: Mapping[str, Any],
) -> None:
    selected = {
        path: array
        for path, array in arrays.items()
        if array.dims[:1] == ("sample",) and array.ndim <= 2 and array.dtype.kind in "biuf"
    }
    if not selected:
        return
    first = next(iter(selected.values()))
    labels = first.get_index("sample")
    if (indices := _match_labels(labels, adata.obs_names, provenance)) is None:
        raise InputError(
            f"The {len(labels):,} samples of the result ({format_labels(labels)}) match none of "
            f"the {adata.n_obs:,} in obs_names ({format_labels(adata.obs_names)})."
        )
    candidates = [*JOINT_EMBEDDINGS, *(f"{view}/{name}" for name in JOINT_EMBEDDINGS)]
    embedding = next((path for path in candidates if path in selected), None)
    for path, array in selected.items():
        name, values = f"{key}_{path.replace('/', '_')}", _take_rows(array, indices)
        if array.ndim == 2:
            adata.obsm[f"X_{key}" if path == embedding else name] = values
        elif path.endswith("labels"):
            codes = np.nan_to_num(values, nan=-1).astype(int)
            adata.obs[name] = pd.Categorical.from_codes(
                codes, list(map(str, range(codes.max() + 1)))
            )
        else:
            adata.obs[name] = values


def _add_feature_arrays(adata: Any, result: xr.DataTree, key: str, view: str | None) -> None:
    if view is None or (indices := _match_features(result, view, adata.var_names)) is None:
        return
    group = result.children[view]
    (dim,) = group["mean"].dims
    for name, array in group.dataset.data_vars.items():
        if array.dims[:1] != (dim,) or array.ndim > 2 or name in PREPROCESSING_OUTPUTS:
            continue
        values = _take_rows(array, indices)
        values = np.nan_to_num(values) if name in ZERO_FILLED_OUTPUTS else values
        if array.ndim == 1:
            adata.var[f"{key}_{name}"] = values
        else:
            adata.varm[key if name == "loadings" else f"{key}_{name}"] = values


def _collect_statistics(result: xr.DataTree, arrays: Mapping[str, xr.DataArray]) -> dict[str, Any]:
    """HDF5 stores neither None nor mixed lists, so such parameters are encoded as JSON."""

    def encode_values(mapping: Mapping[str, object]) -> dict[str, object]:
        return {
            name: value if isinstance(value, str | int | float) else json.dumps(value)
            for name, value in mapping.items()
        }

    statistics = {
        path.replace("/", "_"): array.to_numpy()[()]
        for path, array in arrays.items()
        if set(array.dims) <= {"component", "bound"} and array.dtype.kind in "biuf"
    }
    return statistics | {
        "method": result.attrs["method"],
        "params": encode_values(result.attrs["parameters"]),
        "chosen": encode_values(result.attrs["chosen"]),
        "notes": np.array(result.attrs["notes"], object),
    }
