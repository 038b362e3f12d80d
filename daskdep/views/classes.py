"""Detection, validation and encoding of class labels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.labels import format_label, format_labels, normalize_index
from daskdep.views.options import InputOptions, ViewSpec
from daskdep_workers.kernels.slicing import iter_slices

MAX_INTEGER_CLASSES = 20
MAX_ONE_HOT_FEATURES = 2000
LEVEL_SEPARATOR = "/"
HASH_BATCH_SIZE = 2**17
"""pandas sizes its hash table for all values to be distinct, so long columns are batched."""


def may_hold_classes(
    dtype: np.dtype, feature_count: int, spec: ViewSpec, options: InputOptions
) -> bool:
    """Return whether a view's values must be read to distinguish class labels from numbers."""
    is_required = spec.kind == "labels" or (spec.kind == "target" and options.target == "classes")
    if is_required and feature_count != 1:
        raise InputError(
            f"{spec.name} must be one column of class labels; got {feature_count} columns."
        )
    dtype_kinds = "bOSTUiu" if spec.kind == "target" else "bOSTU"
    return is_required or (feature_count == 1 and dtype.kind in dtype_kinds)


def find_classes(values: np.ndarray, spec: ViewSpec, options: InputOptions) -> pd.Index | None:
    """Return the sorted classes of one column, or None if it holds numbers."""
    unique = pd.unique(np.concatenate([pd.unique(values[rows]) for rows in _iter_batches(values)]))
    classes = normalize_index(unique[~pd.isna(unique)]).unique().sort_values()
    requested = {"labels": "classes", "target": options.target, "numbers": "auto"}[spec.kind]
    if requested == "classes":
        return classes
    dtype_kind = classes.dtype.kind
    if dtype_kind in "iuf" or (dtype_kind == "b" and requested == "numbers"):
        is_discrete = dtype_kind != "f" and len(classes) <= MAX_INTEGER_CLASSES
        return classes if is_discrete and spec.kind == "target" and requested == "auto" else None
    _require_categorical(classes, len(values), spec)
    _require_consistent_spelling(spec.name, classes)
    if requested == "numbers":
        raise InputError(
            f"{spec.name} cannot be read as numbers: it holds {format_labels(classes)}."
        )
    return classes


def _require_categorical(classes: pd.Index, n_samples: int, spec: ViewSpec) -> None:
    """Reject numbers that are stored as text, and identifiers."""
    non_numeric = classes[pd.isna(pd.to_numeric(classes, errors="coerce"))]
    numeric_count = len(classes) - len(non_numeric)
    if numeric_count > max(MAX_INTEGER_CLASSES, len(non_numeric)):
        example = format_label((non_numeric if len(non_numeric) else classes)[0])
        raise InputError(f"{spec.name} appears numeric but is stored as text, such as {example}.")
    is_too_wide = spec.kind == "numbers" and len(classes) > MAX_ONE_HOT_FEATURES
    if len(classes) == n_samples > 2 or is_too_wide:
        raise InputError(
            f"{spec.name} has {len(classes):,} distinct values in {n_samples:,} samples "
            f"({format_labels(classes)}), too many to be classes."
        )


def _require_consistent_spelling(name: str, classes: pd.Index) -> None:
    """Case is significant only in one-letter codes and genotypes, such as b and B, or Aa and aa."""
    normalized = classes.astype(str).str.normalize("NFKC").str.lower().str.strip(" .")
    is_code = np.array([len(text) == 1 or text[::2] == text[1::2] for text in normalized], bool)
    if (is_variant := normalized.duplicated(keep=False) & ~is_code).any():
        variants = format_labels(classes[normalized == normalized[is_variant][0]])
        raise InputError(f"{name} has class labels that differ only in spelling: {variants}.")


def encode_labels(name: str, values: np.ndarray, classes: pd.Index) -> np.ndarray:
    """Return each value's index in `classes`, as one float column with NaN for missing values."""
    codes = np.empty((len(values), 1), np.float32 if len(classes) < 2**24 else np.float64)
    for rows in _iter_batches(values):
        batch_codes, unique = pd.factorize(values[rows])
        labels = normalize_index(unique)
        class_indices = classes.get_indexer(labels)
        if (class_indices < 0).any():
            unknown = format_labels(labels[class_indices < 0])
            raise InputError(f"{name} has classes that were not seen in the fit: {unknown}.")
        codes[rows, 0] = np.append(class_indices, np.nan)[batch_codes]
    return codes


def join_nested_labels(name: str, levels: np.ndarray) -> np.ndarray:
    """Return labels such as "donor/sample" from one column per level; None if any is missing."""
    codes, labels = np.zeros(len(levels), np.int64), np.array([""], object)
    for index, level in enumerate(levels.T):
        level_codes, unique = pd.factorize(level)
        texts = np.array([_format_level(name, value) for value in unique], object)
        is_present = (codes >= 0) & (level_codes >= 0)
        pair_codes, pairs = pd.factorize((codes * len(texts) + level_codes)[is_present])
        codes = np.full(len(levels), -1)
        codes[is_present] = pair_codes
        parents, children = np.divmod(pairs, max(len(texts), 1))
        labels = labels[parents] + (LEVEL_SEPARATOR if index else "") + texts[children]
    return np.append(labels, np.array([None]))[codes]


def _format_level(name: str, value: object) -> str:
    if isinstance(value, float | np.floating):
        if not value.is_integer():
            raise InputError(f"{name} must hold columns of class labels; got the value {value}.")
        value = int(value)
    return str(value).replace("%", "%25").replace(LEVEL_SEPARATOR, "%2F")


def compute_class_hierarchy(classes: pd.Index, level_count: int) -> np.ndarray:
    """Return the ancestor codes of joined labels: (classes, level_count - 1), outermost first."""
    parts = [label.split(LEVEL_SEPARATOR) for label in classes]
    ancestors = (
        np.array([LEVEL_SEPARATOR.join(part[:depth]) for part in parts], object)
        for depth in range(1, level_count)
    )
    return np.column_stack([pd.factorize(labels)[0] for labels in ancestors])


def _iter_batches(values: np.ndarray) -> Iterator[slice]:
    return iter_slices(max(len(values), 1), HASH_BATCH_SIZE)


def encode_one_hot(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Convert a column of class codes to one indicator feature per class."""
    return np.where(np.isnan(codes), np.nan, codes == np.arange(n_classes))
