"""Step-down permutation tests of "this and all later correlations are 0" on exchangeable rows.

The statistic is Pillai's trace, the sum of the squared singular values, without each row's product
with itself. It is studentized, so that rows with a large variance in both views do not count as
correlation. It is maximized over the pairs of views, and in the first step over several ridges; so
is that of every permutation. Step j, the test of component j, first removes j factors from both
views of a pair.
"""

import math
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._deflation import FactorEstimator
from daskdep.methods.canonical._eigenproblem import (
    WhitenedViews,
    WhiteningOptions,
    compute_shrinkages,
    is_degenerate,
)
from daskdep.methods.canonical._folds import RowFolds
from daskdep.methods.canonical._null_traces import (
    PERMUTATION_BATCH_SIZE,
    Permutations,
    compute_null_traces,
)
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep_workers.kernels.canonical.traces import (
    ResidualSpace,
)
from daskdep_workers.kernels.seeding import make_generator

MAX_TESTED_RIDGES = 4
TIE_TOLERANCE = 1e-4
"""In standard deviations of the statistic; above the rounding error of float32."""

type StepTest = Callable[[int], float]
"""Maps a step to its p-value, or to NaN if the ranks of the views do not allow it."""


class StepDownOptions(NamedTuple):
    max_steps: int
    n_permutations: int
    """The minimum number."""
    seed: int
    relative_ridges: np.ndarray = np.ones((1, 1))
    """Candidates by views, or one column for all; in units of total variance over row count."""
    ridge_index: int = 0
    """The candidate that the fit uses."""


class WhitenedSample(NamedTuple):
    views: list[np.ndarray]
    """With orthonormal columns."""
    statistics: WhitenedViews
    ridges: np.ndarray


class PermutationStepTest:
    """The `StepTest` of one exchangeable sample."""

    def __init__(self, sample: ExchangeableSample, options: StepDownOptions) -> None:
        rng, identity_order = make_generator(options.seed, "permutations"), range(sample.row_count)
        permutations = Permutations(
            *(
                np.vstack([identity_order, sample.draw_permutations(rng, count - 1)])
                for count in choose_order_counts(options.n_permutations)
            )
        )
        whitened = whiten_sample(sample, options.relative_ridges)
        self._pairs = [
            _PairStatistic(sample, whitened, pair, permutations, options)
            for pair in combinations(range(len(sample.views)), 2)
        ]
        self._first_p_value = 0.0

    def __call__(self, step: int) -> float:
        """Evaluate the strongest pairs first, and skip the rest once they cannot matter.

        No later step is reported below the p-value of step 0. Until a pair is evaluated, its
        standardized null statistics from an earlier call represent it.
        """
        pairs = [pair for pair in self._pairs if step < pair.step_count]
        if step and len(pairs) > 1 and not self._first_p_value:
            self(0)
        pairs.sort(key=lambda pair: -round(pair.statistics[0], 6))
        observed, p_value = -np.inf, np.nan
        for pair in pairs:
            pair.update_statistics(step)
            observed = max(observed, pair.statistics[0])
            if step or pair is pairs[-1]:
                null = np.max([other.statistics[1:] for other in pairs], axis=0)
                p_value = float(1 + np.sum(null >= observed - TIE_TOLERANCE)) / (1 + len(null))
                if p_value <= self._first_p_value:
                    break
        if not step:
            self._first_p_value = p_value
        return p_value


def choose_order_counts(n_permutations: int) -> tuple[int, int]:
    """Return the numbers of x orders and y orders whose product exceeds `n_permutations`."""
    y_count = min(math.isqrt(n_permutations) + 1, PERMUTATION_BATCH_SIZE)
    return math.ceil((n_permutations + 1) / y_count), y_count


def whiten_sample(sample: ExchangeableSample, relative_ridges: np.ndarray) -> WhitenedSample:
    """Whiten the residuals of the views. A ridge too small for the sample's rows is raised to 1."""
    residuals, row_count = list(map(sample.remove_nuisance, sample.views)), sample.row_count
    folds = RowFolds(
        residuals,
        np.empty((row_count, 0)),
        np.ones(row_count),
        np.zeros(row_count, int),
        [WhiteningOptions()] * len(residuals),
    )
    whitened = folds.whiten_views(for_ridge=True)._replace(n_samples=sample.residual_dof + 1)
    relative_ridges = relative_ridges * np.ones(len(residuals))
    relative_ridges[is_degenerate(relative_ridges, whitened.ranks, whitened.n_samples)] = 1
    total_variances = np.array([(1 / norms).sum() for _, norms in whitened.whitenings])
    views = [
        view @ whitening.basis / np.sqrt(row_count - 1)
        for view, whitening in zip(residuals, whitened.whitenings, strict=True)
    ]
    return WhitenedSample(views, whitened, relative_ridges * total_variances / whitened.n_samples)


def select_evenly_spaced(candidates: np.ndarray, max_count: int) -> np.ndarray:
    return candidates[np.unique(np.linspace(0, len(candidates) - 1, max_count).round().astype(int))]


class _PairStatistic:
    """The standardized statistic of one pair of views, for every permutation."""

    def __init__(
        self,
        sample: ExchangeableSample,
        whitened: WhitenedSample,
        pair: tuple[int, int],
        permutations: Permutations,
        options: StepDownOptions,
    ) -> None:
        shrinkages = compute_shrinkages(whitened.statistics, whitened.ridges)
        self._sample, self._permutations, self._options = sample, permutations, options
        self._views = [whitened.views[view] for view in pair]
        self._shrinkages = [shrinkages[view] for view in pair]
        cross_covariance = whitened.statistics.cross_covariances[pair]
        self.step_count = min(options.max_steps, *cross_covariance.shape, sample.residual_dof - 2)
        # A large ridge can rank a true component below a spurious one, so the smallest is used too.
        selected = [shrinkage[sorted({0, options.ridge_index})] for shrinkage in self._shrinkages]
        self._estimator = FactorEstimator(
            cross_covariance, selected, sample.residual_dof, self.step_count - 1
        )
        self.statistics = np.zeros(1)

    def update_statistics(self, step: int) -> None:
        if step:
            coefficients = self._estimator.estimate_factors(step)
            factors = np.add(*map(np.matmul, self._views, coefficients))
            self.statistics = self._compute_statistics([self._options.ridge_index], factors)
        else:
            indices = select_evenly_spaced(np.arange(len(self._shrinkages[0])), MAX_TESTED_RIDGES)
            self.statistics = self._compute_statistics(indices, self._views[0][:, :0])

    def _compute_statistics(self, ridge_indices: Iterable[int], factors: np.ndarray) -> np.ndarray:
        removed = np.linalg.qr(np.hstack([self._sample.nuisance, factors]))[0]
        dof = self._sample.residual_dof - factors.shape[1]
        view_pairs = [
            [
                _remove_factors(view * shrinkage[index], factors)
                for view, shrinkage in zip(self._views, self._shrinkages, strict=True)
            ]
            for index in ridge_indices
        ]
        space = ResidualSpace(self._sample.strata, removed, dof)
        traces = compute_null_traces(view_pairs, self._permutations, space, self._sample.is_serial)
        # The unpermuted rows vary in fewer dimensions, because both views lack the removed ones.
        traces[:, 0] *= dof / (dof + removed.shape[1])
        std = traces.std(axis=1, keepdims=True)
        return np.asarray((traces / np.where(std > 0, std, 1)).max(axis=0))


def _remove_factors(view: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Project the features of `view` onto the directions that are uncorrelated with `factors`."""
    directions = np.linalg.qr(view.T @ factors)[0]
    return view - view @ directions @ directions.T
