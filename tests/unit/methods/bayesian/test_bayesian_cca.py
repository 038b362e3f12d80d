import numpy as np
import pytest
import xarray as xr

import daskdep
from daskdep_workers.monitor import use_monitor
from tests.helpers import Interrupted, InterruptingMonitor, assert_same_values, make_labeled_array
from tests.unit.methods.bayesian.synthetic import (
    SHORT_CHAIN,
    CanonicalModel,
    FactorModel,
    mask_views,
)


@pytest.fixture(scope="module")
def true_model():
    return CanonicalModel(np.random.default_rng(0), correlations=(0.9, 0.6, 0.3))


@pytest.fixture(scope="module")
def default_result(true_model):
    return daskdep.bayesian_cca(*true_model.draw_views(2000))


def test_defaults_recover_three_components_and_converge(default_result):
    result = default_result
    assert result["n_shared"] == 3
    assert result["converged"]
    assert (result["r_hat"][:3] <= 1.01).all()
    assert (result["ess"][:3] >= 400).all()
    np.testing.assert_allclose(result["correlation"][:3], [0.9, 0.6, 0.3], atol=0.05)
    counts = (result["posterior/correlation"] > result["threshold"]).sum("component")
    np.testing.assert_array_equal(counts, result["posterior/n_shared"])


@pytest.mark.parametrize(("index", "view"), list(enumerate("xy")))
def test_weight_draws_are_aligned_and_near_true_weights(true_model, default_result, index, view):
    draws, estimate, lower, upper = (
        default_result[f"{view}/{name}"].values[..., :3]
        for name in ("weight_draws", "weights", "weights_lower", "weights_upper")
    )
    mixing = true_model.mixing_matrices[index]
    assert ((mixing @ draws * (mixing @ estimate)).sum(axis=2) > 0.7).all()
    expected = true_model.weights[index] * np.sign((mixing @ estimate).diagonal())
    assert (np.abs(expected - (lower + upper) / 2) < 1.2 * (upper - lower)).all()


def test_diagnostics_match_arviz(default_result):
    import arviz

    result = default_result
    np.testing.assert_allclose(arviz.rhat(result)["correlation"], result["r_hat"], rtol=1e-4)
    np.testing.assert_allclose(arviz.ess(result)["correlation"], result["ess"], rtol=0.01)


def test_threshold_for_gaussian_views_is_analytic():
    x, y = np.random.default_rng(0).standard_normal((2, 400, 4))
    threshold = daskdep.bayesian_cca(x, y, **SHORT_CHAIN)["threshold"]
    assert threshold == pytest.approx(np.tanh(3.5 / 20))


def test_draws_are_invariant_to_feature_units():
    x, y = CanonicalModel(np.random.default_rng(5), (4, 3), condition_number=10).draw_views(200)
    rescaled = daskdep.bayesian_cca(x * [1e4, 1, 1e-9, 3] + [0, 1e6, 0, 0], y, **SHORT_CHAIN)
    expected = daskdep.bayesian_cca(x, y, **SHORT_CHAIN)
    np.testing.assert_allclose(
        rescaled["posterior/correlation"], expected["posterior/correlation"], atol=1e-6
    )


@pytest.mark.parametrize("n_samples", [3, 6, 7, 8, 30])
def test_outputs_are_finite_with_duplicate_features_and_few_samples(n_samples):
    model = CanonicalModel(np.random.default_rng(n_samples), (3, 3), condition_number=3)
    x, y = model.draw_views(n_samples)
    result = daskdep.bayesian_cca(x[:, [0, 1, 2, 0]], y, **SHORT_CHAIN)
    for path in "correlation", "x/weights", "x/weights_lower", "log_density", "y/specific_scores":
        assert np.isfinite(result[path]).all()


def test_identical_views_have_unit_correlations():
    x = np.random.default_rng(6).standard_normal((30, 3))
    result = daskdep.bayesian_cca(x, x, **SHORT_CHAIN)
    np.testing.assert_allclose(result["correlation"], 1, atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"noise": "full"}, "cannot be estimated from 20 paired samples"),
        ({"n_components": 3, "n_factors": 2}, "n_factors=2 must be at least n_components=3"),
    ],
)
def test_infeasible_noise_model_raises(parameters, message):
    x, y = np.random.default_rng(7).standard_normal((2, 20, 30))
    with pytest.raises(daskdep.InputError, match=message):
        daskdep.bayesian_cca(x, y, **parameters)


def test_outer_join_uses_and_scores_unpaired_samples():
    model = CanonicalModel(np.random.default_rng(8), (3, 2), (0.9,), condition_number=1)
    x, y = model.draw_views(600)
    # y is missing in the samples with the lowest predicted y, which biases its sample mean.
    paired = np.argsort(x @ np.linalg.lstsq(x, y[:, 0])[0])[150:]
    labels = np.array([f"s{index}" for index in range(600)])
    views = make_labeled_array(x, labels), make_labeled_array(y[paired], labels[paired])
    result = daskdep.bayesian_cca(*views, join="outer", **SHORT_CHAIN)
    assert result.attrs["n_samples"] == 600
    np.testing.assert_allclose(result["y/centre"], y.mean(axis=0), atol=0.1)
    assert np.abs(result["y/mean"] - y.mean(axis=0)).max() > 0.2
    is_unpaired = np.isnan(result["y/scores"].values[:, 0])
    assert is_unpaired.sum() == 150
    np.testing.assert_allclose(result["latent"][is_unpaired], result["x/latent"][is_unpaired])
    transformed = daskdep.transform(result, x=views[0], y=views[1])
    np.testing.assert_allclose(transformed["latent"], result["latent"])
    assert daskdep.bayesian_cca(*mask_views(x, y, 50), **SHORT_CHAIN).attrs["n_samples"] == 500


def test_chains_are_extended_until_convergence_or_max_iter():
    x, y = CanonicalModel(np.random.default_rng(9), (2, 2), (0.8, 0.5)).draw_views(500)
    extended = daskdep.bayesian_cca(x, y, n_draws=40)
    assert extended["converged"]
    assert extended["posterior"].sizes["draw"] > 40
    capped = daskdep.bayesian_cca(x, y, n_warmup=20, n_draws=20, max_iter=100)
    assert not capped["converged"]
    assert capped.attrs["chosen"]["n_sweeps"] == 100


@pytest.mark.parametrize("noise", ["full", "low_rank"])
def test_resumed_fit_matches_uninterrupted_fit(noise, tmp_path):
    x, y = FactorModel(np.random.default_rng(10), (4, 3)).draw_views(100)
    parameters = {"noise": noise, "n_chains": 2, "n_warmup": 10, "n_draws": 10, "max_iter": 90}
    with use_monitor(uninterrupted := InterruptingMonitor(tmp_path / "uninterrupted")):
        expected = daskdep.bayesian_cca(x, y, **parameters)
    with pytest.raises(Interrupted), use_monitor(InterruptingMonitor(tmp_path, after=3)):
        daskdep.bayesian_cca(x, y, **parameters)
    with use_monitor(resumed := InterruptingMonitor(tmp_path)):
        result = daskdep.bayesian_cca(x, y, **parameters)
    assert resumed.saves <= uninterrupted.saves - 3
    xr.testing.assert_identical(result["posterior"], expected["posterior"])
    assert_same_values(result, expected, 1e-9)
