import numpy as np
import pytest

from daskdep.stats.autocorrelation import compute_scaled_autocorrelations
from tests.time_series import make_autoregressive


@pytest.mark.parametrize(("coefficient", "expected"), [(0, 1), (0.8, 1.64 / 0.36)])
def test_inflation_of_ar1_series_matches_bartlett(coefficient, expected):
    series = make_autoregressive(np.random.default_rng(0), (20_000, 2), coefficient)
    x_autocorrelations, y_autocorrelations = compute_scaled_autocorrelations(series.T[None])
    assert 1 + x_autocorrelations @ y_autocorrelations == pytest.approx(expected, rel=0.1)
