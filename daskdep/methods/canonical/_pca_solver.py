"""The solver for large views with `n_pcs`: their principal components, then the tall solver.

The components of a view depend on that view alone, so all folds and permutations share them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.contract import MemoryEstimate
from daskdep.methods.canonical._eigenproblem import WhiteningOptions, whiten_covariates
from daskdep.methods.canonical._folds import MomentFolds, RowFolds
from daskdep.methods.canonical._scores import ScoreCovariances
from daskdep.methods.canonical._solver import CcaSolver, CoordinateFit, SolverOptions
from daskdep.methods.canonical._step_regression import DesignSums, StepRegression
from daskdep.methods.canonical._subspace import Subspace
from daskdep.methods.canonical._weights import resolve_feature_weights, standardize_with_weights
from daskdep.stats.folds import (
    N_FOLDS,
    SAMPLE_WEIGHTS,
    FoldAssigner,
    get_covariates,
    get_sample_weights,
    list_main_views,
    list_views_with_covariates,
    make_row_fold_assigner,
)
from daskdep.stats.lanczos import LanczosState
from daskdep.stats.linear import MIN_DIVISOR, RANK_TOLERANCE
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep.views.steps.operations import get_float_dtype
from daskdep_workers.kernels.canonical.weighted import (
    FoldMoments,
    ProjectionSums,
    compute_fold_moments,
    compute_projection_sums,
    merge_fold_moments,
)
from daskdep_workers.kernels.seeding import draw_subsample, make_generator
from daskdep_workers.patterns import run_iterations

MAX_UNREDUCED_FEATURES = 256
"""A view with at most this many features keeps them as its coordinates."""
BLOCK_SIZE_MULTIPLE = 32
"""The width of a float32 panel of the sparse products."""
MAX_SUBSAMPLE_VALUES = 2**21
MAX_FLOAT32_CONDITION = 3000
"""Beyond this ratio of eigenvalues, rounding exceeds the default `tol`, so float64 takes over."""
MIN_SEPARATION = 10
"""In standard errors of a singular value."""
STANDARD_ERRORS_PER_TOL = 1000
"""At the default `tol`, a tenth of a standard error. Correlations are then within about 0.002."""


@dataclass(frozen=True)
class PcaSolver(CcaSolver):
    axes: dict[str, np.ndarray]
    """For each reduced view, the weights on its features that give its coordinates."""
    variances: list[np.ndarray]

    def compute_score_covariances(self, fit: CoordinateFit) -> list[ScoreCovariances]:
        """Take one pass."""
        names, views = (
            list_views_with_covariates(self.data),
            zip(self.view_names, fit.weights, strict=True),
        )
        weights = [
            self.axes[name] @ matrix if name in self.axes else matrix for name, matrix in views
        ]
        weights += [np.eye(self.data.views[name].feature_count) for name in names[len(weights) :]]
        sums = self.data.reduce(partial(_sum_projections, names, weights), name="loadings")
        empty = Subspace.create_empty(list(map(len, weights)), [None] * len(fit.weights))
        identities = [np.eye(matrix.shape[1]) for matrix in fit.weights]
        return empty.add_directions(weights, sums).compute_score_covariances(
            identities, self.variances
        )

    def _sum_design(self, regression: StepRegression) -> DesignSums:
        """Take one pass, unless all rows are in memory."""
        assign_folds = make_row_fold_assigner(self.data, self.inputs, N_FOLDS)
        summarize = partial(regression.sum_block, self.view_names, assign_folds)
        blocks = self.data.blocks.map(partial(_project_block, self.axes))
        return super()._sum_design(regression) or blocks.reduce(summarize, name="step_design")


def _sum_projections(
    names: Sequence[str], weights: Sequence[np.ndarray], rows: RowBlock
) -> ProjectionSums:
    return compute_projection_sums(
        [rows[name] for name in names], weights, get_sample_weights(rows)
    )[0]


def list_reduced_views(inputs: AlignedViews, n_pcs: Sequence[float | None]) -> dict[str, int]:
    """Return the PC count of each large view; none unless `n_pcs` has a count for all of them."""
    views = zip(list_main_views(inputs.views), n_pcs, strict=True)
    counts = {
        name: count or 0
        for name, count in views
        if inputs.feature_counts[name] > MAX_UNREDUCED_FEATURES
    }
    return (
        {name: int(count) for name, count in counts.items()}
        if all(count >= 1 for count in counts.values())
        else {}
    )


def estimate_pca_memory(
    inputs: AlignedViews, n_pcs: Sequence[float | None], max_iter: int
) -> MemoryEstimate:
    """The driver keeps a Lanczos block for each pass, and a task holds a few."""
    block_bytes = sum(
        inputs.feature_counts[name]
        * _choose_block_size(count)
        * _choose_dtype(inputs, name).itemsize
        for name, count in list_reduced_views(inputs, n_pcs).items()
    )
    return MemoryEstimate(
        (max_iter + 6) * block_bytes, 8 * block_bytes, "Use fewer features or n_pcs"
    )


def _choose_block_size(pc_count: int) -> int:
    return (pc_count // BLOCK_SIZE_MULTIPLE + 1) * BLOCK_SIZE_MULTIPLE


def _choose_dtype(inputs: AlignedViews, name: str) -> np.dtype:
    return get_float_dtype(inputs.views[name].source.array.dtype)


def build_pca_solver(inputs: AlignedViews, options: SolverOptions) -> PcaSolver:
    """Scan the inputs, find the components in a few passes, and take one for their moments."""
    data = inputs.scan()
    variances = {name: view.variances for name, view in data.views.items()}
    if SAMPLE_WEIGHTS in data.views:
        data, variances = standardize_with_weights(data)
    data, names = data.persist(), list_main_views(data.views)
    feature_weights = resolve_feature_weights(options.feature_weights, data)
    weights_by_view = dict(zip(names, feature_weights, strict=True))
    axes, converged = find_principal_axes(inputs, data, options, weights_by_view)
    counts = [
        axes[name].shape[1] if name in axes else data.views[name].feature_count for name in names
    ]
    indices = draw_subsample(data.n_samples, MAX_SUBSAMPLE_VALUES // sum(counts), data.options.seed)
    assign_folds = make_row_fold_assigner(data, inputs, N_FOLDS)
    summarize = partial(
        _summarize_coordinates, list_views_with_covariates(data), axes, assign_folds, indices
    )
    (moments, sizes), rows = data.reduce(summarize, _merge_summaries, name="moments")
    whitening_options = [
        WhiteningOptions(None if name in axes else weights_by_view[name]) for name in names
    ]
    return PcaSolver(
        inputs,
        data,
        MomentFolds(moments, sizes, counts, whitening_options),
        RowFolds.from_block(
            rows, [rows[name] for name in names], assign_folds(rows), whitening_options
        ),
        rows,
        feature_weights,
        axes,
        [variances[name] for name in names],
        converged=converged,
    )


class PcaState(NamedTuple):
    lanczos: dict[str, LanczosState]
    histories: dict[str, list[np.ndarray]]
    """The leading eigenvalues after each pass."""
    pending_views: list[str]


def find_principal_axes(
    inputs: AlignedViews,
    data: BlockDataset,
    options: SolverOptions,
    feature_weights: Mapping[str, np.ndarray | None],
) -> tuple[dict[str, np.ndarray], bool]:
    """Return the principal axes of the reduced views, and whether they have converged.

    The iteration runs in float32 if a view is float32, and on the residuals of the covariates.
    """
    counts, multipliers, states = list_reduced_views(inputs, options.n_pcs), {}, {}
    for index, (name, count) in enumerate(counts.items()):
        feature_count, weights = data.views[name].feature_count, feature_weights[name]
        dtype = _choose_dtype(inputs, name)
        multipliers[name] = (
            np.ones((1, 1), dtype) if weights is None else weights[:, None].astype(dtype)
        )
        size = min(_choose_block_size(count), feature_count)
        directions = make_generator(data.options.seed, "lanczos", index).random(
            (feature_count, size), np.float32
        )
        states[name] = LanczosState.from_directions(directions.astype(dtype) - 0.5)

    def take_step(state: PcaState) -> PcaState:
        weights = {
            name: state.lanczos[name].next_block * multipliers[name] for name in state.pending_views
        }
        products = _multiply_scatter(data, weights)
        lanczos, histories, pending = dict(state.lanczos), dict(state.histories), []
        for name in weights:
            current = lanczos[name].add_product(products[name] * multipliers[name])
            history = [*histories.get(name, []), current.compute_eigenvalues(counts[name] + 1)]
            if options.max_iter > len(history) and _exceeds_float32(current, history):
                directions = current.compute_eigenvectors(current.blocks[0].shape[1])
                current, history = LanczosState.from_directions(directions), []
            if current.next_block.size and not _has_converged(history, data.n_samples, options.tol):
                pending.append(name)
            lanczos[name], histories[name] = current, history
        return PcaState(lanczos, histories, pending)

    result = run_iterations(
        take_step,
        PcaState(states, {}, list(counts)),
        name="pca",
        max_iter=options.max_iter,
        until=lambda state: not state.pending_views,
    )
    lanczos = result.state.lanczos
    axes = {
        name: lanczos[name].compute_eigenvectors(count) * multipliers[name]
        for name, count in counts.items()
    }
    return axes, result.converged


def _exceeds_float32(state: LanczosState, history: Sequence[np.ndarray]) -> bool:
    """Rounding errors are relative to the largest eigenvalue. The first pass underestimates all."""
    is_float32 = state.blocks[0].dtype == np.float32
    return (
        is_float32
        and len(history) == 2
        and history[-1][0] > MAX_FLOAT32_CONDITION * history[-1][-1]
    )


def _has_converged(history: Sequence[np.ndarray], n_samples: int, tol: float) -> bool:
    """Extrapolate the mean relative change of the singular values geometrically by one pass.

    The last value of each pass is that of the first excluded component. The components near it
    converge slowly, but the data hardly determine them either, so they get a wider tolerance.
    """
    if len(history) < 3 or len(history[-3]) < len(history[-1]):
        return False
    rounding_error = max(RANK_TOLERANCE * len(history[-1]) * history[-1][0], MIN_DIVISOR)
    values, standard_error = (
        np.sqrt(np.maximum(history[-3:], rounding_error)),
        (2 * n_samples) ** -0.5,
    )
    is_separated = values[-1] > values[-1, -1] * (1 + MIN_SEPARATION * standard_error)
    tolerances = tol * np.where(is_separated, 1, max(STANDARD_ERRORS_PER_TOL * standard_error, 1))
    changes = np.abs(np.diff(values, axis=0)) / (values[-1] * tolerances)
    previous_change, change = changes[:, :-1].mean(axis=1)
    return bool(change <= 1 or change**2 <= previous_change)


def _multiply_scatter(
    data: BlockDataset, weights: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Multiply each view's scatter matrix, given the covariates, by its `weights` in one pass."""
    sums, covariate_scatter = data.reduce(partial(_sum_scatter_products, weights), name="pca_pass")
    basis, products = whiten_covariates(covariate_scatter), {}
    for name, matrix in weights.items():
        products[name], covariate_products = np.hsplit(sums[name], [matrix.shape[1]])
        if basis.size:
            explained = covariate_products @ basis
            products[name] = products[name] - explained @ (explained.T @ matrix)
    return products


