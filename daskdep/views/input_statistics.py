"""The mergeable statistics of the first pass: missing values, marginals, moments, a subsample."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from daskdep.views.rows import AbsentChunks, RawBlock, RowBlock, concatenate_blocks
from daskdep.views.sparse import is_sparse
from daskdep_workers.kernels.missing_values import (
    MissingValueSummary,
    merge_missing_values,
    summarize_complete_block,
    summarize_missing_values,
)
from daskdep_workers.kernels.moments import (
    Marginals,
    Moments,
    compute_marginals,
    compute_moments,
    extract_marginals,
    merge_marginals,
    merge_moments,
)
from daskdep_workers.kernels.outliers import (
    ScreeningSummary,
    merge_screening_summaries,
    summarize_for_screening,
)
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.kernels.sparse_moments import compute_sparse_moments
from daskdep_workers.kernels.sparse_rows import to_dense
from daskdep_workers.kernels.sparse_statistics import (
    compute_sparse_marginals,
    has_finite_entries,
    summarize_sparse_for_screening,
)

MAX_DENSE_VALUES = 2**22


class InputStatistics(NamedTuple):
    """The statistics of a range of samples, in the inputs' units."""

    missing_values: dict[str, MissingValueSummary]
    absent_chunks: dict[str, AbsentChunks]
    fold_moments: list[Moments]
    subsample: RowBlock
    screening: dict[str, ScreeningSummary]


@dataclass(frozen=True)
class BlockScanner:
    """Computes the `InputStatistics` of one block."""

    views: tuple[str, ...]
    optional_views: frozenset[str]
    """The views whose entirely missing rows do not exclude the sample."""
    n_folds: int
    """The number of folds whose joint moments are computed; may be 0."""
    assign_folds: Callable[[np.ndarray], np.ndarray]
    subsample_indices: np.ndarray
    screened_views: tuple[str, ...]
    """The views that are screened for outliers."""
    screening_indices: np.ndarray

    def __call__(self, start: int, *raw_blocks: RawBlock) -> InputStatistics:
        blocks = dict(zip(self.views, raw_blocks, strict=True))
        arrays = [block.values for block in raw_blocks]
        has_sparse_view = any(map(is_sparse, arrays))
        if has_sparse_view and not all(map(_is_complete, arrays)):
            return self._scan_densely(start, raw_blocks)
        rows = RowBlock(
            start + np.arange(arrays[0].shape[0]), dict(zip(blocks, arrays, strict=True))
        )
        if self.n_folds:
            folds = self.assign_folds(rows.indices)
            fold_rows = (np.flatnonzero(folds == fold) for fold in range(self.n_folds))
            compute = compute_sparse_moments if has_sparse_view else compute_moments
            fold_moments = [compute(arrays, indices) for indices in fold_rows]
            marginals = _extract_view_marginals(fold_moments, [array.shape[1] for array in arrays])
        else:
            fold_moments = []
            marginals = [
                (compute_sparse_marginals if is_sparse(array) else compute_marginals)(array)
                for array in arrays
            ]
        return InputStatistics(
            self._summarize_views(rows, start, marginals),
            {name: block.absent_chunks for name, block in blocks.items()},
            fold_moments,
            rows.select_samples(self.subsample_indices),
            {
                name: self._summarize_for_screening(rows[name], start)
                for name in self.screened_views
            },
        )

    def _scan_densely(self, start: int, raw_blocks: tuple[RawBlock, ...]) -> InputStatistics:
        """Scan a block with missing values and a sparse view in dense parts of bounded size."""
        row_count, widths = raw_blocks[0].values.shape[0], (b.values.shape[1] for b in raw_blocks)
        parts = (
            self(
                start + rows.start,
                *(RawBlock(to_dense(values[rows]), absent) for values, absent in raw_blocks),
            )
            for rows in iter_slices(row_count, max(MAX_DENSE_VALUES // sum(widths), 1))
        )
        return reduce(merge_input_statistics, parts)

    def _summarize_for_screening(self, values: Any, start: int) -> ScreeningSummary:
        summarize = summarize_sparse_for_screening if is_sparse(values) else summarize_for_screening
        return summarize(values, start, self.screening_indices)

    def _summarize_views(
        self, rows: RowBlock, start: int, marginals: list[Marginals]
    ) -> dict[str, MissingValueSummary]:
        complete = {
            name: summarize_complete_block(rows[name], start, view_marginals)
            for name, view_marginals in zip(self.views, marginals, strict=True)
        }
        no_rows = np.zeros(len(rows), bool)
        is_empty = {
            name: no_rows if summary else np.isnan(rows[name]).all(axis=1)
            for name, summary in complete.items()
        }
        required_views = is_empty.keys() - self.optional_views
        is_excluded = np.logical_or.reduce([no_rows, *(is_empty[name] for name in required_views)])
        summaries = {}
        for name, summary in complete.items():
            if summary is None or is_excluded.any():
                is_ignored = is_excluded | is_empty[name]
                summary = summarize_missing_values(rows[name], start, is_empty[name], is_ignored)
            summaries[name] = summary
        return summaries


def _is_complete(values: Any) -> bool:
    return has_finite_entries(values) if is_sparse(values) else bool(np.isfinite(values).all())


def _extract_view_marginals(folds: list[Moments], feature_counts: list[int]) -> list[Marginals]:
    marginals_by_view = [
        [extract_marginals(moments, slice(*span)) for moments in folds if moments.n_samples]
        for span in pairwise([0, *accumulate(feature_counts)])
    ]
    return [reduce(merge_marginals, marginals) for marginals in marginals_by_view]


def merge_input_statistics(earlier: InputStatistics, later: InputStatistics) -> InputStatistics:
    """Merge the statistics of two adjacent ranges of samples."""
    return InputStatistics(
        {
            name: merge_missing_values(summary, later.missing_values[name])
            for name, summary in earlier.missing_values.items()
        },
        {
            name: later.absent_chunks[name] | chunks
            for name, chunks in earlier.absent_chunks.items()
        },
        list(map(merge_moments, earlier.fold_moments, later.fold_moments)),
        concatenate_blocks([earlier.subsample, later.subsample]),
        {
            name: merge_screening_summaries(summary, later.screening[name])
            for name, summary in earlier.screening.items()
        },
    )
