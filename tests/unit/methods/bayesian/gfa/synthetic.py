"""Views drawn from a group factor model with a known activity pattern."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

ACTIVITY = np.array(
    [[1, 1, 1, 1, 0, 1, 0, 0], [1, 1, 1, 0, 1, 0, 1, 0], [1, 1, 0, 1, 1, 0, 0, 1]], bool
)
"""Views by factors: two factors in all views, one in each pair, and one in each single view."""


class PlantedData(NamedTuple):
    views: dict[str, np.ndarray]
    """With NaN for the held-out values."""
    complete: dict[str, np.ndarray]
    factors: np.ndarray
    loadings: dict[str, np.ndarray]


def draw_planted_data(
    n_samples,
    feature_counts,
    *,
    seed=0,
    activity=ACTIVITY,
    density=0.3,
    signal=1.0,
    missing_values=0.0,
    missing_views=0.0,
    likelihoods=None,
):
    """Draw views a, b, c, ..., in which a fraction `density` of the active loadings is nonzero."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((n_samples, activity.shape[1]))
    is_absent = rng.random((len(activity), n_samples)) < missing_views
    is_absent[0, is_absent.all(axis=0)] = False
    data = PlantedData({}, {}, factors, {})
    for index, (name, feature_count) in enumerate(zip("abcdefgh", feature_counts, strict=False)):
        shape = (feature_count, activity.shape[1])
        loadings = signal * rng.standard_normal(shape) * (rng.random(shape) < density)
        data.loadings[name] = loadings * activity[index]
        likelihood = (likelihoods or {}).get(name, "gaussian")
        values = _draw_values(rng, factors @ data.loadings[name].T, likelihood)
        is_missing = (rng.random(values.shape) < missing_values) | is_absent[index, :, None]
        data.complete[name], data.views[name] = values, np.where(is_missing, np.nan, values)
    return data


def _draw_values(rng, predictor, likelihood):
    intercepts = rng.standard_normal(predictor.shape[1])
    if likelihood == "bernoulli":
        return (rng.random(predictor.shape) < expit(predictor + intercepts - 1)).astype(float)
    if likelihood == "negative_binomial":
        rates = np.exp(predictor / 2 + intercepts + 1) * rng.gamma(5, 1 / 5, predictor.shape)
        return rng.poisson(rates).astype(float)
    return rng.normal(predictor + intercepts, rng.uniform(0.5, 1.5, len(intercepts)))


def match_factors(expected, actual):
    """Return the indices of the matched columns of both arrays, and their absolute correlations."""
    count = expected.shape[1]
    correlations = np.nan_to_num(np.abs(np.corrcoef(expected.T, actual.T)[:count, count:]))
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return rows, columns, correlations[rows, columns]


def compute_imputation_error(data, predictions):
    """Return the root mean squared error of the held-out values of all views."""
    errors = [
        (np.asarray(predictions[name]) - data.complete[name])[np.isnan(values)]
        for name, values in data.views.items()
    ]
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def get_activity(result, names):
    return np.array([result[name]["active"].values for name in names])


def compute_coverage(data, predicted, name):
    """Return the fraction of a view's held-out values that lie in their prediction intervals."""
    lower, upper = (predicted[name][f"predicted_{end}"].values for end in ("lower", "upper"))
    is_covered = (lower <= data.complete[name]) & (data.complete[name] <= upper)
    return float(is_covered[np.isnan(data.views[name])].mean())
