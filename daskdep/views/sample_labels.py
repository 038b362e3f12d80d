"""What identifies and dates the samples of one view, and the series that samples belong to."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from daskdep.views.dates import has_dates, is_sorted
from daskdep.views.labels import (
    AUXILIARY_TIME,
    SampleTimes,
    find_sample_times,
    get_coordinate_index,
    get_dimension_coords,
    get_dimension_index,
    get_levels,
    is_default_index,
)
from daskdep.views.periods import infer_frequency
from daskdep_storage.arrays import LabeledArray
from daskdep_storage.cf_times import IS_SAMPLE_TIME


@dataclass(frozen=True)
class SampleLabels:
    """The labels of one view's rows."""

    index: pd.Index
    """The labels for the result."""
    dates: pd.Index | None = None
    series: dict[str, pd.Index] = field(default_factory=dict)
    """The levels that distinguish series with the same dates, such as the ensemble member."""
    has_identifiers: bool = False
    """Whether `index` identifies the rows, and `dates` only annotate them."""
    is_index_dated: bool = True
    """Whether `index` itself gives the order in time."""
    allows_duplicates: bool = False
    """Whether the index was made from an auxiliary coordinate, which need not be unique."""

    @property
    def is_default(self) -> bool:
        return self.dates is None and is_default_index(self.index)

    @property
    def is_time_series(self) -> bool:
        return self.dates is not None or "time" in (str(name).lower() for name in self.index.names)

    @property
    def longest_series(self) -> pd.Index:
        assert self.dates is not None
        if not self.series:
            return self.dates
        codes = _factorize_levels(list(self.series.values()))
        return self.dates[codes == np.bincount(codes).argmax()]

    def drop_unwritten_records(self) -> SampleLabels:
        """Remove the last rows if they have no dates, as in a file that is still being written."""
        if self.dates is None or not self.dates.hasnans or self.dates.isna().all():
            return self
        rows = slice(np.flatnonzero(self.dates.notna())[-1] + 1)
        series = {name: values[rows] for name, values in self.series.items()}
        return replace(self, index=self.index[rows], dates=self.dates[rows], series=series)


def get_sample_labels(array: LabeledArray, dim: str | None) -> SampleLabels | None:
    """Return the labels of the sample dimension `dim`, or None if it has no labels or dates."""
    index, times = get_dimension_index(array, dim), find_sample_times(array, dim)
    if index is not None and index.nlevels == 1:
        index = index.rename(None)
    if times is None:
        return None if index is None else SampleLabels(index)
    dates = times.dates
    if isinstance(index, pd.MultiIndex) and set(times.names) & set(index.names):
        return _label_stacked_series(index, times)
    if index is not None and dim in times.names:
        return SampleLabels(index if has_dates(index) or index.dtype != object else dates, dates)
    if index is None or is_default_index(index):
        labels = _label_by_auxiliary_dates(array, dim, times)
        return labels or (None if index is None else SampleLabels(index))
    coords = get_dimension_coords(array, dim)
    is_chosen = bool(coords[times.names[0]].attrs.get(IS_SAMPLE_TIME))
    is_regular = dates.is_unique and infer_frequency(dates) is not None
    if not (is_chosen or is_regular or (dates.is_unique and is_sorted(dates))):
        return SampleLabels(index)
    # Numbers that increase with regular dates count the steps of one file, and identify nothing.
    is_counter = is_regular and index.dtype.kind in "iufm" and is_sorted(index[dates.argsort()])
    is_years = index.dtype.kind in "iu" and np.array_equal(index, dates.year)
    has_identifiers = not (is_chosen or is_counter or is_years)
    return SampleLabels(index, dates, has_identifiers=has_identifiers, is_index_dated=is_years)


