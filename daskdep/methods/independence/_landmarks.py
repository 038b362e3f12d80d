"""Selects landmarks for HSIC, and estimates the approximation error on a validation subsample.

Two views each have their own landmarks. Three or more share landmarks, which are rows of all views.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._estimate import HsicEstimate
from daskdep.methods.independence._joint_null import compute_null_covariance
from daskdep.methods.independence._kernel_matrices import (
    Kernels,
    NystromMaps,
    compute_kernel_matrices,
    compute_landmark_kernels,
    compute_nystrom_features,
    get_joint_whitening,
    get_kernels,
)
from daskdep.stats.kernel_approximation import (
    MAX_LANDMARKS,
    fit_nystrom,
    get_kernel_points,
    get_subsample,
)
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.independence.kernel_sums import apply_u_centering
from daskdep_workers.kernels.nystrom import NystromMap, select_landmarks
from daskdep_workers.kernels.seeding import make_generator

VALIDATION_ROWS = 768
BASE_LANDMARKS = 32
"""Up to this many are used whatever `tol`: they cost less than reading the data, and resolve fine
structure in few dimensions."""
MIN_KERNEL_ERROR = 1e-6
CAPPED_LANDMARK_COUNTS = (64, 128, 256)
MIN_CAPPED_ROWS = 50_000
"""From this many rows, the capped counts are tried first."""
TOLERANCE_FACTORS = (1, 0.3, 0.1, 0.03, 0.01)
"""The successive kernel errors that are tried, as multiples of `tol`."""
MIN_FULL_TOLERANCE_ROWS = 200_000
"""With fewer rows the first factor is skipped: both views' errors enter the diagonal in full, and
the diagonal's contribution to the statistic decays only as 1/n."""
JOINT_CANDIDATE_ROWS = 1024


class _ValidationError(NamedTuple):
    """The error of the Nyström approximation on the validation rows."""

    hsic: float
    """The exact unbiased statistic."""
    error: float
    """The exact statistic minus the approximate one."""
    standard_error: float


def fit_nystrom_maps(
    data: BlockDataset, kernels: Kernels, n_landmarks: int | None, tol: float
) -> NystromMaps:
    """Select `n_landmarks`, or enough for an estimated relative error in HSIC below `tol`."""
    if len(kernels) > 2:
        return _fit_joint_maps(data, kernels, n_landmarks, tol)
    if n_landmarks:
        return {
            view: fit_nystrom(data, view, kernel, n_landmarks) for view, kernel in kernels.items()
        }
    rows = get_subsample(data, VALIDATION_ROWS)
    exact_matrices = _compute_centered_matrices(rows, kernels)
    for max_count in CAPPED_LANDMARK_COUNTS if data.n_samples >= MIN_CAPPED_ROWS else ():
        maps = {view: _fit_view_map(data, view, kernels[view], tol, max_count) for view in kernels}
        hsic, error, standard_error = _validate_maps(rows, maps, exact_matrices)
        # Only a strong dependence lets the validation rows confirm that the count is sufficient.
        if error + 2 * standard_error <= tol / 2 * hsic:
            return maps
        if all(nystrom.rank < max_count for nystrom in maps.values()):
            break
    for factor in TOLERANCE_FACTORS[0 if data.n_samples >= MIN_FULL_TOLERANCE_ROWS else 1 :]:
        maps = {view: _fit_view_map(data, view, kernels[view], factor * tol) for view in kernels}
        hsic, error, standard_error = _validate_maps(rows, maps, exact_matrices)
        is_at_limit = all(
            nystrom.rank >= MAX_LANDMARKS or nystrom.error <= MIN_KERNEL_ERROR
            for nystrom in maps.values()
        )
        if error <= max(tol / 2 * hsic, 2 * standard_error) or is_at_limit:
            break
    return maps


def _fit_view_map(
    data: BlockDataset, view: str, kernel: Kernel, tol: float, max_count: int = MAX_LANDMARKS
) -> NystromMap:
    base = fit_nystrom(data, view, kernel, tol=MIN_KERNEL_ERROR, max_landmarks=BASE_LANDMARKS)
    return (
        base
        if base.error <= tol
        else fit_nystrom(data, view, kernel, tol=tol, max_landmarks=max_count)
    )


