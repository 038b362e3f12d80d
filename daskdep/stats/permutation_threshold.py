"""Counts the components that two views share, by a step-down test of their canonical correlations.

Step k tests that fewer than k components are shared. Its statistic is the k-th correlation, on the
scale on which the largest correlation of independent Gaussian views has the Tracy-Widom law
(Johnstone 2008). That scale depends little on the numbers of samples and features. The null
distribution comes from permutations, without the components of the earlier steps (Winkler et al.
2020).

Views that share only a per-sample scale are dependent, but have no shared component. If there is
evidence of one, a step must also be significant under random sign flips of the rows, which keep it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from daskdep.stats.exchangeable import RANK_TOLERANCE, ExchangeableSample
from daskdep.stats.largest_correlation import (
    TRACY_WIDOM_QUANTILE,
    compute_joint_kurtosis,
    compute_tracy_widom_tail,
    convert_critical_value,
    standardize_correlation,
)
from daskdep.stats.linear import compute_leading_svd
from daskdep.stats.null_products import AxisCounts, NullProducts, NullProductSampler, count_dof
from daskdep.stats.resampling import combine_p_values
from daskdep.stats.wilks import MAX_EXCESS_VARIANCE, has_light_tails

SIGNIFICANCE_LEVEL = 0.05
MIN_SUBSAMPLE_ROWS = 1000
MAX_SUBSAMPLE_ROWS = 20_000
MAX_SUBSAMPLE_VALUES = 2**21
MAX_PERMUTED_AXES = 128
"""A test by permutations is restricted to this many principal axes of each view."""
MIN_ROWS_PER_AXIS = 10
"""With fewer rows per axis of both views, the leading principal axes are also tested alone."""
MAX_LEADING_AXES = 30
MIN_ROWS_PER_LEADING_AXIS = 6
SERIAL_VARIANCE_FRACTION = 0.99
WHITENING_RIDGE = 1e-9
UNTESTED_NOTE = "The design leaves too few independent samples to test for dependence."
RANK_NOTE = (
    "The views have heavy tails, and are significantly dependent only in the ranks of their "
    "features. The fitted components may miss that dependence; apply a logarithm or ranks first."
)


class SharedComponentTest(NamedTuple):
    p_values: np.ndarray
    """At index k, of the hypothesis that at most k components are shared. NaN if not tested."""
    threshold: float
    """The smallest population correlation whose estimate would be significant."""
    has_heavy_tails: bool = False
    is_rank_based: bool = False
    """Whether the first component is significant only in the normal scores of the features."""

    @property
    def shared_count(self) -> int:
        return int(np.sum(self.p_values <= SIGNIFICANCE_LEVEL))

    def intersect(self, other: SharedComponentTest) -> SharedComponentTest:
        """Return the test that rejects a hypothesis only if `other` does too."""
        return self._replace(p_values=np.maximum(self.p_values, other.p_values))

    @property
    def notes(self) -> list[str]:
        if np.isnan(self.p_values[0]):
            return [UNTESTED_NOTE]
        return [RANK_NOTE] if self.is_rank_based else []


class JointCovariance(NamedTuple):
    """The centered covariance of the principal components of x, followed by those of y."""

    matrix: np.ndarray
    ranks: AxisCounts
    dof: int

    @classmethod
    def from_sample(cls, sample: ExchangeableSample) -> JointCovariance:
        (x, y), rows = sample.views, np.hstack(sample.views)
        return cls(rows.T @ rows / len(rows), (x.shape[1], y.shape[1]), count_dof(sample))

    def compute_correlations(self, axis_counts: AxisCounts, max_count: int) -> np.ndarray:
        """Return the leading canonical correlations between the leading axes."""
        x, y = slice(axis_counts[0]), slice(self.ranks[0], self.ranks[0] + axis_counts[1])
        cross = _whiten_rows(self.matrix[x, x], self.matrix[x, y])
        cross = _whiten_rows(self.matrix[y, y], cross.T)
        return compute_leading_svd(cross[None], min(max_count, *axis_counts))[1][0]


def choose_subsample_size(n_samples: int, feature_count: int) -> int:
    """Return the number of samples to load for a test."""
    affordable_count = max(MAX_SUBSAMPLE_VALUES // feature_count, MIN_SUBSAMPLE_ROWS)
    return min(affordable_count, MAX_SUBSAMPLE_ROWS, n_samples)


def count_shared_components(
    samples: Sequence[ExchangeableSample],
    max_count: int,
    seed: int,
    *,
    counts_common_scale: bool = False,
) -> SharedComponentTest:
    """Test each sample of two views, and combine the tests by Bonferroni's correction.

    With `counts_common_scale`, any dependence counts, so the signs are not flipped.
    """
    tests = []
    for index, sample in enumerate(samples):
        views = [_select_tested_axes(view, sample.is_serial) for view in sample.views]
        if all(view.size for view in views):
            sample = replace(sample, views=views)
            null = NullProductSampler(sample, max(len(samples), 2), seed, index)
            covariance = JointCovariance.from_sample(sample)
            test = _run_permutation_test(covariance, null.draw_products(covariance.dof), max_count)
            test = test._replace(has_heavy_tails=_has_heavy_tails(sample))
            tests.append(
                test if counts_common_scale else _confirm_by_sign_flips(test, covariance, null)
            )
    return _combine_tests(tests, max_count)


def count_from_covariance(
    covariance: JointCovariance, samples: Sequence[ExchangeableSample], max_count: int, seed: int
) -> SharedComponentTest:
    """Test the `covariance` of all rows, which are independent.

    `samples` has at most one item: a subsample of up to `MAX_PERMUTED_AXES` leading principal
    components of each view. If it has light tails, the Tracy-Widom law replaces the permutations.
    """
    if not samples:
        return _combine_tests([], max_count)
    views = [_whiten_rows(view.T @ view / len(view), view.T).T for view in samples[0].views]
    null = NullProductSampler(replace(samples[0], views=views), 2, seed, 0)
    if not _has_heavy_tails(null.sample):
        test = _run_gaussian_test(covariance, max_count)
    else:
        test = _run_permutation_test(covariance, null.draw_products(covariance.dof), max_count)
        test = test._replace(has_heavy_tails=True)
        if count_dof(null.sample) < covariance.dof:
            # Sparse features that are constant in the subsample would make its null too narrow.
            test = test.intersect(_run_gaussian_test(covariance, max_count))
    return _combine_tests([_confirm_by_sign_flips(test, covariance, null)], max_count)


def _select_tested_axes(view: np.ndarray, is_serial: bool) -> np.ndarray:
    """Return the leading whitened principal components of `view`.

    The filter and the row weights of a series are fitted to its total variance, so axes with a
    negligible fraction of it may be nonstationary. Those past `MAX_LEADING_AXES` are omitted.
    """
    scores = compute_principal_scores(view)[:, :MAX_PERMUTED_AXES]
    if not is_serial or scores.shape[1] <= MAX_LEADING_AXES:
        return scores
    fractions = ((scores.T @ view) ** 2).sum(axis=1).cumsum() / (len(view) * np.vdot(view, view))
    return scores[:, : max(np.searchsorted(fractions, SERIAL_VARIANCE_FRACTION), MAX_LEADING_AXES)]


def _list_leading_views(sample: ExchangeableSample) -> list[list[np.ndarray]]:
    """Return the leading axes that are tested. Whitening all axes of few rows hides their tails."""
    x, y = sample.views
    candidates = _list_axis_counts((x.shape[1], y.shape[1]), count_dof(sample))
    return [[x[:, :x_count], y[:, :y_count]] for x_count, y_count in candidates]


def _has_heavy_tails(sample: ExchangeableSample) -> bool:
    return not all(map(has_light_tails, _list_leading_views(sample)))


def _confirm_by_sign_flips(
    test: SharedComponentTest, covariance: JointCovariance, null: NullProductSampler
) -> SharedComponentTest:
    """Repeat `test` with sign flips, if the joint kurtosis of a significant step is elevated."""
    if not test.shared_count or all(
        compute_joint_kurtosis(x, y, test.shared_count).max() <= 1 + MAX_EXCESS_VARIANCE
        for x, y in _list_leading_views(null.sample)
    ):
        return test
    products = null._replace(flips_signs=True).draw_products(covariance.dof)
    return test.intersect(_run_permutation_test(covariance, products, len(test.p_values)))


def compute_principal_scores(view: np.ndarray) -> np.ndarray:
    """Return the whitened principal components of a centered `view`, the largest first."""
    scores, singular_values, _ = np.linalg.svd(view, full_matrices=False)
    return np.sqrt(len(view)) * scores[:, singular_values > RANK_TOLERANCE * singular_values[0]]


def _whiten_rows(covariance: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whiten by the Cholesky factor, so that the leading rows keep their span."""
    cholesky = np.linalg.cholesky(covariance + WHITENING_RIDGE * np.eye(len(covariance)))
    return scipy.linalg.solve_triangular(cholesky, rows, lower=True, check_finite=False)


