"""The HSIC test of independence, for two or more views (thesis 3.1.6)."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    Output,
    PerView,
    PositiveFloat,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.independence._estimate import require_min_samples
from daskdep.methods.independence._hsic_test import MAX_MATRIX_ROWS, HsicTest, Null
from daskdep.methods.independence._kernel_matrices import Kernels, NystromMaps
from daskdep.methods.independence._landmarks import fit_nystrom_maps
from daskdep.methods.independence._p_value import compute_p_value, estimate_test_bytes
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.folds import list_main_views
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    MAX_LANDMARKS,
    MAX_SUBSAMPLE_ROWS,
    Approximation,
    Bandwidth,
    KernelOrMatrix,
    choose_subsample_size,
    load_kernel,
    load_nystrom,
    make_kernel_outputs,
    scan_and_fit_kernels,
)
from daskdep.views import AlignedViews, BlockDataset, ViewSpec
from daskdep_workers.kernels.seeding import draw_subsample

MAX_AUTO_EXACT_ROWS = 10_000
MAX_FALLBACK_EXACT_ROWS = 50_000
"""Up to this many rows, "auto" is exact if the landmarks do not reach `tol`."""
MAX_EXACT_ROWS = 500_000

OUTPUTS = {
    "statistic": Output((), "HSIC, tr(HKHL)/n²; for three or more views, the joint dHSIC"),
    "p_value": Output((), "P-value for the null hypothesis of (conditional) independence"),
    "unbiased": Output((), "Unbiased estimate of HSIC", optional=True),
    "normalised": Output((), "HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)), from 0 to 1", optional=True),
    "approximation_error": Output((), "Estimate of the exact statistic minus the reported one"),
    **KERNEL_OUTPUTS,
}


def _make_example(rng: np.random.Generator) -> Example:
    x = rng.standard_normal((120, 3))
    return Example({"x": x, "y": x[:, :2] ** 2 + 2 * rng.standard_normal((120, 2))})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    view_count = len(list_main_views(inputs.views))
    feature_count = sum(inputs.feature_counts.values())
    subsample_rows = min(choose_subsample_size(inputs, parameters.n_landmarks), inputs.n_samples)
    landmark_count = min(parameters.n_landmarks or MAX_LANDMARKS, inputs.n_samples)
    subsample_bytes = 8 * feature_count * subsample_rows
    matrix_bytes = 16 * view_count * min(inputs.n_samples, MAX_MATRIX_ROWS) ** 2
    sum_bytes = 16 * landmark_count**2 * (view_count + 1)
    nystrom_bytes = 2 * sum_bytes + 8 * MAX_SUBSAMPLE_ROWS * landmark_count
    block_bytes = 16 * feature_count * int(np.diff(inputs.block_offsets).max())
    return MemoryEstimate(
        driver=4 * subsample_bytes + max(matrix_bytes, nystrom_bytes, estimate_test_bytes(inputs)),
        task=sum_bytes + block_bytes,
        advice="Use fewer features or n_landmarks",
    )


def _test_new_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    """Test new samples with the stored scales, bandwidths and landmarks."""
    if data.views.keys() != fitted.views.keys():
        raise InputError(
            f"Testing new samples requires all the views ({', '.join(fitted.views)}); got "
            f"{', '.join(data.views)}."
        )
    kernels = {view: load_kernel(fitted, view) for view in list_main_views(data.views)}
    parameters = fitted.parameters
    maps: NystromMaps | None
    if fitted.chosen["approximation"] == "nystrom":
        maps = {view: load_nystrom(fitted, view) for view in kernels}
    else:
        indices = draw_subsample(data.n_samples, MAX_SUBSAMPLE_ROWS, data.options.seed)
        data = replace(data, subsample=data.load_rows(indices))
        maps = _fit_approximation(
            data, kernels, parameters["approximation"], None, parameters["tol"]
        )
    null, n_permutations, tol = (parameters[name] for name in ("null", "n_permutations", "tol"))
    test = HsicTest(_select_main_views(data), kernels, maps, null, n_permutations, tol)
    is_aggregated = _has_default_kernels(data, parameters["kernel"], parameters["bandwidth"])
    return _run_test(test, data, is_aggregated)


@method(
    inputs=(ViewSpec("views", is_variadic=True), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_test_new_samples,
)
def hsic(
    inputs: AlignedViews,
    *,
    kernel: PerView[KernelOrMatrix] = "auto",
    bandwidth: PerView[Bandwidth | Literal["auto"]] = "auto",
    degree: PositiveInt = 2,
    approximation: Approximation = "auto",
    n_landmarks: PositiveInt | None = None,
    tol: Annotated[PositiveFloat, Field(lt=1)] = 0.01,
    null: Null = "auto",
    n_permutations: PositiveInt | None = None,
) -> Fit:
    """Test whether views are independent, by the Hilbert-Schmidt independence criterion.

    For two views with kernel matrices K and L the statistic is tr(HKHL)/n², where H is the
    centering matrix. For more views it is the squared distance between the kernel embeddings of
    their joint distribution and of the product of their marginals. `transform` tests new samples
    with the stored kernels.

    By default the p-value aggregates several bandwidths, on whole views and on the ranks of single
    features. An explicit `kernel`, `bandwidth` or `null` tests the statistic's kernels alone. The
    test is conditional on `covariates`, nonlinearly, and for a time series on the calendar and a
    smooth trend. With `groups` it tests within and between the groups. The statistic is always that
    of the views as given.

    Parameters
    ----------
    kernel
        One kernel, or one per view. "auto" is delta for class labels and Gaussian for numbers.
        With "precomputed" the view is the kernel matrix.
    bandwidth
        The bandwidth of a Gaussian, Laplace or polynomial kernel, after scaling: one value, or one
        per view. "median" is the median non-zero distance in a seeded subsample of all rows.
        "auto" uses it for the statistic, and several bandwidths for the p-value.
    degree
        The degree of the polynomial kernel.
    approximation
        "exact" sums over all pairs of samples, and "nystrom" makes one pass against landmarks.
        "auto" is exact up to 10,000 samples, and up to 50,000 if the landmarks do not reach `tol`.
    n_landmarks
        The number of landmarks; implies "nystrom". By default `tol` determines it, up to 512.
    tol
        The target relative error of the Nyström approximation of the statistic.
    null
        The null distribution. "auto" follows the design, and detects serial correlation in rows
        without dates. "time" treats the rows as a time series; the others ignore their order.
    n_permutations
        The number of random draws. By default up to 9,999, and fewer if the p-value is large.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 1000)
    >>> float(daskdep.hsic(np.cos(angle), np.sin(angle))["p_value"]) < 1e-6
    True
    """
    if approximation == "exact":
        if n_landmarks:
            raise InputError(f'n_landmarks={n_landmarks} conflicts with approximation="exact".')
        _require_exact_size(inputs.n_samples)
    views = list_main_views(inputs.views)
    bandwidths: dict[str, Any] = {
        view: "median" if value == "auto" else value
        for view, value in expand_per_view("bandwidth", bandwidth, views).items()
    }
    data, kernels = scan_and_fit_kernels(
        inputs, kernel, bandwidths, degree, views=views, n_landmarks=n_landmarks
    )
    maps = _fit_approximation(data, kernels, approximation, n_landmarks, tol)
    test = HsicTest(_select_main_views(data), kernels, maps, null, n_permutations, tol)
    fit = _run_test(test, data, _has_default_kernels(data, kernel, bandwidth))
    values, chosen = make_kernel_outputs(maps or kernels)
    return replace(fit, values={**fit.values, **values}, chosen={**fit.chosen, **chosen})


def _select_main_views(data: BlockDataset) -> BlockDataset:
    views = list_main_views(data.views)
    return data if len(views) == len(data.views) else data.select_views(*views)


def _has_default_kernels(data: BlockDataset, kernel: PerView[Any], bandwidth: PerView[Any]) -> bool:
    views = list_main_views(data.views)
    settings = (
        expand_per_view("kernel", kernel, views),
        expand_per_view("bandwidth", bandwidth, views),
    )
    return all(value == "auto" for values in settings for value in values.values())


def _require_exact_size(n_samples: int) -> None:
    if n_samples > MAX_EXACT_ROWS:
        raise InputError(
            f"The exact statistic is limited to {MAX_EXACT_ROWS:,} samples; got "
            f'n_samples={n_samples:,} ({n_samples**2 // 2:.0e} terms). Use approximation="nystrom".'
        )


def _fit_approximation(
    data: BlockDataset,
    kernels: Kernels,
    approximation: Approximation,
    n_landmarks: int | None,
    tol: float,
) -> NystromMaps | None:
    """Return each view's Nyström map, or None if the statistic is to be exact."""
    require_min_samples(data.n_samples)
    is_auto = approximation == "auto" and not n_landmarks
    has_precomputed = any(kernel.name == "precomputed" for kernel in kernels.values())
    prefers_exact = data.n_samples <= MAX_AUTO_EXACT_ROWS or has_precomputed
    if approximation == "exact" or (is_auto and prefers_exact):
        _require_exact_size(data.n_samples)
        return None
    maps = fit_nystrom_maps(data, kernels, n_landmarks, tol)
    exceeds_tol = max(nystrom.error for nystrom in maps.values()) > tol
    return None if is_auto and exceeds_tol and data.n_samples <= MAX_FALLBACK_EXACT_ROWS else maps


def _run_test(test: HsicTest, data: BlockDataset, has_default_kernels: bool) -> Fit:
    estimate = test.estimate
    p_value = compute_p_value(test, data, is_aggregated=has_default_kernels and test.null == "auto")
    error = test.nystrom.error if test.maps else 0.0
    if error > 3 * test.tol * estimate.statistic and p_value < 0.05:
        test.notes.append(
            "The Nyström approximation underestimates the statistic by about "
            f"{error / (estimate.statistic + error):.0%}. The p_value remains valid; a larger "
            "n_landmarks reduces the error."
        )
    values = {
        "statistic": estimate.statistic,
        "p_value": p_value,
        "unbiased": estimate.unbiased,
        "normalised": estimate.normalized,
        "approximation_error": error,
    }
    chosen = {"approximation": "nystrom" if test.maps else "exact", **test.chosen}
    return Fit(data, values, chosen, test.notes)
