"""Decodes the spellings of dates that array formats use."""

import re
import warnings

import numpy as np
import pandas as pd
import xarray as xr

IS_SAMPLE_TIME = "is_sample_time"
"""A key in the `attrs` of the coordinate whose dates take precedence along its dimension."""

_CALENDAR_ALIASES = {
    "360": "360_day",
    "365": "noleap",
    "366": "all_leap",
    "no_leap": "noleap",
    "gregorian": "standard",
}
_MONTHS_SINCE = re.compile(
    r"(month|year|common_year|calendar[ _]month|calendar[ _]year)s?\s+since\s+"
    r"(-?\d+)(?:-(\d+))?(?:-(\d+))?",
    re.IGNORECASE,
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T_]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?")
MONTH_TOLERANCE = 0.02
"""A fraction of a year that is written with three decimals is off by up to 0.012 months."""


def holds_dates(variable: xr.Variable) -> bool:
    if variable.dtype != object or not variable.size:
        return variable.dtype.kind == "M"
    return hasattr(variable[(slice(0, 1),) * variable.ndim].to_numpy().flat[0], "calendar")


def decode_times(variable: xr.Variable) -> xr.Variable:
    """Return dates if the `units` of a numeric variable define them, and otherwise `variable`.

    NaN becomes NaT, or None in a calendar that NumPy lacks.
    """
    units = str(variable.attrs.get("units", "")).strip()
    if variable.dtype.kind not in "iuf" or not re.search(r" (since|as) |^julian_day", units, re.I):
        return variable
    numbers = variable.to_numpy().ravel()
    is_valid = np.isfinite(numbers)
    calendar = str(variable.attrs.get("calendar", "standard")).strip().lower()
    try:
        dates = _decode_numbers(numbers[is_valid], units, _CALENDAR_ALIASES.get(calendar, calendar))
    except ValueError, OverflowError:
        return variable
    values = np.full(numbers.shape, None, dates.dtype)
    values[is_valid] = dates
    attrs = {key: item for key, item in variable.attrs.items() if key not in ("units", "calendar")}
    return xr.Variable(variable.dims, values.reshape(variable.shape), attrs)


def _decode_numbers(numbers: np.ndarray, units: str, calendar: str) -> np.ndarray:
    if match := _MONTHS_SINCE.match(units):
        year, month, day = (int(field or 1) for field in match.groups()[1:])
        offsets = numbers.astype(float) * (12 if "year" in match[1].lower() else 1)
        return convert_months(12 * year + max(month, 1) - 1 + (max(day, 1) - 1) / 30 + offsets)
    if units.lower().startswith("julian_day"):
        return pd.to_datetime(numbers.astype(float), unit="D", origin="julian").round("s").values
    if match := re.fullmatch(r"\w+ as (%Y(?:%m(?:%d)?)?)(?:\.%f)?", units):  # Written by CDO.
        days = pd.to_datetime(numbers.astype(np.int64).astype(str), format=match[1])
        fractions = pd.to_timedelta(numbers % 1 if "%d" in units else 0, unit="D")
        return (days + fractions).round("s").values
    if calendar == "standard" and re.search(r"since\s+0+-", units):  # It has no year 0.
        calendar = "proleptic_gregorian"
    numbers = numbers.astype(float) if numbers.dtype.kind == "f" else numbers
    encoded = xr.Variable("time", numbers, {"units": units, "calendar": calendar})
    with warnings.catch_warnings(action="ignore"):
        dates = xr.coders.CFDatetimeCoder(time_unit="us").decode(encoded).to_numpy()
    if dates.dtype.kind not in "MO":
        raise ValueError(f"units={units!r} do not define dates")
    return dates


def convert_months(months: np.ndarray) -> np.ndarray:
    """Convert fractional months since the year 0 to dates. Months are the same in all calendars."""
    months = np.asarray(months)
    nearest = np.rint(months)
    if np.all(np.abs(months - nearest) <= MONTH_TOLERANCE):
        months = nearest
    whole = np.floor(months).astype(np.int64)
    starts = (whole - 12 * 1970).astype("M8[M]")
    seconds = ((starts + np.timedelta64(1, "M")).astype("M8[s]") - starts).astype(np.int64)
    return starts + np.rint((months - whole) * seconds).astype("m8[s]")


def parse_iso_dates(texts: np.ndarray) -> pd.DatetimeIndex | None:
    """Parse text such as 2001-01-31, or WRF's 2001-01-31_06:00:00, if all of `texts` is that."""
    if not all(isinstance(text, str) and _ISO_DATE.fullmatch(text) for text in texts):
        return None
    cleaned = [text.replace("_", " ").removesuffix("Z") for text in texts]
    dates = pd.DatetimeIndex(pd.to_datetime(cleaned, format="ISO8601", errors="coerce"))
    return None if dates.hasnans or dates.empty else dates


def make_period_centers(
    times: xr.Variable, bounds: xr.Variable, cell_methods: str
) -> dict[str, xr.Variable]:
    """Return a coordinate of the periods' centers if `times` are their ends, and otherwise none.

    CESM, for example, stamps the mean of January with February 1. Models also write bounds for
    instantaneous values, so periods under a month count only if `cell_methods` names a statistic.
    """
    if bounds.ndim != 2 or times.ndim != 1 or times.dims[0] not in bounds.dims:
        return {}
    if not (holds_dates(times) and holds_dates(bounds)) or bounds.size != 2 * times.size:
        return {}
    starts, ends = bounds.transpose(times.dims[0], ...).to_numpy().T
    is_valid = ~(pd.isna(starts) | pd.isna(ends) | pd.isna(times.to_numpy()))
    if not is_valid.any() or not np.array_equal(ends[is_valid], times.to_numpy()[is_valid]):
        return {}
    method = re.search(r"time\w*:\s*(\w+)", cell_methods, re.IGNORECASE)
    lengths = ends[is_valid] - starts[is_valid]
    min_length = pd.Timedelta(days=1 if method else 28)
    if (method and method[1] == "point") or pd.to_timedelta(lengths).median() < min_length:
        return {}
    centers = times.to_numpy().copy()
    centers[is_valid] = starts[is_valid] + lengths / 2
    return {f"{times.dims[0]}_center": xr.Variable(times.dims, centers, {IS_SAMPLE_TIME: "true"})}
