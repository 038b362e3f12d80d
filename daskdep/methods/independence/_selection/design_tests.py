"""The features' p-values, given time, groups and covariates.

Each level of the design becomes a table of residuals, on which the tests for independent rows run
with an inflated null variance. The target's kernel features are regressed on the design, not y
itself, so their residuals are uncorrelated with any function of an irrelevant feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskdep.methods.independence._design_rows import (
    MAX_SEGMENT_ROWS,
    DesignRows,
    NullVariance,
    compute_design_p_values,
    select_columns,
    split_columns,
)
from daskdep.methods.independence._selection.table import (
    MIN_RELATIVE_TARGET_VARIANCE,
    SelectionTable,
    TargetDistribution,
    count_leading_columns,
)
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import GROUPS
from daskdep.stats.resampling import ResamplingScheme, combine_p_values
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.settings import get_setting

MIN_SEGMENT_ROWS = 5000
"""Wider data is split into blocks of features instead of shorter segments."""

type TableTest = Callable[[SelectionTable], np.ndarray]
"""Returns the p-value of each feature of a table."""


def make_scheme(data: BlockDataset) -> ResamplingScheme:
    """Describe the design. Rows that are sorted by a column of the target are not a series."""
    if data.leading_rows is not None and data.leading_rows["y"].ndim == 2:
        steps = np.diff(data.leading_rows["y"], axis=0)
        if ((steps > 0).any(axis=0) != (steps < 0).any(axis=0)).any():
            return ResamplingScheme.from_dataset(data, leading_rows=[])
    return ResamplingScheme.from_dataset(data)


@dataclass(frozen=True)
class DesignTest:
    """It stays on the driver, and loads one block of rows and features at a time."""

    data: BlockDataset
    scheme: ResamplingScheme
    table: SelectionTable
    test_table: TableTest

    @cached_property
    def group_rows(self) -> RowBlock:
        """All samples' indices, with their groups if there are any."""
        if self.scheme.has_groups:
            return self.data.select_views(GROUPS).load_rows()
        return RowBlock(np.arange(self.data.n_samples), {})

    def compute_p_values(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Test each feature on the samples at `indices`, by default all. NaN means not tested."""
        loadable_rows = get_setting("max-selection-values") // self.table.feature_count
        max_rows = int(np.clip(loadable_rows, MIN_SEGMENT_ROWS, MAX_SEGMENT_ROWS))
        return compute_design_p_values(self.data, self.scheme, self._test_rows, max_rows, indices)

    def _test_rows(self, rows: DesignRows) -> np.ndarray:
        table, p_values = self.table, np.full(self.table.feature_count, np.nan)
        y = self.data.select_views("y").load_rows(rows.indices)
        assert table.encode_target is not None
        if not (target_levels := rows.prepare_columns(table.encode_target(y))):
            return p_values
        block_size = get_setting("max-selection-values") // len(rows.indices)
        for features in split_columns(slice(0, table.feature_count), block_size):
            x = select_columns(self.data, {"x": features}).load_rows(rows.indices)["x"]
            p_values[features] = combine_p_values(
                _test_level(self.test_table, table, sample, target_levels[key].views[0])
                for key, sample in rows.prepare_columns(x).items()
                if key in target_levels
            )
        return p_values


def _test_level(
    test_table: TableTest, table: SelectionTable, sample: ExchangeableSample, target: np.ndarray
) -> np.ndarray:
    is_varying = sample.views[0].any(axis=0)
    x, n = sample.views[0][:, is_varying], sample.row_count
    variances, axes = np.linalg.eigh(target.T @ target / n)
    components = np.flatnonzero(variances > MIN_RELATIVE_TARGET_VARIANCE * variances[-1])[::-1]
    # The F-test needs residual degrees of freedom beyond the target's columns.
    components = components[: sample.residual_dof // 2]
    variances, target = variances[components], target @ axes[:, components]

    tested = target if table.has_classes else target[:, : count_leading_columns(variances)]
    x_variance, target_variance = (
        NullVariance.from_residuals(sample, values.T[:, None]) for values in (x, tested)
    )
    inflation = x_variance.compute_inflation(target_variance).max(axis=1)
    rows = RowBlock(np.arange(n), {"x": x.astype(np.float32), "target": target.astype(np.float32)})
    level_table = SelectionTable(
        blocks=BlockCollection.from_block(rows),
        subsample=rows,
        n_samples=n,
        feature_count=x.shape[1],
        seed=table.seed,
        has_classes=table.has_classes,
        target_variances=variances,
        target_distribution=TargetDistribution(target, np.full(n, 1 / n)),
        variance_inflation=inflation * (n - 1) / sample.residual_dof,
    )
    p_values = np.full(len(is_varying), np.nan)
    p_values[is_varying] = test_table(level_table)
    return p_values
