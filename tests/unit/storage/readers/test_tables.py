"""Layout inference and cell parsing of delimited text."""

import bz2
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest

from daskdep_storage.arrays import HAS_DEFAULT_INDEX
from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import TableOptions, iter_tables, read_table
from tests.sample_table import CSV, SAMPLE_IDS, TABLE, write_file

HEADER, BODY = CSV.split("\n", 1)


def read_csv(directory, content, selection="", **options):
    file = StoragePath(str(write_file(directory, content)))
    return read_table(file, selection, TableOptions(**options))


def assert_table_equal(actual, expected=TABLE):
    assert list(actual.index) == list(expected.index)
    np.testing.assert_allclose(actual.to_numpy(float), expected, rtol=1e-14)


EQUIVALENT_FILES = {
    "semicolons_and_decimal_commas": TABLE.to_csv(sep=";", decimal=","),
    "tabs_and_crlf": TABLE.to_csv(sep="\t", lineterminator="\r\n"),
    "byte_order_mark": "\ufeff" + CSV,
    "title_rows": "Study 7,,,,\n,,,,\nExported by the lab\n\n" + CSV,
    "group_name_row": ",first,,second,\n" + CSV,
    "blank_rows": CSV.replace("\n007", "\n,,,,\n\n007") + ",,,,\n\n",
    "thousands_separators": TABLE.to_csv(float_format="{:,.2f}".format),
    "unicode_minus_and_spaces": CSV.replace("-", "−").replace(",", ", "),
    "empty_column": CSV.replace("\n", ",\n"),
    "text_column": TABLE.assign(remarks=["fine", None] * 120).to_csv(),
    "labels_in_last_column": TABLE.reset_index()[[*"abcd", "id"]].to_csv(index=False),
    "r_row_names": HEADER.removeprefix("id,") + "\n" + BODY,
    "years_as_header": "id,2001,2002,2003,2004\n" + BODY,
    "units_row": f"{HEADER}\n,[kg],[cm],[s],[K]\n{BODY}",
    "two_levels_of_names": f",u,u,v,v\n,a,b,a,b\nid,,,,\n{BODY}",
    "comments": f'# 5" probe, "a\n# 1,2,3,4,5\n{CSV}'.replace(
        "\n007", "\n# paused, 1,2,3,4,5,6\n007"
    ),
    "commented_header": f"# exported\n# {CSV}",
    "commented_metadata": f"#ID,A,B,C,D\n#STRING,N,N,N,N\n#1,1,1,1,1\n{CSV}",
    "long_comment": "# line\n" * 1500 + CSV,
    "keys_and_values": "Instrument,X1\nInterval,10\nGain,2.5\n" + CSV,
    "table_of_metadata": "lat,lon,height,offset,zone,code\n52.5,13.4,38,0,GMT,G\n\n" + CSV,
    "footnotes": CSV + "\nSource: the lab\n(240 rows),,,,\n",
    "repeated_header": CSV.replace("\n120", f"\n{HEADER}\n120"),
    "excel_delimiter_line": "sep=;\n" + TABLE.to_csv(sep=";"),
    "fortran_exponents": TABLE.to_csv(float_format=lambda value: f"{value:.16E}".replace("E", "D")),
    "pipes": TABLE.to_csv(sep="|"),
    "aligned_with_spaces": TABLE.reset_index().to_string(index=False),
    "spaces_and_r_row_names": TABLE.to_csv(sep=" ", index_label=False, quoting=2),
    "spaces_and_decimal_commas": TABLE.to_csv(sep=" ", decimal=","),
    "spaces_and_tabs": TABLE.to_csv(sep=" ").replace(" ", "\t", 300),
    "delimiters_in_fields": TABLE.assign(**{"x;y|z": "1;2|3 4"}).to_csv(),
    "commas_in_tabbed_fields": TABLE.assign(**{"x,y": "1,2,3,4,5,6,7"}).to_csv(sep="\t"),
    "line_break_in_field": TABLE.assign(remark="two\nlines").to_csv(),
    "utf_16_with_mark": TABLE.to_csv(sep="\t").encode("utf-16"),
    "utf_16_big_endian_with_mark": ("\ufeff" + CSV).encode("utf-16-be"),
    "utf_32_with_mark": CSV.encode("utf-32"),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_layout_variants_give_the_same_table(tmp_path, content):
    assert_table_equal(read_csv(tmp_path, content))


INVALID_FILES = {
    "decimal mark or a thousands separator": 'id,a\nx,"1,234"\ny,"5,678"\nz,9\n',
    "could be column names or data": "tissue,7.5,3.5\n" + "s1,1.5,2.5\ns2,2.5,1.5\n",
    "has 2 of 3 cells": "a b c\n1.5 2.5 3.5\n1.5     4.5\n2.5 1.5 0.5\n",
    "header has 2 names": "a,b\n1.5,2.5,3.5\n4.5,1.5,2.5\n0.5,3.5,1.5\n",
    "mixes decimal marks": "id;a\nx;1,5\ny;2.5\n",
    "such as cp1252 or utf-16-le": CSV.encode("utf-16-le"),
    "is a summary row": CSV + "Total,1,2,3,4\n",
    "holds the column totals": "a,b\n1,2\n3,5\n4,4\n2,9\n10,20\n",
    "day or the month first": "date,a\n01/02/2020,1\n01/03/2020,2\n01/04/2020,4\n",
    "--encoding": CSV.replace("id", "numéro").encode("cp1252"),
    "no rows of data": HEADER,
}


@pytest.mark.parametrize(("message", "content"), INVALID_FILES.items(), ids=INVALID_FILES)
def test_error_names_the_file_and_the_cause(tmp_path, message, content):
    with pytest.raises(InputError, match=f"Cannot read .*table.csv: .*{message}"):
        read_csv(tmp_path, content)


@pytest.mark.parametrize("row", [0, 1100, 1499], ids=["in_head", "after_head", "last"])
def test_extra_cell_is_rejected(tmp_path, row):
    lines = [f"s{index},{index % 7}.5,{index % 11}.25\n" for index in range(1500)]
    lines[row] = lines[row].replace(",", ",1,", 1)
    with pytest.raises(InputError, match="Cannot read"):
        read_csv(tmp_path, "".join(["id,a,b\n", *lines]))


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "-", ".", "#DIV/0!", "None"])
def test_missing_value_markers(tmp_path, marker):
    expected = TABLE.copy()
    expected.iloc[[0, 200], 1] = np.nan
    assert_table_equal(read_csv(tmp_path, expected.to_csv(na_rep=marker)), expected)


