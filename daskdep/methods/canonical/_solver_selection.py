"""Chooses the solver from the shapes of the views alone, and estimates its memory."""

from collections.abc import Sequence
from typing import Literal, Protocol

from daskdep.contract import MemoryEstimate
from daskdep.methods.canonical._davidson import MAX_SUBSPACE_DIMENSION
from daskdep.methods.canonical._pca_solver import (
    build_pca_solver,
    estimate_pca_memory,
    list_reduced_views,
)
from daskdep.methods.canonical._randomized import build_randomized_solver
from daskdep.methods.canonical._solver import (
    DEFAULT_COMPONENTS,
    MAX_BOOTSTRAP_FOLDS,
    CcaSolver,
    PcCount,
    SolverOptions,
    build_tall_solver,
)
from daskdep.methods.canonical._wide import build_wide_solver
from daskdep.stats.folds import N_FOLDS, list_main_views
from daskdep.views import AlignedViews
from daskdep_workers.settings import get_setting

SolverName = Literal["auto", "tall", "wide", "randomised"]

MAX_ALWAYS_TALL_FEATURES = 200
MAX_DIRECT_ORDER = 6000
"""Of the matrices of the tall and wide solvers."""
MAX_FAST_VIEW_RANK = 2500
MIN_ASPECT_RATIO = 10
"""Above `MAX_FAST_VIEW_RANK`, a direct solver is faster only for data at least this elongated."""
MAX_DIRECT_PCA_FLOPS = 2e10
"""About half a second, up to which exact principal components are worth their time."""
MIN_ORDER_PER_PC = 30
"""Ten passes for k components cost as much as a scatter matrix of about this order times k."""


class SolverParameters(Protocol):
    solver: SolverName
    n_components: int | None
    n_pcs: PcCount
    max_iter: int


def choose_solver(
    inputs: AlignedViews, solver: SolverName = "auto", n_pcs: Sequence[float | None] = ()
) -> SolverName:
    """Resolve "auto" to the direct solver with the smaller matrices, unless they are too large.

    With `n_pcs`, they are also too large if a few passes find the components faster.
    """
    if solver != "auto":
        return solver
    n_samples, feature_counts = inputs.n_samples, inputs.feature_counts.values()
    feature_count = sum(feature_counts)
    is_tall = feature_count <= max(n_samples, MAX_ALWAYS_TALL_FEATURES)
    order = feature_count if is_tall else n_samples
    has_low_rank = min(max(feature_counts), n_samples) <= MAX_FAST_VIEW_RANK
    is_elongated = max(feature_count, n_samples) >= MIN_ASPECT_RATIO * order
    pc_counts = list_reduced_views(inputs, n_pcs).values() if n_pcs else ()
    is_expensive = is_tall and n_samples * order**2 > MAX_DIRECT_PCA_FLOPS
    if pc_counts and is_expensive and order >= MIN_ORDER_PER_PC * max(pc_counts):
        return "randomised"
    if order > MAX_DIRECT_ORDER or not (has_low_rank or is_elongated):
        return "randomised"
    return "tall" if is_tall else "wide"


def build_solver(
    inputs: AlignedViews, solver: SolverName, options: SolverOptions, subsample_size: int = 0
) -> CcaSolver:
    """Read the data with the resolved `solver`. The tall one also keeps `subsample_size` rows."""
    if solver == "tall":
        return build_tall_solver(inputs, options, subsample_size)
    if solver == "wide":
        return build_wide_solver(inputs, options)
    if list_reduced_views(inputs, options.n_pcs):
        return build_pca_solver(inputs, options)
    return build_randomized_solver(inputs, options)


def estimate_memory(inputs: AlignedViews, parameters: SolverParameters) -> MemoryEstimate:
    """Estimate the memory of a method with a `solver` parameter and an optional `n_bootstrap`."""
    n_bootstrap, n_samples = getattr(parameters, "n_bootstrap", 0), inputs.n_samples
    n_pcs = SolverOptions.from_parameters(inputs, None, 0, parameters.n_pcs).n_pcs
    is_resampled = n_bootstrap or getattr(parameters, "maps", False)
    solver = choose_solver(inputs, parameters.solver, () if is_resampled else n_pcs)
    estimate = estimate_solver_memory(inputs, solver, parameters.n_components)
    if solver == "randomised" and list_reduced_views(inputs, n_pcs):
        return estimate_pca_memory(inputs, n_pcs, parameters.max_iter)
    if not n_bootstrap:
        return estimate
    feature_count = sum(inputs.feature_counts.values())
    row_count = min(n_samples, MAX_BOOTSTRAP_FOLDS * feature_count) if solver == "tall" else 0
    fold_bytes = 8 * feature_count * row_count
    block_features = min(
        feature_count, get_setting("column-block-bytes") // (8 * n_samples) + n_samples
    )
    n_components = parameters.n_components or DEFAULT_COMPONENTS
    replicate_bytes = 48 * n_bootstrap * n_components * block_features
    return MemoryEstimate(
        estimate.driver + fold_bytes + replicate_bytes,
        estimate.task + 2 * fold_bytes + replicate_bytes,
        "Use fewer features or a smaller n_bootstrap",
    )


def estimate_solver_memory(
    inputs: AlignedViews, solver: SolverName, n_components: int | None
) -> MemoryEstimate:
    feature_count = sum(inputs.feature_counts.values())
    if solver == "tall":
        matrix_bytes = 8 * feature_count**2
        return MemoryEstimate(
            (3 * N_FOLDS + 4) * matrix_bytes,
            (3 * N_FOLDS + 2) * matrix_bytes,
            'Use solver="randomised" or fewer features',
        )
    view_count = len(list_main_views(inputs.feature_counts))
    n_components = min(n_components or DEFAULT_COMPONENTS, inputs.n_samples)
    output_bytes = 8 * feature_count * (4 * n_components + 10)
    if solver == "wide":
        gram_bytes = 8 * inputs.n_samples**2 * (view_count**2 + 3 * view_count + 4)
        advice = 'Use solver="randomised" or fewer samples'
        return MemoryEstimate(gram_bytes + output_bytes, gram_bytes, advice)
    product_bytes = 8 * feature_count * view_count * MAX_SUBSPACE_DIMENSION
    return MemoryEstimate(3 * product_bytes + output_bytes, product_bytes)
