"""Error rates, bias and coverage of the canonical methods over repeated samples."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.statistical import canonical_rates as rates
from tests.statistical.canonical_rates import estimate_rejection_rates
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    make_ar1_series,
    make_factor_views,
)


def test_wilks_test_is_calibrated_after_one_true_factor():
    rng = np.random.default_rng(0)
    draws = (make_correlated_views(rng, 100, (4, 3), (0.8,)) for _ in range(400))
    p_values = np.array([daskdep.cca(*views, scores=False)["p_value"] for views in draws])
    assert (p_values[:, 0] < 0.05).all()
    assert 0.02 < (p_values[:, 1] < 0.05).mean() < 0.08


def test_null_p_values_are_centered_for_many_rows():
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal((2, 100_000, 2)) for _ in range(20))
    assert 0.3 < np.mean([daskdep.cca(*views, scores=False)["p_value"][0] for views in draws]) < 0.7


def test_independent_daily_series_are_not_significant():
    rng, days = np.random.default_rng(0), pd.date_range("2000-01-01", periods=200)
    rejection_count = 0
    for _ in range(20):
        views = scipy.signal.lfilter([1], [1, -0.9], rng.standard_normal((2, 200, 3)), axis=1)
        result = daskdep.cca(*(pd.DataFrame(view, days) for view in views))
        rejection_count += result["p_value"][0] < 0.05
    assert rejection_count <= 3


def test_date_index_selects_time_series_null():
    months = pd.date_range("2000-01-01", periods=150, freq="MS")

    def make_views(rng):
        return [pd.DataFrame(make_ar1_series(rng, 150, 2), months) for _ in "xy"]

    assert estimate_rejection_rates(make_views, 60, n_permutations=None)[0] <= 0.1
    assert estimate_rejection_rates(make_views, 20, time_series=False)[0] >= 0.7


def test_one_factor_gives_one_significant_component():
    first, second = estimate_rejection_rates(
        lambda rng: make_factor_views(rng, 40, (200, 200), (0.5,)), 30, ridge=5
    )
    assert first == 1
    assert second <= 0.1


def test_ridge_bias_on_weak_factor_does_not_give_second_component():
    first, second = estimate_rejection_rates(
        lambda rng: make_factor_views(rng, 40, (300, 300), (0.35,), 1), 30, ridge=30
    )
    assert first >= 0.4
    assert second <= 0.07


def test_group_level_covariates_do_not_inflate_rejection_rate():
    groups = np.repeat(np.arange(16), 3)
    covariates = np.random.default_rng(100).standard_normal((16, 4))[groups]

    def make_views(rng):
        return rng.standard_normal((2, 16, 60))[:, groups] + rng.standard_normal((2, 48, 60))

    options = {"groups": groups, "covariates": covariates, "ridge": 10}
    assert estimate_rejection_rates(make_views, 30, **options)[0] <= 0.1


def test_heavy_tails_do_not_inflate_rejection_rate():
    draws = [np.exp(2 * np.random.default_rng(seed).normal(size=(2, 200, 8))) for seed in range(20)]
    assert np.mean([daskdep.cca(*views)["p_value"][0] <= 0.02 for views in draws]) <= 0.1
    assert np.mean([daskdep.fuse(*views)["fused"].size > 0 for views in draws]) <= 0.1


def test_ridge_selection_does_not_bias_heldout_correlation_upward():
    rng = np.random.default_rng(0)
    draws = (rng.standard_normal((2, 30, 20)) for _ in range(150))
    heldout = [daskdep.cca(*views, n_components=1)["heldout_correlation"][0] for views in draws]
    assert abs(np.mean(heldout)) < 3 * np.std(heldout) / np.sqrt(len(heldout))


def test_nested_ridge_selection_does_not_bias_heldout_correlation_downward():
    def compute_error(seed):
        x, y, _ = make_factor_views(np.random.default_rng(seed), 1070, (30, 30), (0.6, 0.4), 3)
        result = daskdep.cca(x[:70], y[:70], n_components=1, n_permutations=0)
        test = daskdep.transform(result, x=x[70:], y=y[70:])
        expected = compute_abs_correlation(test["x/scores"], test["y/scores"])
        return result["heldout_correlation"] - expected

    assert np.mean([compute_error(seed) for seed in range(12)]) > -0.07


@pytest.mark.slow
@pytest.mark.parametrize("case", rates.AR1_CASES)
def test_independent_ar1_views_are_rejected_at_nominal_rate(case):
    assert rates.estimate_ar1_rejection_rate(*case) <= 0.08


@pytest.mark.slow
def test_ridge_selection_does_not_inflate_rejection_rate():
    assert rates.estimate_auto_ridge_rejection_rate() <= 0.065


@pytest.mark.slow
@pytest.mark.parametrize("case", rates.ONE_FACTOR_CASES)
def test_second_component_is_rejected_at_nominal_rate(case):
    first, second = rates.estimate_one_factor_rejection_rates(*case)
    assert first > (0.95 if case[2] == 1 else 0.3)
    assert second <= 0.065


@pytest.mark.slow
def test_correlation_interval_has_nominal_coverage():
    assert rates.estimate_interval_coverage() >= 0.93