@pytest.mark.parametrize("column_count", [1, 4])
def test_default_names_and_row_numbers_of_pandas(tmp_path, column_count):
    expected = pd.DataFrame(TABLE.to_numpy()[:, :column_count].round())
    assert_table_equal(read_csv(tmp_path, expected.astype(int).to_csv()), expected)


def test_title_is_no_short_header(tmp_path):
    table = read_csv(tmp_path, "Growth study\n\n#" + TABLE[["a"]].to_csv())
    assert_table_equal(table, TABLE[["a"]])


def test_first_row_of_a_trend_is_data(tmp_path):
    expected = pd.DataFrame(TABLE.abs().cumsum().to_numpy())
    table = read_csv(tmp_path, expected.to_csv(index=False, header=False))
    np.testing.assert_allclose(table, expected)


def test_workbook_with_merged_labels_and_a_sheet_of_notes(tmp_path):
    index = pd.MultiIndex.from_product([[f"m{row}" for row in range(80)], [1, 2, 3]])
    expected = TABLE.set_axis(index.set_names(["mouse", "visit"]))
    with pd.ExcelWriter(tmp_path / "table.xlsx") as writer:
        pd.Series(["Exported by the lab"]).to_excel(
            writer, sheet_name="Notes", index=False, header=False
        )
        expected.to_excel(writer, sheet_name="Data", startrow=2, startcol=1)
    table = read_table(StoragePath(str(tmp_path / "table.xlsx")), "", TableOptions())
    assert_table_equal(table, expected)


