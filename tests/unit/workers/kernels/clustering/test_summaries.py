"""For each mergeable summary, the sum over two parts equals the summary of all rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from daskdep_workers.kernels.clustering.bottleneck import compute_cluster_table
from daskdep_workers.kernels.clustering.hsic_objective import ClusterSums
from daskdep_workers.kernels.clustering.view_mixture import ViewComponents, ViewMixture
from daskdep_workers.kernels.clustering.voronoi_tables import (
    compute_prototype_gradients,
    compute_soft_table,
    compute_table_and_sums,
)
from daskdep_workers.kernels.gaussian_mixture import add_intercept
from daskdep_workers.patterns import add_summaries

ROW_COUNT = 30
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
splits = st.integers(1, ROW_COUNT - 1)


def flatten_summary(summary):
    if isinstance(summary, tuple | list):
        return np.concatenate(list(map(flatten_summary, summary)))
    return np.ravel(summary)


def assert_additive(summarize, arrays, split):
    first, second, expected = (
        summarize([array[rows] for array in arrays])
        for rows in (slice(split), slice(split, None), slice(None))
    )
    merged = add_summaries(first, second)
    np.testing.assert_allclose(flatten_summary(merged), flatten_summary(expected), atol=1e-9)


@given(generators, splits, st.sampled_from([1, 3]), st.booleans(), st.booleans())
def test_mixture_statistics_are_additive(rng, split, covariance_count, has_link, is_co_em):
    views = tuple(
        ViewComponents.from_parameters(
            rng.normal(size=(3, 2)),
            rng.uniform(0.5, 2, (covariance_count, 1, 1)) * np.eye(2),
            rng.dirichlet(np.ones(3), 3) if has_link else None,
        )
        for _ in "xy"
    )
    mixture = ViewMixture(np.log(rng.dirichlet(np.ones(3))), views)
    points = list(map(add_intercept, rng.normal(size=(2, ROW_COUNT, 2))))
    assert_additive(lambda part: mixture.run_e_step(part, is_co_em), points, split)
    assert_additive(mixture.compute_dependence, points, split)


@given(generators, splits)
def test_voronoi_tables_and_gradients_are_additive(rng, split):
    prototypes, bandwidths = [rng.normal(size=(3, 2)), rng.normal(size=(4, 2))], [0.7, 1.3]
    table_gradient = rng.normal(size=(3, 4))

    def summarize_views(views):
        return (
            compute_table_and_sums(prototypes, views),
            compute_soft_table(prototypes, bandwidths, views),
            compute_prototype_gradients(prototypes, bandwidths, table_gradient, views),
        )

    assert_additive(summarize_views, rng.normal(size=(2, ROW_COUNT, 2)), split)


@given(generators, splits)
def test_cluster_sums_and_tables_are_additive(rng, split):
    def summarize_clusters(arrays):
        counts, labels = arrays
        table = compute_cluster_table(csr_array(counts), labels, 4)
        return ClusterSums.from_labels(counts, labels, 4), table

    counts = rng.poisson(1, (ROW_COUNT, 5)).astype(float)
    assert_additive(summarize_clusters, [counts, rng.integers(4, size=ROW_COUNT)], split)
