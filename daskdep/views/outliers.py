"""Applies the outlier rule of `daskdep_workers.kernels.outliers` to views, and reports on it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.labels import format_label
from daskdep.views.opened_view import OpenedView
from daskdep.views.options import InputOptions
from daskdep.views.partitioning import Partition
from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.rows import RawBlock
from daskdep.views.sparse import is_sparse
from daskdep_workers.execution import identity
from daskdep_workers.kernels.outliers import (
    Contamination,
    Outliers,
    ScreeningSummary,
    TailSummary,
    find_coded_features,
    find_contamination,
    find_outliers,
    merge_tail_summaries,
    screen_features,
    summarize_tails,
)
from daskdep_workers.kernels.sparse_statistics import summarize_sparse_tails
from daskdep_workers.patterns import tree_reduce

MAX_LISTED_OUTLIERS = 5


def find_view_outliers(
    partition: Partition, summaries: Mapping[str, ScreeningSummary]
) -> dict[str, Outliers]:
    """Return the outliers of the views that have any.

    The features that the screening selects take one pass, and contaminated views another.
    """
    candidates = {name: screen_features(summary) for name, summary in summaries.items()}
    outliers = _apply_rule(partition, candidates, {})
    contaminations = find_contaminations(outliers)
    candidates = {name: np.arange(summaries[name].minima.shape[1]) for name in contaminations}
    return outliers | _apply_rule(partition, candidates, contaminations)


def find_contaminations(outliers: Mapping[str, Outliers]) -> dict[str, Contamination]:
    return {name: found for name in outliers if (found := find_contamination(outliers[name]))}


def _apply_rule(
    partition: Partition,
    candidates: Mapping[str, np.ndarray],
    contaminations: Mapping[str, Contamination],
) -> dict[str, Outliers]:
    candidates = {name: features for name, features in candidates.items() if len(features)}
    if not candidates:
        return {}
    summarize = partial(_summarize_views, list(candidates.values()), partition.block_offsets[-1])
    calls = partition.zip_views(summarize, candidates)
    tails = tree_reduce(identity, _merge_views, calls, name="outliers")
    outliers = {
        name: find_outliers(summary, candidates[name], contaminations.get(name))
        for name, summary in zip(candidates, tails, strict=True)
    }
    return {name: found for name, found in outliers.items() if len(found.features)}


def _summarize_views(
    candidates: list[np.ndarray], n_samples: int, start: int, *blocks: RawBlock
) -> list[TailSummary]:
    return [
        (summarize_sparse_tails if is_sparse(block.values) else summarize_tails)(
            block.values[:, features], start, n_samples
        )
        for features, block in zip(candidates, blocks, strict=True)
    ]


def _merge_views(earlier: list[TailSummary], later: list[TailSummary]) -> list[TailSummary]:
    return list(map(merge_tail_summaries, earlier, later))


def fit_outlier_bounds(
    view: OpenedView, outliers: Outliers, labels: pd.Index, options: InputOptions
) -> tuple[OutlierBounds, str]:
    """Return the bounds of `view` and a note, or raise `InputError`, as `options.outliers` says."""
    name, total = view.spec.name, int(outliers.counts.sum())
    count = f"{total:,} outlier{'s' if total > 1 else ''}"
    cells = _format_cells(view, outliers, labels)
    if options.outliers == "error":
        raise InputError(
            f'{name} has {count}: {cells}. Pass outliers="clip", "missing" or "keep" to proceed.'
        )
    bounds = _make_bounds(outliers, view.features.size, is_masked=options.outliers == "missing")
    interval, is_filled = f"[{name}/fence_lower, {name}/fence_upper]", ~np.isnan(bounds.fill_values)
    if bounds.is_masked:
        return bounds, f"{name}: read {count} outside {interval} as missing: {cells}."
    note = f"{name}: clipped {count} to {interval}: {cells}."
    if is_filled.any():
        note += (
            " Those in features with missing-value codes or corrupt samples were set to the inlier "
            f'mean, {name}/fence_fill; to drop them, pass outliers="missing" and missing="drop".'
        )
    return bounds, note


def _make_bounds(outliers: Outliers, feature_count: int, *, is_masked: bool) -> OutlierBounds:
    """Codes get the mean. At the bounds, those of two views' samples would still be correlated."""
    is_filled = np.isin(outliers.features, find_coded_features(outliers)) & (not is_masked)
    limits = np.where(is_filled | is_masked, outliers.thresholds, outliers.nearest_inliers)
    is_high = outliers.values > outliers.nearest_inliers
    lower, upper, fill_values = (
        np.full(feature_count, value) for value in (-np.inf, np.inf, np.nan)
    )
    lower[outliers.features[~is_high]] = limits[~is_high]
    upper[outliers.features[is_high]] = limits[is_high]
    fill_values[outliers.features[is_filled]] = outliers.inlier_means[is_filled]
    return OutlierBounds(lower, upper, fill_values, is_masked)


def _format_cells(view: OpenedView, outliers: Outliers, labels: pd.Index) -> str:
    order = np.lexsort((outliers.features, outliers.first_rows))[:MAX_LISTED_OUTLIERS]
    cells = []
    for index in order:
        repeats = f" (and {count:,} more)" if (count := outliers.counts[index] - 1) else ""
        sample = format_label(labels[outliers.first_rows[index]])
        feature = view.features.format_label(outliers.features[index])
        cells.append(f"{outliers.values[index]:g} at sample {sample}{repeats}, feature {feature}")
    if omitted_count := outliers.counts.sum() - outliers.counts[order].sum():
        cells.append(f"and {omitted_count:,} more")
    return "; ".join(cells)
