"""Nyström features of a subsample, and the extension of its clusters to all samples."""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.kernel_approximation import fit_nystrom, get_kernel_points, get_subsample
from daskdep.stats.kernel_pca import require_variation
from daskdep.views import BlockDataset, RowBlock, RowOutput
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums, LabelStructure
from daskdep_workers.kernels.expansion import KernelExpansion, iter_row_slices
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.memberships import sum_by_label
from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.patterns import IterationResult, run_iterations

MAX_EXACT_ROWS = 2048
"""Up to this many samples, all may be landmarks, and the kernel error is at most `EXACT_TOL`."""
EXACT_TOL = 1e-7
DEFAULT_MAX_LANDMARKS = 256
LANDMARK_TOL = 1e-3
"""The kernel error for up to 8 clusters. It decreases quadratically for more."""

LABEL_OUTPUT = {"labels": RowOutput((), np.int64)}


class KernelFeatures(NamedTuple):
    """The Nyström features of the subsample, centered on their `mean`."""

    feature_map: NystromMap
    points: np.ndarray
    """The subsample as the kernel receives it."""
    features: np.ndarray
    mean: np.ndarray


class KernelClusters(NamedTuple):
    """Clusters of all samples. The argmax of `decision_function` labels new samples."""

    decision_function: KernelExpansion
    sums: ClusterSums
    """The sums of the features after subtracting `mean`."""
    mean: np.ndarray
    relative_increase: float = np.inf

    @classmethod
    def from_sums(
        cls,
        label_structure: LabelStructure,
        feature_map: NystromMap,
        sums: ClusterSums,
        mean: np.ndarray,
    ) -> KernelClusters:
        """Use the linearization of the objective at `sums` as the decision function."""
        weights, offsets = label_structure.linearize_objective(sums)
        return cls(KernelExpansion.from_nystrom(feature_map, mean, weights, offsets), sums, mean)


def choose_max_landmarks(n_samples: int, n_clusters: int) -> int:
    return n_samples if n_samples <= MAX_EXACT_ROWS else max(DEFAULT_MAX_LANDMARKS, 4 * n_clusters)


def compute_kernel_features(
    data: BlockDataset, kernel: Kernel, n_landmarks: int | None, n_clusters: int
) -> KernelFeatures:
    """Select landmarks and map the subsample. `n_clusters` is 0 if it is not yet known."""
    is_exact = data.n_samples <= MAX_EXACT_ROWS
    tol = EXACT_TOL if is_exact else LANDMARK_TOL / max(n_clusters / 8, 1) ** 2
    max_landmarks = choose_max_landmarks(data.n_samples, n_clusters)
    feature_map = fit_nystrom(data, "x", kernel, n_landmarks, tol=tol, max_landmarks=max_landmarks)
    require_variation("x", feature_map.rank)
    points = get_kernel_points(get_subsample(data), "x", kernel)
    features = feature_map.compute_features(points)
    require_variation("x", np.ptp(features, axis=0).any())
    mean = features.mean(axis=0)
    return KernelFeatures(feature_map, points, features - mean, mean)


def predict_labels(data: BlockDataset, decision_function: KernelExpansion) -> object:
    """Return the output `labels`, which is lazy if `data` is."""
    predict_block = partial(_predict_block, decision_function)
    return data.map_rows(predict_block, LABEL_OUTPUT, name="labels")["labels"]


def _predict_block(decision_function: KernelExpansion, rows: RowBlock) -> dict[str, np.ndarray]:
    points = get_kernel_points(rows, "x", decision_function.kernel)
    return {"labels": decision_function(points).argmax(axis=1)}


def center_kernel_sums(
    feature_map: NystromMap, kernel_sums: ClusterSums
) -> tuple[ClusterSums, np.ndarray]:
    """Convert sums of kernel values over all samples to centered feature sums, and the mean."""
    sums, sizes = kernel_sums.sums @ feature_map.whitening, kernel_sums.sizes
    mean = sums.sum(axis=0) / sizes.sum()
    return ClusterSums(sums - np.outer(sizes, mean), sizes), mean


def summarize_clusters(
    data: BlockDataset, feature_map: NystromMap, decision_function: KernelExpansion
) -> KernelClusters:
    """Assign all samples and sum the clusters' features in one pass."""
    summarize = partial(_sum_kernel_by_cluster, feature_map, decision_function)
    sums, mean = center_kernel_sums(feature_map, data.reduce(summarize, name="clusters"))
    return KernelClusters(decision_function, sums, mean)


def _sum_kernel_by_cluster(
    feature_map: NystromMap, decision_function: KernelExpansion, rows: RowBlock
) -> ClusterSums:
    points, n_clusters = (
        get_kernel_points(rows, "x", feature_map.kernel),
        len(decision_function.offset),
    )
    sums, sizes = np.zeros((n_clusters, feature_map.rank)), np.zeros(n_clusters, np.int64)
    for row_slice in iter_row_slices(len(points)):
        for _, kernel_values in feature_map.make_gram(points[row_slice]).iter_row_batches():
            scores = kernel_values @ decision_function.coefficients + decision_function.offset
            labels = scores.argmax(axis=1)
            sums += sum_by_label(kernel_values, labels, n_clusters)
            sizes += np.bincount(labels, minlength=n_clusters)
    return ClusterSums(sums, sizes)


def run_lloyd_iterations(
    data: BlockDataset,
    label_structure: LabelStructure,
    feature_map: NystromMap,
    initial_clusters: KernelClusters,
    max_iter: int,
    tol: float,
) -> IterationResult[KernelClusters]:
    """Reassign all samples, once per pass, until the relative increase is at most `tol`."""

    def take_step(state: KernelClusters) -> KernelClusters:
        if not state.sums.sizes.all():
            return state._replace(relative_increase=0.0)
        linearized = KernelClusters.from_sums(label_structure, feature_map, state.sums, state.mean)
        updated = summarize_clusters(data, feature_map, linearized.decision_function)
        objective = label_structure.compute_objective(state.sums)
        relative_increase = label_structure.compute_objective(updated.sums) / objective - 1
        return (updated if relative_increase > 0 else state)._replace(
            relative_increase=relative_increase
        )

    return run_iterations(
        take_step,
        summarize_clusters(data, feature_map, initial_clusters.decision_function),
        name="passes",
        max_iter=max_iter,
        until=lambda state: state.relative_increase <= tol,
    )