def _fit_joint_maps(
    data: BlockDataset, kernels: Kernels, n_landmarks: int | None, tol: float
) -> NystromMaps:
    """Select landmarks among the paired and the permuted rows, which the statistic compares."""
    rng = make_generator(data.options.seed, "joint_landmarks")
    rows = get_subsample(data, max(JOINT_CANDIDATE_ROWS, n_landmarks or 0))
    candidates = {}
    for view, kernel in kernels.items():
        points = get_kernel_points(rows, view, kernel)
        candidates[view] = np.concatenate([points, rng.permutation(points)])
    matrices = (kernels[view](points, points) for view, points in candidates.items())
    product_matrix, product_kernel = reduce(np.multiply, matrices), Kernel("precomputed")
    joint_map = select_landmarks(
        product_kernel,
        product_kernel.make_points(product_matrix, np.arange(len(product_matrix))),
        rng,
        tol=0 if n_landmarks else tol / 10,
        max_landmarks=n_landmarks or MAX_LANDMARKS,
    )
    indices = joint_map.landmarks[:, -1].astype(np.intp)
    return {
        view: joint_map._replace(kernel=kernels[view], landmarks=points[indices])
        for view, points in candidates.items()
    }


def _compute_centered_matrices(rows: RowBlock, kernels: Kernels) -> list[np.ndarray]:
    return [apply_u_centering(matrix) for matrix in compute_kernel_matrices(rows, kernels)]


def _validate_maps(rows: RowBlock, maps: NystromMaps, exact: list[np.ndarray]) -> _ValidationError:
    approximate = [
        apply_u_centering(features @ features.T)
        for features in compute_nystrom_features(rows, maps)
    ]
    pair_count = len(rows) * (len(rows) - 3)
    errors = exact[0] * exact[1] - approximate[0] * approximate[1]
    return _ValidationError(
        np.vdot(*exact) / pair_count,
        errors.sum() / pair_count,
        np.sqrt(2 * np.vdot(errors, errors)) / pair_count,
    )


def estimate_two_view_error(estimate: HsicEstimate, maps: NystromMaps, rows: RowBlock) -> float:
    """Estimate the exact statistic minus `estimate.statistic`, from the validation `rows`.

    The null mean has the relative error of the kernels' traces. The same is assumed of a dependence
    that is too weak to measure on `rows`.
    """
    exact_matrices = _compute_centered_matrices(rows, get_kernels(maps))
    hsic, error, standard_error = _validate_maps(rows, maps, exact_matrices)
    trace_error = 1 / np.prod([max(1 - nystrom.error, 0.01) for nystrom in maps.values()]) - 1
    dependence = max(estimate.statistic - estimate.null_mean, 0)
    if hsic - error > 4 * np.sqrt(estimate.null_variance) * estimate.n_samples / len(rows):
        # The relative error generalizes to all rows better than the absolute error.
        error *= dependence / (hsic - error)
    elif error < 4 * standard_error:
        error = dependence * trace_error
    return float(error + estimate.null_mean * trace_error)


def estimate_joint_error(n_samples: int, maps: NystromMaps, rows: RowBlock) -> float:
    """Estimate the error of the joint statistic on `rows`, and rescale its bias to `n_samples`.

    The bias is of order 1 / len(rows).
    """
    size, whitening = len(rows), get_joint_whitening(maps)
    matrices = compute_kernel_matrices(rows, get_kernels(maps))
    grand_means = matrices.mean(axis=(1, 2))
    exact = matrices.prod(axis=0).mean() - 2 * matrices.mean(axis=2).prod(axis=0).mean()
    landmark_kernels = np.array(compute_landmark_kernels(rows, maps))
    means = landmark_kernels.mean(axis=1)
    embedding = (landmark_kernels.prod(axis=0).mean(axis=0) - means.prod(axis=0)) @ whitening

    diagonal_means = matrices.trace(axis1=1, axis2=2) / size
    off_diagonal_means = (size * grand_means - diagonal_means) / (size - 1)
    bias = diagonal_means.prod() / size + (1 - 1 / size) * off_diagonal_means.prod()
    bias -= grand_means.prod()
    scatters = [centered.T @ centered for centered in landmark_kernels - means[:, None]]
    bias -= np.vdot(whitening, compute_null_covariance(means, scatters, size) @ whitening)

    error = exact + grand_means.prod() - embedding @ embedding - bias
    # An error below the bias cannot be distinguished from sampling noise.
    return float(error * (error > bias) + bias * size / n_samples)
