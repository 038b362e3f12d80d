"""A mergeable summary of the missing and infinite values of one view.

Whether a feature is entirely missing is known only after the last block. A block assumes that it
is if it has no value of that feature, and the merge corrects the assumption.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.moments import Marginals, compute_marginals, merge_marginals

NO_INDEX = np.iinfo(np.int64).max
_NO_ROWS = np.empty(0, np.int64)


class MissingValueSummary(NamedTuple):
    """The non-finite values in the samples with indices from `start` to `stop`."""

    start: int
    stop: int
    marginals: Marginals
    is_empty_feature: np.ndarray
    """Whether each feature is missing in every row."""
    first_nonfinite_rows: np.ndarray
    """Each feature's first row with a non-finite value, or `NO_INDEX`."""
    empty_rows: np.ndarray
    """The rows in which every feature is missing."""
    incomplete_rows: np.ndarray
    """The rows with a non-finite value in a non-empty feature. May include excluded rows."""


def summarize_complete_block(
    values: np.ndarray, start: int, marginals: Marginals
) -> MissingValueSummary | None:
    """Summarize a block whose non-empty features are all finite; return None for any other.

    `marginals` cover all of `values`, so only features with a non-finite sum need inspection.
    """
    is_empty = ~np.isfinite(marginals.sum_of_squares)
    if is_empty.any():
        if is_empty.all() or not np.isnan(values[:, is_empty]).all():
            return None
        marginals = Marginals(*(np.where(is_empty, 0, field) for field in marginals))
    first_rows = np.where(is_empty, start, NO_INDEX)
    return MissingValueSummary(
        start, start + values.shape[0], marginals, is_empty, first_rows, _NO_ROWS, _NO_ROWS
    )


def summarize_missing_values(
    values: np.ndarray, start: int, is_empty_row: np.ndarray, is_excluded_row: np.ndarray
) -> MissingValueSummary:
    """Summarize any block, ignoring its excluded rows, which must include the empty ones."""
    is_included = ~is_excluded_row[:, None]
    is_finite = np.isfinite(values)
    is_nonfinite = ~is_finite & is_included
    is_empty_feature = (np.isnan(values) | ~is_included).all(axis=0)
    first_rows = np.where(is_nonfinite.any(axis=0), start + is_nonfinite.argmax(axis=0), NO_INDEX)
    return MissingValueSummary(
        start,
        start + len(values),
        compute_marginals(values, is_finite & is_included),
        is_empty_feature,
        first_rows,
        empty_rows=start + np.flatnonzero(is_empty_row),
        incomplete_rows=start + np.flatnonzero((is_nonfinite & ~is_empty_feature).any(axis=1)),
    )


def merge_missing_values(
    earlier: MissingValueSummary, later: MissingValueSummary
) -> MissingValueSummary:
    """Merge the summaries of two adjacent ranges of rows."""
    is_empty_feature = earlier.is_empty_feature & later.is_empty_feature
    incomplete_rows = [
        np.arange(part.start, part.stop)
        if (part.is_empty_feature != is_empty_feature).any()
        else part.incomplete_rows
        for part in (earlier, later)
    ]
    return MissingValueSummary(
        earlier.start,
        later.stop,
        merge_marginals(earlier.marginals, later.marginals),
        is_empty_feature,
        np.minimum(earlier.first_nonfinite_rows, later.first_nonfinite_rows),
        np.concatenate([earlier.empty_rows, later.empty_rows]),
        np.concatenate(incomplete_rows),
    )
