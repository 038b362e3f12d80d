"""Converts the views' sample labels to keys that are equal for the rows of one sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.dates import convert_numbers_to_dates, has_dates
from daskdep.views.label_matching import unify_labels
from daskdep.views.labels import get_levels, normalize_index
from daskdep.views.periods import Frequency, compute_period_keys
from daskdep.views.sample_labels import SampleLabels, find_time_level

type Levels = dict[str, list[pd.Index]]
"""For each view, the values of its levels, in the same order in all views."""


class JoinKeys(NamedTuple):
    """A key for each row of each view. With a lag, those of y are shifted to their samples."""

    keys: dict[str, pd.Index]
    frequency: Frequency | None = None


def make_join_keys(labels: Mapping[str, SampleLabels], lag: int) -> JoinKeys:
    """The keys are the periods if all views have dates, unless all also have identifiers."""
    labels, frequency, is_lagged = _complete_dates(labels), None, False
    dates = {name: own.dates for name, own in labels.items() if own.dates is not None}
    if len(dates) == len(labels) and (
        lag or not all(own.has_identifiers for own in labels.values())
    ):
        longest_series = {name: own.longest_series for name, own in labels.items()}
        times, frequency, is_lagged = compute_period_keys(dates, longest_series, lag)
        series = _match_levels({name: own.series for name, own in labels.items()}, ["the date"])
        levels = {name: [*series[name], times[name]] for name in labels}
    else:
        levels = _get_index_levels({name: own.index for name, own in labels.items()})
    if lag and not is_lagged:
        levels = _shift_last_level(levels, lag)
    return JoinKeys(
        {
            name: own[0]
            if len(own) == 1
            else pd.MultiIndex.from_arrays(own, names=[None] * len(own))
            for name, own in levels.items()
        },
        frequency,
    )


def _complete_dates(labels: Mapping[str, SampleLabels]) -> Mapping[str, SampleLabels]:
    """Give views with equal stamps equal dates. Read numbers as dates if another index has any."""
    dated = [own for own in labels.values() if own.dates is not None]
    completed, has_date_index = dict(labels), any(has_dates(own.index) for own in dated)
    for name, own in labels.items():
        if has_dates(own.index):
            same = (other for other in dated if other.index.equals(own.index))
            completed[name] = replace(own, dates=next(same, own).dates)
        elif own.dates is None and own.index.nlevels == 1 and has_date_index:
            completed[name] = replace(own, dates=convert_numbers_to_dates(own.index))
    return completed


def _get_index_levels(indexes: Mapping[str, pd.Index]) -> Levels:
    """The level of the times comes last. Text such as "a/1" matches the levels "a" and 1."""
    if any(index.nlevels == 1 for index in indexes.values()):
        flat = unify_labels([normalize_index(index) for index in indexes.values()])
        return {name: [index] for name, index in zip(indexes, flat, strict=True)}
    levels = {name: get_levels(index) for name, index in indexes.items()}
    for name, index in indexes.items():
        if (time_level := find_time_level(index)) and _have_equal_names(levels):
            levels[name][time_level] = levels[name].pop(time_level)
    return _match_levels(levels, [])


def _have_equal_names(levels: Mapping[str, Mapping[str, pd.Index]]) -> bool:
    return len({frozenset(own) for own in levels.values()}) == 1


def _match_levels(levels: Mapping[str, Mapping[str, pd.Index]], other_names: list[str]) -> Levels:
    """Match the levels that all views name alike by name, and the others in order."""
    if len({len(own) for own in levels.values()}) > 1:
        details = "; ".join(
            f"{name} by {' and '.join([*own, *other_names])}" for name, own in levels.items()
        )
        raise InputError(
            f"The samples are labeled on different levels: {details}. Give every view the same "
            "levels, or select one value of the extra level."
        )
    first = next(iter(levels.values()))
    shared = [level for level in first if all(level in own for own in levels.values())]
    columns = []
    for own in levels.values():
        remaining = (values for level, values in own.items() if level not in shared)
        columns.append([own[level] if level in shared else next(remaining) for level in first])
    unified = [unify_labels(level) for level in zip(*columns, strict=True)]
    return {name: [level[view] for level in unified] for view, name in enumerate(levels)}


def _shift_last_level(levels: Levels, lag: int) -> Levels:
    """Count times in steps, and shift those of y. Text is counted in the order of y's rows."""
    times = {name: own[-1] for name, own in levels.items()}
    timeline = times["y"].unique()
    is_comparable = len({own.dtype.kind in "iuf" or own.dtype.kind for own in times.values()}) == 1
    if is_comparable and timeline.dtype.kind in "iufmM":
        timeline = timeline.append(list(times.values())).unique().sort_values()
        steps = _compute_time_steps(timeline)
    else:
        # Labels that y lacks must stay distinct, and out of the reach of the lag.
        y_count, timeline = len(timeline), timeline.append(list(times.values())).unique()
        steps = np.arange(len(timeline))
        steps[y_count:] += abs(lag)
    return {
        name: [*own[:-1], pd.Index(steps[timeline.get_indexer(own[-1])] - lag * (name == "y"))]
        for name, own in levels.items()
    }


def _compute_time_steps(timeline: pd.Index) -> np.ndarray:
    """Return sorted times as multiples of their shortest interval, or as ranks if irregular."""
    if len(timeline) < 2:
        return np.arange(len(timeline))
    times = np.asarray(timeline.asi8 if timeline.dtype.kind in "Mm" else timeline)
    steps = (times - times[0]) / np.diff(times).min()
    is_regular = np.allclose(steps, np.rint(steps), rtol=1e-9, atol=0.01)
    return np.rint(steps).astype(np.int64) if is_regular else np.arange(len(timeline))
