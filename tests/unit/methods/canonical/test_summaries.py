"""Merging the summaries of two row blocks gives the summary of all rows."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskdep.methods.canonical._cross_covariance import FoldRows, compute_fold_products
from daskdep.methods.canonical._mutual_information import ParzenInformation
from daskdep.methods.canonical._randomized import (
    merge_validation_summaries,
    summarize_validation_rows,
)
from daskdep.methods.canonical._sparse_outputs import merge_score_summaries, summarize_scores
from daskdep.views import RowBlock
from daskdep_workers.collection import BlockCollection
from daskdep_workers.patterns import add_summaries

any_seed_and_boundary = given(st.integers(0, 1000), st.integers(1, 29))


def make_blocks(seed, boundary):
    """Return 30 rows, their two parts, and weights for two components."""
    rng = np.random.default_rng(seed)
    rows = RowBlock(np.arange(30), {"x": rng.normal(size=(30, 4)), "y": rng.normal(size=(30, 3))})
    weights = {"x": rng.normal(size=(4, 2)), "y": rng.normal(size=(3, 2))}
    return rows, [rows.take(slice(boundary)), rows.take(slice(boundary, None))], weights


def assign_folds(rows):
    return rows.indices % 3


@any_seed_and_boundary
def test_fold_products_and_fold_rows_give_cross_covariance(seed, boundary):
    rows, parts, _ = make_blocks(seed, boundary)
    products = add_summaries(*map(partial(compute_fold_products, assign_folds, 3, float), parts))
    used = rows.take(assign_folds(rows) != 1)
    expected = 19 * np.cov(used["x"], used["y"], rowvar=False)[:4, 4:]
    for folds in products, FoldRows(products.sizes, rows["x"], rows["y"], assign_folds(rows)):
        covariance = folds.pool_folds(np.array([1, 0, 1]))
        np.testing.assert_allclose(covariance.matmat(np.eye(3)), expected, atol=1e-10)
        np.testing.assert_allclose(covariance.rmatmat(np.eye(4)), expected.T, atol=1e-10)


@any_seed_and_boundary
def test_score_summaries_merge(seed, boundary):
    rows, parts, weights = make_blocks(seed, boundary)
    merged = merge_score_summaries(*map(partial(summarize_scores, weights, True), parts))
    x_scores, y_scores = (rows[name] @ weights[name] for name in "xy")
    np.testing.assert_allclose(merged.feature_products["x"], rows["x"].T @ x_scores)
    np.testing.assert_allclose(merged.feature_squares["y"], (rows["y"] ** 2).sum(axis=0))
    np.testing.assert_allclose(merged.score_products[:, 0, 1], (x_scores * y_scores).sum(axis=0))
    np.testing.assert_allclose(np.concatenate(merged.score_blocks)[..., 1], y_scores)


@any_seed_and_boundary
def test_validation_summaries_merge(seed, boundary):
    rows, parts, weights = make_blocks(seed, boundary)
    summarize = partial(summarize_validation_rows, "xy", [*weights.values()], assign_folds, 1, 0)
    merged = merge_validation_summaries(*map(summarize, parts))
    scores = np.hstack([rows[name] @ weights[name] for name in "xy"])
    is_heldout = assign_folds(rows) < 2
    expected = rows["x"][is_heldout].T @ scores[is_heldout]
    np.testing.assert_allclose(merged.sums.products[0], expected)
    np.testing.assert_allclose(merged.fold_moments.moments[1].covariance, np.cov(scores[1::3].T))
    np.testing.assert_allclose(merged.subsample["x"], scores[is_heldout, :2])


@any_seed_and_boundary
def test_parzen_information_does_not_depend_on_blocks(seed, boundary):
    rows, parts, weights = make_blocks(seed, boundary)
    information, vectors = ParzenInformation("xy", 30), [weights[name][:, 0] / 2 for name in "xy"]
    value, gradients = information.compute_with_gradient(BlockCollection(parts), vectors)
    expected = information.compute_with_gradient(BlockCollection.from_block(rows), vectors)
    np.testing.assert_allclose(value, expected[0], atol=1e-10)
    np.testing.assert_allclose(np.hstack(gradients), np.hstack(expected[1]), atol=1e-10)
