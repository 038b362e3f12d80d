"""The outputs that describe a fitted model, in the units of the inputs."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskdep.contract import FEATURES, Output
from daskdep.methods.bayesian._gfa.inference import FitState
from daskdep.methods.bayesian._gfa.loadings import ViewConstants, ViewPosterior
from daskdep.methods.bayesian._gfa.ridge import RIDGE_OUTPUTS
from daskdep.stats.folds import list_main_views
from daskdep.views import BlockDataset, ViewMetadata
from daskdep_workers.kernels.bayesian.gfa_likelihoods import (
    Likelihood,
)

LOGISTIC_VARIANCE = np.pi**2 / 3

_declare_prediction = partial(
    Output, ("sample", FEATURES), optional=True, constant="mean", has_input_units=True
)
OUTPUTS = {
    "factors": Output(("sample", "component"), "Posterior mean of the factor", optional=True),
    "factors_std": Output(("sample", "component"), "Its standard deviation", optional=True),
    "n_shared": Output((), "Number of factors that are active in two or more views"),
    "elbo": Output(("iteration",), "Evidence lower bound, up to a constant"),
    "converged": Output((), "Whether the bound converged within max_iter"),
    "term_mean": Output(("term",), "Mean of a group's indicator, or of a standardized covariate"),
    "{view}/variance_explained": Output(("component",), "Fraction of the view's variance"),
    "{view}/active": Output(("component",), "Whether the factor has loadings in the view"),
    "{view}/weight": Output(
        (), "Weight of the view's evidence; below 1 if its noise is correlated"
    ),
    "{view}/loadings": Output((FEATURES, "component"), "Posterior mean of the loading"),
    "{view}/loadings_std": Output((FEATURES, "component"), "Its standard deviation"),
    "{view}/inclusion_probability": Output(
        (FEATURES, "component"), "Posterior probability that the loading is not 0"
    ),
    "{view}/coefficients": Output(
        (FEATURES, "term"), "Intercept of a group, or slope in a standardized covariate"
    ),
    "{view}/coefficients_std": Output((FEATURES, "term"), "Its standard deviation"),
    "{view}/noise_variance": Output((FEATURES,), "Of a Gaussian view's feature", optional=True),
    "{view}/dispersion": Output((FEATURES,), "r in Var y = μ + μ²/r, for counts", optional=True),
    "{view}/predicted": _declare_prediction("Posterior predictive mean"),
    "{view}/predicted_lower": _declare_prediction("Lower end of the prediction interval"),
    "{view}/predicted_upper": _declare_prediction("Upper end of the prediction interval"),
    **RIDGE_OUTPUTS,
}


class Units(NamedTuple):
    """A view's values are `center + scale *` those that the model fits."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_view(cls, view: ViewMetadata, likelihood: Likelihood) -> Units:
        if likelihood == "gaussian":
            return cls(view.mean, view.scale)
        return cls(np.zeros(view.feature_count), np.ones(view.feature_count))


def make_model_outputs(
    data: BlockDataset, state: FitState, constants: list[ViewConstants], group_count: int
) -> dict[str, Any]:
    """Return the model's outputs, with the factors sorted by their total variance explained."""
    count, n_samples = state.factor_count, state.statistics.n_samples
    design_moments = state.statistics.gram[count:, count:] / n_samples
    term_means = design_moments[:group_count].sum(axis=0)
    design_covariance = design_moments - np.outer(term_means, term_means)
    explained = [
        _compute_variance_explained(view, design_covariance, term_means[:group_count])
        for view in state.views
    ]
    order = np.argsort(-np.sum(explained, axis=0), kind="stable")
    skewness = sum(
        np.sum(view.parameters.mean[:count] ** 3 / view_constants.variances**1.5, axis=1)
        for view, view_constants in zip(state.views, constants, strict=True)
    )
    signs = np.where(skewness < 0, -1, 1)[order]
    view_counts = np.sum([view.is_active for view in state.views], axis=0)
    outputs: dict[str, Any] = {"term_mean": term_means, "n_shared": np.sum(view_counts > 1)}
    for index, name in enumerate(list_main_views(data.views)):
        view = state.views[index]
        units = Units.from_view(data.views[name], view.parameters.likelihood)
        values = _make_view_outputs(view, constants[index], units, order, group_count)
        values["loadings"] *= signs
        values["variance_explained"] = explained[index][order]
        outputs |= {f"{name}/{key}": value for key, value in values.items()}
    return outputs


def _compute_variance_explained(
    view: ViewPosterior, design_covariance: np.ndarray, group_fractions: np.ndarray
) -> np.ndarray:
    """For a logistic view it is on the scale of the predictor (Nakagawa and Schielzeth 2013)."""
    parameters, count = view.parameters, len(view.inclusion)
    loadings, coefficients = parameters.mean[:count], parameters.mean[count:]
    noise = 1 / parameters.noise_precision
    if parameters.likelihood == "bernoulli":
        noise = noise * LOGISTIC_VARIANCE
    elif parameters.likelihood == "negative_binomial":
        odds = np.exp(group_fractions @ coefficients[: len(group_fractions)])
        noise = np.log1p((1 + 1 / odds) / parameters.dispersion)
    explained = np.sum(loadings**2, axis=1)
    by_design = np.vdot(coefficients, design_covariance @ coefficients)
    return explained / (
        explained.sum() + parameters.variance[:count].sum() + by_design + noise.sum()
    )


def _make_view_outputs(
    view: ViewPosterior,
    constants: ViewConstants,
    units: Units,
    order: np.ndarray,
    group_count: int,
) -> dict[str, Any]:
    parameters, count, scale = view.parameters, len(order), units.scale
    coefficients = scale * parameters.mean[count:]
    coefficients[:group_count] += units.center
    # The nearly flat prior would make the intervals of a group that lacks the view unbounded.
    coefficient_variances = np.minimum(parameters.variance[count:], constants.variances)
    is_count = parameters.likelihood == "negative_binomial"
    return {
        "active": view.is_active[order],
        "weight": np.asarray(parameters.weight),
        "loadings": (scale * parameters.mean[order]).T,
        "loadings_std": (scale * np.sqrt(parameters.variance[order])).T,
        "inclusion_probability": view.inclusion[order].T,
        "coefficients": coefficients.T,
        "coefficients_std": (scale * np.sqrt(coefficient_variances)).T,
        "noise_variance": None if parameters.is_logistic else scale**2 / parameters.noise_precision,
        "dispersion": parameters.dispersion if is_count else None,
    }
