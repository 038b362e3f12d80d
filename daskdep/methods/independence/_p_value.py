"""Selects and combines the tests that give the p-value of `hsic`.

The aggregated test takes a bounded number of rows. With more, it is combined with a test of the
statistic's kernels on all rows, or on a larger subsample if the design requires conditioning.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.independence._aggregation import MAX_PERMUTATION_ROWS
from daskdep.methods.independence._feature_test import (
    BASE_RANK,
    MAX_RANK,
    FeatureTest,
    FeatureTestResult,
)
from daskdep.methods.independence._hsic_test import HsicTest
from daskdep.stats.folds import list_main_views
from daskdep.stats.kernel_approximation import MAX_SUBSAMPLE_ROWS, MIN_SUBSAMPLE_ROWS
from daskdep.stats.permutation_test import MAX_DEFAULT_PERMUTATIONS
from daskdep.stats.resampling import MIN_RESIDUAL_DOF, ResamplingScheme
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.aligned import MAX_LEADING_ROWS
from daskdep_workers.kernels.seeding import draw_subsample

MAX_CONDITIONED_ROWS = 2**15
MAX_CONDITIONED_BYTES = 2**26
FEATURE_BYTES_PER_ROW = 10_000
"""The kernel features and the regressors of one row, with their temporary copies."""
REDUNDANT_TEST_WEIGHT = 0.1
"""The single test's fraction of the level if it has no more rows than the aggregated test. It then
only resolves p-values below the reciprocal of the number of draws."""

UNTESTED_NOTE = (
    "p_value is NaN: after conditioning on the groups, covariates or calendar, the views are "
    f"constant or have fewer than {MIN_RESIDUAL_DOF} degrees of freedom."
)


def estimate_test_bytes(inputs: AlignedViews) -> int:
    feature_count = sum(inputs.feature_counts.values())
    if not inputs.is_time_series and len(list_main_views(inputs.views)) == len(inputs.views):
        return min(inputs.n_samples, MAX_SUBSAMPLE_ROWS) * FEATURE_BYTES_PER_ROW
    row_count = min(inputs.n_samples, _count_conditioned_rows(feature_count))
    return row_count * (FEATURE_BYTES_PER_ROW + 32 * feature_count)


def compute_p_value(test: HsicTest, data: BlockDataset, *, is_aggregated: bool) -> float:
    """Return the p-value, and add to `test.chosen` and `test.notes`. `data` has the side inputs."""
    scheme = _make_scheme(test, data)
    is_aggregated = is_aggregated and any(k.name != "delta" for k in test.kernels.values())
    test.chosen["n_kernel_pairs"] = 1
    if scheme.has_independent_rows and not scheme.has_covariates:
        if not is_aggregated:
            return test.compute_p_value()
        rows = test.nystrom.subsample if data.subsample is None else data.subsample
        run_single_test, single_count = test.compute_p_value, test.estimate.n_samples
    else:
        rows = _load_conditioned_rows(test, data, scheme)
        rank = MAX_RANK if len(rows) <= MAX_SUBSAMPLE_ROWS and not is_aggregated else BASE_RANK
        single = FeatureTest(scheme, rows, test.kernels, test.n_permutations, False, rank)
        run_single_test, single_count = partial(_run_feature_test, test, single), len(rows)
    rows = rows.take(_choose_indices(len(rows), MAX_SUBSAMPLE_ROWS, scheme))
    aggregated = FeatureTest(scheme, rows, test.kernels, test.n_permutations, True)
    run_aggregated_test = partial(_run_feature_test, test, aggregated)
    has_closed_form = run_single_test == test.compute_p_value and len(rows) > MAX_PERMUTATION_ROWS
    if not is_aggregated:
        p_value = run_single_test()
    elif len(rows) < single_count:
        p_value = _combine_tests(run_single_test, run_aggregated_test, 0.5)
    elif has_closed_form:
        p_value = _combine_tests(run_single_test, run_aggregated_test, REDUNDANT_TEST_WEIGHT)
    else:
        p_value = run_aggregated_test()
    if np.isnan(p_value):
        test.notes.append(UNTESTED_NOTE)
    return p_value


def _make_scheme(test: HsicTest, data: BlockDataset) -> ResamplingScheme:
    """Return the scheme of `data`, unless an explicit `null` says how to treat the row order."""
    scheme = ResamplingScheme.from_dataset(data, _get_leading_views(test, data))
    if test.null == "auto":
        test.notes += scheme.notes
        return scheme
    if test.null in ("spectral", "gamma") and (scheme.has_groups or scheme.has_covariates):
        raise InputError(
            f'null="{test.null}" does not allow for groups or covariates. Use null="auto".'
        )
    if scheme.is_time_series and test.null != "time":
        test.notes.append(
            f'null="{test.null}" ignores autocorrelation along the time axis; null="time" '
            "accounts for it."
        )
    return replace(scheme, is_time_series=test.null == "time")


def _get_leading_views(test: HsicTest, data: BlockDataset) -> list[np.ndarray] | None:
    """Return the first rows of the numeric views in `transform`, which has no scan."""
    if data.missing_value_filter is None:
        return None
    if test.maps:
        rows = test.nystrom.leading_rows
    else:
        rows = data.load_rows(np.arange(min(data.n_samples, MAX_LEADING_ROWS)))
    return [rows[view] for view in test.kernels if data.views[view].classes is None]


def _count_conditioned_rows(feature_count: int) -> int:
    affordable_count = MAX_CONDITIONED_BYTES // (8 * feature_count)
    return min(max(affordable_count, 2 * MIN_SUBSAMPLE_ROWS), MAX_CONDITIONED_ROWS)


def _choose_indices(row_count: int, max_count: int, scheme: ResamplingScheme) -> np.ndarray:
    """Thin a time series evenly, and other rows at random."""
    if scheme.is_time_series:
        return np.arange(0, row_count, -(-row_count // max_count))
    return draw_subsample(row_count, max_count, scheme.seed, "test_rows")


def _load_conditioned_rows(
    test: HsicTest, data: BlockDataset, scheme: ResamplingScheme
) -> RowBlock:
    max_count = _count_conditioned_rows(sum(view.feature_count for view in data.views.values()))
    indices = _choose_indices(data.n_samples, max_count, scheme)
    if scheme.is_time_series:
        test.chosen["stride"] = int(indices[1])
    if len(indices) < data.n_samples:
        test.notes.append(f"The p_value uses {len(indices):,} of the {data.n_samples:,} samples.")
    if data.subsample is not None and len(data.subsample) == data.n_samples:
        return data.subsample.take(indices)
    return data.load_rows(indices)


def _run_feature_test(test: HsicTest, feature_test: FeatureTest) -> float:
    """Record the choices of `feature_test`. The null of an earlier test keeps its name."""
    result: FeatureTestResult = feature_test.run()
    test.chosen |= result.chosen | {key: test.chosen[key] for key in test.chosen.keys() & {"null"}}
    return result.p_value


def _combine_tests(
    run_single_test: Callable[[], float], run_aggregated_test: Callable[[], float], weight: float
) -> float:
    """Apply Šidák's correction, giving the single test the fraction `weight` of the level.

    It is valid for quadratic forms of the same rows by the Gaussian correlation inequality.
    """
    p_value = _apply_sidak_correction(run_single_test(), weight)
    if p_value < 1 / MAX_DEFAULT_PERMUTATIONS:  # The draws of the other test cannot resolve it.
        return p_value
    return float(np.fmin(p_value, _apply_sidak_correction(run_aggregated_test(), 1 - weight)))


def _apply_sidak_correction(p_value: float, weight: float) -> float:
    return 1.0 if p_value >= 1 else float(-np.expm1(np.log1p(-p_value) / weight))
