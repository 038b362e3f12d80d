"""Clustering by dependence maximization (CLUHSIC), with a given or learned label structure."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeFloat,
    Output,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.clustering._hsic_search import (
    SubsampleClustering,
    cluster_subsample,
    fit_cluster_tree,
    learn_hierarchy,
    renumber_by_first_occurrence,
    search_labels,
    select_cluster_count,
)
from daskdep.methods.clustering._kernel_clusters import (
    KernelClusters,
    KernelFeatures,
    choose_max_landmarks,
    compute_kernel_features,
    predict_labels,
    run_lloyd_iterations,
    summarize_clusters,
)
from daskdep.methods.clustering._label_structures import (
    MAX_AUTO_CLUSTERS,
    StructureWithTree,
    check_cluster_limit,
    make_named_structure,
    parse_structure_list,
)
from daskdep.methods.clustering._segments import MAX_CANDIDATES, find_segments, label_segments
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    Bandwidth,
    KernelOrMatrix,
    load_kernel,
    make_kernel_outputs,
    scan_and_fit_kernels,
)
from daskdep.stats.kernel_pca import (
    FeatureMoments,
    apply_sign_convention,
    choose_scan_landmarks,
    count_subsample_rows,
    evaluate_expansion,
    is_in_memory,
)
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums, LabelStructure
from daskdep_workers.kernels.clustering.local_search import reorder_clusters
from daskdep_workers.kernels.clustering.trees import ClusterTree, NestedNumbers
from daskdep_workers.kernels.expansion import (
    ROW_BATCH_SIZE,
    KernelExpansion,
    compute_leading_eigenpairs,
)
from daskdep_workers.kernels.seeding import make_generator

StructureName = Literal["flat", "chain", "ring", "hierarchy", "learn", "segments"]
type _ClustersWithOutputs = tuple[KernelClusters, dict[str, object]]

OUTPUTS = {
    "labels": Output(("sample",), "Cluster of the sample"),
    "size": Output(("cluster",), "Number of samples in the cluster"),
    "objective": Output((), "tr(HKH PAPᵀ), where P holds the unit-norm cluster indicators"),
    "label_kernel": Output(("cluster", "other_cluster"), "Similarity A between the clusters"),
    "converged": Output((), "Whether the relative gain of the objective fell below tol"),
    "start": Output(
        ("cluster",), "Index of the segment's first sample", optional=True, holds_indices=True
    ),
    "tree/parent": Output(
        ("node",), "Parent node, or -1 for the root; the clusters come first", optional=True
    ),
    "tree/length": Output(("node",), "Length of the branch to the parent", optional=True),
    "newick": Output((), "The tree in Newick format", optional=True),
    "embedding": Output(("sample", "component"), "Solution of the relaxation", optional=True),
    "relaxed_objective": Output((), "Upper bound on the objective", optional=True),
    "x/coefficients": Output(("landmark", "cluster"), "Kernel weights of the decision function"),
    "x/offset": Output(("cluster",), "Intercept of the decision function"),
    **KERNEL_OUTPUTS,
}


def _make_example(rng: np.random.Generator) -> Example:
    centers = np.array([[0, 0, 0], [3, 0, 1], [7, 2, 0], [9, 6, 3]])
    x = centers[rng.integers(4, size=120)] + 0.4 * rng.standard_normal((120, 3))
    return Example({"x": x}, {"n_clusters": 4, "structure": "learn", "n_restarts": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_clusters = parameters.n_clusters or MAX_AUTO_CLUSTERS
    check_cluster_limit(n_clusters)
    n_samples, n_features = inputs.n_samples, inputs.feature_counts["x"]
    n_rows = count_subsample_rows(
        inputs, _choose_min_scan_landmarks(parameters.n_landmarks, n_clusters)
    )
    n_landmarks = min(parameters.n_landmarks or choose_max_landmarks(n_samples, n_clusters), n_rows)
    grid_size = 2 * min(MAX_CANDIDATES, n_samples) if parameters.structure == "segments" else 0
    pass_size = (ROW_BATCH_SIZE + grid_size) * n_landmarks + min(
        ROW_BATCH_SIZE, n_rows
    ) * n_features
    return MemoryEstimate(
        driver=8 * (4 * n_rows * (n_features + n_landmarks) + grid_size**2),
        task=8 * (24 * n_rows * n_clusters + pass_size),
        advice="Use fewer features, n_clusters or n_landmarks",
    )


def _transform(fitted: FittedResult, data: BlockDataset) -> Fit:
    decision_function = KernelExpansion(
        load_kernel(fitted, "x"),
        fitted["x/landmarks"],
        fitted["x/coefficients"],
        fitted["x/offset"],
    )
    return Fit(data, {"labels": predict_labels(data, decision_function)})


@method(
    inputs=[ViewSpec("x")],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform,
)
def hsic_clustering(
    inputs: AlignedViews,
    *,
    n_clusters: Annotated[PositiveInt, Field(ge=2)] | None = None,
    structure: StructureName | list[Any] = "flat",
    spectral: bool = False,
    kernel: KernelOrMatrix = "auto",
    bandwidth: Bandwidth = "median",
    degree: PositiveInt = 2,
    n_landmarks: PositiveInt | None = None,
    n_restarts: PositiveInt = 8,
    max_iter: PositiveInt = 50,
    tol: NonNegativeFloat = 1e-4,
) -> Fit:
    """Cluster x by maximizing its HSIC with the labels, under a structure among the clusters.

    The objective is tr(HKH PAPᵀ), where P holds the unit-norm cluster indicators and the label
    kernel A specifies the similarity between clusters. With a flat structure it is kernel k-means.

    Parameters
    ----------
    n_clusters
        The number of clusters. By default, that of a list `structure`. Otherwise it is selected
        from 2 to 64, by the silhouette or, for segments, by a penalty per change point.
    structure
        "flat", "chain", "ring" or a binary "hierarchy"; "learn" to fit a tree as well; "segments"
        for contiguous segments of a series. A list is branching factors such as [2, 3], a hierarchy
        such as [[0, 1], [2, [3, 4]]], or the matrix A.
    spectral
        Whether to relax P to any orthonormal columns, and discretize that solution by k-means.
    kernel
        The kernel on x. With "precomputed", x is the kernel matrix.
    bandwidth
        The bandwidth of a Gaussian, Laplace or polynomial kernel, on the scaled features.
    degree
        The degree of the polynomial kernel.
    n_landmarks
        The number of Nyström landmarks. By default at most 256 or four per cluster, whichever is
        larger; up to 2,048 samples, enough to reproduce the kernel matrix.
    n_restarts
        The number of local searches, which run on a subsample of 4,096 rows.
    max_iter
        The maximum number of passes over all samples after the search.
    tol
        The convergence threshold on the relative gain of the objective per pass.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x = np.repeat([0.0, 1.0, 10.0, 11.0], 25) + np.random.default_rng(0).normal(0, 0.1, 100)
    >>> result = daskdep.hsic_clustering(x, n_clusters=4, structure="learn")
    >>> result["labels"].values[::25].tolist(), result["size"].values.tolist()
    ([0, 1, 2, 3], [25, 25, 25, 25])
    """
    explicit_structure = _parse_structure(structure, n_clusters, spectral)
    n_clusters = explicit_structure[0].n_clusters if explicit_structure else n_clusters
    scan_landmarks = choose_scan_landmarks(
        inputs, _choose_min_scan_landmarks(n_landmarks, n_clusters or 0)
    )
    data, kernels = scan_and_fit_kernels(
        inputs, kernel, bandwidth, degree, n_landmarks=scan_landmarks
    )
    subsample = compute_kernel_features(data, kernels["x"], n_landmarks, n_clusters or 0)
    features, seed = subsample.features, data.options.seed

    notes: list[str] = []
    if structure == "segments":
        _check_sample_count(data.n_samples, n_clusters or 2)
        starts, clusters = find_segments(data.persist(), subsample.feature_map, n_clusters)
        label_structure, tree = make_named_structure("flat", len(starts))
        outputs = {"labels": label_segments(data, starts), "start": starts, "converged": True}
    else:
        n_clusters = n_clusters or select_cluster_count(features, seed)
        _check_sample_count(len(np.unique(subsample.points, axis=0)), n_clusters)
        label_structure, tree = explicit_structure or make_named_structure(
            str(structure), n_clusters
        )
        if spectral:
            clusters, outputs = _solve_relaxation(data, label_structure, subsample, n_restarts)
        else:
            clustering = cluster_subsample(label_structure, features, n_restarts, seed)
            if structure == "learn":
                clustering = learn_hierarchy(features, clustering)
                label_structure = clustering.structure
            clusters, outputs = _extend_to_all_samples(data, subsample, clustering, max_iter, tol)
            notes = clustering.notes

    label_kernel = None
    if structure == "learn":
        tree = fit_cluster_tree(clusters.sums)
        label_kernel = tree.compute_kernel()
    kernel_outputs, chosen = make_kernel_outputs({"x": subsample.feature_map})
    outputs |= kernel_outputs | _make_cluster_outputs(label_structure, clusters, tree, label_kernel)
    return Fit(data, outputs, chosen | {"n_clusters": label_structure.n_clusters}, notes)


def _parse_structure(
    structure: str | list[NestedNumbers], n_clusters: int | None, spectral: bool
) -> StructureWithTree | None:
    """Return the structure that a list defines, or None for a name."""
    if spectral and structure == "segments":
        raise InputError('structure="segments" is solved exactly and has no spectral relaxation.')
    if isinstance(structure, str):
        return None
    label_structure, tree = parse_structure_list(structure)
    if n_clusters not in (None, label_structure.n_clusters):
        raise InputError(
            f"structure has {label_structure.n_clusters} clusters, but n_clusters={n_clusters}."
        )
    return label_structure, tree


def _choose_min_scan_landmarks(n_landmarks: int | None, n_clusters: int) -> int:
    """The scan keeps twice as many rows as this, so at least 32 per cluster."""
    return max(n_landmarks or 0, 16 * n_clusters)


def _check_sample_count(sample_count: int, n_clusters: int) -> None:
    if sample_count < n_clusters:
        raise InputError(
            f"n_clusters={n_clusters} exceeds the {sample_count} distinct samples found in x."
        )


def _extend_to_all_samples(
    data: BlockDataset,
    subsample: KernelFeatures,
    clustering: SubsampleClustering,
    max_iter: int,
    tol: float,
) -> _ClustersWithOutputs:
    structure, feature_map = clustering.structure, subsample.feature_map
    sums = ClusterSums.from_labels(subsample.features, clustering.labels, structure.n_clusters)
    clusters = KernelClusters.from_sums(structure, feature_map, sums, subsample.mean)
    if is_in_memory(data):
        return clusters, {"labels": clustering.labels, "converged": True}
    run = run_lloyd_iterations(data.persist(), structure, feature_map, clusters, max_iter, tol)
    labels = predict_labels(data, run.state.decision_function)
    return run.state, {"labels": labels, "converged": run.converged}


def _solve_relaxation(
    data: BlockDataset, structure: LabelStructure, subsample: KernelFeatures, n_restarts: int
) -> _ClustersWithOutputs:
    """Cluster the optimal relaxed P: the constant and `n_clusters - 1` kernel PCA components."""
    n_clusters, feature_map, seed = structure.n_clusters, subsample.feature_map, data.options.seed
    moments, flat = FeatureMoments(data, {"x": feature_map}), LabelStructure.make_flat(n_clusters)
    scatter = moments.compute_scatter("x", "x")
    eigenvalues, eigenvectors = compute_leading_eigenpairs(scatter, n_clusters - 1)
    basis = eigenvectors / np.sqrt(eigenvalues)

    scores = subsample.features @ basis
    labels = renumber_by_first_occurrence(search_labels(flat, scores, n_restarts, seed))
    rng = make_generator(seed, "arrange")
    labels = reorder_clusters(structure, subsample.features, labels, rng)
    weights, offsets = flat.linearize_objective(ClusterSums.from_labels(scores, labels, n_clusters))
    decision_function = KernelExpansion.from_nystrom(
        feature_map, subsample.mean, basis @ weights, offsets
    )
    clusters = summarize_clusters(data, feature_map, decision_function)

    label_spectrum = np.linalg.eigvalsh(structure.compute_label_kernel(clusters.sums.sizes))[::-1]
    embedding = KernelExpansion.from_nystrom(feature_map, moments.compute_mean("x"), basis)
    embedding = apply_sign_convention(data, "x", embedding)
    return clusters, {
        "labels": predict_labels(data, decision_function),
        "embedding": evaluate_expansion(data, "x", embedding),
        "relaxed_objective": eigenvalues @ label_spectrum[: len(eigenvalues)],
        "converged": True,
    }


def _make_cluster_outputs(
    structure: LabelStructure,
    clusters: KernelClusters,
    tree: ClusterTree | None,
    label_kernel: np.ndarray | None,
) -> dict[str, object]:
    """Describe the clusters. By default `label_kernel` is that of `structure`."""
    if label_kernel is None:
        label_kernel = structure.compute_label_kernel(clusters.sums.sizes)
    outputs: dict[str, object] = {
        "size": clusters.sums.sizes,
        "objective": structure.compute_objective(clusters.sums),
        "label_kernel": label_kernel,
        "x/coefficients": clusters.decision_function.coefficients,
        "x/offset": clusters.decision_function.offset,
    }
    if tree is not None:
        outputs["tree/parent"], outputs["tree/length"] = tree.parents, tree.lengths
        outputs["newick"] = np.array(tree.to_newick(), object)
    return outputs
