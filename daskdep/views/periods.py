"""Numbers the periods of dated series, so that they pair whatever their stamps and calendars."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from daskdep.errors import InputError

SECOND = 10**6
DAY = 86_400 * SECOND
"""Times are in microseconds."""
MIDNIGHT_TOLERANCE = DAY // 16
"""It covers rounding in float32, and daylight saving time in dates that were converted to UTC."""
MIN_EVIDENT_COUNT = 4
"""Fewer dates do not show whether a gap is the frequency or a missing period."""
MONTH_END_DAY = 28


class Frequency(NamedTuple):
    """The length of a period. A composite has about `step` days, like a pentad or a dekad."""

    unit: Literal["month", "day", "composite", "second"]
    step: int

    @property
    def microseconds(self) -> int:
        return self.step * {"month": 30 * DAY, "second": SECOND}.get(self.unit, DAY)

    def __str__(self) -> str:
        sizes = {"month": {"year": 12}, "second": {"hour": 3600, "minute": 60}}.get(self.unit, {})
        base = "day" if self.unit == "composite" else self.unit
        unit, size = next(item for item in (sizes | {base: 1}).items() if self.step % item[1] == 0)
        text = unit if self.step == size else f"{self.step // size} {unit}s"
        return {"3 months": "season", "7 days": "week"}.get(text, text)


@dataclass(frozen=True)
class _Timeline:
    """Dates as microseconds since 1970 in their own calendar."""

    microseconds: np.ndarray
    calendar: str | None

    @classmethod
    def from_dates(cls, dates: pd.Index) -> _Timeline:
        if isinstance(dates, pd.DatetimeIndex):
            return cls(dates.to_numpy().astype("M8[us]").astype(np.int64), None)
        calendar = None if dates.calendar == "proleptic_gregorian" else dates.calendar
        return cls(np.asarray(dates.asi8), calendar)

    @cached_property
    def days(self) -> np.ndarray:
        return _floor_times(self.microseconds, DAY, MIDNIGHT_TOLERANCE)

    @cached_property
    def months_and_days(self) -> tuple[np.ndarray, np.ndarray]:
        return _split_days(self.days, self.calendar)


def _floor_times(times: np.ndarray, step: int, tolerance: int) -> np.ndarray:
    """Return each time's period. Times that scatter around the periods' starts are rounded."""
    offsets = times % step
    is_early, is_late = offsets >= step - tolerance, offsets <= tolerance
    is_scattered = is_late.any() and (is_early | is_late).all()
    return (times + tolerance * is_scattered) // step


def _split_days(days: np.ndarray, calendar: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Convert days since 1970 to months since the year 0, and days of the month."""
    if calendar is None:
        months = days.astype("M8[D]").astype("M8[M]")
        first_days = months.astype("M8[D]").astype(np.int64)
        return months.astype(np.int64) + 12 * 1970, days - first_days + 1
    import cftime

    distinct, inverse = np.unique(days, return_inverse=True)
    dates = cftime.num2date(distinct, "days since 1970-01-01", calendar)
    fields = np.array([(12 * date.year + date.month - 1, date.day) for date in dates])[inverse]
    return fields[:, 0], fields[:, 1]


