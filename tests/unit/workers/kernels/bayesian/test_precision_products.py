"""Compares draws that omit the noise covariance with explicit draws of the regression."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

from daskdep_workers.kernels.bayesian.precision_products import draw_precision_products
from daskdep_workers.kernels.wishart import compute_whitener, draw_regression

REGRESSOR_COUNT = 2
DRAW_COUNT = 4000


def make_products(response_count, rng):
    """Return the cross products and the size of a sample so small that the posterior is skewed."""
    size = REGRESSOR_COUNT + response_count
    rows = rng.standard_normal((response_count + 9, size))
    rows = rows @ (np.eye(size) + rng.random((size, size)))
    return rows.T @ rows, len(rows)


def split_products(products):
    regressors, responses = slice(REGRESSOR_COUNT), slice(REGRESSOR_COUNT, None)
    whitener = compute_whitener(products[responses, responses])
    return products[regressors, regressors], products[responses, regressors], whitener


def draw_explicitly(products, dof, rng):
    coefficients, _, whitener = draw_regression(products, REGRESSOR_COUNT, dof, rng)
    precision_product = whitener.T @ whitener @ coefficients
    return precision_product, coefficients.T @ precision_product


def compute_test_statistics(product, gram):
    return np.r_[
        product[[0, -1]].ravel(), gram.ravel(), (product.T @ product).ravel(), product[1] @ gram
    ]


@pytest.mark.parametrize("response_count", [4, 9])
def test_distribution_matches_explicit_draws(response_count):
    rng = np.random.default_rng(response_count)
    products, dof = make_products(response_count, rng)
    blocks = split_products(products)
    actual = [
        compute_test_statistics(*draw_precision_products(*blocks, dof, rng)[:2])
        for _ in range(DRAW_COUNT)
    ]
    expected = [
        compute_test_statistics(*draw_explicitly(products, dof, rng)) for _ in range(DRAW_COUNT)
    ]
    assert ks_2samp(actual, expected).pvalue.min() > 1e-3


def test_expectation_matches_mean_of_explicit_draws():
    rng = np.random.default_rng(0)
    products, dof = make_products(5, rng)
    *_, (mean, explained, weight) = draw_precision_products(*split_products(products), dof, rng)
    scatter = products[REGRESSOR_COUNT:, REGRESSOR_COUNT:]
    actual = mean @ mean.T + weight * (scatter - explained @ explained.T)
    draws = [draw_regression(products, REGRESSOR_COUNT, dof, rng) for _ in range(DRAW_COUNT)]
    moments = np.array(
        [
            regression_weights @ regression_weights.T + cholesky @ cholesky.T
            for regression_weights, cholesky, _ in draws
        ]
    )
    standard_errors = moments.std(axis=0) / DRAW_COUNT**0.5
    assert (np.abs(moments.mean(axis=0) - actual) < 4 * standard_errors).all()
