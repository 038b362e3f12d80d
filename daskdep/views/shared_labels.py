"""Chooses the label columns of tables by comparing them with the other views of a call."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.views.label_candidates import (
    MIN_OVERLAP,
    LabelCandidate,
    LabelSearch,
    compute_overlap,
    find_partner_rows,
)
from daskdep.views.shared_columns import (
    add_reordered_floats,
    add_shared_levels,
    exclude_repeated_columns,
    is_copy,
)
from daskdep_storage.readers.tables.label_columns import MIN_EVIDENCE_ROWS

MIN_DOUBTFUL_OVERLAP = 0.1
"""Distinct integers under one name that overlap this much are hardly two measurements."""
SAME_ROLE, OTHER_COLUMN, ROW_NUMBERS, BOTH_DATED = range(4)
"""The ranks of a match, best first."""


class LabelMatch(NamedTuple):
    rank: tuple[int, bool]
    left: LabelCandidate
    right: LabelCandidate


def match_label_columns(searches: Sequence[LabelSearch], side_views: Sequence[str]) -> None:
    """Reduce the candidates of each view to those that it shares with the others."""
    pairs = [
        (left, right)
        for left, right in combinations(searches, 2)
        if (left.table or right.table) and not is_copy(left.table, right.table)
    ]
    for search in searches if pairs else ():
        search.add_distinct_columns()
    for left, right in pairs:
        _match_pair(left, right)
    for left, right in pairs:
        _require_no_doubt(left, right)
        if left.name not in side_views and right.name not in side_views:
            exclude_repeated_columns(left, right, are_labeled=_are_labeled(left, right))


def _match_pair(left: LabelSearch, right: LabelSearch) -> None:
    add_reordered_floats(left, right)
    left.add_counterparts(right.candidates)
    right.add_counterparts(left.candidates)
    matches = _find_matches(left, right)
    if not matches or matches[0].rank > (SAME_ROLE, False):
        add_shared_levels(left, right)
        matches = _find_matches(left, right)
    if not matches:
        return
    best = _choose_match(left, right, [match for match in matches if match.rank == matches[0].rank])
    equivalent = [best, *(m for m in matches if m is not best and _pair_equally(best, m))]
    for search, candidates in (
        (left, [match.left for match in equivalent]),
        (right, [match.right for match in equivalent]),
    ):
        search.identifier_columns.update(*(candidate.columns for candidate in candidates))
        # Row numbers are the last resort, and another view may give a better match.
        if best.rank[0] != ROW_NUMBERS:
            search.candidates, search.is_open = list(dict.fromkeys(candidates)), False
            search.is_matched = True
        elif not search.is_matched:
            search.candidates = list(dict.fromkeys([*candidates, *search.candidates]))
            search.is_matched = True


def _find_matches(left: LabelSearch, right: LabelSearch) -> list[LabelMatch]:
    matches = [
        LabelMatch((rank, not (own.keys.is_unique and other.keys.is_unique)), own, other)
        for own, other in product(left.candidates, right.candidates)
        if (rank := _rank_match(own, other)) is not None
    ]
    return sorted(matches, key=lambda match: match.rank)


def _rank_match(left: LabelCandidate, right: LabelCandidate) -> int | None:
    """Return None unless the candidates are the same labels."""
    is_namesake = left.names == right.names and all(left.names)
    default_count = left.is_default + right.is_default
    are_numbers = left.labels.dtype.kind in "iuf" or right.labels.dtype.kind in "iuf"
    if left.labels.nlevels != right.labels.nlevels or (
        are_numbers and not (is_namesake or default_count)
    ):
        return None
    overlap = compute_overlap(left.keys, right.keys)
    if overlap <= MIN_OVERLAP:
        # Dates pair by period, so their stamps may differ.
        return BOTH_DATED if left.has_dates and right.has_dates and default_count else None
    if left.is_row_number and right.is_row_number:
        is_offset = is_namesake and not (left.is_counter and right.is_counter)
        return SAME_ROLE if is_offset else ROW_NUMBERS
    if is_namesake:
        return SAME_ROLE
    has_row_number = left.is_row_number or right.is_row_number
    if default_count == 2:
        return OTHER_COLUMN if has_row_number else SAME_ROLE
    if any(each.is_counter and not each.names[0] for each in (left, right)):
        return None
    is_short = min(len(left.labels), len(right.labels)) < MIN_EVIDENCE_ROWS
    return None if are_numbers and is_short and overlap < 1 else OTHER_COLUMN


def _pair_equally(first: LabelMatch, second: LabelMatch) -> bool:
    first_rows, second_rows = (
        find_partner_rows(match.left.keys, match.right.keys) for match in (first, second)
    )
    is_paired = (first_rows >= 0) & (second_rows >= 0)
    return bool(is_paired.any() and np.mean((first_rows == second_rows)[is_paired]) > 0.9)


def _choose_match(left: LabelSearch, right: LabelSearch, matches: list[LabelMatch]) -> LabelMatch:
    """Among equal matches that pair the rows differently, only an ID or a date may win."""
    matches = sorted(matches, key=lambda match: -match.left.is_default - match.right.is_default)
    best, *others = matches
    is_declared = (
        best.left.is_default
        and best.right.is_default
        and (best.left.has_dates or best.left.has_id_name or best.right.has_id_name)
    )
    for other in others if best.rank[0] != BOTH_DATED else ():
        is_rival = not is_declared or (other.left.has_id_name and other.right.has_id_name)
        if is_rival and not _pair_equally(best, other):
            options = " or ".join(
                f"{own.describe()} of {left.name} and {partner.describe()} of {right.name}"
                for _, own, partner in (best, other)
            )
            raise InputError(
                f"The sample labels could be {options}, which pair the rows differently. Pass "
                "index: one column name, or one for each view."
            )
    return best


def _are_labeled(left: LabelSearch, right: LabelSearch) -> bool:
    """Return whether the views pair by labels that are more than row numbers."""
    return all(search.chosen and not search.chosen.is_counter for search in (left, right)) or any(
        search.is_matched and not search.is_open for search in (left, right)
    )


def _require_no_doubt(left: LabelSearch, right: LabelSearch) -> None:
    """Raise `InputError` if rows would be paired by position although integers could pair them."""
    for own, other in (
        () if _are_labeled(left, right) else product(left.candidates, right.candidates)
    ):
        if not (own.is_integer and other.is_integer) or own.is_row_number or other.is_row_number:
            continue
        min_overlap = MIN_DOUBTFUL_OVERLAP if own.names == other.names else MIN_OVERLAP
        is_long = min(len(own.labels), len(other.labels)) >= MIN_EVIDENCE_ROWS
        if is_long and compute_overlap(own.keys, other.keys) > min_overlap:
            raise InputError(
                f"{own.describe()} of {left.name} and {other.describe()} of {right.name} could be "
                "the sample labels. Pass index: one column name, one for each view, or "
                '"none" to pair the rows by position.'
            )
