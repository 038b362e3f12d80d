"""Merging the summaries of two parts gives the summary of the whole."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskdep.methods.metric._classes import ClassEncoder
from daskdep.methods.metric._som_training import sum_matched_rows
from daskdep.methods.metric._supervision import draw_labeled_rows, merge_draws
from daskdep.views import RowBlock
from daskdep_workers.kernels.metric.class_mixture import LabeledRows, compute_mixture_statistics
from daskdep_workers.kernels.metric.fisher import sum_fisher_information
from daskdep_workers.kernels.metric.neighbors import merge_lists, select_nearest
from daskdep_workers.kernels.metric.unit_search import EuclideanUnitSearch
from daskdep_workers.patterns import add_summaries
from tests.unit.methods.metric.reference import make_random_mixture

ROW_COUNT = 30
seeds, splits = st.integers(0, 2**32 - 1), st.integers(1, ROW_COUNT - 1)


def summarize_mixture(conditional, mixture, rows):
    labeled = LabeledRows(rows["x"], rows["y"])
    return compute_mixture_statistics(mixture, labeled, conditional=conditional)


def summarize_fisher(mixture, rows):
    return (sum_fisher_information(mixture.compute_logits(rows["x"]), mixture.class_proportions),)


def summarize_units(mixture, rows):
    return sum_matched_rows(EuclideanUnitSearch(), mixture.coefficients, rows["x"])


def summarize_classes(mixture, rows):
    return (ClassEncoder(3).count_classes(rows),)


@pytest.mark.parametrize(
    "summarize",
    [
        partial(summarize_mixture, True),
        partial(summarize_mixture, False),
        summarize_fisher,
        summarize_units,
        summarize_classes,
    ],
)
@given(seed=seeds, split=splits)
def test_summaries_are_additive(summarize, seed, split):
    rng = np.random.default_rng(seed)
    values = {"x": rng.normal(size=(ROW_COUNT, 4)), "y": rng.integers(3, size=ROW_COUNT)}
    mixture, rows = make_random_mixture(rng), RowBlock(np.arange(ROW_COUNT), values)
    parts = [summarize(mixture, rows.take(part)) for part in (slice(split), slice(split, None))]
    for actual, expected in zip(add_summaries(*parts), summarize(mixture, rows), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@given(seed=seeds, split=splits, size=st.integers(1, ROW_COUNT))
def test_labeled_subsample_is_mergeable(seed, split, size):
    codes = np.random.default_rng(seed).integers(-1, 2, ROW_COUNT)
    rows, draw = (
        RowBlock(np.arange(ROW_COUNT), {"y": codes}),
        partial(draw_labeled_rows, size, seed),
    )
    merged = merge_draws(draw, draw(rows.take(slice(split))), draw(rows.take(slice(split, None))))
    np.testing.assert_array_equal(merged.indices, draw(rows).indices)
    assert len(merged) == min(size, (codes >= 0).sum())
    assert (merged["y"] >= 0).all()


@given(seed=seeds, split=splits, n_neighbors=st.integers(1, ROW_COUNT))
def test_neighbor_lists_are_mergeable(seed, split, n_neighbors):
    distances = np.random.default_rng(seed).random((4, ROW_COUNT))
    first, second = (select_nearest(part, n_neighbors) for part in np.hsplit(distances, [split]))
    merged = merge_lists(n_neighbors, first, second._replace(indices=second.indices + split))
    np.testing.assert_array_equal(merged.indices, distances.argsort(axis=1)[:, :n_neighbors])
    np.testing.assert_array_equal(merged.distances, np.sort(distances)[:, :n_neighbors])
