import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from tests.helpers import assert_same_values
from tests.sample_table import SAMPLE_IDS, TABLE, fit_cca


@pytest.fixture(scope="module")
def result():
    return fit_cca(TABLE.set_axis(["=1+1", "@cmd", "-b", "<b>"], axis=1))


def test_csv_escapes_formula_labels(result, tmp_path):
    daskdep.export(result, tmp_path / "weights.csv", "x/weights")
    weights = pd.read_csv(tmp_path / "weights.csv", index_col="feature")
    assert list(weights.index) == ["'=1+1", "'@cmd", "'-b", "<b>"]
    np.testing.assert_allclose(weights, result["x/weights"])


def test_parquet_has_sample_labels_and_component_columns(result, tmp_path):
    daskdep.export(result, tmp_path / "scores.parquet", "x/scores")
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    assert list(scores["sample"]) == SAMPLE_IDS
    np.testing.assert_array_equal(scores["component_1"], result["x/scores"][:, 1])


def test_default_table_holds_per_component_statistics(result, tmp_path):
    daskdep.export(result, tmp_path / "summary.tsv")
    summary = pd.read_table(tmp_path / "summary.tsv")
    np.testing.assert_allclose(summary["correlation"], result["correlation"])


def test_netcdf_holds_all_arrays_and_json_attributes(result, tmp_path):
    daskdep.export(result, tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as stored:
        assert_same_values(stored, result, 0)
        assert json.loads(stored.attrs["parameters"]) == result.attrs["parameters"]


def test_existing_file_requires_overwrite(result, tmp_path):
    file = tmp_path / "summary.csv"
    file.write_text("original")
    with pytest.raises(daskdep.InputError, match="exists"):
        daskdep.export(result, file)
    assert file.read_text() == "original"
    daskdep.export(result, file, overwrite=True)
    assert file.read_text().startswith("component,")
