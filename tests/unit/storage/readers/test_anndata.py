"""AnnData and MuData: each element is compared with what anndata itself reads."""

import pickle
import shutil
import warnings

import anndata
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import daskdep
from daskdep import InputError
from daskdep.views import InputOptions
from daskdep.views.opening import open_view
from daskdep_storage.arrays import StoredArray
from tests.helpers import assert_same_values

CELL_COUNT = 60


def make_cells():
    rng = np.random.default_rng(0)
    counts = rng.poisson(1.0, (CELL_COUNT, 7)).astype("f4")
    cells = [f"cell{index}" for index in range(CELL_COUNT)]
    obs = {"batch": pd.Categorical(list("abc") * 20), "age": rng.normal(size=CELL_COUNT)}
    var = pd.DataFrame({"highly_variable": np.arange(7) < 5}, list("ABCDEFG"))
    adata = anndata.AnnData(scipy.sparse.csr_matrix(counts), pd.DataFrame(obs, cells), var)
    adata.layers["csc"], adata.layers["dense"] = scipy.sparse.csc_matrix(2 * counts), counts + 1
    adata.obsm["X_pca"] = rng.normal(size=(CELL_COUNT, 3))
    adata.obsm["protein"] = pd.DataFrame(rng.normal(size=(CELL_COUNT, 3)), cells, ["p", "q", "r"])
    adata.obsp["graph"] = scipy.sparse.random(CELL_COUNT, CELL_COUNT, 0.1, "csr", rng=0)
    adata.varm["PCs"] = rng.normal(size=(7, 2))
    adata.raw = adata
    return adata[:, :5].copy()


