import numpy as np
import pytest

from daskdep.stats.covariate_basis import MAX_TERMS, expand_covariates
from daskdep.stats.exchangeable import orthonormalize


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_unexplained_fraction(covariates, target):
    regressors = expand_covariates(covariates, np.random.default_rng(0))
    basis, target = orthonormalize(regressors - regressors.mean(axis=0)), target - target.mean()
    return np.var(target - basis @ (basis.T @ target)) / np.var(target)


@pytest.mark.parametrize("covariate_count", [1, 2, 3])
def test_basis_spans_smooth_function_of_one_covariate(covariate_count, rng):
    covariates = rng.standard_normal((240, covariate_count))
    assert compute_unexplained_fraction(covariates, np.cos(2 * covariates[:, 0])) < 1e-3


def test_basis_spans_interactions_skewed_covariates_and_discrete_levels(rng):
    normal = rng.standard_normal((500, 2))
    assert compute_unexplained_fraction(normal, normal.prod(axis=1)) < 1e-3
    assert compute_unexplained_fraction(np.exp(2 * normal), np.sin(normal[:, 0])) < 1e-2
    levels = rng.integers(5, size=(500, 1))
    assert compute_unexplained_fraction(levels * 1.0, rng.random(5)[levels[:, 0]]) < 1e-12


@pytest.mark.parametrize("row_count", [5, 12, 20, 40, 240, 6000])
@pytest.mark.parametrize("covariate_count", [1, 2, 30])
def test_number_of_terms_is_bounded(row_count, covariate_count, rng):
    regressors = expand_covariates(rng.random((row_count, covariate_count)), rng)
    assert np.isfinite(regressors).all()
    assert regressors.shape[1] <= max(min(row_count // 4, MAX_TERMS), covariate_count)


def test_constant_covariate_has_no_terms_and_few_groups_have_linear_terms(rng):
    assert expand_covariates(np.ones((50, 1)), rng).shape == (50, 0)
    assert expand_covariates(rng.random((500, 2)), rng, sample_count=8).shape == (500, 2)
