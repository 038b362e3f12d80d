"""Error rates and recovery rates of `hsic`, `dependence` and `select_features`."""

import numpy as np
import pytest
from scipy import stats
from sklearn.feature_selection import f_classif

import daskdep
from tests.time_series import add_dates, make_autoregressive
from tests.unit.methods.independence.problems import (
    make_weston_linear,
    make_weston_nonlinear,
    select_indices,
)

MEASURES = ["pearson", "spearman", "kendall", "mutual_information", "bayes_factor", "hsic"]


def test_hsic_controls_type_1_error_for_autocorrelated_series():
    pairs = [make_autoregressive(np.random.default_rng(seed), (200, 2)).T for seed in range(60)]
    corrected = [daskdep.hsic(add_dates(x), add_dates(y))["p_value"] < 0.05 for x, y in pairs]
    uncorrected = [daskdep.hsic(x, y, null="gamma")["p_value"] < 0.05 for x, y in pairs]
    assert np.sum(corrected) <= 7
    assert np.sum(uncorrected) > 40


def test_hsic_p_values_are_uniform_for_large_independent_samples():
    samples = (np.random.default_rng(seed).exponential(size=(2, 80_000)) for seed in range(15))
    p_values = [float(daskdep.hsic(x, y)["p_value"]) for x, y in samples]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("is_time_series", [False, True])
def test_dependence_controls_type_1_error(measure, is_time_series):
    coefficient = 0.9 if is_time_series else 0
    views = make_autoregressive(np.random.default_rng(1), (200, 2, 60), coefficient).swapaxes(0, 1)
    x, y = map(add_dates, views) if is_time_series else views
    p_values = daskdep.dependence(x, y, measure=measure)["p_value"].values
    min_rate, max_rate = (0.003, 0.075) if is_time_series else (0.035, 0.065)
    assert min_rate < (p_values < 0.05).mean() < max_rate
    assert (p_values < 0.001).mean() < 0.003


@pytest.mark.parametrize("measure", ["pearson", "spearman", "kendall"])
def test_dependence_has_no_false_discoveries_on_skewed_and_sparse_features(measure):
    rng = np.random.default_rng(0)
    x, y = np.concatenate([rng.lognormal(0, 1.5, (2, 100, 30)), rng.random((2, 100, 30)) < 0.04], 2)
    x[:, 0] = rng.exponential(size=100)
    y[:, 0] = x[:, 0] + rng.exponential(size=100) / 2
    is_discovery = daskdep.dependence(x, y, measure=measure)["q_value"].values < 0.05
    assert np.argwhere(is_discovery).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("make_problem", "expected"), [(make_weston_linear, {2, 5}), (make_weston_nonlinear, {0, 1})]
)
def test_selection_recovers_best_pair_of_weston_problems(make_problem, expected):
    problems = (make_problem(np.random.default_rng(seed)) for seed in range(30))
    assert sum(select_indices(x, y, n_features=2) == expected for x, y in problems) >= 27


def test_selection_controls_familywise_error_on_noise():
    samples = [np.random.default_rng(seed).lognormal(size=(80, 61)) for seed in range(20)]
    assert sum(bool(select_indices(sample[:, 1:], sample[:, 0])) for sample in samples) <= 2


@pytest.mark.parametrize("n_samples", [400, 9000])
def test_selection_is_corrected_for_autocorrelation(n_samples):
    series = make_autoregressive(np.random.default_rng(0), (n_samples, 21))
    x, y = series[:, :20], series[:, 20] + 2 * series[:, 3]
    assert select_indices(add_dates(x), add_dates(y)) == {3}
    assert select_indices(x, y) == {3}
    assert len(select_indices(x, y, time_series=False)) > 5


@pytest.mark.parametrize("criterion", ["hsic", "pearson"])
def test_selection_ignores_chance_overlap_of_sparse_features_with_rare_class(criterion):
    x = np.random.default_rng(0).random((150, 2000)) < 0.02
    assert not select_indices(x * 1.0, np.arange(150) < 4, criterion=criterion)


def test_selection_recall_on_skewed_features_is_at_least_that_of_f_test():
    hsic_hits = f_test_hits = 0
    for rng in map(np.random.default_rng, range(4)):
        x, y = rng.standard_normal((60, 800)), np.arange(60) < 20
        x[:, :40] += 0.8 * y[:, None]
        x = np.exp(x)
        hsic_hits += np.sum(daskdep.select_features(x, y)["x/rank"].values[:40] < 20)
        f_test_hits += np.sum(np.argsort(-f_classif(x, y)[0])[:20] < 40)
    assert hsic_hits >= f_test_hits