CELLS = make_cells()
ELEMENTS = {
    "": (CELLS.X, CELLS.var_names),
    "raw": (CELLS.raw.X, CELLS.raw.var_names),
    "layers/csc": (CELLS.layers["csc"], CELLS.var_names),
    "layers/dense": (CELLS.layers["dense"], CELLS.var_names),
    "obsm/X_pca": (CELLS.obsm["X_pca"], None),
    "obsm/protein": (CELLS.obsm["protein"], ["p", "q", "r"]),
    "obsm/protein/r,p": (CELLS.obsm["protein"][["r", "p"]], ["r", "p"]),
    "obsp/graph": (CELLS.obsp["graph"], CELLS.obs_names),
    "obs/age": (CELLS.obs["age"], None),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cells")
    CELLS.write_h5ad(directory / "cells.h5ad")
    CELLS.write_h5ad(directory / "indexed.h5ad", compat="0.14")
    CELLS.write_zarr(directory / "cells.zarr")
    shutil.make_archive(directory / "cells.zarr", "zip", directory, "cells.zarr")
    modalities = mudata.MuData({"rna": CELLS.copy(), "adt": anndata.AnnData(CELLS.obsm["protein"])})
    modalities.obs["donor"] = ["d1", "d2"] * 30
    modalities.write_h5mu(directory / "multi.h5mu")
    modalities.write_zarr(directory / "multi.zarr")
    return directory


def open_array(view):
    return open_view("x", view, InputOptions())


def read_values(opened):
    array = opened.array
    if not isinstance(array, StoredArray):
        return np.asarray(array)
    return pickle.loads(pickle.dumps(array)).read(tuple(slice(0, n) for n in array.shape))[0]


def densify(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


@pytest.mark.parametrize(
    "root",
    [
        "cells.h5ad",
        "indexed.h5ad",
        "cells.zarr",
        "cells.zarr.zip",
        "multi.h5mu/rna",
        "multi.zarr/rna",
    ],
)
def test_elements_match_anndata(directory, root):
    for element, (expected, columns) in ELEMENTS.items():
        opened = open_array(f"{directory}/{root}/{element}".rstrip("/"))
        np.testing.assert_array_equal(read_values(opened), densify(expected))
        assert list(opened.coords["sample"].values) == list(CELLS.obs_names)
        if columns is not None:
            assert list(opened.coords["feature"].values) == list(columns)
    assert list(opened.annotations["sample"]()["batch"]) == list(CELLS.obs["batch"])


@pytest.mark.parametrize("element", ["X", "layers/csc"])
def test_sparse_region_is_read_as_csr_and_pickles_without_values(directory, element):
    array = open_array(f"{directory}/cells.h5ad/{element}").array
    block, _ = array.read_native((slice(7, 31), slice(1, 4)))
    expected = CELLS.X if element == "X" else CELLS.layers["csc"]
    assert block.format == "csr"
    np.testing.assert_array_equal(block.toarray(), expected[7:31, 1:4].toarray())
    assert len(pickle.dumps(array)) < 1000


def test_annotations_of_raw_and_of_a_modality(directory):
    assert len(open_array(f"{directory}/cells.h5ad/raw").annotations["feature"]()) == 7
    obs = open_array(f"{directory}/multi.h5mu/adt").annotations["sample"]()
    assert list(obs["donor"]) == ["d1", "d2"] * 30


def test_several_obs_columns_are_covariates_or_groups(directory):
    file = f"{directory}/cells.h5ad"
    result = daskdep.cca(file, f"{file}/obsm/protein", covariates=f"{file}/obs/batch,age")
    assert_same_values(result, daskdep.cca(CELLS, CELLS.obsm["protein"], covariates=CELLS.obs))


@pytest.mark.parametrize("mode", ["backed", "backed_subset", "lazy", "raw"])
def test_objects_match_their_matrix(directory, mode):
    expected, file = CELLS.X, directory / "cells.h5ad"
    if mode == "lazy":
        view = anndata.experimental.read_lazy(directory / "cells.zarr")
    elif mode == "raw":
        view, expected = CELLS.raw, CELLS.raw.X
    else:
        view = anndata.read_h5ad(file, backed="r")
    if mode == "backed_subset":
        view, expected = view[10:40], expected[10:40]
    opened = open_array(view)
    np.testing.assert_array_equal(read_values(opened), expected.toarray())
    assert opened.annotations["feature"]()["highly_variable"].sum() == 5
    if mode == "backed":
        assert len(pickle.dumps(opened.array)) < 1000


def write_record_layout(file):
    """The layout of anndata 0.6, as in scanpy's pbmc3k_processed."""
    names = np.array(CELLS.obs_names, "S8")
    with h5py.File(file, "w") as root:
        root["obs"] = np.rec.fromarrays([names, CELLS.obs["batch"].cat.codes], names="index,batch")
        root["uns/batch_categories"] = np.array(list("abc"), "S1")
        root["obsm"] = np.rec.fromarrays([CELLS.obsm["X_pca"]], dtype=[("X_pca", "f8", 3)])
        root["X"] = CELLS.X.toarray()
        for key, source in (("var", CELLS), ("raw.var", CELLS.raw)):
            root[key] = np.rec.fromarrays([np.array(source.var_names, "S1")], names="index")
        for key in ("data", "indices", "indptr"):
            root[f"raw.X/{key}"] = getattr(CELLS.raw.X, key)
        root["raw.X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": CELLS.raw.shape})


def test_layout_of_version_0_6(tmp_path):
    write_record_layout(file := tmp_path / "old.h5ad")
    with warnings.catch_warnings(action="ignore"):
        expected = anndata.read_h5ad(file)
    for element, values in {
        "X": expected.X,
        "raw": expected.raw.X,
        "obsm/X_pca": expected.obsm["X_pca"],
        "obs/batch": expected.obs["batch"],
    }.items():
        opened = open_array(f"{file}/{element}")
        np.testing.assert_array_equal(read_values(opened), densify(values))
        assert list(opened.coords["sample"].values) == list(expected.obs_names)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("multi.h5mu", "adt, rna"),
        ("cells.h5ad/counts", "X, obs, var, raw, layers/csc"),
        ("cells.h5ad/layers/counts", "no 'counts'.*csc, dense"),
        ("cells.h5ad/obs/batch,sex", "no 'sex'.*batch, age"),
    ],
)
def test_invalid_element_names_the_candidates(directory, location, message):
    with pytest.raises(InputError, match=message):
        open_array(f"{directory}/{location}")


def test_absent_chunk_of_a_sparse_matrix_raises(directory, tmp_path):
    store = shutil.copytree(directory / "cells.zarr", tmp_path / "cells.zarr")
    (store / "X/data/c/0").unlink()
    with pytest.raises(InputError, match="X/data/c/0 is absent"):
        read_values(open_array(store))
