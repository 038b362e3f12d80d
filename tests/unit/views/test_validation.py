"""Missing values, constant features, dtypes and class labels."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions, ViewSpec, open_views
from tests.helpers import assert_same_values

pytestmark = pytest.mark.usefixtures("small_blocks")


def scan_views(x, y, kind="numbers", allows_missing_samples=False, **options):
    y_spec = ViewSpec("y", kind, allows_missing_samples=allows_missing_samples)
    return open_views({ViewSpec("x"): x, y_spec: y}, InputOptions(**options)).scan(subsample=30)


@given(st.integers(0, 10_000), st.sampled_from(["drop", "mean"]))
def test_preprocessing_matches_numpy_reference(seed, missing):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(5, 2, (130, 6)), rng.normal(size=(130, 3))
    x[:, 4] = 0.1
    x[rng.random(x.shape) < 0.02] = rng.choice([np.nan, np.inf])
    x[:, 1] = np.nan
    x[: rng.choice([0, 45]), 2] = y[rng.random(130) < 0.05] = np.nan
    y[40 : rng.choice([0, 85])] = np.nan
    data = scan_views(x, y, missing=missing)
    values = np.where(np.isfinite(x), x, np.nan)[:, [0, 2, 3, 4, 5]]
    is_kept = ~np.isnan(y).all(axis=1) & ((missing == "mean") | ~np.isnan(values).any(axis=1))
    values = values[is_kept][:, [0, 1, 2, 4]]
    values = np.where(np.isnan(values), np.nanmean(values, axis=0), values)
    expected = (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    np.testing.assert_array_equal(data.labels, np.flatnonzero(is_kept))
    np.testing.assert_allclose(data.load_rows()["x"], expected, atol=1e-12)
    np.testing.assert_allclose(data.subsample["x"], expected[data.subsample.indices], atol=1e-12)


def test_entirely_missing_feature_is_nan_in_outputs(x, y):
    grid = np.insert(x, 2, np.nan, axis=1).reshape(120, 2, 3)
    field = xr.DataArray(grid, dims=("sample", "y", "x"), coords={"y": [10.0, 20.0]})
    result = daskdep.cca(field, y)
    weights = result["x/weights"]
    assert weights.dims == ("y", "x", "component")
    assert weights.sel(y=10, x=2).isnull().all()
    np.testing.assert_allclose(
        np.delete(weights.values.reshape(6, -1), 2, 0), daskdep.cca(x, y)["x/weights"]
    )
    assert "entirely missing: (y=10.0, x=2)" in result.attrs["notes"][0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_missing_value_error_names_view_sample_and_feature(x, y, value):
    table = pd.DataFrame(y, [f"p{index}" for index in range(120)], list("abcd"))
    table.loc["p97", "c"] = value
    with pytest.raises(InputError, match=r"y has .* sample 'p97', feature 'c'"):
        daskdep.cca(x, table)


def test_feature_missing_from_one_whole_block_raises(x, y):
    x[40:80, 3] = np.nan
    with pytest.raises(InputError, match="sample 40, feature 3"):
        daskdep.cca(x, y)


def test_moments_follow_missing_option(x, y):
    incomplete, imputed = x.copy(), x.copy()
    incomplete[[3, 90], 1] = np.nan
    imputed[[3, 90], 1] = np.nanmean(incomplete[:, 1])
    expected = daskdep.cca(np.delete(x, [3, 90], 0), np.delete(y, [3, 90], 0))
    assert_same_values(daskdep.cca(incomplete, y, missing="drop"), expected)
    result = daskdep.cca(incomplete, y, missing="mean")
    assert_same_values(result, daskdep.cca(imputed, y), skip=["p_value"])
    assert result.attrs["chosen"]["test"] != "wilks"


def test_masked_and_nullable_values_are_missing(x, y):
    mask = np.zeros(x.shape, bool)
    mask[5] = True
    expected = daskdep.cca(np.delete(x, 5, 0), np.delete(y, 5, 0))
    for view in np.ma.masked_array(x, mask), pd.DataFrame(x, dtype="Float64").mask(mask):
        assert_same_values(daskdep.cca(view, y), expected)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (np.ones((120, 3)), "x does not vary"),
        (np.full((120, 3), np.nan), "Every value of x is missing"),
        (np.r_[np.eye(2), np.full((118, 2), np.nan)], "3 samples are required; got n_samples=2"),
        (np.ones((120, 2), complex), "real numbers"),
        (np.arange(240.0).reshape(120, 2) * 1e200, "too large"),
        (np.empty((120, 0)), "needs samples and features"),
        ({"a": 1}, "x is a dict"),
        (pd.DataFrame({"a": np.arange(120.0), "b": [*["1.5"] * 119, "n.d."]}), "'b' .* 'n.d.'"),
        (np.array([*map(str, range(119)), "?"]), r"stored as text, such as '\?'"),
        (np.array(["male", "female", "Male"] * 40), "differ only in spelling: 'Male', 'male'"),
        (np.array([f"id{index}" for index in range(120)]), "too many to be classes"),
    ],
)
def test_invalid_view_raises(y, view, message):
    with pytest.raises(InputError, match=message):
        daskdep.cca(view, y)


def test_target_type_inference(x):
    codes, integers = np.arange(120) % 3, np.arange(120) % 21
    strings = np.array(["a", "b", "c"])[codes]
    for target in (strings, pd.Categorical(codes), codes * 10, da.from_array(codes)):
        np.testing.assert_array_equal(scan_views(x, target, "target").load_rows()["y"], codes)
    assert "3 classes" in scan_views(x, codes, "target").notes[0]
    assert scan_views(x, codes > 0, "target").views["y"].holds_class_codes
    assert not scan_views(x, codes, "target", target="numbers").views["y"].holds_class_codes
    assert not scan_views(x, integers, "target").views["y"].holds_class_codes
    assert scan_views(x, integers, "target", target="classes").views["y"].holds_class_codes


def test_class_labels_in_numeric_view_are_one_hot_encoded(x, y):
    codes = (y[:, 0] > 0).astype(int) + (y[:, 1] > 0)
    labels = np.array(["low", "mid", "top"])[codes]
    result = daskdep.cca(x, labels)
    np.testing.assert_allclose(
        result["correlation"], daskdep.cca(x, np.eye(3)[codes])["correlation"]
    )
    np.testing.assert_allclose(
        daskdep.transform(result, y=labels[:3])["y/scores"], result["y/scores"][:3]
    )
    with pytest.raises(InputError, match="not seen in the fit: 'new'"):
        daskdep.transform(result, y=["low", "new"])


def test_outer_join_keeps_samples_missing_from_optional_view(x, y):
    x, y = pd.DataFrame(x, range(1, 121)), pd.DataFrame(y, range(1, 121))[50:]
    rows = scan_views(x, y, allows_missing_samples=True, join="outer").load_rows()
    assert np.isnan(rows["y"][:50]).all()
    np.testing.assert_allclose(rows["y"][50:], (y - y.mean()) / y.std())
    with pytest.raises(InputError, match="outer"):
        daskdep.cca(x, y, join="outer")


def test_dimension_named_like_output_dimension_gets_suffix(x, y):
    x = xr.DataArray(x, dims=("sample", "component"), coords={"component": list("abcde")})
    result = daskdep.cca(x, y)
    assert result["x/weights"].dims == ("component_in", "component")
    transformed = daskdep.transform(result, x=x.isel(component=slice(None, None, -1)))
    np.testing.assert_allclose(transformed["x/scores"], result["x/scores"])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["tall", "wide"])
def test_drop_features_equals_fit_without_them(x, y, solver):
    x[[5, 100], [1, 3]] = np.nan, np.inf
    result = daskdep.cca(x, y, missing="drop_features", solver=solver, ridge=0.1)
    expected = daskdep.cca(x[:, [0, 2, 4]], y, solver=solver, ridge=0.1)
    np.testing.assert_allclose(result["x/scores"], expected["x/scores"])
    np.testing.assert_allclose(daskdep.transform(result, x=x)["x/scores"], expected["x/scores"])
    assert "Excluded 2 of the 5 features of x as incomplete: 1, 3." in result.attrs["notes"]


def test_pairwise_is_rejected_by_method_that_needs_complete_samples(x, y):
    with pytest.raises(InputError, match='cca does not support missing="pairwise"'):
        daskdep.cca(x, y, missing="pairwise")
