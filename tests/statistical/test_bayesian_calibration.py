"""The posterior of `bayesian_cca` against reference samplers, null data and held-out data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

import daskdep
from daskdep.methods.bayesian._chains import SamplingSchedule, sample_until_converged
from daskdep.methods.bayesian._models import build_model
from daskdep.methods.bayesian._posterior import compute_diagnostics
from daskdep.methods.bayesian._statistics import compute_statistics
from tests.unit.methods.bayesian.reference_samplers import sample_full_noise, sample_low_rank_noise
from tests.unit.methods.bayesian.synthetic import (
    SHORT_CHAIN,
    CanonicalModel,
    FactorModel,
    mask_views,
    score_held_out,
)


def assert_same_posterior(draws, reference):
    """Assert that the quartiles agree within Monte Carlo error. Axes: chain, draw, component."""
    standard_error = np.sqrt(
        0.25 / compute_diagnostics(draws).ess + 0.25 / compute_diagnostics(reference).ess
    )
    assert (standard_error < 0.07).all()
    for level in 0.25, 0.5, 0.75:
        fraction_below = (reference < np.quantile(draws, level, axis=(0, 1))).mean(axis=(0, 1))
        assert (np.abs(fraction_below - level) < 3.5 * standard_error).all()


def read_statistics(x, y, **parameters):
    return compute_statistics(daskdep.bayesian_cca.bind(x, y, **parameters).open())


@pytest.mark.slow
@pytest.mark.parametrize("n_unpaired", [0, 10])
def test_full_noise_posterior_matches_reference_sampler(n_unpaired):
    rng = np.random.default_rng(1)
    model = CanonicalModel(rng, (3, 2), (0.7, 0.3), condition_number=5)
    x, y = mask_views(*model.draw_views(80), n_unpaired)
    result = daskdep.bayesian_cca(x, y, join="outer", n_chains=1, n_draws=1500, max_iter=1)
    prior = build_model(read_statistics(x, y, join="outer"), 2, "full", None).sampler.prior
    reference = sample_full_noise([x, y], 2, prior, 4000, rng)
    assert_same_posterior(result["posterior/correlation"].values, reference[None, 200:])


@pytest.mark.slow
def test_low_rank_noise_posterior_matches_reference_sampler():
    rng = np.random.default_rng(2)
    x, y = mask_views(*FactorModel(rng, (20, 6), 1, 1, noise_std=1.5).draw_views(16), 2)
    x, y = x - np.nanmean(x, axis=0), y - np.nanmean(y, axis=0)
    options = {"join": "outer", "scale": False}
    result = daskdep.bayesian_cca(
        x, y, n_components=1, n_factors=3, n_chains=1, n_draws=2500, max_iter=1, **options
    )
    prior = build_model(read_statistics(x, y, **options), 1, "low_rank", 3).sampler.prior
    reference = sample_low_rank_noise([x, y], 3, prior, 10_000, rng)
    assert_same_posterior(result["posterior/correlation"].values, reference[None, 500:, :1])


@pytest.mark.slow
def test_posterior_is_the_same_without_explicit_noise_draws():
    true_model = CanonicalModel(np.random.default_rng(3), (12, 9), (0.8, 0.5), condition_number=5)
    model = build_model(read_statistics(*true_model.draw_views(300)), 2, "full", None)
    schedule = SamplingSchedule(2, range(-150, 1200))
    explicit, implicit = (
        sample_until_converged(sampler, schedule, n_chains=1, max_sweeps=1, threshold=0, seed=0)
        for sampler in (model.sampler, replace(model.sampler, max_explicit_noise_rank=0))
    )
    assert_same_posterior(implicit.correlation, explicit.correlation)
    actual, expected = (model.compute_predictive(run.chains) for run in (implicit, explicit))
    np.testing.assert_allclose(
        actual.compute_canonical_pairs(2)[0], expected.compute_canonical_pairs(2)[0], atol=0.01
    )
    np.testing.assert_allclose(
        actual.compute_feature_variances(0), expected.compute_feature_variances(0), rtol=0.02
    )


@pytest.mark.parametrize(
    ("n_samples", "feature_counts"), [(2000, (10, 10)), (30, (10, 10)), (40, (100, 150))]
)
def test_independent_views_have_no_shared_component(n_samples, feature_counts):
    x, y = CanonicalModel(np.random.default_rng(3), feature_counts, ()).draw_views(n_samples)
    assert daskdep.bayesian_cca(x, y, **SHORT_CHAIN)["n_shared"] == 0


def test_independent_time_series_have_no_shared_component():
    innovations = np.random.default_rng(4).standard_normal((2, 1500, 4))
    x, y = (
        xr.DataArray(values, dims=("time", "feature"))
        for values in lfilter([1], [1, -0.95], innovations, axis=1)
    )
    result = daskdep.bayesian_cca(x, y, **SHORT_CHAIN)
    assert result["n_shared"] == 0
    assert result.attrs["chosen"]["effective_samples"] == pytest.approx(1500 * 0.0512, rel=0.3)
    assert daskdep.bayesian_cca(x, y, time_series=False, **SHORT_CHAIN)["n_shared"] > 0


def test_independent_sparse_views_rarely_have_shared_component():
    rng = np.random.default_rng(0)
    datasets = [(rng.random((2, 200, 15)) < 0.02).astype(float) for _ in range(8)]
    results = [
        daskdep.bayesian_cca(x, y, **SHORT_CHAIN | {"n_warmup": 20, "n_draws": 20})
        for x, y in datasets
    ]
    assert sum(result["n_shared"] > 0 for result in results) <= 1


def test_wide_views_select_low_rank_noise_and_have_calibrated_predictions():
    model = FactorModel(np.random.default_rng(7), (300, 200), n_shared=3, n_specific=3, noise_std=2)
    result = daskdep.bayesian_cca(*model.draw_views(60), **SHORT_CHAIN)
    assert result.attrs["chosen"]["noise"] == "low_rank"
    assert result["n_shared"] == 3
    x, y = model.draw_views(500)
    prediction = daskdep.predict(result, x=x)["y"]
    lower, upper = prediction["predicted_lower"].values, prediction["predicted_upper"].values
    assert ((lower < y) & (y < upper)).mean() == pytest.approx(0.9, abs=0.03)
    assert np.mean((prediction["predicted"].values - y) ** 2) < 1.15 * (3 + 2**2)


def test_small_samples_generalize_better_than_maximum_likelihood():
    improvements = []
    for seed in range(6):
        model = FactorModel(np.random.default_rng(seed))
        train, test = model.draw_views(30), model.draw_views(1000)
        bayesian = score_held_out(daskdep.bayesian_cca(*train, **SHORT_CHAIN), *test)
        maximum_likelihood = score_held_out(daskdep.probabilistic_cca(*train), *test)
        improvements.append(np.subtract(bayesian, maximum_likelihood))
    assert (np.mean(improvements, axis=0) > [0.05, 5]).all()


@pytest.mark.slow
def test_breast_tcga_prediction_error_is_below_ccagfa(shared_data):
    x, y, test_x, test_y = (
        pd.read_csv(shared_data / "breast_tcga" / f"{split}_{view}.csv.gz", index_col=0)
        for split in ("train", "test")
        for view in ("mrna", "mirna")
    )
    predicted = daskdep.predict(daskdep.bayesian_cca(x, y), x=test_x)["y/predicted"].values
    assert (((test_y - predicted) / y.std()) ** 2).to_numpy().mean() < 0.99
