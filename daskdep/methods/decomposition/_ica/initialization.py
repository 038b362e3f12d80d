"""Whitening, and random restarts that find the basin of attraction of the best rotation.

Pairwise HSIC cannot be minimized from a random rotation: mixtures of many sources are nearly
Gaussian and uncorrelated, so they are nearly pairwise independent too. The sum of the sources'
entropies has no such spurious minimum and is much cheaper, so the restarts minimize that.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.decomposition._ica.newton import (
    NewtonState,
    QuadraticModel,
    get_loss,
    has_converged,
    take_newton_step,
)
from daskdep.methods.decomposition._ica.outliers import find_inliers, is_more_independent
from daskdep.methods.decomposition._ica.refinement import maximize_likelihood
from daskdep.methods.decomposition._ica.series import WindowedSeries
from daskdep.stats.linear import compute_signs, compute_whitening
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.decomposition.source_entropy import estimate_entropy
from daskdep_workers.kernels.decomposition.windows import LagWindows
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_parallel_iterations


class SmoothingLevel(NamedTuple):
    """A larger bandwidth flattens the entropy, so it takes a smaller curvature and tolerance."""

    bandwidth: float
    min_curvature: float
    tol: float


SMOOTHING_SCHEDULE = (
    SmoothingLevel(1.0, 0.003, 0.06),
    SmoothingLevel(0.5, 0.02, 0.15),
    SmoothingLevel(0.25, 0.03, 0.2),
)
MAX_BASELINE_ITER = 20
"""For refining the fit to all rows, before the fit to the inliers is compared with it."""
BASELINE_TOL = 0.3


class RestartOptions(NamedTuple):
    """The parameters of `ica` that the initialization uses."""

    kernel: str
    refine: bool
    n_restarts: int
    max_iter: int
    seed: int


class InitialUnmixing(NamedTuple):
    unmixing: np.ndarray
    windows: LagWindows
    """The windows that it was fitted to."""
    excess_entropies: np.ndarray
    """Each restart's entropy minus that of the best one."""
    has_outliers: bool = False


def compute_pca_whitening(
    covariance: np.ndarray,
    n_samples: int,
    n_components: int | None,
    rounding_variances: np.ndarray | None = None,
) -> np.ndarray:
    """Return the unmixing matrix of the leading principal components, at unit variance."""
    is_truncated = n_components is not None and n_components < len(covariance)
    with select_blas_threads(len(covariance)):
        whitening = compute_whitening(
            covariance, n_samples, for_ridge=is_truncated, rounding_variances=rounding_variances
        )
    basis = whitening.basis
    if is_truncated:
        basis = basis[:, np.argsort(whitening.squared_norms, kind="stable")[:n_components]]
    basis = basis * compute_signs(basis * np.sqrt(covariance.diagonal())[:, None])
    return np.column_stack([basis.T, np.zeros(basis.shape[1])])


def find_initial_unmixing(
    windows: LagWindows, whitening: np.ndarray, options: RestartOptions
) -> InitialUnmixing:
    """Return the best restart on all `windows`, or on the inliers if outliers bias that fit."""
    full_fit = _run_restarts(windows, whitening, options)
    inliers = find_inliers(windows, whitening)
    if inliers is None:
        return full_fit
    inlier_fit = _run_restarts(inliers.windows, inliers.whitening, options)
    baseline = full_fit.unmixing
    if options.refine:
        series = WindowedSeries.from_windows(windows)
        baseline = maximize_likelihood(
            series, baseline, options.kernel, MAX_BASELINE_ITER, BASELINE_TOL
        ).unmixing
    if is_more_independent(inliers.windows, inlier_fit.unmixing, baseline):
        return inlier_fit._replace(has_outliers=True)
    return full_fit


def _run_restarts(
    windows: LagWindows, whitening: np.ndarray, options: RestartOptions
) -> InitialUnmixing:
    candidates = [
        _draw_rotation(len(whitening), options.seed, index) @ whitening
        for index in range(options.n_restarts)
    ]
    for level in SMOOTHING_SCHEDULE:
        results = run_parallel_iterations(
            partial(take_newton_step, partial(evaluate_entropy, windows, level)),
            [NewtonState(unmixing) for unmixing in candidates],
            name="ica_restarts",
            max_iter=options.max_iter,
            objective=get_loss,
            until=partial(has_converged, level.tol),
        )
        candidates = [result.state.unmixing for result in results]
    entropies = np.array([result.trace[-1] for result in results])
    # Restarts that reach the same minimum differ by rounding, which must not decide the choice.
    best_index = int(np.argmax(entropies <= entropies.min() + 1e-9))
    return InitialUnmixing(candidates[best_index], windows, entropies - entropies.min())


def _draw_rotation(order: int, seed: int, index: int) -> np.ndarray:
    return np.linalg.qr(make_generator(seed, "ica_start", index).standard_normal((order, order)))[0]


def evaluate_entropy(
    windows: LagWindows, level: SmoothingLevel, unmixing: np.ndarray, _: QuadraticModel | None
) -> QuadraticModel:
    entropy = estimate_entropy(windows.compute_sources(unmixing), level.bandwidth)
    curvature = np.maximum(entropy.curvature + entropy.curvature.T, level.min_curvature)
    n_angles = len(unmixing) * (len(unmixing) - 1) / 2
    return QuadraticModel.for_rotations(
        entropy.value, entropy.gradient, curvature, n_angles / windows.n_windows
    )
