"""The three objectives of `ica`, compared with their formulas and with finite differences."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest

from daskdep.methods.decomposition._ica.hsic_rotation import (
    evaluate_hsic_in_memory,
    evaluate_hsic_in_one_pass,
    make_feature_maps,
    make_instantaneous_feature_map,
)
from daskdep.methods.decomposition._ica.initialization import SmoothingLevel, evaluate_entropy
from daskdep.methods.decomposition._ica.newton import compute_cayley_transform
from daskdep.methods.decomposition._ica.refinement import evaluate_likelihood, fit_source_model
from daskdep.methods.decomposition._ica.series import WindowedSeries
from daskdep_workers.kernels.decomposition.score_fitting import make_kernel_bases
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.kernels.gram import Kernel

IDENTITY = np.eye(3, 4)


def make_source_windows(n_samples, lags=(0,)):
    """Return windows of three independent sources, which are autocorrelated if there are lags."""
    rng = np.random.default_rng(1)
    values = np.column_stack(
        [rng.random(n_samples), rng.beta(2, 5, n_samples), rng.triangular(0, 0, 1, n_samples)]
    )
    if len(lags) > 1:
        values += [0.5, -0.5, 0.1] * np.roll(values, 1, axis=0)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    return LagWindows.from_block(values, np.empty((0, 3)), np.array(lags))


def make_skew_matrix(scale):
    matrix = scale * np.random.default_rng(2).standard_normal((3, 3))
    return matrix - matrix.T


def make_rotation(scale):
    return compute_cayley_transform(make_skew_matrix(scale)) @ IDENTITY


def assert_gradient_matches_finite_difference(objective, unmixing, step, tolerance):
    forward, backward = (
        objective(compute_cayley_transform(sign * step) @ unmixing, None).loss for sign in (1, -1)
    )
    derivative = np.vdot(objective(unmixing, None).gradient, step)
    assert derivative == pytest.approx((forward - backward) / 2, rel=tolerance)


@pytest.mark.parametrize(("name", "bandwidth"), [("gaussian", 0.5), ("laplace", 1)])
def test_low_rank_hsic_equals_trace_formula(name, bandwidth):
    n_samples, feature_map = 400, make_instantaneous_feature_map(Kernel(name, bandwidth))
    centering, landmarks = np.eye(n_samples) - 1 / n_samples, feature_map.landmarks[:, 0]

    def compute_gram(first, second):
        distances = np.abs(first[:, None] - second) / bandwidth
        return np.exp(-(distances**2) / 2 if name == "gaussian" else -distances)

    def compute_nystrom_gram(source):
        cross_gram = compute_gram(source, landmarks)
        return cross_gram @ np.linalg.solve(compute_gram(landmarks, landmarks), cross_gram.T)

    def compute_total_hsic(grams):
        pairs = combinations([centering @ gram for gram in grams], 2)
        return sum(np.trace(first @ second) for first, second in pairs) / n_samples**2

    windows, unmixing = make_source_windows(n_samples), make_rotation(0.3)
    sources = windows.compute_sources(unmixing)[0].T
    actual = evaluate_hsic_in_memory([feature_map], windows, unmixing, None).loss
    assert actual == pytest.approx(compute_total_hsic(map(compute_nystrom_gram, sources)), rel=1e-9)
    # The landmarks miss the Laplace kernel's high frequencies, which add only sampling bias.
    exact = compute_total_hsic(compute_gram(source, source) for source in sources)
    assert actual == pytest.approx(exact, rel=0.03, abs=1 / n_samples if name == "laplace" else 0)


@pytest.mark.parametrize("lags", [(0,), (0, 1, 3)])
@pytest.mark.parametrize("name", ["gaussian", "laplace"])
def test_hsic_gradient_is_exact_in_memory_and_in_one_pass(name, lags):
    windows, unmixing = make_source_windows(500, lags), make_rotation(0.2)
    maps = make_feature_maps(Kernel(name, 0.7), windows, IDENTITY, 0)
    objective = partial(evaluate_hsic_in_memory, maps, windows)
    assert_gradient_matches_finite_difference(objective, unmixing, make_skew_matrix(1e-6), 0.01)
    one_pass = partial(evaluate_hsic_in_one_pass, maps, WindowedSeries.from_windows(windows))
    actual = one_pass(unmixing, one_pass(unmixing, None)).gradient
    np.testing.assert_allclose(actual, objective(unmixing, None).gradient, atol=1e-12)


@pytest.mark.parametrize("lags", [(0,), (0, 1)])
def test_hsic_newton_step_approximately_inverts_small_rotation(lags):
    series, angles = WindowedSeries.from_windows(make_source_windows(20_000, lags)), 0.03
    maps = make_feature_maps(Kernel("gaussian", 0.5), series.subsample, IDENTITY, 0)
    model = evaluate_hsic_in_one_pass(maps, series, make_rotation(angles), None)
    expected = make_skew_matrix(angles)
    error = np.linalg.norm(model.solve_hessian(model.gradient) - expected)
    assert error < 0.35 * np.linalg.norm(expected)


@pytest.mark.parametrize("lags", [(0,), (0, 1, 2)])
def test_entropy_gradient_matches_finite_difference(lags):
    level, step = SmoothingLevel(0.25, 0.03, 0.2), make_skew_matrix(1e-7)
    objective = partial(evaluate_entropy, make_source_windows(2000, lags), level)
    assert_gradient_matches_finite_difference(objective, make_rotation(0.2), step, 1e-3)


@pytest.mark.parametrize("lags", [(0,), (0, 1, 2)])
def test_likelihood_gradient_matches_finite_difference(lags):
    series = WindowedSeries.from_windows(make_source_windows(2000, lags))
    model = fit_source_model(series, make_kernel_bases("gaussian"), IDENTITY)
    objective, step = partial(evaluate_likelihood, series, model), np.abs(make_skew_matrix(1e-6))
    assert_gradient_matches_finite_difference(objective, make_rotation(0.1), step, 1e-4)
