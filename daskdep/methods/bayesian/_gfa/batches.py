"""Chooses each view's likelihood, and converts blocks to the batches that the passes read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.stats.folds import COVARIATES, GROUPS
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.preprocessing import make_missing_value_error
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.bayesian.gfa_factors import Batch, ObservedView
from daskdep_workers.kernels.bayesian.gfa_likelihoods import LOGISTIC_LIKELIHOODS, Likelihood
from daskdep_workers.kernels.slicing import iter_slices
from daskdep_workers.kernels.sparse_rows import SparseRows, replace_data, to_dense
from daskdep_workers.patterns import add_summaries

MAX_BATCH_ROWS = 2048
"""Bounds the arrays that hold a matrix for each sample."""
MAX_LOGISTIC_VALUES = 2**24
"""A logistic likelihood evaluates every zero several times per pass, which takes seconds here."""
MAX_LOGISTIC_MEAN = 20
"""The logistic bound is loose for larger counts, whose logarithms are nearly Gaussian."""
MIN_VARIANCE_TO_MEAN = 0.8
"""Poisson counts have 1. Ratings and genotypes have less, and are closer to a Gaussian."""

type BatchCollection = BlockCollection[list[Batch]]


class ValueSummary(NamedTuple):
    """The numbers of blocks of a view with values of each kind, and its features' power sums."""

    non_count_blocks: int
    non_binary_blocks: int
    power_sums: np.ndarray
    """Of the powers 0, 1 and 2, in the input's units; only for counts."""
    infinities: np.ndarray
    """The sample and feature index of the first infinite value, as one row or none."""


def _summarize_values(values: np.ndarray | SparseRows, indices: np.ndarray) -> ValueSummary:
    infinities = np.empty((0, 2), np.intp)
    if isinstance(values, SparseRows):
        matrix = values.matrix if values.has_all_columns else values.matrix[:, values.columns]
        entries, counts = matrix.data, np.full(values.shape[1], len(values))
    else:
        is_finite = np.isfinite(values)
        entries, counts = values, is_finite.sum(axis=0)
        if not is_finite.all():
            infinities = np.argwhere(np.isinf(values))[:1]
            infinities[:, 0] = indices[infinities[:, 0]]
            entries = values = np.where(is_finite, values, 0)
    if not _holds_counts(entries):
        return ValueSummary(1, 1, np.zeros((3, 1)), infinities)
    power_sums = np.stack([counts, *compute_column_powers(values)])
    return ValueSummary(0, int(entries.max(initial=0) > 1), power_sums, infinities)


def compute_column_powers(values: np.ndarray | SparseRows) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's sum and sum of squares."""
    if isinstance(values, SparseRows):
        return values.compute_column_powers(np.ones(len(values)))
    return values.sum(axis=0), np.einsum("nd,nd->d", values, values)


def _holds_counts(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= 0 and np.array_equal(values, np.rint(values)))


def _summarize_block(rows: RowBlock) -> dict[str, ValueSummary]:
    return {name: _summarize_values(values, rows.indices) for name, values in rows.values.items()}


def _merge_summaries(
    earlier: dict[str, ValueSummary], later: dict[str, ValueSummary]
) -> dict[str, ValueSummary]:
    return {
        name: ValueSummary._make(
            [
                *add_summaries(summary[:-1], later[name][:-1]),
                np.vstack([summary.infinities, later[name].infinities])[:1],
            ]
        )
        for name, summary in earlier.items()
    }


def summarize_views(data: BlockDataset, names: list[str]) -> dict[str, ValueSummary]:
    """Summarize the values in their input units, with 0 for outliers and without imputation."""
    raw = data.select_views(*names)
    for name in names:
        preprocessor = _remove_standardization(raw, name).preprocessors[name]
        bounds = preprocessor.outlier_bounds
        zeroing = bounds and bounds._replace(
            fill_values=np.zeros(len(bounds.lower)), is_masked=False
        )
        raw = raw.with_preprocessor(
            name, replace(preprocessor, fill_values=None, outlier_bounds=zeroing)
        )
    summaries = raw.reduce(_summarize_block, _merge_summaries, name="likelihoods")
    for name, summary in summaries.items():
        if len(summary.infinities) and data.options.missing == "pairwise":
            (row, column), view = summary.infinities[0], data.views[name]
            feature = view.features.format_label(view.used_indices[column])
            raise make_missing_value_error(name, data.labels[row], feature, "an infinite value")
    return summaries


