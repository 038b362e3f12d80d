"""Probabilistic CCA by maximum likelihood (Klami 2008, section 5.3)."""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import FEATURES, Example, Fit, MemoryEstimate, Output, PositiveInt, method
from daskdep.contract.examples import make_correlated_views
from daskdep.errors import InputError
from daskdep.methods.bayesian._gaussian import (
    MODEL_OUTPUTS,
    JointGaussian,
    Probability,
    compute_model_outputs,
    resolve_component_count,
)
from daskdep.methods.bayesian._scores import (
    compute_log_density_ratio,
    compute_sample_outputs,
    predict_views,
    transform_samples,
)
from daskdep.methods.bayesian._shared_count import P_VALUE_OUTPUT, run_shared_component_test
from daskdep.methods.bayesian._statistics import (
    VIEW_NAMES,
    JointStatistics,
    compute_statistics,
    estimate_statistics_memory,
)
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.views import AlignedViews, ViewSpec
from daskdep_workers.blas import select_blas_threads

MIN_SHRINKAGE = 0.01

OUTPUTS = MODEL_OUTPUTS | {
    "correlation": Output(("component",), "Canonical correlation"),
    "n_shared": Output((), "Number of components that are significant at the 5% level"),
    "p_value": P_VALUE_OUTPUT,
    "log_likelihood": Output((), "Log-likelihood of all samples, in the units of the inputs"),
    "{view}/noise_covariance": Output(
        (FEATURES, "used_feature"), "Ψ, the covariance of the features given z", optional=True
    ),
}


def _make_example(rng: np.random.Generator) -> Example:
    x, y = make_correlated_views(rng)
    return Example({"x": x, "y": y}, {"n_components": 2})


def _estimate_memory(inputs: AlignedViews, parameters: object) -> MemoryEstimate:
    return estimate_statistics_memory(inputs)


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=transform_samples,
    predict=predict_views,
)
def probabilistic_cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    shrinkage: Annotated[float, Field(ge=0, le=1, strict=True)] | Literal["auto"] = "auto",
    interval: Probability = 0.9,
    scores: bool = True,
) -> Fit:
    """CCA as a latent variable model, fitted by maximum likelihood.

    Each view is N(μ + Wz, Ψ) with a full Ψ, and z ~ N(0, I) is shared. The solution is given by
    the canonical pairs of the sample covariance (Bach and Jordan 2005; Klami 2008, section 5.3).
    A permutation test that allows for time, groups and covariates counts the shared components.

    Parameters
    ----------
    covariates
        Variables whose linear effects do not count as shared. The fit includes those effects.
    groups
        Labels of dependent samples, such as donors. `n_shared` allows for them; the fit does not.
    n_components
        The dimension of z, at most the smaller rank. By default that rank, up to 10.
    shrinkage
        The fraction of the covariance that is replaced by each view's mean variance times I.
        "auto" is 0 unless there are too few samples for the likelihood to have a maximum.
    interval
        The coverage probability of the prediction intervals of `predict`.
    scores
        Whether to compute each sample's scores, z and log density, which takes a second pass.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_linnerud
    >>> exercise, body = load_linnerud(return_X_y=True)
    >>> result = daskdep.probabilistic_cca(exercise, body, n_components=1)
    >>> result["correlation"].values.round(3), result["latent"].shape
    (array([0.796]), (20, 1))
    """
    statistics = compute_statistics(inputs)
    data = statistics.data
    n_components, notes = resolve_component_count(n_components, statistics.ranks)
    shrinkage, shrinkage_notes = _resolve_shrinkage(statistics, shrinkage)
    with select_blas_threads(sum(statistics.ranks)):  # Up to twice n_samples, for wide views.
        test = run_shared_component_test(statistics, n_components)
        notes += [*statistics.scheme.notes, *test.notes]
        if shrinkage:
            statistics = statistics.rescale_axes([axes.variances for axes in statistics.axes])
        model = _fit_gaussian(statistics, shrinkage)
        outputs = compute_model_outputs(data, model, n_components)
        outputs |= _compute_noise_covariances(statistics, model, outputs)
        log_likelihood = _compute_log_likelihood(statistics, model, outputs)
    values = {
        **outputs,
        "correlation": outputs["model_correlation"],
        "n_shared": np.asarray(test.shared_count),
        "p_value": test.p_values,
        "log_likelihood": log_likelihood,
        **(compute_sample_outputs(data, outputs) if scores else {}),
    }
    chosen = {"n_components": n_components, "shrinkage": shrinkage}
    return Fit(statistics.data_with_design_inputs, values, chosen, notes + shrinkage_notes)


