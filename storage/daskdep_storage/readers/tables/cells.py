"""Parses numbers and missing values from the text of table cells."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from daskdep_storage.errors import InputError

DECIMAL_MARKS = (".", ",")
MISSING_MARKERS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")
"""The spellings of a missing value in any column except the sample labels."""
NUMERIC_MISSING_MARKER = re.compile(
    r"|n/?a|n\.a\.|<na>|nan|null|\\n|none|nil|missing|[-–—.?*]+|\[not \w+\]|"
    r"#(n/a|div/0!|value!|num!|ref!|null!)",
    re.IGNORECASE,
)
"""The spellings of a missing value in a numeric column."""
BOOLEAN_VALUES = {"true": True, "false": False}
NUMBER_WITH_UNIT = re.compile(r"\W*(\d[\d.,]*(?<=\d)(?:[eE][-+]?\d+)?)\D{0,8}")
FORTRAN_EXPONENT = re.compile(r"(\.\d+)D(?=[-+]\d)")
MAX_SAMPLED_CELLS = 200
"""The number of distinct cells that decide the type of a column."""
MAX_INTEGER_DIGITS = 18
"""int64 represents every integer of this many digits."""
MAX_EXACT_INTEGER = 2**53
"""float64 represents every integer of smaller magnitude."""


def _compile_number_pattern(decimal: str) -> re.Pattern[str]:
    thousands = "," if decimal == "." else "."
    integer = rf"(\d+|[1-9]\d{{0,2}}([{thousands} '’]\d{{3}})+)"
    mantissa = rf"{integer}([{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+]?({mantissa})(e[-+]?\d+)?", re.IGNORECASE)


NUMBER_PATTERNS = {decimal: _compile_number_pattern(decimal) for decimal in DECIMAL_MARKS}


def normalize_cell(cell: object) -> str:
    """Return the cell as text in Unicode form NFC, without surrounding whitespace."""
    return "" if cell is None else unicodedata.normalize("NFC", str(cell)).strip()


def is_missing(text: str) -> bool:
    """Return whether `text` denotes a missing value in a numeric column."""
    return bool(NUMERIC_MISSING_MARKER.fullmatch(text))


def parse_number(text: str, decimal: str) -> float | None:
    """Return the value of `text` with this decimal mark, or None if it is not a number."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if "D" in text:
        text = FORTRAN_EXPONENT.sub(r"\1e", text)
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return -np.inf if "-" in text else np.inf
    if not NUMBER_PATTERNS[decimal].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))


@lru_cache(maxsize=2**14)
def parse_any_number(text: str) -> float | None:
    """Return the value of `text` with either decimal mark, or None if it is not a number."""
    number = parse_number(text, ".")
    return parse_number(text, ",") if number is None else number


def is_number(text: str) -> bool:
    return parse_any_number(text) is not None


def is_text(text: str) -> bool:
    return not (is_number(text) or is_missing(text))


def mask_digits(text: str) -> str:
    """Return the pattern that a series of labels shares, such as s9 for s1 and s20."""
    return re.sub(r"\d+", "9", text)


