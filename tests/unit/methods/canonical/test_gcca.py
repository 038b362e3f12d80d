import numpy as np
import pytest

import daskdep
from tests.unit.methods.canonical.synthetic import (
    compute_abs_correlation,
    make_factor_views,
    solve_reference_gcca,
    standardize_columns,
)


@pytest.mark.parametrize(
    ("n_samples", "feature_counts"), [(200, (5, 4)), (40, (30, 20)), (40, (300, 100))]
)
def test_two_views_give_cca(rng, n_samples, feature_counts):
    x, y, _ = make_factor_views(rng, n_samples, feature_counts)
    result, expected = daskdep.gcca(x, y, n_components=3), daskdep.cca(x, y, n_components=3)
    np.testing.assert_allclose(result["eigenvalue"], expected["singular_value"])
    for path in "correlation", "heldout_correlation", "x/weights", "y/scores":
        np.testing.assert_allclose(result[path], expected[path])


@pytest.mark.parametrize("solver", ["tall", "wide", "randomised"])
@pytest.mark.parametrize("ridge", [0, 0.5])
def test_solution_matches_eigenproblem(rng, solver, ridge):
    *views, _ = make_factor_views(rng, 300, (70, 8, 1, 20))
    result = daskdep.gcca(views, n_components=2, ridge=ridge, solver=solver, tol=1e-12)
    values, scores = solve_reference_gcca(list(map(standardize_columns, views)), ridge)
    np.testing.assert_allclose(result["eigenvalue"], values[:2], rtol=1e-8)
    for index, expected in enumerate(scores):
        actual = result[f"view_{index}/scores"].values
        np.testing.assert_allclose(compute_abs_correlation(actual, expected[:, :2]), 1, rtol=1e-8)
        if not ridge:
            np.testing.assert_allclose(np.abs(actual), 2 * np.abs(expected[:, :2]), atol=1e-5)


@pytest.mark.parametrize("method", [daskdep.gcca, daskdep.fuse])
def test_shuffled_view_has_no_heldout_correlation(method):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(400, 1))
    views = {name: factor + rng.normal(size=(400, 6)) for name in ("first", "second", "shuffled")}
    views["shuffled"] = rng.permutation(views["shuffled"])
    result = method(views, n_components=1)
    first, second, shuffled = (result[f"{name}/heldout_correlation"].item() for name in views)
    assert min(first, second) > 0.7 and abs(shuffled) < 0.15
