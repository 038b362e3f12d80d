"""Nested groups, and covariates that mix numbers and classes."""

import numpy as np
import pandas as pd
import pytest

import daskdep
from daskdep import InputError

ROWS = np.arange(120)
GROUPS = pd.DataFrame({"donor": [f"d/{index}" for index in ROWS // 20], "visit": ROWS % 2})


@pytest.fixture
def covariates():
    return pd.DataFrame(
        {"batch": list("abc") * 40, "age": np.sqrt(ROWS), "site": pd.Categorical(ROWS // 60)}
    )


def scan_groups(x, y, groups):
    return daskdep.cca.bind(x, y, groups=groups).open().scan()


@pytest.mark.parametrize("kind", ["table", "array", "file"])
def test_groups_are_nested_in_the_order_of_the_columns(x, y, kind, tmp_path):
    GROUPS.assign(age=ROWS / 7).to_csv(tmp_path / "table.csv", index=False)
    groups = {
        "table": GROUPS,
        "array": np.c_[ROWS // 20, ROWS % 2].astype(float),
        "file": f"{tmp_path}/table.csv/donor,visit",
    }[kind]
    data = scan_groups(x, y, groups)
    codes = data.load_rows()["groups"]
    np.testing.assert_array_equal(codes, ROWS // 20 * 2 + ROWS % 2)
    np.testing.assert_array_equal(data.views["groups"].class_hierarchy[codes], ROWS[:, None] // 20)
    assert daskdep.cca(x, y, groups=groups)["groups/classes"].size == 12


def test_three_levels_with_a_missing_label(x, y):
    groups = np.c_[ROWS // 60, ROWS // 20 % 3, ROWS % 2].astype(float)
    groups[0, 1] = np.nan
    data = scan_groups(x, y, groups)
    ancestors = data.views["groups"].class_hierarchy[data.load_rows()["groups"]]
    np.testing.assert_array_equal(ancestors, np.c_[ROWS // 60, ROWS // 20][1:])


def test_measurements_are_not_nested_groups(x, y):
    with pytest.raises(InputError, match="groups must hold columns of class labels"):
        scan_groups(x, y, x)


@pytest.mark.parametrize("is_file", [False, True])
def test_class_covariates_become_indicators(x, y, covariates, is_file, tmp_path):
    expected = daskdep.cca(x, y, covariates=pd.get_dummies(covariates, dtype=float))
    if is_file:
        covariates.assign(remark=[f"r{row}" for row in ROWS]).to_csv(tmp_path / "c.csv")
        covariates = tmp_path / "c.csv"
    result = daskdep.cca(x, y, covariates=covariates)
    np.testing.assert_allclose(result["correlation"], expected["correlation"])
    assert is_file == any("'remark'" in note for note in result.attrs["notes"])
    transformed = daskdep.transform(result, x=x, covariates=covariates)
    np.testing.assert_allclose(transformed["x/scores"], expected["x/scores"], atol=1e-9)


def test_transform_uses_the_classes_of_the_fit(x, y, covariates):
    result = daskdep.cca(x, y, covariates=covariates)
    new = covariates.iloc[:2, ::-1].astype({"site": int}).assign(remark="unused")
    scores = daskdep.transform(result, x=x[:2], covariates=new)["x/scores"]
    np.testing.assert_allclose(scores, result["x/scores"][:2], atol=1e-9)
    with pytest.raises(InputError, match=r"'batch' of covariates .* not seen in the fit: 'z'"):
        daskdep.transform(result, x=x[:2], covariates=new.assign(batch="z"))


def test_invalid_class_covariates_are_errors(x, y, covariates):
    with pytest.raises(
        InputError, match="missing or infinite value at sample 4, feature 'batch=a'"
    ):
        daskdep.cca(x, y, covariates=covariates.assign(batch=covariates["batch"].where(ROWS != 4)))
    with pytest.raises(InputError, match="'age' of covariates appears numeric"):
        daskdep.cca(x, y, covariates=covariates.assign(age=[*ROWS[1:], "unknown"]))
