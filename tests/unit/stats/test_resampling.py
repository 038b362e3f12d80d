import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import daskdep
from daskdep.stats.exchangeable import ExchangeableSample, center_strata, orthonormalize
from daskdep.stats.resampling import ResamplingScheme, combine_p_values
from daskdep.stats.serial_correlation import count_serial_views, is_serially_correlated

ROW_COUNT = 480
INDICES = np.arange(ROW_COUNT)
MONTHS = pd.date_range("1980-01-01", periods=ROW_COUNT, freq="MS")


def make_views(seed=0):
    return list(np.random.default_rng(seed).standard_normal((2, ROW_COUNT, 3)))


def compute_lag_correlation(values, lag):
    return np.corrcoef(values[lag:].ravel(), values[:-lag].ravel())[0, 1]


def test_independent_rows_are_only_centered():
    views = make_views()
    (sample,) = ResamplingScheme(pd.Index(INDICES)).prepare_test(views, INDICES)
    assert_allclose(sample.views[0], views[0] - views[0].mean(axis=0))


@pytest.mark.parametrize("per_feature", [True, False])
def test_trend_and_season_do_not_affect_the_sample(per_feature):
    scheme, views = ResamplingScheme(MONTHS, is_time_series=True), make_views()
    days = (MONTHS - MONTHS[0]).days.to_numpy()
    nuisance = (days / 1000 + 5 * (MONTHS.month == 7))[:, None]
    (expected,) = scheme.prepare_test(views, INDICES, per_feature=per_feature)
    shifted = [view + nuisance for view in views]
    (actual,) = scheme.prepare_test(shifted, INDICES, per_feature=per_feature)
    assert_allclose(actual.views, expected.views, atol=1e-9)


@pytest.mark.parametrize("coefficient", [0.9, 1])
def test_persistence_is_removed(coefficient):
    views = [lfilter([1], [1, -coefficient], view, axis=0) for view in make_views()]
    (sample,) = ResamplingScheme(MONTHS, is_time_series=True).prepare_test(views, INDICES)
    assert abs(compute_lag_correlation(sample.views[0], 1)) < 0.08


def test_seasonal_variance_is_equalized():
    scales = 1 + 0.6 * np.cos(2 * np.pi * MONTHS.month.to_numpy() / 12)[:, None]
    views = [view * scales for view in make_views()]
    (sample,) = ResamplingScheme(MONTHS, is_time_series=True).prepare_test(views, INDICES)
    assert compute_lag_correlation(np.abs(views[0]), 12) > 0.2
    assert abs(compute_lag_correlation(np.abs(sample.views[0]), 12)) < 0.08


def test_nested_groups_give_a_sample_per_level():
    hierarchy = np.arange(24)[:, None] // 4
    scheme = ResamplingScheme(pd.Index(INDICES), has_groups=True, group_hierarchy=hierarchy)
    samples = scheme.prepare_test(make_views(), INDICES, groups=INDICES % 24)
    shapes = [(sample.row_count, len(set(sample.strata))) for sample in samples]
    assert shapes == [(ROW_COUNT, 24), (24, 6), (6, 1)]


def test_view_that_is_constant_within_groups_is_tested_between_them():
    (x, y), groups = make_views(), INDICES % 24
    scheme = ResamplingScheme(pd.Index(INDICES), has_groups=True)
    (sample,) = scheme.prepare_test([x, y[groups]], INDICES, groups=groups)
    assert (sample.level, sample.row_count) == ("between_groups", 24)


@pytest.mark.parametrize("is_serial", [False, True])
def test_permutations_keep_rows_in_their_strata(is_serial):
    strata = np.repeat([0, 1, 2], [5, 1, 7])
    sample = ExchangeableSample("within_groups", [], strata, is_serial, np.empty((13, 0)))
    orders = sample.draw_permutations(np.random.default_rng(0), 200)
    assert_array_equal(np.sort(orders), np.tile(np.arange(13), (200, 1)))
    assert (strata[orders] == strata).all()
    # Five rows have ten rotations and reflections.
    assert (len(np.unique(orders[:, :5], axis=0)) == 10) == is_serial


def test_bonferroni_counts_only_the_tested_levels():
    combined = combine_p_values([np.array([0.01, 0.02, np.nan]), np.array([0.3, np.nan, np.nan])])
    assert_allclose(combined, [0.02, 0.02, np.nan])
    assert np.isnan(combine_p_values([]))