def _resolve_shrinkage(
    statistics: JointStatistics, requested: float | Literal["auto"]
) -> tuple[float, list[str]]:
    """Return the shrinkage, and a note if the sample is small and `requested` is "auto"."""
    x_rank, y_rank = statistics.ranks
    reason = (
        f"n_samples={statistics.n_paired:,} is small for x of rank {x_rank:,} and y of rank "
        f"{y_rank:,}"
    )
    if not statistics.has_full_covariance and requested == 0:
        raise InputError(f'The likelihood has no maximum: {reason}. Use shrinkage="auto".')
    if requested != "auto":
        return float(requested), []
    if not statistics.has_full_covariance:
        shrinkage = _estimate_oracle_shrinkage(statistics)
        return shrinkage, [f"Using shrinkage={shrinkage:.3g}: {reason}. See bayesian_cca."]
    if statistics.has_few_samples:
        return 0.0, [f"The correlations are biased upward: {reason}. See bayesian_cca."]
    return 0.0, []


def _estimate_oracle_shrinkage(statistics: JointStatistics) -> float:
    """Return the oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero 2010).

    Each view is first scaled to a mean variance of 1.
    """
    n_features = sum(axes.n_features for axes in statistics.axes)
    variances = np.concatenate([axes.variances / axes.mean_variance for axes in statistics.axes])
    scale = np.sqrt(variances)
    squared_norm = np.sum((statistics.paired_covariance * np.outer(scale, scale)) ** 2)
    distance_from_identity = max(squared_norm - n_features, np.finfo(float).eps)
    shrinkage = (squared_norm + n_features**2) / (statistics.n_paired * distance_from_identity)
    return float(np.clip(shrinkage, MIN_SHRINKAGE, 1 - MIN_SHRINKAGE))


def _fit_gaussian(statistics: JointStatistics, shrinkage: float) -> JointGaussian:
    ridges = [shrinkage * axes.mean_variance for axes in statistics.axes]
    covariance = (1 - shrinkage) * statistics.paired_covariance
    covariance += np.diag(np.repeat(ridges, statistics.ranks))
    return JointGaussian(statistics.axes, np.zeros(len(covariance)), covariance, ridges)


def _compute_log_likelihood(
    statistics: JointStatistics, model: JointGaussian, outputs: Mapping[str, np.ndarray]
) -> float:
    """Compute the log-likelihood from the sample covariance, as the log density is quadratic."""
    sample_covariance, (x, y) = statistics.paired_covariance, model.columns
    correlation, weights = model.compute_canonical_pairs(len(outputs["model_correlation"]))
    x_weights, y_weights = weights
    mean_squared_distance = sum(
        np.linalg.solve(model.covariance[view, view], sample_covariance[view, view]).trace()
        for view in (x, y)
    )
    log_ratios = compute_log_density_ratio(
        (x_weights * (sample_covariance[x, x] @ x_weights)).sum(axis=0),
        (x_weights * (sample_covariance[x, y] @ y_weights)).sum(axis=0),
        (y_weights * (sample_covariance[y, y] @ y_weights)).sum(axis=0),
        correlation,
    )
    log_density_at_mean = outputs["x/log_peak"] + outputs["y/log_peak"]
    mean_log_density = log_density_at_mean - mean_squared_distance / 2 + log_ratios.sum()
    return statistics.n_paired * float(mean_log_density)


def _compute_noise_covariances(
    statistics: JointStatistics, model: JointGaussian, outputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return Ψ of each view that has fewer features than samples."""
    noise_covariances = {}
    for view, name in enumerate(VIEW_NAMES):
        scale, loadings = statistics.data.views[name].scale, outputs[f"{name}/factor_loadings"]
        if len(scale) < statistics.n_paired:
            dual_basis = statistics.axes[view].dual_basis * scale[:, None]
            covariance = dual_basis @ model.get_view_covariance(view) @ dual_basis.T
            noise_covariances[f"{name}/noise_covariance"] = covariance - loadings @ loadings.T
    return noise_covariances
