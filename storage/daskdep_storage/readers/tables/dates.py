"""Recognizes dates in one column, or in several columns such as a date and a time.

pandas parses the cells, but with explicit formats: its own inference resolves an ambiguous day and
month silently, and accepts identifiers such as 1001-02.
"""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import (
    is_id_name,
    is_specific_id_name,
    is_time_name,
    normalize_name,
)
from daskdep_storage.readers.tables.month_names import (
    ENGLISH_MONTHS,
    MONTH_NUMBERS,
    SEASON_MONTHS,
    fold_text,
)

CLOCK = re.compile(
    r"(?:(?<=\d)T|(?<=/\d{4}):|(?<![\d:]))(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AP]M)?"
    r"(?:\s*(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?)?)(?:\s*(?:Z|[A-Z]{1,3}[TC])\b)?",
    re.IGNORECASE,
)
"""A time of day. The group includes a UTC offset, but not the name of a time zone."""
CLOCK_WITHOUT_COLONS = re.compile(r"(?<=\d\d[ _T])(\d\d?)([-.h])(\d\d)(?:(?:\2|m)(\d\d)s?)?$")
"""Such as 13.30.00 or 13-30-00 after a date, as in file names and some locales."""
ORDINAL_DATE = re.compile(r"(\d{4})[-/.]([0-3]\d\d)")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?|\d{8}T\d{4}.*")
DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%Y m %m", "%b %Y", "%Y %b", "%b %y", "%G w %V %u", "%Y %m %d %H"),
    "%Y day %j",
)
"""The orders of the fields, after `_normalize_date` has replaced the separators by spaces."""
FALLBACK_FORMAT = "%y %m %d"
"""Most dates with a two-digit year are valid in this rare order too, which makes none ambiguous."""
COMPACT_DATE = re.compile(r"(\d{4})(\d\d)(?:(\d\d)(?:[ _T-]?(\d\d)(\d\d)?(\d\d)?)?)?")
CONVENTIONAL_DATE = re.compile(r"\d{4}\D+\d+\D+\d.*|\d+\D+\d+\D+\d{4}.*|\d+/\d+/\d+|.*:\d\d.*")
"""Spellings that identifiers rarely have. The same holds for any date with a month name."""
PLAUSIBLE_YEARS = range(1700, 2301)
MAX_INVALID_FRACTION = 0.1
"""Labels with a smaller fraction of invalid dates are dates, and the invalid ones are errors."""
MIN_REGULAR_FRACTION = 0.6
"""The fraction of its time steps that a regular series has. Trading days are 0.69 of all days."""
EPOCHS = {
    (3e4, 7e4): (86400, "1899-12-30"),
    (6e8, 4e9): (1, "1970-01-01"),
    (6e11, 4e12): (1e-3, "1970-01-01"),
    (6e14, 4e15): (1e-6, "1970-01-01"),
    (6e17, 4e18): (1e-9, "1970-01-01"),
}
"""By range of values, the seconds per unit and the origin of spreadsheet and Unix times."""
DATE_PART_NAMES = {
    "year": "year|yr|yy|yyyy|jahr|année|año|anno|ano",
    "month": "month|mon|mo|mm|seas|season|monat|mois|mes|mese|mês",
    "day": "day|dy|dd|da|tag|jour|día|giorno|dia",
    "day_of_year": "doy|yday|jday|day.?of.?year",
    "quarter": "quarter|qtr",
    "hour": "hour|hr|hh",
    "minute": "minute|mn|mi|mm|min",
    "second": "second|sec|ss",
}

_IGNORED_WORDS = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|st|nd|rd|th|of|de|at|t")


