"""Pearson's and Spearman's correlations of views that are sparse, and have no missing values."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from daskdep.methods.independence._design_rows import select_columns, split_columns
from daskdep.methods.independence._pairwise.correlation_test import (
    CorrelationSums,
    compute_power_sums,
)
from daskdep.methods.independence._pairwise.correlations import compute_independent_result
from daskdep.methods.independence._pairwise.evaluation import (
    MAX_STREAMED_SUMS,
    Evaluation,
    PairwiseEvaluator,
)
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.independence.feature_maps import fit_bin_encoder
from daskdep_workers.kernels.independence.sparse_columns import (
    compute_sparse_power_sums,
    drop_unused_columns,
    rank_sparse_columns,
)
from daskdep_workers.kernels.sparse_moments import multiply_transposed
from daskdep_workers.kernels.sparse_rows import SparseRows

SPARSE_LOAD_FACTOR = 2
"""Ranking needs fewer copies of a sparse column than of a dense one."""

type _Rows = np.ndarray | SparseRows
type _Tile = tuple[slice, slice, CorrelationSums]


def evaluate_sparse_pairs(evaluator: PairwiseEvaluator, *, uses_ranks: bool) -> Evaluation:
    """With `uses_ranks`, the evaluator's views must be in their original units."""
    statistic, p_value = np.empty((2, *map(evaluator.count_features, "xy")))
    for x, y, sums in (
        _iter_ranked_tiles(evaluator) if uses_ranks else _iter_streamed_tiles(evaluator)
    ):
        statistic[x, y], p_value[x, y] = compute_independent_result(sums)
    return Evaluation(statistic, p_value, None)


def _iter_streamed_tiles(evaluator: PairwiseEvaluator) -> Iterator[_Tile]:
    x_size, y_size = evaluator.choose_tile_shape(MAX_STREAMED_SUMS, MAX_STREAMED_SUMS)
    for x in split_columns(slice(0, evaluator.count_features("x")), x_size):
        for y in split_columns(slice(0, evaluator.count_features("y")), y_size):
            data = select_columns(evaluator.data, {"x": x, "y": y})
            yield x, y, data.reduce(_sum_block, name="dependence")


def _iter_ranked_tiles(evaluator: PairwiseEvaluator) -> Iterator[_Tile]:
    """Load whole columns, in groups whose entries fit in memory."""
    data, groups = evaluator.data, []
    sizes = evaluator.choose_tile_shape(MAX_STREAMED_SUMS, MAX_STREAMED_SUMS)
    for view, size in zip("xy", sizes, strict=True):
        count = evaluator.count_features(view)
        value_count = data.n_samples * data.values_per_row.get(view, count)
        factor = SPARSE_LOAD_FACTOR if view in data.values_per_row else 1
        loadable = max(factor * evaluator.limits.loaded_values * count // value_count, 1)
        groups.append(split_columns(slice(0, count), min(size, loadable)))
    for x in groups[0]:
        x_ranks = _load_ranks(data, "x", x)
        for y in groups[1]:
            yield x, y, _sum_rows(x_ranks, _load_ranks(data, "y", y))


def _load_ranks(data: BlockDataset, view: str, columns: slice) -> _Rows:
    from scipy import sparse

    selected = select_columns(data, {view: columns})
    if view not in data.values_per_row:
        values = selected.load_rows()[view]
        return fit_bin_encoder(values, len(values), as_ranks=True)(values).T
    blocks = selected.blocks.map(partial(_get_entries, view)).compute(name="load")
    return rank_sparse_columns(sparse.vstack(list(map(sparse.csr_array, blocks)), "csr"))


def _get_entries(view: str, block: RowBlock) -> object:
    rows: _Rows = block[view]
    return drop_unused_columns(rows).matrix if isinstance(rows, SparseRows) else rows


def _sum_block(block: RowBlock) -> CorrelationSums:
    return _sum_rows(block["x"], block["y"])


def _sum_rows(x: _Rows, y: _Rows) -> CorrelationSums:
    if isinstance(x, SparseRows) and isinstance(y, SparseRows):  # The product covers all columns.
        x, y = drop_unused_columns(x), drop_unused_columns(y)
    x_powers, y_powers = (
        compute_sparse_power_sums(own)[..., None]
        if isinstance(own, SparseRows)
        else compute_power_sums(own.T)
        for own in (x, y)
    )
    return CorrelationSums(
        np.full((1, 1), float(len(x))), multiply_transposed(x, y), x_powers, y_powers.mT
    )