@pytest.mark.parametrize("header", ["", "0,1,2,3\n"])
def test_table_without_label_column_is_unlabeled(tmp_path, header):
    table = read_csv(tmp_path, header + TABLE.to_csv(index=False, header=False))
    assert table.attrs[HAS_DEFAULT_INDEX]
    assert_table_equal(table, TABLE.reset_index(drop=True))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TABLE.T.to_csv(), {"transpose": True}),
        (CSV.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (CSV.encode("utf-16"), {"encoding": "cp1252"}),
        (TABLE.to_csv(sep=":"), {"delimiter": ":"}),
        (TABLE.to_csv(sep="\t"), {"delimiter": "tab"}),
        (TABLE.assign(mouse=SAMPLE_IDS).to_csv(index=False), {"index": "mouse"}),
    ],
    ids=["transpose", "encoding", "byte_order_mark", "delimiter", "named_delimiter", "index"],
)
def test_options_override_inference(tmp_path, content, options):
    assert_table_equal(read_csv(tmp_path, content, **options))


def test_day_first_dates_are_parsed(tmp_path):
    expected = TABLE.set_axis(pd.date_range("2020-01-01", periods=240))
    assert_table_equal(read_csv(tmp_path, expected.to_csv(date_format="%d/%m/%Y")), expected)


def test_selection_and_exclusion_of_columns(tmp_path):
    assert_table_equal(read_csv(tmp_path, CSV, "D,a"), TABLE[["d", "a"]])
    assert_table_equal(read_csv(tmp_path, CSV, excluded_selections=("b,c",)), TABLE[["a", "d"]])


def test_totals_row_is_detected_across_batches(tmp_path):
    row_count, column_count = 10_500, 200
    header = ",".join(f"c{column}" for column in range(column_count))
    lines = [header, *[",".join("1" * column_count)] * row_count]
    lines.append(",".join([str(row_count)] * column_count))
    file, batch_sizes = StoragePath(str(write_file(tmp_path, "\n".join(lines)))), []
    with pytest.raises(InputError, match="column totals"):
        batch_sizes.extend(len(t.rows) for t in iter_tables(file, "", TableOptions(), id))
    assert len(batch_sizes) > 1
    assert sum(batch_sizes) == row_count + 1


@pytest.mark.parametrize("suffix", ["bz2", "xz", "zip"])
def test_compressed_files(tmp_path, suffix):
    path = tmp_path / f"table.csv.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("table.csv", CSV)
    else:
        path.write_bytes({"bz2": bz2, "xz": lzma}[suffix].compress(CSV.encode()))
    assert_table_equal(read_table(StoragePath(str(path)), "", TableOptions()))


NUMERIC_HEADERS = {
    "masses": ("Compound", [101.2, 9233.9, 8287.1, 99310.5]),
    "gene_ids": ("tissue", [21652, 7157, 26184, 1956]),
    "numbered": ("Name", [1, 2, 3, 4]),
    "unnamed_corner": ("", [0.5, -1.5, 0.25, 1.0]),
    "wavelengths_without_labels": (None, [400, 450, 530, 855]),
    "even_steps_without_labels": (None, [0.5, 1.0, 1.5, 2.0]),
}


@pytest.mark.parametrize(("corner", "names"), NUMERIC_HEADERS.values(), ids=NUMERIC_HEADERS)
def test_header_of_numbers_is_no_row(tmp_path, corner, names):
    expected = (TABLE / 900).set_axis(names, axis=1).add_prefix("s", axis=0).rename_axis(corner)
    table = read_csv(tmp_path, expected.to_csv(index=corner is not None))
    assert list(table.columns) == list(map(str, names))
    np.testing.assert_allclose(table, expected)