def _combine_tests(tests: Sequence[SharedComponentTest], max_count: int) -> SharedComponentTest:
    if not tests:
        return SharedComponentTest(np.full(max_count, np.nan), 0.0)
    p_values = np.maximum.accumulate(combine_p_values(test.p_values for test in tests))
    threshold = min(test.threshold for test in tests)
    return SharedComponentTest(p_values, threshold, any(test.has_heavy_tails for test in tests))


def _list_axis_counts(ranks: AxisCounts, dof: int) -> list[AxisCounts]:
    """Return the axis counts over which the statistic is maximized (Song et al. 2016)."""
    candidates = {ranks} if dof > sum(ranks) else set()
    if dof < MIN_ROWS_PER_AXIS * sum(ranks):
        limit = min(dof // MIN_ROWS_PER_LEADING_AXIS, MAX_LEADING_AXES)
        for count in limit, limit // 3, limit // 9:
            candidates.add((min(ranks[0], max(count, 1)), min(ranks[1], max(count, 1))))
    return sorted(candidates)


def _compute_step_statistics(
    covariance: JointCovariance, candidates: Sequence[AxisCounts], max_count: int
) -> np.ndarray:
    """Return the standardized correlations by step and candidate; -inf beyond the rank."""
    statistics = np.full((max_count, len(candidates)), -np.inf)
    for column, axis_counts in enumerate(candidates):
        correlations = covariance.compute_correlations(axis_counts, max_count)
        steps = np.arange(len(correlations))
        sizes = (size - steps for size in (*axis_counts, covariance.dof))
        statistics[steps, column] = standardize_correlation(correlations, *sizes)
    return statistics


def _run_gaussian_test(covariance: JointCovariance, max_count: int) -> SharedComponentTest:
    """Use the Tracy-Widom law, with Bonferroni's correction for the candidates."""
    candidates = _list_axis_counts(covariance.ranks, covariance.dof)
    statistics = _compute_step_statistics(covariance, candidates, max_count).max(axis=1)
    tails = compute_tracy_widom_tail(statistics)
    threshold = min(
        convert_critical_value(covariance.dof, axis_counts, TRACY_WIDOM_QUANTILE)
        for axis_counts in candidates
    )
    return SharedComponentTest(np.minimum(len(candidates) * tails, 1), threshold)


def _run_permutation_test(
    covariance: JointCovariance, null: NullProducts, max_count: int
) -> SharedComponentTest:
    """Use the maximum over the candidates, each standardized by its own null moments.

    The null of an earlier step is conservative, so it is kept if no draw reaches the statistic.
    """
    _, x_rank, y_rank = null.permuted.shape
    candidates = _list_axis_counts((x_rank, y_rank), covariance.dof)

    def draw_step_null(step: int) -> np.ndarray:
        return np.column_stack([null.compute_statistics(counts, step) for counts in candidates])

    first_draws = draws = draw_step_null(0)
    p_values: list[float] = []
    for step, statistics in enumerate(_compute_step_statistics(covariance, candidates, max_count)):
        is_reached = step > 0 and max(p_values) <= SIGNIFICANCE_LEVEL
        if is_reached and _count_exceedances(statistics, draws):
            draws = draw_step_null(step)
        p_values.append((1 + _count_exceedances(statistics, draws)) / (1 + len(draws)))
    critical_values = np.quantile(first_draws, 1 - SIGNIFICANCE_LEVEL, axis=0)
    thresholds = map(partial(convert_critical_value, covariance.dof), candidates, critical_values)
    return SharedComponentTest(np.array(p_values), min(thresholds))


def _count_exceedances(statistics: np.ndarray, draws: np.ndarray) -> int:
    """Count the draws whose largest z-score is at least that of `statistics`."""
    means, deviations = draws.mean(axis=0), np.maximum(draws.std(axis=0), RANK_TOLERANCE)
    observed = np.max((statistics - RANK_TOLERANCE - means) / deviations)
    return int(np.sum(((draws - means) / deviations).max(axis=1) >= observed))
