"""Discriminative clustering (Klami 2008, 6.2.2)."""

from functools import partial
from typing import Any, Literal

import numpy as np

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.metric._classes import ClassEncoder
from daskdep.methods.metric._clustering_objective import ClusteringObjective
from daskdep.methods.metric._clustering_selection import list_candidates, select_objective
from daskdep.methods.metric._density import estimate_density_bytes
from daskdep.methods.metric._examples import make_overlapping_classes
from daskdep.methods.metric._model_selection import MAX_CANDIDATE_KERNELS
from daskdep.methods.metric._supervision import (
    SUPERVISED_INPUTS,
    SUPERVISION_OUTPUTS,
    SupervisedData,
    load_supervised_data,
    select_x,
)
from daskdep.methods.metric._tiling import Array
from daskdep.stats.lbfgs import LbfgsState
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.contingency import (
    compute_log_evidence,
    compute_mutual_information,
    count_pairs,
)
from daskdep_workers.kernels.memberships import find_nearest_centers, sum_by_label
from daskdep_workers.patterns import IterationResult, map_tasks

MAX_DEFAULT_BALANCE = 0.1
MAX_FULL_DATA_ITER = 20

OUTPUTS = SUPERVISION_OUTPUTS | {
    "labels": Output(("sample",), "The cluster: the index of the nearest prototype"),
    "x/prototypes": Output(
        ("cluster", FEATURES),
        "Prototype of the Voronoi cell",
        constant="mean",
        has_input_units=True,
    ),
    "x/cluster_means": Output(
        ("cluster", FEATURES), "Mean of the cluster", constant="mean", has_input_units=True
    ),
    "y/contingency": Output(("cluster", "class"), "Number of samples"),
    "mutual_information": Output((), "Mutual information of cluster and class, in nats"),
    "objective": Output((), "Log marginal likelihood of the contingency table"),
    "converged": Output((), "Whether the optimization of the smoothed objective converged"),
}


def _make_example(rng: np.random.Generator) -> Example:
    parameters = {"n_clusters": 3, "bandwidth": 1.0, "mixture_variance": 10.0, "n_restarts": 2}
    return Example(make_overlapping_classes(rng), parameters)


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    peak_bytes = estimate_density_bytes(inputs, min(parameters.n_clusters or 20, inputs.n_samples))
    return MemoryEstimate(peak_bytes, peak_bytes, "Use fewer features or clusters")


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    data, view = select_x(data), fitted.views["x"]
    return Fit(data, _assign_labels(data, (fitted["x/prototypes"] - view.mean) / view.scale))


