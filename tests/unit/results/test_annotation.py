"""`annotate` and `export` put results where scanpy expects them, matched by label."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest

import daskdep
from daskdep import InputError, View
from daskdep.contract.examples import make_correlated_views


@pytest.fixture
def cells():
    x, y = make_correlated_views(np.random.default_rng(0), 80)
    frame = pd.DataFrame(x, columns=list("abcde")).add_prefix("cell", axis=0)
    return anndata.AnnData(frame, obsm={"protein": pd.DataFrame(y, frame.index).add_prefix("p")})


def test_scores_and_loadings_are_matched_by_label(cells, tmp_path):
    genes = View(cells[:0:-1], {"feature": ["d", "a", "b"]})
    result = daskdep.cca(protein=cells.obsm["protein"][::-1], rna=genes, n_components=2)
    daskdep.annotate(cells, result)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    cells = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(cells.obsm["X_cca"][1:], result["rna/scores"][::-1])
    assert np.isnan(cells.obsm["X_cca"][0]).all()
    assert cells.obsm["cca_protein_scores"].shape == (80, 2)
    np.testing.assert_array_equal(cells.varm["cca"][[3, 0, 1]], result["rna/loadings"])
    assert not cells.varm["cca_weights"][[2, 4]].any()
    np.testing.assert_array_equal(cells.uns["cca"]["p_value"], result["p_value"])
    assert cells.uns["cca"]["params"]["n_components"] == 2


def test_unlabeled_result_is_matched_by_position_or_raises(cells):
    result = daskdep.hsic_clustering(cells.X, n_clusters=2)
    daskdep.annotate(cells, result, "hsic")
    np.testing.assert_array_equal(cells.obs["hsic_labels"].cat.codes, result["labels"])
    with pytest.raises(InputError, match="match none of the 79 in obs_names"):
        daskdep.annotate(cells[1:].copy(), result)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_modalities_get_their_own_views(cells):
    data = mudata.MuData({"rna": cells, "protein": anndata.AnnData(cells.obsm["protein"])})
    result = daskdep.fuse(data, n_components=2)
    daskdep.annotate(data, result)
    np.testing.assert_array_equal(data.obsm["X_fuse"], result["fused"])
    np.testing.assert_array_equal(data["protein"].varm["fuse"], result["protein/loadings"])


@pytest.mark.parametrize("is_labeled", [True, False])
def test_export_writes_anndata(cells, is_labeled, tmp_path):
    result = daskdep.cca(cells if is_labeled else cells.X, cells.obsm["protein"].to_numpy())
    daskdep.export(result, tmp_path / "cca.h5ad")
    stored = anndata.read_h5ad(tmp_path / "cca.h5ad")
    np.testing.assert_array_equal(stored.obsm["X_cca"], result["x/scores"])
    np.testing.assert_array_equal(stored.varm["cca"], result["x/loadings"])
    assert stored.obs_names[1] == ("cell1" if is_labeled else "1")


def test_positions_of_selected_arrays_are_matched(cells):
    genes = View(cells.X, {"feature": [4, 0], "sample": slice(10, None)})
    result = daskdep.cca(View(cells.obsm["protein"].to_numpy(), {"sample": slice(10, None)}), genes)
    daskdep.annotate(cells, result)
    np.testing.assert_array_equal(cells.obsm["X_cca"][10:], result["y/scores"])
    np.testing.assert_array_equal(cells.varm["cca"][[4, 0]], result["y/loadings"])
