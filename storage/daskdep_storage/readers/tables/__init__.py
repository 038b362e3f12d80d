"""Reads delimited text, Excel and Parquet tables, inferring their layout and column types."""

from daskdep_storage.readers.tables.frames import LabeledTable, read_table
from daskdep_storage.readers.tables.options import TableOptions
from daskdep_storage.readers.tables.reading import SUFFIXES, iter_tables, load_table
from daskdep_storage.readers.tables.table import Table

__all__ = [
    "SUFFIXES",
    "LabeledTable",
    "Table",
    "TableOptions",
    "iter_tables",
    "load_table",
    "read_table",
]
