"""Parquet directories, stored indexes and nested columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.locations import open_location
from daskdep_storage.readers.tables import TableOptions, read_table
from tests.sample_table import TABLE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.parquet"


def read_parquet(path, selection=""):
    return read_table(StoragePath(str(path)), selection, TableOptions())


INDEXES = {
    "range": pd.RangeIndex(1000, 1720, 3),
    "shuffled_integers": pd.Index(np.random.default_rng(0).permutation(9999)[:240], name="eid"),
    "levels": pd.MultiIndex.from_product([range(80), list("abc")], names=["donor", "visit"]),
    "periods": pd.period_range("2001-01", periods=240, freq="M"),
    "missing_value_spellings": pd.Index(["NA", "null", *TABLE.index[2:]]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("part_count", [1, 12])
def test_stored_index_is_the_labels(path, index, part_count):
    expected, size = TABLE.set_axis(index), 240 // part_count
    path.mkdir()
    (path / "_SUCCESS").touch()
    for part in range(part_count):
        expected[part * size :][:size].to_parquet(path / f"part.{part}.parquet")
    table = read_parquet(path)
    assert list(table.index) == list(index)
    np.testing.assert_array_equal(table, expected)


def test_partition_columns_are_no_features(path):
    TABLE.assign(batch=np.arange(240) % 3).to_parquet(path, partition_cols=["batch"])
    pd.testing.assert_frame_equal(
        read_parquet(path).sort_index(), TABLE, check_index_type=False, check_column_type=False
    )


def test_files_with_different_columns_are_rejected(path):
    path.mkdir()
    TABLE[:100].to_parquet(path / "0.parquet")
    TABLE[100:].assign(e=1.0).to_parquet(path / "1.parquet")
    with pytest.raises(InputError, match="only some of its files have the column 'e'"):
        read_parquet(path)


def test_nested_columns_are_excluded_unless_selected(path):
    nested = {
        "embedding": list(TABLE.to_numpy()),
        "point": [{"x": value, "y": 1.0} for value in TABLE["a"]],
        "tags": [["t"] * (row % 3) for row in range(240)],
    }
    TABLE.assign(a=TABLE["a"].map("{:.2f}".format).map(Decimal), **nested).to_parquet(path)
    np.testing.assert_allclose(read_parquet(path), TABLE)
    np.testing.assert_array_equal(read_parquet(path, "embedding"), TABLE)
    assert list(read_parquet(path, "point,b").columns) == ["point.x", "point.y", "b"]
    with pytest.raises(InputError, match="'tags' differ in length"):
        read_parquet(path, "tags")


def test_only_column_of_lists_is_the_features(path):
    pd.DataFrame({"embedding": list(TABLE.to_numpy())}, TABLE.index).to_parquet(path)
    np.testing.assert_array_equal(read_parquet(path), TABLE)


@pytest.mark.parametrize("partition", ["", "batch=1"])
def test_directory_without_a_suffix(tmp_path, partition):
    (directory := tmp_path / "output" / partition).mkdir(parents=True)
    (tmp_path / "output/_SUCCESS").touch()
    TABLE.to_parquet(directory / "part-00000-5f1c.snappy.parquet")
    for selection, expected in ("", TABLE), ("/a,b", TABLE[["a", "b"]]):
        table = open_location(f"{tmp_path}/output{selection}", TableOptions(), accept_absent=False)
        np.testing.assert_array_equal(table, expected)
