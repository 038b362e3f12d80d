"""The variational updates and the bound of group factor analysis, one value at a time."""

import numpy as np
from scipy.special import expit, logit, xlogy
from scipy.stats import norm


def get_second_moments(view, feature):
    mean = view.mean[:, feature]
    return np.outer(mean, mean) + np.diag(view.variance[:, feature])


def get_regressor_moments(mean, covariance, design_row):
    regressors = np.concatenate([mean, design_row])
    moments = np.outer(regressors, regressors)
    moments[: len(mean), : len(mean)] += covariance
    return regressors, moments


def get_trials(view, feature, value):
    return 1 if view.likelihood == "bernoulli" else value + view.dispersion[feature]


def get_quadratic_terms(view, feature, value, moments):
    """Return κ and ω of the log-likelihood κη - ωη²/2."""
    if not view.is_logistic:
        return view.noise_precision[feature] * value, view.noise_precision[feature]
    trials, xi = (
        get_trials(view, feature, value),
        np.sqrt(np.sum(moments * get_second_moments(view, feature))),
    )
    return value - trials / 2, trials * np.tanh(xi / 2) / (2 * xi)


def infer_sample(views, rows, design_row, iteration_count):
    """Return the mean and covariance of one sample's factors. `rows` hold NaN where missing."""
    count = len(views[0].mean) - len(design_row)
    mean, covariance = np.zeros(count), np.eye(count)
    for _ in range(iteration_count):
        _, moments = get_regressor_moments(mean, covariance, design_row)
        precision, linear = np.eye(count), np.zeros(count)
        for view, row in zip(views, rows, strict=True):
            for feature in np.flatnonzero(~np.isnan(row)):
                kappa, omega = get_quadratic_terms(view, feature, row[feature], moments)
                second = view.weight * omega * get_second_moments(view, feature)
                precision += second[:count, :count]
                linear += view.weight * kappa * view.mean[:count, feature]
                linear -= second[:count, count:] @ design_row
        covariance = np.linalg.inv(precision)
        mean = covariance @ linear
    return mean, covariance


def update_loadings(view, values, samples, probabilities, slab_variances):
    """Return the inclusion probability, slab mean and slab variance of each loading.

    The coefficients of the design are held at their values in `view`.
    """
    shape = (len(probabilities), values.shape[1])
    inclusion, slab_mean, slab_variance = np.zeros((3, *shape))
    for feature in range(shape[1]):
        gram, cross, weights = 0, 0, view.mean[:, feature].copy()
        for value, (regressors, moments) in zip(values[:, feature], samples, strict=True):
            if not np.isnan(value):
                kappa, omega = get_quadratic_terms(view, feature, value, moments)
                gram, cross = gram + omega * moments, cross + kappa * regressors
        for k, (probability, variance) in enumerate(
            zip(probabilities, slab_variances[:, feature], strict=True)
        ):
            weights[k] = 0
            estimate, error = (cross[k] - gram[k] @ weights) / gram[k, k], 1 / gram[k, k]
            log_ratio = norm.logpdf(estimate, 0, np.sqrt([error + variance, error])) @ [1, -1]
            inclusion[k, feature] = expit(logit(probability) + log_ratio)
            slab_mean[k, feature] = estimate * variance / (variance + error)
            slab_variance[k, feature] = error * variance / (variance + error)
            weights[k] = inclusion[k, feature] * slab_mean[k, feature]
    return inclusion, slab_mean, slab_variance


def compute_normal_divergence(mean, variance, prior_variance):
    return ((mean**2 + variance) / prior_variance - 1 + np.log(prior_variance / variance)) / 2


def compute_slab_divergence(inclusion, slab_mean, slab_variance, probability, variance):
    exclusion = 1 - inclusion
    indicators = xlogy(inclusion, inclusion / probability) + xlogy(
        exclusion, exclusion / (1 - probability)
    )
    return np.sum(
        indicators + inclusion * compute_normal_divergence(slab_mean, slab_variance, variance)
    )


def compute_expected_log_likelihood(view, values, samples):
    total = 0.0
    for row, (regressors, moments) in zip(values, samples, strict=True):
        for feature in np.flatnonzero(~np.isnan(row)):
            value, precision = row[feature], view.noise_precision[feature]
            mean = regressors @ view.mean[:, feature]
            square = np.sum(moments * get_second_moments(view, feature))
            if view.is_logistic:
                trials = get_trials(view, feature, value)
                total += (value - trials / 2) * mean - trials * np.log(
                    2 * np.cosh(np.sqrt(square) / 2)
                )
            else:
                total += (
                    norm.logpdf(value, mean, precision**-0.5) - precision * (square - mean**2) / 2
                )
    return total
