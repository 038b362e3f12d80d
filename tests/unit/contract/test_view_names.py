"""The views of a two-view method can be named."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import daskdep
from daskdep import InputError
from daskdep.contract.examples import make_correlated_views
from daskdep.contract.view_names import rename_in_message


@pytest.fixture
def views():
    x, y = make_correlated_views(np.random.default_rng(0), 60)
    return {"rna": x, "protein": y}


def test_names_replace_x_and_y_in_result_and_plot(views):
    views["rna"] = np.c_[views["rna"], np.ones(60)]
    result = daskdep.cca(**views, ridge={"protein": 0.2, "rna": 0.1})
    expected = daskdep.cca(*views.values(), ridge=[0.1, 0.2])
    assert list(result.children) == list(result.attrs["inputs"]) == ["rna", "protein"]
    np.testing.assert_array_equal(result["protein/weights"], expected["y/weights"])
    assert "features of rna as constant" in result.attrs["notes"][0]
    scores = daskdep.transform(result, protein=views["protein"])["protein/scores"]
    np.testing.assert_allclose(scores, expected["y/scores"])
    figure = daskdep.plot(result)
    assert "Loadings of rna" in " ".join(axes.get_title() for axes in figure.axes)
    pyplot.close(figure)


def test_errors_use_names(views):
    views["protein"][3, 1] = np.nan
    with pytest.raises(InputError, match=r"^protein has a missing or infinite value"):
        daskdep.cca(**views)
    with pytest.raises(InputError, match="cannot be named 'correlation'"):
        daskdep.cca(rna=views["rna"], correlation=views["rna"])
    with pytest.raises(InputError, match="takes x and y; got the views rna, protein, atac"):
        daskdep.cca(**views, atac=views["rna"])


def test_labels_dimensions_and_paths_are_not_renamed():
    message = "x: 'x' at (y=1, x=2) of data/x, x.csv; see x/fence_lower and y."
    expected = "a: 'x' at (y=1, x=2) of data/x, x.csv; see a/fence_lower and b."
    assert rename_in_message(message, {"x": "a", "y": "b"}) == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("method", [daskdep.cca, daskdep.gcca])
def test_mudata_is_mapping_of_views(method, views, tmp_path):
    modalities = {
        name: anndata.AnnData(pd.DataFrame(view).rename(index=str).add_prefix(name))
        for name, view in views.items()
    }
    actual, expected = method(mudata.MuData(modalities)), method(**views)
    np.testing.assert_allclose(actual["protein/scores"], expected["protein/scores"])
    mudata.MuData(modalities).write(tmp_path / "cells.h5mu")
    stored = method(tmp_path / "cells.h5mu")
    np.testing.assert_allclose(stored["protein/scores"], expected["protein/scores"])
