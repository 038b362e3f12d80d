"""Stability selection with complementary pairs of halves (Shah and Samworth, 2013).

The two halves of a pair are independent: they share no row and no group, and those of a time series
are contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.independence._estimate import MIN_SAMPLES
from daskdep.methods.independence._selection.design_tests import DesignTest
from daskdep.methods.independence._selection.ranker import FeatureRanker
from daskdep.methods.independence._selection.table import SelectionTable
from daskdep.stats.folds import GROUPS
from daskdep.views import RowBlock
from daskdep_workers.kernels.seeding import draw_row_uniforms, make_generator
from daskdep_workers.patterns import map_tasks, run_iterations


@dataclass(frozen=True)
class _Half:
    """The half with `index`. Halves 2k and 2k + 1 are complementary."""

    index: int
    seed: int
    n_samples: int
    is_time_series: bool = False

    def __call__(self, rows: RowBlock) -> RowBlock:
        pair, is_second = divmod(self.index, 2)
        if self.is_time_series and GROUPS not in rows.values:
            start = make_generator(self.seed, "halves", pair).integers(self.n_samples)
            is_in_first = (rows.indices - start) % self.n_samples < self.n_samples // 2
        else:
            units = rows.values.get(GROUPS, rows.indices)
            is_in_first = (
                draw_row_uniforms(units // 2, self.seed, "half", pair) < 0.5
            ) == units % 2
        return rows.take(is_in_first != is_second)


def compute_selection_frequencies(
    ranker: FeatureRanker, table: SelectionTable, design_test: DesignTest | None, n_subsamples: int
) -> np.ndarray:
    """Halves of independent rows in memory run in parallel; others use all workers in turn."""
    select: Callable[[int], np.ndarray] = partial(_select_in_half, ranker, table, design_test)
    if design_test is None and table.blocks.is_in_memory:
        return np.mean(map_tasks(select, range(n_subsamples), name="halves"), axis=0)

    def add_half(state: tuple[int, np.ndarray]) -> tuple[int, np.ndarray]:
        index, counts = state
        return index + 1, counts + select(index)

    initial_state = 0, np.zeros(table.feature_count)
    _, counts = run_iterations(add_half, initial_state, name="halves", max_iter=n_subsamples).state
    return counts / n_subsamples


def _select_in_half(
    ranker: FeatureRanker, table: SelectionTable, design_test: DesignTest | None, index: int
) -> np.ndarray:
    n_samples, p_values = table.n_samples // 2, None
    is_time_series = design_test is not None and design_test.scheme.is_time_series
    half = _Half(index, table.seed, table.n_samples, is_time_series)
    if design_test is not None:
        indices = half(design_test.group_rows).indices
        if (n_samples := len(indices)) < MIN_SAMPLES:
            raise InputError(
                f"n_subsamples requires at least {MIN_SAMPLES} samples in each half of the groups; "
                f"got {n_samples}. Pass n_subsamples=0."
            )
        p_values = design_test.compute_p_values(indices)
    result = ranker.rank_features(table.filter_rows(half, n_samples), p_values)
    return np.argsort(result.ranking.order) < result.selected_count
