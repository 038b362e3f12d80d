import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import daskdep
from daskdep_workers.kernels.seeding import draw_subsample
from tests.unit.methods.clustering.datasets import (
    LARGE_ROW_COUNT,
    draw_constraints,
    make_paired_blobs,
)


@pytest.mark.parametrize(
    ("magnitude", "n_samples"), [(300, 400), (1e30, 400), (1e4, LARGE_ROW_COUNT)]
)
def test_isolated_outliers_do_not_affect_clusters(magnitude, n_samples):
    """In the large case the outliers are outside the subsample."""
    rng = np.random.default_rng(0)
    x, y, truth = make_paired_blobs(rng, n_samples, n_clusters=3)
    subsample = draw_subsample(n_samples, 10_000 if n_samples > 10_000 else 150, 0)
    outliers = np.setdiff1d(np.arange(n_samples), subsample)[:3]
    x[outliers], y[outliers] = magnitude * rng.standard_normal((2, 3, 5))
    options = {"n_clusters": 3, "n_restarts": 1, "max_iter": 20}
    mixture = daskdep.dependency_clustering(x, y, **options)
    voronoi = daskdep.associative_clustering(x, y, n_bootstrap=0, **options)
    constrained = daskdep.constrained_clustering(x, **draw_constraints(rng, truth, 30), **options)
    for labels in (
        mixture["labels"],
        voronoi["x/labels"],
        voronoi["y/labels"],
        constrained["labels"],
    ):
        assert adjusted_rand_score(truth, labels) > 0.9
    assert len(mixture.attrs["notes"]) >= 1
    np.testing.assert_array_equal(daskdep.transform(mixture, x=x, y=y)["labels"], mixture["labels"])


def test_small_distant_cluster_is_not_clipped():
    x, y = np.random.default_rng(0).standard_normal((2, 600, 2))
    x[:10], y[:10] = x[:10] + 100, y[:10] + 100
    result = daskdep.dependency_clustering(x, y)
    np.testing.assert_allclose(result["x/centre"], [[0, 0], [100, 100]], atol=2)
