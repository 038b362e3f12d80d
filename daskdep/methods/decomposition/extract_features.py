"""Kernel feature extraction: the functions of x with the largest HSIC with x or with a target."""

from collections.abc import Mapping
from typing import Any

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
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.contract.memory import count_pending_summaries
from daskdep.errors import InputError
from daskdep.methods.decomposition._discriminants import fit_supervised_components
from daskdep.methods.decomposition._lagged import make_lagged_dataset
from daskdep.methods.decomposition._nuisance import find_linear_nuisance_directions
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.folds import list_main_views
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    Bandwidth,
    KernelName,
    choose_subsample_size,
    fit_kernel,
    fit_nystrom,
    load_kernel,
    make_kernel_outputs,
)
from daskdep.stats.kernel_pca import (
    MAX_LANDMARKS,
    count_subsample_rows,
    evaluate_expansion,
    fit_accurate_nystrom,
    fit_kernel_pca,
)
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.expansion import ROW_BATCH_SIZE, KernelExpansion
from daskdep_workers.kernels.nystrom import NystromMap

DEFAULT_N_COMPONENTS = 2
TARGET_NYSTROM_TOL = 1e-3
"""For y and the nuisance."""
MAX_TARGET_LANDMARKS = 256

OUTPUTS = {
    "embedding": Output(("sample", "component"), "Extracted feature"),
    "eigenvalue": Output(("component",), "Contribution of the feature to the objective"),
    "objective": Output((), "Sum of the eigenvalues"),
    "x/windows": Output(
        ("landmark", "lag", FEATURES), "Landmark with its lags, after scaling", optional=True
    ),
    "x/coefficients": Output(("landmark", "component"), "Weight of the kernel at the landmark"),
    "x/offset": Output(("component",), "Intercept, added to the weighted sum of kernels"),
    "x/removed": Output(
        ("direction", FEATURES), "Nuisance direction projected out, after scaling", optional=True
    ),
    **KERNEL_OUTPUTS,
}


