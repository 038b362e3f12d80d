"""A sentinel value such as 9999 in one feature does not mask the dependence on that feature."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import daskdep
from daskdep.registry import load_all_methods
from daskdep_workers.kernels.seeding import draw_subsample

OUTLIER_ROW = 5


@pytest.fixture(params=[(300, 9999), (300, 9.97e36), (6000, -1e20)], ids=str)
def views(request):
    """y[:, 0] depends on the square of x[:, 0], which holds the outlier."""
    n_samples, outlier = request.param
    x, y = np.random.default_rng(0).standard_normal((2, n_samples, 3))
    y[:, 0] = x[:, 0] ** 2 + y[:, 0] / 2
    x[OUTLIER_ROW, 0] = outlier
    return x, y


def test_hsic_detects_dependence_and_reports_outlier(views):
    result = daskdep.hsic(*views)
    assert result["p_value"] < 1e-3
    assert "outlier" in " ".join(result.attrs["notes"])
    transformed = daskdep.transform(result, x=views[0], y=views[1])
    assert float(transformed["statistic"]) == pytest.approx(float(result["statistic"]))


def test_kept_outlier_is_part_of_the_standard_deviation():
    x, y = np.random.default_rng(0).standard_normal((2, 200, 3))
    x[OUTLIER_ROW, 0] = 9999
    standardized = [(view - view.mean(axis=0)) / view.std(axis=0, ddof=1) for view in (x, y)]
    expected = daskdep.hsic(*standardized, bandwidth=1, scale=False, outliers="keep")["statistic"]
    result = daskdep.hsic(x, y, bandwidth=1, outliers="keep")
    assert float(result["statistic"]) == pytest.approx(float(expected))


def test_kernel_cca_recovers_correlation(views):
    assert daskdep.kernel_cca(*views, n_components=1)["heldout_correlation"][0] > 0.75


def test_deca_recovers_loadings(views):
    result = daskdep.deca(*views, n_components=1)
    assert abs(result["x/loadings"][0, 0]) > 0.98
    assert np.allclose(daskdep.transform(result, x=views[0])["x/scores"], result["x/scores"])


def test_select_features_selects_the_feature_with_the_outlier(views):
    result = daskdep.select_features(views[0], views[1][:, 0])
    assert result["x/selected"].values.tolist() == [True, False, False]
    assert np.allclose(daskdep.transform(result, x=views[0])["x/columns"], views[0][:, :1])


def test_dependence_detects_pair_and_preserves_ranks(views):
    x, y = views
    assert daskdep.dependence(x, y, measure="hsic")["p_value"][0, 0] < 1e-6
    rank_correlations = daskdep.dependence(x, y, measure="spearman")["statistic"]
    assert np.allclose(rank_correlations, spearmanr(x, y).statistic[:3, 3:])


def test_hsic_clustering_and_extract_features_recover_groups(views):
    x, groups = views[0][:, :2], np.arange(len(views[0])) % 2
    x[:, 0] += 8 * groups
    labels = daskdep.hsic_clustering(x, n_clusters=2)["labels"].values
    feature = daskdep.extract_features(x, groups)["embedding"].values[:, 0]
    assert adjusted_rand_score(groups, labels) > 0.95
    assert abs(np.corrcoef(feature, groups)[0, 1]) > 0.95


def test_outlier_outside_the_subsample_is_clipped():
    x, y = np.random.default_rng(0).standard_normal((2, 50_000, 3))
    y[:, 0] = x[:, 0] ** 2 + y[:, 0] / 2
    x[np.setdiff1d(np.arange(50), draw_subsample(50_000, 4096, 0))[0], 0] = 999
    assert daskdep.deca(x, y, n_components=1)["mutual_information"] > 0.6


def test_bimodal_feature_is_not_clipped():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 1000, 2))
    x[:, 0] = np.where(rng.random(1000) < 0.05, 10 + 3 * x[:, 0], x[:, 0] / 100)
    y[:, 0] = x[:, 0] + y[:, 0] / 2
    result = daskdep.deca(x, y, n_components=1)
    assert float(result["x/scores"].std(ddof=1)) == pytest.approx(1)
    assert not daskdep.hsic(x, y).attrs["notes"]


def test_precomputed_kernel_is_not_clipped():
    x, y = np.random.default_rng(0).standard_normal((2, 60, 3))
    x[OUTLIER_ROW] = 9999
    result = daskdep.hsic(x @ x.T, y, kernel=["precomputed", "linear"])
    assert "fence_upper" not in result["x"]


def test_row_of_missing_value_codes_does_not_create_a_correlation():
    x, y = np.random.default_rng(0).standard_normal((2, 240, 4))
    x[OUTLIER_ROW] = y[OUTLIER_ROW] = -999
    assert daskdep.cca(x, y)["correlation"][0] < 0.35
    assert daskdep.cca(x, y, outliers="keep")["correlation"][0] > 0.99
    expected = daskdep.cca(*(np.delete(view, OUTLIER_ROW, 0) for view in (x, y)))["correlation"]
    np.testing.assert_allclose(daskdep.cca(x, y, outliers="missing")["correlation"], expected)


def test_codes_in_the_same_rows_of_wide_views_are_not_significant():
    x, y = np.random.default_rng(0).standard_normal((2, 240, 20))
    x[:5] = y[:5] = -999
    assert daskdep.cca(x, y)["p_value"][0] > 0.05


@pytest.mark.parametrize("method", load_all_methods().values(), ids=load_all_methods())
def test_every_method_applies_the_outlier_rule(method):
    views, parameters, _ = method.example(np.random.default_rng(0))
    name = next(iter(views))
    if not method.get_view_spec(name).is_standardized:
        pytest.skip("The rule does not apply to count matrices.")
    views[name] = views[name].astype(float)
    views[name][OUTLIER_ROW, 0] = -1e20
    with pytest.raises(daskdep.InputError, match=r"-1e\+20 at sample 5, feature 0"):
        method(**method.group_by_input(views), **parameters, outliers="error")
