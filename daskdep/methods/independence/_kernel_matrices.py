"""Each view's kernel matrix, or its Nyström features, on rows that fit in memory."""

from collections.abc import Mapping
from functools import partial
from operator import or_

import numpy as np

from daskdep.stats.kernel_approximation import get_kernel_points
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.gram import GramMatrix, Kernel
from daskdep_workers.kernels.nystrom import NystromMap

type Kernels = Mapping[str, Kernel]
type NystromMaps = Mapping[str, NystromMap]


def get_kernels(maps: NystromMaps) -> Kernels:
    return {view: nystrom.kernel for view, nystrom in maps.items()}


def get_joint_whitening(maps: NystromMaps) -> np.ndarray:
    """Return the whitening matrix of the product kernel, which three or more views share."""
    return next(iter(maps.values())).whitening


def make_grams(kernels: Kernels, rows: RowBlock, columns: RowBlock) -> list[GramMatrix]:
    """Return each view's lazy kernel matrix between two blocks."""
    return [
        GramMatrix(kernel, *(get_kernel_points(block, view, kernel) for block in (rows, columns)))
        for view, kernel in kernels.items()
    ]


def compute_kernel_matrices(rows: RowBlock, kernels: Kernels) -> np.ndarray:
    """Return an array of views by rows by rows."""
    return np.array([gram.compute_tile() for gram in make_grams(kernels, rows, rows)])


def assemble_kernel_matrices(data: BlockDataset, kernels: Kernels) -> np.ndarray:
    """Return the kernel matrices of all samples, whose features need not fit in memory at once."""
    blocks = data.blocks.reduce_pairs(partial(_compute_block, kernels), or_, name="hsic_matrices")
    starts = sorted({start for start, _ in blocks})
    return np.block(
        [[blocks[i, j] if i <= j else blocks[j, i].swapaxes(1, 2) for j in starts] for i in starts]
    )


def _compute_block(
    kernels: Kernels, rows: RowBlock, columns: RowBlock
) -> dict[tuple[int, int], np.ndarray]:
    if not (len(rows) and len(columns)):
        return {}
    block = np.array([gram.compute_tile() for gram in make_grams(kernels, rows, columns)])
    return {(int(rows.indices[0]), int(columns.indices[0])): block}


def compute_nystrom_features(rows: RowBlock, maps: NystromMaps) -> list[np.ndarray]:
    return [
        nystrom.compute_features(get_kernel_points(rows, view, nystrom.kernel))
        for view, nystrom in maps.items()
    ]


def compute_landmark_kernels(rows: RowBlock, maps: NystromMaps) -> list[np.ndarray]:
    """Return each view's kernel matrix of rows by landmarks."""
    return [
        nystrom.kernel(get_kernel_points(rows, view, nystrom.kernel), nystrom.landmarks)
        for view, nystrom in maps.items()
    ]
