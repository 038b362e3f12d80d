"""The step-down tests of `cca`. Their error rates are tested in tests/statistical."""

import numpy as np
import pytest
import scipy.linalg

import daskdep
from daskdep.contract.examples import make_correlated_views
from daskdep.methods.canonical._cross_fitting import combine_tests
from daskdep.methods.canonical._deflation import ResidualDependence
from daskdep.methods.canonical._step_down import search_steps
from tests.designs import make_study
from tests.unit.methods.canonical.synthetic import make_ar1_series, make_factor_views


def test_residual_dependence_matches_formula_and_gradient(rng):
    *whitened, basis = (np.linalg.qr(rng.standard_normal((20, rank)))[0] for rank in (12, 15, 6))
    shrinkages = [rng.random((2, view.shape[1])) for view in whitened]
    point, step = rng.standard_normal((2, 12))
    complement = scipy.linalg.null_space((basis @ point.reshape(6, 2)).T)
    x_matrix, y_matrix = (
        complement.T @ (view * shrinkage[0] ** 2) @ view.T @ complement
        for view, shrinkage in zip(whitened, shrinkages, strict=True)
    )
    x_matrix, y_matrix = (
        matrix - matrix.trace() / 18 * np.eye(18) for matrix in (x_matrix, y_matrix)
    )
    cross = whitened[0].T @ whitened[1]
    projections = [view.T @ basis for view in whitened]
    value = ResidualDependence.from_basis(
        projections, cross, [shrinkage[:1] for shrinkage in shrinkages], 20
    )(point)[0]
    assert value == pytest.approx(
        18
        * np.vdot(x_matrix, y_matrix)
        / np.sqrt(2 * np.vdot(x_matrix, x_matrix) * np.vdot(y_matrix, y_matrix))
    )
    objective = ResidualDependence.from_basis(projections, cross, shrinkages, 20)
    change = objective(point + 1e-6 * step)[0] - objective(point - 1e-6 * step)[0]
    assert change / 2e-6 == pytest.approx(objective(point)[1] @ step, rel=1e-5)


@pytest.mark.parametrize("feature_count", [20, 40], ids=["full", "cross_fitted"])
def test_long_series_is_tested_on_all_rows(rng, feature_count):
    shared = make_ar1_series(rng, 6000, 1)
    x, y = (
        shared @ rng.standard_normal((1, feature_count)) / 4
        + make_ar1_series(rng, 6000, feature_count)
        for _ in "xy"
    )
    result = daskdep.cca(x, y, n_components=2, time_series=True)
    assert result.attrs["chosen"]["n_tested_samples"] == 6000
    assert result["p_value"][0] < 0.01 < result["p_value"][1]


def test_skipped_steps_are_nan_with_note(rng):
    result = daskdep.cca(*rng.standard_normal((2, 100, 4)), n_permutations=99)
    assert result["p_value"].isnull().values.tolist() == [False, True, True, True]
    assert "NaN from component 1 on" in result.attrs["notes"][0]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_large_independent_input_is_tested_on_all_rows(rng, is_weighted):
    x, y, _ = make_factor_views(rng, 1600, (100, 100), (0.3,))
    options = {"sample_weights": 1 + rng.random(1600)} if is_weighted else {}
    result = daskdep.cca(x, y, n_components=2, **options)
    assert result.attrs["chosen"]["n_tested_samples"] == 1600
    assert result["p_value"][0] < 0.01 < result["p_value"][1]


def test_simes_rule_skips_tests_only_below_min_p_value():
    tests = [lambda step, p_value=p_value: p_value for p_value in (0.03, 0.01, 0.012, 0.9)]
    assert combine_tests(tests)(0) == pytest.approx(0.024)
    assert combine_tests([*tests[:3], pytest.fail], 0.03)(0) == 0.03


