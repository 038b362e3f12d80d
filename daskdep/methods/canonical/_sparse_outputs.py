"""Loadings and scores of sparse weights, in one pass, without the views' covariance matrices."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from daskdep.methods.canonical._scores import (
    OutputValues,
    ScoreCovariances,
    compute_score_correlation,
    make_view_outputs,
    project_views,
)
from daskdep.stats.linear import compute_signs
from daskdep.views import BlockDataset, RowBlock
from daskdep_workers.kernels.canonical.sparse_views import sum_column_squares
from daskdep_workers.patterns import add_summaries


class ScoreSummary(NamedTuple):
    feature_products: dict[str, np.ndarray]
    """For each view, the products of its features with its scores."""
    feature_squares: dict[str, np.ndarray]
    score_products: np.ndarray
    """With shape (components, views, views)."""
    score_blocks: list[np.ndarray]
    """Each block's scores with shape (rows, components, views), if they are kept."""


def make_sparse_outputs(
    data: BlockDataset, weights: Mapping[str, np.ndarray], *, scores: bool, has_fixed_signs: bool
) -> OutputValues:
    """Return `correlation` and each view's linear outputs, for scores of unit variance.

    Unless the signs are fixed, the first view's largest loading is positive and the other views'
    scores correlate positively with the first's.
    """
    keeps_scores, dof = scores and not data.is_lazy, data.n_samples - 1
    summarize = partial(summarize_scores, weights, keeps_scores)
    summary = data.reduce(summarize, merge_score_summaries, name="loadings")
    covariances = [
        ScoreCovariances(
            matrix,
            covariate_slopes=matrix[:, :0],
            variances=summary.feature_squares[name] / dof,
            within=summary.feature_products[name] / dof,
            between=np.full_like(matrix, np.nan),  # No output needs it.
        )
        for name, matrix in weights.items()
    ]
    products = summary.score_products
    signs = np.ones(products.shape[:2])
    if not has_fixed_signs:
        signs = (
            np.where(products[:, 0] < 0, -1, 1) * compute_signs(covariances[0].loadings)[:, None]
        )
    factors = signs / np.column_stack([view.score_std for view in covariances])
    scaled = dict(
        zip(weights, map(ScoreCovariances.scale_scores, covariances, factors.T), strict=True)
    )
    correlation = compute_score_correlation(products * factors[:, None] * factors[..., None])
    outputs: OutputValues = {"correlation": correlation}
    for name, view in scaled.items():
        outputs |= make_view_outputs(data, name, view)
    if keeps_scores:
        stacked = np.concatenate(summary.score_blocks) * factors
        outputs |= {f"{name}/scores": stacked[..., index] for index, name in enumerate(weights)}
    elif scores:
        outputs |= project_views(data, {name: view.projection for name, view in scaled.items()})
    return outputs


def summarize_scores(
    weights: Mapping[str, np.ndarray], keeps_scores: bool, rows: RowBlock
) -> ScoreSummary:
    scores = {name: rows[name] @ matrix for name, matrix in weights.items()}
    stacked = np.stack([values.T for values in scores.values()], axis=-1)
    return ScoreSummary(
        {name: (values.T @ rows[name]).T for name, values in scores.items()},
        {name: sum_column_squares(rows[name]) for name in scores},
        stacked.mT @ stacked,
        [stacked.swapaxes(0, 1)] if keeps_scores else [],
    )


def merge_score_summaries(first: ScoreSummary, second: ScoreSummary) -> ScoreSummary:
    return ScoreSummary(
        add_summaries(first.feature_products, second.feature_products),
        add_summaries(first.feature_squares, second.feature_squares),
        first.score_products + second.score_products,
        first.score_blocks + second.score_blocks,
    )
