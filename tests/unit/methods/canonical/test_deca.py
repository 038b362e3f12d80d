import numpy as np
import pytest

import daskdep
from daskdep.contract.examples import make_correlated_views
from daskdep.methods.canonical._information_search import InformationLoss
from daskdep.views import RowBlock
from tests.helpers import assert_same_values, write_zarr
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    compute_abs_cosine,
    make_quadratic_views,
    standardize_columns,
)


def make_loss(views, bandwidth=None):
    rows = RowBlock(
        np.arange(len(views[0])), {str(index): view for index, view in enumerate(views)}
    )
    return InformationLoss.from_rows(rows, [np.eye(view.shape[1]) for view in views], bandwidth)


def compute_reference_information(scores, bandwidth):
    """Return the mean log ratio of leave-one-out Parzen densities (Klami 2008, 3.2.2)."""
    kernels = np.exp(-((scores[:, None] - scores) ** 2) / (2 * bandwidth**2))
    kernels[np.diag_indices(len(scores))] = 0
    joint, marginals = kernels.prod(axis=2).sum(axis=1), kernels.sum(axis=1)
    return np.log(joint / (len(scores) - 1) / (marginals / (len(scores) - 1)).prod(axis=1)).mean()


@pytest.mark.parametrize("n_views", [2, 3])
def test_binned_estimate_matches_formula(rng, n_views):
    scores = standardize_columns(rng.uniform(size=(800, 1)) + rng.uniform(size=(800, n_views)) / 2)
    value = -make_loss(np.hsplit(scores, n_views), 0.4)(np.ones(n_views))[0]
    assert value == pytest.approx(compute_reference_information(scores, 0.4), rel=0.01 * n_views**2)


@pytest.mark.parametrize("n_views", [2, 3, 4])
def test_gradient_matches_finite_differences(rng, n_views):
    loss = make_loss(
        [standardize_columns(view) for view in make_correlated_views(rng, 200, (3,) * n_views)]
    )
    point = rng.standard_normal(3 * n_views)
    steps = 1e-6 * np.eye(len(point))
    expected = [(loss(point + step)[0] - loss(point - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(loss(point)[1], expected, atol=1e-7)


def test_finds_quadratic_dependence_that_cca_misses(rng):
    x, y, x_direction, y_direction = make_quadratic_views(rng, 1000)
    result = daskdep.deca(x, y, n_components=1)
    assert (
        min(
            compute_abs_cosine(result["x/weights"], x_direction),
            compute_abs_cosine(result["y/weights"], y_direction),
        )
        > 0.98
    )
    assert result["heldout_mutual_information"] > 0.2
    assert compute_abs_cosine(daskdep.cca(x, y)["x/weights"], x_direction) < 0.8


@pytest.mark.parametrize("feature_counts", [(6, 5), (4, 3, 3), (3, 3, 3, 3)])
def test_gaussian_data_gives_canonical_components(rng, feature_counts):
    views = dict(zip("abcd", make_correlated_views(rng, 1000, feature_counts), strict=False))
    result, expected = daskdep.deca(views, n_restarts=2), daskdep.gcca(views, n_components=2)
    assert compute_abs_correlation(result["b/scores"], expected["b/scores"]).min() > 0.99
    np.testing.assert_allclose(result["correlation"], expected["correlation"], atol=0.01)


def test_deflation_constraints_hold(rng):
    x, y = make_correlated_views(rng, 300)
    scores = daskdep.deca(x, y, n_restarts=1)["x/scores"].values
    np.testing.assert_allclose(np.cov(scores.T), np.eye(2), atol=1e-10)
    result = daskdep.deca(x, y, n_restarts=1, deflation="orthogonal")
    weights = (result["x/weights"] * result["x/scale"]).values
    assert weights[:, 0] @ weights[:, 1] == pytest.approx(0, abs=1e-10)


def test_refinement_on_blocks_matches_memory(rng, tmp_path, configure):
    x, y, x_direction, _ = make_quadratic_views(rng, 6000, 4)
    expected = daskdep.deca(x, y, n_components=1, n_restarts=3)
    configure({"max-block-rows": 1500})
    stored = (write_zarr(tmp_path / name, view, (500, 4)) for name, view in (("x", x), ("y", y)))
    assert_same_values(daskdep.deca(*stored, n_components=1, n_restarts=3), expected, 1e-6)
    assert compute_abs_cosine(expected["x/weights"], x_direction) > 0.999


def test_wide_noise_is_reduced_and_has_no_information(rng):
    result = daskdep.deca(*rng.standard_normal((2, 150, 400)), n_components=1, n_restarts=2)
    assert result.attrs["chosen"]["n_pcs"] == [15, 15]
    assert result["heldout_mutual_information"] < 0.1
