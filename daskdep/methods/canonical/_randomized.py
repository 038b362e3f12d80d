"""The solver for many samples and many features, whose coordinates span a subspace of each view.

The subspace is first expanded on four fifths of the rows (the sketch), so that the other rows can
choose the ridge and validate the result. It is then refined on all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.canonical._cross_validation import RidgeValidation
from daskdep.methods.canonical._davidson import BlockDavidsonSolver, DavidsonState
from daskdep.methods.canonical._eigenproblem import WhitenedViews, solve_eigenproblem
from daskdep.methods.canonical._folds import RowFolds
from daskdep.methods.canonical._scores import ScoreCovariances
from daskdep.methods.canonical._solver import CcaSolver, CoordinateFit, SolverOptions
from daskdep.methods.canonical._step_regression import StepRegression
from daskdep.methods.canonical._subspace import Subspace
from daskdep.methods.canonical._weights import resolve_feature_weights, standardize_with_weights
from daskdep.stats.folds import (
    GROUPS,
    MIN_VALIDATED_ROWS,
    SAMPLE_WEIGHTS,
    FoldAssigner,
    get_sample_weights,
    list_main_views,
    list_views_with_covariates,
    make_row_fold_assigner,
    make_training_counts,
    select_fold_blocks,
)
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.kernels.canonical.weighted import (
    FoldMoments,
    ProjectionSums,
    compute_fold_moments,
    compute_projection_sums,
    merge_fold_moments,
)
from daskdep_workers.kernels.seeding import draw_row_uniforms
from daskdep_workers.patterns import add_summaries

FOLD_COUNT = 10
VALIDATION_FOLD_COUNT = 2
RUN_COUNT = 100
"""Random folds consist of this many runs of consecutive rows, so that passes can skip blocks."""
MIN_STABLE_PASSES = 2
SKETCH_TOLERANCE = 0.01
TEST_SUBSAMPLE_SIZE = 16_384
"""The expected maximum number of validation rows that are kept for permutation tests."""
MIN_REFINED_Z_SCORE = 4
"""Of the held-out correlation. Components of pure noise never converge, so they are not refined."""


@dataclass(frozen=True)
class RandomizedSolver(CcaSolver):
    davidson: BlockDavidsonSolver
    subspace: Subspace

    max_validation_folds = VALIDATION_FOLD_COUNT
    tested_splits = (tuple(range(VALIDATION_FOLD_COUNT)),)
    is_exact = False

    @property
    def min_relative_ridge(self) -> float:
        """The subspace also regularizes, so smaller ridges would validate too favorably."""
        ridges = self.davidson.estimate_ridges(self.subspace)
        return float(max(ridges * self.data.n_samples / self.davidson.total_variances)) / 2

    def refine_coordinates(self, ridges: np.ndarray, heldout_correlation: np.ndarray) -> CcaSolver:
        validation_row_count = self.folds.sizes[:VALIDATION_FOLD_COUNT].sum()
        pc_counts = [options.n_pcs for options in self.folds.options]
        must_converge = heldout_correlation > MIN_REFINED_Z_SCORE / np.sqrt(validation_row_count)
        must_converge |= any(pc_counts)
        subspace, converged = self.davidson.expand_subspace(
            self.davidson.solve_in_subspace(self.subspace, ridges),
            self.data.blocks,
            until=partial(_has_converged, np.flatnonzero(must_converge), self.davidson.options.tol),
            name="refine",
            ridges=ridges,
        )
        folds = subspace.to_folds(pc_counts)
        return replace(self, folds=folds, subspace=subspace, converged=converged)

    def correct_validation(
        self, validation: RidgeValidation, ridges: np.ndarray
    ) -> RidgeValidation:
        """Correlate the validation rows' scores after regressing the steps' design out of them.

        The sketch has seen each calendar period's sum over those rows, but not these residuals.
        """
        if (regression := StepRegression.from_dataset(self.data, 1)) is None:
            return validation
        counts = make_training_counts(self.tested_splits[0], len(self.folds.sizes))
        training = self.folds.whiten_views(counts, for_ridge=bool(ridges.any()))
        n_components, rows = validation.score_products.shape[1], self.subsample
        weights = solve_eigenproblem(training, ridges[None], n_components).weights
        scores = rows.compute_scores(training, [by_ridge[0] for by_ridge in weights])
        indices = self.subsample_block.indices
        residuals = regression.refit_rows(indices, replace(rows, views=scores), np.ones(1)).views
        stacked = np.stack(residuals, axis=-1).swapaxes(0, 1)
        products = stacked.mT @ (stacked * rows.sample_weights[:, None])
        if len(rows) - np.linalg.matrix_rank(regression.make_design(indices)) < MIN_VALIDATED_ROWS:
            products *= np.nan
        return RidgeValidation(validation.best_index, products[None], rows.sizes)

    def compute_total_variances(self, whitened: WhitenedViews) -> list[float]:
        in_subspace = super().compute_total_variances(whitened)
        views = zip(self.folds.options, in_subspace, self.davidson.total_variances, strict=True)
        return [reduced if options.n_pcs else total for options, reduced, total in views]

    def get_view_ranks(self, whitened: WhitenedViews) -> list[int]:
        views = zip(self.folds.options, whitened.ranks, self.view_names, strict=True)
        max_rank = whitened.n_samples - 1
        return [
            rank if options.n_pcs else min(self.data.views[name].feature_count, max_rank)
            for options, rank, name in views
        ]

    def compute_score_covariances(self, fit: CoordinateFit) -> list[ScoreCovariances]:
        return self.subspace.compute_score_covariances(fit.weights, self.davidson.variances)


class ValidationSummary(NamedTuple):
    """The statistics of the validation folds, in the coordinates of the sketch."""

    sums: ProjectionSums
    fold_moments: FoldMoments
    subsample: RowBlock
    """The rows that are tested."""


def build_randomized_solver(inputs: AlignedViews, options: SolverOptions) -> RandomizedSolver:
    """Scan the inputs, sketch in a few passes, and take one pass over the validation folds."""
    data, variances = _scan_inputs(inputs)
    names = list_main_views(data.views)
    feature_weights = resolve_feature_weights(options.feature_weights, data)
    davidson = BlockDavidsonSolver(data, options, feature_weights, variances)
    run_length = max(data.n_samples // RUN_COUNT, 1)
    assign_folds = make_row_fold_assigner(data, inputs, FOLD_COUNT, run_length=run_length)
    sketch, _ = davidson.expand_subspace(
        davidson.initialize_state(),
        select_fold_blocks(data, assign_folds, range(VALIDATION_FOLD_COUNT, FOLD_COUNT)),
        until=partial(_is_sketch_complete, len(names)),
        name="sketch",
        row_filter=partial(_mask_training_rows, assign_folds),
    )
    sums, (moments, sizes), rows = _reduce_validation_folds(data, assign_folds, sketch)
    training = sketch.to_folds()
    folds = replace(
        training, moments=moments + training.moments, sizes=np.r_[sizes, training.sizes]
    )
    subsample = RowFolds.from_block(rows, [rows[name] for name in names], np.zeros(len(rows), int))
    subspace = sketch.add_rows(sums)
    return RandomizedSolver(
        inputs, data, folds, subsample, rows, feature_weights, davidson, subspace, converged=False
    )


def _scan_inputs(inputs: AlignedViews) -> tuple[BlockDataset, list[np.ndarray]]:
    """Return the persisted data and the feature variances of each main view."""
    groups = inputs.views[GROUPS].classes if GROUPS in inputs.views else None
    data = inputs.scan()
    if data.n_samples < FOLD_COUNT or (groups is not None and len(groups) <= VALIDATION_FOLD_COUNT):
        raise InputError(
            f'solver="randomised" holds out validation folds, which requires at least {FOLD_COUNT} '
            f"samples and, with groups, at least {VALIDATION_FOLD_COUNT + 1} groups."
        )
    variances = {name: np.ones(view.feature_count) for name, view in data.views.items()}
    if SAMPLE_WEIGHTS in data.views or not data.options.scale:
        data, variances = standardize_with_weights(data)
    return data.persist(), [variances[name] for name in list_main_views(data.views)]


def _mask_training_rows(assign_folds: FoldAssigner, rows: RowBlock) -> np.ndarray:
    return assign_folds(rows) >= VALIDATION_FOLD_COUNT


def _is_sketch_complete(view_count: int, state: DavidsonState) -> bool:
    is_stable = state.stable_pass_count >= MIN_STABLE_PASSES
    return is_stable and state.eigenvalue_changes.max() < SKETCH_TOLERANCE * (view_count - 1)


def _has_converged(components: np.ndarray, tol: float, state: DavidsonState) -> bool:
    return bool((state.eigenvalue_changes <= tol * state.eigenvalues)[components].all())


def _reduce_validation_folds(
    data: BlockDataset, assign_folds: FoldAssigner, sketch: Subspace
) -> ValidationSummary:
    summarize = partial(
        summarize_validation_rows,
        list_views_with_covariates(data),
        sketch.to_weights(sketch.bases),
        assign_folds,
        TEST_SUBSAMPLE_SIZE * FOLD_COUNT / VALIDATION_FOLD_COUNT / data.n_samples,
        data.options.seed,
    )
    blocks = select_fold_blocks(data, assign_folds, range(VALIDATION_FOLD_COUNT))
    return blocks.reduce(summarize, merge_validation_summaries, name="held_out")


def summarize_validation_rows(
    names: Sequence[str],
    weights: Sequence[np.ndarray],
    assign_folds: FoldAssigner,
    subsample_fraction: float,
    seed: int,
    rows: RowBlock,
) -> ValidationSummary:
    rows = rows.take(assign_folds(rows) < VALIDATION_FOLD_COUNT)
    folds, sample_weights = assign_folds(rows), get_sample_weights(rows)
    arrays = [rows[name] for name in names]
    sums, coordinates = compute_projection_sums(arrays, weights, sample_weights)
    moments = compute_fold_moments(coordinates, sample_weights, folds, VALIDATION_FOLD_COUNT)
    is_kept = draw_row_uniforms(rows.indices, seed, "tested") < subsample_fraction
    projected = RowBlock(rows.indices, rows.values | dict(zip(names, coordinates, strict=True)))
    return ValidationSummary(sums, moments, projected.take(is_kept))


def merge_validation_summaries(
    first: ValidationSummary, second: ValidationSummary
) -> ValidationSummary:
    return ValidationSummary(
        add_summaries(first.sums, second.sums),
        merge_fold_moments(first.fold_moments, second.fold_moments),
        concatenate_blocks([first.subsample, second.subsample]),
    )
