"""Regressors for the calendar and a smooth trend of a time series."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.views.labels import has_dates
from daskdep.views.sample_labels import split_series

MAX_TREND_DEGREE = 3
ROWS_PER_TREND_DEGREE = 20
MAX_HARMONICS = 6
"""Six annual harmonics span the twelve monthly means."""
ROWS_PER_HARMONIC = 8
VARIANCE_HARMONICS = 2
MIN_MONTH_DAYS = 28
MAX_BASIS_COLUMNS = 2**10
MAX_BASIS_VALUES = 2**24
"""Within these limits, the basis takes at most 128 MiB and its decomposition a few seconds."""


class TemporalBasis(NamedTuple):
    """Regressors with one row per sample, without an intercept."""

    trend: np.ndarray
    calendar: np.ndarray
    variance: np.ndarray
    """The smaller basis on which the standard deviation is regressed."""


def make_temporal_basis(labels: pd.Index, indices: np.ndarray) -> TemporalBasis:
    """Return the basis for the samples at `indices`. Without dates it has no calendar terms.

    Of several series, each long one also gets its own trend and calendar, if the basis stays small.
    """
    series, times = split_series(labels[indices])
    is_ordered = has_dates(times) or series is not None or labels.is_monotonic_increasing
    times = times if times is not None and is_ordered else pd.Index(indices)
    common = _make_series_basis(times)
    if series is None:
        return common
    long_series = np.flatnonzero(np.bincount(series) >= ROWS_PER_TREND_DEGREE)
    column_count = len(long_series) * (common.trend.shape[1] + common.calendar.shape[1])
    if column_count > min(MAX_BASIS_COLUMNS, MAX_BASIS_VALUES // len(indices)):
        return common
    trends, calendars = [common.trend], [common.calendar]
    for code in long_series:
        is_member = series == code
        own = _make_series_basis(times[is_member])
        for blocks, values in ((trends, own.trend), (calendars, own.calendar)):
            blocks.append(np.zeros((len(indices), values.shape[1])))
            blocks[-1][is_member] = values - values.mean(axis=0)
    return TemporalBasis(np.hstack(trends), np.hstack(calendars), common.variance)


def _make_series_basis(labels: pd.Index) -> TemporalBasis:
    times, phases = (
        _get_days_and_phases(labels) if has_dates(labels) else (labels.to_numpy().astype(float), [])
    )
    scaled_times = 2 * (times - times.min()) / (np.ptp(times) or 1) - 1
    degree = int(np.clip(len(times) // ROWS_PER_TREND_DEGREE, 1, MAX_TREND_DEGREE))
    trend = np.polynomial.legendre.legvander(scaled_times, degree)[:, 1:]
    harmonic_count = min(len(times) // (ROWS_PER_HARMONIC * max(len(phases), 1)), MAX_HARMONICS)
    calendar = _make_harmonics(phases, harmonic_count, len(times))
    variance = _make_harmonics(phases, min(harmonic_count // 2, VARIANCE_HARMONICS), len(times))
    variance = np.hstack([trend[:, :1], variance, _make_step_regressor(times)])
    return TemporalBasis(trend, calendar, variance)


def _make_step_regressor(times: np.ndarray) -> np.ndarray:
    """Return the root of the steps since the previous row, to which a random walk's scale grows."""
    steps = np.diff(times, prepend=times[0])
    typical_step = np.median(steps[steps > 0]) if (steps > 0).any() else 1
    return np.sqrt(np.maximum(np.round(steps / typical_step), 1))[:, None]


def _get_days_and_phases(dates: pd.Index) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the elapsed days, and the phase in [0, 1) of each cycle that the dates resolve."""
    days = np.asarray((dates - dates.min()) / pd.Timedelta(days=1), float)
    steps = np.diff(np.unique(days))
    step, span = (float(np.median(steps)) if len(steps) else np.inf), days.max()
    if step >= MIN_MONTH_DAYS:
        return days, [np.asarray(dates.month) / 12]
    year_days = 360 if getattr(dates, "calendar", None) == "360_day" else 365.25
    cycles = [
        (year_days, np.asarray(dates.day_of_year) / year_days),
        (7, np.floor(days) % 7 / 7),
        (1, days % 1),
    ]
    return days, [phase for period, phase in cycles if 2 * step <= period <= 2 * span]


def _make_harmonics(phases: list[np.ndarray], count: int, row_count: int) -> np.ndarray:
    angles = [2 * np.pi * np.outer(phase, np.arange(1, count + 1)) for phase in phases]
    return np.hstack([np.empty((row_count, 0)), *map(np.cos, angles), *map(np.sin, angles)])
