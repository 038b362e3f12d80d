from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats

import daskdep
from daskdep.methods.independence._joint_null import compute_joint_moments
from daskdep.stats.null_distributions import KernelTraces, compute_permutation_moments
from daskdep_workers.kernels.independence.permuted_hsic import compute_permuted_hsic
from tests.kernel_reference import center_gram, compute_gram
from tests.time_series import add_dates, make_autoregressive
from tests.unit.methods.independence.reference import compute_joint_hsic


def compute_reference_statistic(grams, orders):
    permuted = [gram[np.ix_(order, order)] for gram, order in zip(grams[1:], orders, strict=True)]
    return compute_joint_hsic([grams[0], *permuted])


@pytest.mark.parametrize(("view_count", "n_samples"), [(2, 6), (3, 4)])
def test_moments_and_permuted_statistics_match_enumeration(view_count, n_samples):
    views = np.random.default_rng(0).standard_normal((view_count, n_samples, 2))
    grams = np.array([compute_gram("distance", view) for view in views])
    draws = np.array(list(product(permutations(range(n_samples)), repeat=view_count - 1)))
    expected = np.array([compute_reference_statistic(grams, orders) for orders in draws])
    statistics = compute_permuted_hsic(grams, draws)
    np.testing.assert_allclose(statistics - statistics[0], expected - expected[0], atol=1e-12)

    expected_moments = expected.mean(), expected.var()
    sums = grams.diagonal(axis1=1, axis2=2), grams.sum(axis=2), (grams**2).sum(axis=(1, 2))
    np.testing.assert_allclose(compute_joint_moments(*sums), expected_moments)
    if view_count == 2:
        traces = [
            KernelTraces(gram.trace(), (gram**2).sum(), (gram.diagonal() ** 2).sum())
            for gram in map(center_gram, grams)
        ]
        moments = compute_permutation_moments(*traces, n_samples)
        np.testing.assert_allclose(moments, expected_moments)


@pytest.mark.parametrize("view_count", [2, 3])
@pytest.mark.parametrize("n_landmarks", [None, 40])
def test_asymptotic_p_values_match_permutation(view_count, n_landmarks):
    views = list(np.random.default_rng(3).standard_normal((view_count, 250, 2)))
    views[1] = views[1] + 0.12 * views[0]
    expected, *asymptotic = (
        float(daskdep.hsic(*views, null=null, n_landmarks=n_landmarks)["p_value"])
        for null in ("permutation", "spectral", "gamma")
    )
    assert 0.005 < expected < 0.95
    np.testing.assert_allclose(asymptotic, expected, atol=0.03)


@pytest.mark.parametrize(("n_samples", "coefficient"), [(300, 0.9), (8000, 0.9), (8000, 0.995)])
def test_circular_shifts_detect_nonlinear_dependence_of_time_series(n_samples, coefficient):
    x, noise = make_autoregressive(np.random.default_rng(0), (n_samples, 2), coefficient).T
    result = daskdep.hsic(add_dates(x), add_dates(np.abs(x) + noise / 4))
    assert result.attrs["chosen"]["null"] == "shift"
    assert result["p_value"] < 0.005


@pytest.mark.parametrize("n_samples", [1000, 12_000])
def test_rare_events_have_hypergeometric_p_value(n_samples):
    x, y = np.zeros((2, n_samples), bool)
    x[:10], y[9:19] = True, True
    expected = stats.hypergeom.sf(0, n_samples, 10, 10)
    assert daskdep.hsic(x, y, n_permutations=1500)["p_value"] == pytest.approx(expected, rel=0.6)
