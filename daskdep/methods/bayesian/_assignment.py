"""The pass over the data in which a sweep of a mixture sampler draws the cluster labels."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.bayesian.split_merge import AssignmentSummary, ClusterAssignment
from daskdep_workers.kernels.gaussian_mixture import add_intercept
from daskdep_workers.patterns import add_summaries

MAX_BLOCK_ROWS = 2**16
MAX_TILE_ROWS = 2**13


@dataclass(frozen=True)
class AssignmentPass:
    """Summarizes a cluster assignment over all samples, as the rows `[1, x, y] @ basis`."""

    blocks: BlockCollection[RowBlock]
    basis: np.ndarray

    def __call__(self, assignment: ClusterAssignment) -> AssignmentSummary:
        return self.blocks.reduce(partial(_summarize_block, self.basis, assignment), name="assign")


def cache_blocks(data: BlockDataset, subsample: RowBlock) -> BlockCollection[RowBlock]:
    """Return the blocks for repeated passes: `subsample` if it holds every sample."""
    if len(subsample) == data.n_samples:
        return BlockCollection.from_block(subsample)
    return data.persist(MAX_BLOCK_ROWS).blocks


def project_augmented_rows(rows: RowBlock, basis: np.ndarray) -> np.ndarray:
    return add_intercept(rows["x"], rows["y"]) @ basis


def _summarize_block(
    basis: np.ndarray, assignment: ClusterAssignment, rows: RowBlock
) -> AssignmentSummary:
    starts = range(0, len(rows), MAX_TILE_ROWS)
    tiles = (rows.take(slice(start, start + MAX_TILE_ROWS)) for start in starts)
    summaries = (
        assignment.summarize_rows(project_augmented_rows(tile, basis), tile.indices)
        for tile in tiles
    )
    return reduce(add_summaries, summaries)
