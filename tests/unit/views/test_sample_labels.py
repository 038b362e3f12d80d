"""Labels of different types, several levels, and several series."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import xarray as xr

import daskdep
from daskdep import InputError
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import InputOptions, ViewSpec, open_views
from daskdep_storage.arrays import LazyVariable
from daskdep_storage.composite_arrays import StackedArray
from tests.helpers import assert_same_values, write_labeled_array

MONTHS = pd.date_range("1990-01-01", periods=40, freq="MS")
NUMBERS = np.arange(1001, 1121)
STACKED = [["member", "time"]]


def shuffle_rows(table):
    return table.sample(frac=1, random_state=0)


def make_ensemble(values, times=MONTHS):
    coords = {"member": [1, 2, 3], "time": times}
    return xr.DataArray(values.reshape(3, len(times), -1), coords, ("member", "time", "cell"))


def assert_same_correlations(actual, expected):
    np.testing.assert_allclose(actual["correlation"], expected["correlation"])


@pytest.mark.parametrize(
    "labels",
    [
        NUMBERS.astype(str),
        NUMBERS.astype(float).astype(str),
        [f"{number:06d}" for number in NUMBERS],
        NUMBERS.astype("f4"),
        pd.CategoricalIndex(NUMBERS.astype(str)),
    ],
    ids=["text", "decimal_text", "zero_padded", "float32", "categorical"],
)
def test_numbers_pair_with_their_text(x, y, labels):
    result = daskdep.cca(pd.DataFrame(x, NUMBERS), shuffle_rows(pd.DataFrame(y, labels)))
    assert_same_correlations(result, daskdep.cca(x, y))
    assert list(result["sample"].values) == list(NUMBERS)


def test_text_that_differs_only_by_zeros_stays_distinct(x, y):
    labels = ["control", "01003", *map(str, NUMBERS[2:])]
    result = daskdep.cca(pd.DataFrame(x, NUMBERS), pd.DataFrame(y, labels))
    assert_same_correlations(result, daskdep.cca(x[2:], y[2:]))


def test_row_numbers_as_text_must_have_the_same_base(x, y):
    with pytest.raises(InputError, match="from 0 and y from 1"):
        daskdep.cca(pd.DataFrame(x, map(str, range(120))), pd.DataFrame(y, range(1, 121)))


def test_levels_pair_by_name_in_any_order_and_type(x, y):
    index = pd.MultiIndex.from_product([range(12), range(10)], names=["plate", "well"])
    swapped = index.set_levels(index.levels[0].astype(str), level=0).swaplevel()
    result = daskdep.cca(pd.DataFrame(x, index), shuffle_rows(pd.DataFrame(y, swapped)))
    assert_same_correlations(result, daskdep.cca(x, y))
    assert list(result["x/scores"]["well"].values) == list(index.get_level_values("well"))
    assert not result.attrs["time_series"]


def test_missing_level_raises(x, y):
    with pytest.raises(InputError, match="x by member and the date; y by the date"):
        daskdep.cca(make_ensemble(x), pd.DataFrame(y[:40], MONTHS), sample_dim=[*STACKED, 0])


@pytest.mark.parametrize("is_y_labeled", [True, False])
def test_side_inputs_align_by_label(x, y, is_y_labeled):
    rng = np.random.default_rng(0)
    sides = {
        "sample_weights": rng.uniform(1, 3, 120),
        "covariates": rng.normal(size=120),
        "groups": rng.integers(20, size=120),
    }
    labeled = {key: shuffle_rows(pd.Series(own, NUMBERS.astype(str))) for key, own in sides.items()}
    second = pd.DataFrame(y, NUMBERS) if is_y_labeled else y
    result = daskdep.cca(pd.DataFrame(x, NUMBERS), second, **labeled)
    assert_same_values(result, daskdep.cca(x, y, **sides), 1e-10)


@pytest.fixture(
    params=["dims", "stored", "dask", "stacked", "time_major", "no_index", "table", "year_month"]
)
def make_input(request, tmp_path):
    """Return a function from an ensemble to one of its spellings, and that one's `sample_dim`."""

    def convert(ensemble):
        stacked = ensemble.stack(run=("member", "time"))
        match request.param:
            case "dims":
                return ensemble.transpose("cell", "time", "member"), STACKED[0]
            case "stored":
                path = tmp_path / f"{ensemble.size}.zarr"
                return write_labeled_array(path, "x", ensemble, (2, 7, 3)), STACKED[0]
            case "dask":
                return ensemble.chunk(time=7), STACKED[0]
            case "time_major":
                return ensemble.stack(run=("time", "member")), "run"
            case "no_index":
                return stacked.reset_index("run"), "run"
            case "table":
                return stacked.T.to_pandas(), 0
            case "year_month":
                times = stacked["time"].dt
                levels = {"member": stacked["member"], "year": times.year, "month": times.month}
                index = pd.MultiIndex.from_frame(pd.DataFrame(levels))
                return pd.DataFrame(stacked.T.values, index), 0
        return stacked, "run"

    return convert


