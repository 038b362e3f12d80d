"""Tests of projections that are fitted to one half of the rows and evaluated on the other."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from daskdep.methods.canonical._eigenproblem import WhitenedViews, solve_eigenproblem
from daskdep.methods.canonical._permutation import (
    PermutationStepTest,
    StepDownOptions,
    StepTest,
    select_evenly_spaced,
    whiten_sample,
)
from daskdep.stats.exchangeable import ExchangeableSample, center_strata, orthonormalize
from daskdep.stats.resampling import MIN_RESIDUAL_DOF
from daskdep_workers.kernels.seeding import make_generator

MAX_FITTED_RIDGES = 3


def make_cross_fitted_test(sample: ExchangeableSample, options: StepDownOptions) -> StepTest:
    """Test each half's scores under the other half's ridge CCA."""
    tests, score_options = [], StepDownOptions(*options[:3])
    for training, heldout in split_sample(sample, options.seed):
        _, whitened, ridges = whiten_sample(training, options.relative_ridges)
        for weights in fit_ridge_weights(whitened, ridges, options.max_steps):
            scores = list(map(np.matmul, heldout.views, weights))
            tests.append(PermutationStepTest(replace(heldout, views=scores), score_options))
    return combine_tests(tests)


def fit_ridge_weights(
    training: WhitenedViews, candidates: np.ndarray, n_components: int
) -> list[tuple[np.ndarray, ...]]:
    """Return the weights for a few ridges. The cross-validated one depends on the tested rows."""
    ridges = select_evenly_spaced(candidates, MAX_FITTED_RIDGES)
    return list(zip(*solve_eigenproblem(training, ridges, n_components).weights, strict=True))


def combine_tests(tests: Sequence[StepTest], min_p_value: float = 0) -> StepTest:
    """Combine tests of the same rows by Simes' rule, which allows for positive dependence.

    Further tests can only lower the result, so they are skipped once it reaches `min_p_value`.
    """
    return partial(_compute_simes_p_value, tests, min_p_value)


def _compute_simes_p_value(tests: Sequence[StepTest], min_p_value: float, step: int) -> float:
    p_values, combined = np.empty(0), np.nan
    for test in tests:
        p_values = np.sort(np.append(p_values, test(step)))
        ratios = p_values * len(tests) / np.arange(1, len(p_values) + 1)
        combined = float(np.fmin.reduce(ratios.clip(max=1)))
        if combined <= min_p_value or math.isclose(combined, min_p_value):
            return min_p_value
    return combined


def split_sample(
    sample: ExchangeableSample, seed: int, n_folds: int = 2
) -> list[list[ExchangeableSample]]:
    """Return the halves as (training, held-out), starting with the first folds held out.

    There are none if a half is too small for a test.
    """
    is_first = assign_sample_folds(sample, n_folds, seed) < n_folds // 2
    halves = [_take_rows(sample, rows) for rows in (~is_first, is_first)]
    if min(half.residual_dof for half in halves) < MIN_RESIDUAL_DOF:
        return []
    return [halves, halves[::-1]]


def assign_sample_folds(sample: ExchangeableSample, n_folds: int, seed: int) -> np.ndarray:
    """Contiguous folds keep series and strata together; other rows are assigned at random."""
    count, is_ordered = sample.row_count, sample.is_serial or bool(sample.strata.any())
    order = np.arange(count) if is_ordered else make_generator(seed, "halves").permutation(count)
    return order * n_folds // count


def _take_rows(sample: ExchangeableSample, rows: np.ndarray) -> ExchangeableSample:
    strata, regressors = sample.strata[rows], sample.nuisance[rows] * np.sqrt(sample.row_count)
    nuisance = orthonormalize(center_strata(regressors, strata))
    half = replace(sample, strata=strata, nuisance=nuisance, row_ids=sample.row_ids[rows])
    return replace(half, views=[half.remove_nuisance(view[rows]) for view in sample.views])
