"""The p-values of all pairs of features, given time, groups and covariates.

Each measure has a score test on components of the features: their values, their ranks, their bins'
indicators or their kernel features. The components are regressed on the design, so that one that
depends on a covariate or a group is not mistaken for dependence between the features.
"""

from functools import partial
from itertools import product
from operator import or_

import numpy as np

from daskdep.methods.independence._design_rows import DesignRows, split_columns
from daskdep.methods.independence._pairwise.component_test import ComponentSums
from daskdep.methods.independence._pairwise.correlation_test import CorrelationSums
from daskdep.methods.independence._pairwise.evaluation import MAX_TILE_SUMS, PairwiseEvaluator
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep.methods.independence._pairwise.residual_components import (
    BlockPreparer,
    LevelComponents,
    PreparedBlock,
)
from daskdep.stats.resampling import MIN_RESIDUAL_DOF, combine_p_values
from daskdep_workers.patterns import map_tasks, reduce_pairs


def compute_pair_p_values(evaluator: PairwiseEvaluator, rows: DesignRows) -> np.ndarray:
    """Return the p-value of each pair of features on `rows`, or NaN if no level can test it.

    That of a correlation has its sign.
    """
    measure, limits = evaluator.measure, evaluator.limits
    p_values = np.empty((evaluator.count_features("x"), evaluator.count_features("y")))
    x_width, y_width = (evaluator.count_classes(view) or measure.max_components for view in "xy")
    tile_shape = evaluator.choose_tile_shape(
        MAX_TILE_SUMS / (x_width * y_width), limits.tile_features
    )
    group_size = max(limits.loaded_values // (len(rows.indices) * measure.max_components), 1)
    for x_group in split_columns(slice(0, p_values.shape[0]), group_size):
        x_blocks = _prepare_group(evaluator, rows, "x", x_group, tile_shape[0])
        for y_group in split_columns(slice(0, p_values.shape[1]), group_size):
            y_blocks = _prepare_group(evaluator, rows, "y", y_group, tile_shape[1])
            test = partial(_test_tile, measure.is_monotonic)
            tiles = reduce_pairs(test, or_, x_blocks, y_blocks, name="dependence_tests")
            for x, y in product(x_blocks, y_blocks):
                p_values[x.columns, y.columns] = tiles[x.columns.start, y.columns.start]
    return p_values


def _prepare_group(
    evaluator: PairwiseEvaluator, rows: DesignRows, view: str, group: slice, tile_size: int
) -> list[PreparedBlock]:
    values = evaluator.select_columns({view: group}).load_rows(rows.indices)[view]
    if is_categorical := bool(evaluator.count_classes(view)):
        items = [(group, np.where(np.isnan(values), np.nan, values > 0))]
    else:
        items = [
            (columns, values[:, columns.start - group.start : columns.stop - group.start])
            for columns in split_columns(group, tile_size)
        ]
    prepare = BlockPreparer(rows, evaluator.measure, view, is_categorical)
    return map_tasks(prepare, items, name="dependence_residuals", checkpoint=False)


def _test_tile(
    is_monotonic: bool, x: PreparedBlock, y: PreparedBlock
) -> dict[tuple[int, int], np.ndarray]:
    keys = sorted(x.levels.keys() & y.levels.keys())
    levels = [_test_level(is_monotonic, x.levels[key], y.levels[key]) for key in keys]
    p_values = levels[0] if len(levels) == 1 else combine_p_values(map(np.abs, levels))
    return {(x.columns.start, y.columns.start): p_values}


def _test_level(is_monotonic: bool, x: LevelComponents, y: LevelComponents) -> np.ndarray:
    """Apply the t-test of a partial correlation, or test the components' squared covariances."""
    rows = PairRows(x.values.shape[2], x.is_observed, y.is_observed)
    counts, scale = np.maximum(rows.count_rows(), 2), np.ones(1)
    if not rows.is_complete:
        x_sums, y_sums = (
            rows.sum_x(x.null_variance.variances),
            rows.sum_y(y.null_variance.variances),
        )
        scale = counts / np.where(x_sums * y_sums > 0, x_sums * y_sums, np.inf)
    inflation = x.null_variance.compute_inflation(y.null_variance, scale)
    # The smaller fraction is exact if one feature's rows include the other's, else conservative.
    residual_dof = counts * np.minimum.outer(x.dof_fractions, y.dof_fractions)
    if is_monotonic:
        sums = CorrelationSums.from_values(x.values[:, 0], y.values[:, 0], rows)
        correlation, p_values = sums.compute_result((residual_dof + 1) / inflation)
        p_values = np.copysign(p_values, correlation)
    else:
        deflation = residual_dof / (counts - 1) / inflation
        _, p_values = ComponentSums.from_components(x.values, y.values, rows).compute_result(
            deflation
        )
    is_varying = np.outer(*(own.values.any(axis=(1, 2)) for own in (x, y)))
    return np.where(is_varying & (residual_dof.round() >= MIN_RESIDUAL_DOF), p_values, np.nan)
