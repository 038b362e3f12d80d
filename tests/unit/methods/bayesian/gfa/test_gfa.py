"""Group factor analysis recovers planted structure, and predicts what is missing."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import daskdep
from tests.designs import make_study
from tests.helpers import assert_same_values, run_cli, write_zarr
from tests.unit.methods.bayesian.gfa.synthetic import (
    ACTIVITY,
    compute_coverage,
    draw_planted_data,
    get_activity,
    match_factors,
)

MISSING = {"missing_values": 0.1, "missing_views": 0.15}
MIXED = {"a": "gaussian", "b": "bernoulli", "c": "negative_binomial"}
ONE_SHARED = np.array([[1, 1, 0], [1, 0, 1]], bool)


@pytest.fixture(scope="module")
def planted():
    data = draw_planted_data(300, (80, 60, 50), **MISSING)
    return data, daskdep.gfa(data.views)


def assert_recovered(data, result, min_correlation, activity=ACTIVITY):
    assert result["factors"].shape == data.factors.shape
    _, matches, correlations = match_factors(data.factors, result["factors"].values)
    np.testing.assert_array_equal(get_activity(result, data.views)[:, matches], activity)
    assert correlations.mean() > min_correlation
    return matches


def test_planted_count_activity_and_variance_are_recovered(planted):
    data, result = planted
    matches = assert_recovered(data, result, 0.92)
    assert result["n_shared"] == 5
    assert result["converged"]
    assert (np.diff(result["elbo"]) >= 0).all()
    for name, loadings in data.loadings.items():
        expected = np.mean(loadings**2 / data.complete[name].var(axis=0)[:, None], axis=0)
        np.testing.assert_allclose(result[name]["variance_explained"][matches], expected, atol=0.03)
        assert result[name]["weight"] == 1


def test_loadings_are_sparse_and_in_input_units(planted):
    data, result = planted
    _, matches, _ = match_factors(data.factors, result["factors"].values)
    expected, inclusion = data.loadings["a"], result["a/inclusion_probability"].values[:, matches]
    assert np.abs(np.abs(result["a/loadings"].values[:, matches]) - np.abs(expected)).mean() < 0.03
    assert inclusion[expected == 0].mean() < 0.05
    assert inclusion[np.abs(expected) > 0.5].mean() > 0.97


def test_intervals_cover_missing_values_and_factors(planted):
    data, result = planted
    predicted = daskdep.predict(result, **data.views)
    assert all(0.87 < compute_coverage(data, predicted, name) < 0.93 for name in data.views)
    _, matches, _ = match_factors(data.factors, result["factors"].values)
    means, stds = (result[key].values[:, matches] for key in ("factors", "factors_std"))
    errors = means * np.sign(np.sum(means * data.factors, axis=0)) - data.factors
    assert 0.8 < np.mean(np.abs(errors) < 1.645 * stds) < 0.95


def test_transform_and_predict_take_any_subset_of_views(planted):
    data, result = planted
    absent = {name: np.full_like(data.views[name], np.nan) for name in "ac"}
    for operation in (daskdep.transform, daskdep.predict):
        assert_same_values(
            operation(result, b=data.views["b"]), operation(result, b=data.views["b"], **absent)
        )
    transformed = daskdep.transform(result, b=data.views["b"])
    is_inactive = ~result["b/active"].values
    assert (transformed["factors"][:, is_inactive] == 0).all()
    assert (transformed["factors_std"][:, is_inactive] == 1).all()


@pytest.mark.slow
def test_dense_loadings_in_small_views_are_recovered():
    data = draw_planted_data(500, (20, 15, 12), density=1, seed=13, **MISSING)
    assert_recovered(data, daskdep.gfa(data.views), 0.85)


def test_default_maximum_grows_with_the_spectrum():
    activity = np.tile(ACTIVITY, 3)
    data = draw_planted_data(300, (200, 150, 100), activity=activity)
    assert_recovered(data, daskdep.gfa(data.views), 0.95, activity)


def test_units_of_features_do_not_matter_without_scaling(planted):
    data = planted[0]
    views = {name: view * np.logspace(-2, 2, view.shape[1]) for name, view in data.views.items()}
    assert_recovered(data, daskdep.gfa(views, scale=False), 0.92)


def test_small_maximum_is_reported_and_its_factors_are_kept(planted):
    result = daskdep.gfa(planted[0].views, n_components=3)
    assert match_factors(planted[0].factors, result["factors"].values)[2].min() > 0.85
    assert "All 3 factors are active" in result.attrs["notes"][-1]


def test_likelihoods_are_chosen_from_the_values():
    data = draw_planted_data(300, (60, 80, 60), likelihoods=MIXED, signal=1.3, **MISSING)
    result = daskdep.gfa(data.views)
    assert result.attrs["chosen"]["likelihood"] == MIXED
    assert_recovered(data, result, 0.88)
    assert np.median(result["c/dispersion"]) == pytest.approx(5, rel=0.25)
    predicted = daskdep.predict(result, **data.views)
    assert 0.87 < compute_coverage(data, predicted, "c") < 0.95
    is_missing = np.isnan(data.views["b"])
    probabilities, outcomes = (
        predicted["b/predicted"].values[is_missing],
        data.complete["b"][is_missing],
    )
    for is_selected in (probabilities < 0.2, probabilities > 0.6):
        assert outcomes[is_selected].mean() == pytest.approx(
            probabilities[is_selected].mean(), abs=0.05
        )


def test_large_counts_are_fitted_on_a_logarithmic_scale():
    data = draw_planted_data(200, (60, 50), activity=ONE_SHARED, **MISSING)
    data.complete["b"] = np.random.default_rng(0).poisson(500 * np.exp(data.complete["b"] / 2))
    data.views["b"] = np.where(np.isnan(data.views["b"]), np.nan, data.complete["b"])
    result = daskdep.gfa(data.views)
    assert result.attrs["chosen"]["likelihood"]["b"] == "log1p_gaussian"
    assert_recovered(data, result, 0.88, ONE_SHARED)
    assert 0.87 < compute_coverage(data, daskdep.predict(result, **data.views), "b") < 0.93


def test_ratings_are_gaussian_and_a_missing_value_code_does_not_hide_counts():
    rng = np.random.default_rng(0)
    ratings, counts = rng.binomial(4, 0.6, (200, 5)), rng.poisson(3, (200, 5))
    counts[3, 0] = -999
    result = daskdep.gfa({"ratings": ratings, "counts": counts})
    assert result.attrs["chosen"]["likelihood"] == {
        "ratings": "gaussian",
        "counts": "negative_binomial",
    }


@pytest.mark.parametrize("likelihood", ["bernoulli", "negative_binomial", "log1p_gaussian"])
def test_likelihood_that_does_not_fit_the_values_is_rejected(planted, likelihood):
    with pytest.raises(daskdep.InputError, match=f'likelihood="{likelihood}" needs .* a has'):
        daskdep.gfa(planted[0].views, likelihood=likelihood)


def test_shuffled_view_shares_no_factor(planted):
    views = planted[0].views
    result = daskdep.gfa(views | {"b": np.random.default_rng(0).permutation(views["b"])})
    activity = get_activity(result, views)
    assert activity[1].sum() == 5
    assert not activity[[0, 2]][:, activity[1]].any()


def test_independent_views_with_correlated_noise_share_no_factor():
    rng, strengths = np.random.default_rng(0), np.arange(1, 61) ** -0.5
    x, y = (
        rng.normal(rng.normal(size=(100, 60)) * strengths @ rng.normal(size=(60, 400)))
        for _ in "xy"
    )
    result = daskdep.gfa(x, y, n_components=8)
    assert result["x/weight"] < 0.5
    assert result["n_shared"] == 0
    assert "share no factor" in result.attrs["notes"][0]


@pytest.mark.parametrize("side_input", ["covariates", "groups"])
@pytest.mark.parametrize("missing", [{}, MISSING], ids=["complete", "missing"])
def test_batch_effects_are_not_factors(side_input, missing):
    data = draw_planted_data(240, (40, 30), activity=ONE_SHARED, density=0.6, **missing)
    rng, batches = np.random.default_rng(1), np.arange(240) % 4
    effects = {
        name: rng.normal(0, 2, (4, view.shape[1]))[batches] for name, view in data.views.items()
    }
    views = {name: data.views[name] + effects[name] for name in effects}
    design = {side_input: np.array(list("pqrs"))[batches]}
    assert daskdep.gfa(views)["n_shared"] == 4
    result = daskdep.gfa(views, **design)
    assert_recovered(data, result, 0.9, ONE_SHARED)
    predicted = daskdep.predict(result, a=views["a"], **design)["b/predicted"].values
    assert (
        np.abs((predicted - data.complete["b"] - effects["b"])[batches == 0].mean(axis=0)).max()
        < 0.8
    )
    assert side_input in daskdep.transform(result, a=views["a"]).attrs["notes"][0]


def test_unrelated_time_series_share_no_factor():
    x, y, _ = make_study("trend", np.random.default_rng(0))
    assert daskdep.gfa(x, y, n_components=3, time_series=False)["n_shared"] > 0
    result = daskdep.gfa(x, y, n_components=3)
    assert result["n_shared"] == 0
    assert "beyond autocorrelation, seasons and trends: x; y" in result.attrs["notes"][0]


def test_one_group_per_sample_is_rejected(planted):
    with pytest.raises(daskdep.InputError, match="300 groups and 0 covariates leave no variation"):
        daskdep.gfa(planted[0].views, groups=np.arange(300))


def test_missing_view_is_predicted_from_components_beyond_the_factors():
    data = draw_planted_data(200, (300, 200, 200), **MISSING)
    result = daskdep.gfa(data.views, n_components=2)
    assert result.attrs["chosen"]["correlated_noise"]
    is_absent = np.isnan(data.views["a"]).all(axis=1)
    by_factors = (
        result["factors"].values @ result["a/loadings"].values.T + result["a/coefficients"].values.T
    )
    predicted = daskdep.predict(result, **data.views)["a/predicted"].values
    np.testing.assert_allclose(predicted[~is_absent], by_factors[~is_absent], atol=1e-9)
    errors = [
        np.mean((item - data.complete["a"])[is_absent] ** 2) for item in (predicted, by_factors)
    ]
    assert errors[0] < 0.9 * errors[1]
    without_a = daskdep.predict(result, c=data.views["c"], b=data.views["b"])["a/predicted"].values
    np.testing.assert_allclose(without_a[is_absent], predicted[is_absent], atol=1e-9)


def test_samples_of_any_view_get_factors():
    data = draw_planted_data(120, (30, 20), activity=ONE_SHARED, density=1)
    a, b = (pd.DataFrame(view, [f"s{row}" for row in range(120)]) for view in data.views.values())
    result = daskdep.gfa({"a": a[:90], "b": b[30:]})
    assert list(result["sample"].values) == list(a.index)
    assert abs(np.corrcoef(result["factors"][:, 0], data.factors[:, 0])[0, 1]) > 0.95


def test_noise_gives_no_factor_and_a_usable_stored_result(tmp_path):
    x, y = np.random.default_rng(0).normal(3, 2, (2, 100, 10))
    inputs = [write_zarr(tmp_path / f"{name}.zarr", view) for name, view in (("x", x), ("y", y))]
    run_cli("run", "gfa", *inputs, "--out", tmp_path / "out.zarr")
    assert xr.open_datatree(tmp_path / "out.zarr")["factors"].shape == (100, 0)
    predicted = daskdep.predict(tmp_path / "out.zarr", x=x)["y/predicted"]
    np.testing.assert_allclose(predicted[0], y.mean(axis=0))


@pytest.mark.parametrize(
    "likelihood",
    [
        "log1p_gaussian",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gaussian", "negative_binomial")),
    ],
)
def test_sparse_blocks_match_dense_blocks(likelihood, configure):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(450, 2))
    views = [
        rng.poisson(np.exp(factors @ rng.normal(0, 0.6, (2, size)) - 2.2)) for size in (70, 50)
    ]
    options = {"likelihood": likelihood, "n_components": 3}
    expected = daskdep.gfa(views, **options)
    configure({"max-block-rows": 150})
    assert_same_values(daskdep.gfa(list(map(sparse.csr_array, views)), **options), expected, 1e-6)
    assert expected["n_shared"] >= 2


def test_missing_values_in_some_blocks_match_one_block(configure):
    views = draw_planted_data(120, (30, 20), activity=ONE_SHARED, density=1).views
    views["a"][3, 4] = views["b"][:45] = np.nan
    expected = daskdep.gfa(views, n_components=4)
    configure({"max-block-rows": 40})
    assert_same_values(daskdep.gfa(views, n_components=4), expected, 1e-6)
