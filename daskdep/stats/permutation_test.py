"""Randomization tests for any statistic: with a fixed or a sequential number of draws."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.stats.null_distributions import CHI2_SKEWNESS, compute_gamma_tail
from daskdep_workers.kernels.seeding import make_generator
from daskdep_workers.patterns import run_replicates

type BatchShape = tuple[int, int, int]
"""The numbers of draws, of permuted views and of rows."""
type PermutationSampler = Callable[[np.random.Generator, BatchShape], np.ndarray]

DEFAULT_PERMUTATIONS = 999
MAX_DEFAULT_PERMUTATIONS = 9999
MAX_REFINED_P_VALUE = 0.1
"""Below this p-value, further permutations follow the default ones."""
MAX_REFINEMENT_FLOPS = 1e10
# The batch size determines each draw's random stream, so these four constants affect p-values.
MAX_BATCH_FLOPS = 2e9
MAX_BATCH_INDICES = 2**21
MAX_BATCH_SIZE = 1000
MIN_BATCH_SIZE = 8
SHUFFLE_FLOPS_PER_ROW = 100
STOPPING_EXCEEDANCES = 50
"""The relative standard error of a sequential p-value is then at most 14%."""
MAX_SEQUENTIAL_FLOPS = 5e9
MIN_EXTRAPOLATED_DRAWS = 199
SEQUENTIAL_BATCH_SIZE = 64
TIE_TOLERANCE = 1e-9
"""In standard deviations of the null distribution."""


class PermutationStatistic(NamedTuple):
    """A statistic as a function of the row order of every view but the first."""

    compute: Callable[[np.ndarray], np.ndarray]
    """Maps row indices of a `BatchShape` to each draw's statistic, up to an additive constant."""
    view_count: int
    row_count: int
    flops_per_draw: float


class NullSampler(NamedTuple):
    """A statistic, and the source of its values under the null hypothesis."""

    observed: float
    draw: Callable[[int, np.random.Generator], np.ndarray]
    """Returns the given number of null values. A draw of the identity may give infinity."""
    flops_per_draw: float


class PermutationTestResult(NamedTuple):
    p_value: float
    n_permutations: int


def draw_permutations(rng: np.random.Generator, shape: BatchShape) -> np.ndarray:
    return rng.permuted(np.broadcast_to(np.arange(shape[2]), shape), axis=2)


def run_permutation_test(
    statistic: PermutationStatistic,
    draw: PermutationSampler,
    n_permutations: int | None,
    *,
    name: str,
    seed: int,
) -> PermutationTestResult:
    """Return the Monte Carlo p-value of `statistic`. `name` and `seed` determine the draws.

    With `n_permutations=None` it takes 999 draws, and for a p-value below 0.1 up to 9,999, in
    steps of 1,000 within `MAX_REFINEMENT_FLOPS`.
    """
    shape = 1, statistic.view_count - 1, statistic.row_count
    observed = statistic.compute(np.broadcast_to(np.arange(statistic.row_count), shape))[0]
    null = _sample_null(statistic, draw, n_permutations or DEFAULT_PERMUTATIONS, name, seed)
    max_count = min(MAX_DEFAULT_PERMUTATIONS, MAX_REFINEMENT_FLOPS / statistic.flops_per_draw)
    extra_count = int(max_count - DEFAULT_PERMUTATIONS) // 1000 * 1000
    if (
        n_permutations is None
        and extra_count > 0
        and compute_monte_carlo_p_value(observed, null) < MAX_REFINED_P_VALUE
    ):
        extra = _sample_null(statistic, draw, extra_count, f"{name}_refined", seed)
        null = np.concatenate([null, extra])
    return PermutationTestResult(compute_monte_carlo_p_value(observed, null), len(null))


