"""Associative clustering (Klami 2008, section 3.2.3)."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeFloat,
    NonNegativeInt,
    Output,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.clustering._cell_bootstrap import compute_cell_residuals, validate_cells
from daskdep.methods.clustering._examples import make_shared_clusters
from daskdep.methods.clustering._mixture_search import MixtureSearch
from daskdep.methods.clustering._preparation import (
    MAX_AUTO_CLUSTERS,
    PreparedViews,
    estimate_mixture_memory,
    order_clusters_by_size,
    prepare_views,
)
from daskdep.methods.clustering._voronoi import VoronoiEstimator, sum_over_views
from daskdep.stats.contingency_tests import compute_expected_counts, compute_log_bayes_factor
from daskdep.stats.design_inputs import DESIGN_INPUTS, get_main_feature_counts, select_main_views
from daskdep.stats.permutation_threshold import SharedComponentTest
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput, ViewSpec
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.clustering.voronoi_tables import ArrayPair, compute_table_and_sums
from daskdep_workers.kernels.contingency import compute_mutual_information
from daskdep_workers.kernels.memberships import find_nearest_centers
from daskdep_workers.patterns import map_tasks, run_replicates

FULL_DATA_MAX_ITER = 10
"""The maximum number of L-BFGS steps on all samples, after the fit to the subsample."""

CELL_DIMS = "x_cluster", "y_cluster"
OUTPUTS = {
    "{view}/labels": Output(("sample",), "Index of the nearest prototype"),
    "{view}/prototypes": Output(
        ("cluster", FEATURES), "Voronoi prototype", constant="mean", has_input_units=True
    ),
    "{view}/centre": Output(
        ("cluster", FEATURES), "Cluster mean", constant="mean", has_input_units=True
    ),
    "contingency": Output(CELL_DIMS, "Number of samples"),
    "expected": Output(CELL_DIMS, "Expected number of samples under independence"),
    "residual": Output(CELL_DIMS, "Deviation from independence given the design, as a z-score"),
    "surprise": Output(
        CELL_DIMS, "1 if significantly above the expected count, -1 if below, else 0", optional=True
    ),
    "stability": Output(
        CELL_DIMS, "Fraction of refits whose out-of-bag residual has the same sign", optional=True
    ),
    "overlap": Output(CELL_DIMS, "Mean Jaccard index with the cell of a refit", optional=True),
    "log_bayes_factor": Output((), "Log Bayes factor of the table, dependent against independent"),
    "heldout_log_bayes_factor": Output((), "Mean out-of-bag log Bayes factor", optional=True),
    "mutual_information": Output((), "Mutual information between the partitions, in nats"),
    "converged": Output((), "Whether the gain of the smoothed Bayes factor fell below tol"),
}


class _Partitions(NamedTuple):
    """Both partitions in preprocessed units, with clusters sorted by decreasing size."""

    prototypes: list[np.ndarray]
    centers: list[np.ndarray]
    """NaN for an empty cluster."""
    table: np.ndarray


def _make_example(rng: np.random.Generator) -> Example:
    return Example(make_shared_clusters(rng), {"n_clusters": 3, "n_restarts": 1, "n_bootstrap": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    counts = expand_per_view(
        "n_clusters", parameters.n_clusters or MAX_AUTO_CLUSTERS, get_main_feature_counts(inputs)
    )
    n_clusters = min(max(counts.values()), inputs.n_samples)
    estimate = estimate_mixture_memory(inputs, n_clusters)
    lbfgs_bytes = 8 * 30 * n_clusters * sum(inputs.feature_counts.values())
    return estimate._replace(driver=estimate.driver + lbfgs_bytes, task=estimate.task + lbfgs_bytes)


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    prototypes = {
        name: (fitted[f"{name}/prototypes"] - view.mean) / view.scale
        for name, view in select_main_views(data).views.items()
    }
    return Fit(data, _predict_labels(data, prototypes))


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
def associative_clustering(
    inputs: AlignedViews,
    *,
    n_clusters: PerView[PositiveInt] | None = None,
    prior: PositiveFloat = 1.0,
    ridge: NonNegativeFloat = 10.0,
    n_bootstrap: NonNegativeInt = 20,
    n_restarts: PositiveInt = 2,
    max_iter: PositiveInt = 200,
    tol: NonNegativeFloat = 1e-5,
) -> Fit:
    """Find Voronoi partitions of x and of y that are maximally dependent.

    The objective is the Bayes factor Π Γ(n_ij + prior) / Π Γ(n_i· + prior) Π Γ(n_·j + prior) of
    their contingency table, with smoothed counts (Klami 2008, equation 3.6). A sample's cluster in
    a view depends only on that view.

    Parameters
    ----------
    covariates
        Variables that the tests of the cells and an automatic `n_clusters` condition on.
    groups
        Labels of dependent samples, such as donors, which the tests and resamples allow for.
    n_clusters
        The number of clusters: one value, or one per view. By default, the number that
        `dependency_clustering` selects, and at least 2.
    prior
        The Dirichlet pseudocount of each cell of the table.
    ridge
        The L2 penalty on the displacement of the prototypes from their initialization.
    n_bootstrap
        The number of bootstrap refits, which test the cells on out-of-bag samples.
    n_restarts
        The number of pairs of initializations from linear and nonlinear canonical variates, in
        addition to the one from the mixture model.
    max_iter
        The maximum number of L-BFGS steps per initialization.
    tol
        The convergence threshold on the gain per step, in nats per sample.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> group = rng.permutation(np.repeat([0, 1], [120, 80]))
    >>> x, y = (np.c_[9 * group, 30 * rng.integers(2, size=200)] for _ in range(2))
    >>> result = daskdep.associative_clustering(rng.normal(x), rng.normal(y), n_bootstrap=5)
    >>> result["contingency"].values.tolist(), result["surprise"].values.tolist()
    ([[120, 0], [0, 80]], [[1, -1], [-1, 1]])
    """
    prepared = prepare_views(inputs)
    data, subsample = prepared.data, prepared.subsample
    test = prepared.run_conditional_test(MAX_AUTO_CLUSTERS)
    counts, initial_labels = _initialize_from_mixture(prepared, n_clusters, test)

    estimator = VoronoiEstimator(list(prepared.whitenings.values()), counts, prior, ridge, tol)
    fit_from_labels = partial(estimator.fit_from_labels, subsample, max_iter)
    fit_from_variates = partial(estimator.fit_from_variates, subsample, max_iter)
    fits = map_tasks(fit_from_labels, [initial_labels], name="start")
    fits += run_replicates(fit_from_variates, n_restarts, name="restarts", seed=data.options.seed)
    fit = estimator.select_best_fit(subsample, fits)

    blocks = BlockCollection.from_block(subsample.rows)
    if prepared.needs_full_passes:
        blocks, step_count = data.persist().blocks, min(max_iter, FULL_DATA_MAX_ITER)
        fit = fit.loss.minimize(blocks, data.n_samples, step_count, tol, warm_start=fit.run.state)
    partitions = _summarize_partitions(blocks, fit.prototypes)

    residuals = compute_cell_residuals(prepared, partitions.prototypes, partitions.table)
    outputs = _make_partition_outputs(data, partitions, prior)
    outputs |= {"residual": residuals, "converged": fit.run.converged}
    notes = prepared.notes + _report_empty_clusters(data, partitions)
    notes += [*prepared.design.scheme.notes, *(test.notes if test else ())]
    if n_bootstrap:
        validation = validate_cells(
            prepared, estimator, partitions.prototypes, residuals, n_bootstrap
        )
        outputs |= validation._asdict()
        if test and not test.shared_count:  # Cells are tested only if the views are dependent.
            outputs["surprise"] = np.zeros_like(validation.surprise)
            notes.append("The views show no dependence beyond time, groups and covariates.")
        elif validation.heldout_log_bayes_factor < 0:
            notes.append("The partitions show no dependence on held-out samples.")

    outputs.update(_predict_labels(data, dict(zip(data.views, partitions.prototypes, strict=True))))
    coords = {dim: np.arange(count) for dim, count in zip(CELL_DIMS, counts, strict=True)}
    chosen = {"n_clusters": counts, "bandwidth": fit.loss.bandwidths}
    return Fit(prepared.data_with_design_inputs, outputs, chosen, notes, coords)


def _initialize_from_mixture(
    prepared: PreparedViews, n_clusters: PerView[int] | None, test: SharedComponentTest | None
) -> tuple[list[int], ArrayPair]:
    """Return each view's number of clusters, and its labels from the dependency-seeking mixture."""
    data = prepared.data
    search = MixtureSearch(prepared.subsample, data.options.seed, test)
    if n_clusters is None:
        counts = [max(search.select_cluster_count(None, MAX_AUTO_CLUSTERS, n_restarts=0), 2)] * 2
    else:
        counts = list(expand_per_view("n_clusters", n_clusters, data.views).values())
        if min(counts) < 2:
            raise InputError(f"n_clusters must be at least 2 in each view; got {min(counts)}.")
        prepared.check_cluster_counts(n_clusters=max(counts))
        search.select_cluster_count(max(counts), max(counts), n_restarts=0)
    return counts, [search.candidates[count].labels for count in counts]


