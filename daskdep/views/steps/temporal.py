"""The time axis of a view, as the steps anomalies, detrend and resample use it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep.views.labels import format_labels, get_coordinate_index, has_dates
from daskdep.views.steps.arguments import CalendarPeriod, Resample

PERIOD_COUNTS = {"month": 12, "dayofyear": 366, "season": 4, "hour": 24, "month_hour": 12 * 24}
EPOCH = "2000-01-01"


class Bins(NamedTuple):
    """The periods of a resampled series that have rows."""

    dates: pd.Index
    row_offsets: np.ndarray


def require_dates(view: str, step: str, times: pd.Index) -> None:
    if not has_dates(times) or pd.isna(np.asarray(times)).any():
        raise InputError(
            f"The step {step} needs a date for every sample of {view}; its labels are "
            f"{format_labels(times)}."
        )


def choose_period(dates: pd.Index) -> CalendarPeriod:
    """Return the calendar period of the climatology that matches the sampling interval."""
    intervals = np.diff(np.unique(convert_to_numbers(dates)))
    days = np.median(intervals) if len(intervals) else np.inf
    return "month_hour" if days < 1 else "dayofyear" if days == 1 else "month"


def compute_period_codes(dates: pd.Index, period: CalendarPeriod) -> np.ndarray:
    """Return each date's row in a climatology."""
    month, hour = np.asarray(dates.month), np.asarray(dates.hour)
    codes = {
        "month": month - 1,
        "dayofyear": np.asarray(dates.day_of_year) - 1,
        "season": month % 12 // 3,
        "hour": hour,
        "month_hour": 24 * (month - 1) + hour,
    }
    return codes[period].astype(np.int16)


def convert_to_numbers(times: pd.Index) -> np.ndarray:
    """Return days since `EPOCH` in the dates' own calendar, or numeric labels as they are."""
    if not has_dates(times):
        return times.to_numpy(np.float64)
    epoch = pd.Timestamp(EPOCH) if times.dtype.kind == "M" else times.date_type(2000, 1, 1)
    return np.asarray((times - epoch) / pd.Timedelta(days=1), np.float64)


def make_bins(view: str, dates: pd.Index, step: Resample) -> Bins:
    """Group sorted dates into the periods of xarray's `resample`, with its labels."""
    try:
        sizes = xr.DataArray(np.ones(len(dates)), {"time": dates}, "time").resample(time=step.freq)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(
            f'resample of {view} needs a pandas frequency, such as "MS", "QS-DEC" or "YS"; got '
            f"{step.freq!r}."
        ) from error
    starts = {label: rows.start for label, rows in sizes.groups.items()}  # type: ignore[union-attr]
    labels = get_coordinate_index(xr.IndexVariable("time", list(starts)))
    return Bins(labels, np.array([*starts.values(), len(dates)]))