def _make_example(rng: np.random.Generator) -> Example:
    x = rng.standard_normal((130, 3)) * [3, 2, 1]
    return Example({"x": x + x[:, :1]}, {"lags": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_samples, requested = inputs.n_samples, parameters.n_landmarks
    feature_count = inputs.feature_counts["x"] * (parameters.lags + 1)
    row_count = count_subsample_rows(inputs, None)
    is_exact = row_count == n_samples and len(inputs.feature_counts) == 1 and not requested
    row_count = max(row_count, min(n_samples, choose_subsample_size(inputs, requested)))
    n_landmarks = min(requested or MAX_LANDMARKS, row_count)
    matrix_values = row_count**2 if is_exact else row_count * n_landmarks + 6 * n_landmarks**2
    matrix_values += count_pending_summaries(inputs) * n_landmarks**2
    tile_values = min(ROW_BATCH_SIZE, n_samples) * (feature_count + 2 * n_landmarks)
    return MemoryEstimate(
        driver=8 * (4 * row_count * feature_count + matrix_values),
        task=8 * (4 * n_landmarks**2 + tile_values),
        advice="Use fewer features, lags or n_landmarks",
    )


def _transform_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    if "x" not in data.views:
        raise InputError("The features are functions of x, so transform needs x.")
    lags = fitted.parameters["lags"]
    landmarks = fitted["x/windows" if lags else "x/landmarks"]
    expansion = KernelExpansion(
        load_kernel(fitted, "x"),
        landmarks.reshape(len(landmarks), -1),
        fitted["x/coefficients"],
        fitted["x/offset"],
    )
    removed_directions = fitted["x/removed"] if "removed" in fitted.result["x"] else None
    lagged = make_lagged_dataset(data, lags, removed_directions)
    return Fit(data, {"embedding": evaluate_expansion(lagged, "x", expansion)})


@method(
    inputs=[
        ViewSpec("x"),
        ViewSpec("y", kind="target", is_optional=True),
        ViewSpec("nuisance", kind="target", is_optional=True, is_keyword_only=True),
        *DESIGN_INPUTS,
    ],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_samples,
)
def extract_features(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    kernel: PerView[KernelName] = "auto",
    bandwidth: PerView[Bandwidth] = "median",
    degree: PositiveInt = 2,
    lags: NonNegativeInt = 0,
    ridge: NonNegativeFloat | None = None,
    n_landmarks: PositiveInt | None = None,
) -> Fit:
    """Extract the nonlinear features of x that depend most on x itself, or on a target y.

    Without y, the features are kernel principal components. With y, they are kernel discriminants,
    which have unit variance and maximize HSIC with y. With `nuisance`, they are restricted to the
    functions of x that do not covary with it. `transform` needs only x.

    Parameters
    ----------
    covariates
        With y: variables whose linear effects are removed from the kernel features of y.
    groups
        With y: labels of dependent samples, such as donors. Validation folds keep them together.
    n_components
        The number of features: by default 2, or 1 for two classes.
    kernel
        One kernel for all numeric views, or one per view. "auto" is Gaussian for numbers and delta
        for classes.
    bandwidth
        The bandwidth of a Gaussian, Laplace or polynomial kernel, after scaling: one value, or one
        per view.
    degree
        The degree of the polynomial kernel.
    lags
        For time series: the number of preceding samples that are appended to each sample.
    ridge
        The regularization added to the covariance of the kernel features, if y is given. By
        default it is selected by cross-validation.
    n_landmarks
        The number of Nyström landmarks. By default up to 1,024, and kernel PCA is exact up to
        4,096 samples.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x = np.random.default_rng(0).standard_normal((400, 2))
    >>> inside = (x**2).sum(axis=1) < 1.4
    >>> feature = daskdep.extract_features(x, inside)["embedding"][:, 0]
    >>> bool(abs(np.corrcoef(feature, inside)[0, 1]) > 0.8)
    True
    """
    if ridge is not None and "y" not in inputs.views:
        raise InputError(f"ridge={ridge} applies to discriminant analysis, which needs y.")
    names = list_main_views(inputs.views)
    if "y" not in names and (design_inputs := sorted(inputs.views.keys() - names)):
        raise InputError(f"{design_inputs[0]} apply to discriminant analysis, which needs y.")
    if lags >= inputs.n_samples:
        raise InputError(f"lags={lags} must be less than n_samples={inputs.n_samples}.")
    kernel_names: dict[str, KernelName] = expand_per_view("kernel", kernel, names)
    bandwidths: dict[str, Bandwidth] = expand_per_view("bandwidth", bandwidth, names)
    data = inputs.scan(subsample=count_subsample_rows(inputs, n_landmarks))
    if isinstance(kernel, str):
        kernel_names |= {name: "delta" for name in names if data.views[name].holds_class_codes}

    target_maps = _fit_target_maps(data, kernel_names, bandwidths, degree)
    removed_directions = None
    if "nuisance" in target_maps:
        removed_directions = find_linear_nuisance_directions(data, target_maps["nuisance"])
    lagged = make_lagged_dataset(data, lags, removed_directions)

    x_kernel = fit_kernel(lagged, "x", kernel_names["x"], bandwidths["x"], degree)
    max_components = n_components or DEFAULT_N_COMPONENTS
    if target_maps:
        x_map = fit_accurate_nystrom(lagged, "x", x_kernel, n_landmarks)
        expansion, eigenvalues, ridge = fit_supervised_components(
            lagged, x_map, target_maps, max_components, ridge
        )
    else:
        expansion, eigenvalues = fit_kernel_pca(lagged, "x", x_kernel, max_components, n_landmarks)

    target_kernels = {view: feature_map.kernel for view, feature_map in target_maps.items()}
    values, chosen = make_kernel_outputs({"x": x_kernel} | target_kernels)
    landmarks, rank = expansion.landmarks, len(eigenvalues)
    values |= {
        "embedding": evaluate_expansion(lagged, "x", expansion),
        "eigenvalue": eigenvalues,
        "objective": eigenvalues.sum(),
        "x/landmarks": None if lags else landmarks,
        "x/windows": landmarks.reshape(len(landmarks), lags + 1, -1) if lags else None,
        "x/coefficients": expansion.coefficients,
        "x/offset": expansion.offset,
        "x/removed": removed_directions,
    }
    chosen |= {"n_components": rank, "n_landmarks": len(landmarks), "ridge": ridge}
    notes = []
    if rank < (n_components or 0):
        notes.append(f"n_components={n_components} is capped at {rank}, the rank of the kernels.")
    return Fit(data, values, chosen, notes, {"lag": np.arange(lags, -1, -1)})


def _fit_target_maps(
    data: BlockDataset,
    kernel_names: Mapping[str, KernelName],
    bandwidths: Mapping[str, Bandwidth],
    degree: int,
) -> dict[str, NystromMap]:
    """Return the Nyström maps of y and of the nuisance, for those that are given."""
    maps = {}
    for view in (view for view in list_main_views(data.views) if view != "x"):
        kernel = fit_kernel(data, view, kernel_names[view], bandwidths[view], degree)
        maps[view] = fit_nystrom(
            data, view, kernel, tol=TARGET_NYSTROM_TOL, max_landmarks=MAX_TARGET_LANDMARKS
        )
    return maps