def test_lag_stays_within_each_member(x, y, make_input):
    x, y = make_ensemble(x), make_ensemble(y, MONTHS + pd.Timedelta(days=14))
    (x_view, x_dim), (y_view, y_dim) = make_input(x), make_input(y[::-1])
    result = daskdep.cca(x_view, y_view, sample_dim=[x_dim, y_dim], lag=2, n_permutations=0)
    rows = (view.values.reshape(3 * 38, -1) for view in (x[:, :-2], y[:, 2:]))
    assert_same_correlations(result, daskdep.cca(*rows, n_permutations=0))
    assert result.attrs["time_series"]
    assert np.bincount(result["x/scores"]["member"]).tolist() == [0, 38, 38, 38]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_result_of_several_series_is_stored_transformed_and_reused(x, y, tmp_path, calendar):
    times = xr.date_range("1990", periods=40, freq="MS", calendar=calendar)
    x, y = make_ensemble(x, times), make_ensemble(y, times)
    daskdep.cca(x, y, sample_dim=STACKED).to_zarr(tmp_path / "result.zarr")
    result = xr.open_datatree(tmp_path / "result.zarr")
    scores = result["x/scores"]
    assert list(scores["time"].values) == list(x["time"].values) * 3
    np.testing.assert_allclose(daskdep.transform(result, x=x)["x/scores"], scores)
    interleaved = y.stack(run=("time", "member"))
    reused = daskdep.cca(scores, interleaved)
    np.testing.assert_allclose(reused["correlation"][0], result["correlation"][0])
    assert reused.attrs["time_series"]


def test_results_do_not_depend_on_how_members_are_interleaved(x, y):
    views = [make_ensemble(view) for view in (x, y)]
    expected = daskdep.cca(*views, sample_dim=STACKED)
    result = daskdep.cca(*views, sample_dim=["time", "member"])
    np.testing.assert_allclose(result["p_value"], expected["p_value"])
    scores = result["x/scores"].values.reshape(40, 3, -1).swapaxes(0, 1)
    np.testing.assert_allclose(scores.reshape(120, -1), expected["x/scores"])


def test_selection_and_steps_apply_to_a_stacked_view(x, y):
    x, y = make_ensemble(x), make_ensemble(y)
    sel = {"time.month": [1, 2, 3], "member": 2}
    views = (daskdep.View(view, sel=sel, steps=["anomalies"]) for view in (x, y))
    months = (view.sel(member=2, time=MONTHS.month <= 3).groupby("time.month") for view in (x, y))
    expected = daskdep.cca(*(grouped - grouped.mean() for grouped in months), ridge=0)
    assert_same_correlations(daskdep.cca(*views, sample_dim=STACKED, ridge=0), expected)
    with pytest.raises(InputError, match="resample would mix"):
        daskdep.cca(daskdep.View(x, steps=[{"resample": "YS"}]), y, sample_dim=STACKED)


def test_stacked_array_reads_every_range():
    values = np.arange(2 * 3 * 2 * 4).reshape(2, 3, 2, 4)
    stacked = StackedArray(LazyVariable(xr.Variable(list("abcd"), values)), [3, 0, 1])
    expected = values.transpose(3, 0, 1, 2).reshape(24, 2)
    for start, stop in zip(*np.triu_indices(25, 1), strict=True):
        block, _ = stacked.read((slice(start, stop), slice(1, 2)))
        np.testing.assert_array_equal(block, expected[start:stop, 1:])


def draw_independent_ensemble(rng):
    """Members have their own mean, trend and seasonal cycle, the same in all draws."""
    noise = scipy.signal.lfilter([1], [1, -0.7], rng.normal(size=(3, 120, 2)), axis=1)
    time, member = np.arange(120)[:, None], np.arange(3)[:, None, None]
    climate = 5 * member + (member - 1) * time / 15 + 3 * np.cos(2 * np.pi * time / 12 + 2 * member)
    return make_ensemble(noise + climate, pd.date_range("1990", periods=120, freq="MS"))


def test_scheme_shifts_each_member_separately():
    view = draw_independent_ensemble(np.random.default_rng(0))
    inputs = open_views(
        {ViewSpec("x"): view, ViewSpec("y"): view}, InputOptions(sample_dim=STACKED)
    )
    values = view.values.reshape(360, 2)
    scheme = ResamplingScheme.from_dataset(inputs.scan())
    (sample,) = scheme.prepare_test([values, values], np.arange(360))
    members = sample.row_ids // 120
    assert np.bincount(members).tolist() == [117] * 3
    assert (members[sample.draw_permutations(np.random.default_rng(0), 5)] == members).all()


@pytest.mark.slow
def test_independent_ensembles_are_rejected_at_the_nominal_rate():
    rng = np.random.default_rng(0)
    draws = ([draw_independent_ensemble(rng) for _ in "xy"] for _ in range(200))
    p_values = [daskdep.cca(*views, sample_dim=STACKED)["p_value"][0] for views in draws]
    assert 0.01 <= np.mean(np.array(p_values) <= 0.05) <= 0.09
