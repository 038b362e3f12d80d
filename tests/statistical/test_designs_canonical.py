"""The level and the power of the canonical family's tests on every study design."""

from functools import partial

import numpy as np
import pytest

import daskdep
from tests.designs import DESIGNS, HARD_DESIGNS, make_study
from tests.statistical.calibration import LEVEL, assert_calibrated, count_rejections


def rejects_component(method, x, y, seed, component=0, **keywords):
    result = method(x, y, seed=seed, n_components=component + 1, scores=False, **keywords)
    return result["p_value"][component] <= LEVEL


def finds_dimension(x, y, seed, **keywords):
    return daskdep.fuse(x, y, seed=seed, alpha=LEVEL, residuals=False, **keywords)["fused"].size


REJECTS = {
    "cca": partial(rejects_component, daskdep.cca),
    "gcca": partial(rejects_component, daskdep.gcca),
    "fuse": finds_dimension,
    "kernel_cca": partial(rejects_component, daskdep.kernel_cca, n_landmarks=32),
    "sparse_cca": partial(rejects_component, daskdep.sparse_cca, n_features=2, n_subsamples=0),
    "deca": partial(rejects_component, daskdep.deca, n_restarts=1, max_iter=5),
}
TRIAL_COUNTS = {"cca": 12, "gcca": 3, "fuse": 5, "kernel_cca": 5, "sparse_cca": 5, "deca": 3}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("method", REJECTS)
def test_independent_views_are_rejected_at_nominal_rate(method, design):
    assert_calibrated(REJECTS[method], design, TRIAL_COUNTS[method])


@pytest.mark.parametrize("design", ["season", "random_walk", "few_donors"])
@pytest.mark.parametrize("method", REJECTS)
def test_correlated_anomalies_are_detected(method, design):
    assert count_rejections(REJECTS[method], design, 2, correlation=0.7) == 2


@pytest.mark.parametrize("design", ["ar", "season", "undated_ar", "donors"])
def test_second_component_is_rejected_at_nominal_rate(design):
    rejects = partial(REJECTS["cca"], component=1)
    assert_calibrated(rejects, design, 10, correlation=0.7)


@pytest.mark.parametrize("design", ["random_walk", "season"])
def test_wide_series_are_rejected_at_nominal_rate(design):
    assert_calibrated(REJECTS["cca"], design, 6, n=96, feature_counts=(150, 150))


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [150, 1500])
def test_seasonal_variance_of_wide_series_does_not_inflate_rejection_rate(feature_count):
    assert_calibrated(REJECTS["cca"], "season", 200, n=96, feature_counts=(feature_count,) * 2)


@pytest.mark.parametrize("feature_count", [8, 100])
@pytest.mark.parametrize("cause", ["row_scale", "imputation"])
def test_shared_row_variance_is_not_correlation(cause, feature_count):
    def rejects(x, y, seed):
        scales = np.exp(0.4 * np.random.default_rng(seed).standard_normal((len(x), 1)))
        if cause == "row_scale":
            return REJECTS["cca"](x * scales, y * scales, seed, ridge=feature_count // 10)
        x[:40, 2:] = y[:40, 2:] = np.nan
        return finds_dimension(x, y, seed, missing="mean")

    assert_calibrated(rejects, "gaussian", 6, n=150, feature_counts=(feature_count,) * 2)


@pytest.mark.parametrize("design", HARD_DESIGNS)
def test_cca_is_calibrated_on_heteroscedastic_and_nested_designs(design):
    assert_calibrated(REJECTS["cca"], design, 8)


def test_deca_detects_weak_correlation_as_cca_does():
    assert count_rejections(REJECTS["deca"], "gaussian", 6, correlation=0.4) == 6


@pytest.mark.parametrize("donor_count", [2, 3, 8])
def test_dependence_within_few_donors_is_detected(donor_count):
    rng, groups = np.random.default_rng(0), np.arange(240) % donor_count
    x, y, _ = make_study("gaussian", rng, 0.5)
    x, y = (view + 3 * rng.standard_normal(view.shape)[groups] for view in (x, y))
    assert REJECTS["cca"](x, y, 0, groups=groups)


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("method", REJECTS)
def test_nominal_rate_holds_in_500_trials(method, design):
    assert_calibrated(REJECTS[method], design, 500)