def _sum_scatter_products(
    weights: Mapping[str, np.ndarray], rows: RowBlock
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    covariates, sample_weights = get_covariates(rows), get_sample_weights(rows)[:, None]
    sums = {}
    for name, matrix in weights.items():
        values = rows[name]
        values = (
            values.astype(matrix.dtype, copy=False) if isinstance(values, np.ndarray) else values
        )
        projections = np.hstack(
            [values @ matrix, covariates], dtype=matrix.dtype, casting="same_kind"
        )
        projections *= sample_weights.astype(matrix.dtype)
        sums[name] = (projections.T @ values).T
    return sums, covariates.T @ (covariates * sample_weights)


def _project_block(axes: Mapping[str, np.ndarray], rows: RowBlock) -> RowBlock:
    projections = {name: rows[name] @ matrix for name, matrix in axes.items()}
    return RowBlock(rows.indices, rows.values | projections).to_dense()


def _summarize_coordinates(
    names: Sequence[str],
    axes: Mapping[str, np.ndarray],
    assign_folds: FoldAssigner,
    subsample_indices: np.ndarray,
    rows: RowBlock,
) -> tuple[FoldMoments, RowBlock]:
    rows = _project_block(axes, rows)
    arrays = [rows[name] for name in names]
    moments = compute_fold_moments(arrays, get_sample_weights(rows), assign_folds(rows), N_FOLDS)
    return moments, rows.select_samples(subsample_indices)


def _merge_summaries(
    first: tuple[FoldMoments, RowBlock], second: tuple[FoldMoments, RowBlock]
) -> tuple[FoldMoments, RowBlock]:
    return merge_fold_moments(first[0], second[0]), concatenate_blocks([first[1], second[1]])
