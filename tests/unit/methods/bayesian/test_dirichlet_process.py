import math

import numpy as np
import pytest
from scipy.stats import multivariate_t

from daskdep.methods.bayesian._dirichlet_process import ClusterPrior


def test_marginal_likelihood_equals_product_of_predictive_densities():
    rows, concentration = np.random.default_rng(5).standard_normal((6, 3)), 0.7
    mean, weight, dof, scale = np.zeros(3), 0.3, 5, 2 * np.eye(3)
    expected = np.log(concentration * math.factorial(len(rows) - 1))
    for row in rows:
        shape = scale * (weight + 1) / weight / (dof - 2)
        expected += multivariate_t(mean, shape, dof - 2).logpdf(row)
        scale = scale + np.outer(row - mean, row - mean) * weight / (weight + 1)
        mean, weight, dof = (weight * mean + row) / (weight + 1), weight + 1, dof + 1
    points = np.column_stack([np.ones(len(rows)), rows])
    prior = ClusterPrior(dof=5, mean_precision=0.3, scale=2)
    actual = prior.compute_log_joint((points.T @ points)[None], concentration)
    assert actual == pytest.approx(expected)