def _summarize_partitions(blocks: BlockCollection[RowBlock], prototypes: ArrayPair) -> _Partitions:
    """Count and average the hard clusters in one pass."""
    table, view_sums = sum_over_views(blocks, partial(compute_table_and_sums, prototypes))
    orders, sorted_centers = [], []
    for sums, sizes in zip(view_sums, (table.sum(axis=1), table.sum(axis=0)), strict=True):
        centers = sums / np.where(sizes, sizes, np.nan)[:, None]
        orders.append(order := order_clusters_by_size(sizes, centers))
        sorted_centers.append(centers[order])
    sorted_prototypes = [values[order] for values, order in zip(prototypes, orders, strict=True)]
    return _Partitions(sorted_prototypes, sorted_centers, table[np.ix_(*orders)])


def _make_partition_outputs(
    data: BlockDataset, partitions: _Partitions, prior: float
) -> dict[str, object]:
    outputs: dict[str, object] = {
        "contingency": partitions.table,
        "expected": compute_expected_counts(partitions.table),
        "log_bayes_factor": compute_log_bayes_factor(partitions.table, prior)[0],
        "mutual_information": compute_mutual_information(partitions.table),
    }
    for index, (name, view) in enumerate(data.views.items()):
        outputs[f"{name}/prototypes"] = partitions.prototypes[index] * view.scale + view.mean
        outputs[f"{name}/centre"] = partitions.centers[index] * view.scale + view.mean
    return outputs


def _report_empty_clusters(data: BlockDataset, partitions: _Partitions) -> list[str]:
    return [
        f"{name}: {empty_count} of the {len(centers)} clusters are empty."
        for name, centers in zip(data.views, partitions.centers, strict=True)
        if (empty_count := np.isnan(centers[:, 0]).sum())
    ]


def _predict_labels(data: BlockDataset, prototypes: dict[str, np.ndarray]) -> Mapping[str, object]:
    outputs = {f"{name}/labels": RowOutput((), np.int64) for name in prototypes}
    return data.map_rows(partial(_predict_block, prototypes), outputs, name="labels")


def _predict_block(prototypes: dict[str, np.ndarray], rows: RowBlock) -> dict[str, np.ndarray]:
    return {
        f"{name}/labels": find_nearest_centers(rows[name], view_prototypes)
        for name, view_prototypes in prototypes.items()
    }
