"""Chooses each component's sparsity by nested cross-validation, and estimates its correlation."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._cross_covariance import (
    CrossCovarianceFolds,
    FoldedRows,
    RefittedFolds,
)
from daskdep.methods.canonical._eigenproblem import match_components
from daskdep.methods.canonical._scores import compute_score_correlation
from daskdep.methods.canonical._sparse_decomposition import (
    COARSE_STOPPING_RULE,
    WARM_START_STOPPING_RULE,
    ConstraintPair,
    SparseFit,
    compute_cosine_similarity,
    fit_sparse_components,
    fit_sparse_pair,
    stack_weights,
)
from daskdep.methods.canonical._step_regression import StepRegression
from daskdep.stats.folds import (
    MIN_VALIDATED_ROWS,
    N_FOLDS,
    FoldAssigner,
    Split,
    list_splits,
    make_training_counts,
    stack_inner_results,
)
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.patterns import map_tasks

MIN_VALIDATION_ROWS = 500
"""Folds are held out until they total this many rows."""
MAX_FOLDS = 10
MAX_SINGLE_FIT_FRACTION = 0.3
MIN_SINGLE_FIT_Z_SCORE = 8
"""If the validation folds hold at most `MAX_SINGLE_FIT_FRACTION` of the rows and their correlation
reaches this z-score, the one fit without them is used for every split."""
MAX_FITTED_LEVELS = 8
"""The other levels take one update from the other view's weights at the next fitted level."""
MIN_MATCH_SIMILARITY = 0.7
MAX_SPARSITY_LOSS = 0.1
"""In standard errors of the correlation; within it, the sparsest pair of levels is chosen."""

type TuningFolds = CrossCovarianceFolds | RefittedFolds
type SplitProducts = dict[Split, dict[int, np.ndarray]]
"""For each split and held-out fold, the score products with shape (pairs of levels, 2, 2)."""


class SparsityTuning(NamedTuple):
    constraints: list[ConstraintPair]
    """For each component, at the chosen levels."""
    training_fits: list[SparseFit]
    heldout_results: list[tuple[SparseFit, np.ndarray]]
    """For each validation fold, a fit at levels chosen without it and its score products there."""

    def compute_heldout_correlation(self, fit: SparseFit) -> np.ndarray:
        """Match the components to `fit` first, because similar ones swap order between fits.

        Only close matches count. Of two noise components, the one that did better on a fold is
        also the more similar to the fit on all rows, which would bias the estimate upward.
        """
        total = np.full((len(fit), 2, 2), 0 if self.heldout_results else np.nan, float)
        indices = np.arange(len(fit))
        for training_fit, products in self.heldout_results:
            similarity = compute_cosine_similarity(fit, training_fit)
            is_close = np.abs(similarity) > MIN_MATCH_SIMILARITY
            default = MIN_MATCH_SIMILARITY * np.eye(len(fit))
            order = match_components(np.where(is_close, similarity, default))
            is_valid = (is_close[indices, order] | (order == indices)).all()
            total += products[order if is_valid else indices]
        return compute_score_correlation(total)


class RegularizationPath(NamedTuple):
    """Each view's weights at every level, with consistent signs so that any two can be paired."""

    x: np.ndarray
    y: np.ndarray
    warm_start: np.ndarray
    """The weights of y at the fitted levels."""

    def get_pair(self, flat_index: int) -> tuple[np.ndarray, np.ndarray]:
        x_level, y_level = divmod(flat_index, self.x.shape[1])
        return self.x[:, x_level], self.y[:, y_level]


class PathTask(NamedTuple):
    split: Split
    earlier_components: SparseFit
    y_starts: list[np.ndarray]


