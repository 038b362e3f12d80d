"""The options for reading one table."""

from dataclasses import dataclass

NO_INDEX = "none"
LEVEL_SEPARATOR = "+"
"""Separates the columns of a multi-level index in the option `index`."""


@dataclass(frozen=True)
class TableOptions:
    """The input options that apply to a table file. None means that the value is inferred."""

    index: str | None = None
    transpose: bool = False
    decimal: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    excluded_selections: tuple[str, ...] = ()
    """The column selections of other views of the same table, which this view excludes."""
    keeps_text: bool = False
    """Whether the text columns that `TEXT_COLUMNS` lists stay in the table."""
