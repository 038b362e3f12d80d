"""Transposes a table of features by samples, without the columns that annotate the features."""

import itertools
import os
import re

import numpy as np
import pandas as pd

from daskdep_storage.readers.tables import cells
from daskdep_storage.readers.tables.column_names import is_annotation_name
from daskdep_storage.readers.tables.label_columns import infer_label_columns
from daskdep_storage.readers.tables.label_values import make_labels, parse_labels
from daskdep_storage.readers.tables.layout import MAX_HEAD_ROWS
from daskdep_storage.readers.tables.rows import limit_columns
from daskdep_storage.readers.tables.table import Table

MIN_OUTLIER_RATIO = 3
"""An annotation is this many times as far from the rows' medians as the median sample."""


def transpose_table(table: Table, decimal: str) -> Table:
    """The header becomes the sample labels, and the label column the names of the features."""
    name_columns = _find_name_columns(table)
    samples = list(table.selected) or _find_sample_columns(table, name_columns)
    annotations = [column for column in table.columns if column not in set(samples)]
    block = table.values[samples]
    values = pd.DataFrame(block.to_numpy().T)
    if (values.dtypes == "O").any():
        values = _parse_transposed_rows(values, decimal)
    names = make_labels(table, name_columns) if name_columns else pd.RangeIndex(len(block))
    if isinstance(names, pd.MultiIndex):
        names = names.map(lambda levels: "/".join(map(str, levels)))
    labels = parse_labels(pd.Series(table.names[samples], dtype=object), "")
    excluded = [repr(table.names[column]) for column in annotations if column not in name_columns]
    notes = [f"the columns {', '.join(excluded[:10])} annotate the features, and are no samples."]
    return Table(
        values,
        names.rename(None),
        range(len(values)),
        index=labels.rename("sample") if table.has_header else None,
        index_columns=(),
        feature_annotations=table.get_frame(annotations).reset_index(drop=True),
        notes=(*table.notes, *(notes if excluded and not table.selected else ())),
    )


def _parse_transposed_rows(values: pd.DataFrame, decimal: str) -> pd.DataFrame:
    """A row of the file may hold classes, and the others are numbers."""
    values = values.infer_objects()
    for column in values.columns[[dtype.kind == "O" for dtype in values.dtypes]]:
        values[column] = cells.parse_column(values[column], decimal)
    return values


def _find_name_columns(table: Table) -> tuple[int, ...]:
    """Gene symbols in the first column name the features, even if some are repeated."""
    if table.index_columns is not None:
        return table.index_columns
    inferred = infer_label_columns(table, allows_levels=False)
    first = table.columns[0]
    is_text_first = first in table.text_columns and 2 * table.values[first].nunique() > len(
        table.values
    )
    return (first,) if is_text_first or (not inferred and first in table.text_columns) else inferred


def _find_sample_columns(table: Table, name_columns: tuple[int, ...]) -> list[int]:
    """The samples are a run of numeric columns. Annotations lie before or after it."""
    columns = [c for c in table.columns if c not in name_columns and c not in table.excluded]
    groups = itertools.groupby(columns, set(table.text_columns).__contains__)
    runs = [list(run) for is_text, run in groups if not is_text]
    if not runs or len(table.text_columns) > 2 * sum(map(len, runs)) + len(name_columns) + 10:
        return columns
    longest = max(reversed(runs), key=len)
    samples = longest if 2 * len(longest) > sum(map(len, runs)) else [*itertools.chain(*runs)]
    while table.has_header and len(samples) > 2:
        if _is_annotation(table, samples[0], samples[1:]):
            samples = samples[1:]
        elif _is_annotation(table, samples[-1], samples[:-1]):
            samples = samples[:-1]
        else:
            break
    return samples


def _is_annotation(table: Table, column: int, others: list[int]) -> bool:
    """Return whether the name and the values of a column set it apart from the samples."""
    others = limit_columns(others)
    name, other_names = str(table.names[column]), list(map(str, table.names[others]))
    if is_annotation_name(name) and not is_annotation_name(other_names[len(others) // 2]):
        return True
    if cells.is_text(name) and not re.search(r"\d", name) and _are_numbers(other_names):
        return True
    head = table.values.iloc[:MAX_HEAD_ROWS][[column, *others]]
    values = head.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    has_fractions = (values % 1 > 0).any(axis=0)
    is_distinct = len(values) > 2 and head[column].nunique() > len(values) / 2
    if is_distinct and not has_fractions[0] and has_fractions[1:].mean() > 0.75:
        return not _follows_pattern(name, other_names, default=False)
    if _follows_pattern(name, other_names, default=True):
        return False
    scaled = pd.DataFrame(np.arcsinh(values))
    distances = scaled.sub(scaled.iloc[:, 1:].median(axis=1), axis=0).abs().mean()
    is_unlike = has_fractions[0] and has_fractions[1:].mean() < 0.25
    return is_unlike or not distances[0] <= MIN_OUTLIER_RATIO * distances[1:].median()


def _are_numbers(names: list[str]) -> bool:
    return sum(map(cells.is_number, names)) > 0.75 * len(names)


def _follows_pattern(name: str, other_names: list[str], *, default: bool) -> bool:
    """Return whether `name` has what most sample names share: digits, a prefix or a suffix."""
    middle = other_names[len(other_names) // 4 :][: max(len(other_names) // 2, 2)]
    prefix = os.path.commonprefix(middle)  # noqa: RUF071 - these are no paths
    suffix = os.path.commonprefix([text[::-1] for text in middle])[::-1]  # noqa: RUF071
    traits = [r"\d"] if all(re.search(r"\d", text) for text in middle) else []
    traits += [f"^{re.escape(prefix[:2])}"] * (len(prefix) > 1)
    traits += [f"{re.escape(suffix[-3:])}$"] * (len(suffix) > 2)
    return any(re.search(trait, name) for trait in traits) if traits else default
