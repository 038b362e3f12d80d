"""Finds the rotation that minimizes the sum of HSIC over pairs of sources."""

from functools import partial, reduce
from typing import Literal

import numpy as np

from daskdep.methods.decomposition._ica.newton import (
    QuadraticModel,
    UnmixingEstimate,
    minimize_newton,
)
from daskdep.methods.decomposition._ica.series import WindowedSeries, subsample_windows
from daskdep_workers.kernels.decomposition.pairwise_hsic import (
    FeatureMaps,
    GradientWeights,
    KernelSums,
    PairwiseHsic,
    compute_gradient_sum,
    compute_kernel_sums,
    compute_kernel_tile,
    make_grid_map,
)
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.kernels.gram import Kernel
from daskdep_workers.kernels.nystrom import NystromMap, select_landmarks
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import add_summaries

GRID_RADIUS = 2.5
"""The landmarks cover this many standard deviations on each side of the mean."""
DEFAULT_BANDWIDTHS = {"gaussian": 0.5, "laplace": 1.0}
LANDMARK_SPACINGS = {"gaussian": 1.0, "laplace": 0.4}
"""In bandwidths."""
MAX_WINDOW_LANDMARKS = 16
MAX_CANDIDATE_WINDOWS = 256
SUBSAMPLE_TOL = 0.5
MAX_SUBSAMPLE_ITER = 20


def make_hsic_kernel(name: str, bandwidth: float | Literal["auto"]) -> Kernel:
    return Kernel(name, DEFAULT_BANDWIDTHS[name] if bandwidth == "auto" else bandwidth)


def make_instantaneous_feature_map(kernel: Kernel) -> NystromMap:
    """Return the feature map of a source's value at lag 0."""
    return make_grid_map(kernel, GRID_RADIUS, LANDMARK_SPACINGS[kernel.name] * kernel.bandwidth)


def make_feature_maps(
    kernel: Kernel, windows: LagWindows, unmixing: np.ndarray, seed: int
) -> FeatureMaps:
    """With lags, a kernel on the whole window is added to the kernel on the value at lag 0."""
    n_lags = len(windows.lags)
    if n_lags == 1:
        return [make_instantaneous_feature_map(kernel)]
    sources = subsample_windows(windows, MAX_CANDIDATE_WINDOWS, seed).compute_sources(unmixing)
    candidates = sources.reshape(n_lags, -1).T[:: len(unmixing) // 4 + 1]
    window_map = select_landmarks(
        Kernel(kernel.name, 2 * kernel.bandwidth * n_lags**0.5),
        candidates.clip(-GRID_RADIUS, GRID_RADIUS),
        make_generator(seed, "ica_landmarks"),
        tol=0.01,
        max_landmarks=MAX_WINDOW_LANDMARKS,
    )
    return [make_instantaneous_feature_map(kernel), window_map]


def minimize_subsample_hsic(
    maps: FeatureMaps, windows: LagWindows, initial_unmixing: np.ndarray, max_iter: int
) -> np.ndarray:
    """Minimize to a loose tolerance, as the starting point of the final stage."""
    return minimize_newton(
        partial(evaluate_hsic_in_memory, maps, windows),
        initial_unmixing,
        name="ica_hsic_sample",
        max_iter=min(max_iter, MAX_SUBSAMPLE_ITER),
        tol=SUBSAMPLE_TOL,
    ).state.unmixing


def minimize_hsic(
    maps: FeatureMaps,
    series: WindowedSeries,
    initial_unmixing: np.ndarray,
    max_iter: int,
    tol: float,
) -> UnmixingEstimate:
    """Minimize on all windows, with one pass per iteration."""
    objective = partial(evaluate_hsic_in_one_pass, maps, series)
    result = minimize_newton(
        objective, initial_unmixing, name="ica_hsic", max_iter=max_iter, tol=tol
    )
    return UnmixingEstimate(result.state.unmixing, result.n_iter, result.converged)


def compute_normalized_hsic(
    maps: FeatureMaps, windows: LagWindows, unmixing: np.ndarray
) -> np.ndarray:
    """Return HSIC_ij / √(HSIC_ii HSIC_jj) for each pair of sources."""
    hsic = PairwiseHsic(maps, _summarize_block(maps, unmixing, None, windows)[0]).matrix
    norms = np.sqrt(hsic.diagonal()) + 1e-150
    return hsic / norms / norms[:, None]


def evaluate_hsic_in_memory(
    maps: FeatureMaps, windows: LagWindows, unmixing: np.ndarray, _: QuadraticModel | None
) -> QuadraticModel:
    """Compute the loss, and then the exact gradient from the same kernel values."""
    tiles = [compute_kernel_tile(maps, sources) for sources in windows.iter_source_tiles(unmixing)]
    hsic = PairwiseHsic(maps, reduce(add_summaries, map(partial(compute_kernel_sums, maps), tiles)))
    gradient_sums = map(partial(compute_gradient_sum, maps, hsic.compute_gradient_weights()), tiles)
    return _make_quadratic_model(hsic, reduce(add_summaries, gradient_sums))


def evaluate_hsic_in_one_pass(
    maps: FeatureMaps, series: WindowedSeries, unmixing: np.ndarray, previous: QuadraticModel | None
) -> QuadraticModel:
    """Compute the loss and the gradient in one pass, although its weights depend on that pass.

    The gradient is linear in the weights. The pass uses the previous weights, and the term for
    their change is approximated by assuming independent sources. It vanishes at convergence.
    """
    old_weights = previous.hsic_weights if previous else None
    summarize = partial(_summarize_block, maps, unmixing, old_weights)
    sums, gradient_sum = series.blocks.reduce(summarize, name="ica_hsic_sums")
    hsic = PairwiseHsic(maps, sums)
    weights = hsic.compute_gradient_weights()
    weight_change = weights.matrix - (old_weights.matrix if old_weights else 0)
    model = _make_quadratic_model(hsic, gradient_sum + hsic.approximate_gradient_sum(weight_change))
    return model._replace(hsic_weights=weights)


def _summarize_block(
    maps: FeatureMaps, unmixing: np.ndarray, weights: GradientWeights | None, windows: LagWindows
) -> tuple[KernelSums, np.ndarray | int]:
    """Return the kernel sums, and the gradient sum for `weights`, which is 0 without them."""
    tiles = map(partial(compute_kernel_tile, maps), windows.iter_source_tiles(unmixing))
    summaries = (
        (
            compute_kernel_sums(maps, tile),
            compute_gradient_sum(maps, weights, tile) if weights else 0,
        )
        for tile in tiles
    )
    return reduce(add_summaries, summaries)


def _make_quadratic_model(hsic: PairwiseHsic, gradient_sum: np.ndarray) -> QuadraticModel:
    # The curvature of nearly Gaussian sources comes only from sampling noise, which this adds.
    curvature = np.maximum(hsic.approximate_curvature(), 0) + 4 * hsic.total / hsic.n_sources**2
    return QuadraticModel.for_rotations(
        hsic.total, gradient_sum / hsic.n_windows, curvature + 1e-12, hsic.null_mean / 4
    )
