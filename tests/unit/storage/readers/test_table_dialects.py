"""A table in a random dialect is read as it was written, or is rejected."""

import csv
import io
import random

import numpy as np
import pandas as pd

from daskdep_storage.arrays import HAS_DEFAULT_INDEX
from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import TableOptions, read_table

DIALECT_COUNT = 100
PREAMBLES = [
    [],
    [["Growth study, second run"], []],
    [["# exported 2024-01-31; 3 sites"], ["#"]],
    [["Instrument", "X1"], ["Interval", "10"], []],
    [["!Series_title", "A study"], ["!table_begin"]],
]
FOOTERS = [[], [], [[]], [["!table_end"]], [[], ["Source: the lab"]]]
DATE_SPELLINGS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%d.%m.%Y", "%b %d, %Y", "%Y%m%d"]


def draw_labels(rng, row_count):
    """Return the labels and their cells, or None for a table without labels."""
    numbers = rng.sample(range(1, row_count + 1), row_count)
    dates = pd.date_range("2023-12-05", periods=row_count)
    labels = rng.choice(
        [
            None,
            dates,
            [f"s{number}" for number in numbers],
            [f"{number:04}" for number in numbers],
            [f"site {number}; a,b" for number in numbers],
            ["NA", *("".join(rng.choices("bcdfgh", k=9)) for _ in numbers[1:])],
            list(range(1001, 1001 + row_count)),
        ]
    )
    return labels, dates.strftime(rng.choice(DATE_SPELLINGS)) if labels is dates else labels


def draw_cells(rng, row_count, decimal):
    """Return the values, of which some may be missing, and their cells."""
    shape = row_count, rng.choice([1, 2, 3, 5, 12])
    values = np.random.default_rng(rng.getrandbits(32)).normal(size=shape) * rng.choice(
        [1, 50, 4000]
    )
    spelling, missing_rate = (
        rng.choice([".0f", ".2f", ".3f", ".4e", ",.2f"]),
        rng.choice([0, 0, 0.1]),
    )
    texts = [[format(value, spelling) for value in row] for row in values]
    values = np.array([[float(text.replace(",", "")) for text in row] for row in texts])
    marker, marks = rng.choice(["NA", "NaN", "n/a", "-"]), {",": str.maketrans(",.", ".,"), ".": {}}
    values[[[rng.random() < missing_rate for _ in row] for row in texts]] = np.nan
    return values, np.where(np.isnan(values), marker, np.char.translate(texts, marks[decimal]))


def write_random_table(path, rng):
    """Return the labels and the values that `path` holds."""
    row_count, delimiter = rng.choice([12, 40, 90]), rng.choice(",,;\t| ")
    labels, label_cells = draw_labels(rng, row_count)
    values, cells = draw_cells(rng, row_count, rng.choice("..,"))
    rows, header = (
        cells.tolist(),
        [f"{rng.choice(['v', 'Temp ', 'é'])}{c}" for c in range(cells.shape[1])],
    )
    if labels is not None:
        rows = [[label, *row] for label, row in zip(label_cells, rows, strict=True)]
        header = rng.choice([[], [""], ["id"], ["Name"], ["#key"]]) + header
    if rng.random() < 0.2 and len(header) == len(rows[0]):
        rows, header = [[*row, rng.choice(["f", "m"])] for row in rows], [*header, "sex"]
    elif rng.random() < 0.2:
        header = None
    stream = io.StringIO()
    quoting, terminator = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
    if delimiter == " " and header and not header[0]:
        quoting = csv.QUOTE_ALL
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=terminator)
    preamble, footer = (
        (rng.choice(PREAMBLES), rng.choice(FOOTERS)) if len(rows[0]) > 1 else ([], [])
    )
    if header is None and len(rows[0]) == 2:  # Keys and values would be a header and a row.
        preamble = []
    writer.writerows([*preamble, *([header] if header else []), *rows, *footer])
    path.write_bytes(stream.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return labels, values


def check_dialect(path, seed):
    """Return whether the table was read. A misread fails."""
    labels, values = write_random_table(path, random.Random(seed))
    try:
        table = read_table(StoragePath(str(path)), "", TableOptions())
    except InputError:
        return False
    assert table.attrs[HAS_DEFAULT_INDEX] == (labels is None), seed
    assert labels is None or list(table.index) == list(labels), seed
    np.testing.assert_allclose(table.to_numpy(float, na_value=np.nan), values, err_msg=str(seed))
    return True


def test_random_dialects_are_read_or_rejected(tmp_path):
    read_count = sum(check_dialect(tmp_path / "table.csv", seed) for seed in range(DIALECT_COUNT))
    assert read_count > 0.9 * DIALECT_COUNT
