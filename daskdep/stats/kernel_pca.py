"""Kernel PCA of a view, and the moments of Nyström features that it is computed from."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from daskdep.errors import InputError
from daskdep.stats.kernel_approximation import (
    choose_subsample_size,
    fit_nystrom,
    get_kernel_points,
    get_subsample,
)
from daskdep.stats.linear import compute_signs
from daskdep.views import AlignedViews, BlockDataset, RowBlock, RowOutput
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.expansion import (
    KernelExpansion,
    compute_kernel_moments,
    compute_leading_eigenpairs,
    fit_exact_kernel_pca,
)
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.moments import Moments, merge_moments
from daskdep_workers.kernels.nystrom import NystromMap
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.patterns import map_tasks

if TYPE_CHECKING:
    import dask.array as da

MAX_EXACT_ROWS = 4096
MAX_IN_MEMORY_BYTES = 128 * 2**20
EMBEDDING_BATCH_ROWS = 2**16
NYSTROM_TOLERANCE = 1e-5
MAX_LANDMARKS = 1024
MAX_SIGN_CONVENTION_ROWS = 512


def choose_scan_landmarks(inputs: AlignedViews, n_landmarks: int | None) -> int | None:
    """Return the `n_landmarks` to scan with, so that the subsample holds all of a small input."""
    nbytes = 8 * inputs.n_samples * sum(inputs.feature_counts.values())
    is_small = inputs.n_samples <= MAX_EXACT_ROWS and nbytes < MAX_IN_MEMORY_BYTES
    return inputs.n_samples if is_small else n_landmarks


def count_subsample_rows(inputs: AlignedViews, n_landmarks: int | None) -> int:
    max_count = choose_scan_landmarks(inputs, n_landmarks)
    return min(inputs.n_samples, choose_subsample_size(inputs, max_count))


def is_in_memory(data: BlockDataset) -> bool:
    """Return whether the subsample holds every sample."""
    return len(get_subsample(data)) == data.n_samples


def fit_accurate_nystrom(
    data: BlockDataset,
    view: str,
    kernel: Kernel,
    n_landmarks: int | None,
    max_landmarks: int = MAX_LANDMARKS,
) -> NystromMap:
    """Fit a Nyström map whose error is negligible, if `max_landmarks` allows it."""
    feature_map = fit_nystrom(
        data, view, kernel, n_landmarks, tol=NYSTROM_TOLERANCE, max_landmarks=max_landmarks
    )
    require_variation(view, feature_map.rank)
    return feature_map


def require_variation(view: str, varies: object) -> None:
    """Raise `InputError` unless `varies`, such as the rank of the view's kernel, is true."""
    if not varies:
        raise InputError(
            f"The kernel matrix of {view} is constant, so it does not distinguish the samples. "
            "Check bandwidth."
        )


class FeatureMoments:
    """The joint moments of the views' Nyström features, computed in one pass.

    A view whose map is None contributes its own features.
    """

    def __init__(self, data: BlockDataset, maps: Mapping[str, NystromMap | None]) -> None:
        self.n_samples, self._maps = data.n_samples, maps
        # A worker keeps a task's arguments until its summary is merged, so omit the large matrix.
        task_maps = {
            view: feature_map and feature_map._replace(whitening=np.empty(0))
            for view, feature_map in maps.items()
        }
        self._kernel_moments = data.select_views(*maps).reduce(
            partial(_compute_block_moments, task_maps), merge_moments, name="features"
        )
        feature_counts = (
            data.views[view].feature_count if feature_map is None else feature_map.rank
            for view, feature_map in maps.items()
        )
        spans = pairwise([0, *accumulate(feature_counts)])
        self._columns = {view: slice(*span) for view, span in zip(maps, spans, strict=True)}

    def compute_mean(self, view: str) -> np.ndarray:
        return self._apply_whitening(self._kernel_moments.mean[self._columns[view]], view)

    def compute_scatter(self, first: str, second: str) -> np.ndarray:
        """Return the centered cross-products of the features of two views, `first` × `second`."""
        scatter = self._kernel_moments.scatter[self._columns[second], self._columns[first]]
        return self._apply_whitening(self._apply_whitening(scatter, first).T, second)

    def _apply_whitening(self, values: np.ndarray, view: str) -> np.ndarray:
        feature_map = self._maps[view]
        return values if feature_map is None else values @ feature_map.whitening


