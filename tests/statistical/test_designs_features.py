"""The false positive rates and the power of `dependence` and `select_features`, by design."""

from functools import partial

import numpy as np
import pytest

import daskdep
from tests.designs import DESIGNS, HARD_DESIGNS, NONLINEAR_DESIGNS, make_study, remove_values
from tests.statistical.calibration import LEVEL, assert_calibrated, count_rejections

ALL_DESIGNS = [*DESIGNS, *HARD_DESIGNS, *NONLINEAR_DESIGNS]
MEASURES = ["pearson", "spearman", "mutual_information", "hsic"]
"""Under a design, "kendall" has the test of "spearman", and "bayes_factor" that of the third."""
SHAPE = {"feature_counts": (5, 1)}


def has_discovery(x, y, seed, **keywords):
    return (daskdep.dependence(x, y, seed=seed, **keywords)["q_value"] <= LEVEL).any()


def selects_feature(x, y, seed, **keywords):
    return daskdep.select_features(x, y, seed=seed, **keywords)["x/selected"].any()


REJECTS = {"dependence": has_discovery, "select_features": selects_feature}


@pytest.mark.parametrize("design", ALL_DESIGNS)
@pytest.mark.parametrize("method", REJECTS)
def test_false_positive_rate(method, design):
    assert_calibrated(REJECTS[method], design, 5, **SHAPE)


@pytest.mark.slow
@pytest.mark.parametrize("design", ALL_DESIGNS)
@pytest.mark.parametrize("method", REJECTS)
def test_false_positive_rate_in_500_trials(method, design):
    assert_calibrated(REJECTS[method], design, 500, **SHAPE)


@pytest.mark.parametrize("design", ALL_DESIGNS)
@pytest.mark.parametrize("measure", MEASURES)
def test_false_positive_rate_over_pairs(measure, design):
    x, y, keywords = make_study(design, np.random.default_rng(0), feature_counts=(40, 40))
    p_values = daskdep.dependence(x, y, measure=measure, **keywords)["p_value"].values
    # Pearson's test of products of log-normal factors is conservative.
    is_conservative = (measure, design) == ("pearson", "multiplicative_confounder")
    assert (0 if is_conservative else 0.015) < (p_values < LEVEL).mean() < 0.08
    assert (p_values < 0.001).mean() < 0.006


@pytest.mark.parametrize("design", ["random_walk", "season", "donors", "confounder"])
@pytest.mark.parametrize("measure", ["pearson", "hsic"])
def test_level_and_power_with_missing_values(measure, design):
    rng = np.random.default_rng(0)
    *views, keywords = make_study(design, rng, 0.6, feature_counts=(20, 20))
    x, y = (remove_values(view, rng, 0.15) for view in views)
    p_values = daskdep.dependence(x, y, measure=measure, **keywords)["p_value"].values
    assert p_values[0, 0] < 0.01
    assert 0.005 < (p_values < LEVEL).mean() < 0.09


@pytest.mark.parametrize("design", ["random_walk", "season", "donors", "nonlinear_confounder"])
@pytest.mark.parametrize("method", REJECTS)
def test_power(method, design):
    assert count_rejections(REJECTS[method], design, 4, correlation=0.5, **SHAPE) == 4


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("side_input", ["covariates", "groups"])
def test_shared_variance_is_not_dependence(measure, side_input):
    rng, level_count = np.random.default_rng(0), 20
    confounder = rng.integers(level_count, size=400)
    x, y = rng.standard_normal((2, 400, 40)) * np.exp(2.5 * confounder / level_count)[:, None]
    result = daskdep.dependence(x, y, measure=measure, **{side_input: confounder * 1.0})
    assert (result["p_value"] < LEVEL).mean() < 0.08


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("has_counts", [False, True])
def test_strong_nonlinear_confounder_is_removed(measure, has_counts):
    rng = np.random.default_rng(0)
    covariate, noise = rng.standard_normal((300, 1)), rng.standard_normal((2, 300, 40))
    effect = np.cos(2 * covariate)
    x, y = rng.poisson(0.1 * np.exp(noise + effect)) * 1.0 if has_counts else noise + 10 * effect
    result = daskdep.dependence(x, y, measure=measure, covariates=covariate)
    assert (result["p_value"] < LEVEL).mean() < 0.08


def test_donor_effects_are_not_selected():
    groups, selection_counts = np.arange(20).repeat(5), np.zeros(2)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((20, 50))[groups] + rng.standard_normal((100, 50)) / 2
        select = partial(selects_feature, x, groups % 2, seed)
        selection_counts += [select(), select(groups=groups)]
    assert selection_counts[0] == 6
    assert selection_counts[1] <= 1


def test_covariates_do_not_correlate_persistent_series():
    rng = np.random.default_rng(0)
    x, y, _ = make_study("random_walk", rng, feature_counts=(40, 40))
    result = daskdep.dependence(x, y, covariates=rng.standard_normal((len(x), 2)))
    assert (result["p_value"] < LEVEL).mean() < 0.08


def test_undated_persistent_class_target_is_a_series():
    def rejects(x, y, seed):
        return selects_feature(x, y[:, 0] > 0, seed)

    assert_calibrated(rejects, "undated_ar", 10, **SHAPE)
