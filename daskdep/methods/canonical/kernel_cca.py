"""Kernel CCA: ridge CCA of each view's Nyström features (Klami 2008, section 3.2.1)."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import numpy as np

from daskdep.contract import (
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PerView,
    PositiveInt,
    method,
)
from daskdep.contract.memory import count_pending_summaries
from daskdep.errors import InputError
from daskdep.methods.canonical._kernel_passes import build_feature_solver, compute_kernel_scores
from daskdep.methods.canonical._model import CcaModel, fit_model
from daskdep.methods.canonical._scores import CORRELATION_OUTPUTS, OutputValues
from daskdep.methods.canonical._seasonality import make_model_seasonality_notes
from daskdep.methods.canonical._significance import TEST_OUTPUTS, run_permutation_test
from daskdep.methods.canonical._solver import Ridge, SolverOptions
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import N_FOLDS
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    Approximation,
    Bandwidth,
    KernelName,
    choose_subsample_size,
    fit_nystrom,
    get_subsample,
    load_nystrom,
    make_kernel_outputs,
    scan_and_fit_kernels,
)
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.blas import select_blas_threads
from daskdep_workers.kernels.gram import KERNELS_WITH_BANDWIDTH, compute_median_distance
from daskdep_workers.kernels.nystrom import NystromMap, select_landmarks
from daskdep_workers.kernels.seeding import make_generator

VIEW_NAMES = ("x", "y")
RELATIVE_RIDGES = np.logspace(-4, 2, 9)
"""The candidates for "auto", in units of the features' total variance over the number of rows."""
MAX_AUTO_EXACT_ROWS = 512
MAX_EXACT_ROWS = 5000
DEFAULT_LANDMARKS = 256

OUTPUTS = {
    **KERNEL_OUTPUTS,
    **CORRELATION_OUTPUTS,
    **TEST_OUTPUTS,
    "{view}/coefficients": Output(
        ("landmark", "component"), "Coefficient of the landmark's kernel"
    ),
    "{view}/offset": Output(("component",), "Constant that is subtracted to center the score"),
    "{view}/ridge": Output((), "Ridge added to the covariance of the kernel features"),
    "{view}/scores": Output(("sample", "component"), "Canonical score", optional=True),
}


class _MemoryParameters(Protocol):
    approximation: Approximation
    n_landmarks: int | None


def _make_example(rng: np.random.Generator) -> Example:
    x, y = rng.standard_normal((2, 120, 3))
    y[:, 0] = x[:, 0] ** 2 + y[:, 0] / 4
    return Example({"x": x, "y": y}, {"n_components": 2, "n_landmarks": 30})


def _estimate_memory(inputs: AlignedViews, parameters: _MemoryParameters) -> MemoryEstimate:
    n_samples = inputs.n_samples
    rank = _choose_landmark_count(n_samples, parameters.approximation, parameters.n_landmarks)
    row_count = min(choose_subsample_size(inputs, rank), n_samples)
    matrix_bytes = 8 * rank**2 * (16 if row_count == n_samples else 4 * (3 * N_FOLDS + 2))
    subsample_bytes = 8 * row_count * (6 * rank + 3 * sum(inputs.feature_counts.values()))
    pending_bytes = count_pending_summaries(inputs) * N_FOLDS * 8 * (2 * rank) ** 2
    driver_bytes = matrix_bytes + subsample_bytes + pending_bytes
    return MemoryEstimate(driver_bytes, matrix_bytes, "Use fewer landmarks")


def _transform_views(fitted: FittedResult, data: BlockDataset) -> Fit:
    outputs = {}
    for name in data.views.keys() & VIEW_NAMES:
        coefficients, offset = fitted[f"{name}/coefficients"], fitted[f"{name}/offset"]
        nystrom = load_nystrom(fitted, name)
        outputs[f"{name}/scores"] = compute_kernel_scores(data, name, nystrom, coefficients, offset)
    return Fit(data, outputs)


