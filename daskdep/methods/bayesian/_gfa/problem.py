"""Prepares the inputs of group factor analysis: likelihoods, batches and a subsample."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from daskdep.errors import InputError
from daskdep.methods.bayesian._gfa.batches import (
    BatchBuilder,
    BatchCollection,
    choose_likelihood,
    compress_batches,
    restore_discrete_views,
    summarize_views,
)
from daskdep.methods.bayesian._gfa.subspaces import ViewRegression, regress_views
from daskdep.stats.folds import COVARIATES, GROUPS
from daskdep.views import BlockDataset, ViewMetadata
from daskdep.views.opened_view import OpenedView
from daskdep_workers.collection import BlockCollection
from daskdep_workers.kernels.bayesian.gfa_factors import Batch
from daskdep_workers.kernels.bayesian.gfa_likelihoods import LOGISTIC_LIKELIHOODS, Likelihood
from daskdep_workers.kernels.seeding import draw_subsample

MIN_SUBSAMPLE_ROWS = 128
MAX_SUBSAMPLE_ROWS = 400
MAX_SUBSAMPLE_VALUES = 2**22
MAX_COMPRESSED_COLUMNS = 1000
"""The moments of this many columns cost about as much as 15 passes."""


class FactorProblem(NamedTuple):
    batches: BatchCollection
    """The batches of all samples, or a few rows with the same moments."""
    subsample: Batch
    regressions: list[ViewRegression]
    builder: BatchBuilder


def count_subsample_rows(feature_count: int) -> int:
    return min(max(MAX_SUBSAMPLE_VALUES // feature_count, MIN_SUBSAMPLE_ROWS), MAX_SUBSAMPLE_ROWS)


def choose_likelihoods(
    data: BlockDataset, requested: Mapping[str, Likelihood | Literal["auto"]]
) -> dict[str, Likelihood]:
    summaries = summarize_views(data, list(requested))
    return {
        name: choose_likelihood(
            name, summaries[name], requested[name], data.n_samples * data.views[name].feature_count
        )
        for name in requested
    }


def count_groups(views: Mapping[str, ViewMetadata | OpenedView]) -> int:
    classes = views[GROUPS].classes if GROUPS in views else None
    return 1 if classes is None else len(classes)


def prepare_problem(data: BlockDataset, likelihoods: dict[str, Likelihood]) -> FactorProblem:
    """Cache the batches, and regress the views on the design."""
    data, group_count = restore_discrete_views(data, likelihoods), count_groups(data.views)
    covariate_count = data.views[COVARIATES].feature_count if COVARIATES in data.views else 0
    if group_count + covariate_count >= data.n_samples:
        raise InputError(
            f"{group_count:,} groups and {covariate_count:,} covariates leave no variation in "
            f"n_samples={data.n_samples:,}: each has its own coefficient for every feature."
        )
    builder = BatchBuilder(likelihoods, np.ones(group_count), covariate_count)
    feature_counts = [data.views[name].feature_count for name in likelihoods]
    row_count = count_subsample_rows(sum(feature_counts))
    (subsample,) = builder(
        data.load_rows(draw_subsample(data.n_samples, row_count, data.options.seed))
    )
    if row_count >= data.n_samples and len(data.blocks) == 1:
        batches = BlockCollection.from_block([subsample])
    else:
        batches = data.blocks.map(builder).persist(data.nbytes, allow_mmap=data.is_lazy)
    regressions = regress_views(batches, list(likelihoods.values()), group_count)
    is_complete = all(
        item.likelihood not in LOGISTIC_LIKELIHOODS and item.counts.min() == data.n_samples
        for item in regressions
    )
    column_counts = [group_count + covariate_count, *feature_counts]
    if is_complete and sum(column_counts) <= min(MAX_COMPRESSED_COLUMNS, data.n_samples // 2):
        batches = compress_batches(batches, column_counts)
    return FactorProblem(batches, subsample, regressions, builder)
