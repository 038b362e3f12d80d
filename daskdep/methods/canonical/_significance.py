"""Chooses a valid test of the canonical correlations, and the rows to run it on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from daskdep.contract import Output
from daskdep.methods.canonical._cross_fitting import (
    MAX_FITTED_RIDGES,
    combine_tests,
    fit_ridge_weights,
    make_cross_fitted_test,
)
from daskdep.methods.canonical._model import CcaModel
from daskdep.methods.canonical._null_traces import MAX_GRAM_ROWS
from daskdep.methods.canonical._permutation import (
    PermutationStepTest,
    StepDownOptions,
    StepTest,
)
from daskdep.methods.canonical._solver import MIN_ROWS_PER_FEATURE, CcaSolver, SolverOptions
from daskdep.methods.canonical._step_down import (
    LARGE_SAMPLE_PERMUTATIONS,
    HeldoutScores,
    SignificanceResult,
    choose_permutation_count,
    make_heldout_test,
    make_untested_step_notes,
    prepare_samples,
    run_step_down_test,
)
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import (
    N_FOLDS,
    Split,
    has_independent_rows,
    list_main_views,
    make_training_counts,
)
from daskdep.stats.resampling import combine_p_values
from daskdep.stats.wilks import compute_wilks_p_values, estimate_variance_inflation, has_light_tails
from daskdep.views import AlignedViews

HELDOUT_SCORE_RIDGE = 0.1
"""Relative to the mean variance of the held-out scores."""
MIN_FOLD_PERMUTATIONS = N_FOLDS * (LARGE_SAMPLE_PERMUTATIONS + 1) - 1
"""With this many, one fold alone can give the smallest p-value, and the others need no fit."""
DIAGNOSTIC_ROWS = 4096
"""The subsample that suffices to check a large input's tails, or its scores' seasonal cycle."""

P_VALUE_OUTPUTS = {
    "p_value": Output(("component",), "P-value of this and all later correlations being 0")
}
TEST_OUTPUTS = P_VALUE_OUTPUTS | {
    "singular_value": Output(("component",), "Correlation with the ridge added to the variances")
}

type ComputeFeatures = Callable[[ExchangeableSample], list[np.ndarray]]
"""Maps the views of an exchangeable sample to the features that are tested."""


class PermutationLimits(NamedTuple):
    """The views are permuted in full if they are within `rows` or within `products`."""

    rows: int
    products: int
    """The number of rows times the number of pairs of features."""
    subsample_rows: int
    subsample_values: int

    def is_exceeded(self, row_count: int, ranks: Sequence[int]) -> bool:
        pair_count = sum(first * second for first, second in combinations(ranks, 2))
        return row_count > self.rows and row_count * pair_count > self.products


DEFAULT_LIMITS = PermutationLimits(1500, 2**22, 2**15, 2**21)
EXPLICIT_LIMITS = PermutationLimits(MAX_GRAM_ROWS, 2**28, 2**17, 2**24)
"""These apply if `n_permutations` is given."""


def choose_test_subsample_size(
    inputs: AlignedViews, n_permutations: int | None, *, has_gaussian_null: bool = False
) -> int:
    """Return the number of rows that the first pass must keep for a test.

    A test with a Gaussian null needs rows only to check that null.
    """
    limits = EXPLICIT_LIMITS if n_permutations else DEFAULT_LIMITS
    size = min(
        limits.subsample_values // sum(inputs.feature_counts.values()), limits.subsample_rows
    )
    size = max(size, limits.rows)
    if n_permutations == 0 or (
        n_permutations is None and has_gaussian_null and inputs.n_samples > size
    ):
        return min(size, DIAGNOSTIC_ROWS)
    return size


def expects_wilks_test(inputs: AlignedViews, options: SolverOptions) -> bool:
    """Predict before the first pass whether Wilks' test applies, allowing for 50% empty rows."""
    feature_counts = [
        inputs.feature_counts[name] for name in list_main_views(inputs.feature_counts)
    ]
    return (
        inputs.options.missing == "error"
        and has_independent_rows(inputs)
        and _allows_wilks_test(options, inputs.n_samples / 2, feature_counts)
    )


def _allows_wilks_test(options: SolverOptions, n_samples: float, ranks: Sequence[int]) -> bool:
    """Wilks' test is about the views, not the ridge, so it is used wherever it has power.

    Only the shapes decide. A rule that depended on the chosen ridge would amount to two tests.
    """
    x_rank, y_rank = sorted(ranks)[-2:]
    total = x_rank + y_rank
    min_samples = min(MIN_ROWS_PER_FEATURE * total, max(x_rank * y_rank, 3 * total))
    return n_samples >= min_samples or all(ridge == 0 for ridge in options.ridges)


def has_gaussian_null(model: CcaModel) -> bool:
    """Return whether the rows are independent, and no two views both have heavy tails."""
    solver = model.solver
    if not (solver.is_exact and solver.has_independent_rows):
        return False
    return has_light_tails(model.whitened_subsample, solver.data.n_samples)


