"""Opens the table files and DataFrames of a call, whose label columns depend on each other."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd

from daskdep.errors import InputError
from daskdep.views.dataset import ViewMetadata
from daskdep.views.label_candidates import LabelCandidate, LabelSearch
from daskdep.views.labels import format_labels, get_dimension_index, is_default_index
from daskdep.views.opening import is_location, open_view
from daskdep.views.options import InputOptions, ViewSpec
from daskdep.views.sample_axes import find_sample_axes
from daskdep.views.shared_columns import is_copy
from daskdep.views.shared_labels import match_label_columns
from daskdep.views.table_conversion import has_sample_columns, make_table_options
from daskdep.views.table_options import get_view_option
from daskdep_storage.arrays import HAS_DEFAULT_INDEX, TEXT_COLUMNS, LabeledArray
from daskdep_storage.paths import resolve_location
from daskdep_storage.readers.tables import LabeledTable, Table, load_table
from daskdep_storage.readers.tables.column_names import find_columns, is_id_name, normalize_name
from daskdep_storage.readers.tables.frames import convert_integer_column
from daskdep_storage.readers.tables.label_columns import (
    find_identifier_columns,
    infer_label_columns,
    may_begin_with_labels,
    require_no_possible_labels,
)
from daskdep_storage.readers.tables.options import LEVEL_SEPARATOR, NO_INDEX
from daskdep_storage.readers.tables.reading import report_read_errors


@dataclass(frozen=True)
class TableView:
    spec: ViewSpec
    table: Table
    url: str | None
    """None for a DataFrame."""

    @property
    def keeps_text(self) -> bool:
        return self.spec.allows_class_columns or self.spec.kind == "labels"

    @property
    def infers_labels(self) -> bool:
        """A DataFrame of covariates or groups has a label column only if another view shares it."""
        return self.url is not None or not self.keeps_text


def load_table_view(
    spec: ViewSpec,
    inputs: Mapping[ViewSpec, object],
    options: InputOptions,
    fitted: ViewMetadata | None,
) -> TableView | None:
    """Return None unless the input `spec` is a table. Columns that others select are excluded."""
    if isinstance(source := inputs[spec], pd.DataFrame):
        if source.empty or _has_sample_columns(source, options):
            return None
        with report_read_errors(spec.name):
            table = _wrap_frame(spec.name, source, options)
        return TableView(spec, _reserve_features(table, fitted), None)
    from daskdep_storage.readers.locations import is_table, split_location

    assert is_location(source)
    file, selection = split_location(location := resolve_location(source))
    if not is_table(file):
        return None
    others, prefix = map(resolve_location, filter(is_location, inputs.values())), f"{location}/"
    excluded = tuple(other.removeprefix(prefix) for other in others if other.startswith(prefix))
    table_options = replace(make_table_options(spec.name, options), excluded_selections=excluded)
    table = load_table(file, selection, table_options)
    return TableView(spec, _reserve_features(table, fitted), file.url)


def _has_sample_columns(frame: pd.DataFrame, options: InputOptions) -> bool:
    requested = options.sample_dim if isinstance(options.sample_dim, list) else [options.sample_dim]
    dims = [1, -1, frame.columns.name or "feature"]
    return has_sample_columns(frame) or any(dim in requested for dim in dims)


def _wrap_frame(name: str, frame: pd.DataFrame, options: InputOptions) -> Table:
    """The index is the labels, unless it holds unnamed integers or `index` names a column."""
    index = frame.index
    is_row_number = index.name is None and index.dtype.kind in "iu"
    index_columns: tuple[int, ...] | None = None if is_row_number else ()
    if (requested := get_view_option(options, "index", name)) == NO_INDEX:
        index_columns = ()
    elif requested is not None:
        try:
            names = dict(enumerate(frame.columns))
            index_columns = tuple(find_columns(names, requested, LEVEL_SEPARATOR))
        except InputError:
            # One value for all views may be meant for the others.
            if isinstance(options.index, dict) and requested != index.name:
                raise
    values = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
    values.attrs = {}
    is_default = index.name is None and is_default_index(index)
    return Table(
        values,
        frame.columns,
        range(len(frame)),
        index=None if is_default else index,
        index_columns=index_columns,
        is_typed=True,
    )


def _reserve_features(table: Table, fitted: ViewMetadata | None) -> Table:
    """In a few new rows any column may be distinct, but a feature of the fit is no label."""
    if fitted is None or table.selected or fitted.classes is not None:
        return table
    features, columns = fitted.features, table.columns
    labels = features.get_index(features.dims[0]) if len(features.dims) == 1 else None
    if labels is None:
        return replace(table, reserved=columns) if len(columns) == features.size else table
    names = {*labels, *(label.partition("=")[0] for label in labels if isinstance(label, str))}
    return replace(table, reserved={c for c, n in table.get_names(columns).items() if n in names})


def open_table_views(
    views: Mapping[str, TableView],
    others: Mapping[str, LabeledArray],
    options: InputOptions,
    fitted: Mapping[str, ViewMetadata] | None,
) -> dict[str, LabeledArray]:
    """Choose the label columns of the tables, given the `others` that are no tables."""
    searches = {name: _start_search(view) for name, view in views.items()}
    references = [_make_reference(name, array, options) for name, array in others.items()]
    compared = [search for name, search in searches.items() if not _is_opted_out(name, options)]
    side_views = [name for name, view in views.items() if view.spec.is_keyword_only]
    match_label_columns([*compared, *references], side_views)
    for name, search in searches.items():
        if views[name].infers_labels and search.chosen is None:
            affects_pairing = _may_affect_pairing(search, [*compared, *references])
            with report_read_errors(views[name].url or name):
                require_no_possible_labels(views[name].table, affects_pairing=affects_pairing)
    tables = {name: _finish_search(views[name], search) for name, search in searches.items()}
    keeps_default_index = not any(
        _is_unrelated_to_row_numbers(views[name], tables[name]) for name in views
    )
    return {
        name: _convert_table(
            view, tables[name], options, (fitted or {}).get(name), keeps_default_index
        )
        for name, view in views.items()
    }


def _is_opted_out(name: str, options: InputOptions) -> bool:
    return get_view_option(options, "index", name) == NO_INDEX


def _start_search(view: TableView) -> LabelSearch:
    with report_read_errors(view.url or view.spec.name):
        columns = view.table.index_columns or ()
        if view.infers_labels:
            columns = infer_label_columns(view.table, allows_levels=not view.keeps_text)
        return LabelSearch.from_table(view.spec.name, view.table, columns)


def _make_reference(name: str, array: LabeledArray, options: InputOptions) -> LabelSearch:
    """Offer the labels of a view that is no table. The alignment reports an ambiguous axis."""
    requested = options.sample_dim if isinstance(options.sample_dim, list) else [options.sample_dim]
    dims = [dim for dim in array.dims if dim is not None and dim in requested]
    with suppress(InputError):
        dims = dims or [str(array.dims[find_sample_axes({name: array}, None, None)[name]])]
    indexes = {dim: get_dimension_index(array, dim) for dim in dims}
    candidates = [
        LabelCandidate(
            (), index if index.nlevels > 1 or dim == "sample" else index.rename(dim), True
        )
        for dim, index in indexes.items()
        if index is not None and not is_default_index(index)
    ]
    return LabelSearch(name, None, candidates)


def _may_affect_pairing(search: LabelSearch, searches: list[LabelSearch]) -> bool:
    """Return whether an unlabeled table's first column, as labels, could change the pairing.

    That needs another view with labels, or one whose first column has the same name.
    """
    names = {candidate.names for candidate in search.candidates if candidate.columns == (0,)}
    return any(
        (other.chosen and not other.chosen.is_counter)
        or any(candidate.names in names for candidate in other.candidates)
        for other in searches
        if other is not search and not is_copy(search.table, other.table)
    )


def _finish_search(view: TableView, search: LabelSearch) -> LabeledTable:
    table, columns = view.table, search.chosen.columns if search.chosen else ()
    identifiers = set(search.identifier_columns)
    with report_read_errors(view.url or view.spec.name):
        if view.url is not None or (view.infers_labels and columns):
            identifiers.update(find_identifier_columns(table, columns))
        if view.infers_labels and search.is_matched:
            identifiers.update(infer_label_columns(table, allows_levels=False))
    return LabeledTable(table, columns, identifiers - set(table.reserved), view.keeps_text)


def _is_unrelated_to_row_numbers(view: TableView, table: LabeledTable) -> bool:
    """Return whether a DataFrame's default index could match the labels only by accident."""
    labels = table.make_index()
    if labels is None or not table.label_columns or (view.url and labels.name is None):
        return False
    is_integer = labels.dtype.kind in "iu"
    is_zero_based = is_integer and labels.min() == 0 and labels.max() < len(labels)
    return not is_zero_based and (labels.dtype.kind in "iuf" or view.url is None)


