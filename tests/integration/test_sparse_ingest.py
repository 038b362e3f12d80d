"""`ingest` keeps a sparse source sparse, and a Zarr group in that encoding is a view."""

import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import daskdep
from daskdep.views import InputOptions
from daskdep.views.opening import open_view

MATRIX = scipy.sparse.random_array((150, 90), density=0.1, format="csr", dtype="f4", rng=0)
CELLS, GENES = [f"c{row}" for row in range(150)], [f"g{column}" for column in range(90)]


def read_sparse(view):
    opened = open_view("x", view, InputOptions())
    matrix, _ = opened.array.read_native(tuple(slice(0, size) for size in opened.array.shape))
    assert matrix.format == "csr"
    return opened, matrix.toarray()


@pytest.mark.parametrize("sample_dim", [0, 1])
@pytest.mark.parametrize("layout", ["memory", "csr", "csc"])
def test_ingest_writes_csr_with_labels(tmp_path, configure, layout, sample_dim):
    configure({"ingest-chunk-bytes": 2400})
    source = anndata.AnnData(MATRIX, pd.DataFrame(index=CELLS), pd.DataFrame(index=GENES))
    if layout != "memory":
        source.X = MATRIX.asformat(layout)
        source.write_h5ad(source := tmp_path / "cells.h5ad")
    stored = daskdep.ingest(source, tmp_path / "study.zarr/rna", sample_dim=sample_dim)
    expected = MATRIX.toarray().T if sample_dim else MATRIX.toarray()
    opened, values = read_sparse(stored)
    np.testing.assert_array_equal(values, expected)
    labels = [list(opened.coords[dim].values) for dim in opened.dims]
    assert labels == ([GENES, CELLS] if sample_dim else [CELLS, GENES])
    written = anndata.io.read_elem(zarr.open_group(f"{stored}/rna"))
    np.testing.assert_array_equal(written.toarray(), expected)


def test_ingest_keeps_a_matrix_without_nonzeros(tmp_path):
    stored = daskdep.ingest(scipy.sparse.csr_array((5, 3)), tmp_path / "study.zarr/empty")
    np.testing.assert_array_equal(read_sparse(stored)[1], np.zeros((5, 3)))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_bare_group_opens_without_anndata(tmp_path, monkeypatch, layout):
    root = zarr.open_group(tmp_path / "study.zarr")
    anndata.io.write_elem(root, "counts", MATRIX.asformat(layout))
    monkeypatch.setitem(sys.modules, "anndata", None)
    for view in (tmp_path / "study.zarr", tmp_path / "study.zarr/counts", root["counts"]):
        np.testing.assert_array_equal(read_sparse(view)[1], MATRIX.toarray())
