"""Methods that keep sparse views sparse give the results of the dense views."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import daskdep
from daskdep import View
from daskdep_workers.kernels.sparse_rows import SparseRows
from tests.helpers import assert_same_values

pytestmark = pytest.mark.usefixtures("small_blocks")

N_SAMPLES = 400


def make_counts(feature_counts, seed=0):
    """Counts with about 15% nonzeros that share two factors. The first feature is all zeros."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(N_SAMPLES, 2))
    views = [
        rng.poisson(np.exp(factors @ rng.normal(0, 0.5, (2, count)) - 2)).astype(float)
        for count in feature_counts
    ]
    views[0][:, 0] = 0
    return views


SIDE_INPUTS = {
    "covariates": np.random.default_rng(1).normal(size=(N_SAMPLES, 2)),
    "sample_weights": np.random.default_rng(2).uniform(0, 2, N_SAMPLES),
    "groups": np.arange(N_SAMPLES) // 8,
}
CCA_CASES = {
    "tall": ((30, 20), {}),
    "tall_design": ((30, 20), {"scale": False, **SIDE_INPUTS}),
    "wide": ((300, 200), {"ridge": 1}),
    "davidson": ((300, 20), {"solver": "randomised", "ridge": 1, "scale": False}),
    "lanczos": ((300, 20), {"solver": "randomised", "n_pcs": 5}),
    "lanczos_design": ((300, 280), {"solver": "randomised", "n_pcs": 5, **SIDE_INPUTS}),
}


@pytest.mark.parametrize("case", CCA_CASES)
def test_cca_of_sparse_views_equals_dense(case):
    feature_counts, options = CCA_CASES[case]
    x, y = make_counts(feature_counts)
    options = {"n_components": 2, "n_permutations": 0, **options}
    actual = daskdep.cca(sparse.csr_array(x), sparse.csc_matrix(y), **options)
    assert_same_values(actual, daskdep.cca(x, y, **options), 1e-7)
    side_inputs = {name: options[name] for name in options.keys() & {"covariates"}}
    scores = daskdep.transform(actual, x=sparse.csr_array(x), **side_inputs)["x/scores"]
    np.testing.assert_allclose(scores, actual["x/scores"], atol=1e-9)


@pytest.mark.parametrize("method", [daskdep.gcca, daskdep.fuse])
def test_multiview_methods_of_sparse_views_equal_dense(method):
    views = make_counts((20, 15, 10))
    actual = method([sparse.csr_array(views[0]), views[1], sparse.csr_array(views[2])])
    assert_same_values(actual, method(views), 1e-7)


@pytest.mark.parametrize(
    "options", [{}, SIDE_INPUTS | {"feature_weights": {"x": np.linspace(1, 3, 300)}}]
)
def test_lanczos_converges_to_exact_components(options):
    x, y = make_counts((300, 20))
    options = {"n_pcs": 4, "n_components": 2, "n_permutations": 0, **options}
    actual = daskdep.cca(sparse.csr_array(x), y, solver="randomised", tol=1e-14, **options)
    expected = daskdep.cca(x, y, solver="tall", **options)
    for path in ("correlation", "x/weights", "x/loadings", "y/regression", "x/scores"):
        np.testing.assert_allclose(actual[path], expected[path], atol=1e-5)


@pytest.mark.parametrize("amplitude", [1, 10, 1000])
def test_dominant_component_does_not_hide_others_in_float32(amplitude):
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(N_SAMPLES, 4))
    x = 0.5 * factors @ rng.normal(size=(4, 300)) + rng.normal(size=(N_SAMPLES, 300))
    x = (x + amplitude * rng.normal(size=(N_SAMPLES, 1))).astype(np.float32)
    options = {"n_pcs": [5, None], "n_permutations": 0}
    y = factors + rng.normal(size=factors.shape)
    actual = daskdep.cca(x, y, solver="randomised", **options)
    expected = daskdep.cca(x, y, solver="tall", **options)
    np.testing.assert_allclose(actual["correlation"], expected["correlation"], atol=1e-4)
    assert actual["converged"]


def add_missing_values(x):
    x[[3, 200], [4, 7]] = np.nan, np.inf
    x[50] = x[:, 9] = np.nan


def add_outliers(x):
    x[[5, 300], 2], x[100, 3] = -999, 500


def add_offset(x):
    x[:, 1] += 1e9
    x[:, 2] = 0.1


@pytest.mark.parametrize("solver", ["tall", "randomised"])
@pytest.mark.parametrize(
    ("modify", "options"),
    [
        *((add_missing_values, {"missing": rule}) for rule in ("drop", "mean", "drop_features")),
        (add_outliers, {}),
        (add_outliers, {"outliers": "missing", "missing": "mean"}),
        (add_offset, {}),
    ],
)
def test_input_rules_apply_to_sparse_views(modify, options, solver):
    x, y = make_counts((30, 10))
    modify(x)
    options = {"n_components": 2, "n_permutations": 0, "solver": solver, **options}
    actual, expected = daskdep.cca(sparse.csr_array(x), y, **options), daskdep.cca(x, y, **options)
    assert_same_values(actual, expected, 1e-6)
    assert actual.attrs["notes"] == expected.attrs["notes"]


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csc_array])
def test_stored_sparse_view_is_joined_and_preprocessed(convert, tmp_path):
    x, y = make_counts((40, 10))
    labels = pd.Index([f"cell{index}" for index in range(N_SAMPLES)])
    anndata.AnnData(convert(x), pd.DataFrame(index=labels)).write_zarr(tmp_path / "cells.zarr")
    proteins = pd.DataFrame(y, labels).sample(frac=0.9, random_state=0)
    sel, steps = {"feature": list(range(0, 40, 2))}, ["normalize_total", "log1p"]
    actual = daskdep.cca(proteins, View(tmp_path / "cells.zarr", sel, steps), n_permutations=0)
    expected = daskdep.cca(proteins, View(pd.DataFrame(x, labels), sel, steps), n_permutations=0)
    np.testing.assert_allclose(actual["y/scores"], expected["y/scores"], atol=1e-8)


def test_blocks_are_sparse_and_grow_with_sparsity(configure):
    configure({"max-block-rows": 2**18})
    x = sparse.random_array((3000, 20_000), density=0.001, rng=0, format="csr")
    inputs = daskdep.ica.bind(x).open()
    data = inputs.keep_sparse().scan()
    (rows,) = data.blocks.compute(name="load")
    assert isinstance(rows["x"], SparseRows) and len(inputs.block_offsets) > 10
    dense, weights = rows["x"][:50].toarray(), np.ones((rows["x"].shape[1], 3))
    np.testing.assert_allclose(rows["x"][:50] @ weights, dense @ weights)
    np.testing.assert_allclose(rows["x"][:50].compute_squared_norms(), (dense**2).sum(axis=1))