@pytest.mark.parametrize("rank", [0, 1, 5, 137, 299, 300])
def test_step_search_matches_sequential_test_in_few_evaluations(rank):
    p_values, steps = np.r_[np.full(rank, 0.001), 0.1, np.full(300, 0.5)], []

    def compute_p_value(step):
        steps.append(step)
        return p_values[step]

    expected = np.where(np.arange(300) <= rank + 1, p_values[:300], np.nan)
    np.testing.assert_array_equal(search_steps([compute_p_value], 300), expected)
    assert len(steps) <= min(rank + 4, 25)


def test_fuse_counts_more_dimensions_than_the_step_down_test_covers(rng):
    *views, _ = make_factor_views(rng, 300, (30, 30, 30), (1,) * 24)
    assert daskdep.fuse(views, time_series=True, ridge=0)["fused"].shape[1] == 24


def test_heavy_tails_are_detected_on_large_input(rng):
    x, y = rng.standard_normal((2, 40_000, 2))
    assert daskdep.cca(x, y).attrs["chosen"]["test"] == "wilks"
    chosen = daskdep.cca(np.exp(2 * x), np.exp(2 * y)).attrs["chosen"]
    assert (chosen["test"], chosen["n_tested_samples"]) == ("permutations", 2**15)


@pytest.mark.parametrize(
    ("design", "solver", "expected"),
    [
        ("season", "tall", "seasonal cycle"),
        ("trend", "wide", "trend"),
        ("trend", "randomised", "trend"),
    ],
)
def test_note_names_seasonal_or_trend_component(rng, design, solver, expected):
    x, y, _ = make_study(design, rng)
    notes = daskdep.cca(x, y, solver=solver).attrs["notes"]
    assert any(note.startswith(f"Component 0 is mostly {expected}") for note in notes)
    assert not any(note.startswith("Component 3") for note in notes)


def test_q_values_exclude_features_that_share_only_the_season(rng):
    x, y, _ = make_study("ar", rng, 0.9)
    season = 5 * np.cos(np.arange(240) * np.pi / 6)
    x[:, 0], x[:, 1], y[:, 0] = x[:, 0] + season, x[:, 1] + season, y[:, 0] + season
    result = daskdep.cca(x, y, n_components=1, maps=True, n_bootstrap=50)
    assert result["x/cross_loadings"][1, 0] > 0.8
    assert result["x/q_value"][0, 0] < 0.05 < result["x/q_value"][1, 0]


@pytest.mark.parametrize("method", [daskdep.kernel_cca, daskdep.sparse_cca, daskdep.deca])
def test_covariates_remove_confounding(rng, method):
    x, y, keywords = make_study("confounder", rng)
    assert method(x, y, n_components=1)["p_value"][0] < 0.01
    result = method(x, y, n_components=1, **keywords)
    assert result["p_value"][0] > 0.01
    transformed = daskdep.transform(result, x=x, **keywords)
    np.testing.assert_allclose(transformed["x/scores"], result["x/scores"], atol=1e-8)


def test_deca_p_values_count_nonlinear_components(rng):
    x, y = rng.standard_normal((2, 300, 3))
    y[:, 0] = x[:, 1] ** 2 + y[:, 0] / 2
    p_values = daskdep.deca(x, y)["p_value"].values
    assert p_values[0] < 0.01 < p_values[1]


@pytest.mark.parametrize("n_permutations", [None, 500])
def test_gcca_p_values_count_shared_factors(rng, n_permutations):
    *views, _ = make_factor_views(rng, 200, (5, 4, 3))
    p_values = daskdep.gcca(views, n_permutations=n_permutations)["p_value"].values
    assert p_values[1] < 0.01 < p_values[2]


def test_permutation_test_agrees_with_wilks(rng):
    x, y = make_correlated_views(rng, 150, (4, 3), (0.6, 0.2))
    classical, permuted = daskdep.cca(x, y), daskdep.cca(x, y, n_permutations=5000)
    assert permuted.attrs["chosen"]["n_permutations"] >= 5000
    np.testing.assert_allclose(permuted["p_value"][:2], classical["p_value"][:2], atol=0.04)
