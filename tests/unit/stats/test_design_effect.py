from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import daskdep
from daskdep.stats.design_effect import LagOneSums, estimate_design_effect
from daskdep.stats.resampling import ResamplingScheme


def estimate_effect(x, y, **parameters):
    data = daskdep.probabilistic_cca.bind(x, y, **parameters).open().scan()
    scheme = ResamplingScheme.from_dataset(data)
    return estimate_design_effect(scheme, data, lambda rows: [rows["x"], rows["y"]])


def draw_grouped_views(rng, groups, feature_count=2):
    """Return two independent views whose intraclass correlation is 0.5."""
    effects = rng.standard_normal((2, groups.max() + 1, feature_count))
    return rng.normal(effects[:, groups])


@given(seed=st.integers(0, 1000), boundaries=st.sets(st.integers(1, 29), max_size=5))
def test_merged_sums_equal_sums_of_whole_series(seed, boundaries):
    series = np.random.default_rng(seed).standard_normal((30, 3))
    blocks = np.split(series, sorted(boundaries))
    merged = reduce(LagOneSums.merge, map(LagOneSums.from_series, blocks))
    lagged_products = sum(series[index] * series[index + 1] for index in range(29))
    expected = (series**2).sum(axis=0), lagged_products, series[0], series[-1]
    np.testing.assert_allclose(merged, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("x_autocorrelation", "y_autocorrelation", "expected"),
    [(0.8, 0.5, 0.6 / 1.4), (0.9, 0, 1), (0.7, -0.7, 1)],
)
def test_fraction_matches_bartlett_formula(x_autocorrelation, y_autocorrelation, expected):
    rng = np.random.default_rng(0)
    x, y = (
        lfilter([1], [1, -autocorrelation], rng.standard_normal((20_000, 2)), axis=0)
        for autocorrelation in (x_autocorrelation, y_autocorrelation)
    )
    assert 1 / estimate_effect(x, y, time_series=True) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("group_count", "size"), [(300, 9), (5000, 2)])
def test_effect_of_groups_matches_variance_of_correlation(group_count, size):
    rng, groups = np.random.default_rng(0), np.tile(np.arange(group_count), size)
    x, y = draw_grouped_views(rng, groups, 40)
    variance = np.mean(np.corrcoef(x.T, y.T)[:40, 40:] ** 2)
    assert estimate_effect(x, y, groups=groups) == pytest.approx(len(x) * variance, rel=0.1)


def test_effect_of_nested_groups_includes_outer_level(small_blocks):
    samples = np.arange(600) // 2
    x, y = draw_grouped_views(np.random.default_rng(1), samples // 5)
    effect = estimate_effect(x, y, groups=np.column_stack([samples // 5, samples]))
    assert effect == pytest.approx(1 + 9 * 0.25, rel=0.3)


@pytest.mark.parametrize("groups", [None, np.arange(50), np.arange(50) // 49])
def test_independent_samples_have_no_effect(groups):
    x, y = np.random.default_rng(2).standard_normal((2, 50, 2))
    assert estimate_effect(x, y, groups=groups) == pytest.approx(1, abs=0.15)
