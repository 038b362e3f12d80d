"""Finds dates among coordinates, and in labels that are numbers."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from daskdep.errors import InputError
from daskdep_storage.cf_times import MONTH_TOLERANCE, convert_months

YEAR_NAMES = ("year", "years", "yr")
DATE_PARTS = ("year", "season", "month", "day", "hour", "minute")
_SEASON_MONTHS = {"DJF": 1, "MAM": 4, "JJA": 7, "SON": 10}
MAX_YEAR = 9999
_DATE_LIKE = re.compile(r"(\d{1,4}|[A-Za-z]{3,9},?)[-/. ]\w|\d{4}[QqMW]?\d")
"""Spares the parser most identifiers."""


def has_dates(index: pd.Index | None) -> bool:
    """Return whether the labels, or one of their levels, are dates."""
    if isinstance(index, pd.MultiIndex):
        return any(has_dates(level) or _holds_cftime(level) for level in index.levels)
    return isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex)


def _holds_cftime(index: pd.Index) -> bool:
    return len(index) > 0 and hasattr(index[0], "calendar")


def parse_text_dates(labels: pd.Index, name: object) -> pd.DatetimeIndex | None:
    """Parse text as the labels of a table file are parsed. Ambiguous dates remain labels."""
    if not len(labels) or not isinstance(labels[0], str) or not _DATE_LIKE.match(labels[0]):
        return None
    from daskdep_storage.readers.tables.dates import parse_dates

    try:
        return parse_dates(pd.Series(labels.to_numpy(object), dtype=object), name or "")
    except InputError:
        return None


def get_date_part(name: object) -> str | None:
    """Return the one of `DATE_PARTS` that a coordinate with this name holds."""
    part = "year" if str(name).lower() in YEAR_NAMES else str(name).lower()
    return part if part in DATE_PARTS else None


def convert_years(years: pd.Index) -> pd.DatetimeIndex | None:
    """Convert whole or decimal years to dates."""
    if years.dtype == object and years.inferred_type == "string":
        years = pd.Index(pd.to_numeric(years, errors="coerce"))
    if years.dtype.kind not in "iuf" or not ((years >= 0) & (years <= MAX_YEAR)).all():
        return None
    months = 12 * years.to_numpy(float)
    # Two decimals, as in 1980.08 for February, are off by up to 0.06 months.
    if np.all(np.abs(months - np.rint(months)) <= 3 * MONTH_TOLERANCE):
        months = np.rint(months)
    return pd.DatetimeIndex(convert_months(months))


def convert_to_gregorian(dates: pd.Index) -> pd.DatetimeIndex:
    """Keep the fields of each date. A day that its month lacks becomes the last of that month."""
    months = pd.DatetimeIndex(convert_months(12.0 * dates.year + dates.month - 1))
    days = np.minimum(dates.day, months.days_in_month) - 1
    seconds = 86_400 * days + 3600 * dates.hour + 60 * dates.minute + dates.second
    return months + pd.to_timedelta(np.asarray(seconds), unit="s")


def convert_numbers_to_dates(labels: pd.Index) -> pd.DatetimeIndex | None:
    """Read labels as years, YYYYMM or YYYYMMDD. Only a view with dates is evidence for that."""
    numbers = pd.Index(pd.to_numeric(labels, errors="coerce"))
    if labels.dtype.kind not in "iufO" or numbers.hasnans:
        return None
    if numbers.max() <= MAX_YEAR:
        return convert_years(numbers) if numbers.min() >= 1000 else None
    digits = numbers.astype(np.int64).astype(str)
    if (numbers % 1 != 0).any() or set(digits.str.len()) not in ({6}, {8}):
        return None
    dates = pd.to_datetime(digits, format="%Y%m%d"[: len(digits[0]) - 2], errors="coerce")
    return None if dates.hasnans else dates


def combine_date_parts(columns: Mapping[str, pd.Index]) -> tuple[pd.Index, list[str]] | None:
    """Return the dates that columns such as year and month define, and those columns' names."""
    names = {part: name for name in columns if (part := get_date_part(name))}
    if "year" not in names or (years := convert_years(columns[names["year"]])) is None:
        return None
    parts = {"year": np.asarray(years.year)}
    if "month" not in names and "season" in names:
        names["month"] = names["season"]
    for part in DATE_PARTS[2:]:
        if part not in names:
            break
        values = columns[names[part]]
        parts[part] = np.asarray(_convert_month_names(values) if part == "month" else values)
    if len(parts) == 1:
        return years, [names["year"]]
    fields = pd.DataFrame({"day": 1} | parts).apply(pd.to_numeric, errors="coerce")
    is_valid = fields.notna().all(axis=None) and fields["month"].between(1, 12).all()
    if not is_valid or not fields["day"].between(1, 31).all():
        return None
    months = convert_months(np.asarray(12 * fields["year"] + fields["month"] - 1, float))
    days = pd.DatetimeIndex(months) + pd.to_timedelta(fields["day"].to_numpy() - 1, unit="D")
    if not np.array_equal(days.day, fields["day"]):
        return None
    minutes = 60 * fields.get("hour", 0) + fields.get("minute", 0)
    dates = days + pd.to_timedelta(np.broadcast_to(minutes, len(days)), unit="min")
    return dates, [names[part] for part in parts]


def _convert_month_names(months: pd.Index) -> pd.Index:
    if months.dtype != object:
        return months
    abbreviations = pd.date_range("2000", periods=12, freq="MS").month_name().str[:3].str.upper()
    numbers = _SEASON_MONTHS | dict(zip(abbreviations, range(1, 13), strict=True))
    return months.map(lambda name: numbers.get(str(name)[:3].upper(), name))


def choose_time_coordinate(
    dim: str, candidates: Mapping[str, pd.Index], attrs: Mapping[str, Mapping]
) -> str | None:
    """Return the name of the auxiliary coordinate that dates the entries of `dim`.

    Several that differ are an error if they are sorted, and otherwise mere annotations.
    """
    names = list(candidates)
    max_count = max((candidates[name].nunique() for name in names), default=0)
    preferences: list[Callable[[str], bool]] = [
        lambda name: candidates[name].nunique() > 1,
        lambda name: attrs[name].get("standard_name") == "time",
        lambda name: attrs[name].get("axis") == "T",
        lambda name: name.lower() in ("time", "valid_time", "date"),
        lambda name: candidates[name].nunique() == max_count,
        lambda name: is_sorted(candidates[name]),
    ]
    for is_preferred in preferences:
        names = list(filter(is_preferred, names)) or names
    if all(_agree_to_rounding(candidates[name], candidates[names[0]]) for name in names[1:]):
        return names[0] if names else None
    if is_sorted(candidates[names[0]]):
        raise InputError(
            f"Several coordinates of the dimension {dim!r} hold dates: {', '.join(names)}. Pass "
            "one of these as sample_dim."
        )
    return None


def _agree_to_rounding(first: pd.Index, second: pd.Index) -> bool:
    """WRF, for example, stores its times both as text and as minutes in float32."""
    if first.equals(second) or type(first) is not type(second) or first.dtype == object:
        return first.equals(second)
    return bool(abs(first - second).max() <= pd.Timedelta(minutes=1))


def is_sorted(index: pd.Index) -> bool:
    index = index.dropna()
    return index.is_monotonic_increasing or index.is_monotonic_decreasing