def choose_fold_counts(n_samples: int) -> tuple[int, int]:
    """Return the number of folds, and the number of them that are held out."""
    n_folds = min(max(2 * n_samples // MIN_VALIDATION_ROWS, N_FOLDS), MAX_FOLDS)
    return n_folds, min(max(math.ceil(MIN_VALIDATION_ROWS * n_folds / n_samples), 2), n_folds)


class SparsityTuner(NamedTuple):
    data: BlockDataset
    assign_folds: FoldAssigner
    folds: TuningFolds
    """The validation folds, followed by all other rows as one fold."""
    grids: ConstraintPair
    """Each view's candidate levels, sparsest first."""

    @classmethod
    def from_folds(
        cls, data: BlockDataset, folded: FoldedRows, grids: ConstraintPair
    ) -> SparsityTuner:
        """`folded` has the number of folds of `choose_fold_counts`."""
        n_folds, validation_count = choose_fold_counts(data.n_samples)
        _, assign_folds, folds = folded.merge_folds(min(validation_count, n_folds - 1))
        if regression := StepRegression.from_dataset(data, len(folds.sizes)):
            sums = regression.sum_dataset(data, assign_folds)
            return cls(data, assign_folds, RefittedFolds(folds, regression, sums), grids)
        return cls(data, assign_folds, folds, grids)

    def tune_components(self, n_components: int) -> SparsityTuning:
        """Evaluate each level of x with each level of y, in one or two passes per component."""
        n_samples, sizes, (x_grid, y_grid) = self.data.n_samples, self.folds.sizes, self.grids
        level_count, nonempty_folds = len(x_grid.levels), np.flatnonzero(sizes).tolist()
        if n_samples < MIN_VALIDATED_ROWS or len(nonempty_folds) < 3:
            middle = [grid.select_levels([level_count // 2]) for grid in self.grids]
            return SparsityTuning([middle] * n_components, [], [])
        validation_folds = nonempty_folds[: choose_fold_counts(n_samples)[1]]
        allows_single_fit = (
            len(validation_folds) == 2
            and sizes[validation_folds].sum() <= MAX_SINGLE_FIT_FRACTION * n_samples
        )
        splits = list_splits(validation_folds, is_nested=level_count > 1 or allows_single_fit)
        outer_splits = list_splits(validation_folds, is_nested=False)
        fits: dict[Split, SparseFit] = {split: [] for split in splits}
        # The empty split is the final fit. An outer split's levels are chosen without its fold.
        constraints: dict[Split, list[ConstraintPair]] = {
            split: [] for split in [(), *outer_splits]
        }
        warm_starts: dict[Split, SparseFit] = {split: [] for split in outer_splits}
        fold_size = int(sizes[validation_folds[0]])
        for _ in range(n_components):
            paths, products = self._fit_all_paths(fits, allows_single_fit=allows_single_fit)
            choices = dict.fromkeys(constraints, 0)
            for split, chosen in constraints.items():
                if level_count > 1:
                    inner = stack_inner_results(split, validation_folds, products)
                    choices[split] = _choose_levels(inner, fold_size, level_count)
                x_level, y_level = divmod(choices[split], level_count)
                chosen.append([x_grid.select_levels([x_level]), y_grid.select_levels([y_level])])
            for split, fit in fits.items():
                fit.append(paths[split].get_pair(choices[()]))
            for split, fit in warm_starts.items():
                fit.append(paths[split].get_pair(choices[split]))
        # Two levels of a path were not fitted jointly, and would underestimate the correlation.
        tasks = [(split, constraints[split], start) for split, start in warm_starts.items()]
        refits = map_tasks(partial(_refit_split, self.folds), tasks, name="sparse_refits")
        by_fold = dict(zip(validation_folds, refits, strict=True))
        summarize = partial(_sum_refit_products, self.assign_folds, by_fold)
        heldout = list(zip(refits, self.data.reduce(summarize, name="test"), strict=True))
        # If one path served every split, only the refits differ from it.
        training_fits = [fits[splits[-1]], *refits] if allows_single_fit else [*fits.values()]
        return SparsityTuning(constraints[()], training_fits, heldout)

    def _fit_all_paths(
        self, fits: Mapping[Split, SparseFit], *, allows_single_fit: bool
    ) -> tuple[dict[Split, RegularizationPath], SplitProducts]:
        """Fit the next component on the inner splits, and from those on the outer splits."""
        inner_tasks = [PathTask(split, fit, []) for split, fit in fits.items() if len(split) == 2]
        paths, products = self._fit_and_evaluate(inner_tasks)
        if allows_single_fit:
            ((split, path),), (fold_products,) = paths.items(), products.values()
            best = compute_score_correlation(np.sum([*fold_products.values()], axis=0)).max()
            if best > MIN_SINGLE_FIT_Z_SCORE / np.sqrt(self.folds.sizes[[*split]].sum()):
                return dict.fromkeys(fits, path), dict.fromkeys(fits, fold_products)
        starts = paths if len(paths) > 1 else {}  # A single warm start misses too many optima.
        outer_tasks = [
            PathTask(
                split, fit, [starts[inner].warm_start for inner in starts if split[0] in inner]
            )
            for split, fit in fits.items()
            if len(split) == 1
        ]
        outer_paths, outer_products = self._fit_and_evaluate(outer_tasks)
        return paths | outer_paths, products | outer_products

    def _fit_and_evaluate(
        self, tasks: Sequence[PathTask]
    ) -> tuple[dict[Split, RegularizationPath], SplitProducts]:
        if not tasks:
            return {}, {}
        fit_path = partial(_fit_path, self.folds, self.grids, self.data.options.seed)
        results = map_tasks(fit_path, tasks, name="sparse_paths")
        paths = {task.split: path for task, path in zip(tasks, results, strict=True)}
        summarize = partial(_sum_path_products, self.assign_folds, paths)
        return paths, self.data.reduce(summarize, name="test")


def _fit_path(
    folds: TuningFolds, grids: ConstraintPair, seed: int, task: PathTask
) -> RegularizationPath:
    covariance = folds.pool_folds(make_training_counts(task.split, len(folds.sizes)))
    for pair in task.earlier_components:
        covariance = covariance.deflate_pair(*pair)
    levels = np.arange(len(grids[0].levels))
    fitted_levels = levels[::-1][:: math.ceil(len(levels) / MAX_FITTED_LEVELS)][::-1]
    constraints = [grid.select_levels(fitted_levels) for grid in grids]
    stopping_rule = WARM_START_STOPPING_RULE if task.y_starts else COARSE_STOPPING_RULE
    u, v, _ = fit_sparse_pair(covariance, constraints, stopping_rule, seed, task.y_starts)
    if not any(grid.nonnegative for grid in grids):
        signs = np.where(np.linalg.eigh(u.T @ u + v.T @ v)[1][:, -1] < 0, -1, 1)
        u, v = u * signs, v * signs
    columns = np.searchsorted(fitted_levels, levels)
    x_targets, y_targets = covariance.matmat(v)[:, columns], covariance.rmatmat(u)[:, columns]
    return RegularizationPath(grids[0].project(x_targets), grids[1].project(y_targets), v)


def _sum_path_products(
    assign_folds: FoldAssigner, paths: Mapping[Split, RegularizationPath], rows: RowBlock
) -> SplitProducts:
    fold_indices = assign_folds(rows)
    products: SplitProducts = {split: {} for split in paths}
    for fold in {fold for split in paths for fold in split}:
        x, y = (rows[name][fold_indices == fold] for name in "xy")
        for split in (split for split in paths if fold in split):
            x_scores, y_scores = x @ paths[split].x, y @ paths[split].y
            xx, xy, yy = np.broadcast_arrays(
                (x_scores**2).sum(axis=0)[:, None], x_scores.T @ y_scores, (y_scores**2).sum(axis=0)
            )
            products[split][fold] = np.stack([xx, xy, xy, yy], axis=-1).reshape(-1, 2, 2)
    return products


def _choose_levels(products: np.ndarray, fold_size: int, level_count: int) -> int:
    """Return the flat index of the sparsest pair of levels that is nearly optimal."""
    correlations = compute_score_correlation(products).mean(axis=0)
    standard_error = (1 - correlations.max() ** 2) / np.sqrt(fold_size * len(products))
    threshold = correlations.max() - MAX_SPARSITY_LOSS * standard_error - 1e-9
    candidates = np.flatnonzero(correlations >= threshold)
    return int(candidates[np.add(*divmod(candidates, level_count)).argmin()])


def _refit_split(
    folds: TuningFolds, task: tuple[Split, list[ConstraintPair], SparseFit]
) -> SparseFit:
    split, constraints, warm_start = task
    covariance = folds.pool_folds(make_training_counts(split, len(folds.sizes)))
    return fit_sparse_components(covariance, constraints, COARSE_STOPPING_RULE, 0, [warm_start])[0]


def _sum_refit_products(
    assign_folds: FoldAssigner, refits: Mapping[int, SparseFit], rows: RowBlock
) -> list[np.ndarray]:
    """Return each validation fold's score products, with shape (components, 2, 2)."""
    fold_indices, products = assign_folds(rows), []
    for fold, fit in refits.items():
        views = zip("xy", stack_weights(fit), strict=True)
        by_view = [(rows[name][fold_indices == fold] @ weights).T for name, weights in views]
        scores = np.stack(by_view, axis=-1)
        products.append(scores.mT @ scores)
    return products
