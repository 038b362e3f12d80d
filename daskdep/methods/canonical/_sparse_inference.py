"""The p-values and selection frequencies of sparse CCA, from fits on halves of the samples.

Independent rows are used as they are. Otherwise each level of the resampling scheme gives a sample
that is residualized on time, groups and covariates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add

import numpy as np

from daskdep.methods.canonical._cross_covariance import FoldedRows, load_folded_rows
from daskdep.methods.canonical._cross_fitting import (
    assign_sample_folds,
    combine_tests,
    split_sample,
)
from daskdep.methods.canonical._permutation import PermutationStepTest, StepDownOptions, StepTest
from daskdep.methods.canonical._significance import DEFAULT_LIMITS
from daskdep.methods.canonical._sparse_decomposition import ConstraintPair, SparseFit, stack_weights
from daskdep.methods.canonical._stability import HalfFit, estimate_frequencies, fit_half
from daskdep.methods.canonical._step_down import (
    HeldoutScores,
    SignificanceResult,
    choose_permutation_count,
    make_heldout_test,
    prepare_samples,
    run_step_down_test,
)
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import FoldAssigner
from daskdep.stats.resampling import ResamplingScheme
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.execution import identity
from daskdep_workers.kernels.seeding import draw_subsample
from daskdep_workers.patterns import map_tasks


@dataclass(frozen=True)
class SparseInference:
    data: BlockDataset
    """With the side inputs."""
    load_folds: Callable[[int], FoldedRows]
    """Maps a number of folds to those of all rows."""
    n_folds: int
    subsample_size: int
    """The number of rows that are residualized."""

    @cached_property
    def scheme(self) -> ResamplingScheme:
        return ResamplingScheme.from_dataset(self.data)

    @property
    def is_residualized(self) -> bool:
        return self.scheme.has_covariates or not self.scheme.has_independent_rows

    @cached_property
    def _levels(self) -> list[tuple[ExchangeableSample, FoldedRows]]:
        data, rows, levels = self.data, self.data.subsample, []
        if rows is None or len(rows) < min(self.subsample_size, data.n_samples):
            indices = draw_subsample(data.n_samples, self.subsample_size, self.scheme.seed)
            rows = data.load_rows(indices)
        for sample in prepare_samples(self.scheme, rows, [rows["x"], rows["y"]]):
            x, y = map(_standardize_columns, sample.views) if data.options.scale else sample.views
            folds = assign_sample_folds(sample, self.n_folds, self.scheme.seed)
            block = RowBlock(np.arange(sample.row_count), {"x": x, "y": y})
            folded = load_folded_rows(data, partial(_look_up_folds, folds), self.n_folds, block)
            levels.append((replace(sample, views=[x, y]), folded))
        return levels

    def compute_selection_frequencies(
        self, fit: SparseFit, constraints: Sequence[ConstraintPair], n_subsamples: int
    ) -> list[np.ndarray]:
        """Return each view's frequencies, the maximum over the levels; NaN if there is none."""
        by_level = [[weights * np.nan for weights in stack_weights(fit)]]
        if n_subsamples:
            levels = (
                [folded for _, folded in self._levels]
                if self.is_residualized
                else [self.load_folds(self.n_folds)]
            )
            by_level += [
                estimate_frequencies(folded, fit, constraints, n_subsamples, self.scheme.seed)
                for folded in levels
            ]
        return [np.fmax.reduce(view) for view in zip(*by_level, strict=True)]

    def run_test(
        self, grids: ConstraintPair, n_components: int, n_permutations: int | None
    ) -> SignificanceResult:
        """Test cross-fitted sparse scores.

        A tuned sparsity depends on both halves, so the fits use the geometric middle of each grid.
        """
        if n_permutations == 0:
            return SignificanceResult.from_skipped_test(n_components, "n_permutations=0")
        constraint = [
            grid.select_levels([int(np.searchsorted(grid.levels, np.sqrt(grid.levels[-1])))])
            for grid in grids
        ]
        n_samples, constraints = self.data.n_samples, [constraint] * n_components
        count = choose_permutation_count(n_permutations, n_samples)
        options = StepDownOptions(n_components, count, self.scheme.seed)
        if self.is_residualized:
            row_count = min(self.subsample_size, n_samples)
            tests = [self._make_level_test(*level, constraints, options) for level in self._levels]
        else:
            halves = self._compute_heldout_scores(constraints)
            row_count = sum(len(rows) for rows, _ in halves)
            by_half = [
                make_heldout_test(self.scheme, partial(identity, half), options) for half in halves
            ]
            tests = [combine_tests(by_half)]
        return run_step_down_test(self.scheme, tests, options, row_count)

    def _fit_halves(
        self, folded: FoldedRows, constraints: Sequence[ConstraintPair]
    ) -> list[HalfFit]:
        is_first = np.arange(self.n_folds) < self.n_folds // 2
        fit = partial(fit_half, folded.folds, constraints, self.scheme.seed)
        return map_tasks(fit, [is_first, ~is_first], name="halves")

    def _compute_heldout_scores(self, constraints: Sequence[ConstraintPair]) -> list[HeldoutScores]:
        folded = self.load_folds(self.n_folds)
        if not folded.folds.sizes.all():
            return []
        halves = self._fit_halves(folded, constraints)
        size = max(self.subsample_size, DEFAULT_LIMITS.subsample_rows)
        indices = draw_subsample(self.data.n_samples, size, self.scheme.seed)
        project = partial(_project_heldout_rows, folded.assign_folds, halves, indices)
        by_block = folded.blocks.reduce(project, add, name="heldout_scores")
        parts = map(concatenate_blocks, zip(*by_block, strict=True))
        return [(rows, [rows["x"], rows["y"]]) for rows in parts]

    def _make_level_test(
        self,
        sample: ExchangeableSample,
        folded: FoldedRows,
        constraints: Sequence[ConstraintPair],
        options: StepDownOptions,
    ) -> StepTest:
        tests = []
        if splits := split_sample(sample, options.seed, self.n_folds):
            for (_, heldout), half in zip(
                splits, self._fit_halves(folded, constraints), strict=True
            ):
                scores = list(map(np.matmul, heldout.views, stack_weights(half.fit)))
                tests.append(PermutationStepTest(replace(heldout, views=scores), options))
        return combine_tests(tests)


def _standardize_columns(view: np.ndarray) -> np.ndarray:
    std = view.std(axis=0)
    return view / np.where(std > 0, std, 1)


def _look_up_folds(fold_indices: np.ndarray, rows: RowBlock) -> np.ndarray:
    return fold_indices[rows.indices]


def _project_heldout_rows(
    assign_folds: FoldAssigner, halves: Sequence[HalfFit], indices: np.ndarray, rows: RowBlock
) -> list[list[RowBlock]]:
    """Return a list of one item: each half's scores on its held-out rows among `indices`."""
    parts = []
    for fit, is_heldout in halves:
        views = zip("xy", stack_weights(fit), strict=True)
        scores = RowBlock(rows.indices, {name: rows[name] @ weights for name, weights in views})
        parts.append(scores.take(is_heldout[assign_folds(rows)]).select_samples(indices))
    return [parts]
