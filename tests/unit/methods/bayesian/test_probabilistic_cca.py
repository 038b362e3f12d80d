import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import daskdep
from tests.unit.methods.bayesian.synthetic import CanonicalModel, FactorModel


def build_joint_gaussian(result):
    """Return the mean, W and the covariance of [x, y], from the stored parameters."""
    mean, loadings = (
        np.concatenate([result[f"{view}/{name}"] for view in "xy"])
        for name in ("centre", "factor_loadings")
    )
    covariance, y_start = loadings @ loadings.T, len(result["x/centre"])
    covariance[:y_start, :y_start] += result["x/noise_covariance"].values
    covariance[y_start:, y_start:] += result["y/noise_covariance"].values
    return mean, loadings, covariance


def maximize_likelihood_by_em(x, y, n_components):
    """Return the maximum log-likelihood, by the EM algorithm of Bach and Jordan (2005)."""
    rows, y_start = np.hstack([x, y]), x.shape[1]
    covariance = np.cov(rows.T, bias=True)
    loadings = np.linalg.cholesky(covariance)[:, :n_components]
    noise = np.diag(covariance.diagonal())
    for _ in range(1000):
        regression_weights = np.linalg.solve(loadings @ loadings.T + noise, loadings)
        latent_moments = (
            np.eye(n_components)
            - regression_weights.T @ loadings
            + regression_weights.T @ covariance @ regression_weights
        )
        loadings = covariance @ regression_weights @ np.linalg.inv(latent_moments)
        noise = covariance - loadings @ regression_weights.T @ covariance
        noise[:y_start, y_start:] = noise[y_start:, :y_start] = 0
    return multivariate_normal(rows.mean(axis=0), loadings @ loadings.T + noise).logpdf(rows).sum()


@pytest.fixture(scope="module")
def views():
    x, y = CanonicalModel(np.random.default_rng(0), (5, 4), condition_number=10).draw_views(300)
    return 7 * x + 3, y / 5 - 1


@pytest.mark.parametrize("scale", [True, False])
def test_log_likelihood_matches_em(views, scale):
    result = daskdep.probabilistic_cca(*views, n_components=2, scale=scale)
    mean, _, covariance = build_joint_gaussian(result)
    log_densities = multivariate_normal(mean, covariance).logpdf(np.hstack(views))
    np.testing.assert_allclose(result["log_density"], log_densities)
    assert result["log_likelihood"] == pytest.approx(log_densities.sum())
    assert result["log_likelihood"] == pytest.approx(maximize_likelihood_by_em(*views, 2))


@pytest.mark.parametrize(
    ("observed", "columns"), [("x", slice(5)), ("y", slice(5, 9)), ("xy", slice(9))]
)
def test_latent_matches_gaussian_conditional(views, observed, columns):
    result = daskdep.probabilistic_cca(*views, n_components=3)
    mean, loadings, covariance = build_joint_gaussian(result)
    regression_weights = np.linalg.solve(covariance[columns, columns], loadings[columns])
    centered = (np.hstack(views) - mean)[:, columns]
    group = "" if observed == "xy" else f"{observed}/"
    transformed = daskdep.transform(result, **{name: views[name == "y"] for name in observed})
    np.testing.assert_allclose(result[f"{group}latent"], centered @ regression_weights, atol=1e-9)
    np.testing.assert_allclose(transformed["latent"], centered @ regression_weights, atol=1e-9)
    variance = np.eye(3) - regression_weights.T @ loadings[columns]
    np.testing.assert_allclose(np.diag(result[f"{group}latent_variance"]), variance, atol=1e-9)
    expected = multivariate_normal(cov=covariance[columns, columns]).logpdf(centered)
    np.testing.assert_allclose(transformed["log_density"], expected)


def test_specific_scores_are_principal_components_of_residuals(views):
    result, x = daskdep.probabilistic_cca(*views, n_components=2, scale=False), views[0]
    residuals = x - x.mean(axis=0) - result["latent"].values @ result["x/factor_loadings"].values.T
    eigenvalues, eigenvectors = np.linalg.eigh(result["x/noise_covariance"].values)
    expected = (residuals @ eigenvectors / np.sqrt(eigenvalues))[:, ::-1]
    np.testing.assert_allclose(np.abs(result["x/specific_scores"]), np.abs(expected), atol=1e-8)


def test_prediction_matches_gaussian_conditional(views):
    result = daskdep.probabilistic_cca(*views, n_components=2, interval=0.95)
    mean, _, covariance = build_joint_gaussian(result)
    regression_weights = np.linalg.solve(covariance[:5, :5], covariance[:5, 5:])
    residual_std = np.sqrt(np.diag(covariance[5:, 5:] - covariance[5:, :5] @ regression_weights))
    expected = mean[5:] + (views[0] - mean[:5]) @ regression_weights
    prediction = daskdep.predict(result, x=views[0])
    np.testing.assert_allclose(prediction["y/predicted"], expected)
    np.testing.assert_allclose(
        prediction["y/predicted_upper"], expected + 1.959964 * residual_std, atol=1e-7
    )


def test_correlations_and_loadings_match_cca(views):
    actual, expected = daskdep.probabilistic_cca(*views), daskdep.cca(*views, ridge=0)
    for path in "correlation", "x/loadings", "y/loadings":
        np.testing.assert_allclose(actual[path], expected[path], atol=1e-9)


def test_correlations_match_r(shared_data):
    table = pd.read_csv(shared_data / "lifecyclesavings" / "lifecyclesavings.csv")
    result = daskdep.probabilistic_cca(table[["pop15", "pop75"]], table[["sr", "dpi", "ddpi"]])
    np.testing.assert_allclose(result["correlation"], [0.824796611247416, 0.365276151485138])


def test_density_of_wide_views_uses_shrunk_covariance():
    model = FactorModel(np.random.default_rng(1), (12, 30))
    (x, y), (test_x, test_y) = model.draw_views(10), model.draw_views(5)
    result, rows = daskdep.probabilistic_cca(x, y, scale=False), np.hstack([x, y])
    shrinkage = result.attrs["chosen"]["shrinkage"]
    target = np.diag(np.repeat([x.var(axis=0).mean(), y.var(axis=0).mean()], [12, 30]))
    covariance = (1 - shrinkage) * np.cov(rows.T, bias=True) + shrinkage * target
    expected = multivariate_normal(rows.mean(axis=0), covariance)
    log_densities = daskdep.transform(result, x=test_x, y=test_y)["log_density"]
    np.testing.assert_allclose(log_densities, expected.logpdf(np.hstack([test_x, test_y])))
    assert result["log_likelihood"] == pytest.approx(expected.logpdf(rows).sum())
    with pytest.raises(daskdep.InputError, match="no maximum"):
        daskdep.probabilistic_cca(x, y, shrinkage=0)


def test_independent_wide_views_have_low_correlation():
    x, y = np.random.default_rng(2).standard_normal((2, 30, 100))
    assert daskdep.probabilistic_cca(x, y)["correlation"][0] < 0.3


def test_identical_rank_deficient_views_cap_components_and_have_finite_density(views):
    x = views[0][:, [0, 1, 0]]
    result = daskdep.probabilistic_cca(x, x, n_components=3)
    np.testing.assert_allclose(result["correlation"], [1, 1])
    assert np.isfinite(result["log_density"]).all()
    assert "capped at 2" in result.attrs["notes"][0]