@pytest.mark.parametrize(
    "first_row", ["1,2,4,3", "-999,-999,-999,-999", ",0.5,1.5,", "NA,NA,NA,NA"]
)
def test_first_row_of_headerless_table_is_data(tmp_path, first_row):
    body = TABLE.round().to_csv(index=False, header=False)
    assert len(read_csv(tmp_path, f"{first_row}\n{body}")) == 241


@pytest.mark.parametrize(
    "values", [["Stage 1", "Stage 2"] * 9, ["T cell", "B cell", "NK"] * 6, ["a;b", "c", "d"] * 6]
)
def test_single_column_is_not_split(tmp_path, values):
    assert read_csv(tmp_path, "\n".join(["cell type", *values]))["cell type"].tolist() == values


def test_single_column_with_decimal_commas(tmp_path):
    assert read_csv(tmp_path, "dose\n1,5\n2,25\n3,5\n")["dose"].tolist() == [1.5, 2.25, 3.5]


@pytest.mark.parametrize("labels", [["NA", "null", "FI", "None"], ["1.1", "1.10", "1e1", "007"]])
def test_labels_keep_their_spelling(tmp_path, labels):
    expected = TABLE[:4].set_axis(pd.Index(labels, name="id"))
    assert_table_equal(read_csv(tmp_path, expected.to_csv()), expected)


@pytest.mark.parametrize(
    ("last_rows", "last_label", "last_values"),
    [
        (["1500;1,234", "1501;2,5"], 1501, [1.234, 2.5]),
        (["1500;1.234", "1501;2.345,5"], 1501, [1234, 2345.5]),
        (["1500;1", "1500b;2"], "1500b", [1, 2]),
    ],
    ids=["decimal_comma", "thousands_point", "text_label"],
)
def test_evidence_after_the_head(tmp_path, last_rows, last_label, last_values):
    rows = [f"{row};{row % 7}" for row in range(1500)]
    table = read_csv(tmp_path, "\n".join(["id;a", *rows, *last_rows]))
    assert table.index[-1] == last_label
    assert table["a"].tolist()[-2:] == last_values


SAMPLES = [f"S{row}.bam" for row in range(6)]
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(30, (8, 6)), columns=SAMPLES)
GENES = [f"G{row}" for row in range(8)]
STARTS = np.arange(1, 9) ** 2 * 1000
TRANSPOSED_FILES = {
    "feature_counts": (
        '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf"\n',
        {"Geneid": GENES, "Chr": "1;1", "Start": STARTS, "End": STARTS + 9, "Strand": "+"}
        | {"Length": STARTS // 10 + 800},
    ),
    "gct": ("#1.2\n8\t6\n", {"Name": GENES, "Description": "na"}),
    "plink_traw": ("", {"CHR": 1, "SNP": GENES, "(C)M": 0, "POS": STARTS, "ALT": "A"}),
    "cbioportal": ("", {"Hugo_Symbol": GENES, "Entrez_Gene_Id": [np.nan, *STARTS[1:]]}),
    "unknown_names": ("", {"gene": GENES, "locus": STARTS, "gc": np.linspace(0.3, 0.6, 8)}),
}


@pytest.mark.parametrize(("preamble", "columns"), TRANSPOSED_FILES.values(), ids=TRANSPOSED_FILES)
def test_annotation_columns_are_no_samples(tmp_path, preamble, columns):
    content = pd.DataFrame(columns).join(COUNTS).to_csv(sep="\t", index=False)
    table = read_csv(tmp_path, preamble + content, transpose=True)
    assert list(table.columns) == GENES
    assert_table_equal(table, COUNTS.T)


def test_sample_with_an_unusual_name_is_kept(tmp_path):
    counts = COUNTS.set_axis(GENES).rename(columns={"S0.bam": "control"})
    content = counts.assign(total=counts.sum(axis=1)).to_csv()
    assert_table_equal(read_csv(tmp_path, content, transpose=True), counts.T)
