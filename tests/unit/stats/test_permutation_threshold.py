import numpy as np
import pytest

from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.largest_correlation import (
    TRACY_WIDOM_QUANTILE,
    debias_correlation,
    standardize_correlation,
)
from daskdep.stats.permutation_threshold import (
    JointCovariance,
    choose_subsample_size,
    count_from_covariance,
    count_shared_components,
)


def make_sample(x, y):
    views, row_count = [view - view.mean(axis=0) for view in (x, y)], len(x)
    strata, nuisance = np.zeros(row_count, int), np.empty((row_count, 0))
    return ExchangeableSample("samples", views, strata, False, nuisance)


@pytest.mark.parametrize(
    ("n_samples", "feature_count", "expected"),
    [(500, 10_000, 500), (10**6, 2, 20_000), (10**6, 512, 4096), (10**6, 10_000, 1000)],
)
def test_subsample_size_is_bounded(n_samples, feature_count, expected):
    assert choose_subsample_size(n_samples, feature_count) == expected


def test_debiasing_inverts_asymptotic_bias():
    # For ρ² = 0.25, a = 0.1 and b = 0.2, the squared estimate tends to 0.325 × 0.4 / 0.25 = 0.52.
    assert debias_correlation(0.52**0.5, 0.1, 0.2) == pytest.approx(0.5)
    assert debias_correlation(0.3, 0.1, 0.2) == 0


def test_sparse_views_have_higher_threshold_than_gaussian_views():
    rng = np.random.default_rng(0)
    gaussian, sparse = rng.standard_normal((2, 400, 15)), 1.0 * (rng.random((2, 400, 15)) < 0.01)
    assert count_shared_components([make_sample(*gaussian)], 1, seed=0).threshold < 0.45
    assert count_shared_components([make_sample(*sparse)], 1, seed=0).threshold > 0.6


@pytest.mark.parametrize(("n_samples", "x_rank", "y_rank"), [(30, 10, 12), (200, 20, 4)])
def test_largest_gaussian_correlation_has_tracy_widom_quantile(n_samples, x_rank, y_rank):
    rng = np.random.default_rng(0)
    x, y = (np.linalg.qr(rng.standard_normal((800, n_samples, p)))[0] for p in (x_rank, y_rank))
    scores = standardize_correlation(np.linalg.svdvals(x.mT @ y)[:, 0], x_rank, y_rank, n_samples)
    assert np.mean(scores > TRACY_WIDOM_QUANTILE) == pytest.approx(0.05, abs=0.025)


def test_covariance_gives_canonical_correlations_of_leading_axes():
    x, y = np.random.default_rng(1).standard_normal((2, 50, 4)).cumsum(axis=2)
    sample = make_sample(x, y)
    x_basis, y_basis = (np.linalg.qr(view)[0] for view in sample.views)
    expected = np.linalg.svdvals(x_basis[:, :3].T @ y_basis[:, :2])
    actual = JointCovariance.from_sample(sample).compute_correlations((3, 2), 5)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_threshold_from_subsample_is_scaled_to_all_rows():
    x, y = np.random.default_rng(2).exponential(size=(2, 20_000, 3)) ** 2
    covariance = JointCovariance.from_sample(make_sample(x, y))
    subsample, full = (
        count_from_covariance(covariance, [make_sample(x[:size], y[:size])], 3, seed=0).threshold
        for size in (1000, 20_000)
    )
    assert subsample == pytest.approx(full, rel=0.25)


def test_untestable_design_has_nan_p_values_and_note():
    test = count_shared_components([], 2, seed=0)
    assert np.isnan(test.p_values).all()
    assert test.shared_count == 0
    assert test.notes
