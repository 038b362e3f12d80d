"""The outlier rule, in the scans by rows and by columns, and in `transform`."""

import numpy as np
import pytest

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep.views import outliers as outliers_module
from daskdep.views.column_dataset import scan_by_columns

SHAPE = (600, 6)
DISTRIBUTIONS = {
    "gaussian": lambda rng: rng.normal(50, 10, SHAPE),
    "counts": lambda rng: rng.poisson(5, SHAPE),
    "sparse_counts": lambda rng: rng.poisson(0.05, SHAPE),
    "log_normal": lambda rng: rng.lognormal(size=SHAPE),
    "t3": lambda rng: rng.standard_t(3, SHAPE),
    "indicators": lambda rng: rng.random(SHAPE) < 0.02,
    "sparse_sources": lambda rng: rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.1),
}


def open_inputs(x, **options):
    return open_views({ViewSpec("x"): x}, InputOptions(**options))


def load_values(data):
    view = data.views["x"]
    return data.load_rows()["x"] * view.scale + view.mean


def make_contaminated_view():
    x = np.random.default_rng(0).standard_normal(SHAPE)
    x[5], x[20:50, 1], x[7, 2], x[8, 2] = -999, 9999, 1e20, 400
    return x


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_clean_data_is_unchanged_and_takes_no_extra_pass(name, monkeypatch):
    monkeypatch.delattr(outliers_module, "tree_reduce")
    x = DISTRIBUTIONS[name](np.random.default_rng(0))
    assert open_inputs(x).scan().views["x"].outlier_bounds is None


def test_rare_cluster_and_dilution_series_are_unchanged():
    rng = np.random.default_rng(0)
    cluster = rng.standard_normal(600) + 1000 * (np.arange(600) < 8)
    doses = 10.0 ** rng.integers(-2, 4, 600)
    assert not open_inputs(np.c_[cluster, doses]).scan().notes


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("code", "count"), [(-999, 1), (9999, 6), (1e20, 150)])
def test_isolated_value_is_clipped_and_repeated_code_gets_the_mean(name, code, count):
    x = DISTRIBUTIONS[name](np.random.default_rng(0)).astype(float)
    x[:count, 1] = code
    expected = x.copy()
    expected[:, 1] = x[:, 1].clip(x[count:, 1].min(), x[count:, 1].max())
    data = open_inputs(x).scan()
    if count > 1:
        expected[:count, 1] = fill_value = data.views["x"].outlier_bounds.fill_values[1]
        assert fill_value == pytest.approx(x[count:, 1].mean(), abs=0.2 * x[count:, 1].std())
    np.testing.assert_allclose(load_values(data), expected, atol=1e-9)
    np.testing.assert_allclose(data.views["x"].scale, expected.std(axis=0, ddof=1))
    assert f"{code:g} at sample 0" in data.notes[0]


def test_code_of_several_features_is_found_in_wide_and_constant_features():
    x = np.random.default_rng(0).standard_normal((100, 4)) * [1, 1, 100, 0]
    x[3] = -999
    view = open_inputs(x).scan().views["x"]
    np.testing.assert_allclose(view.input_means, np.delete(x, 3, 0).mean(axis=0))
    assert view.used_indices.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [{}, {"outliers": "missing", "missing": "drop"}, {"outliers": "missing", "missing": "mean"}],
    ids=str,
)
def test_all_scans_agree_for_any_blocks(options, configure):
    x = make_contaminated_view()
    expected = open_inputs(x, **options).scan()
    values = expected.load_rows()["x"]
    assert np.abs(values).max() < 5
    configure({"max-block-rows": 37})
    configure({"column-block-bytes": 1})
    data, (moments,) = open_inputs(x, **options).scan_moments()
    columns = scan_by_columns(open_inputs(x, **options))
    assert data.notes == columns.data.notes == expected.notes
    np.testing.assert_allclose(moments.covariance, np.cov(values.T), atol=1e-10)
    np.testing.assert_allclose(data.load_rows()["x"], values, atol=1e-10)
    np.testing.assert_allclose(columns.load_view("x"), values, atol=1e-10)
    np.testing.assert_allclose(columns.to_row_dataset().load_rows()["x"], values, atol=1e-10)


def test_outliers_are_found_in_any_column_block(configure):
    configure({"column-block-bytes": 1})
    x = np.random.default_rng(0).standard_normal((20, 95))
    x[4, [3, 47, 94]], x[4, 60] = -999, 20
    assert scan_by_columns(open_inputs(x)).data.notes == open_inputs(x).scan().notes
    assert "clipped 4 outliers" in open_inputs(x).scan().notes[0]


def test_outliers_are_found_among_missing_and_infinite_values():
    x = np.random.default_rng(0).standard_normal((200, 2))
    x[::3, 0], x[1, 0], x[17, 0] = np.nan, np.inf, 9999
    data = open_inputs(x, missing="mean").scan()
    assert "clipped 1 outlier " in data.notes[0]
    assert load_values(data)[1, 0] == pytest.approx(data.views["x"].mean[0])


def test_errors_name_the_cells():
    x = make_contaminated_view()
    with pytest.raises(InputError, match="x has 38 outliers: -999 at sample 5, feature 0; "):
        open_inputs(x, outliers="error").scan()
    with pytest.raises(InputError, match=r"an outlier .* at sample 7, feature 2"):
        open_inputs(x, outliers="missing").scan()


def test_unstandardized_view_is_unchanged():
    views = {ViewSpec("x", is_standardized=False): make_contaminated_view()}
    assert open_views(views, InputOptions(outliers="error")).scan().load_rows()["x"].max() == 1e20


@pytest.mark.parametrize("outliers", ["clip", "missing"])
def test_transform_applies_the_stored_bounds(outliers):
    x, y = make_contaminated_view(), np.random.default_rng(1).standard_normal(SHAPE)
    result = daskdep.cca(x, y, outliers=outliers, missing="drop", n_permutations=0)
    scores = daskdep.transform(result, x=x)["x/scores"].dropna("sample")
    np.testing.assert_allclose(scores, result["x/scores"], atol=1e-10)