@method(
    inputs=(ViewSpec("x"), ViewSpec("y"), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_views,
    transforms_sparse_rows=True,
)
def kernel_cca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    kernel: PerView[KernelName] = "auto",
    bandwidth: PerView[Bandwidth] = "median",
    degree: PositiveInt = 2,
    ridge: Ridge = "auto",
    approximation: Approximation = "auto",
    n_landmarks: PositiveInt | None = None,
    n_permutations: NonNegativeInt | None = None,
    scores: bool = True,
) -> Fit:
    """Kernel CCA: the most correlated smooth functions of two views.

    Each pair maximizes cov(f, g) subject to var f + ridge ‖f‖² = var g + ridge ‖g‖² = 1, over the
    reproducing kernel Hilbert spaces of the views (Klami 2008, section 3.2.1).

    Parameters
    ----------
    covariates
        Variables that the test conditions on, nonlinearly. The fit does not use them.
    groups
        Labels of dependent samples, which stay together in folds. Dependence is tested within the
        groups and between their means.
    n_components
        The number of pairs.
    kernel
        One for both views, or one per view. "auto" is delta for classes and Gaussian for numbers.
    bandwidth
        The kernel's bandwidth, after scaling. By default the median distance between samples.
    degree
        The degree of a polynomial kernel.
    ridge
        One value, or one per view. By default it is chosen by cross-validation.
    approximation
        "exact" makes every sample a landmark, which "auto" does for up to 512 samples.
    n_landmarks
        The rank of the Nyström approximation; by default 256. A kernel of lower rank gets fewer.
    n_permutations
        The minimum number of permutations in the step-down test, or 0 for none. By default as in
        `cca`.
    scores
        Whether to return each sample's scores, which takes another pass over the data.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 200)
    >>> result = daskdep.kernel_cca(np.cos(angle), np.sin(angle), n_components=1)
    >>> result["heldout_correlation"].values.round(2)
    array([1.])
    """
    inputs = inputs.keep_sparse()
    options = SolverOptions.from_parameters(inputs, n_components, ridge)
    n_landmarks = _choose_landmark_count(inputs.n_samples, approximation, n_landmarks)
    data, kernels = scan_and_fit_kernels(
        inputs, kernel, bandwidth, degree, views=VIEW_NAMES, n_landmarks=n_landmarks
    )
    maps = {name: fit_nystrom(data, name, kernels[name], n_landmarks) for name in VIEW_NAMES}
    with select_blas_threads(max(nystrom.rank for nystrom in maps.values())):
        relative_ridges = RELATIVE_RIDGES if "auto" in options.ridges else np.zeros(1)
        solver = build_feature_solver(inputs, data, maps)
        model = fit_model(solver, options, relative_ridges=relative_ridges)
        has_regressors = solver.scheme.is_time_series or solver.scheme.has_covariates
        compute_features = partial(_compute_anomaly_features, data, maps)
        test = run_permutation_test(
            model,
            model.n_components,
            n_permutations,
            compute_features=compute_features if has_regressors else None,
        )
        outputs = _make_outputs(model, maps, scores=scores) | {"p_value": test.p_values}
    kernel_outputs, chosen = make_kernel_outputs(maps)
    chosen = chosen | model.chosen | test.chosen
    notes = model.make_notes(n_components) + test.notes + make_model_seasonality_notes(model)
    return Fit(data, kernel_outputs | outputs, chosen, notes)


def _compute_anomaly_features(
    data: BlockDataset, maps: Mapping[str, NystromMap], sample: ExchangeableSample
) -> list[np.ndarray]:
    """Return the kernel features of the views' residuals, given time and the covariates.

    Regressing the kernel features on time would remove only their mean. Their covariance also
    changes with the season and the trend, in both views at once.
    """
    features = []
    for (name, nystrom), view in zip(maps.items(), sample.views, strict=True):
        kernel = nystrom.kernel
        if kernel.name == "delta":
            features.append(view)  # The indicators of the classes are their kernel features.
            continue
        if kernel.name in KERNELS_WITH_BANDWIDTH:
            before, after = map(compute_median_distance, (get_subsample(data)[name], view))
            ratio = after / before if before and after else 1
            kernel = kernel._replace(bandwidth=ratio * kernel.bandwidth)
        rng = make_generator(data.options.seed, "anomaly_landmarks", len(features))
        anomaly_map = select_landmarks(kernel, view, rng, tol=0, max_landmarks=nystrom.rank)
        features.append(anomaly_map.compute_features(view))
    return features


def _choose_landmark_count(n_samples: int, approximation: str, n_landmarks: int | None) -> int:
    if approximation == "exact" and (n_landmarks or n_samples > MAX_EXACT_ROWS):
        raise InputError(
            f'approximation="exact" requires n_landmarks=None and at most {MAX_EXACT_ROWS:,} '
            'samples. Use approximation="nystrom".'
        )
    is_small = approximation == "auto" and n_samples <= MAX_AUTO_EXACT_ROWS
    default = n_samples if approximation == "exact" or is_small else DEFAULT_LANDMARKS
    return min(n_landmarks or default, n_samples)


def _make_outputs(model: CcaModel, maps: Mapping[str, NystromMap], *, scores: bool) -> OutputValues:
    outputs: OutputValues = {
        "correlation": model.components.correlation,
        "heldout_correlation": model.validation.mean_fold_correlation,
        "singular_value": np.minimum(model.eigenvalues, 1),
    }
    for view, (name, nystrom) in enumerate(maps.items()):
        weights, data = model.components.fit.weights[view], model.solver.data
        coefficients, offset = nystrom.whitening @ weights, model.whitened.means[view] @ weights
        outputs |= {f"{name}/coefficients": coefficients, f"{name}/offset": offset}
        outputs[f"{name}/ridge"] = model.ridges[view]
        if scores:
            outputs[f"{name}/scores"] = compute_kernel_scores(
                data, name, nystrom, coefficients, offset
            )
    return outputs
