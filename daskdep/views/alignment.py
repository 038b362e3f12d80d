"""Joins the rows of the views into samples, by label or by position."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.dates import has_dates
from daskdep.views.join_keys import JoinKeys, make_join_keys
from daskdep.views.label_matching import concatenate_labels
from daskdep.views.labels import (
    format_label,
    format_labels,
    get_levels,
    is_default_index,
    normalize_index,
)
from daskdep.views.options import InputOptions
from daskdep.views.sample_labels import SampleLabels, attach_dates

type RowSelection = range | np.ndarray
"""Each sample's row in a view, or -1 if it has none. A range takes constant memory."""
type ViewLabels = Mapping[str, SampleLabels]

_POSITION_HINT = 'If the rows correspond in order, pass join="position".'


class Alignment(NamedTuple):
    """The sample labels, and each view's rows for them."""

    labels: pd.Index
    rows: dict[str, RowSelection]
    notes: tuple[str, ...] = ()


def make_indexer(rows: RowSelection) -> slice | np.ndarray:
    """Convert a range to a slice, so that indexing does not copy."""
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def align_samples(
    row_counts: Mapping[str, int],
    labels: ViewLabels,
    options: InputOptions,
    *,
    is_time_series: bool,
    optional_views: Collection[str],
    side_views: Collection[str] = (),
) -> Alignment:
    """Align the views in `row_counts`. `labels` holds the sample labels of those that have any.

    An outer join keeps the samples that are missing only from `optional_views`. `side_views`, such
    as covariates, are joined by their labels even if a main view has none.
    """
    if options.join == "outer" and not optional_views:
        raise InputError('This method does not support join="outer": it needs complete samples.')
    lag = options.lag if "y" in row_counts and len(row_counts) > 1 else 0
    if options.lag and not lag and len(row_counts) > 1:
        raise InputError(f"lag={options.lag} shifts the view named y, but there is no such view.")
    custom = {name: own for name, own in labels.items() if not own.is_default}
    first = next(iter(custom.values()), None)
    if options.join == "position" or len(labels) < max(len(row_counts), 2) or first is None:
        joined = {} if options.join == "position" else _find_joined_views(custom, side_views)
        _require_equal_counts({name: n for name, n in row_counts.items() if name not in joined})
        # Gaps, reversed dates and the ends of series are invisible to a shift by rows.
        has_steps = first is not None and (options.join != "position" or first.index.nlevels > 1)
        has_lag_in_time = lag and has_steps and is_time_series and first and first.index.is_unique
        if first is None or not (joined or has_lag_in_time):
            alignment = _align_by_position(row_counts, None if first is None else first.index, lag)
            return _attach_dates(alignment, custom) if is_time_series else alignment
        labels = dict.fromkeys(row_counts, first) | joined
    outer_views = optional_views if options.join == "outer" else ()
    labels = {name: own.drop_unwritten_records() for name, own in labels.items()}
    alignment = _align_by_label(labels, lag, outer_views, is_time_series=is_time_series)
    return _attach_dates(alignment, labels) if is_time_series else alignment


def _find_joined_views(labels: ViewLabels, side_views: Collection[str]) -> dict[str, SampleLabels]:
    """Return the side views whose labels differ from the first view's. Main views must agree."""
    first_name, joined = next(iter(labels), ""), {}
    for name, own in labels.items():
        if own.index.equals(labels[first_name].index):
            continue
        keys = make_join_keys({first_name: labels[first_name], name: own}, 0).keys
        if keys[name].equals(keys[first_name]):
            continue
        if name not in side_views or first_name in side_views:
            raise InputError(
                "One view has no sample labels, so rows would be paired by position, but the "
                f"labels of {first_name} and {name} differ. Give every view labels. "
                f"{_POSITION_HINT}"
            )
        joined[name] = own
    return joined


def _require_equal_counts(row_counts: Mapping[str, int]) -> None:
    if len(set(row_counts.values())) > 1:
        counts = ", ".join(f"{name} has {count:,}" for name, count in row_counts.items())
        raise InputError(
            f"Samples are paired by position, but the row counts differ: {counts}. Give the views "
            "sample labels, or pass sample_dim if the samples are not along the first axis."
        )


def _align_by_position(
    row_counts: Mapping[str, int], labels: pd.Index | None, lag: int
) -> Alignment:
    row_count = next(iter(row_counts.values()))
    if abs(lag) >= row_count:
        raise InputError(f"lag={lag} leaves none of the {row_count:,} samples.")
    rows = range(max(-lag, 0), row_count - max(lag, 0))
    lagged_rows = range(rows.start + lag, rows.stop + lag)
    labels = pd.RangeIndex(row_count) if labels is None else labels
    return Alignment(
        labels[make_indexer(rows)],
        {name: lagged_rows if name == "y" else rows for name in row_counts},
    )


