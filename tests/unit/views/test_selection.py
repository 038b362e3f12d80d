"""`sel` selects what xarray and pandas would, and reads only the chunks that it needs."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.sparse import csc_array, csr_array

import daskdep
from daskdep import InputError, View
from tests.unit.views.reading import BACKENDS, convert_to_backend, read_view


@pytest.fixture
def field():
    coords = {
        "time": pd.date_range("1990", periods=96, freq="MS") + pd.Timedelta(days=14),
        "lat": np.float32([30.1, 10.1, -10.1, -30.1]),
        "lon": np.arange(6) * 60.0,
    }
    return xr.DataArray(np.random.default_rng(0).normal(size=(96, 4, 6)), coords, name="sst")


SELECTIONS = [
    ({"lat": slice(30.1, -10.1)}, {"lat": [0, 1, 2]}),
    ({"lat": slice(-10.1, 30.1)}, {"lat": [0, 1, 2]}),
    ({"lat": slice(0, None)}, {"lat": [2, 3]}),
    ({"lat": [-30.1, 10.1], "lon": slice(None, None, 2)}, {"lat": [3, 1], "lon": [0, 2, 4]}),
    ({"lon": slice(-60, 60)}, {"lon": [0, 1, 5]}),
    (
        {"lon": [-60, 60.00001], "time": slice("1991", "1990-11")},
        {"lon": [5, 1], "time": slice(10, 24)},
    ),
    ({"lon": slice(300, 60)}, {"lon": [0, 1, 5]}),
    ({"time": slice("1991-03", 1992)}, {"time": slice(14, 36)}),
    ({"time": [np.datetime64("1991-02-15"), "1993"]}, {"time": [13, *range(36, 48)]}),
    ({"time.month": [12, 1], "time.year": range(1990, 1993)}, {"time": [0, 11, 12, 23, 24, 35]}),
    ({"time.month": slice(12, 1), "time": slice(None, "1991")}, {"time": [0, 11, 12, 23]}),
    ({"time.season": "JJA", "time": "1990", "lat": 10.1}, {"time": [5, 6, 7], "lat": [1]}),
]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("backend", BACKENDS)
def test_selection_equals_indexing(field, backend, tmp_path):
    source = convert_to_backend(field, backend, tmp_path)
    for sel, indices in SELECTIONS:
        expected, view = field.isel(indices), View(source, sel)
        actual = read_view(View(source, json.loads(json.dumps(view.to_json()["sel"]))))
        np.testing.assert_array_equal(actual, expected.values.reshape(len(expected), -1), str(sel))
        assert list(actual.index) == list(expected.indexes["time"])


@pytest.mark.usefixtures("small_blocks")
def test_unselected_chunks_are_not_read(field, tmp_path):
    field.chunk(time=3, lat=2).to_zarr(tmp_path / "field.zarr", consolidated=False)
    for path in (tmp_path / "field.zarr/sst/c").glob("*/*/*"):
        if int(path.parts[-3]) % 4 or path.parts[-2] == "1":
            path.write_bytes(b"corrupt")
    view = View(tmp_path / "field.zarr/sst", {"time.month": [1, 2], "lat": slice(40, 0)}, "detrend")
    assert read_view(view).shape == (16, 12)


def test_absent_selected_chunk_raises(field, tmp_path):
    field.chunk(time=3, lat=2).to_zarr(tmp_path / "field.zarr", consolidated=False)
    (tmp_path / "field.zarr/sst/c/4/1/0").unlink()
    with pytest.raises(InputError, match=r"Chunk .* is absent"):
        daskdep.cca(View(tmp_path / "field.zarr/sst", {"lon": slice(60, 120)}), field)


def test_scalar_drops_dimension_also_in_transform(field):
    result = daskdep.cca(View(field, {"lat": 10.1}), field[:, 0, :2], n_permutations=0)
    assert result["x/mean"].dims == ("lon",)
    assert result.attrs["inputs"]["x"]["sel"] == {"lat": 10.1}
    np.testing.assert_allclose(daskdep.transform(result, x=field)["x/scores"], result["x/scores"])


def test_curvilinear_coordinate_selects_cells(field):
    latitudes = np.add.outer(np.arange(4), np.arange(6))
    grid = xr.DataArray(field.values, {"nav_lat": (("j", "i"), latitudes)}, ("time", "j", "i"))
    result = daskdep.cca(View(grid, {"nav_lat": slice(1, 2)}), field.values[:, 3, 4:])
    np.testing.assert_array_equal(result["x/used"], np.isin(latitudes[:3, :3], [1, 2]))
    np.testing.assert_allclose(daskdep.transform(result, x=grid)["x/scores"], result["x/scores"])


@pytest.mark.parametrize("convert", [np.asarray, csr_array, csc_array])
@pytest.mark.parametrize("is_stored", [False, True])
def test_obs_and_var_columns_select(convert, is_stored, tmp_path):
    counts = np.random.default_rng(0).poisson(1.0, (30, 6)).astype(np.float32)
    obs = pd.DataFrame({"cluster": pd.Categorical(["1", "2", "3"] * 10), "age": range(30)})
    var = pd.DataFrame({"highly_variable": [True, False] * 3}, list("abcdef"))
    cells = anndata.AnnData(convert(counts), obs.rename(index=str), var)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    sel = {"highly_variable": True, "cluster": [1, 3], "age": slice(None, 20)}
    view = View(tmp_path / "cells.h5ad" if is_stored else cells, sel, ["normalize_total", "log1p"])
    expected = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    rows = [row for row in range(21) if row % 3 != 1]
    np.testing.assert_allclose(read_view(view), expected[rows, ::2], rtol=1e-6)


@pytest.mark.parametrize(
    ("sel", "message"),
    [
        ({"latitude": 1}, "no dimension, coordinate, date part or column 'latitude'. Try .*'lat'"),
        ({"lat": [10.1, 7]}, r"it has no 7.0\). 'lat' holds 30.1"),
        ({"time": slice("2050", None)}, "matches nothing"),
        ({"time": "yesterday or so"}, "cannot be applied"),
        ({"time.month": 1, "time.season": "JJA"}, "Nothing in x matches all of"),
        ({"lat": {"from": 1}}, "a range has start, stop and step"),
        ({"time": pd.NaT}, "has a missing date"),
        ({"lat": None}, "takes strings, numbers, booleans or dates"),
    ],
)
def test_invalid_selection_raises(field, sel, message):
    with pytest.raises(InputError, match=message):
        read_view(View(field, sel))


def test_descending_longitudes_and_labeled_masks(field):
    reverse = field.isel(lon=slice(None, None, -1))
    for ends in ((60, 120), (120, 60)):
        actual = read_view(
            View(reverse, {"lon": slice(*ends), "lat": (field.lat > 20).sortby("lat")})
        )
        np.testing.assert_array_equal(actual, field[:, 0, [2, 1]])


def test_transform_reapplies_reordering_and_takes_other_months(field):
    x = field.values[:, 0]
    result = daskdep.cca(View(x, {"feature": [5, 4, 3, 2, 1, -6]}), field[:, 1].values)
    np.testing.assert_allclose(daskdep.transform(result, x=x)["x/scores"], result["x/scores"])
    result = daskdep.cca(View(field, {"time.month": [12, 1, 2]}), field, n_permutations=0)
    assert daskdep.transform(result, x=field[:11]).attrs["n_samples"] == 2


def test_class_column_of_covariates_is_selected_by_name(field):
    table = pd.DataFrame(
        {"batch": list("abc") * 32, "age": np.arange(96.0), "dose": field[:, 2, 0]}
    )
    views = field.values[:, 0], field.values[:, 1]
    actual = daskdep.cca(*views, covariates=View(table, {"feature": ["batch", "age"]}))
    expected = daskdep.cca(*views, covariates=table[["batch", "age"]])
    np.testing.assert_allclose(actual["correlation"], expected["correlation"])
