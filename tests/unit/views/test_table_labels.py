"""The label columns of table files and DataFrames, which are found by comparing the views."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep import InputError

RNG = np.random.default_rng(0)
ROWS = np.arange(60)
X = pd.DataFrame(RNG.standard_normal((60, 3)).round(4), columns=list("abc"))
Y = pd.DataFrame(
    X[["a", "b"]].to_numpy() + RNG.standard_normal((60, 2)).round(4), columns=list("uv")
)
ORDER = RNG.permutation(60)
SPARSE_IDS = RNG.choice(10**6, 60, replace=False) ** 2 // 10**6 + ROWS
NAMES = np.array([f"p{row}" for row in ROWS])


@pytest.fixture(params=["file", "frame"])
def make_view(request, tmp_path):
    """Return a function that gives a table as a file, or as a DataFrame with a default index."""

    def convert(name, table, **arguments):
        if request.param == "frame":
            return table.reset_index(drop=True)
        table.reset_index(drop=True).to_csv(
            tmp_path / f"{name}.csv", **{"index": False} | arguments
        )
        return tmp_path / f"{name}.csv"

    return convert


def prepend(table, **columns):
    return pd.DataFrame(columns, table.index).join(table)


def open_pair(x, y, **options):
    """Return the aligned values of both views."""
    views = daskdep.cca.bind(x, y, **options).open().views
    return [views[name].source.array[np.asarray(views[name].row_indices)] for name in "xy"]


def assert_paired(x, y, **options):
    x_values, y_values = open_pair(x, y, **options)
    np.testing.assert_allclose(np.c_[x_values, y_values], np.c_[X, Y])


SHARED_COLUMNS = {
    "sparse_integers": {"eid": SPARSE_IDS},
    "text": {"tube": NAMES},
    "floats": {"depth": ROWS * 0.5 + 0.25},
    "unsorted_floats": {"mass": SPARSE_IDS / 64},
    "long_digits": {"barcode": [f"{10**22 + number}" for number in SPARSE_IDS.tolist()]},
    "grid": {"lat": ROWS // 6 * 2.5, "lon": ROWS % 6 * 2.5},
    "family_and_individual": {"FID": ORDER // 2 + 7, "IID": SPARSE_IDS},
    "equivalent_columns": {"symbol": NAMES, "entrez": SPARSE_IDS},
    "two_levels": {"mouse": SPARSE_IDS[ROWS // 3], "week": ROWS % 3 * 4},
    "three_levels": {"site": NAMES[ROWS // 12], "plot": ROWS // 3 % 4, "repeat": ROWS % 3},
    "stations_and_dates": {
        "code": NAMES[ROWS // 20],
        "on": [f"2024-01-{r % 20 + 1:02}" for r in ROWS],
    },
}


@pytest.mark.parametrize("columns", SHARED_COLUMNS.values(), ids=SHARED_COLUMNS)
def test_shared_columns_are_the_labels(make_view, columns):
    x, y = prepend(X, **columns), Y.assign(**columns).iloc[ORDER]
    assert_paired(make_view("x", x), make_view("y", y))


def test_shared_column_takes_precedence_over_row_numbers(make_view):
    x, y = X.assign(eid=SPARSE_IDS), Y.assign(eid=SPARSE_IDS).iloc[ORDER]
    assert_paired(make_view("x", x, index=True), make_view("y", y, index=True))
    x, y = prepend(x, Obs=ROWS + 1), prepend(y, Obs=ROWS + 1)
    assert_paired(make_view("x", x), make_view("y", y))


@pytest.mark.parametrize(
    "labels", [SPARSE_IDS, SPARSE_IDS.astype(str), [f"{i:07}" for i in SPARSE_IDS]]
)
def test_column_that_matches_the_labels_of_an_array(make_view, labels):
    x = make_view("x", prepend(X, tube=NAMES).assign(person=SPARSE_IDS))
    assert_paired(x, xr.DataArray(Y.to_numpy(), {"sample": labels}, ["sample", "f"])[ORDER])


def test_columns_that_match_a_multi_level_index(make_view):
    levels = {"donor": SPARSE_IDS[ROWS // 2], "dose": ROWS % 2 * 50}
    y = Y.assign(**levels).set_index(["dose", "donor"]).iloc[ORDER]
    assert_paired(make_view("x", X.assign(**levels)), y)


DOUBTFUL_COLUMNS = {
    "'eid' of x and 'person' of y could be": ({"eid": SPARSE_IDS}, {"person": SPARSE_IDS}),
    "'eid' of x and 'eid' of y could be": (
        {"eid": SPARSE_IDS},
        {"eid": SPARSE_IDS * (1 + (ROWS > 15) * 7)},
    ),
    "'well' .* or 'eid' .* differently": (
        {"well": NAMES, "eid": SPARSE_IDS},
        {"well": NAMES[::-1], "eid": SPARSE_IDS},
    ),
    "same values of 'mouse' in different orders": ({"mouse": ROWS // 6}, {"mouse": ROWS // 6}),
    "duplicate sample labels": ({"eid": SPARSE_IDS[ROWS % 59]}, {"eid": SPARSE_IDS[ROWS % 59]}),
}


@pytest.mark.parametrize(("message", "columns"), DOUBTFUL_COLUMNS.items(), ids=DOUBTFUL_COLUMNS)
def test_doubtful_labels_are_named(make_view, message, columns):
    x, y = X.assign(**columns[0]), Y.assign(**columns[1]).iloc[ORDER]
    with pytest.raises(InputError, match=message):
        open_pair(make_view("x", x), make_view("y", y))


@pytest.mark.parametrize("index", [["eid", "person"], {"x": "eid"}])
def test_index_takes_one_value_per_view(make_view, index):
    x, y = X.assign(eid=SPARSE_IDS), Y.assign(person=SPARSE_IDS).iloc[ORDER]
    assert_paired(make_view("x", x), make_view("y", y), index=index)


def test_index_names_several_columns(make_view):
    x, y = X.assign(m=ROWS // 2, w=ROWS % 2), Y.assign(m=ROWS // 2, w=ROWS % 2).iloc[ORDER]
    assert_paired(make_view("x", x), make_view("y", y), index="m+w")


def test_first_column_of_ids_is_no_feature_beside_an_unlabeled_view(make_view):
    for y in Y, Y.to_numpy():
        assert_paired(make_view("x", prepend(X, SEQN=ORDER + 5)), y)
    x = make_view("x", prepend(X, code=SPARSE_IDS + 10**7))
    with pytest.raises(InputError, match="'code', could be the sample labels or a feature"):
        open_pair(x, Y)
    assert open_pair(x, Y, index="none")[0].shape == (60, 4)


@pytest.mark.parametrize(("low", "high"), [(1, 6), (0, 10**6)], ids=["ratings", "counts"])
def test_integer_measurements_with_shared_names_stay_features(make_view, low, high):
    values = np.random.default_rng(0).integers(low, high, (2, 60, 6))
    x, y = (pd.DataFrame(view).add_prefix("q") for view in values)
    np.testing.assert_array_equal(open_pair(make_view("x", x), make_view("y", y)), values)
    np.testing.assert_array_equal(open_pair(make_view("x", x), make_view("y", x))[1], x)


MEASUREMENTS = {
    "unsorted": {"wage": 20000 + SPARSE_IDS // 15},
    "sorted": {"grams": np.sort(20000 + SPARSE_IDS // 15)},
    "name_ending_in_id": {"lipid": SPARSE_IDS},
    "consecutive_ages": {"age": ROWS + 20},
    "evenly_spaced_doses": {"dose": ROWS / 4},
    "numbered_names": {"x1": ROWS, "x2": ROWS % 7},
}


@pytest.mark.parametrize("columns", MEASUREMENTS.values(), ids=MEASUREMENTS)
def test_first_column_of_distinct_measurements_is_a_feature(make_view, columns):
    x = prepend(X, **columns)
    np.testing.assert_allclose(open_pair(make_view("x", x), make_view("y", Y))[0], x)


def test_possible_labels_are_an_error_if_the_other_view_has_labels(make_view):
    x = make_view("x", prepend(X, **MEASUREMENTS["unsorted"]))
    with pytest.raises(InputError, match="'wage', could be the sample labels or a feature"):
        open_pair(x, Y.set_axis(NAMES))


def test_measurements_that_both_tables_repeat_stay_features(make_view):
    values = np.random.default_rng(0).integers(20, 60, (2, 60))
    x, y = (prepend(table, age=values[0], pulse=values[1] + ROWS % 2 * 40) for table in (X, Y))
    x_values, y_values = open_pair(make_view("x", x), make_view("y", y))
    np.testing.assert_allclose(np.c_[x_values, y_values], np.c_[x, y])


def test_ratings_that_mostly_agree_are_no_labels(make_view):
    before = np.random.default_rng(1).integers(1, 6, (25, 6))
    after = np.where(np.eye(25, 6), before % 5 + 1, before)
    x, y = (pd.DataFrame(view).add_prefix("q") for view in (before, after))
    np.testing.assert_array_equal(open_pair(make_view("x", x), make_view("y", y)), [x, y])


def test_transform_finds_integer_labels_in_the_last_column(make_view):
    x, y = X.assign(tube=SPARSE_IDS), Y.assign(tube=SPARSE_IDS)
    result = daskdep.cca(make_view("x", x), make_view("y", y), n_permutations=0)
    scores = daskdep.transform(result, x=make_view("new", x[:4]))["x/scores"]
    xr.testing.assert_allclose(scores, result["x/scores"][:4])


@pytest.mark.parametrize(("labels", "name"), [(NAMES, "logFC"), (ROWS + 1001, "polarity")])
def test_annotation_in_the_range_of_the_samples_is_no_sample(tmp_path, labels, name):
    for file, table in ("x.csv", X), ("y.csv", Y):
        table.set_axis(labels).T.assign(**{name: 0.25}).to_csv(tmp_path / file)
    assert_paired(tmp_path / "x.csv", tmp_path / "y.csv", transpose=True)


def test_transform_reads_new_tables_of_any_length(make_view):
    x = prepend(X, eid=SPARSE_IDS, sex=["f", "m"] * 30)
    y = make_view("y", Y.assign(eid=SPARSE_IDS).iloc[ORDER])
    result = daskdep.cca(make_view("x", x), y, n_permutations=0, encoding=["utf-8", "cp1252"])
    assert any("labels of x are in 'eid'" in note for note in result.attrs["notes"])
    for row_count in 1, 2, 60:
        scores = daskdep.transform(result, x=make_view("new", x[:row_count]))["x/scores"]
        xr.testing.assert_allclose(scores, result["x/scores"][:row_count])


def test_text_columns_select_samples(make_view):
    x = make_view("x", prepend(X, tube=NAMES, sex=["f", "m"] * 30))
    y = make_view("y", Y.assign(tube=NAMES).iloc[ORDER])
    result = daskdep.cca(daskdep.View(x, sel={"sex": "f"}), y, n_permutations=0)
    expected = daskdep.cca(X[::2], Y[::2], n_permutations=0)
    np.testing.assert_allclose(result["correlation"], expected["correlation"])


def test_annotation_columns_select_features(tmp_path):
    prepend(X.set_axis(NAMES).T, chromosome=list("XYX")).to_csv(tmp_path / "x.csv")
    x = daskdep.View(tmp_path / "x.csv", sel={"chromosome": "X"})
    result = daskdep.cca(x, Y.set_axis(NAMES), transpose=["x"], n_permutations=0)
    assert list(result["x/weights"]["feature"].values) == ["a", "c"]


@pytest.mark.parametrize("encoding", [["cp1252", "cp1251"], {"y": "cp1251", "x": "cp1252"}])
def test_encoding_and_delimiter_take_one_value_per_view(tmp_path, encoding):
    X.add_prefix("é").to_csv(tmp_path / "x.csv", encoding="cp1252")
    Y.add_prefix("ж").to_csv(tmp_path / "y.csv", sep=":", encoding="cp1251")
    files, options = (tmp_path / "x.csv", tmp_path / "y.csv"), {"delimiter": {"y": ":"}}
    result = daskdep.cca(*files, encoding=encoding, n_permutations=0, **options)
    assert [result[f"{name}/weights"]["feature"].values[0] for name in "xy"] == ["éa", "жu"]
    with pytest.raises(InputError, match="encoding takes names of views"):
        daskdep.cca(*files, encoding={"z": "cp1252"})


INGESTED_LABELS = {
    "integers": {"SEQN": ROWS * 7 + 1000},
    "two_levels": {"mouse": NAMES[ROWS // 3], "visit": ROWS % 3 + 1},
    "year_and_month": {"year": 2001 + ROWS // 12, "month": ROWS % 12 + 1},
    "years": {"Year": 1901 + ROWS},
    "seconds": {"Time (s)": ROWS / 8},
}


@pytest.mark.parametrize("columns", INGESTED_LABELS.values(), ids=INGESTED_LABELS)
def test_ingest_finds_the_same_labels(make_view, tmp_path, columns):
    x, y = make_view("x", prepend(X, **columns)), make_view("y", Y.assign(**columns).iloc[ORDER])
    expected = daskdep.cca(x, y, n_permutations=0)
    result = daskdep.cca(daskdep.ingest(x, tmp_path / "study.zarr/x"), y, n_permutations=0)
    assert_paired(x, y)
    xr.testing.assert_allclose(result["y/scores"], expected["y/scores"])
    assert result.attrs["time_series"] == expected.attrs["time_series"]
    assert result.attrs["time_series"] == columns.keys().isdisjoint(["SEQN", "mouse"])
