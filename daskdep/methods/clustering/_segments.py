"""Segmentation of a series by dynamic programming over a coarse-to-fine grid of change points."""

from functools import partial

import numpy as np

from daskdep.methods.clustering._kernel_clusters import (
    LABEL_OUTPUT,
    KernelClusters,
    center_kernel_sums,
)
from daskdep.methods.clustering._label_structures import MAX_AUTO_CLUSTERS
from daskdep.stats.kernel_approximation import get_kernel_points
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.clustering.change_points import find_change_points
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums, LabelStructure
from daskdep_workers.kernels.expansion import iter_row_slices
from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.nystrom import NystromMap

MAX_CANDIDATES = 2048
"""The grid size. Time and memory of the dynamic program are quadratic in it."""
MIN_CANDIDATES_PER_CHANGE_POINT = 7


def find_segments(
    data: BlockDataset,
    feature_map: NystromMap,
    n_segments: int | None,
    max_candidates: int = MAX_CANDIDATES,
) -> tuple[np.ndarray, KernelClusters]:
    """Return the index of the first row of each segment, and the segments as clusters.

    Each pass sums the features between candidate change points. The next pass uses a finer grid
    around the selected ones. If `n_segments` is None, the coarse passes oversegment the series and
    the last pass selects the number.
    """
    n_samples = data.n_samples
    max_segments = n_segments or int(np.clip(n_samples // 3, 2, MAX_AUTO_CLUSTERS))
    stride = -(-n_samples // max_candidates)
    candidates = np.append(np.arange(0, n_samples, stride), n_samples)
    while stride > 1:
        intervals, _ = _sum_intervals(data, feature_map, candidates)
        boundaries = candidates[find_change_points(intervals.sums, candidates, max_segments)]
        window_size = max(max_candidates // max_segments, MIN_CANDIDATES_PER_CHANGE_POINT)
        radius = min(window_size // 2, 2 * stride)
        stride = -(-2 * stride // max(radius, 4)) if stride > 2 else 1
        windows = boundaries[:, None] + stride * np.arange(-radius, radius + 1)
        candidates = np.unique(np.clip(windows, 0, n_samples))
    intervals, mean = _sum_intervals(data, feature_map, candidates)
    selected = find_change_points(intervals.sums, candidates, max_segments, n_segments is None)
    boundaries = candidates[selected]
    sums = ClusterSums(np.add.reduceat(intervals.sums, selected[:-1]), np.diff(boundaries))
    structure = LabelStructure.make_flat(len(sums.sizes))
    return boundaries[:-1], KernelClusters.from_sums(structure, feature_map, sums, mean)


def label_segments(data: BlockDataset, starts: np.ndarray) -> object:
    """Return the output `labels`, which is lazy if `data` is."""
    return data.map_rows(partial(_label_block, starts), LABEL_OUTPUT, name="labels")["labels"]


def _label_block(starts: np.ndarray, rows: RowBlock) -> dict[str, np.ndarray]:
    return {"labels": np.searchsorted(starts, rows.indices, side="right") - 1}


def _sum_intervals(
    data: BlockDataset, feature_map: NystromMap, boundaries: np.ndarray
) -> tuple[ClusterSums, np.ndarray]:
    """Return the centered feature sums between `boundaries`, and the mean, in one pass."""
    sums = data.reduce(partial(_sum_kernel_by_interval, feature_map, boundaries), name="segments")
    return center_kernel_sums(feature_map, ClusterSums(sums, np.diff(boundaries)))


def _sum_kernel_by_interval(
    feature_map: NystromMap, boundaries: np.ndarray, rows: RowBlock
) -> np.ndarray:
    points = get_kernel_points(rows, "x", feature_map.kernel)
    intervals = _label_block(boundaries, rows)["labels"]
    sums = np.zeros((len(boundaries) - 1, feature_map.rank))
    for row_slice in iter_row_slices(len(points)):
        first, last = intervals[row_slice][[0, -1]]
        tile = feature_map.make_gram(points[row_slice]).compute_tile()
        sums[first : last + 1] += sum_by_label(tile, intervals[row_slice] - first, last + 1 - first)
    return sums
