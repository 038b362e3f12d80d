"""The solver for few samples: Gram matrices, summed over blocks of columns.

Weights that are fitted to any subset of the rows lie in the span of all rows. A view's principal
component scores, of which there are at most n, are therefore exact for every fold and ridge.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskdep.methods.canonical._eigenproblem import WhiteningOptions, compute_principal_axes
from daskdep.methods.canonical._folds import CovariateRegression, Folds, ResidualScores, RowFolds
from daskdep.methods.canonical._scores import SampleArray, ScoreCovariances
from daskdep.methods.canonical._solver import (
    CcaSolver,
    CoordinateFit,
    SolverOptions,
    SummarizeReplicates,
)
from daskdep.methods.canonical._weights import (
    resolve_feature_weights,
    standardize_with_weights,
    sum_weighted_powers,
)
from daskdep.stats.folds import (
    GROUPS,
    N_FOLDS,
    SAMPLE_WEIGHTS,
    get_sample_weights,
    list_main_views,
    make_row_fold_assigner,
)
from daskdep.views import AlignedViews, BlockDataset, RowBlock
from daskdep.views.column_dataset import ColumnBlock, ColumnDataset, scan_by_columns
from daskdep.views.precision import sum_rounding_variances
from daskdep_workers.execution import build_dask_array
from daskdep_workers.kernels.canonical.weighted import compute_power_sums
from daskdep_workers.patterns import add_summaries, tree_reduce


@dataclass(frozen=True)
class WideSolver(CcaSolver):
    columns: ColumnDataset
    gram_eigenvalues: list[np.ndarray | None]
    """None for a view with fewer features than samples, whose coordinates are its features."""

    def compute_score_covariances(self, fit: CoordinateFit) -> list[ScoreCovariances]:
        views = self.summarize_replicates(self.folds, [fit], _unpack_single_fit)
        return [ScoreCovariances(**arrays) for arrays in views]

    def summarize_replicates(
        self, folds: Folds, fits: Sequence[CoordinateFit], summarize: SummarizeReplicates
    ) -> list[dict[str, np.ndarray]]:
        """Take one pass over the column blocks for any number of `fits`."""
        assert isinstance(folds, RowFolds)
        summaries = []
        scores_by_view = zip(*(folds.compute_residual_scores(*fit) for fit in fits), strict=True)
        for view, (name, scores) in enumerate(zip(self.view_names, scores_by_view, strict=True)):
            coordinates, weights = folds.views[view], [fit.weights[view] for fit in fits]
            if (eigenvalues := self.gram_eigenvalues[view]) is None:
                covariances = (
                    fit_scores.compute_covariances(coordinates, fit_weights)
                    for fit_scores, fit_weights in zip(scores, weights, strict=True)
                )
                summaries.append(summarize(covariances))
                continue
            dual_weights = [coordinates @ (matrix / eigenvalues[:, None]) for matrix in weights]
            function = partial(_summarize_columns, scores, dual_weights, summarize)
            blocks = self.columns.make_blocks(name, self.feature_weights[view])
            summaries.append(self.columns.map_features(function, blocks, name="weights"))
        return summaries

    def compute_scores(
        self, fit: CoordinateFit, covariances: Sequence[ScoreCovariances]
    ) -> dict[str, SampleArray]:
        rows, outputs = self.subsample, {}
        regression = CovariateRegression.from_covariates(rows.covariates, rows.sample_weights)
        for name, coordinates, weights in zip(
            self.view_names, rows.views, fit.weights, strict=True
        ):
            scores = coordinates @ weights
            scores = scores - rows.covariates @ regression.regress_values(scores).slopes
            if self.data.is_lazy and scores.size:
                chunks = [[size] for size in scores.shape]
                scores = build_dask_array({(0, 0): scores}, chunks, float, "scores")
            outputs[f"{name}/scores"] = scores
        return outputs

    def to_row_dataset(self) -> BlockDataset:
        return self.columns.to_row_dataset()


def build_wide_solver(inputs: AlignedViews, options: SolverOptions) -> WideSolver:
    """Take two passes, for the input statistics and the Gram matrices. The weights take a third."""
    columns = scan_by_columns(inputs)
    if SAMPLE_WEIGHTS in columns.data.views:
        standardized, _ = standardize_with_weights(columns.data, _reduce_power_sums(columns))
        columns = replace(columns, data=standardized)
    data, names = columns.data, list_main_views(columns.data.views)
    feature_weights = resolve_feature_weights(options.feature_weights, data)
    views, whitening_options = [], []
    eigenvalues: list[np.ndarray | None] = []
    for name, weights in zip(names, feature_weights, strict=True):
        rounding = data.views[name].rounding_variances
        if data.views[name].feature_count < data.n_samples:
            views.append(columns.load_view(name))
            eigenvalues.append(None)
            whitening_options.append(WhiteningOptions(weights, rounding_variances=rounding))
        else:
            blocks = columns.make_blocks(name, weights)
            gram = tree_reduce(_compute_gram, add_summaries, blocks, name="gram")
            values, vectors = compute_principal_axes(gram, len(gram) - 1)
            is_signal = values > sum_rounding_variances(rounding, weights)
            views.append(vectors[:, is_signal] * np.sqrt(values[is_signal]))
            eigenvalues.append(values[is_signal])
            whitening_options.append(WhiteningOptions())
    side_inputs = {name: columns.load_view(name) for name in data.views if name not in names}
    rows = RowBlock(np.arange(data.n_samples), side_inputs)
    fold_indices = make_row_fold_assigner(data, inputs, N_FOLDS)(rows)
    folds = RowFolds.from_block(rows, views, fold_indices, whitening_options)
    return WideSolver(inputs, data, folds, folds, rows, feature_weights, columns, eigenvalues)


def _reduce_power_sums(columns: ColumnDataset) -> dict[str, np.ndarray]:
    weights = {SAMPLE_WEIGHTS: columns.load_view(SAMPLE_WEIGHTS)}
    rows = RowBlock(np.arange(columns.data.n_samples), weights)
    function = partial(_sum_column_powers, get_sample_weights(rows))
    return sum_weighted_powers(rows) | {
        name: columns.map_features(function, columns.make_blocks(name), name="weigh")["sums"]
        for name in columns.data.views
        if name not in (SAMPLE_WEIGHTS, GROUPS)
    }


def _sum_column_powers(sample_weights: np.ndarray, block: ColumnBlock) -> dict[str, np.ndarray]:
    return {"sums": compute_power_sums(block.values, sample_weights)}


def _compute_gram(block: ColumnBlock) -> np.ndarray:
    values = block.values if block.feature_data is None else block.values * block.feature_data
    return values @ values.T


def _summarize_columns(
    scores: Sequence[ResidualScores],
    dual_weights: Sequence[np.ndarray],
    summarize: SummarizeReplicates,
    block: ColumnBlock,
) -> dict[str, np.ndarray]:
    squared_weights = 1 if block.feature_data is None else block.feature_data[:, None] ** 2
    return summarize(
        fit_scores.compute_covariances(block.values, squared_weights * (block.values.T @ dual))
        for fit_scores, dual in zip(scores, dual_weights, strict=True)
    )


def _unpack_single_fit(fits: Iterable[ScoreCovariances]) -> dict[str, np.ndarray]:
    (covariances,) = fits
    return covariances._asdict()
