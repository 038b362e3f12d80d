"""Calibration of the confidence of `kernel_sort`."""

import numpy as np
import pytest

import daskdep
from tests.unit.methods.manifold.reference import (
    compute_kernel_features,
    make_rotated_copy,
    run_large_set_solver,
    sort_shuffled_rows,
)


@pytest.mark.parametrize("feature_count", [1, pytest.param(2, marks=pytest.mark.slow), 10])
def test_confidence_is_low_for_independent_samples_of_one_distribution(feature_count):
    x, y = np.random.default_rng(0).exponential(size=(2, 150, feature_count))
    assert daskdep.kernel_sort(x, y)["confidence"].mean() < 0.25
    features = (compute_kernel_features(points / points.std(axis=0), 150) for points in (x, y))
    assert run_large_set_solver(*features)[1].mean() < 0.25


def test_mean_confidence_estimates_accuracy():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(150, 4)) * [1, 1.5, 2, 3]
    for noise in (0.03, 0.2, 0.6):
        is_correct, result = sort_shuffled_rows(x, make_rotated_copy(x, noise, rng))
        assert float(result["confidence"].mean()) == pytest.approx(is_correct.mean(), abs=0.15)


def test_confidence_is_low_for_duplicates_and_rows_without_true_match():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(300, 8)) * np.linspace(1, 3, 8)
    x[1] = x[0]
    y = make_rotated_copy(np.vstack([x[:-15], rng.permuted(x[-15:], axis=0)]), 0.02, rng)
    confidence = sort_shuffled_rows(x, y)[1]["confidence"].to_numpy()
    assert confidence[:2].max() <= 0.5
    assert confidence[-15:].mean() < 0.5
    assert confidence[2:-15].mean() > 0.9
