"""Scores feature subsets over all pairs of rows."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._selection.subset_scoring import (
    ColumnSelector,
    FeatureSubset,
    SubsetScorer,
)
from daskdep_workers.kernels.gram import GramMatrix, Kernel, compute_squared_norms
from daskdep_workers.kernels.independence.selection_sums import (
    HsicGradient,
    compute_block_gradient,
    compute_block_hsic,
)
from daskdep_workers.patterns import add_summaries, map_tasks

MIN_BLOCK_ROWS = 900
MAX_BLOCK_ROWS = 4096
TARGET_BLOCK_COUNT = 6
KERNEL_FLOPS_PER_PAIR = 10
"""The approximate cost of one entry's exponential, squares and sums, in single precision."""


class _ScoringBlock(NamedTuple):
    first_row: int
    points: list[np.ndarray]
    """The columns of each subset."""
    left_factor: np.ndarray
    right_factor: np.ndarray
    tested_columns: np.ndarray


type _BlockPair = tuple[_ScoringBlock, _ScoringBlock]


class ExactScorer(SubsetScorer):
    """Requires a table that is in memory."""

    @property
    def kernel_evaluation_count(self) -> float:
        return self.table.n_samples**2 / 2

    def compute_hsic(self, subsets: Sequence[FeatureSubset]) -> np.ndarray:
        kernels = [subset.kernel for subset in subsets]
        summarize = partial(_compute_pair_hsic, kernels, self.level_count)
        return _sum_block_pairs(summarize, self._split_rows(subsets, None), "selection_trials")

    def compute_gradient(
        self, subset: FeatureSubset, select_tested: ColumnSelector | None = None
    ) -> HsicGradient:
        summarize = partial(_compute_pair_gradient, subset, self.level_count)
        blocks = self._split_rows([subset], select_tested)
        return _sum_block_pairs(summarize, blocks, "selection_round")

    @cached_property
    def _target_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Off the diagonal, left rightᵀ is the target's U-centered kernel divided by n(n - 3)."""
        target = self.table.subsample["target"]
        target, n = target - target.mean(axis=0, dtype=float), len(target)
        diagonal = compute_squared_norms(target)
        offsets, ones = (diagonal - diagonal.sum() / (2 * (n - 1))) / (n - 2), np.ones(n)
        left = np.column_stack([target, offsets, ones]) / (n * (n - 3))
        right = np.column_stack([target, ones, offsets])
        return left.astype(np.float32), right.astype(np.float32)

    def _split_rows(
        self, subsets: Sequence[FeatureSubset], select_tested: ColumnSelector | None
    ) -> list[_ScoringBlock]:
        x, (left, right) = self.table.subsample["x"], self._target_factors
        points = [subset.take_columns(x) for subset in subsets]
        tested = points[0] if select_tested is None else select_tested(x)
        count = min(-(-len(x) // MIN_BLOCK_ROWS), max(TARGET_BLOCK_COUNT, len(x) // MAX_BLOCK_ROWS))
        offsets = [len(x) * index // count for index in range(count + 1)]
        return [
            _ScoringBlock(
                rows.start, [own[rows] for own in points], left[rows], right[rows], tested[rows]
            )
            for rows in (slice(start, stop) for start, stop in pairwise(offsets))
        ]


def _sum_block_pairs[Summary](
    summarize: Callable[[_BlockPair], Summary], blocks: list[_ScoringBlock], name: str
) -> Summary:
    """Sum over the upper triangle of blocks. A float32 multiply-add counts as one operation."""
    block = blocks[0]
    arrays = *block.points, block.left_factor, block.tested_columns
    entry_flops = KERNEL_FLOPS_PER_PAIR * len(block.points) + sum(own.shape[1] for own in arrays)
    pairs = list(combinations_with_replacement(blocks, 2))
    flops = entry_flops * len(block.left_factor) ** 2
    return reduce(add_summaries, map_tasks(summarize, pairs, name=name, flops_per_item=flops))


def _compute_pair_hsic(kernels: list[Kernel], level_count: int, pair: _BlockPair) -> np.ndarray:
    rows, columns = pair
    return compute_block_hsic(
        list(map(GramMatrix, kernels, rows.points, columns.points)),
        level_count,
        (rows.left_factor, columns.right_factor),
        is_diagonal=rows.first_row == columns.first_row,
    )


def _compute_pair_gradient(
    subset: FeatureSubset, level_count: int, pair: _BlockPair
) -> HsicGradient:
    rows, columns = pair
    points, derivative = (rows.points[0], columns.points[0]), subset.derivative_kernel
    is_own_derivative = derivative == subset.get_kernel(subset.level)
    return compute_block_gradient(
        GramMatrix(subset.kernel, *points),
        level_count,
        subset.level if is_own_derivative else GramMatrix(derivative, *points),
        (rows.left_factor, columns.right_factor),
        (rows.tested_columns, columns.tested_columns),
        is_diagonal=rows.first_row == columns.first_row,
    )
