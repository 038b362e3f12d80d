"""HSIC as the statistic of a permutation test, on kernel matrices or on landmarks.

The costs stated here set the test's batch size, and therefore its random streams.
"""

from functools import partial, reduce

import numpy as np

from daskdep.methods.independence._kernel_matrices import (
    NystromMaps,
    compute_landmark_kernels,
    compute_nystrom_features,
    get_joint_whitening,
)
from daskdep.stats.permutation_test import PermutationStatistic
from daskdep.views import RowBlock
from daskdep_workers.kernels.independence.permuted_hsic import compute_permuted_hsic

FLOPS_PER_GATHER = 5
"""Reading a value at a permuted index takes about a nanosecond."""


def make_matrix_statistic(matrices: np.ndarray) -> PermutationStatistic:
    view_count, row_count, _ = matrices.shape
    flops = FLOPS_PER_GATHER * matrices[1:].size / 2
    return PermutationStatistic(
        partial(compute_permuted_hsic, matrices), view_count, row_count, flops
    )


def make_landmark_statistic(rows: RowBlock, maps: NystromMaps) -> PermutationStatistic:
    compute = _compute_two_view_statistics if len(maps) == 2 else _compute_joint_statistics
    flops = estimate_landmark_flops(len(rows), maps)
    return PermutationStatistic(partial(compute, rows, maps), len(maps), len(rows), flops)


def estimate_landmark_flops(row_count: int, maps: NystromMaps) -> float:
    """Return the cost of one draw: permuting the rows, gathering features and multiplying them."""
    ranks = [nystrom.rank for nystrom in maps.values()]
    shuffle_cost, product_cost = 20, ranks[0] * ranks[1] / 30 if len(ranks) == 2 else 0
    return FLOPS_PER_GATHER * (row_count * (shuffle_cost + sum(ranks) + product_cost))


def _compute_two_view_statistics(
    rows: RowBlock, maps: NystromMaps, permutations: np.ndarray
) -> np.ndarray:
    x, y = (features - features.mean(axis=0) for features in compute_nystrom_features(rows, maps))
    return np.array([np.sum((x.T @ y[order]) ** 2) for order in permutations[:, 0]])


def _compute_joint_statistics(
    rows: RowBlock, maps: NystromMaps, permutations: np.ndarray
) -> np.ndarray:
    first, *others = kernels = compute_landmark_kernels(rows, maps)
    joint_means = []
    for orders in permutations:
        permuted = (kernel[order] for kernel, order in zip(others, orders, strict=True))
        joint_means.append(reduce(np.multiply, permuted, first).mean(axis=0))
    marginal_product = np.prod([kernel.mean(axis=0) for kernel in kernels], axis=0)
    return np.sum(((joint_means - marginal_product) @ get_joint_whitening(maps)) ** 2, axis=1)
