"""Dependency-seeking clustering with a mixture model (Klami 2008, section 5.5)."""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PerView,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.clustering._examples import make_shared_clusters
from daskdep.methods.clustering._mixture_estimation import (
    Algorithm,
    CovarianceType,
    EmState,
    compute_point_estimate,
    has_converged,
    take_em_step,
)
from daskdep.methods.clustering._mixture_outputs import (
    MIXTURE_OUTPUTS,
    collect_mixture_notes,
    compute_log_jacobian,
    make_mixture_outputs,
    predict_clusters,
    transform_mixture,
)
from daskdep.methods.clustering._mixture_search import MixtureCandidate, MixtureSearch
from daskdep.methods.clustering._preparation import (
    MAX_AUTO_CLUSTERS,
    AugmentedBlocks,
    PreparedViews,
    estimate_mixture_memory,
    prepare_views,
    sum_over_batches,
)
from daskdep.stats.design_inputs import DESIGN_INPUTS, get_main_feature_counts
from daskdep.views import AlignedViews, ViewSpec
from daskdep_workers.kernels.clustering.view_mixture import ViewMixture
from daskdep_workers.patterns import IterationResult, run_iterations

MIN_RETAINED_DEPENDENCE = 0.8
"""A note is added if Co-EM retains a smaller fraction of its initial dependence."""

OUTPUTS = MIXTURE_OUTPUTS | {
    "bound": Output(("count",), "Evidence lower bound per sample, by number of clusters"),
    "dependency": Output(("count",), "Captured mutual information in nats, by number of clusters"),
}


def _make_example(rng: np.random.Generator) -> Example:
    return Example(make_shared_clusters(rng), {"n_clusters": 3, "n_restarts": 1})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_subclusters = expand_per_view(
        "n_subclusters", parameters.n_subclusters or 0, get_main_feature_counts(inputs)
    )
    n_components = max(parameters.n_clusters or parameters.max_clusters, *n_subclusters.values())
    return estimate_mixture_memory(
        inputs,
        min(n_components, inputs.n_samples),
        shares_covariance=parameters.covariance == "shared",
    )


