"""Sample axes, joins by label or position, and lags."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions, ViewSpec, open_views
from tests.helpers import assert_same_values, make_labeled_array, write_labeled_array

IDS = [f"p{index}" for index in range(120)]
MONTHS = pd.date_range("1990-01-01", periods=120, freq="MS")


def make_series(values, times=MONTHS, dim="time"):
    return xr.DataArray(values, dims=(dim, "station"), coords={dim: times})


def test_sample_axis_is_detected_by_name_or_dates(x, y):
    expected = daskdep.cca(make_series(x), make_series(y))
    assert_same_values(daskdep.cca(make_series(x).T, make_series(y, dim="valid").T), expected)
    assert_same_values(daskdep.cca(pd.DataFrame(x.T, columns=MONTHS), make_series(y)), expected)
    expected = daskdep.cca(x, y, time_series=True)
    assert_same_values(daskdep.cca(x.T, y, sample_dim=[1, 0], time_series=True), expected)


def test_ambiguous_sample_axis_error_lists_dimensions(x, y):
    genes, fats = xr.DataArray(x.T, dims=("gene", "mouse")), xr.DataArray(y, dims=("mouse", "fat"))
    with pytest.raises(InputError, match=r"gene: 5, mouse: 120.*mouse: 120, fat: 4"):
        daskdep.cca(genes, fats)
    with pytest.raises(InputError, match="No view has a dimension 'rat'"):
        daskdep.cca(genes, fats, sample_dim="rat")
    assert_same_values(daskdep.cca(genes, fats, sample_dim="mouse"), daskdep.cca(x, y))


def test_join_ignores_row_order_and_index_name(x, y):
    shuffled = pd.DataFrame(y, IDS).rename_axis("patient").sample(frac=1, random_state=0)
    result = daskdep.cca(pd.DataFrame(x, IDS), shuffled)
    assert_same_values(result, daskdep.cca(x, y), 1e-12)
    assert list(result["sample"].values) == IDS


def test_shuffled_default_index_is_joined_by_label(x, y):
    shuffled = pd.DataFrame(y).sample(frac=1, random_state=0)
    assert_same_values(daskdep.cca(pd.DataFrame(x), shuffled), daskdep.cca(x, y), 1e-12)


def test_inner_join_reports_unmatched_samples(x, y, caplog):
    result = daskdep.cca(make_series(x).drop_isel(time=3), make_series(y).drop_isel(time=70))
    matched = [make_series(view).drop_isel(time=[3, 70]) for view in (x, y)]
    assert_same_values(result, daskdep.cca(*matched))
    assert [result[view].attrs["dropped_samples"] for view in "xy"] == [1, 1]
    for month in ("1990-04-01", "1995-11-01"):
        assert month in " ".join(result.attrs["notes"])
        assert month in caplog.text


def test_disjoint_timestamps_error_suggests_positional_join(x, y):
    x, y = make_series(x), make_series(y, MONTHS + pd.DateOffset(years=10))
    with pytest.raises(InputError, match=r'1990-01-01.*2000-01-01.*join="position"'):
        daskdep.cca(x, y)
    assert daskdep.cca(x, y, join="position").attrs["n_samples"] == 120


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*IDS[:-1], "p7"], "y has duplicate sample labels: 'p7'"),
        ([*IDS[:-1], None], "Row 119 of y has no sample label"),
        (range(1, 121), "share no sample label: x has 'p0'.*y has 1, 2"),
    ],
)
def test_invalid_labels_raise(x, y, labels, message):
    with pytest.raises(InputError, match=message):
        daskdep.cca(pd.DataFrame(x, IDS), pd.DataFrame(y, labels))


def test_positional_join_requires_equal_row_counts(x, y):
    for convert in (np.asarray, pd.DataFrame):
        with pytest.raises(InputError, match="x has 120, y has 119"):
            daskdep.cca(convert(x), convert(y[:-1]))
    assert list(daskdep.cca(x, make_labeled_array(y, IDS))["sample"].values) == IDS


@pytest.mark.parametrize("lag", [2, -3])
@pytest.mark.parametrize(
    "times",
    [
        MONTHS,
        pd.date_range("2000-01-01", periods=120, freq="6h"),
        xr.date_range("2000-01-01", periods=120, freq="D", calendar="noleap", use_cftime=True),
        np.arange(1900, 2020),
    ],
)
def test_lag_counts_missing_time_steps(x, y, times, lag):
    rows = np.array([t for t in range(120) if 50 not in (t, t + lag) and 0 <= t + lag < 120])
    expected = daskdep.cca(*(make_series(view, times[rows]) for view in (x[rows], y[rows + lag])))
    result = daskdep.cca(*(make_series(view, times).drop_isel(time=50) for view in (x, y)), lag=lag)
    assert_same_values(result, expected)
    assert list(result["sample"].to_index()) == list(times[rows])


def test_lag_by_position(x, y):
    assert_same_values(daskdep.cca(x, y, lag=2), daskdep.cca(x[:-2], y[2:]))


@pytest.mark.parametrize(
    "index",
    [
        pd.MultiIndex.from_product([list("abc"), range(40)]),
        pd.CategoricalIndex(IDS),
        pd.period_range("2000-01", periods=120, freq="M"),
        pd.date_range("2000-01-01", periods=120, tz="Europe/Helsinki"),
    ],
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_pandas_index_types_join_and_round_trip(x, y, index, tmp_path):
    result = daskdep.cca(pd.DataFrame(x, index), pd.DataFrame(y, index)[::-1])
    np.testing.assert_allclose(result["correlation"], daskdep.cca(x, y)["correlation"])
    result.to_zarr(tmp_path / "result.zarr")
    xr.testing.assert_equal(xr.open_datatree(tmp_path / "result.zarr"), result)


def test_unpaired_view_keeps_its_samples(x, y):
    views = {
        ViewSpec("x"): make_labeled_array(x, IDS),
        ViewSpec("y", is_paired=False): make_series(y)[:50],
    }
    inputs = open_views(views, InputOptions())
    assert (inputs.n_samples, list(inputs.views)) == (120, ["x"])
    assert inputs.unpaired.scan().labels.equals(MONTHS[:50])


def test_transform_preserves_descending_time_order(x, y, tmp_path):
    result = daskdep.cca(make_series(x), make_series(y))
    location = write_labeled_array(tmp_path / "s.zarr", "x", make_series(x)[::-1], (25, 5))
    scores = daskdep.transform(result, x=location)["x/scores"]
    xr.testing.assert_allclose(scores, result["x/scores"][::-1])
