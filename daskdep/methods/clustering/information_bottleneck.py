"""The information bottleneck on a count matrix (Klami 2008, sections 6.3.1, 3.2.4 and 5.5.4)."""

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
from daskdep.methods.clustering._count_matrix import MAX_NONZEROS, read_count_matrix
from daskdep.methods.clustering._iterative_bottleneck import BottleneckState, IterativeBottleneck
from daskdep.methods.clustering._preparation import check_max_count
from daskdep.methods.clustering._sequential_bottleneck import SequentialBottleneck
from daskdep.stats.contingency_tests import compute_multinomial_log_evidence
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.clustering.bottleneck import compute_cluster_table
from daskdep_workers.kernels.contingency import compute_mutual_information

DEFAULT_CLUSTERS = 10
MAX_CLUSTERS = 1000

OUTPUTS = {
    "labels": Output(("sample",), "Cluster of the row"),
    "probability": Output(("sample", "cluster"), "Probability of the cluster", optional=True),
    "proportion": Output(("cluster",), "Fraction of the total count"),
    "x/table": Output(("cluster", FEATURES), "Sum of the cluster's rows"),
    "x/feature_labels": Output((FEATURES,), "Cluster of the feature", optional=True, missing=-1),
    "x/feature_probability": Output(
        (FEATURES, "feature_cluster"), "Probability of the feature cluster", optional=True
    ),
    "contingency": Output(("cluster", "feature_cluster"), "Sum of the counts", optional=True),
    "information": Output((), "I(T; Y), or I(T; S) with feature clusters, in nats"),
    "compression": Output((), "I(X; T), plus I(Y; S) with feature clusters, in nats"),
    "log_bayes_factor": Output((), "Log Bayes factor for dependence in the table", optional=True),
    "objective": Output(("iteration",), "information - compression / beta", optional=True),
    "converged": Output((), "Whether the clusters converged"),
}