def _align_by_label(
    labels: ViewLabels, lag: int, outer_views: Collection[str], *, is_time_series: bool
) -> Alignment:
    first = next(iter(labels.values()))
    are_equal = not lag and all(_are_identical(own, first) for own in labels.values())
    for name, own in labels.items():
        if not (are_equal and own.allows_duplicates):
            _require_unique_labels(name, own.index)
    if are_equal:
        return Alignment(first.index, {name: range(len(first.index)) for name in labels})
    join_keys = make_join_keys(labels, lag)
    keys = join_keys.keys
    _require_valid_keys(labels, join_keys, lag)
    samples, *other_keys = keys.values()
    if outer_views:
        samples = samples.append(other_keys).unique()
        samples = samples.sort_values() if is_time_series else samples
    rows = {name: own.get_indexer(samples) for name, own in keys.items()}
    if not (is_complete := np.logical_and.reduce([own >= 0 for own in rows.values()])).any():
        examples = "; ".join(
            f"{name} has {format_labels(own.index)}" for name, own in labels.items()
        )
        at_lag = f" at lag={lag}" if lag else ""
        raise InputError(f"The views share no sample label{at_lag}: {examples}. {_POSITION_HINT}")
    notes = _make_period_notes(labels, rows, int(is_complete.argmax()), join_keys)
    is_kept = np.ones(len(samples), bool)
    for name in labels.keys() - outer_views:
        is_kept &= rows[name] >= 0
    if lag:  # A sample that only y has would have no label at its own time.
        is_kept &= np.logical_or.reduce([own >= 0 for name, own in rows.items() if name != "y"])
    rows = {name: own[is_kept] for name, own in rows.items()}
    sources = {name: own.index for name, own in labels.items() if name != "y" or not lag}
    selections = {name: _compress_rows(own) for name, own in rows.items()}
    return Alignment(_collect_labels(sources, rows), selections, notes)


def _are_identical(first: SampleLabels, second: SampleLabels) -> bool:
    """Equal step numbers say nothing if the views' dates differ."""
    if first.index.names != second.index.names or not first.index.equals(second.index):
        return False
    if first.dates is None or second.dates is None or has_dates(first.index):
        return True
    return (first.has_identifiers and second.has_identifiers) or first.dates.equals(second.dates)


def _require_unique_labels(name: str, index: pd.Index) -> None:
    levels = get_levels(index).values() if isinstance(index, pd.MultiIndex) else [index]
    for level in levels:
        if level.hasnans and (index.nlevels == 1 or has_dates(level)):
            row = int(np.argmax(level.isna()))
            raise InputError(f"Row {row} of {name} has no sample label. {_POSITION_HINT}")
    if not index.is_unique:
        duplicates = format_labels(index[index.duplicated()].unique())
        raise InputError(f"{name} has duplicate sample labels: {duplicates}. {_POSITION_HINT}")


def _require_valid_keys(labels: ViewLabels, join_keys: JoinKeys, lag: int) -> None:
    for name, keys in join_keys.keys.items():
        if not keys.is_unique:
            examples = format_labels(labels[name].index[keys.duplicated(keep=False)])
            raise InputError(
                f"{name} has several samples in one {join_keys.frequency or 'time step'}: "
                f"{examples}. Average them with the resample step."
            )
    if any(own.dates is not None for own in labels.values()):
        return
    # Joining 0-based row numbers (Python) with 1-based ones (R) would be off by one.
    keys = (make_join_keys(labels, 0) if lag else join_keys).keys
    zero_based = {len(index): name for name, index in keys.items() if is_default_index(index)}
    for name, index in keys.items():
        if len(index) in zero_based and index.dtype.kind in "iu" and is_default_index(index - 1):
            raise InputError(
                f"{zero_based[len(index)]} numbers its rows from 0 and {name} from 1. "
                f"{_POSITION_HINT}"
            )


def _make_period_notes(
    labels: ViewLabels, rows: Mapping[str, np.ndarray], sample: int, join_keys: JoinKeys
) -> tuple[str, ...]:
    """Show one pair, if the views stamp their periods differently."""
    dates = {name: own.dates for name, own in labels.items() if own.dates is not None}
    if join_keys.frequency is None or len(dates) < len(labels):
        return ()
    first, *others = dates.values()
    has_one_calendar = len({getattr(own, "calendar", None) for own in dates.values()}) == 1
    if has_one_calendar and all(first.isin(own).any() for own in others):
        return ()
    pair = (f"{format_label(own[rows[name][sample]])} of {name}" for name, own in dates.items())
    return (f"Paired the samples by {join_keys.frequency}, such as {' with '.join(pair)}.",)


def _collect_labels(indexes: Mapping[str, pd.Index], rows: Mapping[str, np.ndarray]) -> pd.Index:
    """Return each sample's label in the first view that has the sample."""
    first_name, first = next(iter(indexes.items()))
    if (rows[first_name] >= 0).all():
        return first[make_indexer(_compress_rows(rows[first_name]))]
    positions, offset = np.full(len(rows[first_name]), -1), 0
    for name, index in indexes.items():
        positions = np.where((positions < 0) & (rows[name] >= 0), offset + rows[name], positions)
        offset += len(index)
    return concatenate_labels(list(indexes.values()))[positions]


def _compress_rows(rows: np.ndarray) -> RowSelection:
    is_contiguous = rows[0] >= 0 and (np.diff(rows) == 1).all()
    return range(rows[0], rows[-1] + 1) if is_contiguous else rows


def _attach_dates(alignment: Alignment, labels: ViewLabels) -> Alignment:
    """Add the dates of the first view that has them for all samples, if the labels have none."""
    if has_dates(alignment.labels) or not alignment.labels.is_unique:
        return alignment
    for name, own in labels.items():
        rows = alignment.rows[name]
        if own.dates is not None and not own.is_index_dated and np.min(rows) >= 0:
            dates = own.dates[make_indexer(rows)]
            return alignment._replace(labels=attach_dates(normalize_index(alignment.labels), dates))
    return alignment
