"""Reads a Parquet file, or a directory of them, with the index that pandas stored."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from daskdep_storage.errors import InputError
from daskdep_storage.optional import import_optional
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables.column_names import normalize_name
from daskdep_storage.readers.tables.layout import NO_DATA_MESSAGE, TableLayout
from daskdep_storage.readers.tables.options import TableOptions
from daskdep_storage.readers.tables.raw_table import ProgressCallback, RawTable, choose_batch_rows

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.dataset import Dataset, ParquetFileFragment


def read_parquet(
    file: StoragePath, selection: str, options: TableOptions, report_progress: ProgressCallback
) -> RawTable:
    """The index comes first. An unnamed one is the sample labels only by default."""
    dataset = _open_dataset(file)
    parts = sorted(dataset.get_fragments(), key=lambda part: _make_natural_sort_key(part.path))
    total_row_count = sum(part.metadata.num_rows for part in parts)
    if not total_row_count:
        raise InputError(NO_DATA_MESSAGE)
    levels = (dataset.schema.pandas_metadata or {}).get("index_columns", [])
    index_names = [level for level in levels if level in dataset.schema.names]
    order = [*index_names, *(name for name in dataset.schema.names if name not in index_names)]
    ranges = _get_range_indexes(parts)
    names = [str(index.name or "") for index in ranges[:1]] + order
    level_count = len(index_names) + bool(ranges)
    is_declared = level_count > 1 or any(map(normalize_name, names[:level_count]))

    def iter_batches() -> Iterator[pd.DataFrame]:
        row_count = 0
        for index, part in enumerate(parts):
            start = row_count
            for batch in _iter_part_batches(part, dataset.schema, choose_batch_rows(len(names))):
                frame = _convert_to_pandas(batch.select(order))
                if ranges:
                    labels = ranges[index][row_count - start :][: len(frame)]
                    frame.insert(0, "", labels, allow_duplicates=True)
                row_count += len(frame)
                report_progress(row_count / total_row_count)
                yield frame.set_axis(range(len(names)), axis=1)

    partition_names = [name for name in order if name not in parts[0].physical_schema.names]
    notes = [f"the rows are ordered by the partitions {', '.join(partition_names)}."]
    layout = TableLayout(
        0, names, True, tuple(notes) if partition_names and not level_count else ()
    )
    index_columns = tuple(range(level_count)) if is_declared else None
    return RawTable(
        layout,
        iter_batches(),
        selection,
        options.decimal,
        index_columns=index_columns,
        has_notes=False,
    )


def _open_dataset(file: StoragePath) -> Dataset:
    datasets = import_optional("pyarrow.dataset", "pyarrow", "Reading Parquet files")
    import pyarrow as pa

    pa.array(pd.array([], "period[D]"))  # This registers pandas' extension types with Arrow.
    return datasets.dataset(
        file.url.partition("://")[2] if file.supports_listing and not file.is_local else file.url,
        filesystem=file.fs,
        format="parquet",
        partitioning=datasets.HivePartitioning.discover(infer_dictionary=True),
    )


def _make_natural_sort_key(path: str) -> list[str | int]:
    """part.10 follows part.9."""
    return [int(text) if text.isdecimal() else text for text in re.split(r"(\d+)", path)]


def _get_range_indexes(parts: list[ParquetFileFragment]) -> list[pd.RangeIndex]:
    """Return each file's `RangeIndex`, which pandas stores as metadata, unless it is a default."""
    ranges = []
    for part in parts:
        match (part.physical_schema.pandas_metadata or {}).get("index_columns"):
            case [{"kind": "range", "start": start, "stop": stop, "step": step, "name": name}]:
                ranges.append(pd.RangeIndex(start, stop, step, name=name))
    is_default = all((index.start, index.step, index.name) == (0, 1, None) for index in ranges)
    if is_default:
        return []
    if [len(index) for index in ranges] != [part.metadata.num_rows for part in parts]:
        raise InputError(
            "its RangeIndex was lost when its rows were partitioned. Write it with index=True."
        )
    return ranges


def _iter_part_batches(
    part: ParquetFileFragment, schema: pa.Schema, row_count: int
) -> Iterator[pa.Table]:
    """Arrow's scanner would read ahead of the consumer without a bound on memory."""
    import pyarrow as pa
    from pyarrow.dataset import get_partition_keys
    from pyarrow.parquet import ParquetFile

    keys = get_partition_keys(part.partition_expression)
    if unknown := {*part.physical_schema.names, *keys} ^ set(schema.names):
        raise InputError(f"only some of its files have the column {min(unknown)!r}.")
    with ParquetFile(part.path, filesystem=part.filesystem) as reader:
        for batch in reader.iter_batches(row_count):
            table = pa.Table.from_batches([batch])
            for name in keys.keys() - set(table.column_names):
                values = pa.repeat(str(keys[name]), len(table)).dictionary_encode()
                table = table.append_column(name, values)
            yield table


def _convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    import pyarrow as pa

    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type):
            table = table.set_column(index, field.name, table[index].cast(pa.float64()))
    return table.to_pandas(ignore_metadata=True, date_as_object=False)
