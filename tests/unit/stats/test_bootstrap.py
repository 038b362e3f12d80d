import numpy as np
import pytest

from daskdep.stats.bootstrap import (
    choose_block_length,
    compute_correlation_interval,
    compute_percentile_interval,
)
from tests.unit.methods.canonical.synthetic import make_ar1_series


def test_percentile_interval_of_99_replicates_uses_ranks_5_and_95():
    np.testing.assert_allclose(compute_percentile_interval(np.arange(1, 100), 0.9), [5, 95])


def test_unbiased_replicates_give_fisher_interval():
    replicates = np.full((10_000, 1), 0.5)
    interval = compute_correlation_interval(np.array([0.5]), replicates, 0.95, 10_000, 100)
    np.testing.assert_allclose(interval, [[0.3393, 0.6323]], atol=1e-4)


@pytest.mark.parametrize(("coefficient", "expected"), [(0, 20), (0.95, 74)])
def test_block_length_grows_with_autocorrelation(coefficient, expected):
    series = make_ar1_series(np.random.default_rng(0), 8000, 1, coefficient)
    assert choose_block_length(series, 8000) == pytest.approx(expected, rel=0.2)
