"""Each step equals its formula in xarray or NumPy, on every kind of array and in `transform`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.sparse import csr_array
from scipy.stats import norm, rankdata

import daskdep
from daskdep import InputError, View
from tests.unit.views.reading import BACKENDS, convert_to_backend, read_view


def make_field(periods=72, freq="MS", calendar="standard", seed=0):
    rng = np.random.default_rng(seed)
    times = xr.date_range("1990", periods=periods, freq=freq, calendar=calendar)
    index = np.arange(periods)[:, None, None]
    values = 280 + rng.normal(size=(periods, 4, 5)) + 0.02 * index + 3 * np.sin(index * np.pi / 6)
    values[:, 0, 0] = np.nan
    coords = {"time": times, "lat": [30.0, 10, -10, -30], "lon": np.arange(5) * 72.0}
    return xr.DataArray(values, coords, name="sst", attrs={"units": "K", "long_name": "SST"})


def compute_anomalies(field, by="month", base=slice(None)):
    climatology = field.sel(time=base).groupby(f"time.{by}").mean()
    return (field.groupby(f"time.{by}") - climatology).drop_vars(by)


def detrend(field):
    return field - xr.polyval(field["time"], field.polyfit("time", 1)["polyfit_coefficients"])


def compute_normal_scores(field):
    counts = field.count("time").values
    return field.copy(data=norm.ppf(rankdata(field, axis=0, nan_policy="omit") / (counts + 1)))


def compute_clr(field):
    return np.log1p(field) - np.log1p(field).mean(["lat", "lon"])


REFERENCES = {
    "anomalies": (["anomalies"], compute_anomalies),
    "base": (
        [{"anomalies": {"by": "season", "base": [1991, "1993-06"]}}],
        lambda field: compute_anomalies(field, "season", slice("1991", "1993-06")),
    ),
    "anomalies_detrend": (["anomalies", "detrend"], lambda f: detrend(compute_anomalies(f))),
    "detrend_anomalies": (["detrend", "anomalies"], lambda f: compute_anomalies(detrend(f))),
    "resample_anomalies": (
        [{"resample": "QS-DEC"}, "anomalies"],
        lambda field: compute_anomalies(field.resample(time="QS-DEC").mean()),
    ),
    "anomalies_sum": (
        ["anomalies", {"resample": {"freq": "YE", "how": "sum"}}],
        lambda field: compute_anomalies(field).resample(time="YE").sum(min_count=1),
    ),
    "counts": (
        [{"normalize_total": 100}, "log1p"],
        lambda field: np.log1p(100 * field / field.sum(["lat", "lon"])),
    ),
    "clr": (["clr"], compute_clr),
    "rank": (["rank"], compute_normal_scores),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", REFERENCES)
def test_steps_equal_xarray(name, backend, tmp_path):
    steps, reference = REFERENCES[name]
    field = make_field()
    field[[3, 50], 1, 2] = np.nan
    actual = read_view(View(convert_to_backend(field, backend, tmp_path), steps=steps))
    expected = reference(field)
    np.testing.assert_allclose(actual, expected.values.reshape(len(expected), -1), atol=1e-9)
    assert list(actual.index) == list(expected.indexes["time"])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_daily_anomalies_are_relative_to_day_of_year(calendar):
    field = make_field(1200, "D", calendar)
    expected = detrend(compute_anomalies(field, "dayofyear"))
    actual = read_view(View(field, steps=["anomalies", "detrend"]))
    np.testing.assert_allclose(actual, expected.values.reshape(1200, -1), atol=1e-8)


@pytest.mark.parametrize("name", REFERENCES)
def test_transform_reapplies_stored_steps(name, tmp_path):
    sel = {"lat": slice(20, -30), "time.month": [12, 1, 2, 3]}
    x, y = make_field(240), make_field(240, seed=1)
    views = [View(field, sel, REFERENCES[name][0]) for field in (x, y)]
    result = daskdep.cca(*views, ridge=0.1, n_components=2, n_permutations=0)
    result.to_zarr(tmp_path / "result.zarr", consolidated=False)
    stored = xr.open_datatree(tmp_path / "result.zarr", engine="zarr", consolidated=False)
    new = x.isel(lon=slice(None, None, -1)).sel(time=slice("2000-12", None)).transpose()
    expected = result["x/scores"].sel(sample=slice("2001", None))
    actual = daskdep.transform(stored, x=new)["x/scores"].sel(sample=slice("2001", None))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_transform_can_skip_steps_but_not_change_them():
    x, y = make_field(), make_field(seed=1)
    result = daskdep.cca(View(x, steps="anomalies"), y, n_permutations=0)
    actual = daskdep.transform(result, x=View(compute_anomalies(x), steps=[]))
    np.testing.assert_allclose(actual["x/scores"], result["x/scores"], atol=1e-9)
    with pytest.raises(InputError, match="was fitted with steps"):
        daskdep.transform(result, x=View(x, steps="detrend"))


def test_transform_rejects_month_without_climatology():
    x = make_field()
    result = daskdep.cca(View(x, {"time.month": [1, 2]}, "anomalies"), x, n_permutations=0)
    with pytest.raises(InputError, match="climatology of x has no month for the samples 1990-07"):
        daskdep.transform(result, x=View(x, {"time.month": 7}))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_sparse_counts_stay_sparse_and_are_normalized_before_selection(is_transposed):
    counts = np.random.default_rng(0).poisson(0.4, (50, 12))
    counts[7] = 0
    expected = np.log1p(1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:, [5, 2]]
    matrix = csr_array(counts.T if is_transposed else counts)
    view, axis = View(matrix, {"feature": [5, 2]}, ["normalize_total", "log1p"]), int(is_transposed)
    np.testing.assert_allclose(read_view(view, sample_dim=axis), expected)
    inputs = daskdep.ica.bind(view, sample_dim=axis).open().run_steps()
    assert inputs.views["x"].source.is_sparse


def test_transform_rejects_counts_without_unselected_features():
    rng = np.random.default_rng(0)
    counts = xr.DataArray(rng.poisson(5, (50, 4)), {"gene": list("abcd")}, ("sample", "gene"))
    view = View(counts, {"gene": ["a", "b"]}, "normalize_total")
    result = daskdep.cca(view, rng.normal(size=50))
    with pytest.raises(InputError, match="fitted on the 4 features"):
        daskdep.transform(result, x=counts[:, :2])


@pytest.mark.parametrize("steps", [["anomalies", "detrend"], [{"resample": "QS"}]])
def test_missing_value_codes_do_not_enter_steps(steps):
    x, y = make_field(240), make_field(240, seed=1)
    coded = x.copy()
    coded[5:200:20, 2, 3] = -999
    result = daskdep.cca(View(coded, steps=steps), View(y, steps=steps), n_permutations=0)
    clean = daskdep.cca(View(x, steps=steps), View(y, steps=steps), n_permutations=0)
    assert "x: clipped 10 outliers" in " ".join(result.attrs["notes"])
    np.testing.assert_allclose(result["x/scale"], clean["x/scale"], rtol=0.1)
    np.testing.assert_allclose(
        daskdep.transform(result, x=coded)["x/scores"], result["x/scores"], atol=1e-9
    )


def test_units_are_kept_unless_step_changes_them():
    x = make_field()
    result = daskdep.cca(View(x, steps="anomalies"), View(x, steps="log1p"), n_permutations=0)
    assert result["x/climatology"].attrs["units"] == result["x"].attrs["units"] == "K"
    assert result["x/mean"].attrs["long_name"].startswith("SST")
    assert "units" not in result["y/mean"].attrs


@pytest.mark.parametrize(
    ("make_view", "message"),
    [
        (lambda x: View(x, steps=["anomaly"]), "A step is one of anomalies"),
        (lambda x: View(x, steps=["resample"]), "resample takes freq and how"),
        (lambda x: View(x, steps=[{"resample": "fortnight"}]), "needs a pandas frequency"),
        (lambda x: View(x, steps=["log1p", "normalize_total"]), "must be the first step"),
        (lambda x: View(x, steps=["log1p", "log1p"]), "log1p twice"),
        (lambda x: View(x.values, steps="anomalies"), "needs a date for every sample"),
        (lambda x: View(x[:12], steps="anomalies"), "at least two samples of x in each month"),
        (lambda x: View(make_field(400, "D"), steps="anomalies"), "in each dayofyear"),
        (lambda x: View(x, steps={"anomalies": {"base": ["a", "b"]}}), "takes two dates"),
        (lambda x: View(-x, steps="log1p"), "needs values above -1"),
        (lambda x: View(-x, steps="clr"), "clr needs counts"),
        (lambda x: View(pd.Series(["a", "b"] * 9), steps="rank"), "steps need real numbers"),
    ],
)
def test_invalid_steps_raise(make_view, message):
    with pytest.raises(InputError, match=message):
        read_view(make_view(make_field()))


def test_design_spans_what_steps_remove():
    x = make_field()
    x[5] = np.nan
    view = View(x, steps=["anomalies", "detrend"])
    steps = daskdep.ica.bind(view).open().run_steps().scan().views["x"].steps
    design = np.c_[np.ones(71), steps.make_design(np.arange(71))]
    removed = np.delete((x - detrend(compute_anomalies(x))).values[:, 1], 5, axis=0)
    assert design.shape == (71, 13)
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, removed)[0], removed)


def test_trend_is_not_applied_along_another_axis():
    x = make_field()[:, 1]
    result = daskdep.cca(View(x.values[:50], steps="detrend"), x.values[:50] ** 2, n_permutations=0)
    with pytest.raises(
        InputError, match="runs along numbers, but its samples are labeled by dates"
    ):
        daskdep.transform(result, x=x.rename(lon="feature"))
    with pytest.raises(InputError, match="Label the new samples"):
        daskdep.transform(result, x=x.values[50:])
    scores = daskdep.transform(result, x=pd.DataFrame(x.values)[30:])["x/scores"]
    np.testing.assert_allclose(scores[:20], result["x/scores"][30:])


def test_ranks_of_counts_do_not_depend_on_dtype():
    counts = np.random.default_rng(0).poisson(3, (60, 4))
    view = View(counts.astype(np.float32), steps=["log1p", "rank"])
    result = daskdep.cca(view, counts[:, 0] ** 2.0, n_permutations=0)
    scores = daskdep.transform(result, x=counts)["x/scores"]
    np.testing.assert_allclose(scores, result["x/scores"], atol=1e-5)