@method(
    inputs=SUPERVISED_INPUTS,
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
@select_blas_threads(MAX_CANDIDATE_KERNELS)
def discriminative_clustering(
    inputs: AlignedViews,
    *,
    n_clusters: PositiveInt | None = None,
    bandwidth: PositiveFloat | None = None,
    balance: NonNegativeFloat | None = None,
    mixture_variance: PositiveFloat | Literal["auto"] | None = "auto",
    prior: PositiveFloat = 1.0,
    n_restarts: PositiveInt = 4,
    max_iter: PositiveInt = 300,
    tol: NonNegativeFloat = 1e-5,
    n_bins: PositiveInt | None = None,
) -> Fit:
    """Discriminative clustering: the Voronoi partition of x that is most informative about y.

    It maximizes Σ_ij log Γ(prior + n_ij) - Σ_i log Γ(classes × prior + N_i), where n_ij counts the
    samples of class j in cluster i with soft memberships (Klami 2008, equation 6.3). A sample's
    cluster depends on x alone, so unlabeled samples are assigned too.

    Parameters
    ----------
    covariates
        Variables whose own prediction of y is the baseline for the held-out gain.
    groups
        Labels of dependent samples, such as donors. Validation folds keep them together.
    n_clusters
        The number of clusters. By default, the number of classes.
    bandwidth
        The standard deviation of the Gaussian soft memberships, after scaling. By default it is
        selected on held-out samples.
    balance
        The weight of the entropy of the cluster sizes, which prevents empty clusters. By default
        0.1, or less if the entropy of y is below half of log(n_clusters).
    mixture_variance
        Add the log-likelihood of x under Gaussians of this variance at the prototypes. A smaller
        value gives clusters closer to those of k-means, and None omits the term. "auto" selects it
        on held-out samples.
    prior
        The Dirichlet pseudocount in each cell of the contingency table.
    n_restarts
        The number of initializations, alternately by k-means within the classes and on all samples.
    max_iter
        The maximum number of iterations for each initialization.
    tol
        Stop when an iteration gains less than this fraction of the entropy of y per sample.
    n_bins
        The number of quantile bins for a numeric y. By default 6, or fewer below 180 samples.

    Examples
    --------
    >>> import daskdep
    >>> from sklearn.datasets import load_iris
    >>> flowers, species = load_iris(return_X_y=True)
    >>> result = daskdep.discriminative_clustering(flowers, species)
    >>> bool(result["y/contingency"].max("class").sum() >= 145)
    True
    """
    supervised = load_supervised_data(inputs, n_bins)
    n_clusters = n_clusters or supervised.observed_class_count
    if not 2 <= n_clusters <= len(supervised.subsample):
        raise InputError(
            f"n_clusters must be from 2 to {len(supervised.subsample):,}, the size of the labeled "
            f"subsample; got n_clusters={n_clusters}."
        )
    if balance is None:
        relative_entropy = 2 * supervised.scales.entropy / float(np.log(n_clusters))
        balance = MAX_DEFAULT_BALANCE * min(relative_entropy, 1)

    candidates = list_candidates(
        supervised, n_clusters, prior, balance, bandwidth, mixture_variance
    )
    objective, heldout_information = select_objective(supervised, candidates)
    result = _run_restarts(supervised, objective, n_restarts, max_iter, tol)
    if supervised.is_subsampled:
        max_iter, state = min(max_iter, MAX_FULL_DATA_ITER), result.state
        blocks = supervised.labeled_blocks
        result = objective.minimize_loss(blocks, max_iter, tol, state.point, state.history)
    prototypes = objective.unflatten_prototypes(result.state.point)
    values, empty_count = _describe_clusters(supervised, prototypes, prior)

    values |= supervised.to_outputs() | {"converged": result.converged}
    chosen = {
        "n_clusters": n_clusters,
        "balance": balance,
        "bandwidth": objective.bandwidth,
        "mixture_variance": objective.mixture_variance,
    }
    notes = supervised.make_notes(heldout_information)
    if empty_count:
        notes.append(
            f"{empty_count} of the {n_clusters} clusters are empty. Try a value above "
            f"balance={balance:.2g}."
        )
    coords = supervised.make_coords() | {"cluster": np.arange(n_clusters)}
    return Fit(supervised.data, values, chosen, notes, coords)


def _run_restarts(
    supervised: SupervisedData,
    objective: ClusteringObjective,
    n_restarts: int,
    max_iter: int,
    tol: float,
) -> IterationResult[LbfgsState]:
    """Fit on the subsample `n_restarts` times, and return the run with the best hard clusters."""
    rows = supervised.subsample
    runs = map_tasks(
        partial(objective.run_restart, rows, max_iter, tol, supervised.seed),
        range(n_restarts),
        name="restarts",
        flops_per_item=objective.estimate_restart_flops(rows, max_iter),
    )
    return min(runs, key=lambda run: objective.compute_hard_loss(rows, run.state.point))


def _describe_clusters(
    supervised: SupervisedData, prototypes: np.ndarray, prior: float
) -> tuple[dict[str, object], int]:
    """Return the outputs, with the largest cluster first, and the number of empty clusters."""
    data, view = supervised.data, supervised.data.views["x"]
    summarize = partial(_summarize_clusters, prototypes, supervised.encoder)
    sizes, sums, table = data.reduce(summarize, name="contingency")
    order = np.argsort(-sizes, kind="stable")
    means = sums / np.where(sizes, sizes, np.nan)[:, None]
    values: dict[str, object] = {
        **_assign_labels(data.select_views("x"), prototypes[order]),
        "x/prototypes": prototypes[order] * view.scale + view.mean,
        "x/cluster_means": means[order] * view.scale + view.mean,
        "y/contingency": table[order],
        "mutual_information": compute_mutual_information(table),
        "objective": compute_log_evidence(table, prior)[0],
    }
    return values, int(np.count_nonzero(sizes == 0))


def _summarize_clusters(
    prototypes: np.ndarray, encoder: ClassEncoder, rows: RowBlock
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cluster's size, sum of rows, and class counts."""
    labels, n_clusters = find_nearest_centers(rows["x"], prototypes), len(prototypes)
    sizes = np.bincount(labels, minlength=n_clusters)
    table = count_pairs(labels, encoder.encode_rows(rows), (n_clusters, encoder.class_count))
    return sizes, sum_by_label(rows["x"], labels, n_clusters), table


def _assign_labels(data: BlockDataset, prototypes: np.ndarray) -> dict[str, Array]:
    outputs = {"labels": RowOutput((), np.int64)}
    return data.map_rows(partial(_find_nearest_prototypes, prototypes), outputs, name="labels")


def _find_nearest_prototypes(prototypes: np.ndarray, rows: RowBlock) -> dict[str, np.ndarray]:
    return {"labels": find_nearest_centers(rows["x"], prototypes)}
