"""Group factor analysis by variational inference (Virtanen et al. 2012; Klami et al. 2015)."""

from collections.abc import Collection, Mapping
from itertools import repeat
from typing import Literal

import numpy as np

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.contract.memory import MemoryRequirement, count_pending_summaries
from daskdep.methods.bayesian._gaussian import Probability
from daskdep.methods.bayesian._gfa.batches import MAX_BATCH_ROWS
from daskdep.methods.bayesian._gfa.independence import separate_independent_views
from daskdep.methods.bayesian._gfa.inference import BoundOptimizer, FitState
from daskdep.methods.bayesian._gfa.initialization import (
    MAX_DEFAULT_COMPONENTS,
    compute_joint_loadings,
    initialize_view,
    make_constants,
)
from daskdep.methods.bayesian._gfa.outputs import OUTPUTS, make_model_outputs
from daskdep.methods.bayesian._gfa.problem import (
    choose_likelihoods,
    count_groups,
    count_subsample_rows,
    prepare_problem,
)
from daskdep.methods.bayesian._gfa.ridge import fit_ridge_outputs
from daskdep.methods.bayesian._gfa.samples import (
    FittedModel,
    compute_factors,
    predict_views,
    transform_samples,
)
from daskdep.methods.bayesian._gfa.sparsity import enable_sparsity, fit_gaussian_loadings
from daskdep.methods.bayesian._gfa.subspaces import OVERSAMPLING, find_principal_components
from daskdep.methods.bayesian._gfa.warmup import has_correlated_noise, run_warmup
from daskdep.stats.design_inputs import DESIGN_INPUTS, get_main_feature_counts
from daskdep.stats.folds import COVARIATES, list_main_views
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.bayesian.gfa_likelihoods import LOGISTIC_LIKELIHOODS, Likelihood
from daskdep_workers.patterns import IterationResult

VIEWS = ViewSpec("views", is_variadic=True, allows_missing_samples=True, allows_missing_values=True)


def _make_example(rng: np.random.Generator) -> Example:
    factors = rng.standard_normal((150, 3))
    views = {
        name: factors[:, active] @ rng.standard_normal((2, count))
        + rng.standard_normal((150, count))
        for name, count, active in (("a", 12, [0, 1]), ("b", 10, [0, 2]), ("c", 8, [0, 1]))
    }
    return Example(views, {"n_components": 4})


def _estimate_memory(
    inputs: AlignedViews, n_components: int | None, masked_views: Collection[str] = ()
) -> MemoryEstimate:
    """Each feature of `masked_views`, which are known only after the scan, has its own matrix."""
    counts = get_main_feature_counts(inputs)
    feature_count, masked_count = sum(counts.values()), sum(counts[name] for name in masked_views)
    factor_count = min(n_components or MAX_DEFAULT_COMPONENTS, inputs.max_rank)
    size = factor_count + count_groups(inputs.views) + inputs.feature_counts.get(COVARIATES, 0)
    model_bytes = 8 * feature_count * (size + OVERSAMPLING)
    statistics_bytes = model_bytes + 8 * (masked_count + 2 * len(counts)) * size**2
    batch_bytes = 8 * min(inputs.n_samples, MAX_BATCH_ROWS) * size**2 * bool(masked_count)
    # A block holds the design matrix, with a column for each group.
    batch_bytes += 4 * size * int(np.diff(inputs.block_offsets).max())
    subsample_bytes = 8 * feature_count * min(inputs.n_samples, count_subsample_rows(feature_count))
    return MemoryEstimate(
        driver=12 * model_bytes + 4 * statistics_bytes + 4 * subsample_bytes + batch_bytes,
        task=3 * model_bytes
        + (2 + count_pending_summaries(inputs) / 2) * statistics_bytes
        + 2 * batch_bytes,
        advice="Use fewer features, groups or n_components",
    )