def _make_example(rng: np.random.Generator) -> Example:
    topics = rng.dirichlet(np.full(12, 0.3), 3)
    counts = rng.poisson(20 * topics[rng.integers(3, size=120)])
    return Example({"x": counts}, {"n_clusters": 3, "n_restarts": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    source, feature_count = inputs.views["x"].source, inputs.feature_counts["x"]
    n_clusters = min(parameters.n_clusters or DEFAULT_CLUSTERS, MAX_CLUSTERS)
    n_feature_clusters = min(parameters.n_feature_clusters or 0, MAX_CLUSTERS)
    if source.is_sparse:
        nonzero_count = source.array.matrix.nnz
    else:
        nonzero_count = min(inputs.n_samples * feature_count, MAX_NONZEROS)
    table_size = feature_count * (6 * n_clusters + 2 * n_feature_clusters)
    probability_size = 3 * n_clusters * min(inputs.n_samples, nonzero_count // 4)
    nbytes = 8 * (4 * nonzero_count + table_size + probability_size)
    return MemoryEstimate(nbytes, nbytes, "Use fewer features or clusters")


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    parameters = fitted.parameters
    features = fitted["x/feature_probability"] if parameters["n_feature_clusters"] else None
    prior = parameters["prior"] if parameters["criterion"] == "bayes_factor" else 0.0
    model = IterativeBottleneck(parameters["beta"], prior)
    state = BottleneckState(fitted["x/table"], features)
    return Fit(data, model.predict_clusters(state, data, parameters["row_weights"] == "equal"))


@method(
    inputs=(ViewSpec("x", is_standardized=False),),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
def information_bottleneck(
    inputs: AlignedViews,
    *,
    n_clusters: PositiveInt | None = None,
    n_feature_clusters: PositiveInt | None = None,
    beta: PositiveFloat | None = None,
    criterion: Literal["information", "bayes_factor"] = "information",
    prior: PositiveFloat = 1.0,
    row_weights: Literal["counts", "equal"] = "counts",
    n_restarts: PositiveInt = 4,
    max_iter: PositiveInt = 200,
    tol: NonNegativeFloat = 1e-5,
) -> Fit:
    """Cluster the rows of a count matrix to preserve the most information about its columns.

    With X a row, Y a column and T the row's cluster, the objective is I(T; Y) - I(X; T) / beta
    (Klami 2008, section 6.3.1). The symmetric form also clusters the columns, as S, and maximizes
    I(T; S) - (I(X; T) + I(Y; S)) / beta (section 3.2.4). Without `beta` the clusters are hard, and
    the symmetric form is co-clustering (section 5.5.4).

    Parameters
    ----------
    n_clusters
        The number of row clusters. By default 10.
    n_feature_clusters
        The number of column clusters, for the symmetric form.
    beta
        The weight of information relative to compression, which makes the clusters soft. Clusters
        merge as it decreases, and at 1 no information is preserved.
    criterion
        The objective of hard clusters. "bayes_factor" accounts for sampling noise in small counts.
    prior
        The Dirichlet pseudocount of each cell of the cluster table, for the Bayes factor.
    row_weights
        Whether each row is weighted by its total count, or all rows equally.
    n_restarts
        The number of initializations.
    max_iter
        The maximum number of sweeps over the rows in each stage.
    tol
        The convergence threshold on the relative change of the objective, for soft clusters and
        for passes over a matrix that is not held in memory.

    Examples
    --------
    >>> import daskdep
    >>> from scipy.sparse import csr_array
    >>> words = csr_array([[4, 3, 0, 0], [5, 2, 0, 1], [0, 0, 2, 3], [0, 1, 3, 2], [3, 3, 1, 0]])
    >>> result = daskdep.information_bottleneck(words, n_clusters=2, n_feature_clusters=2)
    >>> result["labels"].values, result["x/feature_labels"].values
    (array([0, 0, 1, 1, 0]), array([0, 0, 1, 1]))
    """
    if criterion == "bayes_factor" and (beta or row_weights == "equal"):
        raise InputError(
            'criterion="bayes_factor" requires hard clusters of unweighted counts, so it cannot be '
            'combined with beta or row_weights="equal".'
        )
    prior, seed = prior if criterion == "bayes_factor" else 0.0, inputs.options.seed
    matrix = read_count_matrix(inputs, normalizes_rows=row_weights == "equal")
    has_counts = np.diff(matrix.subsample.indptr) > 0
    counts = matrix.subsample[has_counts]
    n_clusters = _resolve_cluster_count(counts.shape, n_clusters, n_feature_clusters)

    sequential = SequentialBottleneck(counts, n_clusters, n_feature_clusters, prior)
    sweeps = sequential.fit(n_restarts, max_iter, seed)
    row_labels, column_labels = sweeps.state.row_labels, sweeps.state.column_labels
    model = IterativeBottleneck(beta, prior)
    state = model.make_state(
        compute_cluster_table(counts, row_labels, n_clusters),
        np.eye(n_feature_clusters)[column_labels] if n_feature_clusters else None,
    )

    outputs: dict[str, object] = {"converged": sweeps.converged}
    if beta or not matrix.is_in_memory:
        run = model.fit(matrix.blocks, state, max_iter, tol, seed)
        state, outputs = run.state, {"converged": run.converged, "objective": np.array(run.trace)}
    state, order = state.sort_clusters()

    if not matrix.is_in_memory:
        outputs.update(model.predict_clusters(state, matrix.data, matrix.normalizes_rows))
    elif beta:
        outputs.update(model.assign_rows(state, matrix.subsample))
    else:
        outputs["labels"] = labels = np.zeros(len(has_counts), np.int64)
        labels[has_counts] = np.argsort(order)[row_labels]
    outputs |= _make_table_outputs(state, prior)
    notes = [] if outputs["converged"] else ["The clusters did not converge. Increase max_iter."]
    if matrix.is_in_memory and not has_counts.all():
        notes.append(f"x: assigned {(~has_counts).sum():,} all-zero rows to cluster 0.")
    coords = {
        "cluster": np.arange(n_clusters),
        "feature_cluster": np.arange(n_feature_clusters or 0),
    }
    return Fit(matrix.data, outputs, {"n_clusters": n_clusters}, notes, coords)


def _resolve_cluster_count(
    shape: tuple[int, int], n_clusters: int | None, n_feature_clusters: int | None
) -> int:
    """Return the number of row clusters, and check both counts against the matrix `shape`."""
    row_count, column_count = shape
    if not row_count:
        raise InputError("x has no counts: every value is 0.")
    n_clusters = n_clusters or min(DEFAULT_CLUSTERS, row_count)
    check_max_count(min(row_count, MAX_CLUSTERS), n_clusters=n_clusters)
    check_max_count(min(column_count, MAX_CLUSTERS), n_feature_clusters=n_feature_clusters or 1)
    return n_clusters


def _make_table_outputs(state: BottleneckState, prior: float) -> dict[str, object]:
    table, contingency = state.table, state.contingency
    outputs: dict[str, object] = {
        "x/table": table,
        "proportion": table.sum(axis=1) / table.sum(),
        "information": compute_mutual_information(contingency),
        "compression": state.compression,
    }
    if state.feature_probabilities is not None:
        outputs["x/feature_labels"] = state.feature_probabilities.argmax(axis=1)
        outputs["x/feature_probability"] = state.feature_probabilities
        outputs["contingency"] = contingency
    if prior:
        pooled_counts = contingency.sum(axis=0, keepdims=True)
        separate, _ = compute_multinomial_log_evidence(contingency, prior)
        pooled, _ = compute_multinomial_log_evidence(pooled_counts, prior * len(table))
        outputs["log_bayes_factor"] = separate - pooled
    return outputs
