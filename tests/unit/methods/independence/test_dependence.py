from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats
from sklearn.metrics import mutual_info_score

import daskdep
from daskdep.methods.independence._design_rows import compute_design_p_values
from daskdep.methods.independence._pairwise.design_test import compute_pair_p_values
from daskdep.methods.independence._pairwise.evaluation import PairwiseEvaluator, SizeLimits
from daskdep.methods.independence.dependence import make_measure
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import InputOptions, ViewSpec, open_views
from tests.time_series import add_dates, make_autoregressive
from tests.unit.methods.independence.reference import compute_biased_hsic, compute_median_gram

MEASURES = ["pearson", "spearman", "kendall", "mutual_information", "bayes_factor", "hsic"]
STREAMING_LIMITS = SizeLimits(loaded_values=4000, reference_rows=2000)


def make_mixed_views(n_samples):
    """Return continuous, tied and binary features, of which some pairs are dependent."""
    x, noise = np.random.default_rng(0).standard_normal((2, n_samples, 3))
    y = np.column_stack([x[:, 0] + noise[:, 0], (x[:, 1] ** 2 + noise[:, 1]).round()])
    return np.column_stack([x[:, 0], x[:, 1].round(1), x[:, 2] > 1]), y


def map_pairs(function, x, y):
    return np.array([[function(first, second) for second in y.T] for first in x.T])


def evaluate_with_limits(x, y, name, limits, *, is_streamed, n_bins=16):
    views = {ViewSpec(name, allows_missing_values=True): v for name, v in {"x": x, "y": y}.items()}
    data = open_views(views, InputOptions(missing="pairwise")).scan()
    measure = make_measure(name, len(x), n_bins, 1.0, is_streamed=is_streamed)
    evaluator = PairwiseEvaluator(data, measure, limits)
    result = evaluator.evaluate_pairs()
    if not data.is_time_series:
        return result
    scheme, test_rows = (
        ResamplingScheme.from_dataset(data),
        partial(compute_pair_p_values, evaluator),
    )
    return result._replace(
        p_value=compute_design_p_values(
            data, scheme, test_rows, limits.reference_rows, is_signed=measure.is_monotonic
        )
    )


@pytest.mark.parametrize(
    ("measure", "scipy_test"),
    [("pearson", stats.pearsonr), ("spearman", stats.spearmanr), ("kendall", stats.kendalltau)],
)
def test_correlations_match_scipy(measure, scipy_test):
    x, y = make_mixed_views(150)
    result = daskdep.dependence(x, y, measure=measure)
    statistics, p_values = np.moveaxis(map_pairs(scipy_test, x, y), 2, 0)
    np.testing.assert_allclose(result["statistic"], statistics, rtol=1e-9)
    np.testing.assert_allclose(result["p_value"], p_values, rtol=1e-7)
    ranks = stats.rankdata(p_values, axis=None).reshape(3, 2)
    q_values = [[(p_values * 6 / ranks)[ranks >= rank].min() for rank in row] for row in ranks]
    np.testing.assert_allclose(result["q_value"], q_values, rtol=1e-7)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("sign", [1, -1])
def test_coincidence_of_rare_events_has_fishers_p_value(measure, sign):
    x, y = np.zeros((2, 410))
    x[:6], y[5:11], y[400:] = 1, sign, np.nan
    expected = stats.fisher_exact([[1, 5], [5, 389]], "greater").pvalue
    assert daskdep.dependence(x, y, measure=measure)["p_value"] == pytest.approx(expected)


def test_contingency_measures_match_formulas():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(120)
    y = np.where(x**2 + rng.standard_normal(120) > 1, "tail", rng.choice(["a", "b"], 120))
    bins = pd.qcut(x, 4, labels=False)
    table = pd.crosstab(bins, y).to_numpy()

    def compute_log_beta(parameters):
        return special.gammaln(parameters).sum() - special.gammaln(parameters.sum())

    joint, first, second = (
        compute_log_beta(counts + 0.5) - compute_log_beta(np.full(counts.shape, 0.5))
        for counts in (table, table.sum(axis=0), table.sum(axis=1))
    )
    information = daskdep.dependence(x, y, measure="mutual_information", n_bins=4)
    assert information["statistic"] == pytest.approx(mutual_info_score(bins, y))
    bayes_factor = daskdep.dependence(x, y, measure="bayes_factor", n_bins=4, prior=0.5)
    assert bayes_factor["statistic"] == pytest.approx(joint - first - second)