@method(
    inputs=(VIEWS, *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=lambda inputs, parameters: _estimate_memory(inputs, parameters.n_components),
    transform=transform_samples,
    predict=predict_views,
    option_defaults={"join": "outer", "missing": "pairwise"},
)
def gfa(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    likelihood: PerView[Likelihood | Literal["auto"]] = "auto",
    interval: Probability = 0.9,
    scores: bool = True,
    max_iter: PositiveInt = 200,
    tol: PositiveFloat = 1e-5,
) -> Fit:
    """Group factor analysis: sparse factors, each shared by any subset of the views.

    Each view is a linear function of z ~ N(0, I) with noise by feature. The loadings have a
    spike-and-slab prior that is fitted for each view and factor, and that switches a factor off in
    the views that do not need it (Klami et al. 2015; Argelaguet et al. 2018). Missing values and
    missing views are integrated out, and `predict` imputes them with intervals.

    Parameters
    ----------
    covariates
        Variables whose linear effects are fitted with the factors, so that no factor holds them.
    groups
        Labels of batches or donors. Each has its own intercepts, so factors vary within groups.
    n_components
        The maximum number of factors. By default 15, or up to 50 if the spectrum has a later gap.
    likelihood
        One for all views, or one per view. "auto" is "bernoulli" for 0 and 1, "negative_binomial"
        for counts, and else "gaussian". Above 2²⁴ values, a binary view is "gaussian" and counts
        are "log1p_gaussian", which keeps sparse views sparse. So are counts with means above 20.
    interval
        The coverage probability of the prediction intervals of `predict`.
    scores
        Whether to return each sample's factors, which takes another pass.
    max_iter
        The maximum number of iterations after the warm-up.
    tol
        The increase of the bound per iteration and observed value at which the fit stops.

    Examples
    --------
    >>> import daskdep
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> z = rng.normal(size=(200, 2))
    >>> a = rng.normal(z @ rng.normal(size=(2, 30)))
    >>> b = rng.normal(z[:, :1] @ rng.normal(size=(1, 20)))
    >>> b[:50] = np.nan
    >>> result = daskdep.gfa({"a": a, "b": b})
    >>> result["a/active"].values, result["b/active"].values, result["factors"].shape
    (array([ True,  True]), array([ True, False]), (200, 2))
    """
    inputs = inputs.keep_sparse()
    data = inputs.scan()
    names = list_main_views(data.views)
    likelihoods = choose_likelihoods(data, expand_per_view("likelihood", likelihood, names))
    batches, subsample, regressions, builder = prepare_problem(data, likelihoods)
    group_count = count_groups(data.views)

    rank = min(n_components or MAX_DEFAULT_COMPONENTS, inputs.max_rank)
    components = find_principal_components(batches, regressions, rank, data.options.seed)
    loadings = compute_joint_loadings(components, regressions, n_components)
    max_count = len(loadings[0])
    _require_memory(inputs, data, likelihoods, max_count)
    views = list(map(initialize_view, regressions, loadings, repeat(group_count)))
    constants = [make_constants(regression, group_count) for regression in regressions]

    optimizer = BoundOptimizer(batches, constants, tol)
    state = run_warmup(optimizer, views, subsample, group_count)
    state, notes = separate_independent_views(state, components, data, builder)
    state = enable_sparsity(optimizer, fit_gaussian_loadings(optimizer, state))
    result = optimizer.maximize_bound(state, max_iter)

    values = make_model_outputs(data, result.state, constants, group_count)
    values |= {"elbo": np.array(result.trace), "converged": np.asarray(result.converged)}
    if is_correlated := has_correlated_noise(state):
        values |= fit_ridge_outputs(batches, components, names, max_count)
    if scores:
        values |= compute_factors(data, FittedModel.from_outputs(values, data.views, likelihoods))
    chosen = {
        "n_components": result.state.factor_count,
        "max_components": max_count,
        "likelihood": likelihoods,
        "correlated_noise": is_correlated,
    }
    return Fit(data, values, chosen, notes + _make_notes(result, max_count))


def _require_memory(
    inputs: AlignedViews, data: BlockDataset, likelihoods: Mapping[str, Likelihood], max_count: int
) -> None:
    masked_views = [
        name
        for name, likelihood in likelihoods.items()
        if name in data.incomplete_views or likelihood in LOGISTIC_LIKELIHOODS
    ]
    estimate = _estimate_memory(inputs, max_count, masked_views)
    MemoryRequirement.from_estimate("gfa", inputs, estimate).require_fit()


def _make_notes(result: IterationResult[FitState], max_count: int) -> list[str]:
    notes = []
    if result.state.factor_count == max_count:
        notes.append(f"All {max_count} factors are active. A larger n_components may find more.")
    if not result.converged:
        notes.append(f"The bound did not converge in max_iter={result.n_iter} iterations.")
    return notes