def choose_likelihood(
    name: str, summary: ValueSummary, requested: Likelihood | Literal["auto"], value_count: int
) -> Likelihood:
    """Return the likelihood of a view of `value_count` values, or validate the `requested` one."""
    if requested == "bernoulli" and summary.non_binary_blocks:
        raise InputError(f'likelihood="bernoulli" needs values 0 and 1, but {name} has others.')
    if requested not in ("auto", "gaussian") and summary.non_count_blocks:
        raise InputError(
            f'likelihood="{requested}" needs non-negative integers, but {name} has other values.'
        )
    if requested != "auto":
        return requested
    if summary.non_count_blocks:
        return "gaussian"
    is_large = value_count > MAX_LOGISTIC_VALUES
    if not summary.non_binary_blocks:
        return "gaussian" if is_large else "bernoulli"
    counts, sums, squares = summary.power_sums[:, summary.power_sums[1] > 0]
    if np.median(squares / sums - sums / counts) < MIN_VARIANCE_TO_MEAN:
        return "gaussian"
    has_large_counts = np.quantile(sums / counts, 0.75) > MAX_LOGISTIC_MEAN
    return "log1p_gaussian" if is_large or has_large_counts else "negative_binomial"


def _remove_standardization(data: BlockDataset, name: str) -> BlockDataset:
    preprocessor, view = data.preprocessors[name], data.views[name]
    raw = replace(
        preprocessor,
        center=np.zeros(view.feature_count),
        scale=np.ones(view.feature_count),
        fill_values=None if preprocessor.fill_values is None else view.mean,
    )
    return data.with_preprocessor(name, raw)


def restore_discrete_views(
    data: BlockDataset, likelihoods: Mapping[str, Likelihood]
) -> BlockDataset:
    """Return `data` with only its Gaussian views standardized."""
    names = [name for name in likelihoods if likelihoods[name] != "gaussian" and name in data.views]
    return reduce(_remove_standardization, names, data)


@dataclass(frozen=True)
class BatchBuilder:
    """Converts a block to batches. The design has one intercept per group, then the covariates."""

    likelihoods: Mapping[str, Likelihood]
    group_fractions: np.ndarray
    """The intercepts' weights for samples without a group."""
    covariate_count: int

    def __call__(self, rows: RowBlock) -> list[Batch]:
        return [
            self._make_batch(rows.take(part)) for part in iter_slices(len(rows), MAX_BATCH_ROWS)
        ]

    def _make_batch(self, rows: RowBlock) -> Batch:
        views = [self._observe_view(name, rows[name]) for name in self.likelihoods]
        intercepts = np.tile(self.group_fractions, (len(rows), 1))
        if GROUPS in rows.values:
            intercepts = rows[GROUPS][:, None] == np.arange(len(self.group_fractions))
        covariates = rows.values.get(COVARIATES, np.zeros((len(rows), self.covariate_count)))
        return Batch(np.hstack([intercepts, covariates]), views)

    def _observe_view(self, name: str, block: np.ndarray | SparseRows) -> ObservedView:
        likelihood = self.likelihoods[name]
        if isinstance(block, SparseRows) and likelihood not in LOGISTIC_LIKELIHOODS:
            if likelihood == "log1p_gaussian":
                logs = np.log1p(np.maximum(block.matrix.data, 0), dtype=np.float64)
                block = replace(block, matrix=replace_data(block.matrix, logs))
            return ObservedView(np.arange(len(block)), block, None)
        values = to_dense(block)
        is_observed = np.isfinite(values)
        if likelihood in LOGISTIC_LIKELIHOODS:
            return ObservedView(
                np.arange(len(values)), np.where(is_observed, values, 0), is_observed
            )
        rows = np.flatnonzero(is_observed.any(axis=1))
        if len(rows) < len(values):
            values, is_observed = values[rows], is_observed[rows]
        if likelihood == "log1p_gaussian":
            values = np.log1p(values)
        if is_observed.all():
            return ObservedView(rows, values, None)
        return ObservedView(rows, np.where(is_observed, values, 0), is_observed)


def sum_batches[Summary](
    batches: BatchCollection, summarize: Callable[[Batch], Summary], *, name: str
) -> Summary:
    """Make one pass, and return the sum of the batches' summaries."""
    return batches.reduce(partial(_sum_block, summarize), name=name)


def _sum_block[Summary](summarize: Callable[[Batch], Summary], batches: list[Batch]) -> Summary:
    return reduce(add_summaries, map(summarize, batches))


def compress_batches(batches: BatchCollection, column_counts: list[int]) -> BatchCollection:
    """Replace complete Gaussian data by one row per column, with the same second moments.

    `column_counts` holds those of the design and of each view.
    """
    moments, row_count = sum_batches(batches, _compute_moments, name="moments")
    # Equilibration keeps the precision of features in small units.
    scales = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), 1))
    variances, axes = np.linalg.eigh(moments / np.outer(scales, scales))
    rows = (axes * np.sqrt(np.maximum(variances, 0) * len(moments) / row_count)).T * scales
    design, *views = np.split(rows, np.cumsum(column_counts)[:-1], axis=1)
    observed = [ObservedView(np.arange(len(rows)), values.copy(), None) for values in views]
    return BlockCollection.from_block([Batch(design, observed, row_count / len(rows))])


def _compute_moments(batch: Batch) -> tuple[np.ndarray, int]:
    rows = np.hstack([batch.design, *(to_dense(view.values) for view in batch.views)])
    return rows.T @ rows, len(rows)
