import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency, dirichlet_multinomial, multinomial

from daskdep.stats.contingency_tests import (
    compute_conditional_residuals,
    compute_deviance_residuals,
    compute_log_bayes_factor,
    find_significant_cells,
    shrink_to_residuals,
)
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep_workers.kernels.contingency import count_pairs

TABLE = np.array([[20, 3, 7], [4, 15, 6]])


def test_squared_residual_is_g_statistic_of_collapsed_table():
    expected = chi2_contingency([[20, 10], [4, 21]], False, "log-likelihood").statistic
    residuals = compute_deviance_residuals(TABLE)
    np.testing.assert_allclose(residuals[:, 0], np.sqrt(expected) * np.array([1, -1]))


def test_bayes_factor_matches_dirichlet_multinomial():
    def compute_log_evidence(counts):
        total, size = counts.sum(), len(counts)
        log_coefficient = multinomial.logpmf(counts, total, [1 / size] * size) + total * np.log(
            size
        )
        return dirichlet_multinomial.logpmf(counts, [0.5] * size, total) - log_coefficient

    joint, rows, columns = map(compute_log_evidence, (TABLE.ravel(), TABLE.sum(1), TABLE.sum(0)))
    assert compute_log_bayes_factor(TABLE, 0.5)[0] == pytest.approx(joint - rows - columns)


def test_significant_cell_must_pass_both_tests():
    residuals = np.array([[3.0, -3], [3, 2]])
    heldout = np.array([[[2.0, -2], [1, 5]]])
    np.testing.assert_array_equal(find_significant_cells(residuals, heldout), [[1, -1], [0, 0]])


def test_conditional_residuals_of_independent_rows_match_deviance_residuals():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(2, 600))
    labels[1, :60] = labels[0, :60]
    design = SubsampleDesign(ResamplingScheme(pd.RangeIndex(600)), np.arange(600), None, None)
    actual = compute_conditional_residuals(design, labels, (3, 3), 1000, rng)
    expected = compute_deviance_residuals(count_pairs(*labels, (3, 3)))
    np.testing.assert_allclose(actual, expected, rtol=0.1, atol=0.01)


def test_conditional_residuals_of_markov_chains_have_unit_variance():
    rng, scheme = (
        np.random.default_rng(0),
        ResamplingScheme(pd.RangeIndex(500), is_time_series=True),
    )
    design = SubsampleDesign(scheme, np.arange(500), None, None)
    chains = (rng.random((60, 2, 500)) < 0.05).cumsum(axis=2) % 2
    residuals = [compute_conditional_residuals(design, pair, (2, 2), 100, rng) for pair in chains]
    assert np.std(residuals) == pytest.approx(1, abs=0.25)


def test_shrunk_table_keeps_margins_and_has_requested_residuals():
    residuals = compute_deviance_residuals(TABLE) / 3
    shrunk = shrink_to_residuals(TABLE, residuals)
    np.testing.assert_allclose(shrunk.sum(axis=0), TABLE.sum(axis=0))
    np.testing.assert_allclose(compute_deviance_residuals(shrunk), residuals, rtol=0.1)
    np.testing.assert_array_equal(shrink_to_residuals(TABLE, 4 * residuals), TABLE)
