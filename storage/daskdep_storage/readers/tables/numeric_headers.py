"""Decides whether a first row of numbers holds names, such as years, wavelengths or gene IDs."""

import re

import numpy as np

from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import is_id_name, is_time_name
from daskdep_storage.readers.tables.rows import Row, RowProfile, get_cell

AMBIGUOUS_WEIGHT = 1
"""The weight of a property that data rows rarely have. More evidence makes a header."""
DECISIVE_WEIGHT = 2
NEAREST_ROW_COUNT = 10
"""A series with a trend resembles its first row only near it."""
MIN_SORTED_NAMES = 8
"""This many random numbers are sorted with a probability of 2 / 8! = 0.00005."""


def weigh_numeric_header(rows: list[Row], profile: RowProfile, *, is_transposed: bool) -> float:
    """Return the total weight of the properties that set the first of `rows` apart."""
    row, *following = rows
    if row in following:
        return 0
    nearest = [other for other in following[:NEAREST_ROW_COUNT] if profile.is_data(other)]
    other_rows = nearest + [
        other for other in profile.reference_rows if other not in [row, *nearest]
    ]
    row = [""] * (len(row) == profile.width - 1) + row
    texts = profile.get_numeric_cells(row)[not row[0] and 0 in profile.numeric_columns :]
    if not other_rows or not all(map(cells.is_number, texts)) or len(set(texts)) < len(texts):
        return 0
    if profile.has_data_label(row):
        return 0
    if not row[0]:
        return DECISIVE_WEIGHT if _has_row_names(other_rows, profile) else 0
    has_sample_ids = is_transposed and cells.is_text(row[0]) and all(map(str.isdigit, texts))
    if is_id_name(row[0]) or is_time_name(row[0]) or has_sample_ids:
        return DECISIVE_WEIGHT
    return _weigh_first_cell(row, other_rows, profile) + _weigh_values(row, other_rows, profile)


def _has_row_names(rows: list[Row], profile: RowProfile) -> bool:
    """Return whether the first column is labels, so that an empty cell above it is no value."""
    texts = [row[0] for row in rows]
    are_integers = all(map(str.isdigit, texts)) and len(set(texts)) == len(texts)
    return all(texts) and (are_integers or 0 not in profile.numeric_columns)


def _weigh_first_cell(row: Row, other_rows: list[Row], profile: RowProfile) -> float:
    """A name lacks the digits of the IDs below it, or is none of the classes below it."""
    if profile.patterns:
        return 0 if re.search(r"\d", get_cell(row, min(profile.patterns))) else AMBIGUOUS_WEIGHT
    classes = {other[0] for other in other_rows}
    is_class_column = 0 not in profile.numeric_columns and 2 * len(classes) < len(other_rows)
    return 0.5 if is_class_column and row[0] not in classes else 0


def _weigh_values(row: Row, other_rows: list[Row], profile: RowProfile) -> float:
    """Names are sorted, lie outside the range of the data, or are integers above fractions."""
    texts = [profile.get_numeric_cells(other) for other in [row, *other_rows]]
    values = np.array([list(map(cells.parse_any_number, other)) for other in texts], float)
    with np.errstate(invalid="ignore"):
        steps, names, data = np.diff(values), values[0], values[1:]
        is_sorted = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
        low, high = np.fmin.reduce(data), np.fmax.reduce(data)
        is_outlier = (names < 2 * low - high) | (names > 2 * high - low)
        has_integer_names = np.mean(data % 1 > 0) > 0.75 and all(map(str.isdigit, texts[0]))
        is_even = len(names) > 3 and np.allclose(steps[0], steps[0, 0], rtol=0.02)
    is_only_sorted = is_sorted[0] and is_sorted[1:].mean() < 0.1
    is_range = texts[0] == list(map(str, range(len(names))))  # The default names of pandas.
    is_lone_zero = profile.width == 1 and len(data) > MIN_SORTED_NAMES and 0 not in data
    if is_range and (has_integer_names or is_lone_zero or (is_only_sorted and len(names) > 2)):
        return DECISIVE_WEIGHT
    if is_only_sorted and (is_even or len(names) >= MIN_SORTED_NAMES):
        return DECISIVE_WEIGHT
    is_far = len(names) > 1 and len(data) > 4 and is_outlier.mean() > 0.75
    integer_weight = has_integer_names * (AMBIGUOUS_WEIGHT if len(names) > 2 else 0.5)
    return float(
        is_far * AMBIGUOUS_WEIGHT + integer_weight + 0.5 * (is_only_sorted and len(names) > 3)
    )