def _label_stacked_series(index: pd.MultiIndex, times: SampleTimes) -> SampleLabels:
    """Levels such as year and month are merged into one level of dates."""
    levels = get_levels(index)
    series = {name: values for name, values in levels.items() if name not in times.names}
    if not series:
        return SampleLabels(times.dates, times.dates)
    time_levels = [name for name in levels if name in times.names]
    if len(time_levels) > 1:
        index = _make_multi_index(series | {"date": times.dates})
    elif levels[time_levels[0]].dtype == object and not has_dates(levels[time_levels[0]]):
        index = _make_multi_index(levels | {time_levels[0]: times.dates})
    return SampleLabels(index, times.dates, series)


def _label_by_auxiliary_dates(
    array: LabeledArray, dim: str | None, times: SampleTimes
) -> SampleLabels | None:
    """Repeated dates are those of several series if another coordinate distinguishes these."""
    dates, time_name = times.dates, times.names[0] if len(times.names) == 1 else "date"
    if dates.dropna().is_unique:
        return SampleLabels(dates, dates)
    series = {
        name: values
        for name, coordinate in get_dimension_coords(array, dim).items()
        if name not in (dim, *times.names)
        and not has_dates(values := get_coordinate_index(coordinate))
        and 1 < values.nunique() <= len(dates) / 2
    }
    for candidate in (*({name: values} for name, values in series.items()), series):
        index = _make_multi_index(candidate | {time_name: dates})
        # In a panel, unlike among unrelated annotations, most series share most dates.
        is_panel = 2 * len(dates) >= dates.nunique() * len(
            set(zip(*candidate.values(), strict=True))
        )
        if candidate and is_panel and index.is_unique:
            return SampleLabels(index, dates, candidate)
    is_series = is_sorted(dates) and dates.nunique() > 1
    return SampleLabels(dates, dates, allows_duplicates=True) if is_series else None


def _make_multi_index(levels: dict[str, pd.Index]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


def _factorize_levels(levels: list[pd.Index]) -> np.ndarray:
    """Number the combinations of `levels` in order of first appearance."""
    codes = np.zeros(len(levels[0]), np.int64)
    for level in levels:
        level_codes, values = pd.factorize(level, use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + level_codes)[0]
    return codes


def attach_dates(labels: pd.Index, dates: pd.Index) -> pd.MultiIndex:
    """Return labels that appear unchanged in the result, but are ordered in time by `dates`."""
    return pd.MultiIndex.from_arrays([labels, dates], names=[None, AUXILIARY_TIME])


def find_time_level(labels: pd.MultiIndex) -> str | None:
    """Return the level that holds dates, or is named time or year, or else the last numeric one."""
    levels = get_levels(labels)
    if dated := [name for name, values in levels.items() if has_dates(values)]:
        return max(dated, key=lambda name: levels[name].nunique())
    numeric = [name for name, values in levels.items() if values.dtype.kind in "iufm"]
    named = [name for name in numeric if name.lower() in ("time", "year")]
    return (named or numeric)[-1] if numeric else None


def split_series(labels: pd.Index) -> tuple[np.ndarray | None, pd.Index | None]:
    """Return each sample's series, or None if there is only one, and its time, if it has any.

    The series are numbered in order of first appearance. `labels` are those of a time series.
    """
    if not isinstance(labels, pd.MultiIndex):
        return None, labels if has_dates(labels) or labels.dtype.kind in "iufm" else None
    if (name := find_time_level(labels)) is None:
        return None, None
    levels = get_levels(labels)
    times = levels.pop(name)
    codes = _factorize_levels(list(levels.values()))
    is_single = name == AUXILIARY_TIME or codes.max(initial=0) in (0, len(codes) - 1)
    return None if is_single else codes, times


def get_series_codes(array: LabeledArray, dim: str | None) -> np.ndarray | None:
    """Return the series of each entry of the sample dimension, or None if there is only one."""
    labels = get_sample_labels(array, dim)
    return split_series(labels.index)[0] if labels and labels.is_time_series else None
