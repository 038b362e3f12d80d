"""Numerically difficult inputs for `cca`. Pairing and missing values are in tests/unit/views."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.helpers import assert_same_values, run_cli, write_labeled_array, write_zarr

SCALE_INVARIANT_OUTPUTS = [
    "correlation",
    "heldout_correlation",
    "p_value",
    "x/scores",
    "y/loadings",
]


@pytest.fixture
def views():
    return make_correlated_views(np.random.default_rng(0), 300)


def assert_same_invariant_outputs(result, expected, tolerance):
    for path in SCALE_INVARIANT_OUTPUTS:
        np.testing.assert_allclose(result[path], expected[path], atol=tolerance, err_msg=path)


@pytest.mark.parametrize("scale", [True, False])
def test_results_are_invariant_to_units(views, scale):
    x, y = (view.astype(np.float32) for view in views)
    rescaled = x * np.float32([1e4, 1, 1, 1e-6, 1]), y * np.float32(1e-9)
    assert_same_invariant_outputs(daskdep.cca(*rescaled, scale=scale), daskdep.cca(x, y), 1e-4)


def test_large_offset_loses_no_accuracy(views, small_blocks):
    x = np.rint(views[0] * 1024) / 1024
    result, expected = daskdep.cca(x + 1e9, views[1]), daskdep.cca(x, views[1])
    for path in ("correlation", "heldout_correlation", "x/weights"):
        np.testing.assert_allclose(result[path], expected[path], atol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_do_not_overflow(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    x, y = rng.integers(limits.min, limits.max, (2, 70_000, 3), dtype)
    assert_same_values(daskdep.cca(x, y), daskdep.cca(x.astype(float), y.astype(float)), 1e-10)


@pytest.mark.parametrize("feature_count", [3, 12, 50])
def test_identical_views_have_correlation_one(feature_count):
    x = np.random.default_rng(0).standard_normal((30, feature_count))
    correlation = daskdep.cca(x, x)["correlation"]
    assert (correlation <= 1).all()
    np.testing.assert_allclose(correlation, 1, atol=1e-10)


def test_wide_noise_is_regularized_and_not_significant():
    result = daskdep.cca(*np.random.default_rng(0).standard_normal((2, 100, 150)), n_components=3)
    assert min(result.attrs["chosen"]["ridge"]) > 0
    assert (abs(result["heldout_correlation"]) < 0.3).all()
    assert not (result["p_value"] < 0.05).any()


def test_constant_column_is_excluded_and_reported(views):
    x = pd.DataFrame(views[0], columns=list("abcde")).assign(batch=0.1)
    result = daskdep.cca(x, views[1])
    assert_same_invariant_outputs(result, daskdep.cca(*views), 1e-10)
    assert "constant: 'batch'" in result.attrs["notes"][0]
    assert not result["x/used"].sel(feature="batch")
    assert (result["x/weights"].sel(feature="batch") == 0).all()


@pytest.mark.parametrize("n_samples", [40, 300])
def test_column_constant_in_training_folds_is_handled(views, n_samples):
    x = np.c_[views[0][:n_samples], np.arange(n_samples) == 5]
    heldout = daskdep.cca(x, views[1][:n_samples])["heldout_correlation"]
    assert heldout.notnull().all()
    assert heldout[0] > 0.6


def test_duplicate_columns_cap_components_at_rank(views):
    x = views[0][:, :2]
    result = daskdep.cca(np.c_[x, x, x.sum(axis=1)], views[1], n_components=4)
    np.testing.assert_allclose(result["correlation"], daskdep.cca(x, views[1])["correlation"])
    assert result["x/weights"].notnull().all()
    assert "capped at 2" in result.attrs["notes"][0]


def test_heldout_correlation_is_insensitive_to_row_order(views):
    order = np.argsort(daskdep.cca(*views)["x/scores"].values[:, 0])
    sorted_rows = daskdep.cca(views[0][order], views[1][order])["heldout_correlation"][0]
    assert abs(sorted_rows - daskdep.cca(*views)["heldout_correlation"][0]) < 0.02


@pytest.fixture
def field():
    coords = {
        "time": pd.date_range("2000-01-01", periods=300),
        "lat": [-10.1, 0, 10.1],
        "lon": [5, 6],
    }
    values = np.random.default_rng(1).standard_normal((300, 3, 2))
    values[:, 0, 1] = np.nan
    return xr.DataArray(values, coords, list(coords))


def test_transform_matches_features_by_label(views, field):
    result, new = daskdep.cca(field[:200], views[1][:200]), field[200:]
    expected = ((new - result["x/mean"]) * result["x/weights"]).sum(["lat", "lon"])
    transposed = new.sortby("lat", ascending=False).transpose("lon", "time", "lat")
    scores = daskdep.transform(result, x=transposed.assign_coords(lat=transposed.lat.astype("f4")))[
        "x/scores"
    ]
    np.testing.assert_allclose(scores, expected)
    np.testing.assert_array_equal(scores["sample"], new["time"])
    with pytest.raises(daskdep.InputError, match=r"lacks features of the fit: \(lat=0.0, lon=5\)"):
        daskdep.transform(result, x=new.drop_sel(lat=0))


def test_transform_keeps_empty_rows_and_rejects_missing_values(views):
    result, new = daskdep.cca(*views), views[0][:4].copy()
    new[1] = np.nan
    scores = daskdep.transform(result, x=new)["x/scores"]
    np.testing.assert_allclose(scores, result["x/scores"][:4].where(~np.isnan(new[:, :1])))
    new[2, 3] = np.nan
    with pytest.raises(daskdep.InputError, match="sample 2, feature 3"):
        daskdep.transform(result, x=new)
    assert daskdep.transform(result, x=new, missing="mean")["x/scores"][2].notnull().all()
    with pytest.raises(daskdep.InputError, match="fitted with"):
        daskdep.transform(result, x=new[:, :3])


def test_stored_scores_of_chunked_input_equal_transform(views, field, tmp_path, small_blocks):
    field[77] = np.nan
    x = write_labeled_array(tmp_path / "s.zarr", "field", field, (32, 3, 1))
    run_cli(
        "run",
        "cca",
        x,
        write_zarr(tmp_path / "y.zarr", views[1], (50, 4)),
        "--out",
        tmp_path / "o.zarr",
    )
    stored = xr.open_datatree(tmp_path / "o.zarr")["x/scores"]
    transformed = daskdep.transform(tmp_path / "o.zarr", x=field)["x/scores"]
    assert stored.sizes["sample"] == 299
    xr.testing.assert_allclose(transformed.dropna("sample"), stored)


def test_wide_array_chunked_by_columns_matches_memory(tmp_path):
    x, y = make_correlated_views(np.random.default_rng(0), 40, (300, 5))
    assert_same_values(
        daskdep.cca(write_zarr(tmp_path / "x.zarr", x, (40, 16)), y), daskdep.cca(x, y)
    )