def test_pairwise_hsic_matches_formula_and_hsic_test():
    x, y = make_mixed_views(200)
    result = daskdep.dependence(x, y, measure="hsic")
    expected = map_pairs(lambda *pair: compute_biased_hsic(*map(compute_median_gram, pair)), x, y)
    np.testing.assert_allclose(result["statistic"], expected, rtol=1e-3)
    p_values = map_pairs(lambda *pair: float(daskdep.hsic(*pair, null="spectral")["p_value"]), x, y)
    np.testing.assert_allclose(np.log(result["p_value"]), np.log(p_values), rtol=0.1, atol=0.02)
    labels = y[:, 1].astype(str)
    by_class = daskdep.dependence(x, labels, measure="hsic")["statistic"][1]
    assert by_class == pytest.approx(float(daskdep.hsic(x[:, 1], labels)["statistic"]), rel=1e-3)


@pytest.mark.parametrize("measure", MEASURES)
def test_result_is_invariant_to_column_groups_and_tiles(measure):
    x, y = map(add_dates, make_mixed_views(100))
    expected = daskdep.dependence(x, y, measure=measure, n_bins=3)
    limits = SizeLimits(loaded_values=200, tile_features=1)
    result = evaluate_with_limits(x, y, measure, limits, is_streamed=False, n_bins=3)
    np.testing.assert_allclose(result.statistic, expected["statistic"], rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(result.p_value, expected["p_value"], rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("measure", MEASURES)
def test_streamed_columns_match_loaded_columns(measure):
    x, y = make_mixed_views(6000)
    expected = daskdep.dependence(x, y, measure=measure)
    result = evaluate_with_limits(x, y, measure, STREAMING_LIMITS, is_streamed=True)
    tolerance = {"bayes_factor": 0.1, "mutual_information": 0.03, "hsic": 0.03}.get(measure, 0.002)
    scale = float(np.abs(expected["statistic"]).max())
    np.testing.assert_allclose(result.statistic, expected["statistic"], atol=tolerance * scale)
    np.testing.assert_array_equal(result.p_value < 1e-4, expected["p_value"] < 1e-4)


def test_large_input_is_streamed():
    x = np.random.default_rng(0).random((60_000, 140), np.float32)
    result = daskdep.dependence(x, x[:, 3])
    assert result.attrs["chosen"]["streamed"]
    assert result["statistic"][3] == pytest.approx(1)


@pytest.mark.parametrize("coefficient", [pytest.param(0.5, marks=pytest.mark.slow), 0.99])
def test_streamed_series_are_corrected_for_short_and_long_lags(coefficient):
    series = make_autoregressive(np.random.default_rng(0), (30_000, 2, 12), coefficient)
    x, y = map(add_dates, series.swapaxes(0, 1))
    result = evaluate_with_limits(x, y, "pearson", STREAMING_LIMITS, is_streamed=True)
    assert stats.kstest(result.p_value.ravel(), "uniform").pvalue > 0.01


def test_result_keeps_feature_dimensions_and_labels():
    rng = np.random.default_rng(0)
    field = xr.DataArray(
        rng.standard_normal((60, 3, 4)), dims=("sample", "lat", "lon"), coords={"lat": [5, 0, -5]}
    )
    field[:, 0, 0], field[:, 0, 1] = np.nan, 1.0
    table = pd.DataFrame({"copy": field[:, 2, 3].values, "noise": rng.standard_normal(60)})
    statistic = daskdep.dependence(field, table)["statistic"]
    assert statistic.dims[:2] == ("lat", "lon")
    assert statistic.sel(lat=-5, lon=3).loc["copy"] == pytest.approx(1)
    assert np.isnan(statistic[0, :2]).all()
    correlations = daskdep.dependence(table, table)["statistic"]
    np.testing.assert_allclose(correlations, table.corr())
    assert correlations.loc["copy", "copy"] == pytest.approx(1)