def run_significance_test(
    model: CcaModel, options: SolverOptions, n_permutations: int | None
) -> SignificanceResult:
    """Run Wilks' test where it is valid and no permutations are requested; else permute."""
    whitened = model.whitened
    if (
        n_permutations
        or model.solver.data.has_imputed_values
        or not _allows_wilks_test(options, whitened.n_samples, whitened.ranks)
        or not has_gaussian_null(model)
    ):
        return run_permutation_test(model, model.n_components, n_permutations)
    by_pair = np.full((len(whitened.cross_covariances), model.n_components), np.nan)
    for row, (pair, matrix) in zip(by_pair, whitened.cross_covariances.items(), strict=True):
        correlations, (x_rank, y_rank) = np.linalg.svd(matrix, compute_uv=False), matrix.shape
        inflation = estimate_variance_inflation(*(model.whitened_subsample[view] for view in pair))
        p_values = compute_wilks_p_values(
            correlations, whitened.n_samples, x_rank, y_rank, inflation
        )
        row[: len(p_values)] = p_values[: len(row)]
    p_values = combine_p_values(by_pair)
    return SignificanceResult(p_values, {"test": "wilks"}, make_untested_step_notes(p_values))


def run_permutation_test(
    model: CcaModel,
    n_components: int,
    n_permutations: int | None,
    *,
    min_permutations: int = 0,
    compute_features: ComputeFeatures | None = None,
) -> SignificanceResult:
    """Permute the subsample in full, or above the limits its held-out scores.

    With `compute_features`, the scheme conditions the views as given instead of the coordinates.
    """
    if n_permutations == 0:
        return SignificanceResult.from_skipped_test(n_components, "n_permutations=0")
    solver, ranks = model.solver, model.whitened.ranks
    limits = EXPLICIT_LIMITS if n_permutations else DEFAULT_LIMITS
    # Moments of the training folds can fit the weights only if the rows need no conditioning.
    uses_moments = solver.scheme.has_independent_rows and not compute_features
    solver = solver.enlarge_subsample(choose_test_subsample_size(solver.inputs, n_permutations))
    row_count = int(np.count_nonzero(solver.subsample.sample_weights))
    count = max(choose_permutation_count(n_permutations, row_count), min_permutations)
    options = StepDownOptions(n_components, count, solver.data.options.seed)
    if not solver.is_exact or (uses_moments and limits.is_exceeded(row_count, ranks)):
        options = options._replace(n_permutations=max(count, MIN_FOLD_PERMUTATIONS))
        test = combine_tests(_list_heldout_tests(model, solver, options), 1 / (count + 1))
        return run_step_down_test(solver.scheme, [test], options, row_count)
    samples, ridges = prepare_model_samples(model, solver, compute_features)
    options = options._replace(relative_ridges=ridges, ridge_index=model.validation.best_index)
    tests = [make_linear_test(sample, options, limits) for sample in samples]
    return run_step_down_test(solver.scheme, tests, options, row_count)


def make_linear_test(
    sample: ExchangeableSample, options: StepDownOptions, limits: PermutationLimits = DEFAULT_LIMITS
) -> StepTest:
    if limits.is_exceeded(sample.row_count, [view.shape[1] for view in sample.views]):
        return make_cross_fitted_test(sample, options)
    return PermutationStepTest(sample, options)


def prepare_model_samples(
    model: CcaModel, solver: CcaSolver, compute_features: ComputeFeatures | None = None
) -> tuple[list[ExchangeableSample], np.ndarray]:
    """Return the exchangeable samples of the subsample of `solver`, and their relative ridges."""
    is_tested, ridges = solver.subsample.sample_weights > 0, _compute_relative_ridges(model)
    rows = solver.subsample_block.take(is_tested)
    if compute_features:
        views = [rows[name] for name in solver.view_names]
        samples = prepare_samples(solver.scheme, rows, views, is_nonlinear=True)
        return [replace(sample, views=compute_features(sample)) for sample in samples], ridges
    whitenings = model.whitened.whitenings
    bases = [basis / np.sqrt(norms) if ridges.any() else basis for basis, norms in whitenings]
    views = list(map(np.matmul, solver.subsample.select_rows(is_tested).views, bases))
    return prepare_samples(solver.scheme, rows, views), ridges


def _list_heldout_tests(
    model: CcaModel, solver: CcaSolver, options: StepDownOptions
) -> list[StepTest]:
    """Return a test for each split and ridge. The weights come from the moments of all rows."""
    folds, subsample, candidates = (
        model.unrefined_solver.folds,
        solver.subsample,
        model.ridge_candidates,
    )

    @cache
    def fit_split(split: Split) -> list[tuple[np.ndarray, ...]]:
        counts = make_training_counts(split, len(folds.sizes))
        training = folds.whiten_views(counts, for_ridge=bool(candidates.any()))
        return fit_ridge_weights(training, candidates, options.max_steps)

    def compute_scores(split: Split, ridge_index: int) -> HeldoutScores:
        is_tested = np.isin(subsample.fold_indices, split) & (subsample.sample_weights > 0)
        views, weights = subsample.select_rows(is_tested).views, fit_split(split)[ridge_index]
        return solver.subsample_block.take(is_tested), list(map(np.matmul, views, weights))

    ridge = HELDOUT_SCORE_RIDGE * len(subsample) / (len(solver.tested_splits) * options.max_steps)
    options = options._replace(relative_ridges=np.full((1, 1), ridge))
    return [
        make_heldout_test(solver.scheme, partial(compute_scores, split, ridge_index), options)
        for split in solver.tested_splits
        for ridge_index in range(min(len(candidates), MAX_FITTED_RIDGES))
    ]


def _compute_relative_ridges(model: CcaModel) -> np.ndarray:
    total_variances = model.solver.compute_total_variances(model.whitened)
    return np.asarray(model.ridge_candidates * model.whitened.n_samples / total_variances)
