"""The outlier rule: a gap in the upper order statistics of a feature's absolute deviations.

Let d be a deviation from the median, r the next smaller one, s the largest smaller one on the same
side of the median, and m the mean of the smaller ones. The values from d upward are outliers if

    d > MIN_GAP_RATIO * r   and   log(d / s) > ξ log(1 / GAP_PROBABILITY),   ξ = log(s / m) / log n.

The second condition is Dixon's gap test on a logarithmic scale. ξ estimates the extreme value index
of a Pareto tail through the n smaller values (de Haan and Resnick, 1980). In such a tail the
logarithmic gap below the k largest values is exponential with mean ξ / k (Rényi, 1953). The gap
counts twice if the value at d is repeated, and no more, because discrete data has ties.

A row or a value that is an outlier in several features is `Contamination`: a corrupt sample or a
missing-value code. It is then an outlier in every feature in which d > CONTAMINATION_GAP_RATIO * r.

`ScreeningSummary` is cheap, and rules out most features in the first pass. `TailSummary` holds what
the rule needs. Both are mergeable, and depend on the row indices but not on the blocks.
"""

from typing import NamedTuple

import numpy as np

from daskdep_workers.kernels.missing_values import NO_INDEX
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.kernels.slicing import CACHE_VALUE_COUNT, iter_row_batches, iter_slices

MIN_GAP_RATIO = 12
"""About 35 standard deviations of normal data. A tenfold dilution series has ratios up to 11."""
GAP_PROBABILITY = 1e-5
"""The nominal level per feature."""
CONTAMINATION_GAP_RATIO = 2
"""A value nearer to the inliers has little influence on a fit."""
MAX_OUTLIER_FRACTION = 0.3
"""Of a feature's values. The median of a small subsample is then still an inlier."""
MIN_ROW_COUNT = 10
"""With fewer rows, normal data has such gaps too."""
SCREENING_GAP_RATIO = 10
"""Below `MIN_GAP_RATIO`, to allow for the error of the screening subsample's median."""
SCREENING_ROW_COUNT = 32
REFERENCE_ROW_COUNT = 256
GROUP_COUNT = 8