def parse_dates(
    column: pd.Series, name: Hashable, *, is_partial: bool = False
) -> pd.DatetimeIndex | None:
    """Return the dates in a column of text or numbers, or None if it holds other labels.

    With `is_partial`, the column is a batch, and any of its valid readings is returned.
    """
    if column.dtype.kind in "iuf":
        return _parse_numeric_dates(column, name)
    sample = cells.sample_cells(column.iloc[:: len(column) // 20 + 1])
    if sample and all(re.fullmatch(r"\d{19}", text) for text in sample):  # Unix nanoseconds.
        return _parse_numeric_dates(pd.to_numeric(column, errors="coerce").astype(float), name)
    readings = _parse_with_formats(pd.Series(sample, dtype=object), DATE_FORMATS)
    formats = [key for key, dates in readings.items() if dates.notna().mean() > 0.5]
    if not formats:
        return None
    example = sample[int(readings[formats[0]].notna().argmax())]
    if re.fullmatch(r"\d+\.\d+\.\d+.*", example):
        formats = [key for key in formats if not key.startswith("%m")] or formats
    readings = _parse_with_formats(column, tuple(formats))
    invalid_counts = {key: column[dates.isna()].count() for key, dates in readings.items()}
    min_invalid_count = min(invalid_counts.values())
    if min_invalid_count >= MAX_INVALID_FRACTION * len(column):
        return None
    readings = {
        key: dates
        for key, dates in readings.items()
        if invalid_counts[key] == min_invalid_count
        and _is_plausible(dates, name, "%b" in key or bool(CONVENTIONAL_DATE.fullmatch(example)))
    }
    if not is_time_name(name):  # 2021-001 is more often a serial number than a day.
        readings.pop("%Y day %j", None)
    if is_partial or not readings:
        return next(iter(readings.values()), None)
    return _choose_reading(column, readings)


def _parse_with_formats(column: pd.Series, formats: tuple[str, ...]) -> dict[str, pd.DatetimeIndex]:
    """Return the reading in each format. Time zones are converted to UTC."""
    texts = column.to_numpy(object, na_value="")
    if not len(texts):
        return {}
    if ISO_DATE.fullmatch(texts[0]):
        dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        if not dates.hasnans:
            return {DATE_FORMATS[0]: dates.tz_convert(None)}
    days, clocks = zip(*map(_split_clock, texts), strict=True)
    day_codes, distinct_days = pd.factorize(np.array(days, object))
    normalized, offsets = list(map(_normalize_date, distinct_days)), parse_clocks(pd.Series(clocks))
    return {key: _parse_days(normalized, key)[day_codes] + offsets for key in formats}


def _split_clock(text: str) -> tuple[str, str]:
    if compact := COMPACT_DATE.fullmatch(text):
        year, month, day, *clock = compact.groups()
        return f"{year} {month} {day or ''}", ":".join(part or "00" for part in clock)
    if len(re.findall(r"\d+", text)) > 3:
        text = CLOCK_WITHOUT_COLONS.sub(lambda m: f"{m[1]}:{m[3]}:{m[4] or '00'}", text)
    match = CLOCK.search(text)
    return (f"{text[: match.start()]} {text[match.end() :]}", match[1]) if match else (text, "0:00")


def _normalize_date(text: str) -> str:
    """Reduce a date to its fields. A quarter becomes its first month, and a week its Monday."""
    if ordinal := ORDINAL_DATE.fullmatch(text.strip()):
        return f"{ordinal[1]} day {ordinal[2]}"
    text = re.sub(r"^([1-4])q", r"q\1 ", fold_text(text))
    text = re.sub(r"q([1-4])(?!\d)", lambda m: f" {ENGLISH_MONTHS[3 * int(m[1]) - 3]} ", text)
    tokens = re.findall(r"\d+|[a-z]+", text)
    fields = [
        ENGLISH_MONTHS[MONTH_NUMBERS[token] - 1][:3] if token in MONTH_NUMBERS else token
        for token in tokens
        if not _IGNORED_WORDS.fullmatch(token)
    ]
    if len(fields) == 1 and (compact := COMPACT_DATE.fullmatch(fields[0])):
        fields = [part for part in compact.groups() if part]
    return " ".join([*fields, "1"] if "w" in fields and len(fields) == 3 else fields)


def _parse_days(texts: list[str], date_format: str) -> pd.DatetimeIndex:
    dates = pd.to_datetime(texts, format=date_format, errors="coerce")
    years = np.unique(dates.dropna().year)
    if "%y" in date_format and len(years) > 1:
        # A two-digit year has no century. The series begins after the longest gap in the years.
        gaps = np.diff(years, append=years[0] + 100)
        dates = dates.where(dates.year <= years[gaps.argmax()], dates - pd.DateOffset(years=100))
    return dates


def parse_clocks(column: pd.Series) -> pd.TimedeltaIndex:
    """Return the time since midnight, or NaT for a cell that is no time of day."""
    codes, distinct = pd.factorize(column.astype(str), use_na_sentinel=False)
    midnight = pd.Timestamp("2000-01-01", tz="UTC")
    matches = (CLOCK.fullmatch(str(text)) for text in distinct)
    stamps = [_make_timestamp(match[1]) if match else "" for match in matches]
    times = pd.to_datetime(stamps, format="mixed", errors="coerce", utc=True)
    return (times - midnight)[codes]


def _make_timestamp(clock: str) -> str:
    """Loggers write the end of a day as 24:00."""
    clock = re.sub(r"utc|gmt", "", clock.lower()).replace(",", ".")
    return f"2000-01-02 00{clock[2:]}" if clock.startswith("24:") else f"2000-01-01 {clock}"


def is_regular(dates: pd.DatetimeIndex) -> bool:
    """Return whether the dates fill most of their range, at the first decile of their steps."""
    steps = np.diff(np.unique(dates.dropna().asi8)).astype(float)
    if len(steps) < 2:
        return False
    return np.quantile(steps, 0.1) * len(steps) >= MIN_REGULAR_FRACTION * steps.sum()


def _is_plausible(dates: pd.DatetimeIndex, name: Hashable, is_conventional: bool) -> bool:
    """Return whether labels that parse as dates are dates, and not identifiers such as 2001-03."""
    if is_time_name(name):
        return True
    has_plausible_years = all(date.year in PLAUSIBLE_YEARS for date in (dates.min(), dates.max()))
    if is_conventional:
        return (has_plausible_years and not is_id_name(name)) or is_regular(dates)
    return has_plausible_years and is_regular(dates) and not is_specific_id_name(name)


def _choose_reading(column: pd.Series, readings: dict[str, pd.DatetimeIndex]) -> pd.DatetimeIndex:
    """If both the day and the month can come first, the only regular series is the right one."""
    is_ambiguous = len(readings) > 1
    regular = {k: d for k, d in readings.items() if is_ambiguous and is_regular(d.normalize())}
    remaining = regular or readings
    first, *others = [d for key, d in remaining.items() if key != FALLBACK_FORMAT] or [
        remaining[FALLBACK_FORMAT]
    ]
    if len(invalid := column[first.isna()].dropna()):
        raise InputError(
            f"the label {invalid.iloc[0]!r} is not a date like the others, such as "
            f"{column[first.notna()].iloc[0]!r}."
        )
    for dates in others:
        if not dates.equals(first):
            raise InputError(
                f"dates such as {column[dates != first].iloc[0]} could have the day or the month "
                "first. Write them as 2024-01-31."
            )
    return first


def _parse_numeric_dates(column: pd.Series, name: Hashable) -> pd.DatetimeIndex | None:
    """Parse 20240131, or under a name such as date or timestamp a count since an epoch."""
    low, high = column.min(), column.max()
    if column.dtype.kind != "f" and COMPACT_DATE.fullmatch(str(low)):
        dates = parse_dates(column.astype(str), name)
        if dates is not None and dates.max().year in PLAUSIBLE_YEARS:
            return dates
    words = re.findall("[a-z]+", normalize_name(name))
    for (lower, upper), (seconds, origin) in EPOCHS.items():
        is_named = is_time_name(name) if seconds <= 1 else bool({"date", "datetime"} & set(words))
        if is_named and lower <= low and high < upper:
            dates = pd.Timestamp(origin) + pd.to_timedelta(column.to_numpy(float) * seconds, "s")
            return dates.round("s" if seconds > 1 else "us")
    return None


def find_date_parts(names: Mapping[int, Hashable]) -> dict[str, int]:
    """Return the columns that are named like the parts of a date, from the year down."""
    remaining = {column: normalize_name(name) for column, name in names.items()}
    parts: dict[str, int] = {}
    for unit, pattern in DATE_PART_NAMES.items():
        is_applicable = {
            "day": "month" in parts,
            "day_of_year": "day" not in parts,
            "quarter": len(parts) == 1,
            "hour": "day" in parts or "day_of_year" in parts,
            "minute": "hour" in parts,
            "second": "minute" in parts,
        }.get(unit, unit == "year" or bool(parts))
        matches = (column for column, name in remaining.items() if re.fullmatch(pattern, name))
        if is_applicable and (column := next(matches, None)) is not None:
            parts[unit] = column
            del remaining[column]
        elif not parts:
            break
    return parts


def assemble_dates(parts: Mapping[str, pd.Series]) -> pd.DatetimeIndex | None:
    """Return the dates that columns such as year, month and day give, if all are valid."""
    fields = {unit: _convert_date_part(unit, column) for unit, column in parts.items()}
    if not all(map(cells.holds_integers, fields.values())):
        return None
    year, hour = fields["year"], fields.get("hour")
    if hour is not None and hour.max() > 24 and "minute" not in fields:  # 1330 is 13:30.
        fields["hour"], fields["minute"] = hour // 100, hour % 100
    if year.max() < 100:
        year = year + np.where(year < 69, 2000, 1900)  # The rule of strptime.
    if "quarter" in fields:
        fields["month"] = 3 * fields.pop("quarter") - 2
    day_offsets = fields.pop("day_of_year", year * 0 + 1) - 1
    frame = pd.DataFrame({"month": 1, "day": 1} | fields | {"year": year})
    dates = pd.to_datetime(frame, errors="coerce") + pd.to_timedelta(day_offsets, "D")
    return None if dates.hasnans else pd.DatetimeIndex(dates)


def _convert_date_part(unit: str, column: pd.Series) -> pd.Series:
    if column.dtype.kind in "iuf":
        return column.astype(float)
    texts = column.astype(str).map(fold_text, na_action="ignore").str.removeprefix("q")
    numbers = pd.to_numeric(texts, errors="coerce")
    return numbers.fillna(texts.map(MONTH_NUMBERS | SEASON_MONTHS)) if unit == "month" else numbers
