"""Cross-validation refits the steps anomalies and detrend on the training folds."""

import numpy as np
import pandas as pd
import pytest

import daskdep
from tests.designs import add_monthly_dates

STEPS = ["anomalies", "detrend"]


def compute_heldout_correlation(x, y, x_design):
    """Refit the regression of x and classical CCA without each of five contiguous folds."""
    scores, folds = [], np.arange(len(x)) * 5 // len(x)
    for fold in range(5):
        is_training = folds != fold
        slopes = np.linalg.lstsq(x_design[is_training], x[is_training])[0]
        views = x - x_design @ slopes, y - y[is_training].mean(axis=0)
        (x_basis, x_factor), (y_basis, y_factor) = (np.linalg.qr(v[is_training]) for v in views)
        left, _, right = np.linalg.svd(x_basis.T @ y_basis)
        weights = np.linalg.solve(x_factor, left[:, 0]), np.linalg.solve(y_factor, right[0])
        scale = np.sqrt(is_training.sum() - 1)
        scores.append(scale * np.array([*map(np.matmul, views, weights)])[:, ~is_training])
    x_scores, y_scores = np.hstack(scores)
    return x_scores @ y_scores / np.linalg.norm(x_scores) / np.linalg.norm(y_scores)


@pytest.mark.parametrize(("n_samples", "solver"), [(60, "tall"), (60, "wide"), (5000, "tall")])
def test_heldout_correlation_matches_explicit_loop(rng, n_samples, solver):
    x, y = rng.standard_normal((2, n_samples, 3))
    y[:, 0] += x[:, 0]
    times = pd.date_range("1700", periods=n_samples, freq="MS", unit="s")
    design = np.column_stack([np.eye(12)[times.month - 1], (times - times[0]).days / 1000])
    view = daskdep.View(pd.DataFrame(x, times), steps=STEPS)
    options = {"ridge": 0, "n_components": 1, "n_permutations": 0, "solver": solver}
    result = daskdep.cca(view, pd.DataFrame(y, times), **options)
    expected = compute_heldout_correlation(x, y, design)
    np.testing.assert_allclose(result["heldout_correlation"], expected, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (daskdep.cca, {"ridge": 100}),
        (daskdep.kernel_cca, {"ridge": 0.01}),
        (daskdep.sparse_cca, {"n_features": 200, "n_subsamples": 0}),
    ],
)
def test_steps_do_not_inflate_heldout_correlation_of_wide_noise(rng, method, options):
    def fit_noise():
        values = rng.standard_normal((2, 48, 200))
        views = [daskdep.View(add_monthly_dates(view), steps=STEPS) for view in values]
        return method(*views, n_components=1, n_permutations=0, **options)["heldout_correlation"]

    assert np.mean([fit_noise() for _ in range(8)]) < 0.15


def fit_daily_anomalies(rng, year_count):
    times = pd.date_range("2001", periods=365 * year_count)
    values = rng.standard_normal((2, len(times), 200))
    views = [daskdep.View(pd.DataFrame(view, times), steps=["anomalies"]) for view in values]
    return daskdep.cca(*views, n_components=5, n_permutations=0, solver="randomised")


def test_daily_anomalies_do_not_inflate_heldout_correlation_of_randomized_solver(rng):
    assert abs(fit_daily_anomalies(rng, 10)["heldout_correlation"].mean()) < 0.05
    result = fit_daily_anomalies(rng, 4)
    assert result["heldout_correlation"].isnull().all()
    assert any("heldout_correlation is NaN" in note for note in result.attrs["notes"])