def test_serial_correlation_is_detected_but_sorting_is_not():
    rows = make_views()[0]
    assert is_serially_correlated(lfilter([1], [1, -0.3], rows, axis=0))
    assert not is_serially_correlated(rows)
    assert not is_serially_correlated(rows[np.argsort(rows[:, 0])])


@pytest.mark.parametrize("nuisance_count", [0, 2])
def test_whitened_residuals_have_the_covariance_of_unweighted_residuals(nuisance_count):
    rng, strata = np.random.default_rng(0), np.repeat([0, 1], [5, 7])
    nuisance = orthonormalize(center_strata(rng.standard_normal((12, 2)), strata))
    sample = ExchangeableSample("samples", [], strata, False, nuisance[:, :nuisance_count])
    variances, projection = np.exp(rng.normal(0, 2, (12, 1))), sample.remove_nuisance(np.eye(12))
    residuals = projection * np.sqrt(variances.T)
    whitened = sample.whiten_residuals(residuals, variances)
    assert_allclose(whitened @ whitened.T, projection, atol=1e-9)
    assert_allclose(sample.whiten_residuals(residuals, variances.repeat(12, 1)), whitened)
    assert_allclose(sample.whiten_residuals(residuals, np.ones((12, 1))), residuals, atol=1e-9)


@pytest.mark.parametrize("per_feature", [True, False])
@pytest.mark.parametrize("effect_std", [0, 1])
def test_group_means_are_studentized(per_feature, effect_std):
    rng, groups = np.random.default_rng(0), INDICES // 24
    noise, effects = rng.standard_normal((2, 2, ROW_COUNT, 200))
    views = (noise + effect_std * effects[:, groups]) * 10 ** (groups[:, None] / 19)
    scheme = ResamplingScheme(pd.Index(INDICES), has_groups=True)
    _, sample = scheme.prepare_test(views, INDICES, groups=groups, per_feature=per_feature)
    scales = np.linalg.norm(sample.views[0], axis=1)
    assert scales.max() < 1.7 * scales.min()


def test_variance_that_depends_on_a_covariate_is_equalized():
    covariate = np.linspace(-1, 1, ROW_COUNT)[:, None]
    views = [view * 10**covariate for view in make_views()]
    scheme = ResamplingScheme(pd.Index(INDICES), has_covariates=True)
    (sample,) = scheme.prepare_test(views, INDICES, covariate, per_feature=False)
    first, last = np.split(sample.views[0], 2)
    assert first.std() == pytest.approx(last.std(), rel=0.2)


def test_innovations_after_omitted_rows_are_equalized():
    indices = np.flatnonzero(INDICES % 12 < 3)
    views = np.random.default_rng(0).standard_normal((2, ROW_COUNT, 30)).cumsum(axis=1)[:, indices]
    (sample,) = ResamplingScheme(MONTHS, is_time_series=True).prepare_test(views, indices)
    is_first = sample.row_ids % 12 == 0
    assert sample.views[0][is_first].std() == pytest.approx(sample.views[0].std(), rel=0.15)


def test_class_labels_are_serial_unless_sorted_or_they_explain_the_other_view():
    rng, noise = np.random.default_rng(0), make_views()[0]
    persistent, regimes = lfilter([1], [1, -0.9], noise, axis=0), INDICES // 30 % 3
    for labels in regimes, np.eye(3)[regimes]:
        assert count_serial_views([persistent], [labels]) == 2
    assert count_serial_views([], [regimes, INDICES // 50 % 2]) == 2
    assert count_serial_views([persistent], [np.sort(regimes)]) == 1
    assert count_serial_views([persistent], [rng.permutation(regimes)]) == 1
    assert count_serial_views([noise + 3 * noise[INDICES // 30]], [regimes]) == 1


def test_scheme_conditions_on_the_directions_that_anomalies_removed():
    days = pd.date_range("2001", periods=3 * 365)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(len(days), 2)), days)
    view = daskdep.View(table, steps=["anomalies"])
    data = daskdep.cca.bind(view, view).open().run_steps().scan()
    rows = data.load_rows()
    (sample,) = ResamplingScheme.from_dataset(data).prepare_test(
        [rows["x"], rows["y"]], rows.indices
    )
    assert sample.nuisance.shape[1] >= 364
