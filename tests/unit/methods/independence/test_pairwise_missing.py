"""`dependence` on each pair's complete rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import daskdep
from daskdep.stats.resampling import SERIAL_NOTE
from tests.designs import make_study, remove_values
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.independence.test_dependence import (
    MEASURES,
    STREAMING_LIMITS,
    evaluate_with_limits,
    make_mixed_views,
    map_pairs,
)


def make_incomplete_views(n_samples):
    rng = np.random.default_rng(1)
    x, y = (remove_values(view, rng, 0.2) for view in make_mixed_views(n_samples))
    y[x[:, 0] > 1, 0] = np.inf
    return x, y


def measure_complete_rows(x, y, **options):
    is_complete = np.isfinite(x + y)
    result = daskdep.dependence(x[is_complete], y[is_complete], **options)
    return result["statistic"].item(), result["p_value"].item(), is_complete.sum()


@pytest.mark.parametrize("measure", ["pearson", "spearman", "kendall"])
def test_correlations_match_pandas(measure):
    x, y = make_incomplete_views(120)
    expected = pd.DataFrame(np.hstack([x, y])).corr(measure).to_numpy()[:3, 3:]
    assert_allclose(daskdep.dependence(x, y, measure=measure)["statistic"], expected, rtol=1e-9)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("complete_view", [None, 0, 1])
def test_result_is_that_of_the_complete_rows(measure, complete_view):
    """The values are discrete, so that bins and bandwidths do not depend on the rows."""
    rng = np.random.default_rng(0)
    views = [(view > 0.3) + (view > 1.0) * 1.0 for view in make_mixed_views(300)]
    x, y = (v if i == complete_view else remove_values(v, rng, 0.2) for i, v in enumerate(views))
    result = daskdep.dependence(x, y, measure=measure)
    expected = map_pairs(lambda *pair: measure_complete_rows(*pair, measure=measure), x, y)
    assert_allclose(result["statistic"], expected[..., 0], rtol=1e-6)
    tolerance = 0.01 if measure == "hsic" else 1e-6
    assert_allclose(np.log(result["p_value"]), np.log(expected[..., 1]), tolerance, tolerance)
    assert_array_equal(result["n_complete"], expected[..., 2])


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("side_input", [None, "covariates", "groups"])
def test_pair_without_common_rows_is_nan(measure, side_input):
    x, y = np.random.default_rng(0).standard_normal((2, 80, 3))
    x[:40, 0] = y[40:, 0] = x[2:, 1] = np.nan
    options = {side_input: np.arange(80) % 8} if side_input else {}
    result = daskdep.dependence(x, y, measure=measure, **options)
    assert result["n_complete"].values[:, 0].tolist() == [0, 2, 40]
    assert np.isnan(result["statistic"][0, 0])
    assert np.isnan(result["p_value"][0, 0])
    assert np.isfinite(result["q_value"][2]).all()
    assert any("p-values are NaN" in note for note in result.attrs["notes"])


@pytest.mark.parametrize("measure", ["pearson", "spearman", "kendall"])
def test_feature_that_is_constant_in_the_common_rows_is_nan(measure):
    x, y = np.random.default_rng(0).standard_normal((2, 40, 2))
    x[:20, 0], y[20:, 0] = 0.1, np.nan
    statistic = daskdep.dependence(x, y, measure=measure)["statistic"]
    assert np.argwhere(np.isnan(statistic.values)).tolist() == [[0, 0]]


@pytest.mark.parametrize("measure", [name for name in MEASURES if name != "bayes_factor"])
def test_streamed_columns_match_loaded_columns(measure):
    x, y = make_incomplete_views(6000)
    expected = daskdep.dependence(x, y, measure=measure)
    result = evaluate_with_limits(x, y, measure, STREAMING_LIMITS, is_streamed=True)
    tolerance = {"mutual_information": 0.04, "hsic": 0.04}.get(measure, 0.01)
    scale = float(np.abs(expected["statistic"]).max())
    assert_allclose(result.statistic, expected["statistic"], atol=tolerance * scale)
    assert_array_equal(result.counts, expected["n_complete"])


def test_result_does_not_depend_on_chunks(tmp_path, configure):
    x, y = make_mixed_views(200)
    x[150:160, 0] = y[:5, 1] = np.nan
    expected = daskdep.dependence(x, y)
    configure({"max-block-rows": 40})
    assert_same_values(daskdep.dependence(write_zarr(tmp_path / "x", x, (40, 3)), y), expected)
    streamed = evaluate_with_limits(x, y, "pearson", STREAMING_LIMITS, is_streamed=True)
    assert_allclose(streamed.p_value, expected["p_value"])


@pytest.mark.parametrize("measure", ["pearson", "mutual_information", "hsic"])
@pytest.mark.parametrize("options", [{}, {"groups": np.arange(200) % 10}])
def test_missing_class_labels(measure, options):
    x = np.random.default_rng(0).standard_normal((200, 2))
    labels = pd.Series(np.where(x[:, 0] > 0, "a", "b")).mask(np.arange(200) % 7 == 0)
    x[::7, 1] += 5
    x[1, 0] = np.nan
    result = daskdep.dependence(x, labels, measure=measure, **options)
    assert (result["p_value"][0] < 1e-6).all()
    assert (result["p_value"][1] > 0.01).all()
    assert np.unique(result["n_complete"]).tolist() == [170, 171]


def test_serial_correlation_is_detected_without_a_complete_row():
    rng = np.random.default_rng(0)
    views = make_study("undated_ar", rng, feature_counts=(60, 60))[:2]
    result = daskdep.dependence(*(remove_values(view, rng, 0.2) for view in views))
    assert SERIAL_NOTE in result.attrs["notes"]


def test_complete_data_has_no_counts():
    assert "n_complete" not in daskdep.dependence(*make_mixed_views(30))
