"""The clustering methods report no dependence between independent views."""

import numpy as np
import pytest

import daskdep
from tests.time_series import add_dates, make_autoregressive
from tests.unit.methods.clustering.datasets import make_weak_shared_clusters


def test_independent_clustered_views_give_one_cluster():
    x, y, _ = make_weak_shared_clusters(np.random.default_rng(0), 600)
    assert daskdep.dependency_clustering(x, y[::-1])["n_clusters"] == 1


def test_cluster_count_is_corrected_for_autocorrelation():
    x, y, noise = make_autoregressive(np.random.default_rng(0), (300, 3, 2)).swapaxes(0, 1)
    assert daskdep.dependency_clustering(x, y, max_clusters=4, time_series=False)["n_clusters"] > 1
    assert daskdep.dependency_clustering(add_dates(x), add_dates(y))["n_clusters"] == 1
    regimes = 20 * np.eye(3, 2).repeat(100, axis=0)
    result = daskdep.dependency_clustering(add_dates(regimes + noise), add_dates(regimes + y))
    assert result["n_clusters"] == 3


@pytest.mark.parametrize("time_series", [False, True])
def test_independent_views_have_no_significant_cell(time_series):
    x, y = np.random.default_rng(0).standard_normal((2, 300, 10))
    result = daskdep.associative_clustering(
        x, y, n_clusters=3, n_bootstrap=8, time_series=time_series
    )
    assert np.abs(result["residual"]).max() > 3
    assert not result["surprise"].any()
    assert "no dependence" in result.attrs["notes"][-1]


@pytest.mark.parametrize(
    ("n_samples", "coefficient"),
    [(1200, 0.98), pytest.param(24_000, 0.999, marks=pytest.mark.slow)],
)
def test_cell_significance_is_corrected_for_autocorrelation(n_samples, coefficient):
    """The long series exceeds the subsample."""
    rng, options = np.random.default_rng(0), {"n_clusters": 3, "n_bootstrap": 4}
    x, y = (make_autoregressive(rng, (n_samples, 2), coefficient) for _ in "xy")
    assert daskdep.associative_clustering(x, y, time_series=False, **options)["surprise"].any()
    result = daskdep.associative_clustering(x, y, time_series=True, **options)
    assert not result["surprise"].any()
    shifts = 6 / np.sqrt(1 - coefficient**2) * np.eye(3, 2)
    regimes = shifts[rng.integers(3, size=60).repeat(n_samples // 60)]
    result = daskdep.associative_clustering(x + regimes, y + regimes, time_series=True, **options)
    assert (result["surprise"] == 1).sum() == 3