@method(
    inputs=(ViewSpec("views", is_variadic=True), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=transform_mixture,
)
def dependency_clustering(
    inputs: AlignedViews,
    *,
    n_clusters: PositiveInt | None = None,
    covariance: CovarianceType = "shared",
    algorithm: Algorithm = "variational",
    n_subclusters: PerView[PositiveInt] | None = None,
    max_clusters: PositiveInt = MAX_AUTO_CLUSTERS,
    n_pcs: PerView[PositiveInt] | None = None,
    n_restarts: PositiveInt = 4,
    max_iter: PositiveInt = 300,
    tol: NonNegativeFloat = 1e-5,
) -> Fit:
    """Find clusters that two or more views share, ignoring view-specific structure.

    The model is a Gaussian mixture in which the views are independent within each cluster, so only
    the clusters can explain their dependence (Klami 2008, section 5.5). The clusters are selected
    by variational Bayes on a subsample, and then fitted to all samples with one pass per iteration.

    Parameters
    ----------
    covariates
        Variables whose effects do not count toward an automatic `n_clusters`.
    groups
        Labels of dependent samples, such as donors. An automatic `n_clusters` allows for them.
    n_clusters
        The number of clusters. By default, the one with the highest evidence lower bound (ELBO)
        among those that increase the captured dependence. With time, groups or covariates, a
        permutation test bounds it.
    covariance
        Whether each view has one covariance matrix, or one per cluster or subcluster.
    algorithm
        The algorithm of the final fit: variational Bayes, maximum-likelihood EM, or "co-em", which
        fits each view to the responsibilities computed from the other views.
    n_subclusters
        For multimodal clusters: the total number of Gaussian components of a view, of which every
        cluster is a mixture. One value, or one per view.
    max_clusters
        The maximum number of clusters if `n_clusters` is not given.
    n_pcs
        The number of principal components to model: one value, or one per view. By default a view
        is reduced only if it has over 256 features or fewer than five samples per feature.
    n_restarts
        The number of additional initializations at the selected number of clusters.
    max_iter
        The maximum number of iterations of the final fit.
    tol
        The convergence threshold on the change of the objective, in nats per sample.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> group = rng.integers(3, size=300)
    >>> x, y = (np.c_[6 * group, 30 * rng.integers(2, size=300)] for _ in range(2))
    >>> result = daskdep.dependency_clustering(rng.normal(x), rng.normal(y))
    >>> int(result["n_clusters"]), len(set(zip(group, result["labels"].values)))
    (3, 3)
    """
    subcluster_counts = _expand_subcluster_counts(inputs, n_subclusters, n_clusters)
    feature_counts = get_main_feature_counts(inputs)
    pc_counts = expand_per_view("n_pcs", n_pcs, feature_counts) if n_pcs is not None else {}
    prepared = prepare_views(inputs, pc_counts)
    data, subsample = prepared.data, prepared.subsample
    prepared.check_cluster_counts(
        n_clusters=n_clusters or 1, n_subclusters=max(subcluster_counts or [1])
    )

    test = None if n_clusters else prepared.run_conditional_test(max_clusters)
    search = MixtureSearch(
        subsample, data.options.seed, test, covariance == "shared", subcluster_counts
    )
    cluster_count = search.select_cluster_count(n_clusters, max_clusters, n_restarts)
    selected = search.candidates[cluster_count]

    run = _run_em(subsample.augmented_blocks, selected.state, algorithm, max_iter, tol)
    if prepared.needs_full_passes:
        run = _run_em(prepared.persist_augmented_blocks(), run.state, algorithm, max_iter, tol)
    mixture = compute_point_estimate(run.state.statistics, algorithm)

    parameters, _ = make_mixture_outputs(prepared, mixture)
    outputs = {
        **parameters,
        **predict_clusters(data, parameters, has_subclusters=subcluster_counts is not None),
        **_make_objective_outputs(prepared, run, search.candidates),
    }
    notes = prepared.notes + collect_mixture_notes(
        parameters["proportion"], data.n_samples, run.converged
    )
    if test:
        notes += [*prepared.design.scheme.notes, *test.notes, *search.report_cluster_limit()]
    if n_clusters is None and cluster_count == max_clusters:
        notes.append(f"The search reached max_clusters={max_clusters}. There may be more clusters.")
    if algorithm == "co-em" and _has_lost_dependence(prepared, mixture, selected):
        notes.append('Co-EM merged clusters that overlap within a view. Try algorithm="em".')
    coords = {"cluster": np.arange(cluster_count), "count": np.array(sorted(search.candidates))}
    return Fit(
        prepared.data_with_design_inputs, outputs, {"n_clusters": cluster_count}, notes, coords
    )


def _expand_subcluster_counts(
    inputs: AlignedViews, n_subclusters: PerView[int] | None, n_clusters: int | None
) -> list[int] | None:
    if n_subclusters is None:
        return None
    feature_counts = get_main_feature_counts(inputs)
    counts = list(expand_per_view("n_subclusters", n_subclusters, feature_counts).values())
    if min(counts) < (n_clusters or 2):
        raise InputError(
            "n_subclusters is the total number of components of all clusters, so it must be at "
            f"least {n_clusters or 2}; got {min(counts)}."
        )
    return counts


def _run_em(
    blocks: AugmentedBlocks, start: EmState, algorithm: Algorithm, max_iter: int, tol: float
) -> IterationResult[EmState]:
    return run_iterations(
        partial(take_em_step, blocks, algorithm),
        EmState(start.statistics),
        name="dependency_clustering",
        max_iter=max_iter,
        objective=attrgetter("objective"),
        until=partial(has_converged, tol),
    )


def _make_objective_outputs(
    prepared: PreparedViews, run: IterationResult[EmState], candidates: dict[int, MixtureCandidate]
) -> dict[str, object]:
    """Return the objective of the final fit and the criteria of the search, in input units."""
    log_jacobian, subsample_size = compute_log_jacobian(prepared), len(prepared.subsample)
    ordered = [candidates[count] for count in sorted(candidates)]
    bounds = np.array([candidate.state.objective for candidate in ordered]) / subsample_size
    return {
        "objective": np.array(run.trace) + log_jacobian,
        "converged": run.converged,
        "bound": bounds + log_jacobian / prepared.data.n_samples,
        "dependency": np.array([candidate.dependence for candidate in ordered]) / subsample_size,
    }


def _has_lost_dependence(
    prepared: PreparedViews, mixture: ViewMixture, start: MixtureCandidate
) -> bool:
    dependence = sum_over_batches(prepared.subsample.augmented_blocks, mixture.compute_dependence)
    return dependence < MIN_RETAINED_DEPENDENCE * start.dependence
