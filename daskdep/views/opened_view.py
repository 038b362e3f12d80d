"""One opened view, and its conversion to numbers or class codes."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.alignment import RowSelection, make_indexer
from daskdep.views.classes import (
    HASH_BATCH_SIZE,
    compute_class_hierarchy,
    encode_labels,
    find_classes,
    join_nested_labels,
    may_hold_classes,
)
from daskdep.views.features import FeatureAxes
from daskdep.views.labels import make_coordinate
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.sources import ArraySource, make_raw_block
from daskdep.views.steps.fitted import FittedSteps
from daskdep_workers.kernels.slicing import iter_slices

CLASS_DIM = "class"


@dataclass(frozen=True)
class OpenedView:
    """A view before the first pass over its values."""

    spec: ViewSpec
    source: ArraySource
    row_indices: RowSelection
    features: FeatureAxes
    has_named_dims: bool
    provenance: dict[str, object]
    """The source, shape and dtype that the result records."""
    classes: pd.Index | None = None
    level_count: int = 1
    """The number of nested labels that each class joins."""
    is_screened: bool = False
    """Whether the outlier rule has been applied to the view, or must not be."""
    outlier_bounds: OutlierBounds | None = None
    steps: FittedSteps = field(default_factory=FittedSteps)
    attrs: dict[str, str] = field(default_factory=dict)
    """The `units` and `long_name` of the values, if known."""

    @property
    def holds_class_codes(self) -> bool:
        """Whether the method receives class labels as integer codes."""
        return self.classes is not None and self.spec.kind != "numbers"

    @property
    def values_per_row(self) -> int:
        """The memory of a row of a block, in float64 values."""
        fraction = self.source.bytes_per_value / 8 if self.source.keeps_sparsity else 1
        return max(round(self.features.size * fraction), 1)

    @property
    def is_one_hot(self) -> bool:
        """Whether the method receives class labels as one indicator feature per class."""
        return self.classes is not None and self.spec.kind == "numbers"

    @property
    def class_hierarchy(self) -> np.ndarray | None:
        if self.classes is None or self.level_count == 1:
            return None
        return compute_class_hierarchy(self.classes, self.level_count)

    def join_levels(self) -> OpenedView:
        """Return the view as one column, whose labels are the combinations of its columns."""
        levels = self._load_column().reshape(self.source.row_count, -1)
        source = ArraySource(join_nested_labels(self.spec.name, levels), 0)
        return replace(self, source=source, level_count=levels.shape[1])

    def infer_type(self, options: InputOptions) -> OpenedView:
        """Convert the view to class codes or to numbers, whichever it holds."""
        dtype, feature_count = self.source.array.dtype, self.source.feature_count
        if not may_hold_classes(dtype, feature_count, self.spec, options):
            return self.convert_to_numbers()
        column = self._load_column()
        classes = find_classes(self._select_aligned_rows(column), self.spec, options)
        if classes is not None:
            return self.encode_classes(classes, column)
        return replace(self, source=ArraySource(pd.to_numeric(column).astype(np.float64), 0))

    def convert_to_numbers(self) -> OpenedView:
        """Return the view with a real dtype, or raise `InputError`."""
        array = self.source.array
        if array.dtype.kind in "biuf":
            return self
        problem = f"its dtype is {array.dtype}"
        if array.dtype == object and not self.source.is_lazy:
            try:
                numbers = np.where(pd.isna(array), np.nan, array).astype(np.float64)
                return replace(self, source=ArraySource(numbers, self.source.axis))
            except (TypeError, ValueError) as error:
                problem = str(error)
        raise InputError(
            f"{self.spec.name} must hold real numbers or one column of class labels: {problem}."
        )

    def encode_classes(self, classes: pd.Index, column: np.ndarray | None = None) -> OpenedView:
        """Return the view as indices in `classes`. Pass `column` if its values are loaded."""
        if self.source.feature_count != 1:
            raise InputError(f"{self.spec.name} must be one column of class labels.")
        column = self._load_column() if column is None else column
        codes = encode_labels(self.spec.name, self._select_aligned_rows(column), classes)
        if len(codes) < len(self.row_indices):
            present_codes, codes = codes, np.full((len(self.row_indices), 1), np.nan, codes.dtype)
            codes[np.asarray(self.row_indices) >= 0] = present_codes
        features = FeatureAxes((), (), {})
        if self.spec.kind == "numbers":
            coords = {CLASS_DIM: make_coordinate(CLASS_DIM, classes)}
            features = FeatureAxes((CLASS_DIM,), (len(classes),), coords)
        source = ArraySource(codes, 0)
        return replace(
            self, source=source, row_indices=range(len(codes)), features=features, classes=classes
        )

    def _select_aligned_rows(self, column: np.ndarray) -> np.ndarray:
        rows = self.row_indices
        return column[make_indexer(rows) if isinstance(rows, range) else rows[rows >= 0]]

    def _load_column(self) -> np.ndarray:
        """Return all values, flattened row by row."""
        source = self.source
        if source.is_stored and source.array.dtype.kind in "OTU":
            batch_rows = source.chunk_rows * max(HASH_BATCH_SIZE // source.chunk_rows, 1)
            batches = (
                range(*rows.indices(source.row_count))
                for rows in iter_slices(source.row_count, batch_rows)
            )
            column = np.concatenate(
                [_share_strings(source.read_rows(rows).values) for rows in batches]
            )
        elif source.is_stored:
            column = source.read_rows(range(source.row_count)).values.ravel()
        else:
            column = make_raw_block(np.asarray(source.array), source.axis).values.ravel()
        if column.dtype.kind in "OTU":  # Zarr and NetCDF store a missing string as "".
            column = pd.Series(column.astype(object), dtype=object).replace("", None).to_numpy()
        return column


def _share_strings(values: np.ndarray) -> np.ndarray:
    """Flatten `values` to an array in which equal labels refer to one string."""
    codes, labels = pd.factorize(values.ravel().astype(object), use_na_sentinel=False)
    return labels[codes]