def compute_max_distinct_outliers(n_samples: int) -> int:
    """Return the number of distinct values beyond a gap above which they are a cluster."""
    return min(max(5, n_samples // 1000), 100)


def draw_reference_indices(n_samples: int, size: int) -> np.ndarray:
    """The seed is constant, so that `seed` does not change which values are outliers."""
    return draw_subsample(n_samples, size, 0, "outliers")


def _select_rows(values: np.ndarray, start: int, indices: np.ndarray) -> np.ndarray:
    first, last = np.searchsorted(indices, [start, start + len(values)])
    return _mask_infinities(values[indices[first:last] - start])


def _mask_infinities(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    values[np.isinf(values)] = np.nan
    return values


def _compute_low_medians(rows: np.ndarray) -> np.ndarray:
    """Return the lower median of each row, ignoring NaN. It is one of the row's values."""
    middle = (np.count_nonzero(~np.isnan(rows), axis=1, keepdims=True) - 1) // 2
    return np.take_along_axis(np.sort(rows, axis=1), middle, axis=1)


class ScreeningSummary(NamedTuple):
    """A subset of each feature's finite values that includes its extremes. NaN pads it."""

    subsample: np.ndarray
    minima: np.ndarray
    """Of the rows with each index modulo `GROUP_COUNT`: (groups, features)."""
    maxima: np.ndarray


def summarize_for_screening(
    values: np.ndarray, start: int, subsample_indices: np.ndarray
) -> ScreeningSummary:
    """Summarize the block whose first row has index `start`."""
    extremes = _compute_group_extremes(values)
    if np.isinf(extremes).any():
        extremes = _compute_group_extremes(_mask_infinities(values))
    minima, maxima = np.roll(extremes, start, axis=1) if start % GROUP_COUNT else extremes
    return ScreeningSummary(_select_rows(values, start, subsample_indices), minima, maxima)


def _compute_group_extremes(values: np.ndarray) -> np.ndarray:
    """Return the minima and maxima of the groups of rows, with shape (2, groups, features)."""
    row_count, feature_count = values.shape
    # NumPy reduces short rows slowly, so many consecutive rows are treated as one.
    stride = GROUP_COUNT * max(min(512 // feature_count, row_count // 128), 1)
    extremes = np.full((2, stride, feature_count), np.nan)
    tile_rows = stride * max(2 * CACHE_VALUE_COUNT // (stride * feature_count), 32)
    full_count = row_count - row_count % stride
    for rows in [*iter_slices(full_count, tile_rows), slice(full_count, None)]:
        tile = np.ascontiguousarray(values[rows])
        tile = tile.reshape(-1, stride, feature_count) if rows.stop else tile[None]
        for function, result in zip((np.fmin, np.fmax), extremes[:, : tile.shape[1]], strict=True):
            function(result, function.reduce(tile), out=result)
    if stride == GROUP_COUNT:
        return extremes
    minima, maxima = extremes.reshape(2, -1, GROUP_COUNT, feature_count)
    return np.stack([np.fmin.reduce(minima), np.fmax.reduce(maxima)])


def merge_screening_summaries(
    earlier: ScreeningSummary, later: ScreeningSummary
) -> ScreeningSummary:
    return ScreeningSummary(
        np.concatenate([earlier.subsample, later.subsample]),
        np.fmin(earlier.minima, later.minima),
        np.fmax(earlier.maxima, later.maxima),
    )


@np.errstate(over="ignore")
def screen_features(summary: ScreeningSummary) -> np.ndarray:
    """Return the indices of the features that may have outliers.

    A gap among all values is at least as large in any subset that includes the extremes.
    """
    features = np.flatnonzero(~_has_narrow_range(summary))
    if not len(features):
        return features
    values = np.concatenate([field[:, features] for field in summary]).T.copy()
    deviations = np.sort(np.abs(values - _compute_low_medians(values)), axis=1)
    smaller, larger = deviations[:, :-1], deviations[:, 1:]
    # The subset may lack the nonzero inliers of counts or indicators, which are at least 1.
    is_gap = larger > SCREENING_GAP_RATIO * np.where(smaller > 0, smaller, 1)
    min_ranks = np.count_nonzero(~np.isnan(values), axis=1, keepdims=True) // 4
    return features[(is_gap & (np.arange(is_gap.shape[1]) >= min_ranks)).any(axis=1)]


def _has_narrow_range(summary: ScreeningSummary) -> np.ndarray:
    """Compare the extremes with the subsample's shortest half, which is within the inliers."""
    ordered, half = summary.subsample.T.copy(), len(summary.subsample) // 2
    ordered.sort(axis=1)
    ordered = ordered.T
    radii, medians = (ordered[half:] - ordered[: len(ordered) - half]).min(0) / 2, ordered[half]
    lowest, highest = np.fmin.reduce(summary.minima), np.fmax.reduce(summary.maxima)
    is_narrow = np.maximum(highest - medians, medians - lowest) <= SCREENING_GAP_RATIO * radii
    return is_narrow | ~(lowest < highest)


class DistinctValues(NamedTuple):
    """The lowest distinct values of several variables, ascending: (variables, size)."""

    values: np.ndarray
    """Padded with NaN."""
    counts: np.ndarray
    first_rows: np.ndarray


def _select_lowest(entries: DistinctValues, size: int) -> DistinctValues:
    """Combine the entries that have equal values, and keep the `size` lowest."""
    shape = (len(entries.values), size)
    lowest = DistinctValues(
        np.full(shape, np.nan), np.zeros(shape, np.int64), np.full(shape, NO_INDEX)
    )
    for batch in iter_row_batches(shape[0], entries.values.shape[1], min_rows=1):
        order = np.argsort(entries.values[batch], axis=1)
        ordered = np.take_along_axis(entries.values[batch], order, axis=1)
        ranks = np.zeros(ordered.shape, np.int64)
        np.cumsum(ordered[:, 1:] != ordered[:, :-1], axis=1, out=ranks[:, 1:])
        is_kept = (ranks < size) & ~np.isnan(ordered)
        variables = batch.start + np.nonzero(is_kept)[0]
        source, target = (variables, order[is_kept]), variables * size + ranks[is_kept]
        lowest.values.ravel()[target] = ordered[is_kept]
        np.add.at(lowest.counts.ravel(), target, entries.counts[source])
        np.minimum.at(lowest.first_rows.ravel(), target, entries.first_rows[source])
    return lowest


class TailSummary(NamedTuple):
    """The most extreme distinct values of some features, and a subsample of their rows."""

    tails: DistinctValues
    """The variables are the features, followed by the negated features."""
    subsample: np.ndarray
    finite_counts: np.ndarray


def summarize_tails(values: np.ndarray, start: int, n_samples: int) -> TailSummary:
    """Summarize the block of `n_samples` total rows whose first row has index `start`."""
    features = _mask_infinities(values).T
    signed = np.concatenate([features, -features])
    counts = np.broadcast_to(1, signed.shape)
    rows = np.broadcast_to(start + np.arange(len(values)), signed.shape)
    size = compute_max_distinct_outliers(n_samples) + 1
    return TailSummary(
        _select_lowest(DistinctValues(signed, counts, rows), size),
        _select_rows(values, start, draw_reference_indices(n_samples, REFERENCE_ROW_COUNT)),
        np.count_nonzero(~np.isnan(features), axis=1),
    )


def merge_tail_summaries(earlier: TailSummary, later: TailSummary) -> TailSummary:
    entries = DistinctValues(*map(np.hstack, zip(earlier.tails, later.tails, strict=True)))
    return TailSummary(
        _select_lowest(entries, earlier.tails.values.shape[1]),
        np.concatenate([earlier.subsample, later.subsample]),
        earlier.finite_counts + later.finite_counts,
    )


class Outliers(NamedTuple):
    """One entry for each distinct outlying value of each feature."""

    features: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    first_rows: np.ndarray
    nearest_inliers: np.ndarray
    thresholds: np.ndarray
    """A value inside the gap, on the same side of the median."""
    inlier_means: np.ndarray
    """Estimated from the subsample."""


class Contamination(NamedTuple):
    """The rows and the values that are outliers in several features of a view."""

    rows: np.ndarray
    values: np.ndarray


def find_coded_features(outliers: Outliers) -> np.ndarray:
    """Return the features with an outlier that is repeated, or is part of `Contamination`."""
    is_code = outliers.counts > 1
    if contamination := find_contamination(outliers):
        is_code |= np.isin(outliers.values, contamination.values)
        is_code |= np.isin(outliers.first_rows, contamination.rows)
    return np.unique(outliers.features[is_code])


def find_contamination(outliers: Outliers) -> Contamination | None:
    rows, values = map(np.unique_counts, (outliers.first_rows, outliers.values))
    repeated = Contamination(rows.values[rows.counts > 1], values.values[values.counts > 1])
    return repeated if len(repeated.rows) or len(repeated.values) else None


@np.errstate(over="ignore")
def find_outliers(
    summary: TailSummary, features: np.ndarray, contamination: Contamination | None = None
) -> Outliers:
    """Apply the rule. `features` holds the index of each of the summary's features."""
    subsample, size = summary.subsample.T, summary.tails.values.shape[1]
    medians, signs = _compute_low_medians(subsample), np.repeat([-1, 1], size)
    values, counts, first_rows = (np.hstack(np.split(field, 2)) for field in summary.tails)
    values = -signs * values
    deviations = np.fmax(signs * (values - medians), 0)
    radii = _find_inlier_radii(
        deviations, signs, counts, np.abs(subsample - medians), summary.finite_counts
    )
    if contamination is not None:
        is_contaminated = np.isin(values, contamination.values) | (deviations > radii[:, None])
        is_contaminated |= np.isin(first_rows, contamination.rows) & (counts == 1)
        other_radii = np.where(is_contaminated, 0, deviations).max(axis=1, keepdims=True)
        is_beyond_gap = deviations > CONTAMINATION_GAP_RATIO * other_radii
        is_beyond_gap &= _has_inliers(is_beyond_gap, counts, summary.finite_counts)[:, None]
        radii = np.minimum(radii, np.where(is_beyond_gap, 0, deviations).max(axis=1))
    is_outlier = deviations > radii[:, None]
    rows, columns = np.nonzero(is_outlier)
    side_counts = is_outlier.reshape(len(values), 2, size).sum(axis=2)[rows, columns // size]
    gaps = np.where(is_outlier, deviations, np.inf).min(axis=1)[rows] - radii[rows]
    thresholds = radii[rows] + np.minimum(gaps / 2, MIN_GAP_RATIO * radii[rows])
    centered = subsample - medians
    is_inlier = np.abs(centered) <= radii[:, None]
    means = medians[:, 0] + centered.sum(axis=1, where=is_inlier) / is_inlier.sum(axis=1).clip(1)
    return Outliers(
        features[rows],
        values[is_outlier],
        counts[is_outlier],
        first_rows[is_outlier],
        values[rows, columns // size * size + side_counts],
        medians[rows, 0] + signs[columns] * thresholds,
        means[rows],
    )


def _has_inliers(
    is_outlier: np.ndarray, counts: np.ndarray, finite_counts: np.ndarray
) -> np.ndarray:
    """Return whether each feature's outliers are a minority, and leave an inlier in both tails."""
    is_minority = counts.sum(axis=1, where=is_outlier) <= MAX_OUTLIER_FRACTION * finite_counts
    return is_minority & ~is_outlier.reshape(len(counts), 2, -1).all(axis=2).any(axis=1)


def _find_inlier_radii(
    deviations: np.ndarray,
    signs: np.ndarray,
    counts: np.ndarray,
    subsample_deviations: np.ndarray,
    finite_counts: np.ndarray,
) -> np.ndarray:
    """Return each feature's deviation below its innermost gap, or infinity if it has no gap."""
    order = np.argsort(-deviations, axis=1, kind="stable")
    deviations, counts = (np.take_along_axis(array, order, 1) for array in (deviations, counts))
    signs, radii = signs[order], np.full(len(order), np.inf)
    is_minority = counts.cumsum(axis=1) <= MAX_OUTLIER_FRACTION * finite_counts[:, None]
    for rank in range(order.shape[1] // 2 - 1):
        outer, inner = deviations[:, rank], deviations[:, rank + 1]
        is_gap = (inner > 0) & (outer > MIN_GAP_RATIO * inner) & is_minority[:, rank]
        rows = np.flatnonzero(is_gap & (finite_counts >= MIN_ROW_COUNT))
        is_inlier = subsample_deviations[rows] <= inner[rows, None]
        means = subsample_deviations[rows].sum(axis=1, where=is_inlier) / is_inlier.sum(axis=1)
        means = np.maximum(means, inner[rows] / finite_counts[rows])
        is_same_side = signs[rows, rank + 1 :] == signs[rows, rank, None]
        side_radii = np.maximum((deviations[rows, rank + 1 :] * is_same_side).max(axis=1), means)
        log_gaps = np.minimum(counts[rows, rank], 2) * np.log(outer[rows] / side_radii)
        tail_indices = np.log(side_radii / means) / np.log(finite_counts[rows])
        rows = rows[log_gaps > -np.log(GAP_PROBABILITY) * tail_indices]
        radii[rows] = inner[rows]
    return radii


def find_column_outliers(
    values: np.ndarray, contamination: Contamination | None = None
) -> Outliers | None:
    """Apply the rule to `values`, which hold all rows of some features."""
    features = np.arange(values.shape[1])
    if contamination is None:
        indices = draw_reference_indices(len(values), SCREENING_ROW_COUNT)
        features = screen_features(summarize_for_screening(values, 0, indices))
    if not len(features):
        return None
    summary = summarize_tails(values[:, features], 0, len(values))
    return find_outliers(summary, features, contamination)
