"""Makes labels of different types comparable, so that 1001 and "1001" are one label."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from daskdep.views.dates import convert_to_gregorian, has_dates
from daskdep.views.labels import get_levels, normalize_index
from daskdep_storage.arrays import GRID_TOLERANCE

_WHOLE_NUMBER = r"^\s*\+?(-?)0*(\d+?)(?:\.0*)?\s*$"


def unify_labels(indexes: Sequence[pd.Index]) -> list[pd.Index]:
    """Convert normalized, single-level labels to one type, without merging any that differ."""
    is_numeric = [index.dtype.kind in "iuf" for index in indexes]
    if all(is_numeric):
        return _unify_precision(indexes)
    if not any(is_numeric) or any(map(has_dates, indexes)):
        return list(indexes)
    texts = [_format_numbers(index) for index in indexes]
    if all(text.str.fullmatch(r"-?\d{1,18}").all() for text in texts):
        return [text.astype(np.int64) for text in texts]
    return texts


def match_labels(available: pd.Index, requested: pd.Index) -> np.ndarray:
    """Return the index of each requested label in the unique `available`, or -1.

    Fractional labels, such as latitudes, match if they agree to rounding.
    """
    available, requested = unify_labels([available, requested])
    is_grid = {available.dtype.kind, requested.dtype.kind} == {"f"} and not available.hasnans
    if not is_grid or (available % 1 == 0).all() or len(available) < 2:
        return available.get_indexer(requested)
    order = available.argsort()
    tolerance = GRID_TOLERANCE * np.diff(available[order]).min()
    indices = available[order].get_indexer(requested, method="nearest", tolerance=tolerance)
    return np.where(indices < 0, -1, order[indices])


def concatenate_labels(indexes: Sequence[pd.Index]) -> pd.Index:
    """Concatenate the labels of views that were joined, whose types or calendars may differ."""
    if all(index.nlevels == indexes[0].nlevels > 1 for index in indexes):
        names = list(indexes[0].names)
        ordered = [
            own.reorder_levels(names) if {*own.names} == {*names} - {None} else own
            for own in indexes
        ]
        levels = zip(*(get_levels(index).values() for index in ordered), strict=True)
        return pd.MultiIndex.from_arrays(list(map(concatenate_labels, levels)), names=names)
    flat = list(map(normalize_index, indexes))
    if all(map(has_dates, flat)) and len({getattr(own, "calendar", None) for own in flat}) > 1:
        flat = list(map(convert_to_gregorian, flat))
    elif len({index.dtype.kind in "iuf" for index in flat}) > 1:
        flat = [index.astype(str) for index in flat]
    return normalize_index(flat[0].append(flat[1:]))


def _unify_precision(indexes: Sequence[pd.Index]) -> list[pd.Index]:
    """The same values may be stored once as float32 and once as float64."""
    if not any(index.dtype == np.float32 for index in indexes):
        return list(indexes)
    rounded = [index.astype(np.float32) for index in indexes]
    is_lossless = all(
        new.nunique() == old.nunique() for new, old in zip(rounded, indexes, strict=True)
    )
    return rounded if is_lossless else list(indexes)


def _format_numbers(index: pd.Index) -> pd.Index:
    """Return text in which 7, 7.0 and "007" are "7", unless the labels distinguish them."""
    texts = pd.Index(np.asarray(index).astype(str), dtype=object)
    canonical = texts.str.replace(_WHOLE_NUMBER, r"\1\2", regex=True)
    return canonical if canonical.nunique() == texts.nunique() else texts
