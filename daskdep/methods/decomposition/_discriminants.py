"""Kernel components that are supervised by a target, constrained by a nuisance, or both."""

from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.decomposition._nuisance import find_nuisance_free_basis
from daskdep.methods.decomposition._ridge_selection import (
    cross_validate_ridge,
    select_penalty_by_gcv,
)
from daskdep.stats.folds import COVARIATES, N_FOLDS
from daskdep.stats.kernel_approximation import get_kernel_points, get_subsample
from daskdep.stats.kernel_pca import FeatureMoments, apply_sign_convention
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep.views import BlockDataset
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.expansion import KernelExpansion, compute_leading_eigenpairs
from daskdep_workers.kernels.nystrom import NystromMap

MIN_RESIDUAL_FRACTION = 1e-9


class _TargetModel(NamedTuple):
    """The target: the kernel features of y, minus their regression on the covariates, scaled."""

    covariate_coefficients: np.ndarray | None
    scales: np.ndarray
    cross_scatter: np.ndarray
    """With the kernel features of x."""
    sum_of_squares: float


class _Discriminants(NamedTuple):
    eigenvalues: np.ndarray
    weights: np.ndarray
    ridge: float


def fit_supervised_components(
    data: BlockDataset,
    x_map: NystromMap,
    target_maps: dict[str, NystromMap],
    n_components: int,
    ridge: float | None,
) -> tuple[KernelExpansion, np.ndarray, float | None]:
    """Return the components, eigenvalues and ridge. `target_maps` has y and/or nuisance."""
    covariate_maps = dict.fromkeys(data.views.keys() & {COVARIATES})
    moments = FeatureMoments(data, {"x": x_map, **target_maps, **covariate_maps})
    with select_blas_threads(x_map.rank):
        scatter, basis = moments.compute_scatter("x", "x"), np.eye(x_map.rank)
        if "nuisance" in target_maps:
            basis = find_nuisance_free_basis(moments)
            scatter = basis.T @ scatter @ basis
        if "y" in target_maps:
            target = _fit_target(moments, target_maps["y"], COVARIATES in data.views)
            if ridge is None:
                ridge = _cross_validate_ridge(data, (x_map, target_maps["y"]), basis, target)
            cross_scatter, target_trace = basis.T @ target.cross_scatter, target.sum_of_squares
            eigenvalues, weights, ridge = _fit_discriminants(
                scatter, cross_scatter, target_trace, data.n_samples, n_components, ridge
            )
        else:
            eigenvalues, weights = compute_leading_eigenpairs(scatter, n_components)
    if not len(eigenvalues):
        raise InputError("No remaining feature of x has nonzero variance, or covariance with y.")
    expansion = KernelExpansion.from_nystrom(x_map, moments.compute_mean("x"), basis @ weights)
    return apply_sign_convention(data, "x", expansion), eigenvalues, ridge


def _fit_target(
    moments: FeatureMoments, target_map: NystromMap, has_covariates: bool
) -> _TargetModel:
    cross_scatter, scatter = moments.compute_scatter("x", "y"), moments.compute_scatter("y", "y")
    coefficients, scales = None, np.ones(target_map.rank)
    if has_covariates:
        covariate_cross = moments.compute_scatter(COVARIATES, "y")
        coefficients = np.linalg.lstsq(
            moments.compute_scatter(COVARIATES, COVARIATES), covariate_cross
        )[0]
        cross_scatter = cross_scatter - moments.compute_scatter("x", COVARIATES) @ coefficients
        residual_scatter = scatter - covariate_cross.T @ coefficients
        if residual_scatter.trace() <= MIN_RESIDUAL_FRACTION * scatter.trace():
            raise InputError("The covariates determine y, so no feature of x can add to them.")
        scatter = residual_scatter
    if target_map.kernel.name == "delta":  # Fisher's criterion divides by the size of each class.
        scales = np.maximum(moments.n_samples * moments.compute_mean("y"), 1) ** -0.5
    return _TargetModel(
        coefficients, scales, cross_scatter * scales, scatter.diagonal() @ scales**2
    )


def _fit_discriminants(
    scatter: np.ndarray,
    cross_scatter: np.ndarray,
    target_trace: float,
    n_samples: int,
    n_components: int,
    ridge: float | None,
) -> _Discriminants:
    """Maximize |cross_scatterᵀw|² / wᵀ(scatter + penalty)w; scale w to unit feature variance."""
    spectrum, axes = compute_leading_eigenpairs(scatter, len(scatter))
    cross_scatter = axes.T @ cross_scatter
    if ridge is None:
        penalty = select_penalty_by_gcv(spectrum, cross_scatter, target_trace, n_samples)
    else:
        penalty = ridge * (n_samples - 1)
    whitening = 1 / np.sqrt(spectrum + penalty)[:, None]
    whitened = cross_scatter * whitening
    eigenvalues, vectors = compute_leading_eigenpairs(whitened.T @ whitened, n_components)
    weights = whitened @ vectors * whitening
    scales = np.sqrt(spectrum @ weights**2 / (n_samples - 1))
    return _Discriminants(eigenvalues, axes @ weights / scales, penalty / (n_samples - 1))


def _cross_validate_ridge(
    data: BlockDataset,
    maps: tuple[NystromMap, NystromMap],
    basis: np.ndarray,
    target: _TargetModel,
) -> float | None:
    """Return the ridge for dependent rows, for which generalized cross-validation is too small."""
    scheme, rows = ResamplingScheme.from_dataset(data), get_subsample(data)
    if scheme.has_independent_rows:
        return None
    x_map, y_map = maps
    features = x_map.compute_features(get_kernel_points(rows, "x", x_map.kernel), basis)
    targets = y_map.compute_features(get_kernel_points(rows, "y", y_map.kernel))
    if target.covariate_coefficients is not None:
        targets -= rows[COVARIATES] @ target.covariate_coefficients
    folds = SubsampleDesign.from_rows(scheme, rows).assign_folds(N_FOLDS)
    return cross_validate_ridge(features, targets * target.scales, folds)
