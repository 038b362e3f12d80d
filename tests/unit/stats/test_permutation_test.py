import numpy as np
import pytest
from scipy import stats

from daskdep.stats.permutation_test import (
    NullSampler,
    PermutationStatistic,
    compute_monte_carlo_p_value,
    compute_shift_p_value,
    draw_permutations,
    run_permutation_test,
    run_sequential_test,
)


def run_overlap_test(x, y, n_permutations=None):
    statistic = PermutationStatistic(lambda orders: y[orders[:, 0]] @ x, 2, len(x), len(x))
    return run_permutation_test(statistic, draw_permutations, n_permutations, name="test", seed=0)


def test_p_value_counts_ties_and_observed_statistic():
    assert compute_monte_carlo_p_value(2.0, np.array([0.0, 1.0, 2.0 - 1e-15, 3.0])) == 3 / 5


def test_small_p_value_is_refined_and_matches_hypergeometric():
    x = (np.arange(20) < 8) * 1.0
    result = run_overlap_test(x, np.roll(x, 2))
    assert result.n_permutations == 9999
    assert result.p_value == pytest.approx(stats.hypergeom.sf(5, 20, 8, 8), rel=0.25)
    assert run_overlap_test(x, np.roll(x, 6)).n_permutations == 999
    assert run_overlap_test(x, x, n_permutations=49) == (1 / 50, 49)


def test_shift_p_value_is_extrapolated_only_beyond_all_shifts():
    assert compute_shift_p_value(np.array([2.0, 1.0, 3.0, 0.0])) == 2 / 4
    expected = stats.chi2.sf(1 + 10 * np.sqrt(2), 1)
    assert compute_shift_p_value(np.array([10.0, -1.0, 1.0])) == pytest.approx(expected)


def run_uniform_test(observed, n_permutations=None, **options):
    sampler = NullSampler(observed, lambda count, rng: rng.random(count), 1)
    return run_sequential_test(sampler, n_permutations, **{"name": "test", "seed": 0} | options)


def test_sequential_test_stops_early_only_for_large_p_value():
    large, small = run_uniform_test(0.5), run_uniform_test(0.998)
    assert large.n_permutations < 150
    assert large.p_value == pytest.approx(0.5, rel=0.3)
    assert small.n_permutations == 9999
    assert small.p_value == pytest.approx(0.002, rel=0.5)
    assert run_uniform_test(0.5, 300).n_permutations == 300
    assert run_uniform_test(9.0).p_value == 1e-4
    assert run_uniform_test(9.0, extrapolate=True).p_value < 1e-6


def test_expensive_sequential_test_resolves_p_value_below_one_in_1000():
    sampler = NullSampler(9.0, lambda count, rng: rng.random(count), 1e7)
    assert run_sequential_test(sampler, None, name="test", seed=0) == (1 / 2000, 1999)


def test_sequential_p_values_are_uniform():
    observed = np.random.default_rng(0).random(200)
    p_values = [run_uniform_test(value, seed=seed).p_value for seed, value in enumerate(observed)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