def _sample_null(
    statistic: PermutationStatistic, draw: PermutationSampler, count: int, name: str, seed: int
) -> np.ndarray:
    row_count, flops = statistic.row_count, statistic.flops_per_draw
    max_size = min(count, MAX_BATCH_SIZE) + MIN_BATCH_SIZE
    target_size = min(MAX_BATCH_INDICES // row_count, MAX_BATCH_FLOPS // flops)
    batch_size = int(np.clip(target_size, MIN_BATCH_SIZE, max_size))
    batches = run_replicates(
        partial(_compute_batch, statistic, draw, batch_size),
        -(-count // batch_size),
        name=name,
        seed=seed,
        flops_per_replicate=(flops + SHUFFLE_FLOPS_PER_ROW * row_count) * batch_size,
    )
    return np.concatenate(batches)[:count]


def _compute_batch(
    statistic: PermutationStatistic, draw: PermutationSampler, size: int, rng: np.random.Generator
) -> np.ndarray:
    return statistic.compute(draw(rng, (size, statistic.view_count - 1, statistic.row_count)))


def run_sequential_test(
    sampler: NullSampler,
    n_permutations: int | None,
    *,
    name: str,
    seed: int,
    extrapolate: bool = False,
) -> PermutationTestResult:
    """Return the p-value of Besag and Clifford (1991), which takes few draws if it is large.

    With `n_permutations=None` it stops at `STOPPING_EXCEEDANCES`, or after 999 to 9,999 draws,
    depending on their cost, and takes 1,999 to resolve a p-value that 999 do not. With
    `extrapolate` it takes 199 to 999, for `compute_shift_p_value`.
    """
    limits = DEFAULT_PERMUTATIONS, MAX_DEFAULT_PERMUTATIONS
    if extrapolate:
        limits = MIN_EXTRAPOLATED_DRAWS, DEFAULT_PERMUTATIONS
    affordable_count = MAX_SEQUENTIAL_FLOPS / sampler.flops_per_draw
    max_count, null = n_permutations or int(np.clip(affordable_count, *limits)), np.empty(0)
    while len(null) < max_count:
        count = min(max(len(null) // 2, 2 * SEQUENTIAL_BATCH_SIZE), max_count - len(null))
        batches = run_replicates(
            partial(sampler.draw, SEQUENTIAL_BATCH_SIZE),
            -(-count // SEQUENTIAL_BATCH_SIZE),
            name=name,
            seed=int(make_generator(seed, name, len(null)).integers(2**32)),
            flops_per_replicate=sampler.flops_per_draw * SEQUENTIAL_BATCH_SIZE,
        )
        null = np.concatenate([null, *batches])[:max_count]
        exceedances = np.flatnonzero(null >= sampler.observed)
        if n_permutations is None and len(exceedances) >= STOPPING_EXCEEDANCES:
            draw_count = int(exceedances[STOPPING_EXCEEDANCES - 1]) + 1
            return PermutationTestResult(STOPPING_EXCEEDANCES / draw_count, draw_count)
        if len(null) == DEFAULT_PERMUTATIONS and not (
            n_permutations or extrapolate or len(exceedances)
        ):
            max_count = max(max_count, 2 * DEFAULT_PERMUTATIONS + 1)
    if extrapolate:
        p_value = compute_shift_p_value(np.append(sampler.observed, null))
        return PermutationTestResult(p_value, max_count)
    return PermutationTestResult((1 + len(exceedances)) / (1 + max_count), max_count)


def compute_monte_carlo_p_value(observed: float, null: np.ndarray) -> float:
    """Return (1 + b) / (1 + m), where b of the m values of `null` are at least `observed`."""
    tolerance = TIE_TOLERANCE * null.std() + 1e-13 * abs(observed)
    return float(1 + np.count_nonzero(null >= observed - tolerance)) / (1 + len(null))


def compute_shift_p_value(statistics: np.ndarray) -> float:
    """Return the p-value from the statistics of circular shifts, starting with shift 0.

    If the observed statistic is the largest, the p-value is extrapolated with the tail of χ² with
    one degree of freedom, which is conservative for a quadratic statistic. Infinity marks a further
    draw of shift 0.
    """
    observed, null = statistics[0], statistics[1:][np.isfinite(statistics[1:])]
    p_value = float(np.mean(statistics >= observed))
    if len(null) < 2 or null.max() >= observed or not null.std():
        return p_value
    z_score = (observed - null.mean()) / null.std()
    return min(p_value, float(compute_gamma_tail(z_score, CHI2_SKEWNESS)))
