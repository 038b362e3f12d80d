"""Independent component analysis by HSIC (Smola 2008, part 1)."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from daskdep.contract import (
    FEATURES,
    Example,
    Fit,
    FittedResult,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.decomposition._ica.hsic_rotation import (
    MAX_WINDOW_LANDMARKS,
    compute_normalized_hsic,
    make_feature_maps,
    make_hsic_kernel,
    make_instantaneous_feature_map,
    minimize_hsic,
    minimize_subsample_hsic,
)
from daskdep.methods.decomposition._ica.initialization import (
    RestartOptions,
    compute_pca_whitening,
    find_initial_unmixing,
)
from daskdep.methods.decomposition._ica.outliers import exclude_outliers
from daskdep.methods.decomposition._ica.outputs import (
    collect_estimate_notes,
    collect_size_notes,
    format_outlier_note,
    standardize_components,
)
from daskdep.methods.decomposition._ica.refinement import maximize_likelihood
from daskdep.methods.decomposition._ica.series import (
    choose_search_size,
    choose_subsample_size,
    make_windowed_series,
    resolve_lags,
    subsample_windows,
)
from daskdep.stats.linear import project_view
from daskdep.views import AlignedViews, BlockDataset, ViewSpec

if TYPE_CHECKING:
    import dask.array as da

MAX_COMPONENTS = 400

OUTPUTS = {
    "x/unmixing": Output(("component", FEATURES), "Weight of the centered channel in the source"),
    "x/mixing": Output((FEATURES, "component"), "Weight of the source in the channel"),
    "sources": Output(("sample", "component"), "Source, with unit variance", optional=True),
    "variance_explained": Output(("component",), "Fraction of the scaled channels' variance"),
    "dependence": Output(("component", "other_component"), "Normalized HSIC between two sources"),
    "score_bandwidth": Output(
        ("component",), "Bandwidth of the source's score function", optional=True
    ),
    "restart_excess": Output(("restart",), "Sum of entropies minus the best restart's, in nats"),
    "converged": Output((), "Whether the final stage reached tol"),
    "n_iter": Output((), "Number of Newton iterations in the final stage"),
}


def _make_example(rng: np.random.Generator) -> Example:
    sources = [rng.uniform(-2, 2, 300), rng.laplace(size=300), rng.exponential(size=300)]
    return Example({"x": np.column_stack(sources) @ rng.standard_normal((3, 3))}, {"n_restarts": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    n_channels, n_samples = inputs.feature_counts["x"], inputs.n_samples
    n_lags = len(resolve_lags(parameters.lags, n_samples))
    n_sources = min(parameters.n_components or n_channels, n_channels, n_samples, MAX_COMPONENTS)
    rank = make_instantaneous_feature_map(
        make_hsic_kernel(parameters.kernel, parameters.bandwidth)
    ).rank
    n_features = n_sources * (rank + MAX_WINDOW_LANDMARKS * (n_lags > 1))
    subsample_values = 3 * choose_subsample_size(inputs, n_lags) * n_lags * n_channels
    hsic_values = 7 * n_features**2 + min(choose_search_size(n_sources), n_samples) * n_features
    return MemoryEstimate(
        driver=8 * (max(7 * n_channels**2, hsic_values) + subsample_values),
        task=8 * (5 * n_channels**2 + (0 if parameters.refine else 4 * n_features**2)),
        advice="Use fewer channels or a smaller n_components",
    )


def _compute_sources(data: BlockDataset, unmixing: np.ndarray) -> np.ndarray | da.Array:
    """`unmixing` applies to centered channels in their original units."""
    return project_view(data, "x", (unmixing * data.views["x"].scale).T, name="sources")


def _transform_samples(fitted: FittedResult, data: BlockDataset) -> Fit:
    return Fit(data, {"sources": _compute_sources(data, fitted["x/unmixing"])})


@method(
    inputs=[ViewSpec("x")],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=_transform_samples,
)
def ica(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt | None = None,
    lags: NonNegativeInt | list[PositiveInt] = 0,
    kernel: Literal["gaussian", "laplace"] = "gaussian",
    bandwidth: Annotated[PositiveFloat, Field(ge=0.1, le=10)] | Literal["auto"] = "auto",
    refine: bool = True,
    n_restarts: PositiveInt = 4,
    max_iter: PositiveInt = 200,
    tol: PositiveFloat = 0.1,
    sources: bool = True,
) -> Fit:
    """Independent component analysis: recover independent sources from their linear mixtures.

    The whitened channels are rotated to minimize the sum of HSIC over pairs of sources (Smola
    2008, part 1). A refinement then drops the orthogonality constraint and maximizes the
    likelihood, with each source's score function fitted in a basis of the same kernel.

    Parameters
    ----------
    n_components
        The number of sources, which are estimated from the first `n_components` principal
        components. By default the rank of x.
    lags
        For time series: the number of preceding samples of each source to use, or a list of lags.
        This separates even Gaussian sources, if their autocorrelations differ.
    kernel
        The kernel of HSIC and of the score functions.
    bandwidth
        The bandwidth of the HSIC kernel, for sources of unit variance. "auto" is 0.5 for the
        Gaussian kernel and 1 for the Laplace kernel. The score functions select their own.
    refine
        Whether to refine by maximum likelihood. If false, the sources are uncorrelated and
        minimize HSIC on all samples.
    n_restarts
        The number of random initializations, which run in parallel on a subsample.
    max_iter
        The maximum number of Newton iterations in each stage.
    tol
        Stop when the next step is shorter than this many standard errors of the estimate.
    sources
        Whether to output the sources, which takes one more pass over the data.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> time = np.arange(2000)
    >>> signals = np.column_stack([np.sign(np.sin(time / 17)), time % 61 / 61])
    >>> sources = daskdep.ica(signals @ [[1, 0.5], [0.8, 1]])["sources"].values
    >>> [round(float(np.corrcoef(sources[:, i], signals[:, i])[0, 1]), 3) for i in (0, 1)]
    [1.0, 1.0]
    """
    window_lags, seed = resolve_lags(lags, inputs.n_samples), inputs.options.seed
    has_lags, subsample_size = len(window_lags) > 1, choose_subsample_size(inputs, len(window_lags))
    data, (moments,) = inputs.scan_moments(subsample=0 if has_lags else subsample_size)

    whitening = compute_pca_whitening(
        moments.covariance, data.n_samples, n_components, data.views["x"].rounding_variances
    )
    n_sources = len(whitening)
    if n_sources > MAX_COMPONENTS:
        raise InputError(
            f"ica supports at most {MAX_COMPONENTS} sources; got {n_sources:,}. Pass a smaller "
            "n_components."
        )
    notes = collect_size_notes(n_sources, n_components, data)

    # The lags are validated again, because the first pass may have dropped samples.
    series = make_windowed_series(data, resolve_lags(lags, data.n_samples), subsample_size)
    initialization = find_initial_unmixing(
        subsample_windows(series.subsample, choose_search_size(n_sources), seed),
        whitening,
        RestartOptions(kernel, refine, n_restarts, max_iter, seed),
    )
    if initialization.has_outliers:
        total_count = series.n_windows
        series = exclude_outliers(series, initialization.windows, initialization.unmixing)
        notes.append(format_outlier_note(1 - series.n_windows / total_count))

    hsic_kernel = make_hsic_kernel(kernel, bandwidth)
    maps = make_feature_maps(hsic_kernel, initialization.windows, initialization.unmixing, seed)
    rotation = minimize_subsample_hsic(
        maps, initialization.windows, initialization.unmixing, max_iter
    )
    if refine:
        estimate = maximize_likelihood(series, rotation, kernel, max_iter, tol)
    else:
        estimate = minimize_hsic(maps, series, rotation, max_iter, tol)
    notes += collect_estimate_notes(estimate, has_lags=has_lags)

    components, scale = standardize_components(estimate, moments.covariance), data.views["x"].scale
    unmixing = components.unmixing[:, :-1] / scale
    values = {
        "x/unmixing": unmixing,
        "x/mixing": components.mixing * scale[:, None],
        "variance_explained": components.variance_explained,
        "score_bandwidth": components.score_bandwidths,
        "converged": estimate.converged,
        "n_iter": estimate.n_iter,
        "dependence": compute_normalized_hsic(maps, initialization.windows, components.unmixing),
        "restart_excess": initialization.excess_entropies,
        "sources": _compute_sources(data, unmixing) if sources else None,
    }
    chosen = {
        "n_components": n_sources,
        "bandwidth": hsic_kernel.bandwidth,
        "lags": window_lags[1:],
        "has_outliers": initialization.has_outliers,
    }
    return Fit(data, values, chosen, notes, {"other_component": np.arange(n_sources)})
