"""Runs a step-down test at every level of the resampling scheme, and reports what it covered."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._permutation import (
    PermutationStepTest,
    StepDownOptions,
    StepTest,
    choose_order_counts,
)
from daskdep.stats.covariate_basis import expand_covariates
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import GROUPS, get_covariates
from daskdep.stats.resampling import ResamplingScheme, combine_p_values
from daskdep.views import RowBlock
from daskdep_workers.kernels.seeding import make_generator

EARLY_STOP_P_VALUE = 0.2
"""After a step with a larger p-value, the later steps are skipped."""
MIN_TESTED_ROWS = 8
DEFAULT_PERMUTATIONS = 1023
LARGE_SAMPLE_PERMUTATIONS = 255
MAX_SMALL_SAMPLE_ROWS = 500
TOO_FEW_SAMPLES = "too few samples vary after conditioning on time, groups and covariates"

type HeldoutScores = tuple[RowBlock, Sequence[np.ndarray]]
"""Rows, and each view's scores on them under weights that were fitted without those rows."""


class SignificanceResult(NamedTuple):
    p_values: np.ndarray
    chosen: dict[str, object]
    """The entries of `attrs["chosen"]` that describe the test."""
    notes: list[str]

    @classmethod
    def from_skipped_test(cls, n_components: int, reason: str) -> SignificanceResult:
        return cls(np.full(n_components, np.nan), {"test": None}, [f"p_value is NaN: {reason}."])


def prepare_samples(
    scheme: ResamplingScheme,
    rows: RowBlock,
    views: Sequence[np.ndarray],
    *,
    is_nonlinear: bool = False,
) -> list[ExchangeableSample]:
    """Return the exchangeable samples of `views`, whose indices and side inputs are in `rows`.

    All features share one filter, which preserves the number of correlated components. A test of
    nonlinear dependence also conditions on nonlinear functions of the covariates.
    """
    if len(rows) < MIN_TESTED_ROWS:
        return []
    covariates = get_covariates(rows)
    std = covariates.std(axis=0)
    covariates = covariates / np.where(std > 0, std, 1)
    if is_nonlinear:
        covariates = expand_covariates(covariates, make_generator(scheme.seed, "covariate_basis"))
    groups = rows.values.get(GROUPS)
    return scheme.prepare_test(views, rows.indices, covariates, groups, per_feature=False)


def choose_permutation_count(n_permutations: int | None, row_count: int) -> int:
    is_small = row_count <= MAX_SMALL_SAMPLE_ROWS
    return n_permutations or (DEFAULT_PERMUTATIONS if is_small else LARGE_SAMPLE_PERMUTATIONS)


def search_steps(tests: Sequence[StepTest], max_steps: int) -> np.ndarray:
    """Return non-decreasing p-values, from `tests` that are combined by Bonferroni's correction.

    The hypotheses are nested, so a step's p-value also holds for all earlier steps. An exponential
    search with bisection therefore skips the steps that stay at the smallest p-value.
    """
    compute_p_value = cache(partial(_combine_levels, tests))
    p_values, step, upper = np.full(max_steps, np.nan), 0, 2 * max_steps
    p_values[0] = compute_p_value(0)
    while step + 1 < max_steps and p_values[step] <= EARLY_STOP_P_VALUE:
        target = max(min(step + step // 2, (step + upper) // 2, max_steps - 1), step + 1)
        if compute_p_value(target) <= p_values[step] or target == step + 1:
            p_values[step + 1 : target + 1] = np.maximum(compute_p_value(target), p_values[step])
            step = target
        else:
            upper = target
    return p_values


def _combine_levels(tests: Sequence[StepTest], step: int) -> float:
    return float(combine_p_values(test(step) for test in tests))


def make_heldout_test(
    scheme: ResamplingScheme, compute_scores: Callable[[], HeldoutScores], options: StepDownOptions
) -> StepTest:
    """Return the test of held-out scores, which are computed when it is first called."""

    @cache
    def make_level_tests() -> list[StepTest]:
        samples = prepare_samples(scheme, *compute_scores())
        return [PermutationStepTest(sample, options) for sample in samples]

    return lambda step: _combine_levels(make_level_tests(), step)


def run_step_down_test(
    scheme: ResamplingScheme, tests: Sequence[StepTest], options: StepDownOptions, row_count: int
) -> SignificanceResult:
    """Run the permutation `tests` of the scheme's levels, which hold `row_count` rows."""
    p_values = search_steps(tests, options.max_steps)
    if np.isnan(p_values[0]):
        return SignificanceResult.from_skipped_test(options.max_steps, TOO_FEW_SAMPLES)
    notes = [*scheme.notes, *make_untested_step_notes(p_values)]
    if row_count < len(scheme.labels):
        notes.append(
            f"The permutation test uses {row_count:,} of the {len(scheme.labels):,} samples."
        )
    test = "groups" if scheme.has_groups else "shifts" if scheme.is_time_series else "permutations"
    count = math.prod(choose_order_counts(options.n_permutations)) - 1
    chosen = {"test": test, "n_permutations": count, "n_tested_samples": row_count}
    return SignificanceResult(p_values, chosen, notes)


def make_untested_step_notes(p_values: np.ndarray) -> list[str]:
    if (step_count := int(np.isfinite(p_values).sum())) == len(p_values):
        return []
    reason = "the ranks of the tested views allow no further component"
    if p_values[step_count - 1] > EARLY_STOP_P_VALUE:
        reason = f"the step-down test stops after a p-value above {EARLY_STOP_P_VALUE}"
    return [f"p_value is NaN from component {step_count} on: {reason}."]
