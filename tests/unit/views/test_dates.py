"""Dates wherever they are stored, and pairing and lags by period."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions, ViewSpec, open_views

MONTHS = pd.date_range("1990-01-01", periods=48, freq="MS")
DAYS = pd.date_range("2000-02-20", periods=48)


def make_series(times, dim="time", **coords):
    coords = {name: (dim, values) for name, values in coords.items()}
    size = len(next(iter(coords.values()))[1]) if times is None else len(times)
    coords |= {} if times is None else {dim: times}
    return xr.DataArray(np.zeros((size, 2)), coords, (dim, "cell"))


def make_table(index):
    return pd.DataFrame(np.zeros((len(index), 2)), index)


def align(x, y, **options):
    return open_views({ViewSpec("x"): x, ViewSpec("y"): y}, InputOptions(**options))


def list_pairs(x, y, **options):
    return list(
        zip(*(view.row_indices for view in align(x, y, **options).views.values()), strict=True)
    )


def make_range(start, freq, calendar="standard", periods=48):
    return xr.date_range(start, periods=periods, freq=freq, calendar=calendar)


JITTER = pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 48), "s")
SAME_PERIODS = {
    "month_middle": (MONTHS, MONTHS + pd.to_timedelta(MONTHS.days_in_month / 2, "D")),
    "month_end": (MONTHS, pd.period_range("1990-01", periods=48, freq="M").to_timestamp(how="end")),
    "month_any_day": (MONTHS, MONTHS + pd.to_timedelta(np.arange(48) * 7 % 28, "D")),
    "month_rounded": (MONTHS + pd.Timedelta(days=14), MONTHS + JITTER),
    "month_360_day": (MONTHS, make_range("1990-01-30", "ME", "360_day")),
    "month_two_calendars": (make_range("0001", "MS", "noleap"), make_range("0001", "ME", "julian")),
    "month_local_midnight": (MONTHS, MONTHS.tz_localize("Asia/Tokyo")),
    "month_text": (MONTHS + pd.Timedelta(days=14), MONTHS.strftime("%Y-%m-%d")),
    "month_name": (MONTHS, MONTHS.strftime("%b %Y")),
    "month_without_day": (MONTHS, MONTHS.strftime("%Y-%m")),
    "36_hours": (make_range("2001", "36h"), make_range("2001", "36h")),
    "month_yyyymm": (MONTHS, 100 * MONTHS.year + MONTHS.month),
    "season": (make_range("1989-12", "QS-DEC"), make_range("1990-02", "QE-FEB")),
    "season_middle": (
        make_range("1989-12", "QS-DEC"),
        make_range("1990", "QS") + pd.Timedelta(days=14),
    ),
    "quarter": (make_range("1990", "QS"), make_range("1990", "QE")),
    "year": (make_range("1950", "YS"), make_range("1950", "YE", "noleap")),
    "year_number": (make_range("1950-07", "YS-JUL"), np.arange(1950, 1998)),
    "week": (make_range("2001-01-01", "W-MON"), make_range("2001-01-01", "W-SUN")),
    "day": (DAYS, DAYS + pd.Timedelta(hours=12)),
    "day_local_midnight": (DAYS, DAYS.tz_localize("Europe/Helsinki")),
    "three_hours": (make_range("2001", "3h"), make_range("2001-01-01 01:30", "3h", "noleap")),
    "logger_jitter": (make_range("2001", "10min"), make_range("2001", "10min") + JITTER),
}


@pytest.mark.parametrize("lag", [0, 2, -1])
@pytest.mark.parametrize(("x_times", "y_times"), SAME_PERIODS.values(), ids=SAME_PERIODS)
def test_series_pair_and_lag_by_period(x_times, y_times, lag):
    x_rows, y_rows = np.delete(np.arange(48), 20), np.delete(np.arange(48), [0, 30])[::-1]
    pairs = list_pairs(make_series(x_times[x_rows]), make_table(y_times[y_rows]), lag=lag)
    expected = [(row, row + lag) for row in x_rows if row + lag in y_rows]
    assert [(x_rows[i], y_rows[j]) for i, j in pairs] == expected


def test_note_shows_a_pair_only_if_the_stamps_differ():
    x = make_series(MONTHS)
    assert align(x, make_series(MONTHS + pd.Timedelta(days=14))).notes == [
        "Paired the samples by month, such as 1990-01-01 of x with 1990-01-15 of y."
    ]
    assert "Paired" not in " ".join(align(x, x[3:], lag=1).notes)


def test_daily_series_of_different_calendars_skip_the_leap_day():
    x, y = make_series(DAYS), make_series(make_range("2000-02-20", "D", "noleap"))
    assert list_pairs(x, y)[8:10] == [(8, 8), (10, 9)]
    assert list_pairs(x, y, lag=1)[8:10] == [(8, 9), (10, 10)]
    assert list_pairs(y, x, lag=1)[8:10] == [(8, 9), (9, 11)]


def test_lag_counts_the_months_that_a_selection_omits():
    winter = MONTHS[MONTHS.month.isin([12, 1, 2])]
    pairs = list_pairs(make_series(winter), make_series(winter + pd.Timedelta(days=14)), lag=1)
    assert [winter[i].month for i, _ in pairs] == [1, 12, 1, 12, 1, 12, 1]
    assert all(j == i + 1 for i, j in pairs)


@pytest.mark.parametrize(
    ("y_times", "message"),
    [
        (make_range("1990", "D"), "y has one sample per day"),
        (make_range("1990", "YS"), "y has one sample per year"),
        (make_range("1990", "QS-DEC"), "y has one sample per season"),
        (MONTHS[0] + pd.to_timedelta(np.arange(48) ** 1.5 // 1, "D"), "y has several samples"),
    ],
)
def test_different_frequencies_raise(y_times, message):
    with pytest.raises(InputError, match=f"x has one sample per month; {message}.*resample"):
        align(make_series(MONTHS), make_series(y_times))


def test_irregular_dates_pair_with_the_days_that_contain_them():
    rows = np.array([0, 3, 4, 9, 17, 19, 30, 44])
    visits = DAYS[rows] + pd.to_timedelta(rows % 9 + 8, "h")
    assert list_pairs(make_table(visits), make_series(DAYS), lag=1) == list(enumerate(rows + 1))


DATED_VIEWS = {
    "auxiliary": lambda t: make_series(None, "Time", XTIME=t).T,
    "step_counter": lambda t: make_series(np.arange(1, len(t) + 1), "step", valid=t),
    "lead_time": lambda t: make_series(t - t[0], "step", valid_time=t, issued=t[[0] * len(t)]),
    "text": lambda t: make_series(
        None, "Time", Times=t.strftime("%Y-%m-%d_%H:%M:%S").to_numpy("S")
    ),
    "year_and_month": lambda t: make_series(None, "record", year=t.year, month=t.month),
    "table_levels": lambda t: make_table(
        pd.MultiIndex.from_arrays([t.year, t.strftime("%b")], names=["Year", "Month"])
    ),
    "decimal_year": lambda t: make_series(np.round(t.year + (t.month - 1) / 12, 2), "year"),
}


@pytest.mark.parametrize("make_view", DATED_VIEWS.values(), ids=DATED_VIEWS)
def test_dates_are_found_outside_the_index(make_view):
    x, y = make_view(MONTHS[:-1]), make_view(MONTHS[1:])
    assert align(x, y).is_time_series
    assert list_pairs(x, y) == [(row + 1, row) for row in range(46)]
    assert list_pairs(x, make_series(MONTHS), lag=1) == [(row, row + 1) for row in range(47)]


def test_year_dimension_is_a_time_series_with_years_as_labels():
    years = pd.Index(np.arange(1950, 1998), name="year")
    inputs = align(make_series(years, "year").T, make_table(years[2:]))
    assert inputs.is_time_series
    assert list(inputs.labels) == list(years[2:])


def test_several_time_coordinates_raise_until_one_is_chosen():
    x = make_series(None, "run", issued=MONTHS, verified=MONTHS + pd.DateOffset(months=2))
    with pytest.raises(InputError, match=r"issued, verified.*sample_dim"):
        align(x, make_series(MONTHS))
    assert list_pairs(x, make_series(MONTHS), sample_dim=["verified", "time"])[0] == (0, 2)


def test_identifiers_with_dates_pair_by_identifier_and_keep_their_order(x, y):
    ids, dates = [f"s{row}" for row in range(120)], pd.date_range("2000", periods=120, freq="MS")
    order = np.random.default_rng(0).permutation(120)
    dated = xr.DataArray(x, {"sample": ids, "date": ("sample", dates)}, ("sample", "gene"))[order]
    result = daskdep.cca(dated, pd.DataFrame(y, ids))
    expected = daskdep.cca(pd.DataFrame(x, dates), pd.DataFrame(y, dates))
    assert list(result["sample"].values) == list(dated["sample"].values)
    np.testing.assert_allclose(result["x/scores"], expected["x/scores"][order])
    np.testing.assert_allclose(result["p_value"], expected["p_value"])


def test_unordered_dates_of_identified_samples_are_annotations():
    births = DAYS[0] - pd.to_timedelta(np.random.default_rng(0).permutation(48) ** 2, "D")
    x = make_series(np.arange(1001, 1049), "patient", born=births)
    assert not align(x, make_table(np.arange(1001, 1049)), sample_dim=0).is_time_series


def test_lag_against_an_unlabeled_view_follows_the_dates():
    dates = MONTHS.delete(20)[::-1]
    pairs = list_pairs(make_table(dates), np.zeros((47, 2)), lag=1)
    assert len(pairs) == 45
    assert all(dates[j] == dates[i] + pd.DateOffset(months=1) for i, j in pairs)


def test_identifiers_that_resemble_dates_stay_labels():
    ids = pd.Index([f"{2001 + row**2}-01-0{1 + row % 3}" for row in range(12)], name="subject_id")
    assert not align(make_table(ids), make_table(ids[::-1])).is_time_series


def test_outer_join_spans_the_periods_of_both_calendars():
    specs = [ViewSpec(name, allows_missing_samples=True) for name in "xy"]
    views = make_series(MONTHS[2:]), make_series(make_range("1990", "ME", "360_day", 40))
    inputs = open_views(dict(zip(specs, views, strict=True)), InputOptions(join="outer"))
    assert inputs.labels.to_period("M").equals(MONTHS.to_period("M"))


def test_dates_do_not_pair_with_row_numbers():
    with pytest.raises(InputError, match="share no sample label"):
        align(make_table(MONTHS), make_table(range(48)))