def sample_cells(column: pd.Series) -> list[str]:
    """Return evenly spaced distinct cells, as text."""
    step = len(column) // MAX_SAMPLED_CELLS**2 + 1
    distinct = column.iloc[::step].dropna().unique()
    return list(map(normalize_cell, distinct[:: len(distinct) // MAX_SAMPLED_CELLS + 1]))


def holds_numbers(texts: Sequence[str]) -> bool:
    """Return whether at least half of the non-missing cells are numbers."""
    return sum(map(is_number, texts)) >= sum(map(is_text, texts))


def holds_long_ids(texts: Sequence[str]) -> bool:
    """Return whether all cells are integers that have too many digits for int64."""
    return bool(texts) and all(text.isdigit() and len(text) > MAX_INTEGER_DIGITS for text in texts)


def find_decimal_evidence(texts: Iterable[str], *, prefer_point: bool) -> dict[str | None, str]:
    """Return an example of each decimal mark, and under None a cell such as 1,234 with either.

    With `prefer_point`, 1.234 counts as a decimal point unless another cell contradicts it.
    """
    examples: dict[str | None, str] = {}
    point_example = None
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in DECIMAL_MARKS if parse_number(text, mark) is not None]
            if len(marks) == 1:
                examples[marks[0]] = text
            elif marks and prefer_point and "." in text:
                point_example = text
            elif marks:
                examples[None] = text
    return {".": point_example} if point_example and not examples else examples


def choose_decimal_mark(examples: dict[str | None, str]) -> str | None:
    """Return the decimal mark that `find_decimal_evidence` found, if any."""
    if "." in examples and "," in examples:
        raise InputError(f"it mixes decimal marks, as in {examples['.']} and {examples[',']}.")
    return next((mark for mark in DECIMAL_MARKS if mark in examples), None)


def parse_column(column: pd.Series, decimal: str) -> pd.Series:
    """Convert a text column to numbers, or to normalized text if that is the majority.

    Text in a numeric column is kept, so that a later error message can name it.
    """
    sample = sample_cells(column)
    present = [text.lower() for text in sample if not is_missing(text)]
    is_boolean = bool(present) and set(present) <= BOOLEAN_VALUES.keys()
    if holds_long_ids(present) or not (is_boolean or holds_numbers(sample)):
        return _normalize_texts(column)
    codes, distinct = pd.factorize(column.to_numpy(object))
    numbers = _parse_numbers(distinct, decimal)
    values = (np.append(numbers, np.nan) if codes.min() < 0 else numbers)[codes]  # -1 is NaN.
    if is_boolean and values.dtype.kind == "f" and np.isin(values, (0, 1)).all():
        values = values.astype(bool)
    return pd.Series(values, column.index, values.dtype)


def _normalize_texts(column: pd.Series) -> pd.Series:
    texts = [
        cell.strip() if type(cell) is str and cell.isascii() else normalize_cell(cell)
        for cell in column.to_numpy(object, na_value="")
    ]
    normalized = pd.Series(texts, column.index, object)
    return normalized.mask(normalized.isin(MISSING_MARKERS))


def _parse_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """pandas converts the plain spellings, and `parse_number` the others."""
    plain = cells
    if decimal == ",":
        table = str.maketrans(",.", ".,")
        plain = np.array([c.translate(table) if isinstance(c, str) else c for c in cells], object)
    numbers = pd.to_numeric(plain, errors="coerce")
    if not (is_unparsed := pd.isna(numbers)).any():
        return numbers
    parsed = [_parse_cell(normalize_cell(cell), decimal) for cell in cells[is_unparsed]]
    numbers = numbers.astype(object if any(isinstance(cell, str) for cell in parsed) else float)
    numbers[is_unparsed] = parsed
    return numbers


def _parse_cell(text: str, decimal: str) -> float | str:
    number = np.nan if is_missing(text) else parse_number(text, decimal)
    return BOOLEAN_VALUES.get(text.lower(), text) if number is None else number


def is_text_column(column: pd.Series) -> bool:
    """Return whether a column holds text, dates, categories or nested values.

    Numbers with units or with a few invalid cells are not text, so that validation reports them.
    """
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.kind not in "biufc"
    if is_nested(column):
        return True
    sample = sample_cells(column)
    is_boolean = pd.api.types.infer_dtype(column) in ("boolean", "empty")
    matches = filter(None, map(NUMBER_WITH_UNIT.fullmatch, sample))
    number_count = sum(is_number(match[1]) for match in matches)
    return not is_boolean and 2 * number_count < len(sample)


def is_nested(column: pd.Series) -> bool:
    """Return whether the cells are lists, arrays or mappings."""
    if column.dtype.kind != "O" or not (is_present := column.notna().to_numpy()).any():
        return False
    return isinstance(column.iloc[is_present.argmax()], list | dict | set | np.ndarray)


def holds_integers(column: pd.Series) -> bool:
    """Return whether the non-missing values are integers, also if they are stored as floats."""
    if column.dtype.kind != "f":
        return column.dtype.kind in "iu"
    values = column.to_numpy(float, na_value=np.nan)
    present = values[~np.isnan(values)]
    is_integer = (np.rint(present) == present) & (np.abs(present) < MAX_EXACT_INTEGER)
    return bool(len(present) and is_integer.all())
