"""Clustering with pairwise constraints (Klami 2008, section 6.3.2)."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.methods.clustering._constrained_mixture import (
    ConstrainedMixture,
    ConstrainedSearch,
    ConstrainedState,
    has_state_converged,
)
from daskdep.methods.clustering._constraints import SamplePairs, parse_constraints
from daskdep.methods.clustering._examples import make_shared_clusters
from daskdep.methods.clustering._mixture_estimation import (
    CovarianceType,
    EmState,
    compute_point_estimate,
)
from daskdep.methods.clustering._mixture_outputs import (
    MIXTURE_OUTPUTS,
    FixedLabels,
    collect_mixture_notes,
    compute_log_jacobian,
    make_mixture_outputs,
    predict_clusters,
    transform_mixture,
)
from daskdep.methods.clustering._preparation import (
    MAX_AUTO_CLUSTERS,
    estimate_mixture_memory,
    prepare_views,
)
from daskdep.views import AlignedViews, ViewSpec
from daskdep_workers.kernels.clustering.pair_constraints import HARD_CONSTRAINT_WEIGHT
from daskdep_workers.patterns import run_iterations

MAX_PER_CLUSTER_COVARIANCE_FEATURES = 64
"""With more features, `covariance="auto"` is shared."""
MAX_TIED_FRACTION = 0.25
"""A feature is discrete if a larger fraction of the samples has the same value."""

OUTPUTS = MIXTURE_OUTPUTS | {
    "must_link_broken": Output(("must_link",), "Whether the pair is violated", optional=True),
    "cannot_link_broken": Output(("cannot_link",), "Whether the pair is violated", optional=True),
}


def _make_example(rng: np.random.Generator) -> Example:
    pairs = {"must_link": [[0, 3], [3, 6], [1, 4]], "cannot_link": [[0, 1], [1, 2]]}
    views = {"x": make_shared_clusters(rng)["x"]}
    return Example(views, {"n_clusters": 3, "n_restarts": 2, **pairs})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_clusters = min(parameters.n_clusters or MAX_AUTO_CLUSTERS, inputs.n_samples)
    feature_count = inputs.feature_counts["x"]
    shares_covariance = parameters.covariance == "shared" or (
        parameters.covariance == "auto" and feature_count > MAX_PER_CLUSTER_COVARIANCE_FEATURES
    )
    estimate = estimate_mixture_memory(inputs, n_clusters, shares_covariance=shares_covariance)
    edge_count = 2 * (len(parameters.must_link or []) + len(parameters.cannot_link or []))
    point_size = 2 * min(edge_count, inputs.n_samples) * (feature_count + 2 * n_clusters)
    nbytes = 8 * (edge_count * n_clusters + point_size)
    return estimate._replace(driver=estimate.driver + nbytes, task=estimate.task + nbytes)


@method(
    inputs=(ViewSpec("x"),),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=transform_mixture,
    keeps_order=True,
)
def constrained_clustering(
    inputs: AlignedViews,
    *,
    must_link: SamplePairs | None = None,
    cannot_link: SamplePairs | None = None,
    n_clusters: PositiveInt | None = None,
    weight: Annotated[PositiveFloat, Field(le=HARD_CONSTRAINT_WEIGHT / 1000)] | None = None,
    covariance: CovarianceType | Literal["auto"] = "auto",
    n_restarts: PositiveInt = 6,
    max_iter: PositiveInt = 300,
    tol: NonNegativeFloat = 1e-5,
) -> Fit:
    """Find clusters that satisfy must-link and cannot-link constraints on pairs of samples.

    The model is a Gaussian mixture, fitted by variational Bayes, in which the constrained samples
    are assigned jointly (Klami 2008, section 6.3.2). Its covariance acts as a learned metric, which
    generalizes the constraints to the other samples.

    Parameters
    ----------
    must_link
        Pairs of samples that belong to the same cluster, as sample labels. Integers are row indices
        unless the labels of x are numeric.
    cannot_link
        Pairs of samples that belong to different clusters.
    n_clusters
        The number of clusters. By default, the one with the highest evidence lower bound (ELBO)
        among the fits that predict the constraints best and whose clusters are separated by
        cannot-links or by a density minimum.
    weight
        The penalty for violating a constraint, in nats; about log 9 if 90% of the pairs are
        correct. By default the constraints are hard.
    covariance
        Whether there is one covariance matrix or one per cluster. "auto" selects by the same
        criteria as `n_clusters`, but is "shared" with over 64 features or a discrete feature.
    n_restarts
        The number of k-means initializations, alternately on a projection that is fitted to the
        constraints and on the features.
    max_iter
        The maximum number of iterations of the final fit.
    tol
        The convergence threshold on the change of the objective, in nats per sample.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_iris
    >>> flowers = load_iris().data
    >>> pairs = {"must_link": [(50, 83), (100, 133)], "cannot_link": [(83, 133)]}
    >>> labels = daskdep.constrained_clustering(flowers, n_clusters=3, **pairs)["labels"].values
    >>> bool(labels[50] == labels[83] != labels[133] == labels[100])
    True
    """
    prepared = prepare_views(inputs)
    data, subsample = prepared.data, prepared.subsample
    prepared.check_cluster_counts(n_clusters=n_clusters or 1)
    constraints = parse_constraints(data, must_link, cannot_link, weight)
    notes = prepared.notes + constraints.check_contradictions()
    if covariance == "auto" and (
        inputs.feature_counts["x"] > MAX_PER_CLUSTER_COVARIANCE_FEATURES
        or _has_discrete_feature(subsample.preprocessed_views[0])
    ):
        covariance = "shared"

    model = ConstrainedMixture.from_subsample(prepared, constraints)
    search = ConstrainedSearch(subsample, model, covariance, data.options.seed)
    selected = search.select_fit(n_clusters, n_restarts)
    node_labels = selected.node_labels
    if constraints.has_hard_violations(node_labels):
        node_labels = constraints.repair_labels(node_labels, selected.n_clusters)

    if prepared.needs_full_passes:
        blocks = prepared.persist_augmented_blocks(excluded_indices=constraints.sample_indices)
        model = replace(model, unconstrained_blocks=blocks)
    run = run_iterations(
        model.take_step,
        ConstrainedState(EmState(selected.em_state.statistics), node_labels),
        name="constrained_clustering",
        max_iter=max_iter,
        objective=attrgetter("em_state.objective"),
        until=partial(has_state_converged, tol),
    )
    mixture = compute_point_estimate(run.state.em_state.statistics, "variational")

    parameters, order = make_mixture_outputs(prepared, mixture)
    labels = np.argsort(order)[run.state.node_labels[constraints.nodes]]
    fixed_labels = FixedLabels(constraints.sample_indices, labels)
    must_violations, cannot_violations = constraints.find_violations(labels)
    outputs = {
        **parameters,
        **predict_clusters(data, parameters, fixed_labels=fixed_labels),
        "must_link_broken": must_violations if must_link else None,
        "cannot_link_broken": cannot_violations if cannot_link else None,
        "objective": np.array(run.trace) + compute_log_jacobian(prepared),
        "converged": run.converged,
    }
    notes += collect_mixture_notes(parameters["proportion"], data.n_samples, run.converged)
    chosen = {
        "n_clusters": selected.n_clusters,
        "covariance": "shared" if selected.shares_covariance else "per_cluster",
    }
    return Fit(data, outputs, chosen, notes, {"cluster": np.arange(selected.n_clusters)})


def _has_discrete_feature(x: np.ndarray) -> bool:
    """Detect a frequent value, onto which a cluster with its own covariance would collapse."""
    ordered, offset = np.sort(x, axis=0), max(int(MAX_TIED_FRACTION * len(x)), 1)
    return bool((ordered[offset:] == ordered[:-offset]).any())
