"""Kernelized sorting: match the rows of two unpaired sets to maximize their HSIC."""

import math
from typing import Any

import numpy as np

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeFloat,
    NonNegativeInt,
    Output,
    PerView,
    PositiveInt,
    expand_per_view,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.manifold._confidence import estimate_confidence
from daskdep.methods.manifold._dense_matching import MAX_DENSE_PAIRS, match_dense_sets
from daskdep.methods.manifold._embedded_set import MAX_LARGE_SET_COMPONENTS, EmbeddedSet, embed_set
from daskdep.methods.manifold._large_matching import match_large_sets
from daskdep.stats.kernel_approximation import (
    KERNEL_OUTPUTS,
    Bandwidth,
    KernelOrMatrix,
    make_kernel_outputs,
)
from daskdep.stats.kernel_pca import MAX_LANDMARKS, count_subsample_rows
from daskdep.views import AlignedViews, ViewSpec, open_views
from daskdep_workers.kernels.manifold.matching_problem import MatchingProblem

MAX_ROWS = 2_000_000
WORKING_BYTES_PER_ROW = 800
"""For each row of the larger set, in addition to its kernel principal components."""
MAX_LAYOUT_FEATURES = 3
"""A set with at most this many features is assumed to be a layout."""
MIN_FLATTEN_ROWS = 32

OUTPUTS = {
    "match": Output(("sample",), "Index of the matched row of y, or -1 if there is none"),
    "confidence": Output(("sample",), "Estimated probability that the match is correct"),
    "position": Output(("sample", "axis"), "Grid cell, or -1 if there is none", optional=True),
    "objective": Output((), "HSIC of the matched pairs, tr(HKHL)/n²"),
    "normalised": Output((), "Normalized HSIC (centered kernel alignment), from 0 to 1"),
    "converged": Output((), "Whether the assignments stopped improving the objective"),
    "y/match": Output(("other",), "Index of the matched row of x, or -1", optional=True),
    **KERNEL_OUTPUTS,
}


def _make_example(rng: np.random.Generator) -> Example:
    x = rng.exponential(size=(60, 4))
    y = rng.permutation(x + 0.05 * rng.standard_normal(x.shape))
    return Example({"x": x, "y": y}, {"n_restarts": 2})


def _estimate_memory(inputs: AlignedViews, parameters: Any) -> MemoryEstimate:
    sets = [inputs] if inputs.unpaired is None else [inputs, inputs.unpaired]
    max_rows = max(math.prod(parameters.grid or []), *(views.n_samples for views in sets))
    if max_rows > MAX_ROWS:
        raise InputError(f"kernel_sort supports up to {MAX_ROWS:,} rows per set; got {max_rows:,}.")
    n_landmarks = min(parameters.n_landmarks or MAX_LANDMARKS, max_rows)
    subsample_values = sum(
        3 * count_subsample_rows(views, n_landmarks) * sum(views.feature_counts.values())
        for views in sets
    )
    y_rows = max_rows if inputs.unpaired is None else inputs.unpaired.n_samples
    feature_bytes = 4 * MAX_LARGE_SET_COMPONENTS * (inputs.n_samples + y_rows)
    working_bytes = 8 * (subsample_values + 12 * n_landmarks**2) + WORKING_BYTES_PER_ROW * max_rows
    block_rows = max(int(np.diff(views.block_offsets).max()) for views in sets)
    return MemoryEstimate(
        driver=feature_bytes + working_bytes,
        task=8 * (8 * min(max_rows**2, MAX_DENSE_PAIRS) + MAX_LARGE_SET_COMPONENTS * block_rows),
        advice="Use fewer rows, features or n_landmarks",
    )


