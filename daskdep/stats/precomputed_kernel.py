"""Views that hold a precomputed kernel matrix instead of features."""

from dataclasses import replace

import numpy as np

from daskdep.errors import InputError
from daskdep.views import AlignedViews, BlockDataset
from daskdep.views.preprocessing import Preprocessor

MAX_RELATIVE_ASYMMETRY = 1e-5
MAX_VALIDATED_ROWS = 256


def use_precomputed_kernel(data: BlockDataset, inputs: AlignedViews, view: str) -> BlockDataset:
    """Return `data` with `view` unstandardized, and its columns in the order of the samples."""
    opened = inputs.views[view]
    row_count, column_count = opened.source.row_count, opened.features.size
    if row_count != column_count:
        raise InputError(
            f'With kernel="precomputed", {view} must be a square matrix of samples by samples; '
            f"got {row_count:,} × {column_count:,}."
        )
    if data.preprocessors[view].fill_values is not None:
        raise InputError(f"{view} is a precomputed kernel, so missing values cannot be imputed.")
    columns = np.asarray(opened.row_indices)
    if data.n_samples < inputs.n_samples:
        columns = columns[inputs.labels.get_indexer(data.labels)]
    center, scale = np.zeros(data.n_samples), np.ones(data.n_samples)
    data = data.with_preprocessor(
        view, Preprocessor(columns, center, scale, None, holds_class_codes=False)
    )
    assert data.subsample is not None
    subsample = data.load_rows(data.subsample.indices)
    validated = subsample.take(slice(None, None, len(subsample) // MAX_VALIDATED_ROWS + 1))
    _validate_kernel_matrix(view, validated[view][:, validated.indices])
    return replace(data, subsample=subsample)


def _validate_kernel_matrix(view: str, matrix: np.ndarray) -> None:
    if not np.abs(matrix - matrix.T).max() <= MAX_RELATIVE_ASYMMETRY * np.abs(matrix).max():
        raise InputError(
            f"{view} is not symmetric, so it is not a kernel matrix. Its columns must be in the "
            "order of its rows."
        )
    if matrix.diagonal().mean() < matrix.mean():
        raise InputError(
            f"{view} appears to hold distances: the mean of its diagonal is below its overall "
            "mean. A precomputed kernel holds similarities; pass -d / 2 or exp(-d² / 2σ²)."
        )
