"""Dependent component analysis (Klami 2008, section 3.2.2)."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field

from daskdep.contract import (
    Example,
    Fit,
    MemoryEstimate,
    NonNegativeInt,
    Output,
    PositiveFloat,
    PositiveInt,
    method,
)
from daskdep.errors import InputError
from daskdep.methods.canonical._eigenproblem import WhitenedViews
from daskdep.methods.canonical._folds import RowFolds, set_pc_counts
from daskdep.methods.canonical._information_search import (
    Deflation,
    InformationLoss,
    SearchOptions,
    extract_components,
)
from daskdep.methods.canonical._information_test import run_information_test
from daskdep.methods.canonical._model import MODEL_OUTPUTS, CanonicalComponents, reduce_views
from daskdep.methods.canonical._mutual_information import ParzenInformation
from daskdep.methods.canonical._scores import (
    LINEAR_OUTPUTS,
    OutputValues,
    compute_score_correlation,
    make_component_cap_notes,
    transform_linear,
)
from daskdep.methods.canonical._seasonality import make_seasonality_notes
from daskdep.methods.canonical._solver import (
    CcaSolver,
    PcCount,
    SolverOptions,
)
from daskdep.methods.canonical._solver_selection import (
    SolverName,
    build_solver,
    choose_solver,
    estimate_solver_memory,
)
from daskdep.methods.canonical._step_regression import StepRegression
from daskdep.stats.design_inputs import DESIGN_INPUTS
from daskdep.stats.folds import COVARIATES, MIN_VALIDATED_ROWS, list_main_views
from daskdep.views import AlignedViews, RowBlock, ViewSpec
from daskdep_workers.kernels.compiled import COMPILER_BYTES

MIN_SEARCH_ROWS = 4096
MAX_SEARCH_ROWS = 2**14
SEARCH_ROWS_PER_FEATURE = 100
MIN_ROWS_PER_PC = 5
MAX_BLOCK_ROWS = 2**16
MAX_LIVE_GRIDS = 6
"""The number of joint density grids that one evaluation holds at once."""

OUTPUTS = LINEAR_OUTPUTS | {
    "mutual_information": Output(("component",), "Parzen estimate for the scores, in nats"),
    "heldout_mutual_information": Output(("component",), "Parzen estimate on held-out samples"),
    "p_value": Output(("component",), "P-value of fewer components being dependent"),
    "{view}/covariate_slopes": MODEL_OUTPUTS["{view}/covariate_slopes"],
    "converged": Output((), "Whether every component reached the tolerance"),
}


class _MemoryParameters(Protocol):
    n_components: int
    bandwidth: float | None


def _make_example(rng: np.random.Generator) -> Example:
    x, y = rng.standard_normal((2, 200, 3))
    y[:, 0] = x[:, 0] ** 2 + y[:, 0] / 4
    return Example({"x": x, "y": y}, {"n_components": 1, "n_restarts": 3})


def _estimate_memory(inputs: AlignedViews, parameters: _MemoryParameters) -> MemoryEstimate:
    solver = estimate_solver_memory(inputs, _choose_direct_solver(inputs), parameters.n_components)
    n_samples, names = inputs.n_samples, list_main_views(inputs.feature_counts)
    rank = min(sum(inputs.feature_counts.values()), n_samples)
    subsample_bytes = 24 * min(_choose_subsample_size(inputs), n_samples) * rank
    information = ParzenInformation(names, n_samples, parameters.bandwidth)
    node_count = information.grid.nodes_per_axis**information.joint_dimensions
    search_bytes = subsample_bytes + 8 * MAX_LIVE_GRIDS * node_count
    return MemoryEstimate(
        COMPILER_BYTES + solver.driver + search_bytes,
        solver.task + search_bytes,
        "Use fewer features or a larger bandwidth",
    )


@method(
    inputs=(ViewSpec("views", is_variadic=True), *DESIGN_INPUTS),
    outputs=OUTPUTS,
    example=_make_example,
    memory=_estimate_memory,
    transform=transform_linear,
)
def deca(
    inputs: AlignedViews,
    *,
    n_components: PositiveInt = 2,
    deflation: Deflation = "uncorrelated",
    bandwidth: Annotated[float, Field(ge=0.05, le=3)] | None = None,
    n_pcs: PcCount = None,
    n_restarts: PositiveInt = 8,
    max_iter: PositiveInt = 200,
    tol: PositiveFloat = 1e-6,
    n_permutations: NonNegativeInt | None = None,
    scores: bool = True,
) -> Fit:
    """Dependent component analysis: the linear projections with the most mutual information.

    One component at a time maximizes the leave-one-out Parzen estimate of the scores' mutual
    information (Klami 2008, section 3.2.2), which also detects nonlinear dependence.

    Parameters
    ----------
    covariates
        Variables that are regressed out of the views before the fit. The test also conditions on
        nonlinear functions of them.
    groups
        Labels of dependent samples, which are held out together. Dependence is tested within the
        groups and between their means.
    n_components
        The number of components.
    deflation
        The constraint between the components of a view: "uncorrelated" scores, or "orthogonal"
        weights on the scaled features.
    bandwidth
        The bandwidth of the Parzen kernel, for scores of unit variance. By default Scott's rule,
        n^(-1/6) for two views.
    n_pcs
        Reduce each view to this number of principal components, or fraction of its variance. By
        default the views are reduced only as needed to have five samples per feature.
    n_restarts
        The number of starting points for each component.
    max_iter
        The maximum number of L-BFGS steps for each component.
    tol
        A component has converged when two consecutive steps each gain less than this, in nats.
    n_permutations
        The minimum number of permutations in the test, or 0 for none. By default 1023, or 255 above
        500 samples.
    scores
        Whether to return each sample's scores.

    Examples
    --------
    >>> import daskdep, numpy as np
    >>> x, y = np.random.default_rng(0).normal(size=(2, 500, 3))
    >>> y[:, 0] = x[:, 1] ** 2 + y[:, 0] / 4
    >>> abs(daskdep.deca(x, y, n_components=1)["x/loadings"].values.ravel()).argmax().item()
    1
    """
    options = SolverOptions.from_parameters(inputs, n_components, 0, n_pcs)
    solver_name, subsample_size = _choose_direct_solver(inputs), _choose_subsample_size(inputs)
    solver = build_solver(inputs, solver_name, options, subsample_size)
    data = solver.data
    whitened, notes = _whiten_views(reduce_views(solver, options.n_pcs))
    bases = [whitening.basis for whitening in whitened.whitenings]
    ranks, names = whitened.ranks, solver.view_names
    if not (count := min(n_components, *ranks)):
        raise InputError(
            f"{names[ranks.index(0)]} has no variance after the covariates are applied."
        )
    search = SearchOptions(
        count, deflation, bandwidth, n_restarts, max_iter, tol, data.options.seed
    )

    subsample = solver.subsample
    slopes = dict(zip(names, whitened.covariate_slopes, strict=True))
    values = dict(zip(names, subsample.views, strict=True)) | {COVARIATES: subsample.covariates}
    rows = _remove_covariates(slopes, RowBlock(np.arange(len(subsample)), values))
    full_loss = _make_full_loss(solver, rows, slopes, bases, bandwidth)
    weights, information, converged = extract_components(rows, bases, search, full_loss)
    is_heldout = subsample.fold_indices == 0
    outputs = _validate_on_fold(_refit_steps(solver, rows, is_heldout), is_heldout, bases, search)
    test = run_information_test(solver, bases, search, n_permutations)

    outputs |= _make_outputs(solver, weights, scores=scores)
    outputs |= {"mutual_information": information, "converged": converged, "p_value": test.p_values}
    bandwidth = full_loss.information.grid.bandwidth
    chosen = {"n_components": count, "bandwidth": bandwidth, "n_pcs": ranks}
    notes += make_component_cap_notes(n_components, count, names, ranks)
    notes += make_seasonality_notes(
        data, solver.subsample_block.indices, rows[names[0]] @ weights[0]
    )
    return Fit(data, outputs, chosen | test.chosen, notes + test.notes)


def _choose_direct_solver(inputs: AlignedViews) -> SolverName:
    if (solver := choose_solver(inputs)) == "randomised":
        shapes = ", ".join(
            f"{name} {inputs.n_samples:,} × {count:,}"
            for name, count in inputs.feature_counts.items()
        )
        raise InputError(f"deca cannot whiten {shapes}. Use fewer features or fewer samples.")
    return solver


def _choose_subsample_size(inputs: AlignedViews) -> int:
    size = SEARCH_ROWS_PER_FEATURE * sum(inputs.feature_counts.values())
    return max(MIN_SEARCH_ROWS, min(size, MAX_SEARCH_ROWS))


def _whiten_views(solver: CcaSolver) -> tuple[WhitenedViews, list[str]]:
    """Whiten the views. With too few rows, those without `n_pcs` are reduced to a common rank."""
    pc_counts = [options.n_pcs for options in solver.folds.options]
    views = zip(pc_counts, solver.folds.feature_counts, strict=True)
    ranks = np.array([pc_count or feature_count for pc_count, feature_count in views])
    total_ranks = np.minimum(np.arange(1, ranks.max() + 1)[:, None], ranks).sum(axis=1)
    max_rank, notes = (
        max(int((total_ranks <= solver.data.n_samples / MIN_ROWS_PER_PC).sum()), 2),
        [],
    )
    for view, name in enumerate(solver.view_names):
        if pc_counts[view] is None and ranks[view] > max_rank:
            pc_counts[view] = max_rank
            notes.append(
                f"{name} is reduced to {max_rank} principal components, because "
                f"n_samples={solver.data.n_samples:,} is too small for more."
            )
    return set_pc_counts(solver.folds, pc_counts).whiten_views(for_ridge=False), notes


def _remove_covariates(slopes: Mapping[str, np.ndarray], rows: RowBlock) -> RowBlock:
    """Return the residuals of the views in `slopes`, without the side inputs."""
    residuals = {
        name: rows[name] - rows[COVARIATES] @ matrix if matrix.size else rows[name]
        for name, matrix in slopes.items()
    }
    return RowBlock(rows.indices, residuals)


def _make_full_loss(
    solver: CcaSolver,
    rows: RowBlock,
    slopes: Mapping[str, np.ndarray],
    bases: Sequence[np.ndarray],
    bandwidth: float | None,
) -> InformationLoss:
    """Return the loss on all rows, which takes passes unless the subsample `rows` holds them."""
    if len(rows) == solver.data.n_samples:
        return InformationLoss.from_rows(rows, bases, bandwidth)
    information = ParzenInformation(solver.view_names, solver.data.n_samples, bandwidth)
    blocks = solver.data.persist(MAX_BLOCK_ROWS).blocks
    if COVARIATES in solver.data.views:
        blocks = blocks.map(partial(_remove_covariates, slopes))
    return InformationLoss(information, blocks, bases)


def _refit_steps(solver: CcaSolver, rows: RowBlock, is_heldout: np.ndarray) -> RowBlock:
    if (regression := StepRegression.from_dataset(solver.data, 2)) is None:
        return rows
    folds = RowFolds.from_block(rows, [*rows.values.values()], is_heldout.astype(int))
    views = regression.refit_rows(solver.subsample_block.indices, folds, np.array([1, 0])).views
    return RowBlock(rows.indices, dict(zip(rows.values, views, strict=True)))


def _validate_on_fold(
    rows: RowBlock, is_heldout: np.ndarray, bases: Sequence[np.ndarray], options: SearchOptions
) -> OutputValues:
    """Repeat the search without the held-out rows, and evaluate it on them."""
    information, correlation = np.full((2, options.n_components), np.nan)
    if min(is_heldout.sum(), (~is_heldout).sum()) >= MIN_VALIDATED_ROWS:
        weights = extract_components(rows.take(~is_heldout), bases, options).weights
        by_view = map(np.matmul, rows.values.values(), weights)
        scores = np.stack([view_scores.T for view_scores in by_view], axis=-1)
        training, heldout = scores[:, ~is_heldout], scores[:, is_heldout]
        heldout = heldout * np.where(training[..., :1].mT @ training < 0, -1, 1)
        correlation = compute_score_correlation(heldout.mT @ heldout)
        for component, columns in enumerate(heldout):
            views = dict(zip(rows.values, columns.T[..., None], strict=True))
            block, unit_bases = RowBlock(rows.indices[is_heldout], views), [np.eye(1)] * len(views)
            loss = InformationLoss.from_rows(block, unit_bases, options.bandwidth)
            information[component] = -loss(np.ones(len(views)))[0]
    return {"heldout_mutual_information": information, "heldout_correlation": correlation}


def _make_outputs(solver: CcaSolver, weights: list[np.ndarray], *, scores: bool) -> OutputValues:
    """Choose the signs so that every view's score correlates positively with the first view's."""
    counts, oriented = np.ones(len(solver.folds.sizes), int), weights[:1]
    for view in range(1, len(weights)):
        only_view = [matrix * (other == view) for other, matrix in enumerate(weights)]
        between = solver.folds.compute_score_covariances(counts, only_view)[0].between
        oriented.append(weights[view] * np.where((weights[0] * between).sum(axis=0) < 0, -1, 1))
    components = CanonicalComponents.from_weights(solver, oriented)
    outputs = components.make_outputs(solver)
    if scores:
        outputs |= solver.compute_scores(*components)
    return outputs