@method(
    inputs=[ViewSpec("x"), ViewSpec("y", is_optional=True, is_paired=False)],
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
)
def kernel_sort(
    inputs: AlignedViews,
    *,
    grid: list[PositiveInt] | None = None,
    anchors: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None,
    kernel: PerView[KernelOrMatrix] = "auto",
    bandwidth: PerView[Bandwidth] = "median",
    degree: PositiveInt = 2,
    flatten: bool | None = None,
    n_landmarks: PositiveInt | None = None,
    n_restarts: PositiveInt = 8,
    max_iter: PositiveInt = 100,
    tol: NonNegativeFloat = 3e-4,
) -> Fit:
    """Match the rows of x with those of y, or with the cells of a grid, without any known pairs.

    It maximizes tr(HKH πᵀLπ) over permutations π, where K and L are the kernel matrices of the
    sets, so that similar rows of x are matched with similar rows of y. Each row of the smaller set
    is matched with a distinct row of the larger one.

    Parameters
    ----------
    grid
        Instead of y, the shape of a grid to lay x out on. Without either, it is nearly square.
    anchors
        Known pairs, each a row index of x and a row index of y, or the flat index of a grid cell.
    kernel
        One kernel, or one per set. With "precomputed", the set is the kernel matrix.
    bandwidth
        The bandwidth of a Gaussian, Laplace or polynomial kernel, after scaling: one value, or one
        per set.
    degree
        The degree of the polynomial kernel.
    flatten
        Whether to replace each kernel's eigenvalues λ with log(1 + λ / mean λ) for the matching,
        which gives more weight to fine detail. By default true, unless a set has at most three
        features, as a layout does, or fewer than 32 rows.
    n_landmarks
        The number of Nyström landmarks. By default up to 1,024, so that small sets are exact.
    n_restarts
        The number of annealing runs.
    max_iter
        For large sets, the maximum number of sweeps of assignments within groups.
    tol
        The sweeps stop when three consecutive ones each improve the objective by less than this
        fraction.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x = np.random.default_rng(0).exponential(size=(50, 4))
    >>> daskdep.kernel_sort(x, x[::-1, ::-1])["match"].values[:4].tolist()
    [49, 48, 47, 46]
    """
    y_inputs, grid = _open_second_set(inputs, grid)
    names: dict[str, KernelOrMatrix] = expand_per_view("kernel", kernel, "xy")
    bandwidths: dict[str, Bandwidth] = expand_per_view("bandwidth", bandwidth, "xy")
    is_large = inputs.n_samples * y_inputs.n_samples > MAX_DENSE_PAIRS
    x, y = (
        embed_set(
            views, view, names[view], bandwidths[view], degree, n_landmarks, is_large=is_large
        )
        for view, views in (("x", inputs), ("y", y_inputs))
    )
    smaller, larger = (x, y) if x.n_samples <= y.n_samples else (y, x)
    if flatten is None:
        is_layout = min(x.input_feature_count, y.input_feature_count) <= MAX_LAYOUT_FEATURES
        flatten = not is_layout and smaller.n_samples >= MIN_FLATTEN_ROWS
    x.normalize_features(smaller.n_samples, flatten=flatten)
    y.normalize_features(smaller.n_samples, flatten=flatten)

    x_anchors, y_anchors = np.array(anchors or [], np.int64).reshape(-1, 2).T
    pairs = np.column_stack([x.locate_anchors(x_anchors), y.locate_anchors(y_anchors)])
    pairs, seed = pairs if smaller is x else pairs[:, ::-1], inputs.options.seed
    problem = MatchingProblem(smaller.features, larger.features, pairs)
    if x.n_samples * y.n_samples <= MAX_DENSE_PAIRS:
        result = match_dense_sets(problem, n_restarts, seed)
    else:
        result = match_large_sets(problem, n_restarts, max_iter, tol, seed)
    confidence = estimate_confidence(problem, result, seed)

    values, chosen = make_kernel_outputs({"x": x.kernel} | ({} if grid else {"y": y.kernel}))
    values |= _make_match_outputs(x, y, result.match, confidence, grid)
    values |= _compute_hsic_outputs(problem, smaller, larger, result.match)
    values["converged"] = result.converged
    chosen |= {"flatten": flatten, "grid": grid}
    return Fit(x.data, values, chosen, unpaired=None if grid else y.data)


def _open_second_set(
    inputs: AlignedViews, grid: list[int] | None
) -> tuple[AlignedViews, list[int] | None]:
    """Return y, or the coordinates of the grid's cells as y, and the shape of the grid if any."""
    if inputs.unpaired is not None:
        if grid is not None:
            raise InputError("kernel_sort takes y or grid, not both.")
        return inputs.unpaired, None
    column_count = math.ceil(math.sqrt(inputs.n_samples))
    grid = grid or [math.ceil(inputs.n_samples / column_count), column_count]
    cells = np.indices(grid).reshape(len(grid), -1).T
    options = inputs.options.model_copy(update={"scale": False, "sample_dim": None})
    return open_views({ViewSpec("y"): cells.astype(np.float64)}, options), grid


def _make_match_outputs(
    x: EmbeddedSet,
    y: EmbeddedSet,
    match: np.ndarray,
    confidence: np.ndarray,
    grid: list[int] | None,
) -> dict[str, np.ndarray]:
    """Convert the `match` of the smaller set to indices into the inputs, in both directions."""
    indices = np.arange(len(match))
    x_indices, y_indices = (indices, match) if x.n_samples <= y.n_samples else (match, indices)
    x_match, y_match = np.full(x.n_samples, -1), np.full(y.n_samples, -1)
    x_match[x_indices], y_match[y_indices] = y.input_indices[y_indices], x.input_indices[x_indices]
    outputs = {"match": x_match, "confidence": np.zeros(x.n_samples)}
    outputs["confidence"][x_indices] = confidence
    if not grid:
        return outputs | {"y/match": y_match}
    cells = np.column_stack(np.unravel_index(np.maximum(x_match, 0), grid))
    return outputs | {"position": np.where(x_match[:, None] < 0, -1, cells)}


def _compute_hsic_outputs(
    problem: MatchingProblem, smaller: EmbeddedSet, larger: EmbeddedSet, match: np.ndarray
) -> dict[str, float]:
    """Compute HSIC under the requested kernels, undoing `normalize_features`."""
    cross_scatter, scatter = problem.compute_moments(match)
    trace = ((cross_scatter / np.outer(smaller.feature_scales, larger.feature_scales)) ** 2).sum()
    scatter = scatter / np.outer(larger.feature_scales, larger.feature_scales)
    norm_product = np.linalg.norm(smaller.eigenvalues) * np.linalg.norm(scatter)
    return {"objective": trace / len(match) ** 2, "normalised": trace / (norm_product or 1)}
