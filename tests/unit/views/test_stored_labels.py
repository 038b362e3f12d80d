"""Long labels that agree stay in storage, and the written result is as with loaded ones."""

import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import daskdep
from daskdep import InputError
from daskdep.jobs.writing import write_result
from daskdep.results.transform import TransformCall
from daskdep_storage.paths import StoragePath
from daskdep_storage.results import open_result

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

IDS = np.array([f"cell{row}" for row in range(120)], object)
KINDS = np.array(["a", "b", "c"] * 40, object)


@pytest.fixture(autouse=True)
def short_limit(configure):
    configure({"max-loaded-labels": 32})


def write_view(path, values, labels=IDS, **coords):
    coords = {"sample": labels} | {name: ("sample", own) for name, own in coords.items()}
    dataset = xr.Dataset({"v": (("sample", "gene"), values)}, coords)
    dataset.to_zarr(
        path, encoding={name: {"chunks": min(len(labels) // 8, 2**13)} for name in coords}
    )
    return f"{path}/v"


def run_and_reopen(call, directory, keeps_labels_stored):
    inputs = call.open(keeps_labels_stored=keeps_labels_stored)
    assert isinstance(inputs.labels, pd.RangeIndex) == keeps_labels_stored
    result = call.run(inputs)
    assert any("sample" in node.indexes for node in result.subtree) != keeps_labels_stored
    write_result(result, StoragePath(str(directory / f"{keeps_labels_stored}.zarr")))
    return open_result(str(directory / f"{keeps_labels_stored}.zarr")).load()


def assert_same_stored_results(call, directory):
    lazy, loaded = (run_and_reopen(call, directory, keeps) for keeps in (True, False))
    xr.testing.assert_equal(lazy, loaded)
    return lazy


def test_zarr_labels_are_copied_without_the_dropped_samples(x, y, tmp_path):
    x[[5, 77], 0] = np.nan
    views = write_view(tmp_path / "x.zarr", x, kind=KINDS), write_view(tmp_path / "y.zarr", y)
    call = daskdep.cca.bind(*views, missing="drop", n_permutations=0)
    scores = assert_same_stored_results(call, tmp_path)["x/scores"]
    assert list(scores["sample"].values) == list(np.delete(IDS, [5, 77]))
    assert list(scores["kind"].values) == list(np.delete(KINDS, [5, 77]))


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_with_a_class_column(x, tmp_path, suffix):
    cells = anndata.AnnData(x, pd.DataFrame({"kind": KINDS}, IDS))
    getattr(cells, f"write_{suffix}")(file := tmp_path / f"cells.{suffix}")
    call = daskdep.cca.bind(rna=file, kind=f"{file}/obs/kind", n_permutations=0)
    assert list(assert_same_stored_results(call, tmp_path)["sample"].values) == list(IDS)


def test_transform_keeps_labels_stored(x, y, tmp_path):
    result = daskdep.cca(x, y, n_permutations=0)
    call = TransformCall("transform", result, {"x": write_view(tmp_path / "x.zarr", x)})
    assert list(assert_same_stored_results(call, tmp_path)["x/sample"].values) == list(IDS)


DATES = pd.date_range("2000", periods=120).strftime("%Y-%m-%d").to_numpy(object)


@pytest.mark.parametrize(
    ("labels", "coords", "options"),
    [
        (IDS[[*range(118), 119, 118]], {}, {}),
        (IDS, {}, {"lag": 1}),
        (IDS, {"date": DATES}, {}),
    ],
    ids=["order", "lag", "dates"],
)
def test_labels_are_loaded_if_pairing_needs_them(x, y, tmp_path, labels, coords, options):
    views = write_view(tmp_path / "x.zarr", x), write_view(tmp_path / "y.zarr", y, labels, **coords)
    call = daskdep.cca.bind(*views, **options)
    actual, expected = call.open(keeps_labels_stored=True), call.open()
    assert actual.labels.equals(expected.labels)
    assert list(actual.views["y"].row_indices) == list(expected.views["y"].row_indices)


def test_duplicates_in_different_batches_raise(x, tmp_path):
    view = write_view(tmp_path / "x.zarr", x, IDS[[*range(119), 0]])
    with pytest.raises(InputError, match="duplicate sample labels: 'cell0'"):
        daskdep.cca.bind(view, view).open(keeps_labels_stored=True)


@pytest.mark.slow
def test_opening_takes_a_few_bytes_per_sample(tmp_path, configure):
    configure({"max-loaded-labels": 2**13})
    count = 2**19
    labels = np.array([f"AAACCTGAGCAGCCTC-{row}" for row in range(count)], object)
    view = write_view(tmp_path / "x.zarr", np.zeros((count, 1)), labels)
    call = daskdep.cca.bind(view, view)
    tracemalloc.start()
    try:
        call.open(keeps_labels_stored=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 24 * count
