import numpy as np
import pytest

from daskdep_workers.kernels.canonical.traces import (
    ResidualSpace,
    compute_traces_from_features,
    compute_traces_from_grams,
    compute_u_centered_gram,
)


def test_traces_match_formula():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((300, 4)), rng.standard_normal((300, 3))
    orders = [rng.random((count, 300)).argsort(axis=1) for count in (22, 23)]
    expected = [
        [((x[x_order].T @ y[y_order]) ** 2).sum() for y_order in orders[1]] for x_order in orders[0]
    ]
    np.testing.assert_allclose(compute_traces_from_features(x, y, *orders), expected)
    actual = compute_traces_from_grams(x @ x.T, y @ y.T, *orders)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_u_centering_matches_formula():
    view = np.random.default_rng(0).standard_normal((50, 4))
    view -= view.mean(axis=0)
    gram = view @ view.T * (1 - np.eye(50))
    space = ResidualSpace(np.zeros(50, int), view[:, :0], 49)
    sums = gram.sum(axis=0)
    expected = (gram - np.add.outer(sums, sums) / 48 + sums.sum() / (49 * 48)) * (1 - np.eye(50))
    np.testing.assert_allclose(compute_u_centered_gram(view, space, 0), expected, atol=1e-7)


@pytest.mark.parametrize("max_lag", [0, 2])
def test_u_centering_removes_band_covariance_of_residuals(max_lag):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(np.column_stack([np.ones(80), rng.standard_normal((80, 4))]))[0]
    factor = np.triu(np.tril(rng.random((80, 80))), -max_lag)
    view = factor - basis @ (basis.T @ factor)
    space = ResidualSpace(np.zeros(80, int), basis[:, 1:], 75)
    np.testing.assert_allclose(compute_u_centered_gram(view, space, max_lag), 0, atol=1e-3)


def test_u_centering_removes_projection_with_strata():
    strata, rng = np.arange(20).repeat(3), np.random.default_rng(0)
    basis = np.linalg.qr(np.hstack([np.eye(20)[strata], rng.standard_normal((60, 4))]))[0]
    space, view = ResidualSpace(strata, basis[:, 20:], 36), np.eye(60) - basis @ basis.T
    np.testing.assert_allclose(compute_u_centered_gram(view, space, 0), 0, atol=1e-12)