def infer_frequency(dates: pd.Index) -> Frequency | None:
    """Return the frequency of one series, which may have gaps, or None if it is irregular."""
    timeline = _Timeline.from_dates(dates.dropna())
    timeline = _Timeline(_sort_distinct(timeline.microseconds), timeline.calendar)
    if len(timeline.microseconds) < 2:
        return None
    gaps = np.diff(timeline.microseconds)
    step = int(gaps.min())
    is_exact = _is_majority(gaps == step) and not (gaps % step).any()
    if is_exact and step % DAY and not step % SECOND and step < MONTH_END_DAY * DAY:
        return Frequency("second", step // SECOND)
    if not (day_gaps := np.diff(timeline.days)).all():
        return _infer_subdaily_frequency(timeline.microseconds)
    months, days = timeline.months_and_days
    if (gaps := np.diff(months)).all():
        year_gaps = np.diff(months // 12)
        if year_gaps.all() and (gaps % 12).any() and _is_majority(abs(gaps - 12) <= 3):
            return Frequency("month", 12)
        if np.ptp(days) <= 31 - MONTH_END_DAY or _is_majority(gaps == 1):
            return Frequency("month", int(np.gcd.reduce(gaps)))
    step, median = int(day_gaps.min()), int(np.median(day_gaps))
    if _is_majority(day_gaps == step) and not (day_gaps % step).any():
        return Frequency("day", step)
    if median >= 5 and np.mean(abs(day_gaps - median) <= median / 5) >= 0.8:
        return Frequency("composite", median)
    return None


def _sort_distinct(values: np.ndarray) -> np.ndarray:
    """Unlike `numpy.unique`, it is fast on sorted values."""
    values = np.sort(values, kind="stable")
    return values[np.diff(values, prepend=values[:1] - 1) > 0]


def _is_majority(mask: np.ndarray) -> bool:
    return bool(2 * mask.sum() >= len(mask))


def _infer_subdaily_frequency(times: np.ndarray) -> Frequency | None:
    """The step is the divisor of a day that is nearest to the shortest gaps, which may jitter."""
    gaps = np.diff(times)
    is_step = gaps < 1.5 * gaps.min()
    divisors = np.flatnonzero(86_400 % np.arange(1, 86_400) == 0) + 1
    errors = np.abs(gaps[is_step].mean() / (divisors * SECOND) - 1)
    step = int(divisors[errors.argmin()]) * SECOND
    deviations = (times - times[0] + step // 2) % step - step // 2
    is_regular = errors.min() < 0.02 and _is_majority(is_step) and np.ptp(deviations) < step / 2
    return Frequency("second", step // SECOND) if is_regular else None


class PeriodKeys(NamedTuple):
    """For each view, values that are equal for rows in the same period."""

    keys: dict[str, pd.Index]
    frequency: Frequency | None
    is_lagged: bool
    """Whether the keys of y are those of `lag` periods earlier. Irregular dates are not shifted."""


def compute_period_keys(
    dates: Mapping[str, pd.Index], longest_series: Mapping[str, pd.Index], lag: int
) -> PeriodKeys:
    """`longest_series` holds those of each view's `dates` from which its frequency is inferred."""
    timelines = {name: _Timeline.from_dates(own) for name, own in dates.items()}
    has_one_calendar = len({timeline.calendar for timeline in timelines.values()}) == 1
    frequency = _find_common_frequency(longest_series)
    if frequency is None:
        if all(isinstance(own, pd.DatetimeIndex) for own in dates.values()):
            return PeriodKeys(dict(dates), None, is_lagged=False)
        keys = {
            name: pd.Index(_encode_times(own.microseconds, own.calendar, has_one_calendar))
            for name, own in timelines.items()
        }
        return PeriodKeys(keys, None, is_lagged=False)
    is_lagged, keys = frequency.unit != "composite", {}
    month_offset = _choose_month_offset(frequency, list(timelines.values()))
    for name, timeline in timelines.items():
        shift = lag if name == "y" and is_lagged else 0
        if frequency.unit == "month":
            periods = (timeline.months_and_days[0] + month_offset) // frequency.step - shift
        else:
            starts = _find_period_starts(timeline, frequency, has_one_calendar)
            starts = starts - shift * frequency.microseconds
            periods = _encode_times(starts, timeline.calendar, has_one_calendar)
        keys[name] = pd.Index(periods)
    return PeriodKeys(keys, frequency, is_lagged)


def _choose_month_offset(frequency: Frequency, timelines: list[_Timeline]) -> int:
    """Return 1 for seasons, which start in December, and 0 for periods of the calendar year.

    Only a quarter is stamped with the end of March, June, September or December.
    """
    if frequency not in (("month", 3), ("month", 6)):
        return 0
    stamps = (timeline.months_and_days for timeline in timelines)
    return int(
        not any(((months % 3 == 2) & (days >= MONTH_END_DAY)).all() for months, days in stamps)
    )


def _find_period_starts(
    timeline: _Timeline, frequency: Frequency, has_one_calendar: bool
) -> np.ndarray:
    """A week starts on Monday. Other periods of several days have no standard start."""
    if frequency.unit == "second":
        step = frequency.microseconds
        return _floor_times(timeline.microseconds, step, step // 4) * step
    days = timeline.days
    return (days - (days + 3) % 7 if frequency == ("day", 7) and has_one_calendar else days) * DAY


def _encode_times(times: np.ndarray, calendar: str | None, has_one_calendar: bool) -> np.ndarray:
    """If the calendars differ, count as if every month had 31 days."""
    if has_one_calendar:
        return times
    months, days = _split_days(times // DAY, calendar)
    return (31 * months + days) * DAY + times % DAY


def _find_common_frequency(series: Mapping[str, pd.Index]) -> Frequency | None:
    """An irregular or short series takes the others' frequency, if it has one date per period."""
    inferred = {name: own for name, dates in series.items() if (own := infer_frequency(dates))}
    evident = {
        name: own for name, own in inferred.items() if len(series[name]) >= MIN_EVIDENT_COUNT
    }
    if len({own.microseconds for own in evident.values()}) > 1:
        raise _make_frequency_error(
            {name: f"one sample per {own}" for name, own in evident.items()}
        )
    timelines = {name: _Timeline.from_dates(dates) for name, dates in series.items()}
    if not inferred:
        has_plain_dates = any(np.ptp(own.microseconds % DAY) == 0 for own in timelines.values())
        has_distinct_days = all(pd.Index(own.days).is_unique for own in timelines.values())
        return Frequency("composite", 1) if has_plain_dates and has_distinct_days else None
    reference, frequency = min(
        (evident or inferred).items(), key=lambda item: (item[1].microseconds, item[1].unit)
    )
    offset = _choose_month_offset(frequency, list(timelines.values()))
    for name, timeline in timelines.items():
        if frequency.unit == "month":
            periods = (timeline.months_and_days[0] + offset) // frequency.step
        else:
            periods = _find_period_starts(timeline, frequency, has_one_calendar=True)
        if len(_sort_distinct(periods)) == len(_sort_distinct(timeline.microseconds)):
            continue
        if (
            evident
            and np.median(np.diff(np.sort(timeline.microseconds))) < frequency.microseconds / 2
        ):
            descriptions = {reference: "one sample", name: "several samples"}
            raise _make_frequency_error(
                {view: f"{text} per {frequency}" for view, text in descriptions.items()}
            )
        return None
    return frequency


def _make_frequency_error(descriptions: Mapping[str, str]) -> InputError:
    details = "; ".join(f"{name} has {text}" for name, text in descriptions.items())
    return InputError(
        f"The views have different frequencies: {details}. Average the finer one with the resample "
        'step, as in View(x, steps=[{"resample": "MS"}]), or select the same periods in both.'
    )
