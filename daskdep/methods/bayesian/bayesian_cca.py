"""Bayesian CCA by Gibbs sampling (Klami 2008, section 5.4)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PositiveInt,
    method,
)
from daskdep.contract.examples import make_correlated_views
from daskdep.methods.bayesian._chains import (
    MIN_THINNED_DRAWS,
    SamplingResult,
    SamplingSchedule,
    choose_max_sweeps,
    sample_until_converged,
)
from daskdep.methods.bayesian._draws import ChainDraws
from daskdep.methods.bayesian._gaussian import (
    MAX_DEFAULT_COMPONENTS,
    MODEL_OUTPUTS,
    JointGaussian,
    Probability,
    compute_model_outputs,
    resolve_component_count,
)
from daskdep.methods.bayesian._models import MAX_THRESHOLD, build_model
from daskdep.methods.bayesian._posterior import (
    DrawCount,
    align_weight_draws,
    compute_count_probabilities,
    compute_interval_outputs,
)
from daskdep.methods.bayesian._scores import (
    compute_sample_outputs,
    predict_views,
    transform_samples,
)
from daskdep.methods.bayesian._shared_count import P_VALUE_OUTPUT, run_shared_component_test
from daskdep.methods.bayesian._statistics import (
    VIEW_NAMES,
    compute_rank_bound,
    compute_statistics,
    count_features,
    estimate_statistics_memory,
)
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.permutation_threshold import SharedComponentTest
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.seeding import make_generator

type _IntervalFunction = Callable[[str, np.ndarray], dict[str, np.ndarray]]

MAX_WEIGHT_VALUES = 2**22
MIN_WEIGHT_DRAWS = 100
"""The draws of the weights are thinned to `MAX_WEIGHT_VALUES` values, but not below this count."""

_BY_FEATURE = FEATURES, "component"
OUTPUTS = MODEL_OUTPUTS | {
    "posterior/correlation": Output(("chain", "draw", "component"), "Canonical correlation"),
    "posterior/n_shared": Output(("chain", "draw"), "Number of shared components"),
    "correlation": Output(("component",), "Posterior mean of the canonical correlation"),
    "correlation_lower": Output(("component",), "Lower credible bound of the correlation"),
    "correlation_upper": Output(("component",), "Upper credible bound of the correlation"),
    "n_shared": Output((), "Posterior mode of the number of shared components"),
    "n_shared_probability": Output(("count",), "Posterior of the number of shared components"),
    "p_value": P_VALUE_OUTPUT,
    "threshold": Output((), "Correlation that a shared component must exceed"),
    "r_hat": Output(("component",), "Rank-normalized split R-hat of the correlation"),
    "ess": Output(("component",), "Bulk effective sample size of the correlation"),
    "converged": Output((), "Whether `r_hat` and `ess` meet the convergence criteria"),
    "{view}/weight_draws": Output(
        ("chain", "weight_draw", *_BY_FEATURE), "Draw of the weight, aligned in order and sign"
    ),
    "{view}/weights_lower": Output(_BY_FEATURE, "Lower credible bound of the weight"),
    "{view}/weights_upper": Output(_BY_FEATURE, "Upper credible bound of the weight"),
}


def _make_example(rng: np.random.Generator) -> Example:
    x, y = make_correlated_views(rng)
    parameters = {"n_components": 2, "n_chains": 2, "n_warmup": 20, "n_draws": 40, "max_iter": 60}
    return Example({"x": x, "y": y}, parameters)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    statistics, n_chains = estimate_statistics_memory(inputs), parameters.n_chains
    n_components = min(
        parameters.n_components or MAX_DEFAULT_COMPONENTS,
        *(inputs.feature_counts[name] for name in VIEW_NAMES),
    )
    weight_values = max(MAX_WEIGHT_VALUES, MIN_WEIGHT_DRAWS * n_components * count_features(inputs))
    correlation_values = n_chains * 2 * max(parameters.n_draws, MIN_THINNED_DRAWS) * n_components
    matrix_values = compute_rank_bound(inputs) ** 2
    driver_values = 6 * weight_values + 8 * correlation_values + 4 * n_chains * matrix_values
    return MemoryEstimate(
        statistics.driver + 8 * driver_values,
        max(statistics.task, 8 * 8 * matrix_values),
        "Use fewer features, or a smaller n_chains or n_draws",
    )


@method(
    inputs=(*(ViewSpec(name, allows_missing_samples=True) for name in VIEW_NAMES), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=transform_samples,
    predict=predict_views,
)
def bayesian_cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    n_chains: PositiveInt = 4,
    n_draws: DrawCount = 500,
    n_warmup: NonNegativeInt = 150,
    max_iter: PositiveInt | None = None,
    noise: Literal["auto", "full", "low_rank"] = "auto",
    n_factors: PositiveInt | None = None,
    interval: Probability = 0.9,
    scores: bool = True,
) -> Fit:
    """Bayesian CCA: the number of shared components, and credible intervals for each.

    Each view is N(μ + Wz, Ψ), and an automatic relevance determination (ARD) prior shrinks the
    unsupported columns of W to zero (Klami 2008, section 5.4). The data are read once, and the cost
    of a Gibbs sweep does not depend on the number of samples. With ``join="outer"``, samples that
    lack one view are used too. A component counts as shared only if it passes a permutation test
    that allows for time, groups and covariates.

    Parameters
    ----------
    covariates
        Variables whose linear effects do not count as shared. The fit includes those effects.
    groups
        Labels of dependent samples, such as donors. `n_shared` and the posterior allow for them.
    n_components
        The maximum number of components, at most the smaller rank. By default that rank, up to 10.
    n_chains
        The number of chains, which run in parallel.
    n_draws
        The minimum number of draws per chain. Until the chains converge, they are doubled in length
        and thinned.
    n_warmup
        The number of sweeps before the first draw.
    max_iter
        The total number of sweeps beyond which a chain is not extended. By default up to 16,000,
        and fewer for few samples or many features.
    noise
        "full" gives each view an inverse-Wishart Ψ. "low_rank" gives it view-specific factors and
        isotropic noise (Klami, Virtanen and Kaski 2013). "auto" selects "low_rank" if there are too
        few samples for a full covariance to fit better.
    n_factors
        For low-rank noise, the maximum number of shared and view-specific factors together. By
        default estimated from the eigenvalues of the views, up to 42.
    interval
        The probability of the credible intervals, and of the prediction intervals of `predict`.
    scores
        Whether to compute each sample's scores, z and log density, which takes a second pass.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.normal(size=(2, 1000, 2))
    >>> y[:, 0] += x[:, 1]
    >>> result = daskdep.bayesian_cca(x, y)
    >>> int(result["n_shared"]), bool(result["converged"])
    (1, True)
    """
    statistics = compute_statistics(inputs)
    data = statistics.data
    n_components, notes = resolve_component_count(n_components, statistics.ranks)
    weight_stride = _choose_weight_stride(data, n_components, n_chains, n_draws)
    with select_blas_threads(sum(statistics.ranks)):  # Up to twice n_samples, for wide views.
        model = build_model(statistics, n_components, noise, n_factors)
        test = run_shared_component_test(statistics, n_components)
        threshold = max(model.threshold, min(test.threshold, MAX_THRESHOLD))
        posterior = sample_until_converged(
            model.sampler,
            SamplingSchedule(n_components, range(-n_warmup, n_draws), weight_stride=weight_stride),
            n_chains=n_chains,
            max_sweeps=max_iter or choose_max_sweeps(model.sampler.sweep_seconds, data.n_samples),
            threshold=threshold,
            seed=data.options.seed,
        )
        predictive = model.compute_predictive(posterior.chains)
        compute_intervals = partial(
            compute_interval_outputs,
            probability=interval,
            variance_inflation=model.variance_inflation,
        )
        outputs = compute_model_outputs(data, predictive, n_components)
        outputs |= _summarize_correlations(posterior, compute_intervals)
        outputs |= _summarize_counts(posterior, test, threshold, statistics.is_test_conditional)
        outputs |= _summarize_weights(data, predictive, posterior.chains, compute_intervals)
    values = {**outputs, **(compute_sample_outputs(data, outputs) if scores else {})}
    chosen = {"n_components": n_components, "n_sweeps": posterior.n_sweeps, **model.chosen}
    notes += [*statistics.scheme.notes, *test.notes]
    notes += _collect_warnings(posterior, int(outputs["n_shared"]), threshold, statistics.ranks)
    return Fit(
        statistics.data_with_design_inputs,
        values,
        chosen,
        notes,
        _make_coordinates(posterior, weight_stride),
    )


def _choose_weight_stride(
    data: BlockDataset, n_components: int, n_chains: int, n_draws: int
) -> int:
    values_per_draw = n_components * sum(view.feature_count for view in data.views.values())
    max_weight_draws = max(MAX_WEIGHT_VALUES // values_per_draw, MIN_WEIGHT_DRAWS)
    return math.ceil(n_chains * max(n_draws, MIN_THINNED_DRAWS) / max_weight_draws)


def _summarize_correlations(
    posterior: SamplingResult, compute_intervals: _IntervalFunction
) -> dict[str, np.ndarray]:
    pooled_draws = np.concatenate(posterior.correlation)
    return compute_intervals("correlation", pooled_draws) | {
        "posterior/correlation": posterior.correlation,
        "correlation": pooled_draws.mean(axis=0),
        "r_hat": posterior.diagnostics.r_hat,
        "ess": posterior.diagnostics.ess,
        "converged": np.asarray(posterior.converged),
    }


def _summarize_counts(
    posterior: SamplingResult, test: SharedComponentTest, threshold: float, is_conditional: bool
) -> dict[str, np.ndarray]:
    """Count each draw's correlations above `threshold`, and cap a mode that `test` rejects.

    The draws describe the data as given, so a conditional test alone determines the count. Their
    Gaussian model can miss dependence between heavy-tailed views that `test` finds.
    """
    shared_counts = (posterior.correlation > threshold).sum(axis=2)
    if is_conditional:
        shared_counts = np.full_like(shared_counts, test.shared_count)
    elif np.bincount(shared_counts.ravel()).argmax() > test.shared_count:
        shared_counts = np.minimum(shared_counts, test.shared_count)
    if test.has_heavy_tails:
        shared_counts = np.maximum(shared_counts, min(test.shared_count, 1))
    probabilities = compute_count_probabilities(shared_counts, len(test.p_values))
    return {
        "posterior/n_shared": shared_counts,
        "n_shared": np.asarray(probabilities.argmax()),
        "n_shared_probability": probabilities,
        "p_value": test.p_values,
        "threshold": np.asarray(threshold),
    }


def _summarize_weights(
    data: BlockDataset,
    predictive: JointGaussian,
    chains: list[ChainDraws],
    compute_intervals: _IntervalFunction,
) -> dict[str, np.ndarray]:
    outputs = {}
    aligned = align_weight_draws(predictive, chains, make_generator(data.options.seed, "outside"))
    for name, draws in zip(VIEW_NAMES, aligned, strict=True):
        draws /= data.views[name].scale[:, None]
        outputs[f"{name}/weight_draws"] = draws
        pooled_draws = draws.reshape(-1, *draws.shape[2:])
        outputs |= compute_intervals(f"{name}/weights", pooled_draws)
    return outputs


def _collect_warnings(
    posterior: SamplingResult, n_shared: int, threshold: float, ranks: tuple[int, int]
) -> list[str]:
    notes, n_components = [], posterior.correlation.shape[2]
    if not posterior.converged:
        notes.append(
            f"The chains have not converged in {posterior.n_sweeps:,} sweeps: the maximum r_hat is "
            f"{posterior.diagnostics.r_hat.max():.3f} and the minimum ess is "
            f"{posterior.diagnostics.ess.min():.0f}. Increase max_iter."
        )
    if (count := np.sum(posterior.correlation.min(axis=(0, 1)) > threshold)) > n_shared:
        notes.append(
            f"{count} correlations exceed the threshold, but n_shared={n_shared}. The others are "
            "explained by chance, a trend, the calendar, groups or covariates."
        )
    if n_shared == n_components < min(ranks):
        notes.append(
            f"All {n_components} components are shared. Increase n_components to test for more."
        )
    return notes


def _make_coordinates(posterior: SamplingResult, weight_stride: int) -> dict[str, np.ndarray]:
    n_chains, n_draws, n_components = posterior.correlation.shape
    return {
        "chain": np.arange(n_chains),
        "draw": np.arange(n_draws),
        "weight_draw": np.arange(0, n_draws, weight_stride),
        "count": np.arange(n_components + 1),
    }