def _compute_block_moments(maps: Mapping[str, NystromMap | None], rows: RowBlock) -> Moments:
    points = [
        rows[view] if feature_map is None else get_kernel_points(rows, view, feature_map.kernel)
        for view, feature_map in maps.items()
    ]
    return compute_kernel_moments(list(maps.values()), points)


def fit_kernel_pca(
    data: BlockDataset,
    view: str,
    kernel: Kernel,
    n_components: int,
    n_landmarks: int | None,
    max_exact_rows: int = MAX_EXACT_ROWS,
) -> tuple[KernelExpansion, np.ndarray]:
    """Return up to `n_components` components, and their eigenvalues of the centered Gram matrix.

    Small data use the exact Gram matrix, unless `n_landmarks` is given.
    """
    if is_in_memory(data) and data.n_samples <= max_exact_rows and not n_landmarks:
        points = get_kernel_points(get_subsample(data), view, kernel)
        with select_blas_threads(data.n_samples):
            expansion, eigenvalues = fit_exact_kernel_pca(kernel, points, n_components)
    else:
        feature_map = fit_accurate_nystrom(data, view, kernel, n_landmarks)
        moments = FeatureMoments(data, {view: feature_map})
        with select_blas_threads(feature_map.rank):
            scatter = moments.compute_scatter(view, view)
            eigenvalues, vectors = compute_leading_eigenpairs(scatter, n_components)
        expansion = KernelExpansion.from_nystrom(feature_map, moments.compute_mean(view), vectors)
    require_variation(view, len(eigenvalues))
    return apply_sign_convention(data, view, expansion), eigenvalues


def apply_sign_convention(
    data: BlockDataset, view: str, expansion: KernelExpansion
) -> KernelExpansion:
    """Flip each component so that its value of largest magnitude on a subsample is positive."""
    rows = get_subsample(data, MAX_SIGN_CONVENTION_ROWS)
    values = expansion(get_kernel_points(rows, view, expansion.kernel))
    return expansion.rescale(compute_signs(values))


def evaluate_expansion(
    data: BlockDataset, view: str, expansion: KernelExpansion
) -> np.ndarray | da.Array:
    """Evaluate `expansion` on all samples; lazily if the input is lazy."""
    outputs = {"values": RowOutput(expansion.offset.shape)}
    evaluate = partial(_evaluate_block, view, expansion, np.float64)
    return data.select_views(view).map_rows(evaluate, outputs, name="embedding")["values"]


def compute_embedding(
    data: BlockDataset, view: str, expansion: KernelExpansion, dtype: DTypeLike
) -> np.ndarray:
    """Evaluate `expansion` into memory, a few blocks at a time to avoid a second copy."""
    embedding = np.empty((data.n_samples, len(expansion.offset)), dtype)
    blocks, evaluate = (
        data.select_views(view).blocks,
        partial(_evaluate_block, view, expansion, dtype),
    )
    batch_size, start = max(EMBEDDING_BATCH_ROWS * len(blocks) // data.n_samples, 2), 0
    for batch in iter_slices(len(blocks), batch_size):
        for outputs in map_tasks(evaluate, blocks[batch], name="components", checkpoint=False):
            stop = start + len(outputs["values"])
            embedding[start:stop], start = outputs["values"], stop
    return embedding


def _evaluate_block(
    view: str, expansion: KernelExpansion, dtype: DTypeLike, rows: RowBlock
) -> dict[str, np.ndarray]:
    return {"values": expansion(get_kernel_points(rows, view, expansion.kernel), dtype)}
