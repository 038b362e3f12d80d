"""Rejection and coverage rates of `cca`, for the calibration tests and the benchmarks."""

import numpy as np

import daskdep
from daskdep.contract.examples import make_correlated_views
from tests.unit.methods.canonical.synthetic import make_ar1_series, make_factor_views

AR1_CASES = [(200, 1, None), (200, 5, None), (100, 40, None), (100, 200, 5), (60, 1000, None)]
"""n_samples, feature_count and n_pcs."""
ONE_FACTOR_CASES = [
    (100, 5, 1, 0),
    (60, 30, 1, 0),
    (40, 500, 1, 0),
    (40, 500, 0.3, 3),
    (40, 500, 0.2, 1),
    (150, 40, 0.3, 3),
]
"""n_samples, feature_count, the shared factor's strength, and the private factors of strength 2."""


def estimate_rejection_rates(make_views, run_count, **options):
    """Return how often each of two components is significant at 5%."""
    options = {"n_components": 2, "scores": False, "n_permutations": 199} | options
    draws = (make_views(np.random.default_rng(seed))[:2] for seed in range(run_count))
    return np.mean([daskdep.cca(*views, **options)["p_value"] <= 0.05 for views in draws], axis=0)


def estimate_ar1_rejection_rate(n_samples, feature_count, n_pcs):
    def make_views(rng):
        return [make_ar1_series(rng, n_samples, feature_count) for _ in "xy"]

    options = {"time_series": True, "n_pcs": n_pcs, "n_permutations": None}
    return estimate_rejection_rates(make_views, 300, **options)[0]


def estimate_auto_ridge_rejection_rate():
    return estimate_rejection_rates(lambda rng: rng.standard_normal((2, 40, 30)), 600)[0]


def estimate_one_factor_rejection_rates(n_samples, feature_count, strength, n_private):
    def make_views(rng):
        return make_factor_views(rng, n_samples, (feature_count,) * 2, (strength,), n_private)

    return estimate_rejection_rates(make_views, 500)


def estimate_interval_coverage():
    def is_covered(seed):
        views = make_correlated_views(np.random.default_rng(seed), 200, (5, 4), (0.6,))
        result = daskdep.cca(*views, n_components=1, n_bootstrap=100)
        lower, upper = result["correlation_interval"][0]
        return lower <= 0.6 <= upper

    return np.mean([is_covered(seed) for seed in range(400)])