def _convert_table(
    view: TableView,
    table: LabeledTable,
    options: InputOptions,
    fitted: ViewMetadata | None,
    keeps_default_index: bool,
) -> LabeledArray:
    name = view.spec.name
    with report_read_errors(view.url or name):
        frame = table.make_frame()
    if view.url is not None:
        frame = convert_integer_column(frame)
    elif keeps_default_index:
        frame.attrs[HAS_DEFAULT_INDEX] = False
    if view.url is None and view.keeps_text:
        frame.attrs[TEXT_COLUMNS] = ()
    array = open_view(name, frame, options, spec=view.spec, fitted=fitted)
    annotations = {str(array.dims[0]): table.make_annotations}
    if (described := view.table.feature_annotations) is not None:
        described = described.iloc[table.feature_columns]
        if len(described) == array.array.shape[1]:
            annotations[str(array.dims[1])] = described.copy
    notes = () if fitted else _make_notes(view, table)
    return replace(array, annotations=annotations, notes=notes)


def _make_notes(view: TableView, labeled: LabeledTable) -> tuple[str, ...]:
    """Report every choice that takes a column or a row away from the features."""
    name, table, columns = view.spec.name, labeled.table, list(labeled.label_columns)
    notes = [f"{name}: {note}" for note in table.notes]
    names = table.names[columns]
    is_evident = columns == table.columns[:1] and (
        columns[0] in table.text_columns or is_id_name(names[0]) or not normalize_name(names[0])
    )
    if (
        columns
        and table.index_columns is None
        and not is_evident
        and any(map(normalize_name, names))
    ):
        notes.append(
            f"The sample labels of {name} are in {format_labels(names, 5)}. Pass index to use "
            'another column, or "none".'
        )
    numeric = set(labeled.identifier_columns).intersection(labeled.other_columns) - set(
        table.text_columns
    )
    if named := [label for label in table.names[sorted(numeric)] if normalize_name(label)]:
        notes.append(f"Excluded the identifier columns of {name}: {format_labels(named, 5)}.")
    if view.infers_labels and not labeled.has_labels and may_begin_with_labels(table):
        notes.append(
            f"The first column of {name}, {format_labels(table.names[table.columns[:1]])}, holds "
            "distinct integers and is a feature. If it is the sample labels, pass it as index."
        )
    return tuple(notes)
