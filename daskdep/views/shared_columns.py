"""Compares the columns that have the same name in two tables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskdep.errors import InputError
from daskdep.views.label_candidates import (
    MIN_OVERLAP,
    LabelSearch,
    find_partner_rows,
    make_comparable,
)
from daskdep.views.labels import format_label
from daskdep_storage.readers.tables import Table, cells
from daskdep_storage.readers.tables.label_columns import (
    MAX_LEVELS,
    MIN_EVIDENCE_ROWS,
    describes_design,
    is_distinct,
)
from daskdep_storage.readers.tables.layout import MAX_HEAD_ROWS
from daskdep_storage.readers.tables.rows import limit_columns

LEVEL_CANDIDATE_COUNTS = (6, 4)
"""This many of the first and the last shared columns are tried as levels of the labels."""
MAX_COINCIDENCE_PROBABILITY = 1e-6


class SharedColumn(NamedTuple):
    """Each Series is named by the number of the column in its table."""

    left: pd.Series
    right: pd.Series

    @property
    def is_discrete(self) -> bool:
        heads = (column.iloc[:MAX_HEAD_ROWS] for column in self)
        return all(
            head.dtype.kind != "f" or cells.holds_integers(head) or 2 * head.nunique() <= len(head)
            for head in heads
        )

    def encode(self) -> np.ndarray:
        """Return positive codes for the values of both columns, and 0 for a missing one."""
        left, right = (make_comparable(pd.Index(column)) for column in self)
        return pd.factorize(left.append(right))[0] + 1


def _iter_shared_columns(left: LabelSearch, right: LabelSearch) -> Iterator[SharedColumn]:
    for name, column in left.columns_by_name.items():
        if left.table and right.table and name in right.columns_by_name:
            other = right.columns_by_name[name]
            yield SharedColumn(left.table.values[column], right.table.values[other])


def is_copy(left: Table | None, right: Table | None) -> bool:
    """Return whether one table has all the columns of the other, which then tell nothing."""
    if left is None or right is None or len(left.values) != len(right.values):
        return False
    narrow, wide = sorted([left, right], key=lambda table: len(table.columns))
    columns = {name: column for column, name in wide.get_names(wide.columns).items()}
    return all(
        name in columns and narrow.values[column].array.equals(wide.values[columns[name]].array)
        for column, name in narrow.get_names(limit_columns(narrow.columns)).items()
    )


def add_reordered_floats(left: LabelSearch, right: LabelSearch) -> None:
    """Unsorted floats are labels only if the tables have them in different orders."""
    for own, other in _iter_shared_columns(left, right) if left.is_open and right.is_open else ():
        head = own.iloc[:MAX_HEAD_ROWS]
        if own.dtype.kind == other.dtype.kind == "f" and len(head) >= MIN_EVIDENCE_ROWS:
            is_reordered = is_distinct(head) and not head.equals(other.iloc[:MAX_HEAD_ROWS])
            if is_reordered and other.isin(head).sum() > MIN_OVERLAP * min(len(head), len(other)):
                left.add_candidate((own.name,))
                right.add_candidate((other.name,))


def add_shared_levels(left: LabelSearch, right: LabelSearch) -> None:
    """Add shared columns that identify the rows only together, such as subject and visit.

    Each step adds the column with which the tables have the most rows in common.
    """
    shared = [column for column in _iter_shared_columns(left, right) if column.is_discrete]
    if not (left.is_open and right.is_open and len(shared) > 1):
        return
    first_count, last_count = LEVEL_CANDIDATE_COUNTS
    shared = shared[:first_count] + shared[first_count:][-last_count:]
    codes, split = [column.encode() for column in shared], len(shared[0].left)
    if split < MIN_EVIDENCE_ROWS or len(levels := sorted(_select_levels(codes, split))) < 2:
        return
    is_design = any(_describes_design(left, right, shared[level]) for level in levels)
    if is_design or _are_reordered([codes[level] for level in levels], split):
        left.add_candidate(tuple(shared[level].left.name for level in levels))
        right.add_candidate(tuple(shared[level].right.name for level in levels))


def _describes_design(left: LabelSearch, right: LabelSearch, column: SharedColumn) -> bool:
    return any(
        search.table and describes_design(search.table, values.name)
        for search, values in zip((left, right), column, strict=True)
    )


def _are_reordered(codes: list[np.ndarray], split: int) -> bool:
    """Return whether most rows that agree in all `codes` have different row numbers.

    Measurements of the same samples, such as ratings before and after, agree row for row.
    """
    left, right = map(pd.MultiIndex.from_arrays, np.split(np.array(codes), [split], axis=1))
    rows = right.get_indexer(left)
    return len(left) != len(right) or np.mean((rows == np.arange(split))[rows >= 0]) < 0.5


def _select_levels(codes: list[np.ndarray], split: int) -> list[int]:
    """Return the indices of `codes` that together are distinct before and after `split`."""
    counts = sorted((int(values.max()) + 1 for values in codes), reverse=True)
    if np.prod(counts[: MAX_LEVELS + 1], dtype=float) < split:
        return []
    levels: list[int] = []
    combined = np.zeros_like(codes[0])
    while len(levels) <= MAX_LEVELS:
        refined = [pd.factorize(combined * (each.max() + 1) + each)[0] for each in codes]
        scores = {
            index: _score_levels(values[:split], values[split:])
            for index, values in enumerate(refined)
            if values.max() > combined.max()
        }
        if not scores or scores[best := max(scores, key=scores.__getitem__)][0] <= MIN_OVERLAP:
            break
        levels.append(best)
        combined = refined[best]
        if all(pd.Index(part).is_unique for part in (combined[:split], combined[split:])):
            return levels
    return []


def _score_levels(left: np.ndarray, right: np.ndarray) -> tuple[float, int]:
    """Return the fraction of rows that the codes can pair, to one digit, and their number."""
    size = max(left.max(), right.max()) + 1
    paired_counts = np.minimum(*(np.bincount(codes, minlength=size) for codes in (left, right)))
    return round(paired_counts.sum() / min(len(left), len(right)), 1), int(size)


def exclude_repeated_columns(left: LabelSearch, right: LabelSearch, *, are_labeled: bool) -> None:
    """Exclude the identifiers that both tables repeat, such as a family ID, but no measurement.

    If the tables have it in different orders and no labels, their rows do not correspond.
    """
    shared = [column for column in _iter_shared_columns(left, right) if column.is_discrete]
    if not shared:
        return
    rows = np.arange(len(shared[0].left))
    if left.chosen and right.chosen:
        rows = find_partner_rows(left.chosen.keys, right.chosen.keys)
    elif len(rows) != len(shared[0].right):
        return
    paired = np.flatnonzero(rows >= 0)
    paired = paired[:: len(paired) // MAX_HEAD_ROWS + 1]
    for column in shared if len(paired) else ():
        sample = SharedColumn(column.left.iloc[paired], column.right.iloc[rows[paired]])
        own_codes, other_codes = np.split(sample.encode(), 2)
        if np.array_equal(own_codes, other_codes):
            if _is_no_coincidence(own_codes) and _describes_design(left, right, column):
                left.identifier_columns.add(column.left.name)
                right.identifier_columns.add(column.right.name)
        elif not are_labeled and left.table and _is_permutation(column):
            raise InputError(
                f"{left.name} and {right.name} have the same values of "
                f"{format_label(left.table.names[column.left.name])} in different orders, and no "
                'column that identifies a row. Add one, or pass index="none" to pair the rows by '
                "position."
            )


def _is_permutation(column: SharedColumn) -> bool:
    are_numbers = all(values.dtype.kind in "iuf" for values in column)
    if len(column.left) != len(column.right) or (
        are_numbers and not np.isclose(column.left.sum(), column.right.sum(), rtol=1e-9)
    ):
        return False
    own_codes, other_codes = np.sort(np.split(column.encode(), 2))
    return np.array_equal(own_codes, other_codes) and _is_no_coincidence(own_codes)


def _is_no_coincidence(codes: np.ndarray) -> bool:
    """Return whether two random samples would hardly have the same count of every value.

    By the normal approximation, that probability is sqrt(4πn / Π 4πnᵢ) for the counts nᵢ.
    """
    counts = np.unique_counts(codes).counts
    log_probability = (np.log(4 * np.pi * len(codes)) - np.log(4 * np.pi * counts).sum()) / 2
    return log_probability < np.log(MAX_COINCIDENCE_PROBABILITY)
