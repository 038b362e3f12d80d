"""The p-values of `deca`: tests of nonlinear dependence between cross-fitted scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from daskdep.methods.canonical._cross_fitting import combine_tests, split_sample
from daskdep.methods.canonical._information_search import SearchOptions, iter_components
from daskdep.methods.canonical._permutation import (
    PermutationStepTest,
    StepDownOptions,
    StepTest,
    whiten_sample,
)
from daskdep.methods.canonical._significance import make_linear_test
from daskdep.methods.canonical._solver import CcaSolver
from daskdep.methods.canonical._step_down import (
    SignificanceResult,
    choose_permutation_count,
    prepare_samples,
    run_step_down_test,
)
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.views import RowBlock

POLYNOMIAL_DEGREE = 3
"""Of the polynomials in a score's ranks, whose correlations detect nonmonotonic dependence."""


def run_information_test(
    solver: CcaSolver,
    bases: Sequence[np.ndarray],
    search: SearchOptions,
    n_permutations: int | None,
) -> SignificanceResult:
    """Repeat the search on each half of the subsample, and test its scores on the other half."""
    if n_permutations == 0:
        return SignificanceResult.from_skipped_test(search.n_components, "n_permutations=0")
    rows, views = solver.subsample_block, list(map(np.matmul, solver.subsample.views, bases))
    count = choose_permutation_count(n_permutations, len(rows))
    options = StepDownOptions(search.n_components, count, search.seed)
    # One start of each deterministic kind finds what the polynomials can detect.
    search = search._replace(n_restarts=min(search.n_restarts, len(views) + 2))
    samples = prepare_samples(solver.scheme, rows, views, is_nonlinear=True)
    tests = [_make_level_test(sample, search, options) for sample in samples]
    return run_step_down_test(solver.scheme, tests, options, len(rows))


def _make_level_test(
    sample: ExchangeableSample, search: SearchOptions, options: StepDownOptions
) -> StepTest:
    """A search on half of the rows misses weak correlations, so the linear test is included."""
    tests: list[StepTest] = [
        partial(_compute_max_p_value, _iter_p_values(training, heldout, search, options), [])
        for training, heldout in split_sample(sample, search.seed)
    ]
    linear_options = options._replace(relative_ridges=np.zeros((1, 1)))
    return combine_tests([*tests, make_linear_test(sample, linear_options)])


def _compute_max_p_value(remaining: Iterator[float], computed: list[float], step: int) -> float:
    """Search for components only as they are needed. Each one up to `step` must be dependent."""
    computed += islice(remaining, max(step + 1 - len(computed), 0))
    return max(computed[: step + 1]) if step < len(computed) else np.nan


def _iter_p_values(
    training: ExchangeableSample,
    heldout: ExchangeableSample,
    search: SearchOptions,
    options: StepDownOptions,
) -> Iterator[float]:
    whitened = whiten_sample(training, np.ones((1, 1))).statistics
    views = {str(index): view for index, view in enumerate(training.views)}
    bases = [whitening.basis for whitening in whitened.whitenings]
    search = search._replace(n_components=min(search.n_components, *whitened.ranks))
    for component in iter_components(RowBlock(np.arange(training.row_count), views), bases, search):
        polynomials = map(_expand_ranks, map(np.matmul, heldout.views, component.weights))
        test = PermutationStepTest(replace(heldout, views=list(polynomials)), options)
        yield float(np.fmin(test(0), 1))


def _expand_ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    midranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    return np.polynomial.legendre.legvander(midranks / len(values) - 1, POLYNOMIAL_DEGREE)[:, 1:]
